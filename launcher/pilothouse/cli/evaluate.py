"""`pilothouse evaluate`."""

from typing import Annotated

import typer

from pilothouse import scoring
from pilothouse.cli.options import AsJson, Context, Kubeconfig, takes_recipe
from pilothouse.cli.output import print_json, print_table, say
from pilothouse.clients.request import Request, Target
from pilothouse.interrupts import stoppable
from pilothouse.text import printable


@takes_recipe(changes=True, chooses_layout=True)
def evaluate(
    run: Annotated[str, typer.Argument(help="The name or folder (local or gs://) of a run, phase or programme.")],
    request: Request,
    step: Annotated[
        int | None, typer.Option(min=0, help="Score only this checkpoint. 0 is the imported weights.")
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="On a cluster, wait for the scores, and then remove their release.")
    ] = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's newest checkpoint with lm-eval, and each milestone that has no score yet.

    The tasks are the run's own, or those of --set 'training.evaluation.tasks={A,B}'. The scores are stored with the
    run, and `pilothouse report` shows them. A task is scored once at a step, unless you edit its files.
    A run on a cluster is scored there, by a new release with one pod.
    """
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    with stoppable():
        done = scoring.evaluate(run, request, step, target, lambda text: say(printable(text)), wait=wait)
    data = done.to_json()
    if done.installed:
        say(
            f"Installed {done.installed}. Next:\n  pilothouse logs {done.installed} -f\n  pilothouse report {done.name}"
        )
    if as_json:
        print_json(data)
    else:
        rows = [
            (record.step, printable(each.task), printable(each.metric), f"{each.value:.4f}", _error(each.error))
            for record in done.found.records
            for each in record.scores
        ]
        if rows:
            print_table(("Step", "Task", "Metric", "Score", "Standard error"), rows)
        for warning in data["warnings"]:
            say(printable(f"warning: {warning}"))
    raise typer.Exit(0 if done.succeeded or done.installed else 1)


def _error(error: float | None) -> str:
    return "" if error is None else f"{error:.4f}"
