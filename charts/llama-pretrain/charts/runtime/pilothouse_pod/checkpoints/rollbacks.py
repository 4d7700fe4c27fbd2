"""What to do about a loss spike that lasts, or a NaN: replay it, and if it comes again, skip its batches."""

from dataclasses import replace

from pilothouse_pod.records.checkpoint_records import Ledger, Rollback
from pilothouse_pod.spec.run import Run, Span

NEAR_STEPS = 10  # on GPUs a replay is not exact, so the same spike may come a little sooner or later


def ordered(ledger: Ledger, run: Run, suspect: Span, node: str = "") -> Ledger:
    """With a rollback for the next attempt to make, if one is left."""
    if len(ledger.rollbacks) >= run.resilience.max_rollbacks:
        return ledger
    near = NEAR_STEPS + run.log_interval
    same = [
        each
        for each in ledger.rollbacks
        if suspect.first <= each.suspect.last + near and each.suspect.first <= suspect.last + near
    ]
    skipped = ledger.skipped
    if same:
        # A batch may show its harm a step later. Where a skip was not enough, the next is twice as long.
        first = max(1, min(suspect.first, *(each.suspect.first for each in same)) - 1)
        more = suspect.last - first if any(each.skips for each in same) else 0
        suspect = Span(first, max(first, min(suspect.last + more, run.steps - 1)))
        skipped = (*skipped, suspect) if suspect.last < run.steps else skipped
    rollback = Rollback(suspect=suspect, skips=skipped != ledger.skipped, node=node)
    return replace(ledger, skipped=skipped, rollbacks=(*ledger.rollbacks, rollback))


def pending(ledger: Ledger, run: Run) -> Rollback | None:
    return next((each for each in ledger.rollbacks if not each.done and run.resilience.max_rollbacks), None)


def latest_clean_step(rollback: Rollback) -> int:
    """The loss of a step comes from the weights of the one before, which may be spoilt already."""
    return rollback.suspect.first - (1 if rollback.skips else 2)
