"""Failures from single messages: a pod's termination message, and what Kubernetes says.

Every command that reads a run's state imports this. The log scanner is slow to import, so that waits for a failure.
"""

from dataclasses import replace

from pilothouse_pod.records import termination
from pilothouse_pod.records.artifact_format import FATAL, FAULT, PEER_FAILED, UNKNOWN, Failure
from pilothouse_pod.telemetry import signatures

UNRECOGNISED = "unrecognised"  # the cause of an error that no signature knows
# For messages of the first release, which do not give the kind.
_KINDS = {signature.cause: signature.kind for signature in signatures.SIGNATURES}
_KINDS |= dict.fromkeys((UNRECOGNISED, "launcher_failed"), UNKNOWN)
# An export that fails for one of these may have found a checkpoint damaged.
_DOUBT_CHECKPOINTS = ("bad_configuration", "checkpoint_unreadable", "checkpoint_mismatch", "checkpoint_wrong")

INTERRUPTED = Failure(
    cause="interrupted",
    kind=PEER_FAILED,
    summary="The run was stopped from outside: preempted, evicted, paused, updated or deleted. No pod failed.",
    advice="On a cluster it starts again by itself unless it was paused or deleted; `pilothouse status` says which.",
)


def only_export_failed(cause: str) -> str:
    """What to say first when the export fails after training."""
    if cause in _DOUBT_CHECKPOINTS:
        return "The training succeeded; only the export failed, and it has changed no checkpoint."
    return "The training succeeded and its checkpoints are whole; only the export failed."


def export_again(run: str) -> str:
    """`run` is a release with its options, or a folder."""
    return f"`pilothouse export {run}` tries the export again, with no more training"


def after_training(failure: Failure, run: str) -> Failure:
    """The export's failure, with both of those."""
    summary = f"{only_export_failed(failure.cause)} {failure.summary}"
    return replace(failure, summary=summary, advice=f"{failure.advice} {export_again(run)}.".lstrip())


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
    from pilothouse_pod.telemetry.failures import MAX_LINE_BYTES

    line = " ".join(message.split())[:MAX_LINE_BYTES]
    signature = next((entry for entry in signatures.IN_CLUSTER if entry.matches(line)), None)
    return named_failure(signature.cause, line) if signature else None


def named_failure(cause: str, evidence: str) -> Failure:
    """With the summary and advice of that cause's signature."""
    from pilothouse_pod.telemetry.failures import failure_of

    return failure_of(None if cause == UNRECOGNISED else signatures.named(cause), evidence)
