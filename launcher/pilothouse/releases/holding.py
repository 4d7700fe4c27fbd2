"""Holding the checkpoints that a run starts from, from this machine. Its pods renew the holds, and give them up."""

import contextlib
import posixpath
import time
from collections.abc import Iterator

from pilothouse.clients.checkpoint_records import StoredRecords
from pilothouse.clients.kube import Cluster
from pilothouse.errors import InputError, PilothouseError
from pilothouse.logs.live import release_lines
from pilothouse.logs.stored import LogRequest
from pilothouse.releases.driver import Notify
from pilothouse.status.checkpoints import complete_step, complete_steps, newest_save
from pilothouse.status.watching import watch
from pilothouse_pod.records import holds, log_lines
from pilothouse_pod.records.holds import Hold
from pilothouse_pod.spec.engines import convention_of, engine_of
from pilothouse_pod.spec.run import Run

POD_START_S = 30 * 60  # a node may have to pull the image


def place_of(run: Run, path: str) -> str:
    """A pod's path as this machine reaches it. Empty if it is on a PVC."""
    if run.embedded:
        return path
    mount = max((each for each in run.buckets if f"{path}/".startswith(f"{each}/")), key=len, default="")
    return mount and run.buckets[mount] + path.removeprefix(mount)


def _wanted(run: Run) -> Iterator[tuple[str, Hold]]:
    """Each with the pods' path of its checkpoint folder."""
    if [stage.name for stage in run.stages] == ["export"]:  # it has the folders of the run that it exports
        yield from holds.for_average(run)
        return
    for path, to_the_end in ((run.checkpoint.load_from, False), (run.checkpoint.pretrained, True)):
        folder, name = posixpath.split(posixpath.normpath(path))
        step = convention_of(run).step_of(name) if engine_of(run).checkpoints else None
        if step is not None:
            yield folder, holds.hold_for(run, step, to_the_end=to_the_end)


@contextlib.contextmanager
def held(run: Run, places: dict[str, str]) -> Iterator[bool]:
    """For starting the run. Gives whether this machine could take all its holds. They are undone if the block fails.

    `places` has the checkpoint folders that are mounted here, by the pods' paths.
    """
    with contextlib.ExitStack() as undo:
        taken = [_take(places.get(folder) or place_of(run, folder), hold, undo) for folder, hold in _wanted(run)]
        yield all(taken)
        undo.pop_all()


def _take(place: str, hold: Hold, undo: contextlib.ExitStack) -> bool:
    if not place:
        return False
    try:
        records = StoredRecords.writable(place)
        if not records.names():  # no run prunes it
            return True
        is_new = hold.file not in records.names()
        problem = holds.take(records, hold)
        if is_new or problem:
            undo.callback(_release, records, hold)
        is_kept = not problem and complete_step(records.checkpoints, hold.step) is not None
        kept = [hold.step] if is_kept else complete_steps(records.checkpoints)
    except PilothouseError:  # the pods may have rights that this machine lacks
        return False
    if problem or hold.step not in kept:
        raise InputError(
            f"step {hold.step} in {place} cannot be used: {problem or 'it has just been pruned'}; "
            "`pilothouse checkpoints` lists the others"
        )
    return True


def _release(records: StoredRecords, hold: Hold) -> None:
    with contextlib.suppress(PilothouseError):  # it lapses by itself
        holds.release(records, hold)


def wait_until_held(cluster: Cluster, run: Run, notify: Notify) -> bool:
    """Waits for the run's first pod to take the holds. Returns whether it has."""
    first, deadline = run.stages[0].name, time.monotonic() + POD_START_S
    notify(f"Waiting for a pod of {run.name} to hold its start. If you interrupt, it goes on by itself.")
    for state, _ in watch(cluster, run.name, notify):
        if state.finished and not state.succeeded:
            raise PilothouseError(
                f"{run.name} has failed; `pilothouse diagnose {run.name} -n {run.namespace}` says why"
            )
        with contextlib.suppress(PilothouseError):  # until the pod has started
            lines = release_lines(cluster, run.name, LogRequest(stage=first, node="0"), lambda _: None)
            if any(log_lines.HOLDING in text for _, text in lines):
                return True
        if state.finished or state.stage != first or time.monotonic() > deadline:
            return state.succeeded
    return False


def release_for_deleted(run: Run) -> None:
    """If it has checkpoints, it keeps the base of its weights, without which they could not be resumed or exported."""
    for folder, hold in _wanted(run):
        with contextlib.suppress(PilothouseError):
            if (place := place_of(run, folder)) and not (hold.to_the_end and newest_save(run) != 0):
                _release(StoredRecords.writable(place), hold)


def release_by_name(location: str, holder: str) -> list[int]:
    """The steps that were held for runs of that name."""
    records = StoredRecords.writable(location)
    everyones = holds.holds_in(records)
    found = [hold for hold in everyones if hold.run == holder]
    if not found:
        others = ", ".join(sorted({hold.run for hold in everyones})) or "no run"
        raise InputError(f"--release {holder}: that run holds nothing in {location}, which has holds of {others}")
    for hold in found:
        holds.release(records, hold)
    return [hold.step for hold in found]
