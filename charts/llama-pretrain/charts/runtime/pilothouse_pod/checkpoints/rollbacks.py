"""What to do about a loss spike that lasts, or a NaN: replay it, and if it comes again, skip its batches."""

from dataclasses import replace

from pilothouse_pod.records.checkpoint_records import Ledger, Rollback
from pilothouse_pod.spec.run import Run, Span

NEAR_STEPS = 10  # on GPUs a replay is not exact, so the same spike may come a little sooner or later


def with_rollback(ledger: Ledger, run: Run, suspect: Span, node: str = "") -> Ledger:
    """The ledger with a rollback for the next attempt to make, unless resilience.maxRollbacks are used up."""
    if len(ledger.rollbacks) >= run.resilience.max_rollbacks:
        return ledger
    near = NEAR_STEPS + run.log_interval
    repeats = [
        each
        for each in ledger.rollbacks
        if suspect.first <= each.suspect.last + near and each.suspect.first <= suspect.last + near
    ]
    skipped = ledger.skipped
    if repeats:
        # A batch may show its harm a step later. Where a skip was not enough, the next is twice as long.
        first = max(1, min(suspect.first, *(each.suspect.first for each in repeats)) - 1)
        extra = suspect.last - first if any(each.skips for each in repeats) else 0
        suspect = Span(first, max(first, min(suspect.last + extra, run.steps - 1)))
        if suspect.last < run.steps:
            skipped = (*skipped, suspect)
    rollback = Rollback(suspect=suspect, skips=skipped != ledger.skipped, node=node)
    return replace(ledger, skipped=skipped, rollbacks=(*ledger.rollbacks, rollback))


def pending(ledger: Ledger, run: Run) -> Rollback | None:
    if not run.resilience.max_rollbacks:
        return None
    return next((each for each in ledger.rollbacks if not each.done), None)


def latest_clean_step(rollback: Rollback) -> int:
    """The loss of a step comes from the weights of the one before, which may be bad already."""
    return rollback.suspect.first - (1 if rollback.skips else 2)
