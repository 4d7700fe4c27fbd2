"""`pilothouse run`."""

import dataclasses
import shlex
import sys
import time
from collections import deque
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn

from pilothouse.cli.options import AsJson, DryRun, takes_recipe
from pilothouse.cli.output import print_json, print_notices, progress_bar, say
from pilothouse.cli.recipes import print_command
from pilothouse.clients.request import Request
from pilothouse.interrupts import stoppable
from pilothouse.local.pods import LocalPod
from pilothouse.local.runner import Watcher, local_request, run_locally
from pilothouse.text import at_home
from pilothouse.values.rendering import Rendered, planning_notices, render
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.telemetry.steps import Step, read_events

_WORTH_SHOWING = ("[pilothouse] warning", "[pilothouse] resuming", "pilothouse: warning", "pilothouse: result")


class _Progress(Watcher):
    """A bar on a terminal, and a line per step elsewhere."""

    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self.tails: dict[str, deque[str]] = {}
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        )
        self.bar = progress_bar(*columns)
        self.task = self.bar.add_task("rendering", total=None)

    def rendered(self, rendered: Rendered) -> None:
        self.verbose = self.verbose or not engine_of(rendered.run).built_in
        print_notices(planning_notices(rendered.run))

    def started(self, stage: str, attempt: int, pods: list[LocalPod]) -> None:
        self.tails = {}
        say(f"Attempt {attempt + 1}, stage {stage}: started {len(pods)} pod{'s' * (len(pods) > 1)}.")
        self.bar.update(self.task, description="starting")

    def output(self, pod: LocalPod, lines: bytes) -> None:
        shown = (lines if self.verbose else lines[-4096:]).decode(errors="replace").splitlines()
        self.tails.setdefault(pod.name, deque(maxlen=15)).extend(line for line in shown if "[pilothouse]" not in line)
        for line in shown:
            if self.verbose or line.startswith(_WORTH_SHOWING):
                say(f"pod {pod.index}| {line}")
        for step in read_events(lines):
            if isinstance(step, Step) and step.number is not None:
                loss = "" if step.loss is None else f"loss {step.loss:.4f}"
                self.bar.update(self.task, description=loss, completed=step.number, total=step.total)
                if self.bar.disable and not self.verbose:
                    say(f"step {step.number}/{step.total}  {loss}")

    def event(self, text: str) -> None:
        say(text)


@takes_recipe(prefer="local")
def run(
    request: Request,
    out: Annotated[Path | None, typer.Option(help="The artifact folder. Default: a new one under runs/.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show every pod's output.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Render the chart and run each pod's own command as a process on this machine, then print the report.

    Restarts follow the rendered failure policy. Ctrl-C stops the pods as a preemption would; a second one kills them.
    """
    run_here(request, out, verbose, dry_run, as_json)


def run_here(request: Request, out: Path | None, verbose: bool, dry_run: bool, as_json: bool) -> None:
    out = at_home(out or Path("runs", f"{request.name}-{time.strftime('%Y%m%d-%H%M%S')}"))
    if dry_run:
        print_command(render(local_request(request, out.resolve())), as_json)
        return
    watcher = _Progress(verbose)
    try:
        with stoppable(), watcher.bar:
            outcome = run_locally(request, out, watcher)
    except KeyboardInterrupt:
        say(f"Interrupted. What was done is in {out}.")
        raise typer.Exit(130) from None
    if not outcome.succeeded:
        for name, tail in watcher.tails.items():
            if name in outcome.reason and "(launcher_failed)" in outcome.reason and tail and not watcher.verbose:
                say(f"The last lines of {name}:\n  " + "\n  ".join(tail))
        say(outcome.reason)
    _print_report(out, outcome.succeeded, as_json)
    sys.stdout.flush()
    say(f"\nThe artifacts are in {out}. Next: pilothouse report {shlex.quote(str(out))} --html run.html")
    raise typer.Exit(0 if outcome.succeeded else 1)


def _print_report(out: Path, succeeded: bool, as_json: bool) -> None:
    from pilothouse.cli.report import print_report
    from pilothouse.errors import PilothouseError
    from pilothouse.report.build import report_for

    try:
        report = report_for(str(out))
    except PilothouseError as error:  # a failed artifact folder does not change the run's result
        say(f"There is no report: {error}")
        return
    if report.status == "running":  # the pods could not store how they ended
        history = dataclasses.replace(report.history, status="succeeded" if succeeded else "failed")
        report = dataclasses.replace(report, history=history)
    if as_json:
        print_json(report.to_json())
    else:
        print_report(report)
