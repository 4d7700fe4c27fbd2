"""What the end of a plain log says, beside the failures in it: a marker, or an error that no rule knows."""

from collections.abc import Sequence
from dataclasses import replace

from pilothouse.status.diagnosis.pod_logs import Log, MainSuspect
from pilothouse.status.diagnosis.result import Cause, Status
from pilothouse_pod.records.artifact_format import ECHO, FATAL, FAULT
from pilothouse_pod.telemetry.failures import MAX_EVIDENCE_CHARS, failure_of

STOPPED = ("terminated", "shutdown_cut_short")
_TIMEOUTS = ("collective_timeout", "expert_exchange_timeout")


def marked_end(logs: Sequence[Log], cases: Sequence[MainSuspect], finding: Cause | None) -> tuple[Status, Cause] | None:
    """What a scheduler or the trainer said of the end, unless a failure came first."""
    finished = any(log.finished for log in logs)
    ends = [(log.end, log) for log in logs if log.end and log.end.marker.failure]
    ends = [(end, log) for end, log in ends if end.marker.status == "failed" or not finished]
    if not ends:
        return None
    end, log = min(ends, key=lambda pair: pair[0].order)
    marker = end.marker
    if finding and (case := next((case for case in cases if case.log.source == finding.source), None)):
        cause, kind = case.failure.cause, case.failure.kind
        follows = case.log is log and case.suspect.line >= end.line and kind != FATAL
        if marker.vague:
            brought_about = follows and (kind != FAULT or cause == "rank_killed")
            gives_way = cause in STOPPED or (marker.status == "interrupted" and brought_about)
        else:  # a run that hangs is ended by its time limit, and that is not why it failed
            hung = marker.status == "interrupted" and cause in _TIMEOUTS
            gives_way = follows or case.suspect.weak or cause == "rank_killed" or (kind == ECHO and not hung)
        if not gives_way:
            return None
    assert marker.failure
    found = log.finding(replace(marker.failure, evidence=end.text[:MAX_EVIDENCE_CHARS]), end.line)
    # The scheduler speaks in one log for all the nodes.
    return marker.status, replace(found, failure=replace(found.failure, node=end.node))


def last_complaint(logs: Sequence[Log]) -> Cause | None:
    """A log that ends on an error, though no rule knows it for one. Not if another shows training going on."""
    if any(log.finished for log in logs):
        return None
    stepping = any(log.step for log in logs)
    for log in logs:
        if log.complaint and (log.step or not stepping):
            return log.finding(failure_of(None, log.complaint[1]), log.complaint[0])
    return None
