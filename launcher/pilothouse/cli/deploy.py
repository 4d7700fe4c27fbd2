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
from pilothouse.clients.request import Request, Target
from pilothouse.releases import deploy as deployment
from pilothouse.releases.deploy import Checked
from pilothouse_pod.records.formatting import counted

WaitForEnd = Annotated[
    bool, typer.Option("--wait", help="Wait until the run ends, showing its progress. Exit 1 if it fails.")
]
Prepare = Annotated[
    bool, typer.Option("--prepare", help="Wait until the import and data stages have ended. Exit 1 if one fails.")
]


@takes_recipe(lists_nemo_flags=True)
def deploy(
    request: Request,
    wait: WaitForEnd = False,
    skip_checks: SkipChecks = False,
    force: Force = False,
    prepare: Prepare = False,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Start a run or a programme on the cluster.

    It first checks the run's plan and the cluster, and then installs a new Helm release.
    --dry-run only checks the plan and prints the JobSets, and needs no cluster.
    To check the cluster without starting anything, use `pilothouse doctor`.
    """
    options = DeployOptions(
        wait=wait, checks=not skip_checks, force=force, prepare=prepare, dry_run=dry_run, as_json=as_json
    )
    install(request, Target(kubeconfig=kubeconfig, context=context), options)


@dataclass(frozen=True, kw_only=True)
class DeployOptions:
    wait: bool
    checks: bool
    force: bool
    prepare: bool
    dry_run: bool
    as_json: bool


def install(request: Request, target: Target, options: DeployOptions) -> None:
    if options.dry_run:
        _print_dry_run(request, options)
        return

    from pilothouse.cli.status import follow

    installed = deployment.deploy(
        request,
        target,
        checks=options.checks,
        force=options.force,
        on_findings=lambda findings: print_findings([finding for finding in findings if finding.level != "ok"]),
    )
    print_notices(installed.notices)
    name, flags = installed.name, replace(target, namespace=installed.run.namespace).flags
    commands = [["status", name, "--watch", *flags], ["logs", name, "-f", *flags]]
    if installed.run.artifacts.url and installed.artifacts:
        commands.append(["report", installed.artifacts])
    steps = "".join(f"\n  pilothouse {shlex.join(each)}" for each in commands)
    message = f"Installed {_summary(installed)}. Next:{steps}"
    if options.as_json:
        say(message)
        print_json(_to_json(installed, installed=True))
    else:
        print(message)
    if options.prepare and not options.wait:
        sys.stdout.flush()
        for part in installed.parts:
            deployment.wait_until_prepared(installed.cluster, part.run, say)
    if options.wait:
        with contextlib.redirect_stdout(sys.stderr if options.as_json else sys.stdout):
            succeeded = follow(installed.cluster, name)
        raise typer.Exit(0 if succeeded else 1)


def _print_dry_run(request: Request, options: DeployOptions) -> None:
    checked = deployment.check_plans(request, options.force)
    print_notices(checked.notices)
    if options.as_json:
        print_json(_to_json(checked, installed=False))
    else:
        print("---\n".join(part.source("jobset.yaml") for part in checked.parts), end="")
    say(f"Dry run: {_summary(checked)}. Nothing was installed.")


def _summary(checked: Checked) -> str:
    run = checked.run
    queue = f", queue {run.queue}" if run.queue else ""
    size = f"{counted(run.gpus, 'GPU')} on {counted(run.nodes, run.platform.name + ' node')}"
    if run.phase.name:
        size = f"{counted(len(checked.parts), 'phase')} ({', '.join(run.phase.names)}) with up to {size}"
    return f"{checked.name} in namespace {run.namespace}: {size}{queue}"


def _to_json(checked: Checked, *, installed: bool) -> dict[str, object]:
    fields = {name: getattr(checked.run, name) for name in ("namespace", "gpus", "nodes", "queue")}
    runs = [part.run for part in checked.parts if part.run.phase.name]
    phases = (
        {"phases": [{"name": run.phase.name, "gpus": run.gpus, "nodes": run.nodes} for run in runs]} if runs else {}
    )
    return {"name": checked.name, **fields, "artifacts": checked.artifacts, "installed": installed, **phases}
