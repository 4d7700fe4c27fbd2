"""`pilothouse rollback`: taking a release back to an earlier checkpoint."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pilothouse.clients.helm import listed
from pilothouse.clients.request import Request
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases import (
    change,
    earlier_run,
    entries,
    in_force,
    installed_phases,
    previous_values,
    programme_update,
    update,
)
from pilothouse.releases.change import Change
from pilothouse.releases.driver import Driver
from pilothouse.releases.phase_change import ProgrammeChange
from pilothouse.status.checkpoints import complete_step, complete_steps, folder_of
from pilothouse.values.rendering import render
from pilothouse_pod.records.checkpoint_files import steps_it_has
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class PlannedRollback:
    change: Change | ProgrammeChange
    step: int
    old_values: dict[str, Any]
    before: Run
    after: Run
    warnings: tuple[str, ...]
    why_unverified: str  # why the checkpoints could not be listed; empty if they were


def prepare(driver: Driver, name: str, step: int, skip: Sequence[str]) -> PlannedRollback:
    """Makes every check, and changes nothing."""
    programme, phase = driver.locate(name)
    if programme:
        return _prepare_phase(driver, programme, phase, step, skip)
    release = driver.find(name)
    current = in_force.read(driver, name)
    values = current.values
    blank = Request(name=name, namespace=driver.cluster.namespace)
    before = current.run or render(blank.with_values(values)).run
    if not (engine_of(before).checkpoints and before.checkpoint.folder):
        raise InputError(f"{name} saves no checkpoints that Pilothouse can read, so there is none to go back to")
    why_unverified = _require_checkpoint(before, step)

    training = values.get("training") or {}
    checkpoint = (training.get("checkpoint") or {}) | _checkpoint_values(before, step, skip)
    new = blank.with_values(values | {"training": training | {"checkpoint": checkpoint}})
    if earlier := earlier_run.of_release(before, step):
        new = earlier.told_to(new)
    after = render(new).run
    _require_later_skips(before, after, step)
    planned = change.plan(driver, release, new, before)
    if not planned.in_place:
        current.require_known(name)
    return PlannedRollback(
        change=planned,
        warnings=current.warnings,
        step=step,
        old_values=values,
        before=before,
        after=after,
        why_unverified=why_unverified,
    )


def _prepare_phase(driver: Driver, name: str, phase: str, step: int, skip: Sequence[str]) -> PlannedRollback:
    programme = programme_update.read(driver, name)
    phase = phase or installed_phases.current(programme.phases, name)
    own = programme.phases[phase]
    if children := installed_phases.begun_from(programme.phases, phase):
        raise InputError(
            f"the phase {children[0]} has started from the end of {phase}, which therefore stays as it is; "
            f"to go on from that step as a new run, use `pilothouse branch {own.run.name} --step {step}`"
        )
    if not (own.has_begun or own.earlier):
        raise InputError(f"the phase {phase} has not begun, so it has no checkpoint to go back to")
    why_unverified = _require_checkpoint(own.run, step)
    going_back = {f"training.checkpoint.{key}": value for key, value in _checkpoint_values(own.run, step, skip).items()}
    values = entries.with_entry(programme.values, phase, going_back)
    again = [phase] if own.has_trained else []
    planned = programme_update.plan(driver, programme, values, force=True, again=again, goes_back=phase)
    if not planned.change:
        raise InputError(f"{name} was not changed: {listed(planned.obstacles)}")
    after = next(part.run for part in planned.change.changed if part.run.phase.name == phase)
    _require_later_skips(own.run, after, step)
    return PlannedRollback(
        change=planned.change,
        warnings=planned.warnings,
        step=step,
        old_values=programme.values,
        before=own.run,
        after=after,
        why_unverified=why_unverified,
    )


def _checkpoint_values(run: Run, step: int, skip: Sequence[str]) -> dict[str, object]:
    spans = [*map(str, run.checkpoint.skip_steps), *skip]
    return {"step": step, "rollbackId": f"r{uuid.uuid4().hex[:8]}"} | ({"skipSteps": spans} if spans else {})


def _require_later_skips(before: Run, after: Run, step: int) -> None:
    for span in after.checkpoint.skip_steps:
        if span.last <= step and span not in before.checkpoint.skip_steps:
            raise InputError(f"--skip {span} lies before step {step + 1}, where the run would resume; go further back")


def apply(driver: Driver, rollback: PlannedRollback, timeout_s: float) -> bool:
    """Returns whether the run has kept its nodes."""
    previous_values.save(driver.cluster, rollback.change.name, rollback.old_values)
    # The run saves as it stops, and that may prune the checkpoint.
    return update.apply_change(
        driver, rollback.change, timeout_s, lambda: _require_checkpoint(rollback.before, rollback.step)
    )


def _require_checkpoint(run: Run, step: int) -> str:
    """Raises InputError if it is missing. If this machine cannot list the checkpoints, returns why."""
    try:
        storage = folder_of(run)
        if complete_step(storage, step) is not None:
            return ""
        steps = complete_steps(storage)
    except PilothouseError as error:
        return str(error)
    raise InputError(f"{storage.location} has no complete checkpoint of step {step}. {steps_it_has(steps)}")
