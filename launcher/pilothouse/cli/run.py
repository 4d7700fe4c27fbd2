"""`pilothouse run`, and `install-bridge`, which its bridge engine needs."""

import dataclasses
import shlex
import sys
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn

from pilothouse.cli.options import AsJson, DryRun, takes_recipe
from pilothouse.cli.output import print_json, print_notices, progress_bar, say
from pilothouse.cli.recipes import print_commands
from pilothouse.clients.request import Request
from pilothouse.errors import PilothouseError
from pilothouse.interrupts import stoppable
from pilothouse.local import library
from pilothouse.local.machine import this_machine
from pilothouse.local.pods import LocalPod
from pilothouse.local.runner import Watcher, local_request, run_locally
from pilothouse.text import at_home
from pilothouse.values.rendering import Rendered, in_phase, planning_notices
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.telemetry.steps import Step, read_events

if TYPE_CHECKING:
    from pilothouse.report.model import RunReport

_ALWAYS_SHOWN = ("[pilothouse] warning", "[pilothouse] resuming", "pilothouse: warning", "pilothouse: result")


class _ProgressDisplay(Watcher):
    """A bar on a terminal, and a line per step elsewhere."""

    def __init__(self, verbose: bool) -> None:
        self.verbose, self.where = verbose, ""
        self.said: set[str] = set()
        self.tails: dict[str, deque[str]] = {}  # the last lines of each pod, by its name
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
        notices = [notice for notice in planning_notices(rendered.run) if notice not in self.said]
        print_notices([in_phase(rendered.run, notice) for notice in notices])
        self.said.update(notices)
        machine = this_machine()
        if engine_of(rendered.run).built_in and machine.gpu_bytes and not machine.trains_on_gpus(rendered.run):
            gpus = counted(len(machine.gpu_bytes), "GPU")
            print_notices([f"this machine has {gpus}, so the {rendered.run.gpus} ranks use its CPUs; lower --gpus"])

    def phase(self, name: str) -> None:
        self.where = f"phase {name}, "

    def started(self, stage: str, attempt: int, pods: list[LocalPod]) -> None:
        self.tails = {}
        say(f"Attempt {attempt + 1}, {self.where}stage {stage}: started {counted(len(pods), 'pod')}.")
        self.bar.update(self.task, description="starting")

    def output(self, pod: LocalPod, lines: bytes) -> None:
        shown = (lines if self.verbose else lines[-4096:]).decode(errors="replace").splitlines()
        self.tails.setdefault(pod.name, deque(maxlen=15)).extend(line for line in shown if "[pilothouse]" not in line)
        for line in shown:
            if self.verbose or line.startswith(_ALWAYS_SHOWN):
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
    out: Annotated[
        Path | None, typer.Option(help="The folder for logs, checkpoints and results. Default: a new one under runs/.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show every pod's output.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Run a recipe on this machine, with no cluster, and print its report.

    Each pod becomes a local process, which runs the same command and restarts by the same rules as on the cluster.
    Ctrl-C lets the pods save and stop. A second Ctrl-C kills them.
    """
    run_here(request, out, verbose=verbose, dry_run=dry_run, as_json=as_json)


def install_bridge() -> None:
    """Install Megatron-Bridge, for `pilothouse rehearse` and for local runs of the bridge engine.

    The library goes into a folder of its own. transformers, peft and, if it is missing, torch go into the Python
    environment that holds Pilothouse.
    """
    say("Installing Megatron-Bridge. With torch, this can take several minutes.")
    print(f"Megatron-Bridge is in {library.install()}.")


def run_here(request: Request, out: Path | None, *, verbose: bool, dry_run: bool, as_json: bool) -> None:
    out = at_home(out or Path("runs", f"{request.name}-{time.strftime('%Y%m%d-%H%M%S')}"))
    if dry_run:
        print_commands(local_request(request, out.resolve()), as_json)
        return
    watcher = _ProgressDisplay(verbose)
    try:
        with stoppable(), watcher.bar:
            outcome = run_locally(request, out, watcher)
    except KeyboardInterrupt:
        say(f"Interrupted. The artifacts so far are in {out}.")
        raise typer.Exit(130) from None
    report = _report(out, outcome.succeeded)
    if not outcome.succeeded:
        failure = report.history.failure if report else None
        if failure and failure.cause == "launcher_failed" and not watcher.verbose and watcher.tails.get(failure.pod):
            say(f"The last lines of {failure.pod}:\n  " + "\n  ".join(watcher.tails[failure.pod]))
        say(outcome.reason)
    if report and as_json:
        print_json(report.to_json())
    elif report:
        from pilothouse.cli.report import print_report

        print_report(report)
    sys.stdout.flush()
    say(f"\nThe artifacts are in {out}. Next: pilothouse report {shlex.quote(str(out))} --html run.html")
    raise typer.Exit(0 if outcome.succeeded else 1)


def _report(out: Path, succeeded: bool) -> "RunReport | None":
    from pilothouse.report.build import report_for

    try:
        report = report_for(str(out))
    except PilothouseError as error:  # an unreadable artifact folder does not change the run's result
        say(f"There is no report: {error}")
        return None
    if report.status == "running":  # the pods could not store how they ended
        history = dataclasses.replace(report.history, status="succeeded" if succeeded else "failed")
        report = dataclasses.replace(report, history=history)
    return report
