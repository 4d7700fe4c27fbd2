"""The `pilothouse` command. Only the module of the command that runs is imported, to keep start-up short."""

import errno
import gc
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
        "recipes": ("recipes:recipes", "List the built-in recipes: ready-made settings for a model."),
        "plan": (
            "plan:plan",
            "Check a run's settings, estimate its memory, speed and cost, and suggest parallel layouts.",
        ),
        "render": ("recipes:render", "Print a run's Kubernetes manifests."),
        "command": ("recipes:command", "Print one rank's trainer command and environment."),
        "install-bridge": ("run:install_bridge", "Install Megatron-Bridge, for runs and rehearsals on this machine."),
        "doctor": ("doctor:doctor", "Check that the cluster can start a run."),
        "accept": ("accept:accept", "Test every node of a queue, and name the slow or faulty ones."),
    },
    "Start": {
        "rehearse": ("rehearse:rehearse", "Try a small copy of a run on this machine, from its data to its export."),
        "run": ("run:run", "Run a recipe on this machine, without a cluster."),
        "deploy": ("deploy:deploy", "Start a run on the cluster."),
        "rerun": ("changes:rerun_command", "Start an earlier run again, in a new folder."),
        "branch": ("branch:branch", "Start a run from another's checkpoint, while that one trains on."),
        "matrix": ("matrix:app", "List or run the cases of a test matrix or a sweep."),
        "tune": ("tune:tune", "Find the fastest parallel layout in a few short trials."),
    },
    "Operate": {
        "list": ("status:list_runs", "List the runs on the cluster."),
        "status": ("status:status", "Show what a run is doing, or why it is waiting."),
        "logs": ("logs:logs", "Show a run's output."),
        "stacks": ("debug:stacks", "Show the ranks' stack traces, to find the one that hangs."),
        "profile": ("profile:profile", "Trace the next steps of a live run."),
        "shell": ("debug:shell", "Open a shell in one of a run's pods."),
        "update": ("changes:update_command", "Change a run's values and continue from its checkpoint."),
        "pause": ("control:pause", "Stop a run and free its GPUs, until you resume it."),
        "resume": ("control:resume", "Put a paused run back in the queue."),
        "delete": ("control:delete", "Remove a run from the cluster. Its artifacts are kept."),
        "checkpoints": ("checkpoints:checkpoints", "List a run's checkpoints."),
        "rollback": ("checkpoints:rollback", "Take a run back to an earlier checkpoint."),
        "heal": ("nodes:heal", "Move a run off a dead or bad node."),
        "nodes": ("nodes:nodes", "List, quarantine and release nodes."),
    },
    "Review": {
        "report": ("report:report", "Show a run's speed, lost time and cost."),
        "diagnose": ("diagnose:diagnose", "Explain why a run failed."),
        "compare": ("report:compare", "Compare the results and settings of several runs."),
        "data": ("data:data", "Show the documents that a step trained on."),
        "prepared": ("data:prepared", "List tokenised data, and remove what no run uses."),
        "evaluate": ("evaluate:evaluate", "Score a run's checkpoints on benchmarks."),
        "export": ("export:export", "Write a checkpoint as a Hugging Face model."),
        "artifacts": ("artifacts:artifacts", "List stored runs, and download their files."),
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
    """Run Megatron-Bridge and NeMo training on GKE.

    `pilothouse COMMAND --help` explains a command.
    `pilothouse deploy --help` also lists the flags of NeMo's performance scripts.

    Exit status: 0 for success, 1 if the run or check failed, 2 for bad input.
    """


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
                epilog = getattr(command, "epilog", None)
                app.command(name, short_help=summary, epilog=epilog, rich_help_panel=panel)(command)
    return app


def _hide_switch_types(command: Any, parent: typer.Context | None = None) -> Any:
    """Typer 0.29 would show `<bool>` beside each switch, as if it took a value."""
    context = typer.Context(command, parent, **command.context_settings)
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_switch_types(subcommand, context)
    return command


def main(argv: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # manifests and JSON are UTF-8 in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    gc.set_threshold(50_000)  # with the default, a month's report spends a tenth of its time collecting nothing
    words = sys.argv[1:] if argv is None else argv
    wanted = next((word for word in words if not word.startswith("-")), "")
    if wanted:
        from pilothouse.values.flags import spell_out

        words = spell_out(words)
    try:
        try:
            app = build_app(None if "_PILOTHOUSE_COMPLETE" in os.environ else wanted)
            _hide_switch_types(typer.main.get_command(app))(args=words, prog_name="pilothouse")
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
        sys.stdout = io.StringIO()  # or Python would try to flush the rest again at exit
        sys.exit(1)
    sys.exit(0)
