"""`update` of a programme: which phases a change reaches, and whether each of them can take it."""

import copy
import dataclasses
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from pilothouse.clients import helm
from pilothouse.clients.kube_kinds import dig
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.planning.default_layout import with_phase_layouts
from pilothouse.releases import (
    added_values,
    change,
    continuity,
    deploy,
    earlier_run,
    entries,
    installed_phases,
    phase_change,
    previous_values,
    schedule_changes,
    update,
)
from pilothouse.releases.change import PREPARED
from pilothouse.releases.driver import Driver
from pilothouse.releases.installed_phases import InstalledPhase, Phases
from pilothouse.releases.phase_change import ANEW, ProgrammeChange
from pilothouse.releases.update import DERIVED, PlannedUpdate
from pilothouse.status.changes import read_accepted
from pilothouse.status.checkpoints import newest_save
from pilothouse.status.findings import clause
from pilothouse.text import printable
from pilothouse.values import origins
from pilothouse.values.phases import texts_once
from pilothouse.values.rendering import Rendered, given_values, in_phase, render_all
from pilothouse_pod.checkpoints import continuity as pods_continuity
from pilothouse_pod.records.redaction import MASK
from pilothouse_pod.spec.allocation import Known
from pilothouse_pod.spec.curve import curve_of
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.origin import known_after
from pilothouse_pod.spec.recipe import Tree
from pilothouse_pod.spec.resolve import resolve
from pilothouse_pod.spec.run import Run

_CHANGE_ID = "training.checkpoint.changeId"


@dataclass(frozen=True, kw_only=True)
class Programme:
    name: str
    namespace: str
    values: Tree  # the user's
    added: Tree  # the commands', by phase
    phases: Phases

    def request(self, values: Tree) -> Request:
        return Request(name=self.name, namespace=self.namespace).with_values(values | {added_values.KEY: self.added})

    def known(self, values: Tree) -> dict[str, Known]:
        """A phase that has trained is no longer what the values give, so what follows it is told how it was."""
        parents = {name: self.phases.get(parent) for name, parent in entries.parents(values).items()}
        trained = {name: parent.run for name, parent in parents.items() if parent and parent.has_trained}
        known = {name: known_after(run, run.steps) for name, run in trained.items()}
        return known | {name: each.earlier.known for name, each in self.phases.items() if each.earlier}

    def render(self, request: Request, values: Tree) -> list[Rendered]:
        return render_all(request, may_be_refused=True, known=self.known(values))

    def has_trained(self, phase: str) -> bool:
        return phase in self.phases and self.phases[phase].has_trained


def read(driver: Driver, name: str) -> Programme:
    driver.find(name)
    stored = helm.values_of(name, driver.target)
    added = stored.pop(added_values.KEY, None) or {}
    for values in added.values():
        values.pop(added_values.PREBUILT, None)
    phases = installed_phases.read(driver, name)
    return Programme(name=name, namespace=driver.cluster.namespace, values=stored, added=added, phases=phases)


def prepare(driver: Driver, name: str, phase: str, asked: Request, *, force: bool = False) -> PlannedUpdate:
    """Changes nothing. With a `phase`, the values go to its entry. A phase that has failed is started again."""
    programme = read(driver, name)
    stored, phases = programme.values, programme.phases
    asked = dataclasses.replace(asked, name=name, site="")
    begun = [key for key, each in phases.items() if each.has_begun or each.earlier]
    if phase:
        values = entries.edit_phase(stored, phase, asked, name)
    else:
        values = entries.edit_all(stored, asked, begun, list(filter(programme.has_trained, phases)))
    if not entries.by_name(values):
        raise InputError(f"{name} was not changed: a programme needs its phases; to end it, `pilothouse delete {name}`")
    prepare_again = [key for key in _take_prepare_again(values) if not programme.has_trained(key)]
    values = entries.as_stored_if_equal(stored, _with_layouts(programme, values, begun))
    failed = [key for key, each in phases.items() if each.has_failed and phase in ("", key)]
    failed = [key for key in failed if not installed_phases.begun_from(phases, key)]
    return plan(
        driver, programme, values, force=force, again=failed, prepare_again=prepare_again, must_take_effect=True
    )


def prepare_decay(driver: Driver, name: str, phase: str, over: str | None, *, force: bool = False) -> PlannedUpdate:
    programme = read(driver, name)
    phase = phase or installed_phases.current(programme.phases, name)
    own = programme.phases[phase]
    if own.has_trained:
        raise InputError(f"the phase {phase} has ended; add one that goes on from it, with `decay: 1`")
    step = update.step_of_change(driver, own.release, own.run, own.progress, own.earlier)
    values = entries.with_entry(programme.values, phase, schedule_changes.decay_from(own.run, step, over))
    return plan(driver, programme, values, force=force)


def _take_prepare_again(values: Tree) -> Iterator[str]:
    """The phases for which it is asked. It is not stored, so that the user can ask for it again."""

    def is_asked(tree: Tree) -> bool:
        return dig(tree, *PREPARED.split(".")) is False and entries.take(tree, PREPARED) is False

    of_all = is_asked(values)
    yield from [name for name, entry in entries.by_name(values).items() if is_asked(entry) or of_all]


def _with_layouts(programme: Programme, values: Tree, begun: Collection[str]) -> Tree:
    """For the phases that have not begun, as `deploy` would choose them."""
    old, new = entries.by_name(programme.values), entries.by_name(values)
    same_top = not origins.differences(entries.top_level(programme.values), entries.top_level(values))
    keep = {*begun, *(name for name in new if same_top and not entries.entry_differences(old.get(name, {}), new[name]))}
    if all(name in keep or dig(entry, "training", "parallelism") for name, entry in new.items()):
        return values
    request = Request(name=programme.name, namespace=programme.namespace).with_values(values)
    chosen = with_phase_layouts(request, lambda notice: None, keep)  # which then shows among the changes
    return given_values(chosen) if chosen.sets else values


def plan(
    driver: Driver,
    programme: Programme,
    values: Tree,
    *,
    force: bool = False,
    again: Collection[str] = (),
    prepare_again: Collection[str] = (),
    must_take_effect: bool = False,
    goes_back: str = "",
) -> PlannedUpdate:
    """`again` are installed anew whatever their values, and `goes_back` is a phase that is being rolled back."""
    phases, changes = programme.phases, entries.differences(programme.values, values)
    again = {*again, *prepare_again}
    obstacles = list(_obstacles_in_list(programme, values, goes_back))
    parts = programme.render(programme.request(values), values) if not obstacles else []
    left = {
        x.run.phase.name: x for x in parts if not programme.has_trained(x.run.phase.name) or x.run.phase.name in again
    }
    if refusals := [in_phase(part.run, text) for part in left.values() for text in part.run.refusals]:
        raise InputError(helm.listed(refusals))
    reached = {name: part for name, part in left.items() if name in again or _differs(phases.get(name), part)}
    if must_take_effect and not obstacles:
        obstacles += _without_effect(programme, values, left)
    for name, part in reached.items():
        if name != goes_back:
            obstacles += [in_phase(part.run, text) for text in _obstacles(driver, phases, part)]

    warnings, planned = [*_warnings(driver, phases, reached), *_not_exported(programme, values)], None
    if not obstacles:
        warnings += deploy.require_valid_plans(list(reached.values()), force)
        planned = _plan_change(driver, programme, values, reached, again, prepare_again)
        planned = planned if changes or planned.phases else None
    pairs = [(phases[name], part) for name, part in reached.items() if name in phases]
    first = next(iter(phases.values()))
    before, after = next((pair for pair in pairs if pair[0].has_begun), (first, first.rendered))
    effects: entries.Changes = {}
    for old, new in pairs:
        name = new.run.phase.name
        given = entries.entry_differences(entries.by_name(programme.values)[name], entries.by_name(values)[name])
        effects |= {entries.key_in(name, key): pair for key, pair in update.effects(old.run, new.run, given).items()}
    is_disturbed = after is not first.rendered
    return PlannedUpdate(
        release=before.release if is_disturbed else dataclasses.replace(before.release, state=None),
        old_values=programme.values | {DERIVED: {name: _derived(each) for name, each in phases.items()}},
        change=planned,
        before=before.run,
        after=after,
        changes=changes,
        effects=effects,
        obstacles=tuple(obstacles),
        notices=_new_notices(phases, reached),
        warnings=tuple(warnings),
        reached_step=before.progress.step if is_disturbed else None,
        jump=schedule_changes.jump(before.run, after.run, before.reached),
    )


def _differs(installed: InstalledPhase | None, new: Rendered) -> bool:
    if not installed:
        return True
    return (
        installed.run.revision != new.run.revision or installed.rendered.allocation["fixed"] != new.allocation["fixed"]
    )


def _obstacles_in_list(programme: Programme, values: Tree, goes_back: str) -> Iterator[str]:
    old, new, parents = entries.by_name(programme.values), entries.by_name(values), entries.parents(values)
    for name, each in programme.phases.items():
        if name not in new:
            if each.has_begun and not each.has_failed:
                yield f"the phase {name} has begun, and is no longer in phases; put it back"
        elif each.has_trained and name != goes_back and (found := entries.entry_differences(old[name], new[name])):
            had = ", ".join(f"{key}={was or 'nothing'}" for key, (was, _) in found.items())
            yield f"the phase {name} has ended, with {had}; write that in its entry, and add a phase to train on"
        elif (each.has_trained or each.holds_nodes or each.earlier) and parents[name] != each.run.phase.parent:
            way_out = f"give it `from: {each.run.phase.parent}`" if each.run.phase.parent else "keep it the first"
            yield f"the phase {name} has begun, and would now start from {parents[name] or 'no phase'}; {way_out}"


def _without_effect(programme: Programme, values: Tree, left: dict[str, Rendered]) -> Iterator[str]:
    """The changes of the top level that no phase would train with."""
    if not all(part.values for part in left.values()):  # too large to be kept
        return
    reaching = {PREPARED, _CHANGE_ID}  # which a phase's stored values leave out
    for name, part in left.items():
        before = programme.phases.get(name)
        found = origins.differences(before.rendered.values if before else {}, part.values)
        reaching |= found.keys()
        if "phase.decay" in found and not (before and part.run.steps and curve_of(before.run) == curve_of(part.run)):
            reaching.add("training.decay")
    has_new = not left.keys() <= programme.phases.keys()
    for key, (_, value) in origins.differences(entries.top_level(programme.values), entries.top_level(values)).items():
        # These cannot be compared: a secret is masked, and a new phase shows no value that is gone.
        is_hidden = has_new if value is None else MASK in value
        if not left:
            yield f"{key} would change nothing, as every phase has ended; add one with `-f FILE` or --set"
        elif key.startswith(("training.", "workload.")) and key not in reaching and not is_hidden:
            run = next(iter(left.values())).run.name
            yield (
                f"{key} at the top level would reach none of the phases that are left ({', '.join(left)}), as each "
                f"has its own or inherits it; set it for one, as in `pilothouse update {run} --set {key}=…`"
            )


def _obstacles(driver: Driver, phases: Phases, new: Rendered) -> Iterator[str]:
    name = new.run.phase.name
    before = phases.get(name)
    if not before:
        earlier = earlier_run.in_folder(new.run)
        yield from filter(None, [earlier and earlier.refusal(new.run)])
    elif children := installed_phases.begun_from(phases, name):
        yield f"{children[0]} has started from its last checkpoint; change that phase"
    elif before.earlier or (before.has_begun and not (before.has_failed and newest_save(before.run) == 0)):
        found = update.obstacles_to(before.rendered, new, before.run, before.earlier, before.reached)
        running, _ = _refused(driver, before)
        yield from found or (pods_continuity.obstacles(running, new.run, before.reached) if running else ())


def _refused(driver: Driver, phase: InstalledPhase) -> tuple[Run | None, str]:
    """If its pods have refused what `helm upgrade` gave them: the run that they go on with, and why."""
    accepted = read_accepted(driver.cluster, phase.run) if phase.has_begun and not phase.has_trained else None
    if not accepted or accepted.refused != phase.run.revision:
        return None, ""
    return resolve(dataclasses.replace(accepted.allocation, known=phase.rendered.known or Known())), accepted.refusal


def _warnings(driver: Driver, phases: Phases, reached: dict[str, Rendered]) -> Iterator[str]:
    for name, each in phases.items():
        if why := _refused(driver, each)[1]:
            yield printable(in_phase(each.run, f"its pods have refused the values that Helm has: {clause(why)}"))
        if name in reached and each.earlier:
            yield from (in_phase(each.run, text) for text in continuity.cautions(each.run, reached[name].run))


def _not_exported(programme: Programme, values: Tree) -> Iterator[str]:
    """A phase that has ended gets no export stage when the phases that followed it are removed."""
    before, now = entries.parents(programme.values), entries.parents(values)
    for name in now:
        if programme.has_trained(name) and name in before.values() and name not in now.values():
            run = programme.phases[name].run
            if all(stage.name != "export" for stage in run.stages):
                yield f"the phase {name} has ended without an export; for its model, run `pilothouse export {run.name}`"


def _new_notices(phases: Phases, reached: dict[str, Rendered]) -> tuple[str, ...]:
    old = {name: each.run.notices for name, each in phases.items()}
    return texts_once(
        {key: [x for x in part.run.notices if x not in old.get(key, ())] for key, part in reached.items()}
    )


def _plan_change(
    driver: Driver,
    programme: Programme,
    values: Tree,
    reached: dict[str, Rendered],
    again: Collection[str],
    prepare_again: Collection[str],
) -> ProgrammeChange:
    """What was added for the phases that it does not reach stays, or they would restart."""
    phases, old = programme.phases, programme.request(programme.values)
    added = {name: copy.deepcopy(own) for name, own in programme.added.items() if name in entries.by_name(values)}
    same_inputs = {
        name
        for name, part in reached.items()
        if name in phases and change.preparation_of(phases[name].run) == change.preparation_of(part.run)
    } - set(prepare_again)
    for name in reached.keys() & added.keys():
        added[name].pop(added_values.HAS_TRAINED, None)
        if name not in same_inputs:
            entries.take(added[name], PREPARED)
    new = dataclasses.replace(programme, added=added).request(values)
    for name in reached.keys() & phases.keys():
        if phases[name].earlier or phases[name].has_begun:
            new = added_values.with_added(new, name, _CHANGE_ID, f"u{uuid.uuid4().hex[:8]}")
    planned = phase_change.plan(driver, new, programme.render(new, values), old, phases, again)
    final = new  # with what would change the pods, and so suits only a new JobSet
    for each in (each for each in planned.phases if each.how == ANEW):
        before = phases[each.phase]
        if before.earlier:
            final = added_values.with_known(final, each.phase, before.earlier.known)
        if each.phase in same_inputs and change.is_prepared(driver, before.run, each.rendered.run):
            final = added_values.as_prepared(final, each.phase)
    if final is new:
        return planned
    return phase_change.plan(driver, final, programme.render(final, values), old, phases, again)


def _derived(phase: InstalledPhase) -> dict[str, str]:
    """What it has worked out and would keep. A rate that follows a schedule is worked out again."""
    run = phase.run
    keys = ("globalBatchSize",) if run.follows_schedule else ("globalBatchSize", "learningRate", "warmupSteps")
    return {key: value for key, value in settings(run).items() if key in keys and key in run.sources and phase.earlier}


def prepare_undo(driver: Driver, name: str) -> PlannedUpdate:
    """A phase that has ended since then stays as it is."""
    programme = read(driver, name)
    values = previous_values.load(driver.cluster, name)
    derived = values.pop(DERIVED, {})
    stored, kept = entries.by_name(programme.values), []
    for phase, entry in entries.by_name(values).items():
        if programme.has_trained(phase):
            kept += [phase] if entries.entry_differences(stored[phase], entry) else []
            entry.clear()
            entry.update(stored[phase])
    for phase in programme.phases.keys() & entries.by_name(values).keys():
        if not programme.has_trained(phase):
            run, entry = programme.phases[phase].run, entries.by_name(values)[phase]
            values = entries.with_entry(values, phase, _to_undo(run, entry, derived.get(phase, {})))
    planned = plan(driver, programme, values, force=True)
    stays = [f"the phase {phase} has ended with its new values, and keeps them" for phase in kept]
    return dataclasses.replace(planned, warnings=(*stays, *planned.warnings))


def _to_undo(run: Run, entry: Tree, derived: dict[str, str]) -> dict[str, Any]:
    now = settings(run)  # it would otherwise keep what the update gave it
    changes: dict[str, Any] = {f"training.{key}": value for key, value in derived.items() if now.get(key) != value}
    if dig(entry, "training", "checkpoint", "rollbackId") not in (None, run.checkpoint.rollback_id):  # long done
        changes |= {"training.checkpoint.step": None, "training.checkpoint.rollbackId": None}
    return changes


def undo(driver: Driver, planned: PlannedUpdate, name: str, timeout_s: float) -> None:
    """Also resumes what a command that was cut short has paused."""
    if planned.change:
        update.apply_change(driver, planned.change, timeout_s, lambda: None)
    if not planned.changes and driver.is_paused(name):
        driver.set_paused(name, False)
