"""The data that a run's model has been trained on, or will have been by the phases before it.

A phase's data stage runs before its parent has a checkpoint, so it goes by the data stages of the earlier phases.
"""

import contextlib
import posixpath
from pathlib import Path

from pilothouse_pod.data import reuse
from pilothouse_pod.records import prepared
from pilothouse_pod.records.data_order import DataOrder
from pilothouse_pod.records.prepared import Prepared
from pilothouse_pod.spec.run import WEIGHTS, Run


def is_descendant(run: Run) -> bool:
    """Whether it is a phase or a branch."""
    return bool(run.phase.name) or run.starts_anew or run.checkpoint.inherit == WEIGHTS


def earlier_data(run: Run, saved: DataOrder | None) -> list[Prepared]:
    """The newest first. `saved` is the order in the checkpoint that the run goes on from."""
    folders = [*folders_of(saved or DataOrder()), *_of_earlier_phases(run)]
    found = []
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(ValueError, PermissionError):
            found.append(prepared.read(Path(folder)))
    return [each for each in found if each]


def folders_of(order: DataOrder) -> list[str]:
    """Also of the sources that it no longer reads. The one extent of chat's packs names their folder itself."""
    extents = [extent for each in reversed(order.file_sets) for file in each.files for extent in file.extents[:1]]
    folders = (posixpath.dirname(each.part) if each.token_bytes else each.part for each in extents)
    return [folder for folder in dict.fromkeys([order.prepared, *folders]) if folder]


def _of_earlier_phases(run: Run) -> list[str]:
    names = run.phase.names
    if run.phase.name not in names:
        return []
    phases = posixpath.dirname(run.artifacts.url or run.artifacts.folder)
    folders = {user.artifacts: user.folders for user in prepared.users_in(Path(run.finetune.folder, "data"))}
    earlier = names[: names.index(run.phase.name)]
    return [folder for name in reversed(earlier) for folder in folders.get(f"{phases}/{name}", ())]


def exposed(made: Prepared, saved: DataOrder) -> str:
    """Why a phase must not train on `made`. That takes an earlier phase whose data was prepared again after it."""
    for each in filter(None, (prepared.read(Path(folder)) for folder in folders_of(saved))):
        if made.is_chat or each.is_chat or made.held_out.covers(each.held_out):
            continue
        if reuse.sharing_files(Path(each.folder), {file.digest for file in prepared.files_in(made.folder)}):
            return (
                f"this phase's text was prepared with {made.held_out.share:g} held out, and that of its parent with "
                f"{each.held_out.share:g}, so it would train on held-out documents; "
                "give it the parent's training.data.heldOut with `pilothouse update`, which prepares it again"
            )
    return ""
