"""`pilothouse update`: what would change, whether it may, and doing it."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from pilothouse.clients import helm
from pilothouse.clients.kube import Cluster
from pilothouse.clients.request import Request, Target
from pilothouse.errors import PilothouseError
from pilothouse.releases import continuity, control, deploy, replacing
from pilothouse.status.checkpoints import folder_of, list_checkpoints
from pilothouse.status.progress import read_progress
from pilothouse.status.snapshot import NoSuchRun, is_name, read_snapshot
from pilothouse.status.state import state_of
from pilothouse.values.origins import differences
from pilothouse.values.rendering import Rendered, given_values, render
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.run import Run

Changes = dict[str, tuple[str | None, str | None]]


@dataclass(frozen=True, kw_only=True)
class Update:
    release: control.Release
    values: replacing.Values  # the present ones
    new: Request
    before: Run
    after: Rendered
    changes: Changes  # of the values
    effects: Changes  # on the run's other settings
    obstacles: tuple[str, ...]
    warnings: tuple[str, ...]
    reached: int | None  # the newest step that is known


def prepare(cluster: Cluster, name: str, target: Target, asked: Request, force: bool = False) -> Update:
    """It changes nothing. The site file's values stay as they were when the release was installed."""
    release = control.find_release(cluster, name, target)
    values = helm.values_of(name, release.target)
    base = replacing.request_of(name, release.target, values)
    new = dataclasses.replace(asked.over(base), name=name, namespace=base.namespace, site="")
    before, after = (render(each.with_set("checks.layout=false")) for each in (base, new))
    old, run, warnings = before.run, after.run, []
    if "finetune.prepared" in old.asked and old.data.own and _prepared_for(old) != _prepared_for(run):
        new = new.with_set("training.finetune.prepared=null")
        warnings.append("the data must be prepared again, so the stages before training are back in the run")
    reached = _step_now(cluster, name) or (newest_save(old) if run.steps < old.steps else None)
    obstacles = list(continuity.obstacles(before, after, reached))
    if reached and not old.checkpoint.folder and release.holds_nodes and not force:
        obstacles.append(f"it saves no checkpoints, so its {reached} steps would be lost; --force starts it afresh")
    after, planned = (after, ()) if obstacles else deploy.check_plan(new, force)
    saves = engine_of(old).checkpoints and old.checkpoint.folder
    if saves and not (reached or obstacles) and continuity.needs_reshardable(old, run):
        warnings.append("the new layout loads only what was saved with training.checkpoint.reshardable on")
    changes, was, now = differences(values, given_values(new)), settings(old), settings(after.run)
    typed = {key.partition(".")[2] or key for key in changes}
    return Update(
        release=release,
        values=values,
        new=new,
        before=old,
        after=after,
        changes=changes,
        effects={
            key: (was.get(key), now.get(key)) for key in was | now if was.get(key) != now.get(key) and key not in typed
        },
        obstacles=tuple(obstacles),
        warnings=(*warnings, *continuity.cautions(old, after.run), *planned),
        reached=reached,
    )


def _prepared_for(run: Run) -> object:
    return (run.data, run.finetune.folder, run.data.chat and (run.sequence_length, run.seed))


def _step_now(cluster: Cluster, name: str) -> int | None:
    with contextlib.suppress(NoSuchRun):
        return read_progress(cluster, read_snapshot(cluster, name), running=False).step
    return None


def newest_save(run: Run) -> int | None:
    """0 if there is none, and None if this machine cannot tell."""
    with contextlib.suppress(PilothouseError):
        if engine_of(run).checkpoints:
            return max((each.step for each in list_checkpoints(folder_of(run)) if each.complete), default=0)
    return None


def carry_out(cluster: Cluster, update: Update, timeout_s: float, say: Callable[[str], None]) -> int | None:
    """Returns the step from which the run goes on, if that is known."""
    saved = None

    def look() -> None:
        nonlocal saved
        saved = newest_save(update.before) if update.release.holds_nodes or update.reached else None
        if saved is not None and update.reached and saved < update.reached:
            say(f"warning: it had reached step {update.reached}, but its last save was of step {saved}")

    replacing.remember(cluster, update.release.name, update.values)
    replacing.replace(cluster, update.release, update.new, timeout_s, say, look)
    return saved


def undo(cluster: Cluster, name: str, target: Target, timeout_s: float, say: Callable[[str], None]) -> None:
    """From wherever the last update or rollback got to: paused, removed, half installed, or replaced."""
    if not is_name(name):
        raise NoSuchRun(name, cluster.namespace)
    target, values = dataclasses.replace(target, namespace=cluster.namespace), replacing.remembered(cluster, name)
    old = replacing.request_of(name, target, values)
    render(old)
    if not helm.exists(name, target):
        control.wait_until_stopped(cluster, name, timeout_s)
        helm.install(old, target)
        return
    state = None
    with contextlib.suppress(NoSuchRun):
        state = state_of(cluster, name)
    changes = differences(helm.values_of(name, target), values)
    if "owner" in changes:  # the folder is the new owner's by now
        old = old.with_values({"training.checkpoint.takeOver": True})
    if state and not state.finished and not changes:
        if state.phase == "paused":
            control.set_paused(cluster, name, False)
    else:
        replacing.replace(cluster, control.Release(name=name, target=target, state=state), old, timeout_s, say)
