"""`pilothouse update`: working out what would change and whether that is safe, applying it, and undoing it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pilothouse.clients import helm
from pilothouse.clients.kube_kinds import dig
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.releases import change, continuity, deploy, earlier_run, handover, in_force, previous_values
from pilothouse.releases.change import PREPARED, Change
from pilothouse.releases.driver import Driver, Release, as_asked_for, users_values
from pilothouse.status.checkpoints import newest_save
from pilothouse.status.jobsets import is_completed, main_jobset
from pilothouse.status.progress import Progress, read_progress
from pilothouse.status.snapshot import NoSuchRun, is_name, read_run, read_snapshot
from pilothouse.values.origins import differences
from pilothouse.values.rendering import Rendered, given_values, render
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.run import Run

Changes = dict[str, tuple[str | None, str | None]]  # key -> its value before and after

_DERIVED = "derived"  # stored beside the old values: what the run had derived or kept
_HOW_TO_DISCARD = "add --discard-steps to start it again from step 1"


@dataclass(frozen=True, kw_only=True)
class PlannedUpdate:
    release: Release
    old_values: dict[str, Any]  # those in force
    change: Change | None  # None if there are obstacles, or nothing would change
    before: Run
    after: Rendered
    changes: Changes  # of the values
    effects: Changes  # of the run's settings that follow from those values
    obstacles: tuple[str, ...]  # why it must not be applied
    warnings: tuple[str, ...]
    reached_step: int | None


def prepare(
    driver: Driver, name: str, asked: Request, *, force: bool = False, discard_steps: bool = False
) -> PlannedUpdate:
    """Changes nothing. The site file's values stay as they were when the release was installed.

    With `force`, the plan need not fit in memory. With `discard_steps`, a run without checkpoints may lose its steps.
    """
    release = driver.find(name)
    current = in_force.read(driver, name)
    values = current.values
    old = _request(driver, name, values)
    new = dataclasses.replace(asked.over(old), name=name, namespace=old.namespace, site="")
    installed, progress = current.run, _progress(driver, name)
    training = main_jobset(driver.jobsets(name))
    has_finished = bool(training and is_completed(training))  # whatever has become of its export
    earlier = installed and earlier_run.of_release(installed, progress.step, finished=has_finished)
    if earlier:
        old, new = earlier.told_to(old), earlier.told_to(new)
    before = render(old.with_set("checks.layout=false"), may_be_refused=True)  # the update may be its correction
    after = render(new.with_set("checks.layout=false"))
    warnings = list(current.warnings)
    if "finetune.prepared" in before.run.asked and change.preparation_of(before.run) != change.preparation_of(
        after.run
    ):
        new = new.with_set(f"{PREPARED}=null")
        warnings.append("the weights or the data must be prepared again, so the run will do that before it trains")
    changes = differences(values, users_values(given_values(new)))
    prepare_again = PREPARED in changes and changes[PREPARED][1] != "true"
    if prepare_again:  # not stored as false, so that the user can ask for it again
        new = new.with_set(f"{PREPARED}=null")

    reached_step = progress.step
    if not reached_step and after.run.steps < before.run.steps:
        reached_step = newest_save(before.run)
    obstacles = list(continuity.obstacles(before, after, reached_step))
    same_folder = before.run.checkpoint.folder == after.run.checkpoint.folder
    if earlier and same_folder and not obstacles and (obstacle := earlier.refusal(after.run, asked=True)):
        obstacles.append(obstacle)
    if installed and (obstacle := continuity.layout_obstacle(installed, after.run)):
        obstacles.append(obstacle)
    loss = _loss_of_steps(release, before.run, progress) if changes else ""
    if loss and discard_steps:
        warnings.append(loss)
    elif loss:
        obstacles.append(f"{loss}; {_HOW_TO_DISCARD}")

    plan_warnings: tuple[str, ...] = ()
    planned = None
    if not obstacles:
        after, plan_warnings = deploy.check_plan(new, force)
        saves = engine_of(before.run).checkpoints and before.run.checkpoint.folder
        if saves and not reached_step and continuity.needs_reshardable(before.run, after.run):
            warnings.append("the new layout cannot load a checkpoint from an earlier release, unless it is reshardable")
        if changes or current.refusal:
            # The command makes all of the doctor's checks itself.
            planned = change.plan(driver, release, new, before.run, prepare_again=prepare_again, checks=False)
            if not planned.in_place:
                current.require_known(name)
    return PlannedUpdate(
        release=release,
        old_values=values,
        change=planned,
        before=before.run,
        after=after,
        changes=changes,
        effects=_effects(before.run, after.run, changes),
        obstacles=tuple(obstacles),
        warnings=(*warnings, *continuity.cautions(installed or before.run, after.run), *plan_warnings),
        reached_step=reached_step,
    )


def apply(driver: Driver, update: PlannedUpdate, timeout_s: float) -> tuple[int | None, bool]:
    """Returns the step from which the run will resume, if that is known, and whether it has kept its nodes."""
    assert update.change
    saved_step = None

    def find_last_save() -> None:
        nonlocal saved_step
        reached = update.reached_step
        if update.release.holds_nodes or reached:
            saved_step = newest_save(update.before)
        if saved_step is not None and reached and saved_step < reached:
            driver.notify(f"warning: it had reached step {reached}, but its last save was of step {saved_step}")

    if update.changes:  # and not only a refused one again, which is to be undone to what came before it
        old_values = update.old_values | {_DERIVED: _derived(update.before)}
        previous_values.save(driver.cluster, update.release.name, old_values)
    kept_nodes = change.apply(driver, update.change, timeout_s, find_last_save)
    return saved_step, kept_nodes


def undo(driver: Driver, name: str, timeout_s: float, *, discard_steps: bool = False, checks: bool = True) -> None:
    """Works wherever the last update or rollback got to: paused, removed, half installed, or replaced."""
    if not is_name(name):
        raise NoSuchRun(name, driver.cluster.namespace)
    values = previous_values.load(driver.cluster, name)
    derived = values.pop(_DERIVED, {})
    old = _request(driver, name, values)
    exists = driver.exists(name)
    run = in_force.read(driver, name).run if exists else read_run(driver.cluster, name)
    progress = _progress(driver, name) if run else Progress()
    if run:
        if earlier := earlier_run.of_release(run, progress.step):
            old = earlier.told_to(old)
        now = settings(run)  # the run would otherwise keep what the update gave it
        old = old.with_values({f"training.{key}": value for key, value in derived.items() if now.get(key) != value})
        rollback_id = dig(values, "training", "checkpoint", "rollbackId")
        if rollback_id and rollback_id != run.checkpoint.rollback_id:  # long done, and its step may have been pruned
            old = old.with_values({"training.checkpoint.step": None, "training.checkpoint.rollbackId": None})
    rendered = render(old)  # so that a refusal comes before anything stops
    if not exists:
        if checks:
            change.require_installable(driver, rendered)
        driver.wait_for_pods(name, timeout_s)
        handover.end_any(driver.cluster, name)
        driver.install(as_asked_for(old))
        change.after_install(driver, rendered)
        return
    driver.require_ours(name)
    release = Release(name=name, state=driver.state(name))
    changes = differences(driver.values(name), values).keys() - {PREPARED}
    if release.state and not release.state.finished and not changes and helm.is_settled(name, driver.target):
        if driver.is_paused(name):
            driver.set_paused(name, False)
        handover.end_any(driver.cluster, name)
        return
    if run and not discard_steps:
        loss = _loss_of_steps(release, run, progress)
        if loss:
            raise InputError(f"{name} was not changed: {loss}; {_HOW_TO_DISCARD}")
    if "owner" in changes:  # the checkpoint folder belongs to the new owner by now
        old = old.with_values({"training.checkpoint.takeOver": True})
    planned = change.plan(driver, release, old, run, checks=checks)
    driver.notify(f"{planned.outlook}.")
    change.apply(driver, planned, timeout_s)


def _derived(run: Run) -> dict[str, str]:
    return {key: value for key, value in settings(run).items() if key in run.sources}


def _request(driver: Driver, name: str, values: dict[str, Any]) -> Request:
    return Request(name=name, namespace=driver.cluster.namespace).with_values(values)


def _progress(driver: Driver, name: str) -> Progress:
    try:
        return read_progress(driver.cluster, read_snapshot(driver.cluster, name), running=False)
    except NoSuchRun:
        return Progress()


def _loss_of_steps(release: Release, run: Run, progress: Progress) -> str:
    """What stopping the run would throw away, as a clause. Empty if nothing."""
    if run.checkpoint.folder or not release.holds_nodes:
        return ""
    if progress.step:
        return f"it saves no checkpoints, so stopping it discards its {counted(progress.step, 'step')}"
    if progress.log_problem:
        return "it saves no checkpoints, so stopping it discards any steps that it has made (its log cannot be read)"
    return ""


def _effects(before: Run, after: Run, changes: Changes) -> Changes:
    old, new = settings(before), settings(after)
    given = {key.partition(".")[2] or key for key in changes}  # a setting's name lacks the value's first part
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key) and key not in given}
