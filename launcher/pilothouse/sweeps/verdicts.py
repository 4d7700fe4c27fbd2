"""A case's result from its checks and its runs, and whether cases are ranked by speed or by loss."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pilothouse.sweeps import checks
from pilothouse.sweeps.checks import CaseCheckResult, no_data
from pilothouse.sweeps.phases import FULL, HALF, RESHARD, RESUME, phases_of
from pilothouse.sweeps.preparation import PreparedCase
from pilothouse.sweeps.records import FAILED, STARTED, SUCCEEDED, CaseRecord, Measurement, RunRecord
from pilothouse.sweeps.references import NoData, References
from pilothouse_pod.spec.engines import engine_of

PASSED, ERROR, SKIPPED, PENDING = "passed", "error", "skipped", "pending"
STATUSES = (PASSED, FAILED, ERROR, PENDING, SKIPPED)
_RUN_NAMES = {FULL: "the run", HALF: "the first half", RESUME: "the resumed run", RESHARD: "the resharded run"}
SPEED, LOSS = "speed", "loss"
_AFFECTS_LEARNING = re.compile(
    r"(?i)(?<![a-z])(?:min_?)?lr(?![a-z])|learning.?rate|warm.?up|schedule\b|weight.?decay|beta\d|clip.?grad|dropout"
)


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    """The status ERROR means that the case could not start, or its release vanished. The next command retries it."""

    prepared: PreparedCase
    status: str
    reason: str = ""
    check_results: tuple[CaseCheckResult, ...] = ()
    runs: tuple[RunRecord, ...] = ()
    waiting: bool = False  # it is pending, and has not been started
    step: int | None = None  # it is pending, and has just logged this step

    @property
    def name(self) -> str:
        return self.prepared.name

    @property
    def completed(self) -> bool:
        return any(run.phase == FULL and run.state == SUCCEEDED for run in self.runs)

    @property
    def figures(self) -> Measurement:
        """The measurements of the uninterrupted run."""
        return next((run.measurement for run in self.runs if run.phase == FULL), None) or Measurement()


def next_phase(prepared: PreparedCase, record: CaseRecord) -> str | None:
    """The phase that is running or comes next. None once all have succeeded, or one has failed."""
    for phase in phases_of(prepared.criteria):
        run = record.run(phase)
        if not run or run.state == STARTED:
            return phase
        if run.state == FAILED:
            break
    return None


def before_running(prepared: PreparedCase, references: References) -> CaseResult | None:
    """The result of a case that need not run: an invalid layout, or a check with nothing to compare with."""
    if prepared.skipped:
        return CaseResult(prepared=prepared, status=SKIPPED, reason=prepared.skipped)
    criteria, check_results = prepared.criteria, []
    try:
        if criteria.golden and references.is_recorded_by(criteria.golden, prepared.name):
            references.require_replaceable(criteria.golden)
        elif criteria.golden:
            last, steps = max(references.golden(criteria.golden)), prepared.run.steps
            if 0 < steps < last:
                raise NoData(f"the golden file goes on to step {last} and the run has {steps}; set training.steps")
    except NoData as error:
        check_results.append(no_data("golden", str(error)))
    try:
        if criteria.baseline:
            references.baseline(criteria.baseline, prepared.name, prepared.run)
    except NoData as error:
        check_results.append(no_data("throughput", str(error)))
    if not check_results:
        return None
    reason = f"not run; {_failures(check_results)}"
    return CaseResult(prepared=prepared, status=FAILED, reason=reason, check_results=tuple(check_results))


def judge(prepared: PreparedCase, record: CaseRecord, references: References) -> CaseResult:
    """For a case whose runs have ended. With --record, this is where its golden file is written."""
    check_results = tuple(_run_check(check, prepared, record, references) for check in prepared.criteria.names)
    failed = next((run for run in record.runs if run.state == FAILED), None)
    failures = _failures(check_results)
    if failed:
        failures = failed.reason or "it failed"
        if len(phases_of(prepared.criteria)) > 1:
            failures = f"in {_RUN_NAMES[failed.phase]}: {failures}"
    reason = failures or _why_no_data(record, [FULL])
    return CaseResult(
        prepared=prepared,
        status=FAILED if failures else PASSED,
        reason=reason,
        check_results=check_results,
        runs=record.runs,
    )


def _failures(check_results: Iterable[CaseCheckResult]) -> str:
    return "; ".join(f"{each.check}: {each.detail}" for each in check_results if not each.passed)


def _why_no_data(record: CaseRecord, phases: list[str]) -> str:
    """Why one of these runs has nothing to check, if so."""
    for phase in phases:
        run = record.run(phase)
        if not run or run.state != SUCCEEDED:
            return f"{_RUN_NAMES[phase]} {'failed' if run else 'was not started'}"
        if run.unread:
            return f"{_RUN_NAMES[phase]} has no figures: {run.unread}"
    return ""


def _run_check(check: str, prepared: PreparedCase, record: CaseRecord, references: References) -> CaseCheckResult:
    criteria, run = prepared.criteria, prepared.run
    why = _why_no_data(record, [FULL, HALF, check] if check in (RESUME, RESHARD) else [FULL])
    if why:
        return no_data(check, why)
    measured = {run.phase: run.measurement or Measurement() for run in record.runs}
    full = measured[FULL].losses
    # As in Megatron-LM, a script counts as deterministic unless it says otherwise. A reshard is never exact, because
    # another layout adds numbers in another order.
    deterministic = run.tuning.deterministic or not engine_of(run).megatron
    exact = deterministic and not criteria.nondeterministic and check != RESHARD
    usual = checks.GOLDEN_TOLERANCE if check == "golden" else checks.RESTART_TOLERANCE
    tolerance = criteria.tolerance or (checks.EXACT if exact else usual)
    if check in (RESUME, RESHARD):
        return checks.check_restart(check, full, measured[HALF].losses, measured[check].losses, run.steps, tolerance)
    if check == "throughput":
        baseline = references.baseline(criteria.baseline, prepared.name, run)
        return checks.check_throughput(measured[FULL], baseline, criteria.floor)
    assert criteria.golden
    if not references.is_recorded_by(criteria.golden, prepared.name):
        return checks.check_golden(full, references.golden(criteria.golden), tolerance)
    problem = _why_not_recordable(full, run.steps)
    if problem:
        return no_data(check, f"{problem}, so nothing was recorded")
    references.record(criteria.golden, prepared.name, full)
    return CaseCheckResult(check, True, f"recorded {len(full)} losses in {criteria.golden}", recorded=True)


def _why_not_recordable(losses: dict[int, float], steps: int) -> str:
    if not losses:
        return "the run logged no loss"
    broken = [step for step, loss in losses.items() if not math.isfinite(loss)]
    if broken:
        return f"the loss of step {min(broken)} is not finite"
    return f"the losses end at step {max(losses)} of {steps}" if max(losses) < steps else ""


def rank_by(results: Sequence[CaseResult], asked: str | None = None) -> str:
    """By default LOSS if the cases train one model for equally long and differ in how they learn, else SPEED."""
    if asked:
        return asked
    passed = [result for result in results if result.status == PASSED]
    work = [(result.prepared.run.model, max(result.figures.losses, default=0)) for result in passed]
    alike = bool(work) and work.count(work[0]) == len(work)
    if not (alike and passed[0].figures.loss):
        return SPEED
    assignments = [_swept_assignments(result) for result in passed]
    differing = set.union(*assignments) - set.intersection(*assignments)
    return LOSS if any(_AFFECTS_LEARNING.search(each.rpartition("=")[0]) for each in differing) else SPEED


def all_have_validation_loss(results: Sequence[CaseResult]) -> bool:
    passed = [result.figures for result in results if result.status == PASSED]
    return bool(passed) and all(figures.final_validation_loss is not None for figures in passed)


def loss_of(result: CaseResult, validation: bool) -> float | None:
    """The last training or validation loss. It is NaN if the run diverged."""
    losses = result.figures.losses
    last = losses[max(losses)] if losses else None
    return result.figures.final_validation_loss if validation and not math.isnan(last or 0) else last


def _swept_assignments(result: CaseResult) -> set[str]:
    case = result.prepared.case
    assignments = set()
    for key in case.swept:
        value = case.values.get(key)
        for item in value if isinstance(value, list) else [value]:
            assignments.add(f"{key}={item}")
    return assignments
