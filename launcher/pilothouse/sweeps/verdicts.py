"""A case's result from its criteria and its runs, and what the cases are ranked by: speed or loss."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pilothouse.sweeps import checks
from pilothouse.sweeps.checks import Verdict, no_data
from pilothouse.sweeps.phases import FULL, HALF, RESHARD, RESUME, phases_of
from pilothouse.sweeps.preparation import PreparedCase
from pilothouse.sweeps.records import FAILED, STARTED, SUCCEEDED, CaseRecord, Measurement, RunRecord
from pilothouse.sweeps.references import NoData, References
from pilothouse_pod.spec.engines import engine_of

PASSED, ERROR, SKIPPED, PENDING = "passed", "error", "skipped", "pending"
STATUSES = (PASSED, FAILED, ERROR, PENDING, SKIPPED)
_RUN_NAMES = {FULL: "the run", HALF: "the first half", RESUME: "the resumed run", RESHARD: "the resharded run"}


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    """An error is a case that could not start, or whose release vanished. The next command tries it again."""

    prepared: PreparedCase
    status: str
    reason: str = ""
    verdicts: tuple[Verdict, ...] = ()
    runs: tuple[RunRecord, ...] = ()

    @property
    def name(self) -> str:
        return self.prepared.name

    @property
    def completed(self) -> bool:
        return any(run.phase == FULL and run.state == SUCCEEDED for run in self.runs)

    @property
    def figures(self) -> Measurement:
        """Those of the uninterrupted run."""
        return next((run.measurement for run in self.runs if run.phase == FULL), None) or Measurement()


def next_phase(prepared: PreparedCase, record: CaseRecord) -> str | None:
    """The run that is going or comes next. None once all have succeeded, or one has failed."""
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
    criteria, verdicts = prepared.criteria, []
    try:
        if criteria.golden and references.records(criteria.golden, prepared.name):
            references.require_replaceable(criteria.golden)
        elif criteria.golden and (last := max(references.golden(criteria.golden))) > prepared.run.steps > 0:
            raise NoData(
                f"the golden file goes on to step {last} and the run has {prepared.run.steps}; set training.steps"
            )
    except NoData as error:
        verdicts.append(no_data("golden", str(error)))
    try:
        if criteria.baseline:
            references.baseline(criteria.baseline, prepared.name, prepared.run)
    except NoData as error:
        verdicts.append(no_data("throughput", str(error)))
    reason = f"not run; {_failures(verdicts)}"
    return CaseResult(prepared=prepared, status=FAILED, reason=reason, verdicts=tuple(verdicts)) if verdicts else None


def judge(prepared: PreparedCase, record: CaseRecord, references: References) -> CaseResult:
    """For a case whose runs have ended. With --record, this is where its golden file is written."""
    verdicts = tuple(_verdict(check, prepared, record, references) for check in prepared.criteria.names)
    failed = next((run for run in record.runs if run.state == FAILED), None)
    failures = _failures(verdicts)
    if failed:
        # A run's own sentence usually begins "Failed, on an error that...".
        how = failed.reason.removeprefix("Failed") if failed.reason.startswith("Failed") else f": {failed.reason}"
        failures = f"{_RUN_NAMES[failed.phase]} failed{how}"
    reason = failures or _lacking(record, [FULL])
    return CaseResult(
        prepared=prepared, status=FAILED if failures else PASSED, reason=reason, verdicts=verdicts, runs=record.runs
    )


def _failures(verdicts: Iterable[Verdict]) -> str:
    return "; ".join(f"{verdict.check}: {verdict.detail}" for verdict in verdicts if not verdict.passed)


def _lacking(record: CaseRecord, phases: list[str]) -> str:
    """Why one of these runs has nothing to check, if so."""
    for phase in phases:
        run = record.run(phase)
        if not run or run.state != SUCCEEDED:
            return f"{_RUN_NAMES[phase]} {'failed' if run else 'was not started'}"
        if run.unread:
            return f"{_RUN_NAMES[phase]} has no figures: {run.unread}"
    return ""


def _verdict(check: str, prepared: PreparedCase, record: CaseRecord, references: References) -> Verdict:
    criteria, run = prepared.criteria, prepared.run
    if why := _lacking(record, [FULL, HALF, check] if check in (RESUME, RESHARD) else [FULL]):
        return no_data(check, why)
    measured = {run.phase: run.measurement or Measurement() for run in record.runs}
    full = measured[FULL].losses
    # A script is taken to be deterministic unless it says otherwise, as upstream. Another layout adds in another order.
    repeats = run.tuning.deterministic or not engine_of(run).megatron
    exact = repeats and not criteria.nondeterministic and check != RESHARD
    usual = checks.GOLDEN_TOLERANCE if check == "golden" else checks.RESTART_TOLERANCE
    tolerance = criteria.tolerance or (checks.EXACT if exact else usual)
    if check in (RESUME, RESHARD):
        return checks.check_restart(check, full, measured[HALF].losses, measured[check].losses, run.steps, tolerance)
    if check == "throughput":
        baseline = references.baseline(criteria.baseline, prepared.name, run)
        return checks.check_throughput(measured[FULL], baseline, criteria.floor)
    assert criteria.golden
    if not references.records(criteria.golden, prepared.name):
        return checks.check_golden(full, references.golden(criteria.golden), tolerance)
    if problem := _unfit_to_record(full, run.steps):
        return no_data(check, f"{problem}, so nothing was recorded")
    references.record(criteria.golden, prepared.name, full)
    return Verdict(check, True, f"recorded {len(full)} losses in {criteria.golden}")


def _unfit_to_record(losses: dict[int, float], steps: int) -> str:
    if not losses:
        return "the run logged no loss"
    if broken := [step for step, loss in losses.items() if not math.isfinite(loss)]:
        return f"the loss of step {min(broken)} is not finite"
    return f"the losses end at step {max(losses)} of {steps}" if max(losses) < steps else ""


SPEED, LOSS = "speed", "loss"
_OF_LEARNING = re.compile(
    r"(?i)(?<![a-z])(?:min_?)?lr(?![a-z])|learning.?rate|warm.?up|schedule\b|weight.?decay|beta\d|clip.?grad|dropout"
)


def measure_of(results: Sequence[CaseResult], asked: str | None = None) -> str:
    """Unless one is asked for: loss, if cases that train one model equally long differ in how they learn."""
    if asked:
        return asked
    passed = [result for result in results if result.status == PASSED]
    work = [(result.prepared.run.model, max(result.figures.losses, default=0)) for result in passed]
    alike = bool(work) and work.count(work[0]) == len(work)
    if not (alike and passed[0].figures.loss):
        return SPEED
    words = [_words(result) for result in passed]
    differing = set.union(*words) - set.intersection(*words)
    return LOSS if any(_OF_LEARNING.search(word.rpartition("=")[0]) for word in differing) else SPEED


def validated(results: Sequence[CaseResult]) -> bool:
    """Whether validation loss can judge all of them."""
    passed = [result.figures for result in results if result.status == PASSED]
    return bool(passed) and all(figures.final_validation_loss is not None for figures in passed)


def loss_of(result: CaseResult, validation: bool) -> float | None:
    """The last one, which is NaN if the run diverged."""
    losses = result.figures.losses
    last = losses[max(losses)] if losses else None
    return result.figures.final_validation_loss if validation and not math.isnan(last or 0) else last


def _words(result: CaseResult) -> set[str]:
    case = result.prepared.case
    values = {key: case.values.get(key) for key in case.swept}
    return {
        f"{key}={each}" for key, value in values.items() for each in (value if isinstance(value, list) else [value])
    }
