"""Engines turn a resolved run into one rank's command and environment, in a pure function."""

from collections.abc import Sequence

from pilothouse_pod.engines.command import Command, Site
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.engines.stage_commands import with_own_data
from pilothouse_pod.formats.run import Run


def trainer_command(run: Run, overrides: Sequence[str], site: Site) -> Command:
    """The custom engine has no trainer of ours, so its command is empty."""
    engine = engine_of(run)
    return engine.commands.command(with_own_data(run, site), overrides, site) if engine.built_in else Command(argv=())
