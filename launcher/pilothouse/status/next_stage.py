"""Why a chain does not go on to its next stage: another phase, its controller, a deleted JobSet, or an old Kueue."""

from typing import NamedTuple

from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.status import jobsets, phases, pods
from pilothouse.status.findings import ADMIN_PAGE, Headline, Notice, Phase, clause
from pilothouse.status.snapshot import Snapshot
from pilothouse_keeper.objects import annotation, container_statuses, created_at, is_live, unix
from pilothouse_keeper.runs import is_active
from pilothouse_pod.records.artifact_format import FAULT, Failure
from pilothouse_pod.records.chain import AFTER, PHASE, is_gated
from pilothouse_pod.records.formatting import duration

CONTROLLER_DOWN, STAGE_DELETED, GATE_IGNORED = "controller_down", "stage_deleted", "gate_ignored"
PHASE_FAILED = "phase_failed"
NEW_POD_S = 30  # for the controller's pod to be made and scheduled
OVERDUE_S = 120  # for it to start, and then for it to open a gate, which takes it seconds

_DEPLOY_AGAIN = "delete the run and deploy it again, which keeps its finished stages and its checkpoints"


class _Problem(NamedTuple):
    what: str  # completes "its controller ..."
    advice: str
    waiting_helps: bool | None = False


def explain_gate(snapshot: Snapshot, now: float) -> Headline:
    """For a stage whose turn in its own chain has come, and which the controller has not started."""
    if phases.awaited(snapshot.jobset, snapshot.siblings):
        return _waiting_for_phase(snapshot)
    stage, waited_s = snapshot.stage_in_words, now - _turn_came_at(snapshot)
    problem = _controller_problem(snapshot, now, waited_s) or _idle_controller(snapshot, now, waited_s)
    if problem:
        sentence = f"Cannot start {stage}: its controller {problem.what}."
        return _held_up(snapshot, CONTROLLER_DOWN, sentence, problem.advice, problem.waiting_helps)
    helps = True if waited_s <= OVERDUE_S else None  # its pod is new, and may be the latest of many
    return Headline("queued", f"Waiting for its controller to start {stage}.", "", helps)


def awaited_phase(snapshot: Snapshot) -> str:
    other = phases.named(phases.awaited(snapshot.jobset, snapshot.siblings), snapshot.siblings)
    return label(other, PHASE) if other else ""


def _waiting_for_phase(snapshot: Snapshot) -> Headline:
    in_the_way = phases.obstacle(snapshot.jobset, snapshot.siblings)
    failed, where = phases.named(in_the_way, snapshot.siblings), f"-n {snapshot.namespace}"
    if failed:
        sentence = f"Cannot start {snapshot.stage_in_words}: it needs phase {label(failed, PHASE)}, which has failed."
        return _held_up(snapshot, PHASE_FAILED, sentence, f"pilothouse diagnose {jobsets.release_of(failed)} {where}")
    if in_the_way:
        sentence = f"Cannot start {snapshot.stage_in_words}: it needs the JobSet {in_the_way}, which was deleted."
        return _held_up(snapshot, STAGE_DELETED, sentence, _DEPLOY_AGAIN)
    work = "finish its training" if snapshot.jobset is jobsets.main_jobset(snapshot.chain) else "prepare its data"
    return Headline("queued", f"Waiting for phase {awaited_phase(snapshot)} to {work}.", "", True)


def deleted_stage(snapshot: Snapshot) -> Headline | None:
    """If the run has come as far as it can without a JobSet that is gone."""
    names, missing = jobsets.chain_names(snapshot.jobset), _missing(snapshot)
    if not missing:
        return None
    position = names.index(name_of(snapshot.jobset))
    if jobsets.is_completed(snapshot.jobset):
        needed = names[position + 1 :]
    elif is_gated(snapshot.jobset):
        needed = [*names[:position][-1:], snapshot.name]  # the controller reads the chain from the last of these
    else:
        return None
    gone = next((name for name in needed if name in missing), None)
    if not gone:
        return None
    sentence = f"Cannot go on: its JobSet {gone} was deleted."
    return _held_up(snapshot, STAGE_DELETED, sentence, _after_deletion(snapshot, gone))


def quota_held_by_later_stage(snapshot: Snapshot) -> Headline | None:
    """For a current stage that waits in its queue. Kueue before 0.19 admits a JobSet in spite of its gate."""
    refusal = condition(snapshot.workload, "QuotaReserved", "False") or {}
    early = _admitted_early(snapshot)
    if not early or "assign flavors" not in refusal.get("message", ""):
        return None
    stage, workload = early[0]
    sentence = (
        f"Hangs before {snapshot.stage_in_words}: Kueue has admitted stage {stage} before its turn, "
        "and that holds quota which this one needs."
    )
    return _held_up(snapshot, GATE_IGNORED, sentence, _give_back(snapshot, stage, workload))


def coming_trouble(snapshot: Snapshot, now: float) -> list[Notice]:
    """What does not hold up the current stage, but will stop a later one, or wastes GPUs."""
    notices = []
    names = jobsets.chain_names(snapshot.jobset)
    for gone in _missing(snapshot):
        if names.index(gone) > names.index(name_of(snapshot.jobset)):
            summary = f"Its JobSet {gone} was deleted, so the run cannot finish."
            notices.append(Notice(STAGE_DELETED, summary, _after_deletion(snapshot, gone)))
    if any(map(is_gated, snapshot.later)) or awaited_phase(snapshot):
        problem = _controller_problem(snapshot, now, now - unix(jobsets.created_at(snapshot.chain)))
        if problem:
            summary = f"The next stage will not start, as its controller {problem.what}."
            notices.append(Notice(CONTROLLER_DOWN, summary, problem.advice))
    for stage, workload in _admitted_early(snapshot):
        summary = f"Kueue has admitted stage {stage} before its turn, so its GPUs are idle."
        notices.append(Notice(GATE_IGNORED, summary, _give_back(snapshot, stage, workload)))
    return notices


def _held_up(snapshot: Snapshot, cause: str, sentence: str, advice: str, helps: bool | None = False) -> Headline:
    admitted = condition(snapshot.workload, "QuotaReserved") and not jobsets.is_finished(snapshot.jobset)
    phase: Phase = "stuck" if admitted or _admitted_early(snapshot) else "blocked"
    failure = Failure(cause=cause, kind=FAULT, summary=sentence, advice=advice)
    return Headline(phase, sentence, advice, helps, failure)


def _missing(snapshot: Snapshot) -> list[str]:
    present = set(map(name_of, snapshot.chain))
    return [name for name in jobsets.chain_names(snapshot.jobset) if name not in present]


def _after_deletion(snapshot: Snapshot, gone: str) -> str:
    names = jobsets.chain_names(snapshot.jobset)
    if snapshot.name in names[: names.index(gone)]:  # only the export follows training
        return f"once the training has succeeded, run `pilothouse export {snapshot.name} -n {snapshot.namespace}`"
    return _DEPLOY_AGAIN


def _admitted_early(snapshot: Snapshot) -> list[tuple[str, Object]]:
    """Each later stage that holds quota, with its Workload."""
    found = []
    for jobset in filter(is_gated, snapshot.later):
        workload = snapshot.other_workloads.get(name_of(jobset))
        if workload and condition(workload, "QuotaReserved") and is_active(workload):
            found.append((jobsets.current_stage(jobset).name, workload))
    return found


def _give_back(snapshot: Snapshot, stage: str, workload: Object) -> str:
    where = f"-n {snapshot.namespace}"
    patch = f"""kubectl patch workload {name_of(workload)} {where} --type=merge -p '{{"spec":{{"active":false}}}}'"""
    return (
        f"have Kueue upgraded to 0.19, as in {ADMIN_PAGE}. Until then, `{patch}` frees the quota, "
        f"and `pilothouse resume {snapshot.name} {where}` starts stage {stage} when its turn has come"
    )


def _turn_came_at(snapshot: Snapshot) -> float:
    before = [*snapshot.earlier, phases.named(annotation(snapshot.jobset, AFTER), snapshot.siblings)]
    completed = [(condition(jobset, "Completed") or {}).get("lastTransitionTime") for jobset in before]
    return max(map(unix, [snapshot.jobset["metadata"]["creationTimestamp"], *completed]))


def _controller(snapshot: Snapshot) -> Object | None:
    """The pod that runs, or else the newest. During a change of its image there are two."""
    alive = filter(is_live, snapshot.controllers)
    return max(alive, key=lambda pod: (_running_since(pod), created_at(pod)), default=None)


def _running_since(pod: Object) -> float:
    return max((unix(dig(each, "state", "running", "startedAt")) for each in container_statuses(pod)), default=0.0)


def _controller_problem(snapshot: Snapshot, now: float, needed_for_s: float) -> _Problem | None:
    if "pods" in snapshot.hidden:
        return None
    pod = _controller(snapshot)
    if not pod:
        return _without_pod(snapshot) if needed_for_s > NEW_POD_S else None
    where = f"{name_of(pod)} -n {snapshot.namespace}"
    other_image = f"`pilothouse update {snapshot.release} -n {snapshot.namespace} --set controller.image=IMAGE`"
    for status in container_statuses(pod):
        ended = dig(status, "state", "terminated") or dig(status, "lastState", "terminated", default={})
        if status.get("restartCount") and ended and not _running_since(pod):
            why = clause(ended.get("message", "").strip().rpartition("\n")[2] or ended.get("reason"))
            advice = f"`kubectl logs {where}` says more; {other_image} gives it another image with Python 3"
            return _Problem(f"keeps crashing, with exit code {ended.get('exitCode')}: {why or 'no message'}", advice)
    if pods.is_cut_off(pod):
        advice = f"Kubernetes should replace it within a minute; if not, run `kubectl delete pod {where} --wait=false`"
        return _Problem(f"is on node {dig(pod, 'spec', 'nodeName')}, which does not answer", advice, None)
    if dig(pod, "status", "phase") != "Pending":
        return None
    age_s, describe = now - created_at(pod), f"`kubectl describe pod {where}` says more"
    found = pods.commonest_obstacle([pod], pods.events_by_object(snapshot.events))
    if found:
        obstacle = found[0]
        what = f"{obstacle.what}: {clause(obstacle.detail)}"
        if obstacle.kind == "image":
            advice = f"name an image with Python 3 that the nodes can pull: {other_image}"
            return _Problem(what, advice, obstacle.waiting_helps)
        if obstacle.kind == "schedule" and needed_for_s > NEW_POD_S:
            return _Problem(what, "it needs room for one small pod, on a node without a taint or one that it tolerates")
        if age_s > NEW_POD_S:
            return _Problem(what, describe, obstacle.waiting_helps)
    return _Problem(f"has not started in {duration(age_s, brief=True)}", describe, None) if age_s > OVERDUE_S else None


def _without_pod(snapshot: Snapshot) -> _Problem:
    deployment = f"{snapshot.release}-controller"
    for event in pods.newest_first(snapshot.events):
        about = event.get("involvedObject") or {}
        owner = (about.get("kind"), about.get("namespace"), about.get("name", "").rpartition("-")[0])
        if event.get("reason") == "FailedCreate" and owner == ("ReplicaSet", snapshot.namespace, deployment):
            what = f"has no pod, as that cannot be created: {clause(event.get('message'))}"
            return _Problem(what, "correct the cause, and the run goes on by itself")
    describe = f"`kubectl describe deployment {deployment} -n {snapshot.namespace}`"
    return _Problem("has no pod", f"{describe} says why; if that Deployment is gone, {_DEPLOY_AGAIN}")


def _idle_controller(snapshot: Snapshot, now: float, waited_s: float) -> _Problem | None:
    """Nothing that we can see is wrong with it, and yet the gate stays."""
    if waited_s <= OVERDUE_S:
        return None
    what, pod = f"has not done so in {duration(waited_s, brief=True)}", _controller(snapshot)
    if not pod:
        return _Problem(what, "ask someone who may read the namespace's pods", None)
    if not 0 < _running_since(pod) < now - NEW_POD_S:
        return None
    logs = f"`kubectl logs {name_of(pod)} -n {snapshot.namespace}`"
    return _Problem(what, f"{logs} says why; it needs its Role, and a network policy that lets it reach the API server")
