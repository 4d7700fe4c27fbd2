"""`pilothouse update`: working out what would change and whether that is safe, applying it, and undoing it."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pilothouse.clients import helm
from pilothouse.clients.kube_kinds import POD, dig
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.releases import (
    change,
    continuity,
    deploy,
    earlier_run,
    handover,
    in_force,
    phase_change,
    previous_values,
    schedule_changes,
)
from pilothouse.releases.change import PREPARED, Change
from pilothouse.releases.driver import Driver, Release, as_asked_for, users_values
from pilothouse.releases.earlier_run import Earlier
from pilothouse.releases.entries import Changes
from pilothouse.releases.phase_change import ProgrammeChange
from pilothouse.releases.schedule_changes import Jump
from pilothouse.status.checkpoints import newest_save
from pilothouse.status.jobsets import is_completed, main_jobset
from pilothouse.status.progress import Progress
from pilothouse.status.snapshot import NoSuchRun, is_name, read_run
from pilothouse.values.origins import differences
from pilothouse.values.rendering import Rendered, given_values, render
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.run import Run

DERIVED = "derived"  # stored beside the old values: what the run had derived or kept
_TAKEN_IN_S, _UNNUDGED_S = 120, 90  # from a look at the log until the pods save; and more, if pods may not be patched
_HOW_TO_DISCARD = "add --discard-steps to start it again from step 1"


@dataclass(frozen=True, kw_only=True)
class PlannedUpdate:
    """Of a programme, `release`, `before` and `after` are those of the phase under way, if the change reaches it."""

    release: Release
    old_values: dict[str, Any]  # those in force, with what the run had derived from them
    change: Change | ProgrammeChange | None  # None if there are obstacles, or nothing would change
    before: Run
    after: Rendered
    changes: Changes  # of the values
    effects: Changes  # of the run's settings that follow from those values
    obstacles: tuple[str, ...]  # why it must not be applied
    notices: tuple[str, ...]  # the new ones, of the values
    warnings: tuple[str, ...]
    reached_step: int | None
    jump: Jump | None  # of the learning rate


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
    installed, progress = current.run, driver.progress(name)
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
    obstacles = obstacles_to(before, after, installed, earlier or None, reached_step)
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
        if installed and changes and all(key.startswith("evaluator.") for key in changes):
            planned = change.plan_for_evaluator(driver, release, new, installed)
        if not planned and (changes or current.refusal):
            # The command makes all of the doctor's checks itself.
            planned = change.plan(driver, release, new, before.run, prepare_again=prepare_again, checks=False)
            if not planned.in_place:
                current.require_known(name)
    notices = [notice for notice in after.run.notices if notice not in before.run.notices]
    return PlannedUpdate(
        release=release,
        old_values=values | {DERIVED: _derived(before.run)},
        change=planned,
        before=before.run,
        after=after,
        changes=changes,
        effects=effects(before.run, after.run, changes),
        obstacles=tuple(obstacles),
        notices=tuple(notices),
        warnings=(*warnings, *continuity.cautions(installed or before.run, after.run), *plan_warnings),
        reached_step=reached_step,
        jump=schedule_changes.jump(before.run, after.run, reached_step or (earlier.step if earlier else None)),
    )


def obstacles_to(
    before: Rendered, after: Rendered, installed: Run | None, earlier: Earlier | None, reached: int | None
) -> list[str]:
    """Why the run could not go on from its checkpoints."""
    obstacles = list(continuity.obstacles(before, after, reached))
    same_folder = before.run.checkpoint.folder == after.run.checkpoint.folder
    if earlier and same_folder and not obstacles and (obstacle := earlier.refusal(after.run, asked=True)):
        obstacles.append(obstacle)
    if installed and (obstacle := continuity.layout_obstacle(installed, after.run)):
        obstacles.append(obstacle)
    return obstacles


def prepare_decay(driver: Driver, name: str, over: str | None, *, force: bool = False) -> PlannedUpdate:
    """The update that starts the run's decay now."""
    release, current, progress = driver.find(name), in_force.read(driver, name), driver.progress(name)
    if not (current.run and current.run.checkpoint.folder):
        raise InputError(f"{name} saves no checkpoints, so it could not go on with another schedule")
    old, earlier = _request(driver, name, current.values), earlier_run.of_release(current.run, progress.step)
    run = render(earlier.told_to(old) if earlier else old).run
    values = schedule_changes.decay_from(run, step_of_change(driver, release, run, progress, earlier), over)
    return prepare(driver, name, Request(name=name).with_values(values), force=force)


def step_of_change(driver: Driver, release: Release, run: Run, progress: Progress, earlier: Earlier | None) -> int:
    """A step that the run will not have passed when it saves for a change that is made now."""
    step = max(progress.step or 0, earlier.step if earlier else 0)
    step_s = progress.step_time_s or (earlier.ledger.step_s if earlier else 0)
    is_unknown = not progress.step and release.state and release.state.phase == "running"
    if not step or is_unknown or (release.holds_nodes and not step_s):
        raise InputError(
            f"--decay-now cannot tell which step {run.name} has reached; wait until `pilothouse status {run.name}` "
            "shows one, or set its length and training.decay with --set"
        )
    if not (release.holds_nodes or driver.has_pods(run.name)):
        return step
    delay_s = _TAKEN_IN_S + (0 if driver.cluster.allows("patch", POD) else _UNNUDGED_S)
    return step + run.log_interval + 1 + (math.ceil(delay_s / step_s) if step_s else 0)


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
        jump = schedule_changes.jump(update.before, update.after.run, saved_step)
        if jump and not update.jump:
            driver.notify(f"warning: it went on for longer than expected before it saved, so {jump}")

    if update.changes:  # and not only a refused one again, which is to be undone to what came before it
        previous_values.save(driver.cluster, update.change.name, update.old_values)
    kept_nodes = apply_change(driver, update.change, timeout_s, find_last_save)
    return saved_step, kept_nodes


def apply_change(
    driver: Driver, planned: Change | ProgrammeChange, timeout_s: float, once_stopped: Callable[[], object]
) -> bool:
    if isinstance(planned, ProgrammeChange):
        return phase_change.apply(driver, planned, timeout_s, once_stopped)
    return change.apply(driver, planned, timeout_s, once_stopped)


def undo(driver: Driver, name: str, timeout_s: float, *, discard_steps: bool = False, checks: bool = True) -> None:
    """Works wherever the last update or rollback got to: paused, removed, half installed, or replaced."""
    if not is_name(name):
        raise NoSuchRun(name, driver.cluster.namespace)
    values = previous_values.load(driver.cluster, name)
    derived = values.pop(DERIVED, {})
    old = _request(driver, name, values)
    exists = driver.exists(name)
    run = in_force.read(driver, name).run if exists else read_run(driver.cluster, name)
    progress = driver.progress(name) if run else Progress()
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


def _loss_of_steps(release: Release, run: Run, progress: Progress) -> str:
    """What stopping the run would throw away, as a clause. Empty if nothing."""
    if run.checkpoint.folder or not release.holds_nodes:
        return ""
    if progress.step:
        return f"it saves no checkpoints, so stopping it discards its {counted(progress.step, 'step')}"
    if progress.log_problem:
        return "it saves no checkpoints, so stopping it discards any steps that it has made (its log cannot be read)"
    return ""


def effects(before: Run, after: Run, changes: Changes) -> Changes:
    old, new = settings(before), settings(after)
    given = {key.partition(".")[2] or key for key in changes}  # a setting's name lacks the value's first part
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key) and key not in given}
