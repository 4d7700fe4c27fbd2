"""Which nodes the evidence blames, and which it clears."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

from pilothouse_keeper import records
from pilothouse_keeper.evidence import HARDWARE, SLOW, VAGUE, Sighting, gke_mark, sighting
from pilothouse_keeper.objects import (
    GPU,
    Object,
    condition,
    dig,
    failing_sidecar,
    gpus_of,
    has_ended,
    node_of,
    unix,
    whole,
)
from pilothouse_keeper.runs import View, WatchedRun, attempt_of

FRESH_S = 3600  # after which a failure is no longer a reason to act
SETTLE_S = 5  # for the other pods of an attempt to end, and say whether they failed alike
MANY = 4  # nodes that fail alike, or else half of a run's
FOLLOWS_WITHIN = 4  # attempts: two failures, and the free restarts that a swap may take
SOON_S = 1800  # an attempt that fails within this time is taken to have saved nothing
UNSCHEDULABLE_S = 300  # outlasts a restart of the GPU device plugin


class Ground(enum.Enum):
    CRIPPLED = "the run cannot train on it"
    HARDWARE = "its hardware failed once"
    REPEATED = "it was the first to fail twice in a row"
    SLOW = "the probe found it slow"
    MARKED = "GKE has marked it"
    ALIKE = "many nodes failed alike, so it is not to blame"
    FOLLOWED = "the failure followed the run from a quarantined node, so neither is to blame"


@dataclass(frozen=True)
class SuspectNode:
    node: str
    run: WatchedRun
    ground: Ground
    cause: str
    account: str  # a sentence
    last: Sighting | None = None
    others: tuple[str, ...] = ()  # the nodes that the failure has followed the run from


def unrecorded(view: View, run: WatchedRun, now: float) -> list[Sighting]:
    """Settled failures that are in no node's annotation yet. When many fail alike, none is worth storing."""
    fresh = _fresh(view, run, now)
    return [
        seen for seen in fresh if not _is_common(seen, fresh, run) and records.would_store(view.nodes[seen.node], seen)
    ]


def suspects(view: View, run: WatchedRun, now: float) -> Iterator[SuspectNode]:
    stored = [seen for seen in view.failures if seen.run == run.uid]
    told = [seen for seen in view.told if seen.run == run.uid]
    known = {(seen.node, seen.attempt): seen for seen in (*told, *stored, *_fresh(view, run, now))}
    history = [seen for seen in known.values() if _counts(view, seen)]
    ended = all(map(has_ended, run.pods))  # `heal` may come to it the next morning
    said: set[tuple[str, int]] = set()
    for last in {seen.node: seen for seen in sorted(history, key=lambda seen: seen.attempt)}.values():
        if (now - last.at < FRESH_S or (told and ended)) and (last.cause, last.attempt) not in said:
            if (suspect := _judge(view, run, last, history, now)) and suspect.ground is Ground.ALIKE:
                said.add((last.cause, last.attempt))
            yield from [suspect] if suspect else ()
    yield from _short_of_gpus(view, run, now)
    yield from _without_sidecar(view, run)
    for name in sorted({node_of(pod) for pod in run.pods if not has_ended(pod)} & view.nodes.keys()):
        node = view.nodes[name]
        mark, before = gke_mark(node, now), records.quarantine_of(node)
        if mark and not records.is_quarantined(node) and not (before and before.cause == mark[0]):
            yield SuspectNode(name, run, Ground.MARKED, mark[0], f"GKE has marked it ({mark[0]}): {mark[1]}.")


def _fresh(view: View, run: WatchedRun, now: float) -> list[Sighting]:
    living = {attempt_of(pod) for pod in run.pods if not has_ended(pod)}
    return [
        seen
        for seen in filter(None, map(sighting, run.pods + run.gone))
        if _counts(view, seen) and now - seen.at < FRESH_S and (seen.attempt not in living or now - seen.at > SETTLE_S)
    ]


def _counts(view: View, seen: Sighting) -> bool:
    """Not if the node is gone or newer than the failure, nor if a quarantine has dealt with it."""
    if not (node := view.nodes.get(seen.node)) or _dealt_with(node, seen.at):
        return False
    return seen.at >= unix(node["metadata"].get("creationTimestamp"))


def _dealt_with(node: Object, at: float) -> bool:
    """Whether the node is in quarantine, or has been put there since then."""
    return records.is_quarantined(node) or bool((before := records.quarantine_of(node)) and at <= before.at)


def _is_common(seen: Sighting, others: list[Sighting], run: WatchedRun) -> bool:
    return _are_many(_failed_alike(seen, others), run)


def _are_many(nodes: int, run: WatchedRun) -> bool:
    return nodes >= max(2, min(MANY, run.size / 2))


def _failed_alike(seen: Sighting, others: list[Sighting]) -> int:
    """How many nodes did, its own included, counted up to MANY."""
    nodes = {seen.node}
    for other in others:
        if (other.cause, other.attempt) == (seen.cause, seen.attempt):
            nodes.add(other.node)
        if len(nodes) >= MANY:
            break
    return max(len(nodes), 1 + seen.alike)


def _judge(view: View, run: WatchedRun, last: Sighting, history: list[Sighting], now: float) -> SuspectNode | None:
    def found(ground: Ground, account: str, others: tuple[str, ...] = ()) -> SuspectNode:
        return SuspectNode(last.node, run, ground, last.cause, account, last, others)

    what = f"{last.cause} in run {run.name}" + (f", pod {last.pod}: {last.evidence}" if last.evidence else "")
    if _is_common(last, history, run):
        return found(Ground.ALIKE, f"Several nodes failed alike, which points to none of them ({what}).")
    before = [seen for seen in history if (seen.node, seen.attempt) == (last.node, last.attempt - 1)]
    before = [seen for seen in before if seen.cause != SLOW]
    again = bool(before) and not _is_common(before[0], history, run)
    hardware = last.cause in HARDWARE
    if not hardware and (not again or any(_failed_alike(seen, history) > 1 for seen in (last, *before))):
        return None
    if last.cause in VAGUE and run.size < 2:  # no other node shows that the run itself is sound
        return None
    if not hardware and condition(run.workload, "Finished") and not view.told:  # no restart would test the guess
        return None
    predecessors = tuple(name for name, node in view.nodes.items() if name != last.node and _preceded(node, last, now))
    if len(predecessors) >= (MANY - 1 if hardware else 1):
        account = f"The failure has followed the run here from {', '.join(predecessors)} ({what})."
        return found(Ground.ALIKE, account) if hardware else found(Ground.FOLLOWED, account, predecessors)
    if not hardware:
        return found(Ground.REPEATED, f"It was the first to fail twice in a row ({what}).")
    if last.cause == SLOW:  # a run that is paused or gone may need every node when it comes back
        held = last.node in run.assigned or _has_pod(run, last.node)
        return found(Ground.SLOW, f"It is slow ({what}).") if held else None
    if again and last.lasted_s < SOON_S:
        return found(Ground.CRIPPLED, f"Its hardware failed again, soon after the restart ({what}).")
    return found(Ground.HARDWARE, f"Its hardware failed ({what}).")


def _has_pod(run: WatchedRun, node: str) -> bool:
    return any(node_of(pod) == node and not pod["metadata"].get("deletionTimestamp") for pod in run.pods)


def _preceded(node: Object, seen: Sighting, now: float) -> bool:
    """Whether this is the failure that the node was quarantined for."""
    record = records.quarantine_of(node)
    if not record or (record.run, record.cause) != (seen.run, seen.cause):
        return False
    if seen.cause in HARDWARE:
        return now - record.at < FRESH_S
    # A node that was cleared goes on speaking for that pod's next ones, or each would be taken in its turn.
    recent = seen.attempt - record.attempt <= FOLLOWS_WITHIN or not records.is_quarantined(node)
    return record.index == seen.index and recent


def _short_of_gpus(view: View, run: WatchedRun, now: float) -> Iterator[SuspectNode]:
    """A Ready node that offers too few GPUs holds up the pod that is pinned to it, and Kueue does not replace it."""
    short = {}
    for pod in run.pods:
        unplaced, node = condition(pod, "PodScheduled", "False"), view.nodes.get(node_of(pod))
        if unplaced and node and condition(node, "Ready") and not (has_ended(pod) or records.is_quarantined(node)):
            offered, before = whole(dig(node, "status", "allocatable", GPU)), records.quarantine_of(node)
            since = max(unix(unplaced.get("lastTransitionTime")), before.at if before else 0)
            if offered < gpus_of(pod) and now - since > UNSCHEDULABLE_S:
                short[node_of(pod)] = f"It offers {offered} of the {gpus_of(pod)} GPUs that run {run.name} waits for."
    if not _are_many(len(short), run):
        yield from (SuspectNode(name, run, Ground.CRIPPLED, "gpus_missing", account) for name, account in short.items())


def _without_sidecar(view: View, run: WatchedRun) -> Iterator[SuspectNode]:
    """TCPXO's daemon does not start on a bad host. If it starts on few, the cluster or the values are at fault."""
    down = {node_of(pod): (pod, status) for pod in run.pods if (status := failing_sidecar(pod))}
    running = sum(dig(pod, "status", "phase") == "Running" for pod in run.pods)
    if 2 * running < run.size or _are_many(len(down), run):
        return
    for name in sorted(down.keys() & view.nodes.keys()):
        pod, status = down[name]
        if not _dealt_with(view.nodes[name], unix(pod["metadata"]["creationTimestamp"])):
            account = f"The sidecar {status['name']} of run {run.name} starts on other nodes, and not on it."
            yield SuspectNode(name, run, Ground.CRIPPLED, "sidecar_down", account)
