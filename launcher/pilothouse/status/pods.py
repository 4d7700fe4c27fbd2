"""Why pods do not start, and why one ended."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from pilothouse.clients.kube_kinds import Object, condition, dig, name_of
from pilothouse.status.findings import ADMIN_PAGE, clause
from pilothouse_keeper.objects import failing_sidecar
from pilothouse_pod.records import exit_codes

_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_VERDICT = re.compile(r"Failed \(\w+\): (.+)\nWhere: (.+)")  # pilothouse_pod.supervisor.verdict.describe
_ADVICE = {
    "image": "check the image's name and workload.imagePullSecrets, then delete the run and deploy again",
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


@dataclass(frozen=True)
class Obstacle:
    kind: str
    what: str  # completes "3 pods ..."
    detail: str
    waiting_helps: bool | None = False

    @property
    def advice(self) -> str:
        return _ADVICE[self.kind]


def event_time(event: Object) -> str:
    times = (dig(event, "series", "lastObservedTime"), event.get("lastTimestamp"), event.get("eventTime"))
    return str(next(filter(None, times), dig(event, "metadata", "creationTimestamp", default="")))


def events_by_object(events: list[Object]) -> dict[str, list[Object]]:
    """By UID, or by name for an event that gives none. Newest first."""
    grouped: dict[str, list[Object]] = {}
    for event in sorted(events, key=event_time, reverse=True):
        about = event.get("involvedObject") or {}
        grouped.setdefault(about.get("uid") or about.get("name", ""), []).append(event)
    return grouped


def events_about(document: Object, grouped: dict[str, list[Object]]) -> list[Object]:
    return grouped.get(document["metadata"].get("uid", ""), []) + grouped.get(name_of(document), [])


def _statuses(pod: Object) -> Iterator[Object]:
    yield from dig(pod, "status", "initContainerStatuses", default=[])
    yield from dig(pod, "status", "containerStatuses", default=[])


def is_cut_off(pod: Object) -> bool:
    """When a node falls silent, Kubernetes changes the one condition and leaves the kubelet's others as they were."""
    return bool(condition(pod, "Ready", "False") and condition(pod, "ContainersReady"))


def main_container(pod: Object) -> str:
    """Webhooks may put a sidecar first."""
    named = dig(pod, "metadata", "annotations", "kubectl.kubernetes.io/default-container")
    return str(named or pod["spec"]["containers"][0]["name"])


def container_to_read(pod: Object) -> str:
    """The main container once it has started, else an init container that failed, else none."""
    main = main_container(pod)
    if any(
        s["name"] == main and dig(s, "state", default={}).keys() & {"running", "terminated"} for s in _statuses(pod)
    ):
        return main
    failed = next((s["name"] for s in _statuses(pod) if dig(s, "state", "terminated", "exitCode")), "")
    return failed or ("" if dig(pod, "status", "phase") == "Pending" else main)


def _obstacle(pod: Object, events: list[Object]) -> Obstacle | None:
    for status in _statuses(pod):
        waiting = dig(status, "state", "waiting", default={})
        if waiting.get("reason") in _IMAGE_REASONS:
            # The back-off message replaces the registry's answer, which the event keeps.
            said = [e["message"] for e in events if e.get("message", "").startswith("Failed to pull")]
            detail = said[0] if said else waiting.get("message") or waiting["reason"]
            passing = re.search("(?i)timeout|too ?many ?requests|QPS exceeded|connection reset", detail)
            return Obstacle("image", f"cannot pull the image {status.get('image')}", detail, None if passing else False)
        if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
            return Obstacle("config", "cannot create a container", waiting.get("message", ""))
    if sidecar := failing_sidecar(pod):
        log = f"kubectl logs {name_of(pod)} -c {sidecar['name']} -n {dig(pod, 'metadata', 'namespace')} --previous"
        detail = f"it has been restarted {sidecar['restartCount']} times, and `{log}` says why"
        return Obstacle("sidecar", f"cannot start the sidecar {sidecar['name']}", detail, None)
    unplaced = condition(pod, "PodScheduled", "False") or {}
    # SchedulingGated is Kueue at work, and the condition stays for a moment after the gate has gone.
    if unplaced.get("message") and unplaced.get("reason") != "SchedulingGated":
        if re.search(r"persistentvolumeclaim \S+ not found", unplaced["message"]):
            return Obstacle("mount", "cannot mount a volume", unplaced["message"])
        about_claim = re.search("(?i)resourceclaim|cannot allocate all claims", unplaced["message"])
        return Obstacle("claim" if about_claim else "schedule", "cannot be scheduled", unplaced["message"], None)
    # Once the kubelet has made the sandbox, earlier warnings about mounts and claims are history.
    begun = any(dig(s, "state", "running") or dig(s, "state", "terminated") for s in _statuses(pod))
    past_sandbox = begun or condition(pod, "PodReadyToStartContainers")
    for event in events:
        message = event.get("message", "")
        lasting = re.search("(?i)PermissionDenied|Unauthenticated|NotFound|not found|doesn't exist|Invalid", message)
        # GCS FUSE reports a refused bucket only after its sidecar has started.
        if event.get("reason") in _EVENTS and (not past_sandbox or (lasting and "gcsfuse" in message)):
            return Obstacle(*_EVENTS[event["reason"]], message, False if lasting else None)
    return None


def commonest_obstacle(pending: list[Object], events: dict[str, list[Object]]) -> tuple[Obstacle, list[Object]] | None:
    """The obstacle that holds most pods, a lasting one before any other, and those pods."""
    found = [(obstacle, pod) for pod in pending if (obstacle := _obstacle(pod, events_about(pod, events)))]
    if not found:
        return None
    counts = Counter(obstacle.what for obstacle, _ in found)
    worst = max((obstacle for obstacle, _ in found), key=lambda o: (o.waiting_helps is False, counts[o.what]))
    return worst, [pod for obstacle, pod in found if obstacle.what == worst.what]


def place_of(pod: Object) -> str:
    node = dig(pod, "spec", "nodeName")
    return name_of(pod) + (f" on {node}" if node else "")


def why_failed(failed: list[Object]) -> str:
    """What the first pod to fail by itself said. The others were only stopped after it."""
    ends: list[tuple[Object, Object]] = []
    for pod in failed:
        states = [dig(status, "state", "terminated", default={}) for status in _statuses(pod)]
        # The last container to be listed is the trainer, or the init container that kept it from starting.
        ends.append((pod, next((state for state in reversed(states) if state.get("exitCode")), {})))
    if not ends:
        return ""
    pod, end = min(ends, key=lambda e: (e[1].get("exitCode") == exit_codes.INTERRUPTED, e[1].get("finishedAt") or "~"))
    if not end:
        return f"pod {place_of(pod)} failed: {clause(dig(pod, 'status', 'message') or dig(pod, 'status', 'reason'))}"
    text = f"pod {place_of(pod)} exited with code {end['exitCode']}"
    if end.get("reason") == "OOMKilled":
        return f"{text}, out of host memory"
    message = end.get("message", "").strip()
    if verdict := _VERDICT.match(message):  # all pods share it, so it may be about another pod
        return f"{clause(verdict[1])} ({clause(verdict[2])})"
    # Without a message of its own, a container gets the end of its log.
    return f"{text}: {clause(message.splitlines()[-1])}" if message else text
