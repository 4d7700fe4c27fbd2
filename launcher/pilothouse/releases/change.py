"""Giving an installed run other values: in place if the chart allows it, and otherwise by replacing the release.

`update`, `update --undo` and `rollback` all end here, once they have decided that the run can go on with those values.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pilothouse.clients import helm
from pilothouse.clients.kube_kinds import JOBSET, LOCAL_QUEUE, label, name_of
from pilothouse.clients.request import Request
from pilothouse.cluster.doctor import access_checks, installation, version_checks
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases import handover, in_place, late_claim, spare_workloads
from pilothouse.releases.driver import Driver, Release, as_asked_for
from pilothouse.releases.spare_workloads import Prospect
from pilothouse.status.jobsets import has_succeeded
from pilothouse.status.snapshot import read_run
from pilothouse.values.rendering import Rendered, render
from pilothouse_keeper.objects import RELEASE
from pilothouse_pod.engines.stage_commands import data_folder, weights_folder
from pilothouse_pod.spec.run import BEFORE_TRAINING, Run

PREPARED = "training.finetune.prepared"


@dataclass(frozen=True, kw_only=True)
class Change:
    release: Release
    request: Request
    rendered: Rendered
    in_place: bool
    nodes: Prospect | None  # None if it holds none

    @property
    def name(self) -> str:
        return self.release.name

    @property
    def changed(self) -> list[Rendered]:
        return [self.rendered]

    @property
    def outlook(self) -> str:
        """What will become of the run, as a sentence without its full stop."""
        name, nodes = self.release.name, self.nodes
        how = f"{name} is changed in place" if self.in_place else f"{name} is installed anew"
        return f"{how}, and {nodes}" if nodes else how


def plan(
    driver: Driver,
    release: Release,
    new: Request,
    before: Run | None,
    *,
    prepare_again: bool = False,
    checks: bool = True,
) -> Change:
    """Changes nothing. `before` is the run as it is. With `prepare_again`, its import and data stages run again.

    With `checks`, a replacement must pass `require_installable`.
    """
    new = as_asked_for(new)
    rendered = render(new)
    if not prepare_again and _is_whole(driver, release, rendered) and helm.can_upgrade(new, driver.target):
        nodes = Prospect(keeps_nodes=True) if release.holds_nodes else None
        return Change(release=release, request=new, rendered=rendered, in_place=True, nodes=nodes)
    if before and not prepare_again and is_prepared(driver, before, rendered.run):
        new = new.with_set(f"{PREPARED}=true")
        rendered = render(new)
    _require_free_names(driver, rendered)
    if checks:
        require_installable(driver, rendered)
    nodes = spare_workloads.prospect(driver.cluster, rendered) if release.holds_nodes else None
    return Change(release=release, request=new, rendered=rendered, in_place=False, nodes=nodes)


def plan_for_evaluator(driver: Driver, release: Release, new: Request, installed: Run) -> Change | None:
    """For a change under `evaluator` alone, of which the run's pods notice nothing, even if they have ended."""
    new = new.with_values({"training.checkpoint.changeId": installed.checkpoint.change_id or None})
    rendered = render(new)
    if rendered.run.revision != installed.revision or not helm.can_upgrade(new, driver.target):
        return None
    nodes = Prospect(keeps_nodes=True) if release.holds_nodes else None
    return Change(release=release, request=new, rendered=rendered, in_place=True, nodes=nodes)


def require_installable(driver: Driver, new: Rendered) -> None:
    """The doctor's checks that the old release may never have had to pass: the user's rights, and Kueue's gate."""
    cluster = driver.cluster
    findings = access_checks.check_permissions(cluster, new)
    if new.run.queue and len(new.jobsets) > 1 and cluster.version_of(LOCAL_QUEUE):
        kueue = installation.read_kueue_setup(cluster, installation.find_controller(cluster, "Kueue"))
        findings += version_checks.check_admission_gate(kueue, new.run)
    if errors := [f"{each.message}; {each.fix}" for each in findings if each.level == "error"]:
        raise PilothouseError(f"{new.run.name} was not changed, as it cannot be installed anew: {helm.listed(errors)}")


def apply(driver: Driver, change: Change, timeout_s: float, once_stopped: Callable[[], object] = lambda: None) -> bool:
    """Returns whether the run has kept its nodes. Save its `previous_values` first, for `update --undo`.

    `once_stopped` is called after the last save. If it raises InputError, the run continues with its old values.
    """
    handover.end_any(driver.cluster, change.release.name)
    if change.in_place:
        in_place.apply(driver, change.release, change.request, timeout_s, once_stopped)
        kept_nodes = change.release.holds_nodes
    elif change.nodes and change.nodes.keeps_nodes is not False:
        with handover.holding_nodes(driver, change.rendered, timeout_s) as held:
            _stop(driver, change.release, timeout_s, once_stopped)
            spare = held.admitted_spare()
            _reinstall(driver, change.request.with_values({"prebuiltWorkload": spare}) if spare else change.request)
        kept_nodes = held.kept_nodes
    else:
        _stop(driver, change.release, timeout_s, once_stopped)
        _reinstall(driver, change.request)
        kept_nodes = False
    after_install(driver, change.rendered)
    return kept_nodes


def after_install(driver: Driver, rendered: Rendered) -> None:
    """What `deploy` does too."""
    spare_workloads.stock(driver.cluster, rendered.run)
    for warning in late_claim.requeue_if_marked(driver.cluster, rendered):
        driver.notify(f"warning: {warning}")


def preparation_of(run: Run) -> object:
    """All that the imported weights and the prepared data depend on."""
    if not run.finetune.folder:
        return None
    packing = (run.sequence_length, run.seed) if run.data.chat else None
    return weights_folder(run), data_folder(run), run.data, packing, run.validation.sets


def _is_whole(driver: Driver, release: Release, new: Rendered) -> bool:
    """Whether it has every JobSet, and can still get to their end."""
    if not release.state or release.state.finished:
        return False
    return list(map(name_of, driver.jobsets(release.name))) == list(map(name_of, new.jobsets))


def is_prepared(driver: Driver, before: Run, new: Run) -> bool:
    """Whether the new run has stages before its training, and would only find their work done."""
    stages = [stage.name for stage in new.stages if stage.name in BEFORE_TRAINING]
    if not (stages and new.training_stage.trains) or preparation_of(before) != preparation_of(new):
        return False
    installed, jobsets = read_run(driver.cluster, new.name), driver.jobsets(new.name)
    had_none = installed and not any(stage.name in BEFORE_TRAINING for stage in installed.stages)
    if had_none and "finetune.prepared" in before.asked:
        return True
    return bool(jobsets) and all(has_succeeded(jobsets, stage) for stage in stages)


def _require_free_names(driver: Driver, new: Rendered) -> None:
    """Such as NAME-export, which `pilothouse export` installs for a run that has no such JobSet of its own."""
    for name in map(name_of, new.jobsets):
        found = driver.cluster.get(JOBSET, name)
        if found and label(found, RELEASE) != new.run.name:
            raise InputError(
                f"{new.run.name} was not changed: one of its stages needs the name {name}, which another run has; "
                f"when that has ended, run `pilothouse delete {name}`"
            )


def _stop(driver: Driver, release: Release, timeout_s: float, once_stopped: Callable[[], object]) -> None:
    paused = driver.stop(release, timeout_s)
    try:
        once_stopped()
    except InputError:
        if paused:
            driver.set_paused(release.name, False)
        raise


def _reinstall(driver: Driver, new: Request) -> None:
    try:
        driver.remove(new.name)
        driver.install(new)
    except (PilothouseError, KeyboardInterrupt) as error:
        why = str(error)[:500] or "interrupted"
        raise PilothouseError(
            f"{new.name} was stopped, and not installed again ({why}); `{driver.undo_command(new.name)}` puts it back"
        ) from error
