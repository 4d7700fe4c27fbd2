"""Deleting old checkpoints, which the trainers are told not to do.

A finished save is first sealed: its files and their sizes are recorded. Only sealed files are ever deleted.
A checkpoint that something is reading, or that another run holds, stays until a later save. So does one that waits
to be scored, unless the volume is full.
"""

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.checkpoints import readers, scored
from pilothouse_pod.checkpoints.store import CheckpointStore, Stored
from pilothouse_pod.records import holds
from pilothouse_pod.records.checkpoint_files import SET_ASIDE
from pilothouse_pod.records.checkpoint_records import Save, Spike
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.records.scores import NOT_SCORED
from pilothouse_pod.spec.checkpoints import SET_ASIDE_KEPT, thinning_spans
from pilothouse_pod.spec.run import Run

LONG_BACKLOGS = {8 << doublings for doublings in range(12)}  # of checkpoints that wait for a score. Each is an incident


def seal(store: CheckpointStore, stored: Stored, run: Run) -> str:
    """Records the checkpoint's files if it is complete, and otherwise returns what is wrong with it.

    A milestone is the first checkpoint at or after each multiple of keepEvery, and is kept for good.
    """
    save, every = store.save(stored.step), run.checkpoint.keep_every
    if save and not save.sizes and stored.sound and not stored.path.is_symlink():
        before = max((each.step for each in store.stored() if each.step < save.step), default=0)
        since = before or max(save.step - run.checkpoint.interval, 0)  # the run may have begun in another folder
        milestone = bool(every) and save.step // every > since // every
        period = run.evaluation.every
        to_score = (bool(period) and save.step // period > since // period) or 0 < run.steps <= save.step
        save = replace(save, milestone=milestone, to_score=to_score, first=not before)
        store.write(replace(save, sizes=stored.with_sums().sizes, digest=stored.digest()))
    return stored.finding.flaw


def needed_steps(saves: Sequence[Save], run: Run, spikes: Sequence[Spike] = ()) -> set[int]:
    """The newest, the milestones, and the last before each rise of the loss. `saves` are sealed, and oldest first."""
    wanted, steps = run.checkpoint, [save.step for save in saves]
    kept = set(steps[-wanted.keep :] if wanted.keep > 0 else steps)
    kept |= {save.step for save in saves if save.milestone or (wanted.keep_every and not save.step % wanted.keep_every)}
    last_normal = [spike.step - 1 for spike in spikes]
    if saves and 0 < saves[-1].history.normal_at < steps[-1] - run.log_interval:  # one may be under way
        last_normal.append(saves[-1].history.normal_at)
    return kept | {max((step for step in steps if step < last), default=steps[0]) for last in last_normal if steps}


def thinned(steps: Sequence[int], run: Run) -> set[int]:
    """Ever fewer with age. At each scale, the first checkpoint of the last two stretches."""
    kept: set[int] = set()
    for span in thinning_spans(run):
        firsts = {step // span: step for step in reversed(steps)}
        kept.update(sorted(firsts.values())[-2:])
    return kept


def prune(store: CheckpointStore, run: Run) -> Iterator[str]:
    """Yields a line for the log about each checkpoint that it could not remove whole, or removed out of turn."""
    if run.checkpoint.keep < 0:
        return
    records = readers.records_of(store.at(0).path)
    for name in records.names():
        if name.startswith(holds.PRUNING):  # of an attempt that was cut off
            records.delete(name)
    for hold in holds.holds_in(records):
        if hold.lapses_at < time.time():
            yield f"warning: step {hold.step} is no longer held for {hold.run}, which has long given no sign of life"
            holds.release(records, hold)
    held = {hold.step: hold.run for hold in holds.holds_in(records)}
    present = {each.step for each in store.stored()}
    saves = [save for save in store.saves() if save.sizes and save.step in present]
    intact = (save.step for save in reversed(saves) if save.sizes.items() <= store.at(save.step).sizes.items())
    needed = {*needed_steps(saves, run, store.ledger().spikes), *itertools.islice(intact, run.checkpoint.keep)}
    older = thinned([save.step for save in saves], run)
    spare = [save for save in saves if save.step not in {*needed, store.tracked()}]
    for save in spare:
        if save.step in held and save.step not in older:
            yield f"keeping the checkpoint of step {save.step}, as the run {held[save.step]} holds it"
    spare = [save for save in spare if save.step not in held and not readers.is_being_read(store.at(save.step).path)]
    waiting = scored.waiting_steps(run)
    if len(waiting) in LONG_BACKLOGS and waiting[-1] == saves[-1].step and not run.embedded:
        size = sum(sum(save.sizes.values()) for save in saves if save.step in waiting)
        why = f"{len(waiting)} checkpoints ({size / 1e9:,.0f} GB) wait for a score, and are kept until they have one"
        yield str(Incident(NOT_SCORED, waiting[-1], f"{why}; `pilothouse status` says what they wait for"))
    older.update(waiting)
    for save in spare:
        if save.step not in older:
            yield from _delete(store, save)

    def lacks_room() -> bool:
        disk = shutil.disk_usage(store.folder)  # some mounts give no size
        return bool(saves and disk.total) and disk.free < 1.1 * sum(saves[-1].sizes.values())

    for rank, aside in reversed(list(enumerate(store.set_aside_saves()))):
        path = store.folder / SET_ASIDE / aside.name
        if (rank >= SET_ASIDE_KEPT or lacks_room()) and aside.step not in held:
            with _announced(path, aside.step) as is_free:
                if is_free:
                    yield f"deleting {path}, which was set aside"
                    store.delete_set_aside(aside)
    for save in sorted(spare, key=lambda save: save.step in waiting):
        if save.step in older and lacks_room():
            if save.step in waiting:
                yield str(Incident(NOT_SCORED, save.step, "its checkpoint is deleted, as the volume is full"))
            yield f"warning: deleting the checkpoint of step {save.step}, as the volume has no room for the next save"
            yield from _delete(store, save)


def _delete(store: CheckpointStore, save: Save) -> Iterator[str]:
    path = store.at(save.step).path
    with _announced(path, save.step) as is_free:
        deleted = is_free and store.delete(save)
    if is_free and path.exists():
        what = f"some files in {path}" if deleted else path
        yield f"did not delete {what}, which this run did not write"


@contextlib.contextmanager
def _announced(path: Path, step: int) -> Iterator[bool]:
    """Whether it is still free to be deleted. Whoever comes for it later than this sees the mark."""
    records = readers.records_of(path)
    mark = records.folder / f"{holds.PRUNING}{step}"
    with contextlib.suppress(OSError):  # a full volume needs its pruning most
        mark.touch()
    yield all(hold.step != step for hold in holds.holds_in(records)) and not readers.is_being_read(path)
    mark.unlink(missing_ok=True)
