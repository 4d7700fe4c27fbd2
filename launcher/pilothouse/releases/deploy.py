"""`pilothouse deploy`: checking all that can be checked without a GPU, and then installing the run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pilothouse.clients.kube import Cluster
from pilothouse.clients.request import Request, Target
from pilothouse.cluster.doctor.examination import examine_all
from pilothouse.errors import InputError, PilothouseError
from pilothouse.planning.plan import make_plan, user_env
from pilothouse.releases import added_values, earlier_run, late_claim, spare_workloads
from pilothouse.releases.driver import Driver, Notify
from pilothouse.status.findings import Finding
from pilothouse.status.watching import watch
from pilothouse.text import printable
from pilothouse.values.phases import texts_once
from pilothouse.values.rendering import Rendered, render, render_all
from pilothouse_pod.spec import identity
from pilothouse_pod.spec.allocation import Known
from pilothouse_pod.spec.plugin import masks_in
from pilothouse_pod.spec.run import BEFORE_TRAINING, Run


@dataclass(frozen=True, kw_only=True)
class Checked:
    parts: list[Rendered]  # one for each phase, or just the run
    warnings: tuple[str, ...]  # from the plan

    @property
    def name(self) -> str:
        """The release's."""
        return spare_workloads.release_of(self.run)

    @property
    def run(self) -> Run:
        """Of a programme, its largest phase."""
        return max((part.run for part in self.parts), key=lambda run: run.gpus)

    @property
    def artifacts(self) -> str | None:
        place = self.run.phase if self.run.phase.name else self.run.artifacts
        return place.url or place.folder or None

    @property
    def notices(self) -> tuple[str, ...]:
        return (*texts_once({part.run.phase.name: part.run.notices for part in self.parts}), *self.warnings)


@dataclass(frozen=True, kw_only=True)
class Installed(Checked):
    cluster: Cluster


def check_plan(request: Request, force: bool = False) -> tuple[Rendered, tuple[str, ...]]:
    """Renders and plans a single run, with no cluster. Returns the plan's warnings too."""
    rendered = render(request)
    _require_cluster(rendered.run)
    return rendered, require_valid_plan(rendered, force)


def check_plans(request: Request, force: bool = False, known: Mapping[str, Known] | None = None) -> Checked:
    """The same for a run or a programme."""
    parts = render_all(request, known=known)
    _require_cluster(parts[0].run)
    return Checked(parts=parts, warnings=require_valid_plans(parts, force))


def _require_cluster(run: Run) -> None:
    if run.embedded:
        raise InputError(
            "platform local and embedded=true are for this machine; use `pilothouse run`, or a GPU platform"
        )


def require_valid_plan(rendered: Rendered, force: bool = False) -> tuple[str, ...]:
    return require_valid_plans([rendered], force)


def require_valid_plans(parts: Sequence[Rendered], force: bool = False) -> tuple[str, ...]:
    """Returns the plans' warnings. An invalid plan raises InputError."""
    blocking: dict[str, list[str]] = {}
    warnings, lacks_memory = {}, False
    for part in parts:
        if masks := masks_in(part.plugin):
            raise InputError(masks[0])
        plan, phase = make_plan(part.run, user_env(part)), part.run.phase.name
        memory_problems = [problem for problem in plan.problems if problem not in plan.layout_problems]
        blocking[phase] = []
        if part.run.check_layout:  # with checks.layout=false, the layout is the user's responsibility
            blocking[phase] += [problem for problem in plan.problems if problem in plan.layout_problems]
        if not force:
            blocking[phase] += memory_problems
        warnings[phase], lacks_memory = (*plan.problems, *plan.warnings), lacks_memory or bool(memory_problems)
    if any(blocking.values()):
        way_out = "If the layout is at fault, `pilothouse plan --suggest` lists some that work"
        if lacks_memory:
            way_out += "; --force installs a run that is estimated not to fit in memory"
        raise InputError("the plan is invalid:\n- " + "\n- ".join(texts_once(blocking)) + f"\n{way_out}")
    return texts_once(warnings)


def check_cluster(cluster: Cluster, parts: Sequence[Rendered], on_findings: Callable[[list[Finding]], None]) -> None:
    """Runs the doctor's checks, and raises if one of them is an error."""
    findings = examine_all(cluster, parts)
    on_findings(findings)
    errors = "; ".join(finding.message.rstrip(".") for finding in findings if finding.level == "error")
    if errors:
        raise PilothouseError(
            f"nothing was installed, because the run could never start: {errors} (--skip-checks installs anyway)"
        )


def deploy(
    request: Request,
    target: Target,
    *,
    checks: bool = True,
    force: bool = False,
    spares: bool = True,
    on_findings: Callable[[list[Finding]], None] = lambda findings: None,
) -> Installed:
    """Installs a new release. `checks` are the doctor's. With `force`, the plan need not fit in memory.

    `spares` are the Workloads with which a later `update` keeps the run's nodes.
    """
    checked = check_plans(request, force)
    driver = Driver(dataclasses.replace(target, namespace=request.namespace or target.namespace))
    cluster = driver.cluster
    request = dataclasses.replace(request, namespace=cluster.namespace)
    if checked.run.namespace != cluster.namespace:
        checked = dataclasses.replace(checked, parts=render_all(request))
    trained: list[str] = []
    if checks:
        request, checked, trained = _after_earlier_runs(request, checked, force)
    to_train = [part for part in checked.parts if part.run.phase.name not in trained]
    if checks:
        check_cluster(cluster, to_train or checked.parts, on_findings)
    driver.install(request)
    if spares:
        spare_workloads.stock(cluster, checked.run)
    warnings = [*checked.warnings, *(text for part in to_train for text in late_claim.requeue_if_marked(cluster, part))]
    if trained:
        warnings.append(
            f"these phases have finished in {checked.artifacts}, and do not run again: {', '.join(trained)}"
        )
    return Installed(parts=checked.parts, warnings=tuple(warnings), cluster=cluster)


def _after_earlier_runs(request: Request, checked: Checked, force: bool) -> tuple[Request, Checked, list[str]]:
    """So that it goes on with what its folders hold. Also returns the phases that have nothing left to train."""
    found = {part.run.phase.name: earlier for part in checked.parts if (earlier := earlier_run.in_folder(part.run))}
    if not found:
        return request, checked, []
    for phase, earlier in found.items():
        request = added_values.with_known(request, phase, earlier.known) if phase else earlier.told_to(request)
    checked = check_plans(request, force, {phase: earlier.known for phase, earlier in found.items()})
    runs = {part.run.phase.name: part.run for part in checked.parts if part.run.phase.name in found}
    finished: list[str] = []
    trained: list[str] = []
    for phase, run in runs.items():
        parent, earlier = run.phase.parent, found[phase]
        if refusal := earlier.refusal(run):
            raise InputError(f"nothing was installed. {refusal}")
        if parent and parent not in finished:
            raise InputError(
                f"nothing was installed. The phase {phase} has trained on from the end of {parent}, which would now "
                f"train further; put back the length of {parent}, or give {phase} and the phases after it new names"
            )
        began_on = earlier.ledger.inputs.get(identity.PARENT, "")
        start = earlier_run.as_parent(runs[parent], found[parent].step) if parent else ""
        if began_on and start and began_on != start:
            raise InputError(
                f"nothing was installed. The phase {phase} has trained on from another checkpoint "
                f"({printable(began_on.partition(' ')[0])}) than the last of {parent}, of step {found[parent].step}; "
                f"put back the phases before it as they were, or give {phase} and the phases after it new names"
            )
        if earlier.finishes(run):
            finished.append(phase)
            has_its_start = began_on == start and (not parent or (start and parent in trained))
            # After a recent spike, only a pod can tell whether the last checkpoint stands.
            if phase and has_its_start and not earlier.ledger.rollbacks:
                trained.append(phase)
    for phase in trained:
        request = added_values.as_trained(request, phase)
    return request, checked, trained


def wait_until_prepared(cluster: Cluster, run: Run, notify: Notify) -> None:
    """Returns when the stages before training have succeeded. Raises PilothouseError if they will not."""
    stages = [stage.name for stage in run.stages if stage.name in BEFORE_TRAINING]
    if not stages:
        return
    notify(f"Waiting for {' and '.join(stages)}. If you interrupt, {run.name} goes on by itself.")
    sentence = ""
    for state, _ in watch(cluster, run.name, notify):
        if state.succeeded or state.stage not in stages:
            return
        if state.sentence != sentence:
            sentence = state.sentence
            notify(printable(f"{run.name}: {sentence}"))
        if state.finished:
            diagnose = f"pilothouse diagnose {run.name} -n {run.namespace}"
            raise PilothouseError(f"the {state.stage} stage of {run.name} did not succeed; `{diagnose}` says why")
    raise PilothouseError(f"{run.name} was deleted or replaced before it was prepared")
