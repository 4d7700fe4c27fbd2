"""Judging what the small copy of a run did. Each function takes what was stored, and reads no file."""

import math
from collections.abc import Sequence

from pilothouse.rehearsal.results import Check
from pilothouse.rehearsal.small_run import KILLED_AFTER, SAVED_STEP, STEPS
from pilothouse.report.history import SUCCEEDED, Attempt, History
from pilothouse.status.checkpoints import ListedCheckpoint
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.records.export_record import ExportRecord
from pilothouse_pod.records.proof import Agreement
from pilothouse_pod.spec.run import Run

# CPUs repeat a step exactly. A GPU's sums come in another order, and another batch differs by far more.
_LOSS_TOLERANCE, _NORM_TOLERANCE = 1e-3, 1e-2


def _why(failure: Failure | None, otherwise: str) -> str:
    return " ".join(filter(None, (failure.summary, failure.evidence, failure.advice))) if failure else otherwise


def stage(history: History, name: str) -> Check:
    found = next((each for each in history.stages if each.name == name), None)
    if found and found.outcome in (SUCCEEDED, "skipped"):
        return Check(name, True, "; ".join(found.results) or f"stage {name} succeeded")
    return Check(name, False, _why(found.failure if found else None, f"stage {name} did not succeed"))


def training(history: History, last: int = KILLED_AFTER) -> Check:
    """Up to the kill, or to the `last` step of a phase that has none."""
    steps = history.attempts[0].steps if history.attempts else None
    losses, norms = (steps.by_step(steps.losses), steps.by_step(steps.grad_norms)) if steps else ({}, {})
    if last not in losses:
        failure = history.attempts[0].ending.failure if history.attempts else history.failure
        return Check("train", False, _why(failure, f"it did not reach step {last}"))
    for step, loss in losses.items():
        norm = norms.get(step, math.nan)
        if not (math.isfinite(loss) and math.isfinite(norm) and norm > 0):
            return Check("train", False, f"step {step} had a loss of {loss:.4g} and a gradient of norm {norm:.4g}")
    went = f"from {losses[min(losses)]:.3f} to {losses[last]:.3f}"
    return Check("train", True, f"in {len(losses)} steps the loss went {went}")


def hand_over(history: History, run: Run) -> Check:
    """Of a phase after the first, which must end in one attempt."""
    if not history.attempts:
        return Check("inherit", False, "it never trained")
    attempt, parent, step = history.attempts[0], run.phase.parent, run.origin.step
    if attempt.ending.outcome != SUCCEEDED:
        return Check("inherit", False, _why(attempt.ending.failure, "its training did not end well"))
    if attempt.resumed_from != step:
        return Check("inherit", False, f"it went on from step {attempt.resumed_from} of {parent}, and not from {step}")
    return Check("inherit", True, f"it took the {run.checkpoint.inherit} of {parent}, and began at step {step + 1}")


def resume(history: History) -> Check:
    if len(history.attempts) < 2:
        return Check("resume", False, _why(history.failure, "the run was never killed, or did not restart"))
    second = history.attempts[1]
    if second.ending.outcome != SUCCEEDED:
        return Check("resume", False, _why(second.ending.failure, f"it did not reach step {STEPS}"))
    if second.resumed_from != SAVED_STEP:
        return Check("resume", False, f"it went on from step {second.resumed_from}, not from its save at {SAVED_STEP}")
    return Check("resume", True, f"killed after step {KILLED_AFTER}, it went on from step {SAVED_STEP} to step {STEPS}")


def repeated_steps(first: Attempt, second: Attempt) -> Check:
    """The first of them needs the same weights and data, and the second the same optimizer and schedule too."""
    measures = (("loss", "losses", _LOSS_TOLERANCE), ("gradient's norm", "grad_norms", _NORM_TOLERANCE))
    for step in range(SAVED_STEP + 1, KILLED_AFTER + 1):
        for name, column, tolerance in measures:
            before, after = (
                each.steps.by_step(getattr(each.steps, column)).get(step, math.nan) for each in (first, second)
            )
            if not math.isclose(before, after, rel_tol=tolerance, abs_tol=1e-3):
                return Check(
                    "repeat", False, f"at step {step} the {name} was {before:.4f}, and after the resume {after:.4f}"
                )
    return Check("repeat", True, f"steps {SAVED_STEP + 1} and {KILLED_AFTER} gave the same losses and gradients again")


def proof(checkpoints: Sequence[ListedCheckpoint]) -> Check:
    reproduced = any(each.step == SAVED_STEP and each.loss_reproduced for each in checkpoints)
    verb = "gave back" if reproduced else "did not give back"
    return Check("proof", reproduced, f"the checkpoint of step {SAVED_STEP} {verb} the trainer's loss")


def checksums(checkpoints: Sequence[ListedCheckpoint], steps: Sequence[int] = (SAVED_STEP, STEPS)) -> Check:
    by_step = {each.step: each for each in checkpoints}
    for step in steps:
        found = by_step.get(step)
        if not found or not found.verified or found.damaged is not False:
            flaw = (found.note or "it has no checksums") if found else "it is missing"
            return Check("checksums", False, f"the checkpoint of step {step} is not sound: {flaw}")
    if len(steps) == 1:
        return Check("checksums", True, f"the checkpoint of step {steps[0]} agrees with its own")
    return Check("checksums", True, f"the checkpoints of steps {' and '.join(map(str, steps))} agree with theirs")


def agreement(record: ExportRecord) -> Check:
    if record.trainer_loss is None or record.export_loss is None:
        return Check("agreement", False, "the export was not compared with the trainer; its stage's log says why")
    losses = f"the export's loss is {record.export_loss:.4f}, and the trainer's {record.trainer_loss:.4f}"
    if record.agreement == Agreement.DOUBTFUL.value:  # as in a real run, only clear evidence is a failure
        return Check("agreement", True, f"{losses}; token by token they differ more than usual")
    return Check("agreement", record.agreement == Agreement.SAME.value, losses)
