"""A case's result, from its criteria and the record of its runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pilothouse.matrix import checks
from pilothouse.matrix.checks import Verdict, no_data
from pilothouse.matrix.phases import FULL, HALF, RESHARD, RESUME, phases_of
from pilothouse.matrix.preparation import Prepared
from pilothouse.matrix.records import FAILED, STARTED, SUCCEEDED, CaseRecord, Measurement, RunRecord
from pilothouse.matrix.references import NoData, References
from pilothouse_pod.engines.record import engine_of

PASSED, ERROR, SKIPPED, PENDING = "passed", "error", "skipped", "pending"
STATUSES = (PASSED, FAILED, ERROR, PENDING, SKIPPED)
_RUN_NAMES = {FULL: "the run", HALF: "the first half", RESUME: "the resumed run", RESHARD: "the resharded run"}


@dataclass(frozen=True, kw_only=True)
class Result:
    """An error is a case that could not start, or whose release vanished. The next command tries it again."""

    prepared: Prepared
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


def next_phase(prepared: Prepared, record: CaseRecord) -> str | None:
    """The run that is going or comes next. None once all have succeeded, or one has failed."""
    for phase in phases_of(prepared.criteria):
        run = record.run(phase)
        if not run or run.state == STARTED:
            return phase
        if run.state == FAILED:
            break
    return None


def before_running(prepared: Prepared, references: References) -> Result | None:
    """The result of a case that need not run: an invalid layout, or a check with nothing to compare with."""
    if prepared.skipped:
        return Result(prepared=prepared, status=SKIPPED, reason=prepared.skipped)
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
    return Result(prepared=prepared, status=FAILED, reason=reason, verdicts=tuple(verdicts)) if verdicts else None


def judge(prepared: Prepared, record: CaseRecord, references: References) -> Result:
    """For a case whose runs have ended. With --record, this is where its golden file is written."""
    verdicts = tuple(_verdict(check, prepared, record, references) for check in prepared.criteria.names)
    failed = next((run for run in record.runs if run.state == FAILED), None)
    failures = _failures(verdicts)
    if failed:
        # A run's own sentence usually begins "Failed, on an error that...".
        how = failed.reason.removeprefix("Failed") if failed.reason.startswith("Failed") else f": {failed.reason}"
        failures = f"{_RUN_NAMES[failed.phase]} failed{how}"
    reason = failures or _lacking(record, [FULL])
    return Result(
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


def _verdict(check: str, prepared: Prepared, record: CaseRecord, references: References) -> Verdict:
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
