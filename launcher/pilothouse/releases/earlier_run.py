"""What a run's checkpoint folder says about it, for a command that is about to install that run again."""

import contextlib
import dataclasses
import functools
import json
from dataclasses import dataclass

from pilothouse.clients.request import Request
from pilothouse.clients.storage import open_storage
from pilothouse.errors import PilothouseError
from pilothouse.status.checkpoints import complete_step, folder_of
from pilothouse.values.rendering import with_known
from pilothouse_pod.records import checkpoint_records, jsonform
from pilothouse_pod.records.checkpoint_files import METADATA
from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.spec import identity
from pilothouse_pod.spec.allocation import Known
from pilothouse_pod.spec.engines import convention_of, engine_of
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.training_defaults import KEPT_SETTINGS


@dataclass(frozen=True)
class Earlier:
    ledger: Ledger
    step: int  # that it has saved or reached

    @property
    def known(self) -> Known:
        kept = {key: value for key, value in self.ledger.settings.items() if key in KEPT_SETTINGS}
        has_origin = self.ledger.name or self.ledger.origin.curve
        return Known(settings=kept, origin=self.ledger.origin if has_origin else None)

    def told_to(self, request: Request) -> Request:
        return with_known(request, self.known)

    def finishes(self, run: Run) -> bool:
        """Whether it leaves that run no step to make."""
        goes_back = self.ledger.unmet_request(run.checkpoint)
        return 0 < identity.steps_when_finished(run, self.ledger) <= self.step and not goes_back

    def refusal(self, run: Run, *, asked: bool = False) -> str:
        """As far as this machine can tell: only a pod sees the files. `asked`: by `update`, which allows more."""
        if asked:
            run = dataclasses.replace(run, checkpoint=dataclasses.replace(run.checkpoint, change_id="update"))
        found = identity.refusal(run, self.ledger, identity.inputs_of(run), self.step if self.finishes(run) else None)
        return " ".join(found or ())


def in_folder(run: Run) -> Earlier | None:
    """None if the folder has no checkpoint, or this machine cannot read it."""
    if not engine_of(run).checkpoints:
        return None
    with contextlib.suppress(PilothouseError, ValueError):
        storage = folder_of(run)
        record = storage.read(f"{checkpoint_records.FOLDER}/{checkpoint_records.LEDGER_FILE}")
        ledger = jsonform.load(Ledger, json.loads(record))
        if step := complete_step(storage):
            return Earlier(ledger, step)
    return None


def as_parent(run: Run, step: int) -> str:
    """What a phase that starts from that checkpoint records of it. Empty if this machine cannot read it."""
    name = convention_of(run).name_of(step)
    with contextlib.suppress(PilothouseError):
        storage, index = folder_of(run), f"{name}/{METADATA}"
        for file in storage.children(name)[1]:
            if file.path == index:
                return identity.as_parent(name, identity.sample(file.size, functools.partial(storage.read, index)))
    return ""


def of_release(installed: Run, step: int | None, *, finished: bool = False) -> Earlier | None:
    """`step` is the one that it has reached. A run that has made any saves as it stops."""
    found = in_folder(installed)
    if found or not ((step or finished) and installed.checkpoint.folder and engine_of(installed).checkpoints):
        return found
    values = settings(installed)
    if trained_with := _trained_with(installed):
        values = {key: value for key, value in values.items() if key not in KEPT_SETTINGS} | trained_with
    went_back = (Ledger().unmet_request(installed.checkpoint),)
    origin = installed.origin if installed.phase.name else Ledger().origin
    ledger = Ledger(settings=values, inputs=identity.inputs_of(installed), went_back=went_back, origin=origin)
    ledger = dataclasses.replace(ledger, has_zeros=not trained_with)
    return Earlier(ledger, int(values.get("steps", 0)) if finished else step or 0)


def _trained_with(run: Run) -> dict[str, str]:
    """From the run's summary, for a checkpoint folder that is on a PVC. Empty if that cannot be read either."""
    with contextlib.suppress(PilothouseError, ValueError, KeyError):
        if run.artifacts.url:
            return dict(json.loads(open_storage(run.artifacts.url).read("summary.json"))["training"])
    return {}
