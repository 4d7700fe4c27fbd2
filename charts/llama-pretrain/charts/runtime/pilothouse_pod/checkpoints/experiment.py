"""Which curve a run writes to in TensorBoard and W&B. Pod 0 chooses it, and keeps it in the ledger."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.checkpoints import lineage
from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.records.curve_points import Experiment
from pilothouse_pod.spec.run import Run


def experiment_for(run: Run, before: Experiment, step: int, *, is_new_release: bool) -> Experiment:
    """As an attempt begins from its own checkpoint of `step`, or from none. `before` is the ledger's."""
    if before.id and (step or not (is_new_release and run.mode != "train")):
        found = before
    else:
        found = Experiment(id=os.urandom(6).hex(), phase=run.phase.name)
    if not run.phase.parent or (step and before.id):
        return found
    with contextlib.suppress(OSError, ValueError):  # the check of the weights reports these
        parent = CheckpointStore(Path(run.phase.parent_folder)).ledger()
        is_side_branch = run.phase.is_side and not parent.experiment.branch
        if parent.experiment.id and not is_side_branch and _is_first_after(parent.experiment, run):
            found = replace(parent.experiment, phase=run.phase.name)
        elif run.phase.is_side or parent.experiment.id:
            found = replace(found, branch=run.phase.name)
        steps_before = 0 if run.checkpoint.load_from else lineage.of_start(run).step
        found = replace(found, step_offset=parent.experiment.step_offset + steps_before)
    return found


def _is_first_after(parent: Experiment, run: Run) -> bool:
    """Only one phase goes on with a curve, though `update` may add another from the same parent."""
    if not run.phase.folder:
        return True
    mark = run.phase.folder / parent.points / f"after-{run.phase.parent}"
    mark.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), mark.open("x") as file:
        file.write(run.phase.name)
    return mark.read_text() == run.phase.name
