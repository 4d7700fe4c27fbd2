"""The run from whose checkpoint another began."""

import contextlib
import json
import posixpath
from dataclasses import dataclass

from pilothouse.clients.storage import Storage
from pilothouse.errors import PilothouseError
from pilothouse.status.checkpoints import folder_of
from pilothouse_pod.records import checkpoint_records, jsonform
from pilothouse_pod.records.lineage import LINEAGE_FILE, Lineage, Weights
from pilothouse_pod.spec.engines import convention_of
from pilothouse_pod.spec.run import OPTIMIZER, SCHEDULE, WEIGHTS, Run

_INHERITED = {SCHEDULE: "weights, optimizer and schedule", OPTIMIZER: "weights and optimizer", WEIGHTS: "weights"}


@dataclass(frozen=True, kw_only=True)
class Parent:
    name: str
    step: int | None  # as the parent counts; None until a pod has read the checkpoint
    inherited: str
    location: str  # of its checkpoints
    tokens: int | None = None  # that those weights had been trained on, if the run's record says

    def __str__(self) -> str:
        return self.name if self.step is None else f"{self.name} at step {self.step:,}"

    @property
    def in_words(self) -> str:
        return f"{self}, with its {_INHERITED.get(self.inherited, self.inherited)}"


def parent_of(run: Run, artifacts: Storage, first_loaded: int) -> Parent | None:
    """`first_loaded` is the step from which its first attempt went on, which is all that an earlier release shows."""
    checkpoint = run.checkpoint
    only_weights = checkpoint.inherit == WEIGHTS
    path = checkpoint.pretrained if only_weights else checkpoint.load_from
    if not path:
        return None
    folder, last = posixpath.split(posixpath.normpath(path))
    step = convention_of(run).step_of(last)
    if step is None:
        folder = posixpath.normpath(path)
    if folder == posixpath.normpath(checkpoint.folder):
        return None
    if not only_weights:
        step = run.origin.step or step or first_loaded
    recorded = _recorded_parent(run, artifacts) or Weights()
    by_place = posixpath.basename(folder.removesuffix("/checkpoints"))
    return Parent(
        name=f"{run.phase.programme}-{run.phase.parent}" if run.phase.parent else recorded.run or by_place,
        step=(recorded.step or step if only_weights else step or recorded.step) or None,
        inherited=checkpoint.inherit or SCHEDULE,
        location=recorded.location or folder,
        tokens=recorded.total_tokens or None,
    )


def _recorded_parent(run: Run, artifacts: Storage) -> Weights | None:
    """None if this machine cannot read the checkpoint folder, as in a copy of the logs."""
    with contextlib.suppress(PilothouseError, ValueError, RecursionError):
        stored = folder_of(run, artifacts).read(f"{checkpoint_records.FOLDER}/{LINEAGE_FILE}")
        lineage = jsonform.load(Lineage, json.loads(stored))
        return next((each for each in lineage.parents if each.key in lineage.made_from), None)
    return None
