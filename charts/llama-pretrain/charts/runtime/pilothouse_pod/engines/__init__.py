"""Engines turn a resolved run into one rank's command and environment, in a pure function."""

from collections.abc import Sequence

from pilothouse_pod.engines.command import Command, PodFacts, commands_of
from pilothouse_pod.engines.stage_commands import with_own_data
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run


def trainer_command(run: Run, overrides: Sequence[str], facts: PodFacts) -> Command:
    """The custom engine has no trainer of ours, so its command is empty."""
    if not engine_of(run).built_in:
        return Command(argv=())
    return commands_of(run).command(with_own_data(run, facts), overrides, facts)
