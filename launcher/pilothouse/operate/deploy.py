"""Installing a run, after everything that can be checked without taking a GPU."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from pilothouse.clients import helm, kube
from pilothouse.clients.kube_kinds import POD, dig
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.operate.doctor.examination import examine
from pilothouse.operate.findings import Finding
from pilothouse.operate.snapshot import JOBSET_NAME
from pilothouse.planning.plan import make_plan, user_env
from pilothouse.values.rendering import Rendered, render


@dataclass(frozen=True, kw_only=True)
class Deployment:
    rendered: Rendered
    cluster: kube.Cluster
    warnings: tuple[str, ...]  # the plan's


def check_plan(request: Request, force: bool = False) -> tuple[Rendered, tuple[str, ...]]:
    """Render and plan, with no cluster. Returns the plan's warnings, and raises InputError on an invalid plan."""
    rendered = render(request)
    if rendered.run.embedded:
        raise InputError(
            "platform local and embedded=true are for this machine; use `pilothouse run`, or a GPU platform"
        )
    plan = make_plan(rendered.run, user_env(rendered))
    # With checks.layout=false the user has taken the layout on themselves.
    blocking = [problem for problem in plan.problems if (problem in plan.layout_problems and rendered.run.check_layout)]
    memory = [problem for problem in plan.problems if problem not in plan.layout_problems]
    blocking += [] if force else memory
    if blocking:
        way_out = (
            "`pilothouse plan --suggest` lists layouts that work"
            + "; --force overrides the memory verdict" * bool(memory)
        )
        raise InputError("the plan is invalid:\n- " + "\n- ".join(blocking) + f"\n{way_out}")
    return rendered, (*plan.problems, *plan.warnings)


def deploy(
    request: Request,
    target: Target,
    *,
    checks: bool = True,
    force: bool = False,
    on_findings: Callable[[list[Finding]], None] = lambda findings: None,
) -> Deployment:
    """Install a new release. `checks` are the doctor's, and `force` overrides the plan's memory verdict."""
    rendered, warnings = check_plan(request, force)
    cluster = kube.connect(dataclasses.replace(target, namespace=request.namespace or target.namespace))
    target = dataclasses.replace(target, namespace=cluster.namespace)
    if rendered.run.namespace != cluster.namespace:
        request = dataclasses.replace(request, namespace=cluster.namespace)
        rendered = render(request)
    if checks:
        findings = examine(cluster, rendered)
        on_findings(findings)
        if errors := [finding for finding in findings if finding.level == "error"]:
            listed = "; ".join(finding.message.rstrip(".") for finding in errors)
            raise PilothouseError(
                f"nothing was installed, because the run could never start: {listed} (--skip-checks installs anyway)"
            )
    if (stopping := _live_pods(cluster, request.name)) and not helm.exists(request.name, target):
        raise PilothouseError(
            f"{stopping} pods of an earlier {request.name} are still stopping, and may be saving to the checkpoint "
            "folder that this run would resume from; try again when they are gone"
        )
    helm.install(request, target)
    return Deployment(rendered=rendered, cluster=cluster, warnings=warnings)


def _live_pods(cluster: kube.Cluster, name: str) -> int:
    pods = kube.unless_forbidden(lambda: cluster.items(POD, labels=f"{JOBSET_NAME}={name}"), [])
    return sum(dig(pod, "status", "phase") in ("Pending", "Running") for pod in pods)
