"""Installing a run, after everything that can be checked without taking a GPU."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from pilothouse.clients import helm, kube
from pilothouse.clients.kube_kinds import JOBSET, POD, dig
from pilothouse.clients.request import Request, Target
from pilothouse.cluster.doctor.examination import examine
from pilothouse.errors import InputError, PilothouseError
from pilothouse.planning.plan import make_plan, user_env
from pilothouse.releases.stage_release import preparation_request
from pilothouse.status.findings import Finding
from pilothouse.status.snapshot import JOBSET_NAME, is_finished, read_run
from pilothouse.values.rendering import Rendered, render
from pilothouse_pod.spec.run import BEFORE_TRAINING

Follow = Callable[[kube.Cluster, str], bool]  # waits for a release's end, and says whether it succeeded


@dataclass(frozen=True, kw_only=True)
class Installed:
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


def check_cluster(cluster: kube.Cluster, rendered: Rendered, on_findings: Callable[[list[Finding]], None]) -> None:
    findings = examine(cluster, rendered)
    on_findings(findings)
    if errors := [finding for finding in findings if finding.level == "error"]:
        listed = "; ".join(finding.message.rstrip(".") for finding in errors)
        raise PilothouseError(
            f"nothing was installed, because the run could never start: {listed} (--skip-checks installs anyway)"
        )


def deploy(
    request: Request,
    target: Target,
    *,
    checks: bool = True,
    force: bool = False,
    on_findings: Callable[[list[Finding]], None] = lambda findings: None,
    prepare_first: Follow | None = None,
) -> Installed:
    """Install a new release. `checks` are the doctor's, and `force` overrides the plan's memory verdict.

    With `prepare_first`, each stage before training runs as a release of its own, which that function follows.
    """
    whole, request = request, request.with_set("training.finetune.prepared=true") if prepare_first else request
    rendered, warnings = check_plan(request, force)
    cluster = kube.connect(dataclasses.replace(target, namespace=request.namespace or target.namespace))
    target = dataclasses.replace(target, namespace=cluster.namespace)
    if rendered.run.namespace != cluster.namespace:
        request = dataclasses.replace(request, namespace=cluster.namespace)
        rendered = render(request)
    if checks:
        check_cluster(cluster, rendered, on_findings)
    if (stopping := _live_pods(cluster, request.name)) and not helm.exists(request.name, target):
        raise PilothouseError(
            f"{stopping} pods of an earlier {request.name} are still stopping, and may be saving to the checkpoint "
            "folder that this run would resume from; try again when they are gone"
        )
    if prepare_first:
        helm.refuse_if_taken(request.name, target)
        run = render(whole := dataclasses.replace(whole, namespace=cluster.namespace)).run
        # One at a time, since Kueue takes a JobSet for ready only in its last stage.
        for stage in (stage.name for stage in run.stages if stage.name in BEFORE_TRAINING):
            alone = preparation_request(whole, run, stage)
            finish_stage(install_stage(alone, target), alone.name, target, prepare_first)
    helm.install(request, target)
    return Installed(rendered=rendered, cluster=cluster, warnings=warnings)


def install_stage(request: Request, target: Target) -> kube.Cluster:
    """A release of one stage. It replaces an earlier one that has ended, and one that is doing the same work stays."""
    cluster = kube.connect(target)
    request = dataclasses.replace(request, namespace=cluster.namespace)
    target = dataclasses.replace(target, namespace=cluster.namespace)
    earlier, jobset = read_run(cluster, request.name), cluster.get(JOBSET, request.name)
    if earlier and jobset and not earlier.training_stage.trains:
        if is_finished(jobset):
            helm.uninstall(request.name, target)
        elif earlier == render(request).run:
            return cluster
    helm.install(request, target)
    return cluster


def finish_stage(cluster: kube.Cluster, name: str, target: Target, follow: Follow) -> None:
    """Removes the release once it has succeeded."""
    if not follow(cluster, name):
        raise PilothouseError(f"{name} did not succeed; `pilothouse diagnose {name}` says why. Then run this again")
    helm.uninstall(name, dataclasses.replace(target, namespace=cluster.namespace))


def _live_pods(cluster: kube.Cluster, name: str) -> int:
    pods = kube.unless_forbidden(lambda: cluster.items(POD, labels=f"{JOBSET_NAME}={name}"), [])
    return sum(dig(pod, "status", "phase") in ("Pending", "Running") for pod in pods)
