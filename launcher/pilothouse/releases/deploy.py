"""`pilothouse deploy`: checking all that can be checked without a GPU, and then installing the run."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from pilothouse.clients.kube import Cluster
from pilothouse.clients.request import Request, Target
from pilothouse.cluster.doctor.examination import examine
from pilothouse.errors import InputError, PilothouseError
from pilothouse.planning.plan import make_plan, user_env
from pilothouse.releases import earlier_run, late_claim, spare_workloads
from pilothouse.releases.driver import Driver, Notify
from pilothouse.status.findings import Finding
from pilothouse.status.watching import watch
from pilothouse.text import printable
from pilothouse.values.rendering import Rendered, render
from pilothouse_pod.spec.run import BEFORE_TRAINING, Run


@dataclass(frozen=True, kw_only=True)
class Installed:
    rendered: Rendered
    cluster: Cluster
    warnings: tuple[str, ...]  # from the plan


def check_plan(request: Request, force: bool = False) -> tuple[Rendered, tuple[str, ...]]:
    """Renders and plans, with no cluster. Returns the plan's warnings too. An invalid plan raises InputError."""
    rendered = render(request)
    if rendered.run.embedded:
        raise InputError(
            "platform local and embedded=true are for this machine; use `pilothouse run`, or a GPU platform"
        )
    return rendered, require_valid_plan(rendered, force)


def require_valid_plan(rendered: Rendered, force: bool = False) -> tuple[str, ...]:
    """Returns the plan's warnings."""
    plan = make_plan(rendered.run, user_env(rendered))
    memory_problems = [problem for problem in plan.problems if problem not in plan.layout_problems]
    blocking = []
    if rendered.run.check_layout:  # with checks.layout=false, the layout is the user's responsibility
        blocking += [problem for problem in plan.problems if problem in plan.layout_problems]
    if not force:
        blocking += memory_problems
    if blocking:
        way_out = "If the layout is at fault, `pilothouse plan --suggest` lists some that work"
        if memory_problems:
            way_out += "; --force installs a run that is estimated not to fit in memory"
        raise InputError("the plan is invalid:\n- " + "\n- ".join(blocking) + f"\n{way_out}")
    return (*plan.problems, *plan.warnings)


def check_cluster(cluster: Cluster, rendered: Rendered, on_findings: Callable[[list[Finding]], None]) -> None:
    """Runs the doctor's checks, and raises if one of them is an error."""
    findings = examine(cluster, rendered)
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
    rendered, warnings = check_plan(request, force)
    driver = Driver(dataclasses.replace(target, namespace=request.namespace or target.namespace))
    namespace = driver.cluster.namespace
    if rendered.run.namespace != namespace:
        rendered = render(dataclasses.replace(request, namespace=namespace))
    if checks:
        check_cluster(driver.cluster, rendered, on_findings)
        if earlier := earlier_run.in_folder(rendered.run):
            request = earlier.told_to(request)
            rendered, warnings = check_plan(dataclasses.replace(request, namespace=namespace), force)
            if refusal := earlier.refusal(rendered.run):
                raise InputError(f"nothing was installed. {refusal}")
    driver.install(request)
    if spares:
        spare_workloads.stock(driver.cluster, rendered.run)
    warnings += late_claim.requeue_if_marked(driver.cluster, rendered)
    return Installed(rendered=rendered, cluster=driver.cluster, warnings=warnings)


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
