"""`pilothouse deploy`."""

import contextlib
import shlex
import sys
from dataclasses import dataclass, replace
from typing import Annotated

import typer

from pilothouse.cli.doctor import print_findings
from pilothouse.cli.options import AsJson, Context, DryRun, Force, Kubeconfig, SkipChecks, takes_recipe
from pilothouse.cli.output import print_json, print_notices, say
from pilothouse.clients.kube import Cluster
from pilothouse.clients.request import Request, Target
from pilothouse.releases import deploy as deployment
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Run

Follow = Annotated[bool, typer.Option("--wait", help="Follow the run to its end, and exit with its result.")]
Prepare = Annotated[
    bool, typer.Option("--prepare", help="Run the import and data stages to their end, and only then queue the run.")
]


@takes_recipe()
def deploy(
    request: Request,
    wait: Follow = False,
    skip_checks: SkipChecks = False,
    force: Force = False,
    prepare: Prepare = False,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Plan the run, check the cluster, and install a new release.

    --dry-run plans and prints the JobSet, and needs no cluster; `pilothouse doctor` is the dry run against one.
    """
    how = DeployOptions(
        wait=wait, checks=not skip_checks, force=force, prepare=prepare, dry_run=dry_run, as_json=as_json
    )
    install(request, Target(kubeconfig=kubeconfig, context=context), how)


@dataclass(frozen=True, kw_only=True)
class DeployOptions:
    wait: bool
    checks: bool
    force: bool
    prepare: bool
    dry_run: bool
    as_json: bool


def install(request: Request, target: Target, how: DeployOptions) -> None:
    prepare, force, as_json = how.prepare, how.force, how.as_json
    if how.dry_run:
        request = request.with_set("training.finetune.prepared=true") if prepare else request
        rendered, warnings = deployment.check_plan(request, force)
        print_notices((*rendered.run.notices, *warnings))
        if as_json:
            print_json(_described(rendered.run) | {"installed": False})
        else:
            print(rendered.source("jobset.yaml"), end="")
        say(f"Dry run: {_summary(rendered.run)}. Nothing was installed.")
        return

    from pilothouse.cli.status import follow

    def follow_stage(cluster: Cluster, name: str) -> bool:
        say(f"Preparing, as {name}. If you interrupt this, it goes on, and the same command takes it up again.")
        return follow(cluster, name)

    done = deployment.deploy(
        request,
        target,
        checks=how.checks,
        force=force,
        on_findings=lambda findings: print_findings([finding for finding in findings if finding.level != "ok"]),
        prepare_first=follow_stage if prepare else None,
    )
    run = done.rendered.run
    print_notices((*run.notices, *done.warnings))
    where = replace(target, namespace=run.namespace).flags
    steps = [["status", run.name, "--watch", *where], ["logs", run.name, "-f", *where]]
    steps += [["report", run.artifacts.url]] * bool(run.artifacts.url)
    message = f"Installed {_summary(run)}. Next:" + "".join(f"\n  pilothouse {shlex.join(step)}" for step in steps)
    (say if as_json else print)(message)
    if as_json:
        print_json(_described(run) | {"installed": True})
    if how.wait:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            succeeded = follow(done.cluster, run.name)
        raise typer.Exit(0 if succeeded else 1)


def _summary(run: Run) -> str:
    queue = f", queue {run.queue}" if run.queue else ""
    size = f"{counted(run.gpus, 'GPU')} on {counted(run.nodes, run.platform.name + ' node')}"
    return f"{run.name} in namespace {run.namespace}: {size}{queue}"


def _described(run: Run) -> dict[str, object]:
    fields = {name: getattr(run, name) for name in ("name", "namespace", "gpus", "nodes", "queue")}
    return fields | {"artifacts": run.artifacts.url or run.artifacts.folder or None}
