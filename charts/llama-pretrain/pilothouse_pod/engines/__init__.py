"""Engines turn a resolved run into one rank's command and environment, in a pure function.

Each is a module with `command(run, overrides, site)`, where `overrides` are the launcher's arguments.
"""

import importlib
from collections.abc import Sequence

from pilothouse_pod.engines.command import Command, Site
from pilothouse_pod.formats.run import Run


def trainer_command(run: Run, overrides: Sequence[str], site: Site) -> Command:
    """The custom engine has no trainer of ours, so its command is empty."""
    if run.engine == "custom":
        return Command(argv=())
    command: Command = importlib.import_module(f"{__name__}.{run.engine}").command(run, overrides, site)
    return command
