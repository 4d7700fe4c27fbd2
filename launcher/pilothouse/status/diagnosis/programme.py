"""Diagnosing a programme: the first phase that has failed, or else the current one."""

from collections.abc import Sequence
from dataclasses import replace

from pilothouse.clients.kube import Cluster
from pilothouse.clients.programme_folder import ProgrammeFolder, check_phase
from pilothouse.clients.run_folder import attempts_of
from pilothouse.logs.outcomes import FAILED, SUCCEEDED
from pilothouse.logs.phases import current_of, standings_of
from pilothouse.status.diagnosis.artifacts import diagnose_folder
from pilothouse.status.diagnosis.result import Cause, Diagnosis
from pilothouse.status.programme import GONE, programme_state
from pilothouse_pod.records.artifact_format import FAULT, Failure


def diagnose_programme_folder(programme: ProgrammeFolder, phase: str, attempt: int | None) -> Diagnosis:
    check_phase(phase, programme.name, programme.phases)
    standings = standings_of(programme)
    failed, current = [name for name, each in standings.items() if each.status == FAILED], current_of(standings)
    chosen = phase or next(iter(failed), current)
    folder = programme.phases[chosen].folder
    if folder.starts:
        found = diagnose_folder(folder, attempts_of(folder), attempt)
    else:
        found = Diagnosis(status="unfinished", summary="It has not started.")
    if not phase and attempt is None and found.status == standings[current].status == SUCCEEDED:
        found = _all_succeeded(found, len(standings))
    return _of_phase(found, chosen, current, failed).noting(*programme.warnings)


def diagnose_programme(cluster: Cluster, name: str, phase: str, attempt: int | None) -> Diagnosis:
    """Raises NoSuchRun."""
    from pilothouse.status.diagnosis.release import diagnose_release

    state = programme_state(cluster, name)
    rows = {row.name: row for row in state.phases}
    check_phase(phase, name, rows)
    failed = [row.name for row in state.phases if row.status == FAILED]
    chosen = rows[phase or next(iter(failed), state.current_phase)]
    if chosen.status == GONE:
        failure = Failure(cause=chosen.cause, kind=FAULT, summary=chosen.sentence, advice=state.advice)
        found = Diagnosis(status="waiting", finding=Cause(failure=failure))
    else:
        found = diagnose_release(cluster, chosen.run, attempt)
    if not phase and attempt is None and state.succeeded:
        found = _all_succeeded(found, len(rows))
    held_up = [row for row in state.phases if row.status in ("blocked", "stuck", GONE) and not row.waits_for]
    notes = [f"phase {row.name} is held up: {row.sentence}" for row in held_up if row is not chosen]
    return _of_phase(found, chosen.name, state.current_phase, failed).noting(*notes)


def _all_succeeded(last: Diagnosis, phases: int) -> Diagnosis:
    return replace(last, summary=f"It was the last of {phases}, and all have succeeded.")


def _of_phase(found: Diagnosis, chosen: str, current: str, failed: Sequence[str]) -> Diagnosis:
    notes = [f"phase {name} has failed; --phase {name} says why" for name in failed if name != chosen]
    if current not in (chosen, *failed):
        notes.append(f"the programme has come to phase {current}; --phase {current} examines that")
    return replace(found, phase=chosen).noting(*notes)
