"""Which nodes the evidence blames, and which it clears."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pilothouse_keeper import records
from pilothouse_keeper.evidence import HARDWARE, SLOW, VAGUE, NodeFailure, gke_mark, node_failure
from pilothouse_keeper.objects import (
    Object,
    condition,
    created_at,
    dig,
    failing_sidecar,
    gpus_of,
    has_ended,
    is_live,
    main_status,
    node_of,
    offered_gpus,
    unix,
)
from pilothouse_keeper.runs import View, WatchedRun, assigned_nodes, attempt_of

FRESH_S = 3600  # after which a failure is no longer a reason to act
SETTLE_S = 5  # for the other pods of an attempt to end, and show whether they failed in the same way
MANY = 4  # this many nodes with the same failure, or half of a run's, means that the nodes are not the cause
FOLLOWS_WITHIN = 4  # attempts: two failures, and the free restarts that a swap may take
SOON_S = 1800  # an attempt that fails within this time is taken to have saved nothing
UNSCHEDULABLE_S = 300  # longer than a restart of the GPU device plugin


class Blame(enum.Enum):
    """Why a node is blamed, or why it is not."""

    UNUSABLE = "the run cannot train on it"
    HARDWARE = "its hardware failed once"
    REPEATED = "it was the first to fail twice in a row"
    SLOW = "the probe found it slow"
    MARKED = "GKE has marked it"
    ALIKE = "many nodes failed in the same way, so it is not to blame"
    FOLLOWED = "the failure followed the run from a quarantined node, so neither is to blame"


@dataclass(frozen=True)
class SuspectNode:
    node: str
    run: WatchedRun
    blame: Blame
    cause: str
    explanation: str  # a sentence
    last: NodeFailure | None = None
    others: tuple[str, ...] = ()  # the nodes that the failure has followed the run from


def unrecorded(view: View, run: WatchedRun, now: float) -> list[NodeFailure]:
    """Recent failures that are in no node's annotation yet. One that many nodes share is not worth storing."""
    fresh = _fresh(view, run, now)
    return [
        seen for seen in fresh if not _is_common(seen, fresh, run) and records.would_store(view.nodes[seen.node], seen)
    ]


def suspects(view: View, run: WatchedRun, now: float) -> Iterator[SuspectNode]:
    stored = [seen for seen in view.failures if seen.run == run.uid and seen.namespace in ("", run.namespace)]
    from_log = [seen for seen in view.logged_failures if seen.run == run.uid]
    known = {(seen.node, seen.attempt): seen for seen in (*from_log, *stored, *_fresh(view, run, now))}
    history = [replace(seen, namespace=run.namespace) for seen in known.values() if _counts(view, seen)]
    any_age = bool(from_log) and all(map(has_ended, run.pods))  # `heal` may be run the morning after a run failed
    last_by_node = {seen.node: seen for seen in sorted(history, key=lambda seen: seen.attempt)}
    shared: set[tuple[str, int]] = set()  # a failure of many nodes is explained for only one of them
    for last in last_by_node.values():
        too_old = now - last.at >= FRESH_S and not any_age
        if too_old or (last.cause, last.attempt) in shared:
            continue
        suspect = _assess(view, run, last, history, now)
        if suspect:
            if suspect.blame is Blame.ALIKE:
                shared.add((last.cause, last.attempt))
            yield suspect
    yield from _short_of_gpus(view, run, now)
    yield from _without_sidecar(view, run)
    yield from _marked_by_gke(view, run, now)


def has_trained_since(view: View, name: str, at: float, now: float) -> bool:
    """Whether a pod with GPUs has worked on the node for SOON_S, and runs still or has succeeded after that time."""
    for pod in view.gpu_pods.get(name, []):
        state, phase = main_status(pod).get("state"), dig(pod, "status", "phase")
        if phase == "Running" and is_live(pod):
            began, until = unix(dig(state, "running", "startedAt")), now
        elif phase == "Succeeded":
            began, until = (unix(dig(state, "terminated", key)) for key in ("startedAt", "finishedAt"))
        else:
            continue
        if began and until > max(at, began + SOON_S):
            return True
    return False


def other_namespace_on(view: View, name: str, namespace: str) -> str:
    """Another namespace that uses the node's GPUs, for a run of ours or for any other Workload."""
    users = [pod for pod in view.gpu_pods.get(name, []) if is_live(pod)]
    users += [workload for workload in view.workloads if name in assigned_nodes(workload, with_gpus=True)]
    return str(min({user["metadata"]["namespace"] for user in users} - {namespace}, default=""))


def _marked_by_gke(view: View, run: WatchedRun, now: float) -> Iterator[SuspectNode]:
    in_use = {node_of(pod) for pod in run.pods if not has_ended(pod) and gpus_of(pod)}
    for name in sorted(in_use & view.nodes.keys()):
        node = view.nodes[name]
        mark, before = gke_mark(node, now), records.quarantine_of(node)
        if not mark or records.is_quarantined(node):
            continue
        cause, evidence = mark
        if not (before and before.cause == cause):  # otherwise someone has released it despite this mark
            yield SuspectNode(name, run, Blame.MARKED, cause, f"GKE has marked it ({cause}): {evidence}.")


def _fresh(view: View, run: WatchedRun, now: float) -> list[NodeFailure]:
    """The recent failures of the run's pods, once the other pods of their attempt have had time to end."""
    unfinished_attempts = {attempt_of(pod) for pod in run.pods if not has_ended(pod)}
    fresh = []
    for seen in filter(None, map(node_failure, run.pods + run.gone)):
        settled = seen.attempt not in unfinished_attempts or now - seen.at > SETTLE_S
        if settled and now - seen.at < FRESH_S and _counts(view, seen):
            fresh.append(seen)
    return fresh


def _counts(view: View, seen: NodeFailure) -> bool:
    """Not if the node is gone or newer than the failure, nor if a quarantine has dealt with it."""
    node = view.nodes.get(seen.node)
    if not node or _dealt_with(node, seen.at):
        return False
    return seen.at >= created_at(node)


def _dealt_with(node: Object, at: float) -> bool:
    """Whether the node is in quarantine, or has been put there since then."""
    if records.is_quarantined(node):
        return True
    record = records.quarantine_of(node)
    return record is not None and at <= record.at


def _is_common(seen: NodeFailure, others: list[NodeFailure], run: WatchedRun) -> bool:
    return _are_many(_nodes_with_same_failure(seen, others), run)


def _are_many(nodes: int, run: WatchedRun) -> bool:
    return nodes >= max(2, min(MANY, run.size / 2))


def _nodes_with_same_failure(seen: NodeFailure, others: list[NodeFailure]) -> int:
    """How many nodes had this failure in this attempt, its own included. Counting stops at MANY."""
    nodes = {seen.node}
    for other in others:
        if (other.cause, other.attempt) == (seen.cause, seen.attempt):
            nodes.add(other.node)
        if len(nodes) >= MANY:
            break
    return max(len(nodes), 1 + seen.alike)


def _assess(
    view: View, run: WatchedRun, last: NodeFailure, history: list[NodeFailure], now: float
) -> SuspectNode | None:
    """Decides about the node of `last`, which is that node's newest failure."""

    def found(blame: Blame, explanation: str, others: tuple[str, ...] = ()) -> SuspectNode:
        return SuspectNode(last.node, run, blame, last.cause, explanation, last, others)

    what = f"{last.cause} in run {run.name}"
    if last.evidence:
        what += f", pod {last.pod}: {last.evidence}"
    if _is_common(last, history, run):
        return found(Blame.ALIKE, f"Several nodes failed in the same way, so none of them is blamed ({what}).")
    before = [seen for seen in history if (seen.node, seen.attempt) == (last.node, last.attempt - 1)]
    before = [seen for seen in before if seen.cause != SLOW]
    again = bool(before) and not _is_common(before[0], history, run)
    hardware = last.cause in HARDWARE
    if not hardware and (not again or any(_nodes_with_same_failure(seen, history) > 1 for seen in (last, *before))):
        return None
    if not hardware and has_trained_since(view, last.node, last.at, now):
        return None
    if last.cause in VAGUE and run.size < 2:  # no other node shows that the run itself is sound
        return None
    if (
        not hardware and condition(run.workload, "Finished") and not view.logged_failures
    ):  # no restart would test the guess
        return None
    predecessors = tuple(name for name, node in view.nodes.items() if name != last.node and _preceded(node, last, now))
    enough = MANY - 1 if hardware else 1
    if len(predecessors) >= enough:
        explanation = f"The run failed in the same way on {', '.join(predecessors)} before it moved here ({what})."
        return found(Blame.ALIKE, explanation) if hardware else found(Blame.FOLLOWED, explanation, predecessors)
    if not hardware:
        return found(Blame.REPEATED, f"It was the first to fail twice in a row ({what}).")
    if last.cause == SLOW:  # a run that is paused or gone may need every node when it comes back
        held = last.node in run.assigned or _has_pod(run, last.node)
        return found(Blame.SLOW, f"It is slow ({what}).") if held else None
    if again and last.lasted_s < SOON_S:
        return found(Blame.UNUSABLE, f"Its hardware failed again, soon after the restart ({what}).")
    return found(Blame.HARDWARE, f"Its hardware failed ({what}).")


def _has_pod(run: WatchedRun, node: str) -> bool:
    return any(node_of(pod) == node and not pod["metadata"].get("deletionTimestamp") for pod in run.pods)


def _preceded(node: Object, seen: NodeFailure, now: float) -> bool:
    """Whether this is the failure that the node was quarantined for."""
    record = records.quarantine_of(node)
    if not record or record.cause != seen.cause or not record.is_about(seen.namespace, seen.run):
        return False
    if seen.cause in HARDWARE:
        return now - record.at < FRESH_S
    # A node that was cleared still counts for that pod's later nodes, or each would be quarantined in turn.
    recent = seen.attempt - record.attempt <= FOLLOWS_WITHIN or not records.is_quarantined(node)
    return record.index == seen.index and recent


def _short_of_gpus(view: View, run: WatchedRun, now: float) -> Iterator[SuspectNode]:
    """A Ready node that offers too few GPUs holds up the pod that is pinned to it, and Kueue does not replace it."""
    short = {}
    for pod in run.pods:
        unplaced, node = condition(pod, "PodScheduled", "False"), view.nodes.get(node_of(pod))
        if not unplaced or has_ended(pod) or not node or not condition(node, "Ready") or records.is_quarantined(node):
            continue
        offered, before = offered_gpus(node), records.quarantine_of(node)
        since = max(unix(unplaced.get("lastTransitionTime")), before.at if before else 0)
        if offered < gpus_of(pod) and now - since > UNSCHEDULABLE_S:
            short[node_of(pod)] = f"It offers {offered} of the {gpus_of(pod)} GPUs that run {run.name} waits for."
    if not _are_many(len(short), run):
        for name, explanation in short.items():
            yield SuspectNode(name, run, Blame.UNUSABLE, "gpus_missing", explanation)


def _without_sidecar(view: View, run: WatchedRun) -> Iterator[SuspectNode]:
    """TCPXO's daemon does not start on a bad host. If it starts on few, the cluster or the values are at fault."""
    down = {}
    for pod in run.pods:
        status = failing_sidecar(pod)
        if status and gpus_of(pod):
            down[node_of(pod)] = pod, status
    running = sum(dig(pod, "status", "phase") == "Running" for pod in run.pods)
    if 2 * running < run.size or _are_many(len(down), run):
        return
    for name in sorted(down.keys() & view.nodes.keys()):
        pod, status = down[name]
        if not _dealt_with(view.nodes[name], created_at(pod)):
            explanation = f"The sidecar {status['name']} of run {run.name} starts on other nodes, and not on it."
            yield SuspectNode(name, run, Blame.UNUSABLE, "sidecar_down", explanation)
