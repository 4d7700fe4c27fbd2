"""From the entries of `pilothouse export --average` to checkpoints that the export's pod can read."""

import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from pilothouse.clients.storage import is_bucket, open_storage
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status.checkpoints import complete_step, complete_steps, find_folder
from pilothouse.status.snapshot import names_a_release
from pilothouse_pod.records.checkpoint_files import MEGATRON, steps_it_has
from pilothouse_pod.spec.identity import digest
from pilothouse_pod.spec.run import Run

_MOUNTS = "/average"
_MOST_NAMED = 5  # steps in the name of the default folder


@dataclass(frozen=True)
class Average:
    entries: tuple[str, ...]  # of training.export.average
    mounts: tuple[dict[str, str], ...]  # to add to volumes.gcsMounts
    suffix: str  # of the default folder


def average_of(run: Run, listed: str, find_run: Callable[[str], Run]) -> Average:
    """`find_run` reads a run by its name."""
    places = [_place(run, entry.strip(), find_run) for entry in listed.split(",")]
    if len(set(places)) < max(len(places), 2):
        raise InputError(f"--average {listed} must name two or more checkpoints, each once, as in --average 800,1000")
    own = _checkpoints_of(run)
    # Each gets a mount that can be written, so that the export can ask its run not to prune it.
    buckets = dict.fromkeys(folder for folder, _ in places if folder != own and is_bucket(folder))
    mounted = {folder: f"{_MOUNTS}/{n}" for n, folder in enumerate(buckets)}
    entries = tuple(
        str(step) if folder == own and step is not None else _path(mounted.get(folder, folder), step)
        for folder, step in places
    )
    is_plain = len(entries) <= _MOST_NAMED and all(map(str.isdecimal, entries))
    return Average(
        entries=entries,
        mounts=tuple({"bucketName": folder, "mountPath": path} for folder, path in mounted.items()),
        suffix=f"-average-{'-'.join(entries) if is_plain else digest(places)[:8]}",
    )


def kept_step(run: Run, step: int | None) -> int | None:
    if step != 0:
        return _kept_step(run, _checkpoints_of(run), step)
    if run.checkpoint.branch and run.checkpoint.load_from:
        parent = f"the phase {run.phase.parent}" if run.phase.parent else run.checkpoint.load_from
        raise InputError(
            f"{run.name} goes on with the steps of {parent}, so it has no step 0; "
            "name that in --average, or export it by itself"
        )
    return 0


def _place(run: Run, entry: str, find_run: Callable[[str], Run]) -> tuple[str, int | None]:
    """A checkpoint folder, and a step of it. That is None only if this machine cannot see which is the newest."""
    if re.fullmatch("[0-9]{1,12}", entry):
        return _checkpoints_of(run), kept_step(run, int(entry))
    found = re.fullmatch(r"([^@-].*?)/*(?:@([1-9][0-9]{0,11}))?", entry)
    if not found:
        raise InputError(f'--average has "{entry}"; each entry is a step, RUN, RUN@STEP or the path of a checkpoint')
    where, step = found[1], int(found[2]) if found[2] else None
    named_step = MEGATRON.step_of(posixpath.basename(where))
    if named_step and not step:
        where, step = posixpath.dirname(where) or ".", named_step
    folder = _folder(run, where, find_run)
    if folder == run.checkpoint.folder:
        folder = _checkpoints_of(run)
    return folder, _kept_step(run, folder, step)


def _folder(run: Run, where: str, find_run: Callable[[str], Run]) -> str:
    if where in run.phase.names:
        beside, count = re.subn(f"/{run.phase.name}(/checkpoints)?$", rf"/{where}\1", _checkpoints_of(run))
        if count:
            return beside
    if run.embedded:
        if is_bucket(where):
            raise InputError(f"{run.name} is exported on this machine, so {where} must be a folder here; copy it")
        return os.path.realpath(find_folder(where).location)
    if is_bucket(where):
        return find_folder(where).location
    if where.startswith("/"):
        return posixpath.normpath(where)
    if not names_a_release(where):
        raise InputError(
            f"{run.name} is exported on its cluster, which cannot read {where}; give a run's name, a gs:// folder, "
            "or an absolute path on one of its mounts"
        )
    other = find_run(where)
    if not other.checkpoint.folder:
        raise InputError(f"{where} saves no checkpoints, so it cannot be averaged")
    return _checkpoints_of(other)


def _checkpoints_of(run: Run) -> str:
    if run.embedded:
        return os.path.realpath(run.checkpoint.folder)
    located = run.artifacts.locate(run.checkpoint.folder)
    return located if is_bucket(located) else run.checkpoint.url or located


def _kept_step(run: Run, folder: str, step: int | None) -> int | None:
    """That step, or the newest. It is checked only if this machine can list the folder. The pod checks again."""
    if not (run.embedded or is_bucket(folder)):
        return step
    try:
        storage = open_storage(folder)
        if (found := complete_step(storage, step)) is not None:
            return found
        steps = complete_steps(storage)
    except PilothouseError:
        return step
    which = "" if step is None else f" of step {step}"
    raise InputError(f"{folder} has no complete checkpoint{which}. {steps_it_has(steps)}")


def _path(folder: str, step: int | None) -> str:
    return folder if step is None else f"{folder}/{MEGATRON.name_of(step)}"
