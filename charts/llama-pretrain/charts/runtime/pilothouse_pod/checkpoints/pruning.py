"""Deleting old checkpoints, which the trainers are told not to do.

A finished save is first sealed: its files and their sizes are recorded. Only sealed files are ever deleted.
A checkpoint that something is reading stays until a later save.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pilothouse_pod.checkpoints import readers
from pilothouse_pod.checkpoints.store import CheckpointStore, Stored
from pilothouse_pod.records.checkpoint_records import Save
from pilothouse_pod.spec.checkpoints import HISTORY_KEPT
from pilothouse_pod.spec.run import Run


def seal(store: CheckpointStore, stored: Stored, run: Run) -> str:
    """Records the checkpoint's files if it is complete, and otherwise returns what is wrong with it.

    A milestone is the first checkpoint at or after each multiple of keepEvery, and is kept for good.
    """
    save, every = store.save(stored.step), run.checkpoint.keep_every
    if save and not save.sizes and stored.sound and not stored.path.is_symlink():
        before = max((each.step for each in store.stored() if each.step < save.step), default=0)
        since = before or max(save.step - run.checkpoint.interval, 0)  # the run may have begun in another folder
        milestone = bool(every) and save.step // every > since // every
        sizes = stored.with_sums().sizes
        store.write(replace(save, sizes=sizes, digest=stored.digest(), milestone=milestone, first=not before))
    return stored.finding.flaw


def steps_to_keep(saves: Sequence[Save], run: Run) -> set[int]:
    """`saves` are the sealed ones, oldest first."""
    wanted, steps = run.checkpoint, [save.step for save in saves]
    kept = set(steps[-wanted.keep :] if wanted.keep > 0 else steps)
    kept |= {save.step for save in saves if save.milestone or (wanted.keep_every and not save.step % wanted.keep_every)}
    if wanted.history_every:
        firsts = {step // wanted.history_every: step for step in reversed(steps)}
        kept.update(sorted(firsts.values())[-HISTORY_KEPT:])
    if run.resilience.max_rollbacks and saves:
        # If a loss spike is under way, a rollback will need the last checkpoint before it.
        calm = saves[-1].calm[-1].step if saves[-1].calm else 0
        kept.add(max((step for step in steps if step < calm), default=steps[0]))
    return kept


def prune(store: CheckpointStore, run: Run) -> Iterator[str]:
    """Yields a line for the log about each checkpoint that it could not remove whole."""
    present = {each.step for each in store.stored()}
    saves = [save for save in store.saves() if save.sizes and save.step in present]
    intact = (save.step for save in reversed(saves) if save.sizes.items() <= store.at(save.step).sizes.items())
    kept = {*steps_to_keep(saves, run), *itertools.islice(intact, max(run.checkpoint.keep, 0)), store.tracked()}
    for save in saves:
        if save.step not in kept and not readers.is_being_read(store.at(save.step).path):
            path = store.at(save.step).path
            deleted = store.delete(save)
            if path.exists():
                what = f"some files in {path}" if deleted else path
                yield f"did not delete {what}, which this run did not write"
