"""Taking a release back to an earlier checkpoint."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pilothouse.clients import helm
from pilothouse.clients.kube import Cluster
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases import control, replacing
from pilothouse.status.checkpoints import folder_of, list_checkpoints
from pilothouse.status.snapshot import read_run
from pilothouse.values.rendering import render
from pilothouse_pod.records.checkpoint_files import steps_it_has
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class Change:
    release: control.Release
    new: Request
    before: Run
    run: Run
    unverified: str  # why the checkpoints could not be listed


def prepare(cluster: Cluster, name: str, target: Target, step: int, skip: Sequence[str]) -> Change:
    """Refuses all that it can, and changes nothing."""
    release = control.find_release(cluster, name, target)
    values = helm.values_of(name, release.target)
    before = read_run(cluster, name) or render(replacing.request_of(name, release.target, values)).run
    if not (engine_of(before).checkpoints and before.checkpoint.folder):
        raise InputError(f"{name} saves no checkpoints that Pilothouse knows, so there is none to go back to")
    unverified = _verify(before, step)
    spans = [*map(str, before.checkpoint.skip_steps), *skip]
    wanted = {"step": step, "rollbackId": f"r{uuid.uuid4().hex[:8]}"} | ({"skipSteps": spans} if spans else {})
    training = values["training"] = values.get("training") or {}
    training["checkpoint"] = (training.get("checkpoint") or {}) | wanted
    new = replacing.request_of(name, release.target, values)
    return Change(release=release, new=new, before=before, run=render(new).run, unverified=unverified)


def _verify(run: Run, step: int) -> str:
    try:
        storage = folder_of(run)
        steps = [each.step for each in list_checkpoints(storage) if each.complete]
    except PilothouseError as error:
        return str(error)
    if step not in steps:
        raise InputError(f"{storage.location} has no complete checkpoint of step {step}. {steps_it_has(steps)}")
    return ""


def carry_out(cluster: Cluster, change: Change, timeout_s: float, say: Callable[[str], None]) -> None:
    release, step = change.release, change.run.checkpoint.step
    replacing.remember(cluster, release.name, helm.values_of(release.name, release.target))
    # A save may push the step out meanwhile.
    replacing.replace(cluster, release, change.new, timeout_s, say, lambda: _verify(change.before, step))
