"""Why pods do not start, and why they failed. Both `status` and `diagnose` get their answers here."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

from pilothouse.clients.kube_kinds import Object, condition, dig, name_of
from pilothouse.status.findings import ADMIN_PAGE, clause
from pilothouse.status.messages import INTERRUPTED, UNRECOGNISED, named_failure, read_verdict, recognise
from pilothouse_keeper.objects import CONTAINER, container_statuses, failed_container, failing_sidecar
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import FATAL, KINDS, PEER_FAILED, UNKNOWN, Failure
from pilothouse_pod.telemetry import signatures

STOPPED = (INTERRUPTED.cause, "terminated")  # the causes of a pod that was stopped from outside
_INCONCLUSIVE = ("peer_lost", "silent_pod", "launcher_failed")  # causes that say what happened, but not why

_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_TEMPORARY_PULL_ERROR = re.compile("(?i)timeout|too ?many ?requests|QPS exceeded|connection reset")
_LASTING_ERROR = re.compile("(?i)PermissionDenied|Unauthenticated|NotFound|not found|doesn't exist|Invalid")
# By kind of obstacle, for one that no signature knows.
_ADVICE = {
    "mount": f"check that the bucket or PVC exists and that the pods' service account may use it; see {ADMIN_PAGE}",
    "claim": "check the DRA driver's pods on that node, and that no other ComputeDomain holds it",
    "config": "create the missing Secret or key, and the pods start by themselves",
    "sandbox": "check that network.mode and network.subnetworks suit the cluster",
    "sidecar": f"on a few nodes, `pilothouse nodes quarantine NODE`; on all, check their set-up against {ADMIN_PAGE}",
    "schedule": "`pilothouse doctor` with the run's recipe compares it with the nodes",
}
# The kubelet's event reason -> the kind of obstacle, and our words for it.
_EVENTS = {
    "FailedMount": ("mount", "cannot mount a volume"),
    "FailedAttachVolume": ("mount", "cannot attach a volume"),
    "FailedPrepareDynamicResources": ("claim", "cannot prepare a device claim"),
    "FailedResourceClaimCreation": ("claim", "cannot get a device claim"),
    "FailedCreatePodSandBox": ("sandbox", "cannot get a network"),
}


def events_by_object(events: list[Object]) -> dict[str, list[Object]]:
    """By UID, or by name for an event that gives none. Newest first."""
    grouped: dict[str, list[Object]] = {}
    for event in newest_first(events):
        about = event.get("involvedObject") or {}
        grouped.setdefault(about.get("uid") or about.get("name", ""), []).append(event)
    return grouped


def newest_first(events: list[Object]) -> list[Object]:
    return sorted(events, key=_event_time, reverse=True)


def _event_time(event: Object) -> str:
    times = (dig(event, "series", "lastObservedTime"), event.get("lastTimestamp"), event.get("eventTime"))
    return str(next(filter(None, times), dig(event, "metadata", "creationTimestamp", default="")))


def events_about(document: Object, grouped: dict[str, list[Object]]) -> list[Object]:
    return grouped.get(document["metadata"].get("uid", ""), []) + grouped.get(name_of(document), [])


def is_cut_off(pod: Object) -> bool:
    """Whether its node has stopped answering. Kubernetes then changes `Ready` and leaves the other conditions."""
    return bool(condition(pod, "Ready", "False") and condition(pod, "ContainersReady"))


def main_container(pod: Object) -> str:
    """Webhooks may put a sidecar first."""
    named = dig(pod, "metadata", "annotations", "kubectl.kubernetes.io/default-container")
    return str(named or pod["spec"]["containers"][0]["name"])


def container_to_read(pod: Object) -> str:
    """The main container once it has started, else an init container that failed, else none."""
    main, statuses = main_container(pod), container_statuses(pod)
    if any(status["name"] == main and _has_started(status) for status in statuses):
        return main
    for status in statuses:
        if dig(status, "state", "terminated", "exitCode"):
            return str(status["name"])
    return "" if dig(pod, "status", "phase") == "Pending" else main


def _has_started(container_status: Object) -> bool:
    state = container_status.get("state") or {}
    return "running" in state or "terminated" in state


def place_of(pod: Object) -> str:
    node = dig(pod, "spec", "nodeName")
    return f"{name_of(pod)} on {node}" if node else name_of(pod)


def at_pod(failure: Failure, pod: Object) -> Failure:
    from pilothouse_pod.telemetry.failures import located  # slow to import, and needed only after a failure

    return located(failure, name_of(pod), dig(pod, "spec", "nodeName", default=""))


# Why pods do not start.


@dataclass(frozen=True)
class Obstacle:
    kind: str
    what: str  # completes "3 pods ..."
    detail: str  # from Kubernetes
    waiting_helps: bool | None = False

    @property
    def known_failure(self) -> Failure | None:
        """From the table of signatures, which has more exact advice."""
        if self.kind != "image":
            return recognise(self.detail)
        failure = named_failure("image_not_pulled", self.detail)
        return replace(failure, advice=f"{failure.advice} If one is wrong, delete the run and deploy again.")

    @property
    def general_advice(self) -> str:
        return _ADVICE.get(self.kind, "")


def commonest_obstacle(pending: list[Object], events: dict[str, list[Object]]) -> tuple[Obstacle, list[Object]] | None:
    """The obstacle that holds most pods, a lasting one before any other, and those pods."""
    found = []
    for pod in pending:
        obstacle = _obstacle(pod, events_about(pod, events))
        if obstacle:
            found.append((obstacle, pod))
    if not found:
        return None
    counts = Counter(obstacle.what for obstacle, _ in found)
    worst = max((each for each, _ in found), key=lambda each: (each.waiting_helps is False, counts[each.what]))
    return worst, [pod for obstacle, pod in found if obstacle.what == worst.what]


def _obstacle(pod: Object, events: list[Object]) -> Obstacle | None:
    return _container_obstacle(pod, events) or _scheduling_obstacle(pod) or _kubelet_obstacle(pod, events)


def _container_obstacle(pod: Object, events: list[Object]) -> Obstacle | None:
    for status in container_statuses(pod):
        waiting = dig(status, "state", "waiting", default={})
        if waiting.get("reason") in _IMAGE_REASONS:
            # The back-off message replaces the registry's answer, which the event keeps.
            answers = (event["message"] for event in events if event.get("message", "").startswith("Failed to pull"))
            detail = next(answers, waiting.get("message") or waiting["reason"])
            waiting_helps = None if _TEMPORARY_PULL_ERROR.search(detail) else False
            return Obstacle("image", f"cannot pull the image {status.get('image')}", detail, waiting_helps)
        if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
            return Obstacle("config", "cannot create a container", waiting.get("message", ""))
    sidecar = failing_sidecar(pod)
    if not sidecar:
        return None
    log = f"kubectl logs {name_of(pod)} -c {sidecar['name']} -n {dig(pod, 'metadata', 'namespace')} --previous"
    detail = f"it has been restarted {sidecar['restartCount']} times, and `{log}` says why"
    return Obstacle("sidecar", f"cannot start the sidecar {sidecar['name']}", detail, None)


def _scheduling_obstacle(pod: Object) -> Obstacle | None:
    unscheduled = condition(pod, "PodScheduled", "False") or {}
    message = unscheduled.get("message")
    # SchedulingGated is Kueue at work, and the condition stays for a moment after the gate has gone.
    if not message or unscheduled.get("reason") == "SchedulingGated":
        return None
    if re.search(r"persistentvolumeclaim \S+ not found", message):
        return Obstacle("mount", "cannot mount a volume", message)
    about_claim = re.search("(?i)resourceclaim|cannot allocate all claims", message)
    return Obstacle("claim" if about_claim else "schedule", "cannot be scheduled", message, None)


def _kubelet_obstacle(pod: Object, events: list[Object]) -> Obstacle | None:
    # Once the kubelet has made the sandbox, earlier warnings about mounts and claims no longer apply.
    has_sandbox = any(map(_has_started, container_statuses(pod))) or condition(pod, "PodReadyToStartContainers")
    for event in events:
        if event.get("reason") not in _EVENTS:
            continue
        message = event.get("message", "")
        lasting = _LASTING_ERROR.search(message)
        # GCS FUSE reports a refused bucket only after its sidecar has started.
        if not has_sandbox or (lasting and "gcsfuse" in message):
            kind, what = _EVENTS[event["reason"]]
            return Obstacle(kind, what, message, False if lasting else None)
    return None


# Why pods failed.


@dataclass(frozen=True)
class PodFailure:
    failure: Failure
    clause: str  # the same, to end a sentence with


def explain_failure(failed: list[Object], from_logs: Failure | None = None) -> PodFailure | None:
    """The first cause of an attempt's failure, from its failed pods.

    `diagnose` also reads their logs, and passes what it found there in place of their termination messages.
    """
    reported = from_logs or reported_failure(failed)
    found = None
    not_started = [pod for pod in failed if failed_before_start(pod)]
    if not_started and not (reported and is_conclusive(reported) and reported.cause != UNRECOGNISED):
        found = _first_exit(not_started)
    elif not reported or not is_conclusive(reported):
        found = _killed_by_kubernetes(failed)
    elif reported.cause == signatures.KILLED.cause:  # Kubernetes may know who killed the rank
        found = _killed_by_kubernetes([pod for pod in failed if name_of(pod) == reported.pod])
    if found:
        return found
    if reported and reported.cause not in STOPPED:
        return _as_reported(reported)
    return _first_exit(failed) or (_as_reported(reported) if reported else _first_stopped(failed))


def why_failed(failed: list[Object]) -> str:
    """`explain_failure` as a clause. Empty if the pods do not show why."""
    found = explain_failure(failed)
    return found.clause if found else ""


def is_conclusive(failure: Failure) -> bool:
    """False if the pod failed only because a peer did, or if it could not tell why."""
    return failure.kind != PEER_FAILED and failure.cause not in _INCONCLUSIVE


def failed_before_start(pod: Object) -> bool:
    """Whether an init container or a sidecar failed the pod."""
    container, _ = failed_container(pod)
    return container != CONTAINER


def reported_failure(failed: list[Object]) -> Failure | None:
    """The best in the pods' termination messages. They all have the same, unless some were cut off from pod 0."""
    failures = []
    for pod in sorted(failed, key=_finished_at):
        _, ended = failed_container(pod)
        failure = read_verdict(ended.get("message", ""), fatal=ended.get("exitCode") == exit_codes.FATAL)
        if failure:
            failures.append(failure)
    return min(failures, key=_precedence, default=None)


def _precedence(failure: Failure) -> tuple[int, bool, float]:
    kind = failure.kind if failure.kind in KINDS else UNKNOWN  # a later release may add kinds
    vague = failure.cause == "hang" or not is_conclusive(failure)
    return KINDS.index(kind), vague, failure.at or math.inf


def _as_reported(failure: Failure) -> PodFailure:
    parts = {"pod": failure.pod, "node": failure.node, "rank": failure.rank}
    where = ", ".join(f"{name} {value}" for name, value in parts.items() if value not in ("", None))
    text = f"{clause(failure.summary)} ({clause(where)})" if where else clause(failure.summary)
    if failure.cause == UNRECOGNISED and failure.evidence:
        text += f": {clause(failure.evidence)}"
    return PodFailure(failure, text)


def _killed_by_kubernetes(failed: list[Object]) -> PodFailure | None:
    """The first pod that the kubelet or the kernel ended, which its supervisor had no chance to explain."""
    # A pod that the kubelet turned away has no time, and came first.
    for pod in sorted(failed, key=lambda pod: _finished_at(pod, default="")):
        status, (_, ended) = pod["status"], failed_container(pod)
        text = f"{status.get('reason') or ended.get('reason', '')}: {status.get('message', '')}".strip(": ")
        known = recognise(text)
        if known:
            return PodFailure(at_pod(known, pod), f"pod {place_of(pod)} failed: {clause(known.summary)}")
        if status.get("reason") and not _was_stopped(pod):
            return PodFailure(
                at_pod(named_failure(UNRECOGNISED, text), pod), f"pod {place_of(pod)} failed: {clause(text)}"
            )
    return None


def _first_exit(failed: list[Object]) -> PodFailure | None:
    """The first container to fail by itself, when nothing says why."""
    for pod in sorted(failed, key=_finished_at):
        container, ended = failed_container(pod)
        code = ended.get("exitCode")
        if code in (None, exit_codes.INTERRUPTED) or _was_stopped(pod):
            continue
        # For a container that wrote no termination message, the kubelet stores the end of its log.
        last_line = ended.get("message", "").strip().rpartition("\n")[2]
        namespace = dig(pod, "metadata", "namespace")
        failure = Failure(
            cause="container_failed",
            kind=FATAL if code == exit_codes.FATAL else UNKNOWN,
            summary=f"Container {container} exited with code {code}.",
            evidence=last_line or ended.get("reason", ""),
            advice=f"Read its log: kubectl logs {name_of(pod)} -c {container} -n {namespace}",
        )
        text = f"pod {place_of(pod)} exited with code {code}"
        return PodFailure(at_pod(failure, pod), f"{text}: {clause(last_line)}" if last_line else text)
    return None


def _first_stopped(failed: list[Object]) -> PodFailure | None:
    """The first pod that was evicted, preempted or deleted. The others were told to stop because of it."""
    stopped = [pod for pod in failed if _was_stopped(pod)]
    stopped = stopped or [pod for pod in failed if failed_container(pod)[1].get("exitCode") == exit_codes.INTERRUPTED]
    if not stopped:
        return None
    pod = min(stopped, key=_finished_at)
    why = clause(dig(pod, "status", "message"))
    text = f"pod {place_of(pod)} was stopped from outside"
    return PodFailure(replace(INTERRUPTED, evidence=why), f"{text}: {why}" if why else text)


def _was_stopped(pod: Object) -> bool:
    disrupted = condition(pod, "DisruptionTarget") or condition(pod, "TerminatedByKueue")
    return bool(disrupted or dig(pod, "metadata", "deletionTimestamp"))


def _finished_at(pod: Object, default: str = "9999") -> str:
    _, ended = failed_container(pod)
    return str(ended.get("finishedAt") or default)
