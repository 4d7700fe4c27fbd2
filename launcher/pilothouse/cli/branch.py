"""`pilothouse branch`."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pilothouse.cli.deploy import DeployOptions, WaitForEnd, install
from pilothouse.cli.options import AsJson, Context, DryRun, Force, Kubeconfig, Price, SkipChecks, takes_recipe
from pilothouse.cli.output import print_json, print_notices, say
from pilothouse.cli.run import run_here
from pilothouse.cli.status import follow
from pilothouse.clients.kube import connect
from pilothouse.clients.request import Request, Target
from pilothouse.local.runner import local_request
from pilothouse.releases import branch as branching
from pilothouse.releases import deploy, holding
from pilothouse.releases.branch import PlannedBranch
from pilothouse.text import printable
from pilothouse.values.rendering import planning_notices
from pilothouse.values.site import dollars, price_for
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.spec.run import OPTIMIZER, SCHEDULE, WEIGHTS

_INHERITED = {SCHEDULE: "weights, optimizer and schedule", OPTIMIZER: "weights and optimizer", WEIGHTS: "weights"}


@takes_recipe(changes=True)
def branch(
    run: Annotated[
        str,
        typer.Argument(metavar="RUN", help="The parent: a run, a phase or a programme, by its name or its folder."),
    ],
    request: Request,
    step: Annotated[
        int | None,
        typer.Option("--step", min=1, help="A step that `pilothouse checkpoints` lists. Default: the newest."),
    ] = None,
    new_name: Annotated[
        str | None, typer.Option("--name", help="The branch's name. Default: the parent's, the step and a short code.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Run it on this machine, in this folder.")] = None,
    price: Price = None,
    wait: WaitForEnd = False,
    skip_checks: SkipChecks = False,
    force: Force = False,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Start a run from another's checkpoint, while that one trains on.

    It takes the parent's values, and --set changes them. Its length and its decay count from the step.
    With no length it goes to the parent's end, on the same schedule.
    The parent keeps that checkpoint for as long as the branch needs it.
    """
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    asked = dataclasses.replace(request, name=new_name or "")
    planned = branching.prepare(run, step, asked, target, out=out, local=local_request)
    facts = branching.summary(planned, price_for(price))
    for title, line in _rows(facts):
        (print if dry_run and not as_json else say)(printable(f"{title:<9}{line}"))
    sys.stdout.flush()
    print_notices(map(printable, planned.warnings))
    if dry_run:
        warnings = () if planned.out else deploy.require_valid_plan(planned.rendered, force)
        print_notices((*planning_notices(planned.rendered.run), *warnings))
        say("Dry run: nothing was started or held.")
        if as_json:
            print_json(facts | {"installed": False, "held": False})
    elif planned.out:
        _run_here(planned, planned.out, as_json)
    else:
        options = DeployOptions(
            wait=False, checks=not skip_checks, force=force, prepare=False, dry_run=False, as_json=False
        )
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            with planned.held() as is_held:
                install(planned.request, target, options)
            cluster = connect(dataclasses.replace(target, namespace=planned.request.namespace))
            is_held = is_held or holding.wait_until_held(cluster, planned.rendered.run, say)
            print_notices([] if is_held else [planned.unheld])
            succeeded = not wait or follow(cluster, planned.request.name)
        if as_json:
            print_json(facts | {"installed": True, "held": is_held})
        raise typer.Exit(0 if succeeded else 1)


def _run_here(planned: PlannedBranch, out: Path, as_json: bool) -> None:
    """One that began, and then failed or was stopped, may go on later. So it keeps its hold."""
    code = 0
    with planned.held():
        try:
            run_here(planned.request, out, verbose=False, dry_run=False, as_json=as_json)
        except typer.Exit as ended:
            code = ended.exit_code
    raise typer.Exit(code)


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Branch", f"{facts['name']}, on {counted(facts['gpus'], 'GPU')}"
    yield "From", f"step {facts['step']:,} of {facts['parent']}, with its {_INHERITED[facts['inherit']]}"
    if facts["steps"]:
        yield (
            "Length",
            f"{counted(facts['steps'], 'step')} and {facts['tokens']:,} tokens, to step {facts['last_step']:,}",
        )
    else:
        yield "Length", "known once its data is prepared"
    if facts["first_rate"] is not None:
        yield "Rate", f"from {facts['first_rate']:.3g} to {facts['last_rate']:.3g}"
    if facts["days"] is not None:
        cost = "; --price adds the cost" if facts["cost_usd"] is None else f" and {dollars(facts['cost_usd'])}"
        yield "Price", f"an estimated {duration(facts['days'] * 86400)}{cost}"
