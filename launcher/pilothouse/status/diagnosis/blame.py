"""Among the logs of one attempt, find the failure that the others echo."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from pilothouse.logs.times import any_time
from pilothouse.status.diagnosis.advice import GKE, OTHER, SLURM, fitted
from pilothouse.status.diagnosis.ends import STOPPED, last_complaint, marked_end
from pilothouse.status.diagnosis.messages import INTERRUPTED
from pilothouse.status.diagnosis.pod_logs import Log, MainSuspect
from pilothouse.status.diagnosis.result import Cause, Diagnosis, Status
from pilothouse_pod.records import exit_codes
from pilothouse_pod.records.artifact_format import ECHO, FATAL, FAULT, KINDS, UNKNOWN, Failure
from pilothouse_pod.telemetry.failures import OUTLIVED_S, Suspect, raised_by_all, standing
from pilothouse_pod.telemetry.matching import as_start_up_error, shape
from pilothouse_pod.telemetry.signatures import EVERY_RANK, QUARANTINE, WARNING

SAME_MOMENT_S = 2  # nodes' clocks and pipes differ by about this much
REPORTED_LATE_S = 35  # torchrun names a killed rank only after it has closed the others
# Verdicts that say what happened but not why. An error in a log tells more.
_VAGUE = ("peer_lost", "hang", "launcher_failed")
_SILENT = Failure(
    cause="silent_pod",
    kind=FAULT,
    summary="The other pods lost a peer, and this one's log stops without an error: it was killed, hung or cut off.",
    advice=f"Look at the node's events and kernel log. If it happens there again: {QUARANTINE}.",
)
_MASKED = Failure(
    cause="failure_masked",
    kind=WARNING,
    summary="The launcher printed `Training completed` despite the failure, so its Job may show as succeeded.",
    advice="Start the launcher with `set -euo pipefail`, and end it with `exec torchrun`.",
)


def judge(logs: Sequence[Log], verdicts: Sequence[Failure] = ()) -> Diagnosis:
    """`verdicts` are those that supervisors left outside the logs."""
    shown = {log.cluster for log in logs} | {GKE for log in logs if log.pod}
    cluster = next((each for each in (GKE, SLURM, OTHER) if each in shown), "")

    def fit(finding: Cause) -> Cause:
        return replace(finding, failure=fitted(finding.failure, cluster))

    found = _judge(logs, verdicts)
    # NCCL's own transport is the right one wherever there is no gIB.
    warnings = (each for each in found.warnings if cluster == GKE or each.failure.cause != "gib_not_used")
    return replace(
        found,
        finding=found.finding and fit(found.finding),
        warnings=tuple(map(fit, warnings)),
        earlier=tuple(map(fit, found.earlier)),
    )


def _judge(logs: Sequence[Log], verdicts: Sequence[Failure]) -> Diagnosis:
    year = next((log.year for log in logs if log.year), datetime.now(UTC).year)
    cases, earlier = _cases(logs, year)
    verdict = min(
        (*verdicts, *(log.verdict for log in logs if log.verdict)),
        key=lambda failure: (_order_of(failure.kind), failure.cause in _VAGUE, failure.at or float("inf")),
        default=None,
    )
    known = Diagnosis(status="unfinished", logs=len(logs), warnings=_warnings(logs), earlier=earlier)
    codes = {log.exit_code for log in logs}
    if not verdict and codes == {0}:
        return replace(known, status="succeeded", summary=_progress(logs, "The run succeeded"))
    if not verdict and exit_codes.INTERRUPTED in codes and codes <= {exit_codes.INTERRUPTED, 0, None}:
        return replace(known, status="interrupted", finding=Cause(failure=INTERRUPTED))
    finding = _blame(logs, cases, verdict)
    status: Status = "interrupted" if finding and finding.failure.cause in STOPPED else "failed"
    if not verdict:
        status, finding = marked_end(logs, cases, finding) or (status, _lasting(logs, cases, finding))
        finding = finding or last_complaint(logs)
    if not finding:
        if any(log.finished for log in logs):
            return replace(known, status="succeeded", summary=_progress(logs, "The run finished"))
        return replace(known, summary=_progress(logs, "No failure was found, and no end"))
    others = [case for case in cases if case.log.source != finding.source]
    masked = [case.log.finding(_MASKED, None) for case in cases if case.log.claims_success][:1]
    return replace(
        known,
        status=status,
        finding=finding,
        echoes=sum(case.failure.kind == ECHO for case in others),
        alike=sum(case.failure.kind != ECHO and _gist(case.failure) == _gist(finding.failure) for case in others),
        warnings=(*known.warnings, *masked),
    )


def _cases(logs: Sequence[Log], year: int) -> tuple[list[MainSuspect], tuple[Cause, ...]]:
    """Each log's case, and the crashes that training resumed after. Pods that print no steps go by those that do."""
    stepped = any(log.step for log in logs)
    finished = any(log.finished for log in logs)
    last_step_at = max((any_time(log.step_line, year) or 0 for log in logs), default=0)
    harmless = {shape(s.failure.evidence) for log in logs for s in log.outlived if not _is_crash(s)}

    def is_harmless(suspect: Suspect, log: Log) -> bool:
        if finished and (suspect.weak or suspect.failure.kind == ECHO or not (log.step or log.ending_line)):
            return True
        # Without times: what the stepping pods outlived, or what belongs to a start-up that they got past.
        passing = suspect.start_up and (suspect.failure.kind == ECHO or not log.ending_line)
        return stepped and not log.step and (passing or shape(suspect.failure.evidence) in harmless)

    cases, earlier = [], []
    for log in logs:
        crashes, live = [suspect for suspect in log.outlived if _is_crash(suspect)], []
        for suspect in log.suspects:
            at = _time_of(suspect, log, year)
            if at and last_step_at > at + OUTLIVED_S:
                crashes += [suspect] * _is_crash(suspect)
            elif _is_crash(suspect) or not is_harmless(suspect, log):
                live.append(MainSuspect(log, suspect, at))
        cases += live[:1]
        real = [suspect for suspect in crashes if suspect.failure.kind != ECHO]
        earlier += [log.finding(suspect.failure, suspect.line) for suspect in real[:1]]
    return cases, tuple({_gist(finding.failure): finding for finding in reversed(earlier)}.values())


def _blame(logs: Sequence[Log], cases: Sequence[MainSuspect], verdict: Failure | None) -> Cause | None:
    first = _first([case for case in cases if standing(case.suspect) <= 1])
    if verdict and verdict.kind != ECHO:
        firm = verdict.kind in (FATAL, FAULT) and verdict.cause not in _VAGUE
        sure = first and (_is_crash(first.suspect) or first.failure.kind != UNKNOWN or verdict.kind == UNKNOWN)
        if firm or not sure:
            return _locate(verdict, logs)
    if first:
        return first.finding
    echoes = [case for case in cases if case.failure.kind == ECHO]
    if not echoes:
        return _locate(verdict, logs) if verdict else next((c.finding for c in cases if _is_last_word(c)), None)
    lost_peer = [case for case in echoes if case.failure.cause not in STOPPED]
    odd = _odd_one_out(logs, cases, lost_peer) if lost_peer else None
    return odd or min(lost_peer or echoes, key=lambda case: case.at or float("inf")).finding


def _lasting(logs: Sequence[Log], cases: Sequence[MainSuspect], finding: Cause | None) -> Cause | None:
    """The finding, as a lasting one if every rank raised it before the first step."""
    if not finding or finding.failure.kind != UNKNOWN or any(log.step for log in logs):
        return finding
    own = next((case for case in cases if case.log.source == finding.source), None)
    family = [log for log in logs if own and _family(log) == _family(own.log)]
    found = [raised_by_all(log.suspects, 1 if len(family) > 1 else 2) for log in family]
    alike = [each for each in found if each and shape(each.evidence) == shape(finding.failure.evidence)]
    # Nodes that were ended before they got that far say nothing, or only that.
    dissent = [case for case in cases if case.log in family and case.failure.cause not in STOPPED][len(alike) :]
    if 2 * len(alike) <= len(family) or dissent:
        return finding
    return replace(finding, failure=as_start_up_error(finding.failure))


def _first(real: Sequence[MainSuspect]) -> MainSuspect | None:
    if not real:
        return None
    if not all(case.at for case in real):
        # Without times, an error that few pods have is more likely the cause than one that most have.
        counts = Counter(_gist(case.failure) for case in real)
        return min(
            real, key=lambda case: (standing(case.suspect), counts[_gist(case.failure)], case.at or float("inf"))
        )
    start = min(case.at for case in real)
    tied = [case for case in real if case.at <= start + (REPORTED_LATE_S if _was_killed(case) else SAME_MOMENT_S)]
    return min(tied, key=lambda case: (standing(case.suspect), case.at))


def _odd_one_out(logs: Sequence[Log], cases: Sequence[MainSuspect], echoes: Sequence[MainSuspect]) -> Cause | None:
    """The pod that does not complain of a lost peer, when nearly all do."""
    families = {_family(case.log) for case in echoes}
    echoing = {case.log.source for case in echoes}
    quiet = [log for log in logs if log.source not in echoing and _family(log) in families]
    if not quiet or len(quiet) > max(1, len(echoes) // 3):
        return None
    own = {case.log.source: case for case in cases}
    log = min(quiet, key=lambda log: log.source not in own)
    if log.source in own:
        return own[log.source].finding
    more = f" So do {len(quiet) - 1} more." if len(quiet) > 1 else ""
    line, text = log.last_output
    return log.finding(replace(_SILENT, summary=_SILENT.summary + more, evidence=text), line)


def _locate(verdict: Failure, logs: Sequence[Log]) -> Cause:
    """A supervisor's verdict, with the line that it quotes if that is in the logs."""
    nameless = [log for log in logs if not log.pod]
    named = [log for log in logs if verdict.pod and log.pod == verdict.pod]
    named = named or [log for log in nameless if verdict.node and log.node == verdict.node]
    for log in named or nameless:
        quoted = [suspect for suspect in log.suspects if suspect.failure.evidence == verdict.evidence]
        if suspect := min(quoted, key=lambda suspect: suspect.failure.rank != verdict.rank, default=None):
            found = log.finding(verdict, suspect.line)
            return replace(found, failure=replace(verdict, at=verdict.at or suspect.failure.at))
    if not named:
        return Cause(failure=verdict)
    # A verdict with no line of its own is best told by the pod's last words.
    line, text = (0, verdict.evidence) if verdict.evidence else named[0].last_output
    return replace(named[0].finding(verdict, line), failure=replace(verdict, evidence=text))


def _warnings(logs: Sequence[Log]) -> tuple[Cause, ...]:
    seen: dict[str, list[Cause]] = {}
    for log in logs:
        for warning in log.warnings:
            seen.setdefault(warning.failure.cause, []).append(log.finding(warning.failure, warning.line))
    return tuple(
        replace(first, failure=replace(first.failure, summary=first.failure.summary + _share(len(rest) + 1, len(logs))))
        for first, *rest in seen.values()
    )


def _share(count: int, total: int) -> str:
    return f" Seen in {count} of {total} logs." if total > 1 else ""


def _progress(logs: Sequence[Log], opening: str) -> str:
    steps = [log.step for log in logs if log.step and log.step.number is not None]
    last = max(steps, key=lambda step: step.number or 0, default=None)
    if not last:
        return f"{opening}."
    return f"{opening}; its last step is {last.number}" + (f" of {last.total}." if last.total else ".")


def _time_of(suspect: Suspect, log: Log, year: int) -> float:
    """A traceback has no time of its own, but torchrun's reaction follows at once."""
    return suspect.failure.at or any_time(suspect.failure.evidence, year) or any_time(log.ending_line, year) or 0.0


def _is_crash(suspect: Suspect) -> bool:
    return suspect.certain or bool(suspect.exit_code)


def _was_killed(case: MainSuspect) -> bool:
    return case.suspect.exit_code < 0


def _is_last_word(case: MainSuspect) -> bool:
    """A line that calls itself an error proves nothing, unless the log ends there."""
    return case.log.lines - case.suspect.line <= 3


def _order_of(kind: str) -> int:
    return KINDS.index(kind if kind in KINDS else UNKNOWN)  # a later release may add kinds


def _gist(failure: Failure) -> str:
    return shape(failure.evidence) if failure.kind == UNKNOWN or failure.cause == EVERY_RANK.cause else failure.cause


def _family(log: Log) -> str:
    """What the logs of one run's pods have in common, unlike other files in their folder."""
    return shape(re.sub(r"(?<=\d)-[a-z0-9]{5}\b", "", log.source))
