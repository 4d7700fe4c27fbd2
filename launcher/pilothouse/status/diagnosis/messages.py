"""Reading single messages: a supervisor's verdict, and what Kubernetes says."""

import re

from pilothouse_pod.records.artifact_format import ECHO, FATAL, FAULT, UNKNOWN, Failure
from pilothouse_pod.telemetry import signatures
from pilothouse_pod.telemetry.failures import MAX_LINE_BYTES, UNRECOGNISED, failure_of

_VERDICT = re.compile(r"^Failed \((\w+)\): (.*)$", re.MULTILINE)
_WHERE = re.compile(r"^Where: pod (\S*), node ([^\s,]*)(?:, rank (\d{1,7}))?", re.MULTILINE)
_KINDS = {signature.cause: signature.kind for signature in signatures.SIGNATURES}
_KINDS |= dict.fromkeys((UNRECOGNISED, "launcher_failed"), UNKNOWN)

INTERRUPTED = Failure(
    cause="interrupted",
    kind=ECHO,
    summary="The run was stopped from outside: preempted, evicted, paused or deleted. No pod failed.",
    advice="On a cluster it starts again by itself unless it was paused or deleted; `pilothouse status` says which.",
)


def read_verdict(text: str, *, fatal: bool = False) -> Failure | None:
    """The inverse of the supervisor's `describe`. The text omits the kind; the exit code tells if it is fatal."""
    head = _VERDICT.search(text)
    if not head:
        return None
    where = _WHERE.search(text)
    fields = dict(re.findall(r"^(Evidence|Advice): (.*)$", text, re.MULTILINE))
    return Failure(
        cause=head[1],
        kind=FATAL if fatal else _KINDS.get(head[1], FAULT),
        summary=head[2],
        evidence=fields.get("Evidence", ""),
        advice=fields.get("Advice", ""),
        pod=where[1] if where else "",
        node=where[2] if where else "",
        rank=int(where[3]) if where and where[3] else None,
    )


def recognise(message: str) -> Failure | None:
    """The failure that a condition, an event or a container's state describes."""
    line = " ".join(message.split())[:MAX_LINE_BYTES]
    signature = next((entry for entry in signatures.IN_CLUSTER if entry.matches(line)), None)
    return failure_of(signature, line) if signature else None
