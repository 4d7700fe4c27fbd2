"""Giving an installed programme other values by `helm upgrade`. It is never uninstalled for that.

The chart renders afresh a phase whose objects are gone. So one that cannot change in place is removed first.
"""

import contextlib
import json
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from pilothouse.clients import helm
from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import dig, label, name_of
from pilothouse.clients.request import Request
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases import added_values, handover, in_place, installed_phases, late_claim, spare_workloads
from pilothouse.releases.driver import Driver
from pilothouse.releases.installed_phases import InstalledPhase, Phases
from pilothouse.releases.spare_workloads import Prospect
from pilothouse.status import jobsets
from pilothouse.values.rendering import Rendered, render_all
from pilothouse_keeper.objects import created_at
from pilothouse_pod.records.chain import PHASE
from pilothouse_pod.spec.allocation import ALLOCATION_FILE

IN_PLACE, ANEW, ADDED, REMOVED = "in_place", "anew", "added", "removed"
_WORDS = {IN_PLACE: "is changed in place", ANEW: "is installed anew", ADDED: "is added", REMOVED: "is removed"}
_LONGEST_UPGRADE_S = 300
_READ_AT_ANY_START = ("HF_TOKEN", "WANDB_API_KEY", "values.values.json")  # of a run's Secret, as in _upgrade.tpl


@dataclass(frozen=True, kw_only=True)
class PhaseChange:
    how: str
    rendered: Rendered  # as it will be, or was if it is removed
    installed: InstalledPhase | None
    nodes: Prospect | None = None  # None if it holds none
    keeps_place: bool | None = None  # in the queue, with a new JobSet. None if it has none to lose
    why_not: str = ""

    @property
    def phase(self) -> str:
        return self.rendered.run.phase.name

    @property
    def outlook(self) -> str:
        how = f"Phase {self.phase} {_WORDS[self.how]}"
        if self.nodes:
            return f"{how}, and {self.nodes}"
        if self.keeps_place is False:
            return f"{how}, and joins the end of the queue, so a job that waits now may go before it: {self.why_not}"
        return f"{how}, with the programme's place in the queue" if self.keeps_place else how


@dataclass(frozen=True, kw_only=True)
class ProgrammeChange:
    request: Request
    old_request: Request  # to go back to
    parts: list[Rendered]
    phases: list[PhaseChange]  # those that change
    undisturbed: tuple[str, ...]  # the phases that train on

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def changed(self) -> list[Rendered]:
        return [each.rendered for each in self.phases if each.how != REMOVED]

    @property
    def in_place(self) -> bool:
        return not any(each.how == ANEW for each in self.phases)

    @property
    def nodes(self) -> Prospect | None:
        """The worst for a phase that must stop."""
        held = [each.nodes for each in self.phases if each.nodes]
        return min(held, key=lambda each: (False, None, True).index(each.keeps_nodes), default=None)

    @property
    def outlook(self) -> str:
        lines = [
            *(f"Phase {name} trains on undisturbed" for name in self.undisturbed),
            *(x.outlook for x in self.phases),
        ]
        return ".\n".join(lines) or "No phase needs to restart"


def plan(
    driver: Driver, new: Request, parts: list[Rendered], old: Request, installed: Phases, again: Collection[str] = ()
) -> ProgrammeChange:
    """Changes nothing. The phases in `again` are installed anew even if their values are the same."""
    changes = []
    for part in parts:
        before = installed.get(part.run.phase.name)
        how = ADDED if not before else ANEW if part.run.phase.name in again else _how(driver, before, part)
        if how:
            changes.append(_with_prospects(driver, how, part, installed))
    gone = (each for name, each in installed.items() if name not in parts[0].run.phase.names)
    changes += [PhaseChange(how=REMOVED, rendered=each.rendered, installed=each) for each in gone]
    changed = {each.phase for each in changes}
    undisturbed = tuple(name for name, each in installed.items() if each.holds_nodes and name not in changed)
    return ProgrammeChange(request=new, old_request=old, parts=parts, phases=changes, undisturbed=undisturbed)


def _how(driver: Driver, before: InstalledPhase, new: Rendered) -> str:
    """As the chart will judge it. Empty if nothing changes for its pods."""
    stored = dig(driver.cluster.get(kinds.CONFIG_MAP, f"{new.run.name}-run"), "data", ALLOCATION_FILE)
    if not stored:
        return ANEW
    if before.has_trained:
        return ""
    old = json.loads(stored)
    is_whole = {stage["jobset"] for stage in old["run"]["stages"]} <= set(map(name_of, before.jobsets))
    if not is_whole or old["fixed"] != new.allocation["fixed"] or _credentials(before.rendered) != _credentials(new):
        return ANEW
    if old["run"].get("revision", "") == new.run.revision:
        return ""
    return ANEW if before.has_failed else IN_PLACE


def _credentials(rendered: Rendered) -> dict[str, str]:
    return {
        key: text for data in rendered.secrets.values() for key, text in data.items() if key not in _READ_AT_ANY_START
    }


def _with_prospects(driver: Driver, how: str, new: Rendered, installed: Phases) -> PhaseChange:
    before = installed.get(new.run.phase.name)
    if before and before.holds_nodes:
        nodes = Prospect(keeps_nodes=True) if how == IN_PLACE else spare_workloads.prospect(driver.cluster, new)
        return PhaseChange(how=how, rendered=new, installed=before, nodes=nodes)
    if before and before.has_begun:
        waits = not (before.has_trained or before.has_failed)
    else:  # a programme that has come to its end has no place left
        waits = bool(before) or not all(each.has_trained for each in installed.values())
    if how == IN_PLACE or not (waits and new.run.queue):
        return PhaseChange(how=how, rendered=new, installed=before)
    why_not = spare_workloads.why_none(driver.cluster, new.run)
    return PhaseChange(how=how, rendered=new, installed=before, keeps_place=not why_not, why_not=why_not)


def apply(
    driver: Driver, change: ProgrammeChange, timeout_s: float, once_stopped: Callable[[], object] = lambda: None
) -> bool:
    """Returns whether its training has kept its nodes. After a refusal, the programme has its old values again.

    `once_stopped` is called after the last save, and may raise InputError.
    """
    name = change.name
    _forget_killed_upgrade(driver, name)
    for run in driver.runs_of(name):
        handover.end_any(driver.cluster, run)
    begun = [each for each in change.phases if each.installed and each.installed.has_begun]
    was_paused = any(driver.is_paused(each.rendered.run.name) for each in begun)
    in_places = [each.rendered.run.name for each in begun if each.how == IN_PLACE]
    # Any other may have begun since the plan was made.
    others = [each.rendered.run.name for each in change.phases if each.how == IN_PLACE and each not in begun]
    answers = [in_place.Answer(driver, run, timeout_s, once_stopped) for run in in_places]
    answers += [in_place.Answer(driver, run, timeout_s, lambda: None) for run in others]
    try:
        kept_nodes = _upgrade(driver, change, timeout_s, once_stopped if any(x.how == ANEW for x in begun) else None)
        for answer in answers:
            answer.wait()
    except (InputError, helm.HelmError) as error:
        _put_back(driver, change, timeout_s, error)
        for answer in answers:
            answer.nudge()
        raise type(error)(f"{name} was not changed: {error}") from error
    if was_paused:
        driver.set_paused(name, False)
    return kept_nodes and bool(change.nodes or change.undisturbed)


def _upgrade(
    driver: Driver, change: ProgrammeChange, timeout_s: float, once_stopped: Callable[[], object] | None
) -> bool:
    """Returns False if a phase has had to give up its nodes."""
    request, leaving = change.request, [each for each in change.phases if each.how in (ANEW, REMOVED)]
    holding = [each for each in leaving if each.nodes and each.nodes.keeps_nodes is not False]
    with contextlib.ExitStack() as stack:
        held = {x.phase: stack.enter_context(handover.holding_nodes(driver, x.rendered, timeout_s)) for x in holding}
        _stop(driver, change, leaving, timeout_s, once_stopped)
        for phase, hold in held.items():
            if spare := hold.admitted_spare():
                request = added_values.with_added(request, phase, added_values.PREBUILT, spare)
        try:
            for each in leaving:
                driver.remove_phase(change.name, each.phase)
            _remove_old_code(driver, change)
            _helm_upgrade(driver, request)
        except helm.HelmError:
            raise
        except (PilothouseError, KeyboardInterrupt) as error:
            raise PilothouseError(
                f"the change of {change.name} was cut short ({str(error)[:500] or 'interrupted'}), and phases may be "
                f"missing; run this command again, or `{driver.undo_command(change.name)}`"
            ) from error
    _queue_new_jobsets(driver, change)
    return all(each.phase in held and held[each.phase].kept_nodes for each in leaving if each.nodes)


def _stop(
    driver: Driver,
    change: ProgrammeChange,
    leaving: Sequence[PhaseChange],
    timeout_s: float,
    once_stopped: Callable[[], object] | None,
) -> None:
    """In their order, so that a later one is touched only when the one that trains has saved."""
    paused = [x.installed.release.name for x in leaving if x.installed and driver.stop(x.installed.release, timeout_s)]
    try:
        for each in change.phases:
            if each.installed and not each.installed.has_trained and each.how != ADDED:
                training = driver.cluster.get(kinds.JOBSET, each.rendered.run.name)
                if training and jobsets.is_completed(training):
                    raise InputError(f"the phase {each.phase} has just ended; run this command again")
        if once_stopped:
            once_stopped()
    except InputError:
        for run in filter(driver.is_paused, paused):
            driver.set_paused(run, False)
        raise


def _helm_upgrade(driver: Driver, request: Request) -> None:
    """Kueue or the controller may write to a JobSet between Helm's look at it and Helm's own write."""
    try:
        helm.upgrade(request, driver.target)
    except helm.HelmError:
        helm.upgrade(request, driver.target)


def _remove_old_code(driver: Driver, change: ProgrammeChange) -> None:
    """Its ConfigMaps are immutable. Every phase that would still train with it has been removed."""
    cluster = driver.cluster
    shared = [each for each in change.parts[0].of_kind("ConfigMap") if each.get("immutable") and not label(each, PHASE)]
    live = {name_of(each): cluster.get(kinds.CONFIG_MAP, name_of(each)) for each in shared}
    stale = [name_of(each) for each in shared if dig(live[name_of(each)], "data", default=each["data"]) != each["data"]]
    for name in stale:
        cluster.delete(kinds.CONFIG_MAP, name)
    if stale:
        cluster.delete(kinds.DEPLOYMENT, f"{change.name}-controller")


def _queue_new_jobsets(driver: Driver, change: ProgrammeChange) -> None:
    for each in change.phases:
        if each.keeps_place and not handover.take_place(driver.cluster, each.rendered.run):
            driver.notify(f"warning: Kueue did not give the phase {each.phase} the programme's place in the queue")
        if each.how in (ANEW, ADDED):
            for warning in late_claim.requeue_if_marked(driver.cluster, each.rendered):
                driver.notify(f"warning: {warning}")
    spare_workloads.stock(driver.cluster, change.parts[0].run)


def _put_back(driver: Driver, change: ProgrammeChange, timeout_s: float, why: PilothouseError) -> None:
    old = change.old_request
    try:
        parts, installed = render_all(old, may_be_refused=True), installed_phases.read(driver, change.name)
        _upgrade(driver, plan(driver, old, parts, old, installed), timeout_s, None)
    except PilothouseError as error:
        raise PilothouseError(
            f"{why}. {change.name} could not be given its old values again ({error!s:.500}); "
            f"`{driver.undo_command(change.name)}` puts them back"
        ) from error


def _forget_killed_upgrade(driver: Driver, name: str) -> None:
    """Helm refuses to go on while it has a record of one. A single run is uninstalled in that case."""
    for record in driver.cluster.items(kinds.SECRET, labels=f"owner=helm,name={name},status=pending-upgrade"):
        if time.time() - created_at(record) < _LONGEST_UPGRADE_S:
            raise PilothouseError(
                f"{name} was not changed, as another upgrade of it is under way or was killed just now; "
                f"try again in {_LONGEST_UPGRADE_S // 60} minutes"
            )
        driver.cluster.delete(kinds.SECRET, name_of(record))
