"""What a release's Kubernetes objects say about a failure, or about why it does not start."""

from collections.abc import Iterator
from dataclasses import replace

from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.logs.times import leading_time
from pilothouse.status import node_trouble, pods
from pilothouse.status.diagnosis.messages import read_verdict, recognise
from pilothouse.status.diagnosis.result import Cause
from pilothouse.status.snapshot import STAGE, Snapshot
from pilothouse.status.state import State
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import FATAL, FAULT, UNKNOWN, Failure
from pilothouse_pod.telemetry import signatures
from pilothouse_pod.telemetry.failures import failure_of, located

PATIENCE_S = 300  # mounts and device claims often fail a few times before they work
_REPAIRS_SHOWN = 5


def in_phase(snapshot: Snapshot, phase: str) -> list[Object]:
    return [pod for pod in snapshot.pods if dig(pod, "status", "phase") == phase]


def start_obstacle(snapshot: Snapshot, state: State, now: float) -> tuple[Cause, bool] | None:
    """What keeps the run from starting, and whether it has lasted or will last."""
    pending = in_phase(snapshot, "Pending")
    lasting = state.phase in ("blocked", "stuck")
    fallback = Failure(cause="cannot_start", kind=FAULT, summary=state.sentence, advice=state.advice)
    if found := pods.commonest_obstacle(pending, pods.events_by_object(snapshot.events)):
        obstacle, (pod, *_) = found
        known = failure_of(signatures.named("image_not_pulled"), obstacle.detail) if obstacle.kind == "image" else None
        failure = known or recognise(obstacle.detail) or replace(fallback, evidence=obstacle.detail)
        created = leading_time(pod["metadata"]["creationTimestamp"]) or now
        return _at_pod(failure, pod), lasting or now - created > PATIENCE_S
    if not lasting:
        return None
    recognised = next(filter(None, map(recognise, _complaints(snapshot))), None)
    gated = [pod for pod in pending if dig(pod, "spec", "schedulingGates")]
    if gated and not recognised:
        return _at_pod(failure_of(signatures.named("pods_gated"), f"SchedulingGated. {state.sentence}"), gated[0]), True
    return Cause(failure=recognised or fallback, source=state.name, stage=state.stage), True


def repairs(snapshot: Snapshot) -> list[Cause]:
    """The latest that the keeper or `heal` has said, oldest first. It knows of marks and outages that no log shows."""
    return [
        Cause(failure=Failure(cause="node_repair", kind=signatures.WARNING, summary=str(event.get("message"))))
        for event in reversed(node_trouble.repairs_told(snapshot)[:_REPAIRS_SHOWN])
    ]


def _complaints(snapshot: Snapshot) -> Iterator[str]:
    yield str(dig(condition(snapshot.workload, "QuotaReserved", "False"), "message", default=""))
    events = pods.events_by_object(snapshot.events)
    for document in (snapshot.jobset, *snapshot.jobs):
        yield from (str(event.get("message")) for event in pods.events_about(document, events))


def ended_container(pod: Object) -> tuple[str, Object]:
    """The name and last state of the container that failed the pod. Sidecars come first, and end after it."""
    statuses = [
        *dig(pod, "status", "initContainerStatuses", default=[]),
        *dig(pod, "status", "containerStatuses", default=[]),
    ]
    ended = [(status["name"], dig(status, "state", "terminated", default={})) for status in reversed(statuses)]
    return next((entry for entry in ended if entry[1].get("exitCode")), ("workload", {}))


def stored_verdict(pod: Object) -> Failure | None:
    """The supervisor's verdict, from the termination message."""
    state = ended_container(pod)[1]
    return read_verdict(state.get("message", ""), fatal=state.get("exitCode") == exit_codes.FATAL)


def killed_by_kubernetes(failed: list[Object]) -> Cause | None:
    """The first pod that the kubelet or the kernel ended, which its supervisor had no chance to explain."""
    for pod in sorted(failed, key=lambda pod: ended_container(pod)[1].get("finishedAt") or ""):
        status, state = pod["status"], ended_container(pod)[1]
        said = f"{status.get('reason') or state.get('reason', '')}: {status.get('message', '')}".strip(": ")
        if failure := recognise(said):
            return _at_pod(failure, pod)
        if status.get("reason") and not was_stopped(pod):
            return _at_pod(failure_of(None, said), pod)
    return None


def was_stopped(pod: Object) -> bool:
    return bool(condition(pod, "DisruptionTarget") or dig(pod, "metadata", "deletionTimestamp"))


def bare_exit(failed: list[Object]) -> Cause | None:
    """The first container to fail, when nothing says why."""
    ends = [(pod, *ended_container(pod)) for pod in failed if not was_stopped(pod)]
    ends = [end for end in ends if end[2].get("exitCode") not in (None, exit_codes.INTERRUPTED)]
    if not ends:
        return None
    pod, container, state = min(ends, key=lambda end: end[2].get("finishedAt") or "~")
    failure = Failure(
        cause="container_failed",
        kind=FATAL if state["exitCode"] == exit_codes.FATAL else UNKNOWN,
        summary=f"Container {container} exited with code {state['exitCode']}.",
        evidence=state.get("message", "").strip().rpartition("\n")[2] or state.get("reason", ""),
        advice=f"Read its log: kubectl logs {name_of(pod)} -c {container} -n {pod['metadata']['namespace']}",
    )
    return _at_pod(failure, pod)


def _at_pod(failure: Failure, pod: Object) -> Cause:
    placed = located(failure, name_of(pod), dig(pod, "spec", "nodeName", default=""))
    return Cause(failure=placed, source=name_of(pod), stage=label(pod, STAGE))
