"""Failures from single messages: a pod's termination message, and what Kubernetes says."""

from pilothouse_pod.records import termination
from pilothouse_pod.records.artifact_format import ECHO, FATAL, FAULT, UNKNOWN, Failure
from pilothouse_pod.telemetry import signatures
from pilothouse_pod.telemetry.failures import MAX_LINE_BYTES, UNRECOGNISED, failure_of

# For messages of the first release, which do not give the kind.
_KINDS = {signature.cause: signature.kind for signature in signatures.SIGNATURES}
_KINDS |= dict.fromkeys((UNRECOGNISED, "launcher_failed"), UNKNOWN)

INTERRUPTED = Failure(
    cause="interrupted",
    kind=ECHO,
    summary="The run was stopped from outside: preempted, evicted, paused or deleted. No pod failed.",
    advice="On a cluster it starts again by itself unless it was paused or deleted; `pilothouse status` says which.",
)


def read_verdict(text: str, *, fatal: bool = False) -> Failure | None:
    """The failure in a termination message, or in the same lines of a log. `fatal`: the exit code says that it is."""
    message = termination.parse(text)
    if not message or message.outcome != termination.FAILED:
        return None
    kind = message.kind
    if not kind:
        kind = FATAL if fatal else _KINDS.get(message.cause, FAULT)
    return Failure(
        cause=message.cause,
        kind=kind,
        summary=message.summary,
        evidence=message.evidence,
        advice=message.advice,
        at=message.at,
        pod=message.pod,
        node=message.node,
        rank=message.rank,
    )


def recognise(message: str) -> Failure | None:
    """The failure that a condition, an event or a container's state describes."""
    line = " ".join(message.split())[:MAX_LINE_BYTES]
    signature = next((entry for entry in signatures.IN_CLUSTER if entry.matches(line)), None)
    return failure_of(signature, line) if signature else None
