"""Finding the checkpoint that a branch starts from: its run or phase, and that run's schedule."""

import contextlib
import dataclasses
import posixpath
from dataclasses import dataclass
from pathlib import Path

from pilothouse.clients.checkpoint_records import StoredRecords
from pilothouse.clients.request import Target
from pilothouse.clients.storage import NotFoundError, is_bucket, open_storage
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases import rerun
from pilothouse.releases.rerun import EarlierRun
from pilothouse.status.checkpoints import complete_step, complete_steps, folder_of
from pilothouse_pod.records.checkpoint_files import steps_it_has
from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.spec.engines import convention_of, engine_of
from pilothouse_pod.spec.origin import RUN_CONFIG, origin_in, origin_of
from pilothouse_pod.spec.run import WEIGHTS, Origin, Run
from pilothouse_pod.spec.settings import SETTINGS


@dataclass(frozen=True, kw_only=True)
class Parent:
    earlier: EarlierRun
    place: str = ""  # of its checkpoints, if this machine can read them
    newest: int | None = None  # of those that are complete
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    offset: int = 0  # of its steps on its programme's curve, if that is what the user named

    @property
    def run(self) -> Run:
        return self.earlier.run

    def may_have(self, step: int) -> bool:
        if self.place:
            return step == self.newest or complete_step(open_storage(self.place), step) is not None
        return self.run.origin.step < step <= (self.run.steps or step)


def find(name_or_folder: str, step: int | None, target: Target) -> tuple[Parent, int]:
    """The parent, and the step by its own count. With no step, its newest checkpoint."""
    phases = rerun.find_phases(name_or_folder, target)
    parents = _on_one_curve(phases) if phases else [_parent(rerun.find(name_or_folder, target))]
    newest = [each.offset + each.newest for each in parents if each.newest is not None]
    is_readable = all(each.place for each in parents)
    if step is None and not (newest and is_readable):
        why = "has no complete checkpoint yet" if is_readable else "saves where this machine cannot read; give --step"
        raise InputError(f"{name_or_folder} {why}")
    step = max(newest) if step is None else step
    found = [each for each in parents if each.may_have(step - each.offset)]
    if len(found) > 1:
        names = " or ".join(each.earlier.location or each.run.name for each in found)
        raise InputError(f"several phases of {name_or_folder} have a step {step}; branch from {names}")
    if not found:
        kept = (each.offset + own for each in parents for own in complete_steps(open_storage(each.place)))
        others = steps_it_has(sorted(set(kept))) if is_readable else "That is outside its steps."
        raise InputError(f"{name_or_folder} keeps no checkpoint of step {step}. {others}")
    return found[0], step - found[0].offset


def origin_at(parent: Parent, step: int) -> Origin:
    """As the branch's pods will find it."""
    if not parent.ledger.settings:
        return origin_of(parent.run, step)
    config = b""
    with contextlib.suppress(NotFoundError):
        config = open_storage(parent.place).read(f"{convention_of(parent.run).name_of(step)}/{RUN_CONFIG}")
    return origin_in(parent.ledger.settings, parent.ledger.curve, parent.run, step, config)


def _on_one_curve(phases: list[EarlierRun]) -> list[Parent]:
    """A phase that inherits only the weights counts its steps from 1 again."""
    parents: dict[str, Parent] = {}
    for phase in phases:
        offset = 0
        if before := parents.get(phase.run.phase.parent):
            last = int(before.ledger.settings.get("steps", before.run.steps))
            offset = before.offset + (last if phase.run.checkpoint.inherit == WEIGHTS else 0)
        parents[phase.run.phase.name] = dataclasses.replace(_parent(phase), offset=offset)
    return list(parents.values())


def _parent(earlier: EarlierRun) -> Parent:
    run = earlier.run
    if not SETTINGS["checkpoint.branch"].works_on(run.engine) or not engine_of(run).checkpoints:
        raise InputError(f"the {run.engine} engine has no branches; start a run with training.checkpoint.loadFrom")
    if not run.checkpoint.folder:
        raise InputError(f"{run.name} saves no checkpoints; training.mode=train turns that on")
    try:
        storage = folder_of(run, open_storage(earlier.location) if earlier.location else None)
        newest = complete_step(storage)
        return Parent(earlier=earlier, place=storage.location, newest=newest, ledger=StoredRecords(storage).ledger())
    except PilothouseError:
        if run.embedded:
            raise
        return Parent(earlier=earlier)  # on a PVC, or the pods have rights that this machine lacks


def on_this_machine(parent: Parent) -> Parent:
    """With the paths that its folder has here, which may be a copy."""
    run, location = parent.run, parent.earlier.location
    if not location or is_bucket(location) or is_bucket(parent.place) or not parent.place:
        raise InputError(
            f"--out runs the branch on this machine, and the checkpoints of {run.name} are not here; leave it out to "
            "deploy the branch, or name a local copy of the run's folder"
        )
    here = str(Path(location).resolve())
    roots = {run.artifacts.folder: here}
    if run.phase.folder and here.endswith(f"/phases/{run.phase.name}"):
        roots[run.phase.folder] = posixpath.dirname(posixpath.dirname(here))

    def moved(path: str) -> str:
        return next((new + path.removeprefix(old) for old, new in roots.items() if is_within(path, old)), path)

    parts = {name: getattr(run, name) for name in ("artifacts", "checkpoint", "finetune", "export", "phase")}
    parts = {name: dataclasses.replace(part, folder=moved(part.folder)) for name, part in parts.items()}
    parts["checkpoint"] = dataclasses.replace(parts["checkpoint"], pretrained=moved(run.checkpoint.pretrained))
    earlier = dataclasses.replace(parent.earlier, run=dataclasses.replace(run, **parts))
    return dataclasses.replace(parent, earlier=earlier)


def is_within(path: str, folder: str) -> bool:
    return bool(path and folder) and f"{posixpath.normpath(path)}/".startswith(f"{posixpath.normpath(folder)}/")
