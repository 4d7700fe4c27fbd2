"""Where each phase of a programme stands, by its folder, and the log of the one that matters."""

import dataclasses
import time
from collections.abc import Iterator
from typing import NamedTuple

from pilothouse.clients.programme_folder import PhaseFolder, ProgrammeFolder, check_phase, open_programme
from pilothouse.clients.run_folder import RunFolder, attempts_of
from pilothouse.logs.outcomes import RUNNING, SUCCEEDED, ending_of, status_of
from pilothouse.logs.stored import Line, LogRequest, NoLog, Note, folder_lines
from pilothouse_pod.spec.run import BEFORE_TRAINING

NOT_STARTED, WAITING = "not started", "waiting"  # the second: its data is ready, and its training has not begun


class Standing(NamedTuple):
    status: str  # one of those two, or a run's
    trains: bool = False  # its training has begun
    is_local: bool = False


def standing_of(folder: RunFolder) -> Standing:
    if not folder.starts:
        return Standing(NOT_STARTED)
    newest = attempts_of(folder)[-1]
    start, stage, ending = folder.first_start(newest), newest[0].stage, ending_of(folder, newest, newest=True)
    trains, planned = stage not in BEFORE_TRAINING, start.run.stages if start else ()
    is_local = bool(start and start.run.embedded)
    if ending.outcome == SUCCEEDED and not trains:
        return Standing(WAITING, trains, is_local)
    is_last_stage = not planned or stage == planned[-1].name
    return Standing(status_of(ending, is_last_stage=is_last_stage, now=time.time()), trains, is_local)


def standings_of(programme: ProgrammeFolder) -> dict[str, Standing]:
    """A phase that another has gone on from has succeeded, even if its records have since been deleted."""
    found = {name: standing_of(phase.folder) for name, phase in programme.phases.items()}
    for name, phase in reversed(programme.phases.items()):
        if found[name].trains and found.get(phase.parent) == Standing(NOT_STARTED):
            found[phase.parent] = Standing(SUCCEEDED, trains=True)
    return found


def current_of(standings: dict[str, Standing]) -> str:
    """The phase that trains, or else the first that has not succeeded, or else the last."""
    unfinished = [name for name, each in standings.items() if each.status != SUCCEEDED]
    training = [name for name in unfinished if standings[name].status == RUNNING and standings[name].trains]
    # A local run prepares every phase's data first, and ends at the first stage that does not succeed.
    local = [name for name in unfinished if standings[name].is_local and standings[name].status != WAITING]
    return (training or local or unfinished or list(standings)[-1:])[0]


def programme_status(standings: dict[str, Standing]) -> str:
    """As a run's. A later phase's failure counts once no earlier phase is left to train."""
    status = standings[current_of(standings)].status
    return RUNNING if status in (NOT_STARTED, WAITING) else status


def newest_begun(programme: ProgrammeFolder, name: str) -> PhaseFolder:
    """That phase, or if it has written nothing, the nearest before it that has."""
    listed = list(programme.phases.values())
    place = list(programme.phases).index(name)
    return next(phase for phase in [*listed[place::-1], *listed] if phase.folder.starts)


def programme_lines(programme: ProgrammeFolder, phase: str, wanted: LogRequest, note: Note) -> Iterator[Line]:
    """Of that phase, or else of the current one. Following that goes on with each that comes after it."""
    check_phase(phase, programme.name, programme.phases)
    if phase:
        if not (programme.phases[phase].folder.starts or wanted.follow):
            raise NoLog(f"phase {phase} has not started")
        yield from folder_lines(programme.phases[phase].folder, wanted, note)
        return
    name, shown = current_of(standings_of(programme)), set()
    if not wanted.follow:
        name = newest_begun(programme, name).name
    while name not in shown:
        shown.add(name)
        note(f"phase {name}; --phase shows another")
        yield from folder_lines(programme.phases[name].folder, wanted, note)
        if not wanted.follow or wanted.stage or wanted.attempt:
            return
        programme = open_programme(programme.storage) or programme
        standings = standings_of(programme)
        if name in standings and standings[name].status != SUCCEEDED:
            return
        name, wanted = current_of(standings), dataclasses.replace(wanted, tail=None)
