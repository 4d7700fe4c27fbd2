"""Among the logs of one attempt, finds the failure that came first. The other pods fail only because that one did."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from pilothouse.logs.endings import LogEnd
from pilothouse.logs.lines import any_time
from pilothouse.status.diagnosis.advice import GKE, OTHER, SLURM, for_cluster
from pilothouse.status.diagnosis.pod_logs import ScannedLog
from pilothouse.status.diagnosis.result import Cause, Diagnosis, Status
from pilothouse.status.messages import INTERRUPTED
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import FATAL, FAULT, KINDS, PEER_FAILED, UNKNOWN, Failure
from pilothouse_pod.telemetry.failures import (
    MAX_EVIDENCE_CHARS,
    OUTLIVED_S,
    Suspect,
    failure_of,
    priority,
    raised_by_all,
)
from pilothouse_pod.telemetry.matching import as_start_up_error, shape
from pilothouse_pod.telemetry.signatures import EVERY_RANK, QUARANTINE, WARNING

SAME_MOMENT_S = 2  # nodes' clocks and pipes differ by about this much
REPORTED_LATE_S = 35  # torchrun names a killed rank only after it has closed the others
# Verdicts that say what happened but not why. An error in a log explains more.
_VAGUE = ("peer_lost", "hang", "launcher_failed")
_STOPPED = ("terminated", "shutdown_cut_short")
_TIMEOUTS = ("collective_timeout", "expert_exchange_timeout")
_SILENT = Failure(
    cause="silent_pod",
    kind=FAULT,
    summary="The other pods lost a peer, and this pod's log stops without an error: it was killed, hung or cut off.",
    advice=f"Look at the node's events and kernel log. If it happens again on the same node: {QUARANTINE}.",
)
_MASKED = Failure(
    cause="failure_masked",
    kind=WARNING,
    summary="The launcher printed `Training completed` despite the failure, so its Job may show as succeeded.",
    advice="Start the launcher with `set -euo pipefail`, and end it with `exec torchrun`.",
)


@dataclass(frozen=True)
class _Candidate:
    """The likeliest suspect of one log."""

    log: ScannedLog
    suspect: Suspect
    at: float  # 0 if it is not known

    @property
    def failure(self) -> Failure:
        return self.suspect.failure

    @property
    def finding(self) -> Cause:
        return self.log.finding(replace(self.failure, at=self.at), self.suspect.line)


def judge(logs: Sequence[ScannedLog], verdicts: Sequence[Failure] = ()) -> Diagnosis:
    """`verdicts` are those that supervisors left outside the logs, in exit records or termination messages."""
    shown = {log.cluster for log in logs} | {GKE for log in logs if log.pod}
    cluster = next((each for each in (GKE, SLURM, OTHER) if each in shown), "")

    def with_advice(finding: Cause) -> Cause:
        return replace(finding, failure=for_cluster(finding.failure, cluster))

    found = _judge(logs, verdicts)
    # NCCL's own transport is the right one wherever there is no gIB.
    warnings = (each for each in found.warnings if cluster == GKE or each.failure.cause != "gib_not_used")
    return replace(
        found,
        finding=with_advice(found.finding) if found.finding else None,
        warnings=tuple(map(with_advice, warnings)),
        earlier=tuple(map(with_advice, found.earlier)),
    )


def _judge(logs: Sequence[ScannedLog], verdicts: Sequence[Failure]) -> Diagnosis:
    candidates, earlier = _candidates(logs)
    verdict = min(
        (*verdicts, *(log.verdict for log in logs if log.verdict)),
        key=lambda failure: (_order_of(failure.kind), failure.cause in _VAGUE, failure.at or math.inf),
        default=None,
    )
    known = Diagnosis(status="unfinished", logs=len(logs), warnings=_warnings(logs), earlier=earlier)
    codes = {log.exit_code for log in logs}
    if not verdict and codes == {0}:
        return replace(known, status="succeeded", summary=_with_last_step("The run succeeded", logs))
    if not verdict and exit_codes.INTERRUPTED in codes and codes <= {exit_codes.INTERRUPTED, 0, None}:
        return replace(known, status="interrupted", finding=Cause(failure=INTERRUPTED))

    finding = _blame(logs, candidates, verdict)
    status: Status = "interrupted" if finding and finding.failure.cause in _STOPPED else "failed"
    if not verdict:
        blamed = next((each for each in candidates if finding and each.log.source == finding.source), None)
        marked = _marked_end(logs, blamed)
        if marked:
            status, finding = marked
        elif not finding:
            finding = _last_error(logs)
        elif blamed and _raised_by_every_rank(finding.failure, blamed.log, logs, candidates):
            finding = replace(finding, failure=as_start_up_error(finding.failure))
    if not finding:
        if any(log.finished for log in logs):
            return replace(known, status="succeeded", summary=_with_last_step("The run finished", logs))
        return replace(known, summary=_with_last_step("No failure was found, and no sign that the run finished", logs))

    others = [each.failure for each in candidates if each.log.source != finding.source]
    masked = [each.log.finding(_MASKED, None) for each in candidates if each.log.claims_success][:1]
    return replace(
        known,
        status=status,
        finding=finding,
        echoes=sum(other.kind == PEER_FAILED for other in others),
        alike=sum(other.kind != PEER_FAILED and _error_key(other) == _error_key(finding.failure) for other in others),
        warnings=(*known.warnings, *masked),
    )


def _candidates(logs: Sequence[ScannedLog]) -> tuple[list[_Candidate], tuple[Cause, ...]]:
    """Each log's candidate, and the crashes that training resumed after.

    Most pods print no steps, so whether training went on after their errors is judged by the pods that do.
    """
    year = next((log.year for log in logs if log.year), datetime.now(UTC).year)
    stepped = any(log.step for log in logs)
    finished = any(log.finished for log in logs)
    last_step_at = max((any_time(log.step_line, year) or 0 for log in logs), default=0)
    outlived_errors = set()
    for log in logs:
        outlived_errors |= {shape(each.failure.evidence) for each in log.outlived if not _is_crash(each)}

    def is_harmless(suspect: Suspect, log: ScannedLog) -> bool:
        if finished and (suspect.weak or suspect.failure.kind == PEER_FAILED or not (log.step or log.ending_line)):
            return True
        if log.step or not stepped:
            return False
        # Without times: an error of a start-up that the pods with steps got past, or one that they outlived too.
        of_start_up = suspect.start_up and (suspect.failure.kind == PEER_FAILED or not log.ending_line)
        return of_start_up or shape(suspect.failure.evidence) in outlived_errors

    candidates, earlier = [], []
    for log in logs:
        outlived = list(log.outlived)
        possible = []
        for suspect in log.suspects:
            at = _time_of(suspect, log, year)
            if at and last_step_at > at + OUTLIVED_S:
                outlived.append(suspect)
            elif _is_crash(suspect) or not is_harmless(suspect, log):
                possible.append(_Candidate(log, suspect, at))
        candidates += possible[:1]
        crashes = [suspect for suspect in outlived if _is_crash(suspect) and suspect.failure.kind != PEER_FAILED]
        if crashes:
            earlier.append(log.finding(crashes[0].failure, crashes[0].line))
    distinct = {_error_key(finding.failure): finding for finding in reversed(earlier)}
    return candidates, tuple(distinct.values())


def _blame(logs: Sequence[ScannedLog], candidates: Sequence[_Candidate], verdict: Failure | None) -> Cause | None:
    first = _earliest([each for each in candidates if not each.suspect.weak and each.failure.kind != PEER_FAILED])
    if verdict and verdict.kind != PEER_FAILED:
        verdict_is_specific = verdict.kind in (FATAL, FAULT) and verdict.cause not in _VAGUE
        log_is_convincing = first and (
            _is_crash(first.suspect) or first.failure.kind != UNKNOWN or verdict.kind == UNKNOWN
        )
        if verdict_is_specific or not log_is_convincing:
            return _locate(verdict, logs)
    if first:
        return first.finding
    secondary = [each for each in candidates if each.failure.kind == PEER_FAILED]
    if not secondary:
        if verdict:
            return _locate(verdict, logs)
        return next((each.finding for each in candidates if _ends_its_log(each)), None)
    lost_peer = [each for each in secondary if each.failure.cause not in _STOPPED]
    odd = _odd_one_out(logs, candidates, lost_peer)
    return odd or min(lost_peer or secondary, key=lambda each: each.at or math.inf).finding


def _earliest(candidates: Sequence[_Candidate]) -> _Candidate | None:
    if not candidates:
        return None
    if not all(each.at for each in candidates):
        # Without times, an error that few pods have is more likely the cause than one that most have.
        counts = Counter(_error_key(each.failure) for each in candidates)
        return min(
            candidates, key=lambda each: (priority(each.suspect), counts[_error_key(each.failure)], each.at or math.inf)
        )
    start = min(each.at for each in candidates)
    tied = []
    for each in candidates:
        was_killed = each.suspect.exit_code < 0
        if each.at <= start + (REPORTED_LATE_S if was_killed else SAME_MOMENT_S):
            tied.append(each)
    return min(tied, key=lambda each: (priority(each.suspect), each.at))


def _odd_one_out(
    logs: Sequence[ScannedLog], candidates: Sequence[_Candidate], lost_peer: Sequence[_Candidate]
) -> Cause | None:
    """The pod that does not report a lost peer, when nearly all do."""
    patterns = {_name_pattern(each.log) for each in lost_peer}
    reporting = {each.log.source for each in lost_peer}
    quiet = [log for log in logs if log.source not in reporting and _name_pattern(log) in patterns]
    if not quiet or len(quiet) > max(1, len(lost_peer) // 3):
        return None
    by_source = {each.log.source: each for each in candidates}
    for log in quiet:
        if log.source in by_source:
            return by_source[log.source].finding
    more = f" The same is true of {len(quiet) - 1} more." if len(quiet) > 1 else ""
    line, text = quiet[0].last_output
    return quiet[0].finding(replace(_SILENT, summary=_SILENT.summary + more, evidence=text), line)


def _locate(verdict: Failure, logs: Sequence[ScannedLog]) -> Cause:
    """A supervisor's verdict, with the line that it quotes if that is in the logs."""
    nameless = [log for log in logs if not log.pod]
    blamed = [log for log in logs if verdict.pod and log.pod == verdict.pod]
    if not blamed:
        blamed = [log for log in nameless if verdict.node and log.node == verdict.node]
    for log in blamed or nameless:
        quoted = [suspect for suspect in log.suspects if suspect.failure.evidence == verdict.evidence]
        if quoted:
            suspect = next((each for each in quoted if each.failure.rank == verdict.rank), quoted[0])
            found = log.finding(verdict, suspect.line)
            return replace(found, failure=replace(verdict, at=verdict.at or suspect.failure.at))
    if not blamed:
        return Cause(failure=verdict)
    # If the verdict quotes no line, the pod's last output is the best evidence.
    line, text = (0, verdict.evidence) if verdict.evidence else blamed[0].last_output
    return replace(blamed[0].finding(verdict, line), failure=replace(verdict, evidence=text))


def _marked_end(logs: Sequence[ScannedLog], blamed: _Candidate | None) -> tuple[Status, Cause] | None:
    """How a scheduler or the trainer says that the run ended, unless the blamed failure came first."""
    finished = any(log.finished for log in logs)
    ends = []
    for log in logs:
        if log.end and log.end.marker.failure and (log.end.marker.status == "failed" or not finished):
            ends.append((log.end, log.end.marker.failure, log))
    if not ends:
        return None
    end, failure, log = min(ends, key=lambda each: each[0].order)
    if blamed and not _explains(end, log, blamed):
        return None
    found = log.finding(replace(failure, evidence=end.text[:MAX_EVIDENCE_CHARS]), end.line)
    # The scheduler writes about all the nodes in one log, so that log's own node means nothing.
    return end.marker.status, replace(found, failure=replace(found.failure, node=end.node))


def _explains(end: LogEnd, log: ScannedLog, blamed: _Candidate) -> bool:
    """Whether the blamed failure is only a result of what the marker in this log reports."""
    cause, kind = blamed.failure.cause, blamed.failure.kind
    interrupted = end.marker.status == "interrupted"
    came_later = blamed.log is log and blamed.suspect.line >= end.line and kind != FATAL
    if end.marker.vague:
        return cause in _STOPPED or (interrupted and came_later and (kind != FAULT or cause == "rank_killed"))
    # A run that hangs is ended by its time limit, but the hang is why it failed.
    hung = interrupted and cause in _TIMEOUTS
    return came_later or blamed.suspect.weak or cause == "rank_killed" or (kind == PEER_FAILED and not hung)


def _last_error(logs: Sequence[ScannedLog]) -> Cause | None:
    """An unrecognised error at the very end of a log, unless another log shows that training went on."""
    if any(log.finished for log in logs):
        return None
    stepped = any(log.step for log in logs)
    for log in logs:
        if log.last_error and (log.step or not stepped):
            line, text = log.last_error
            return log.finding(failure_of(None, text), line)
    return None


def _raised_by_every_rank(
    failure: Failure, log: ScannedLog, logs: Sequence[ScannedLog], candidates: Sequence[_Candidate]
) -> bool:
    """Whether an unrecognised error of this log was raised throughout the run, before the first step."""
    if failure.kind != UNKNOWN or any(each.step for each in logs):
        return False
    peers = [each for each in logs if _name_pattern(each) == _name_pattern(log)]
    errors = [raised_by_all(peer.suspects, 1 if len(peers) > 1 else 2) for peer in peers]
    alike = sum(1 for error in errors if error and shape(error.evidence) == shape(failure.evidence))
    # Nodes that were stopped before they got that far print nothing, or only that they were stopped.
    failed = sum(1 for each in candidates if each.log in peers and each.failure.cause not in _STOPPED)
    return 2 * alike > len(peers) and failed <= alike


def _warnings(logs: Sequence[ScannedLog]) -> tuple[Cause, ...]:
    """The first of each cause, with the number of logs that have it."""
    by_cause: dict[str, list[Cause]] = {}
    for log in logs:
        for warning in log.warnings:
            by_cause.setdefault(warning.failure.cause, []).append(log.finding(warning.failure, warning.line))
    warnings = []
    for found in by_cause.values():
        failure = found[0].failure
        if len(logs) > 1:
            failure = replace(failure, summary=f"{failure.summary} Seen in {len(found)} of {len(logs)} logs.")
        warnings.append(replace(found[0], failure=failure))
    return tuple(warnings)


def _with_last_step(opening: str, logs: Sequence[ScannedLog]) -> str:
    steps = [log.step for log in logs if log.step and log.step.number is not None]
    last = max(steps, key=lambda step: step.number or 0, default=None)
    if not last:
        return f"{opening}."
    of_total = f" of {last.total}" if last.total else ""
    return f"{opening}; its last step is {last.number}{of_total}."


def _time_of(suspect: Suspect, log: ScannedLog, year: int) -> float:
    """A traceback has no time of its own, but torchrun's reaction follows at once."""
    return suspect.failure.at or any_time(suspect.failure.evidence, year) or any_time(log.ending_line, year) or 0.0


def _is_crash(suspect: Suspect) -> bool:
    return suspect.certain or bool(suspect.exit_code)


def _ends_its_log(candidate: _Candidate) -> bool:
    """A line with a word such as ERROR proves nothing, unless the log ends there."""
    return candidate.log.lines - candidate.suspect.line <= 3


def _order_of(kind: str) -> int:
    return KINDS.index(kind if kind in KINDS else UNKNOWN)  # a later release may add kinds


def _error_key(failure: Failure) -> str:
    """Equal for two failures if they are the same error."""
    return shape(failure.evidence) if failure.kind == UNKNOWN or failure.cause == EVERY_RANK.cause else failure.cause


def _name_pattern(log: ScannedLog) -> str:
    """The log's name without its numbers and its pod's suffix. A run's logs share it, unlike other files near them."""
    return shape(re.sub(r"(?<=\d)-[a-z0-9]{5}\b", "", log.source))
