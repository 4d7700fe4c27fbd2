"""The `pilothouse` command. Only the module of the command that runs is imported, to keep start-up short."""

import errno
import importlib
import io
import os
import sys
from typing import Annotated, Any, NoReturn

import typer

from pilothouse import __version__
from pilothouse.errors import PilothouseError

# Panel -> command -> ("module:function" in this package, its line in --help).
COMMANDS = {
    "Prepare": {
        "recipes": ("recipes:recipes", "List the recipes."),
        "plan": ("plan:plan", "Check a layout, estimate memory, speed and cost, and suggest layouts."),
        "render": ("recipes:render", "Print the manifests."),
        "command": ("recipes:command", "Print one rank's trainer command and environment."),
        "doctor": ("doctor:doctor", "Check that the cluster can start a run."),
        "accept": ("accept:accept", "Test every node of a queue, and name the slow or faulty ones."),
    },
    "Start": {
        "run": ("run:run", "Run the rendered pods on this machine."),
        "deploy": ("deploy:deploy", "Install a run on the cluster."),
        "rerun": ("changes:rerun_command", "Start an earlier run again, in a new folder."),
        "matrix": ("matrix:app", "Expand and run test matrices and sweeps."),
        "tune": ("tune:tune", "Find the fastest layout in a few short trials."),
    },
    "Operate": {
        "list": ("status:list_runs", "List the runs on the cluster."),
        "status": ("status:status", "Say what a run is doing, or why it waits."),
        "logs": ("logs:logs", "Show a run's output."),
        "stacks": ("debug:stacks", "Show where each rank is, with the odd one first."),
        "shell": ("debug:shell", "Open a shell in one of a run's pods."),
        "update": ("changes:update_command", "Change a run's values, and lose no step."),
        "pause": ("control:pause", "Give a run's GPUs back, keeping the release."),
        "resume": ("control:resume", "Queue a paused run again."),
        "delete": ("control:delete", "Remove a release, keeping its artifacts."),
        "checkpoints": ("checkpoints:checkpoints", "List a run's checkpoints."),
        "rollback": ("checkpoints:rollback", "Take a run back to an earlier checkpoint."),
        "heal": ("nodes:heal", "Get a run off a dead or bad node."),
        "nodes": ("nodes:nodes", "List, quarantine and release nodes."),
    },
    "Review": {
        "report": ("report:report", "Say how fast a run went."),
        "diagnose": ("diagnose:diagnose", "Say why a run died."),
        "compare": ("report:compare", "Put runs side by side."),
        "export": ("export:export", "Write a checkpoint as a Hugging Face model."),
        "artifacts": ("artifacts:artifacts", "List runs under a prefix, and fetch their files."),
    },
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"pilothouse {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run Megatron-Bridge and NeMo training on GKE. Exit status: 0 success, 1 the run or check failed, 2 bad input."""


def build_app(wanted: str | None) -> typer.Typer:
    """The application, with the command `wanted` loaded and the others only listed. None loads them all."""
    settings = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, context_settings=settings, callback=_root)
    for panel, commands in COMMANDS.items():
        for name, (target, summary) in commands.items():
            module, attribute = target.split(":")
            if wanted not in (None, name):
                app.command(name, help=summary, rich_help_panel=panel)(lambda: None)
                continue
            command = getattr(importlib.import_module(f"pilothouse.cli.{module}"), attribute)
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, short_help=summary, rich_help_panel=panel)
            else:
                app.command(name, short_help=summary, rich_help_panel=panel)(command)
    return app


def _plain_switches(command: Any, parent: typer.Context | None = None) -> Any:
    """Typer 0.29 would show `<bool>` beside each, as if it took a value."""
    context = typer.Context(command, parent, **command.context_settings)
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for below in getattr(command, "commands", {}).values():
        _plain_switches(below, context)
    return command


def main(argv: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # manifests and JSON are UTF-8 in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    words = sys.argv[1:] if argv is None else argv
    wanted = next((word for word in words if not word.startswith("-")), "")
    if wanted:
        from pilothouse.values.flags import spell_out

        words = spell_out(words)
    try:
        try:
            app = build_app(None if "_PILOTHOUSE_COMPLETE" in os.environ else wanted)
            _plain_switches(typer.main.get_command(app))(args=words, prog_name="pilothouse")
        finally:
            sys.stdout.flush()
    except PilothouseError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
            raise
        if error.errno != errno.EPIPE:
            print(f"error: cannot write {error.filename or 'the output'}: {error.strerror}", file=sys.stderr)
        sys.stdout = io.StringIO()  # or Python would try the rest again on its way out
        sys.exit(1)
    sys.exit(0)
