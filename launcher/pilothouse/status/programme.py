"""A programme's state, from those of its phases."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import label
from pilothouse.planning.cost.likely import Likely, until_the_last
from pilothouse.planning.time_left import Measurement
from pilothouse.planning.timing import measured_at
from pilothouse.status import phases
from pilothouse.status.findings import Notice
from pilothouse.status.next_stage import CONTROLLER_DOWN, PHASE_FAILED, STAGE_DELETED
from pilothouse.status.progress import Progress
from pilothouse.status.snapshot import ProgrammeSnapshot, Snapshot, read_phase_names, read_programme
from pilothouse.status.state import State, explain
from pilothouse_pod.records.chain import PHASE, PROGRAMME
from pilothouse_pod.spec.run import BEFORE_TRAINING

DONE, TRAINING, PREPARING, EXPORTING, WAITING, GONE = "done", "training", "preparing", "exporting", "waiting", "gone"


@dataclass(frozen=True, kw_only=True)
class PhaseState:
    """Its steps are on the programme's one curve. A figure is None where something that it needs is unknown."""

    name: str
    run: str  # the name that commands take for this phase alone
    parent: str | None = None
    status: str  # one of the words above, or else a run's, such as queued, stuck or failed
    stage: str = ""
    sentence: str
    cause: str = ""
    waits_for: str = ""  # a phase
    training_succeeded: bool = False
    gpus: int = 0
    first_step: int | None = None
    last_step: int | None = None  # as planned
    step: int | None = None
    step_offset: int | None = None  # less this, a step is that of the phase's own logs and checkpoints
    tokens_trained: int | None = None
    total_tokens: int | None = None
    loss: float | str | None = None
    time_left_s: float | None = None
    time_to_end_s: Likely | None = None


@dataclass(frozen=True, kw_only=True)
class ProgrammeState(State):
    """What is not said of the whole is the current phase's. It has not finished while any phase can go on."""

    current_phase: str
    phases: tuple[PhaseState, ...]
    tokens_trained: int = 0  # in all phases
    total_tokens: int | None = None


def programme_state(cluster: Cluster, name: str) -> ProgrammeState:
    """It reads no log, and so has no progress. Raises NoSuchRun."""
    return explain_programme(read_programme(cluster, name))


def states_of(cluster: Cluster, snapshots: Sequence[Snapshot]) -> list[State]:
    """One for each release, in the order of the snapshots."""
    releases: dict[tuple[str, str], list[Snapshot]] = {}
    for snapshot in snapshots:
        releases.setdefault((snapshot.namespace, snapshot.release), []).append(snapshot)
    states: list[State] = []
    for (namespace, name), own in releases.items():
        by_phase = {label(each.jobset, PHASE): each for each in own if label(each.jobset, PROGRAMME)}
        states += [explain(each) for each in own if not label(each.jobset, PROGRAMME)]
        if by_phase:
            chains = phases.chains_of(own[-1].siblings, read_phase_names(cluster, name, namespace))
            if any(chains.values()):
                states.append(explain_programme(ProgrammeSnapshot(name=name, chains=chains, snapshots=by_phase)))
    return states


def explain_programme(
    programme: ProgrammeSnapshot, looks: Mapping[str, tuple[State, Progress]] | None = None
) -> ProgrammeState:
    """`looks` has each phase's state and progress, with what its log shows."""
    looks = looks or {name: (explain(snapshot), Progress()) for name, snapshot in programme.snapshots.items()}
    rows: dict[str, PhaseState] = {}
    for name, chain in programme.chains.items():
        if chain:
            rows[name] = _phase(name, programme.snapshots[name], *looks[name], rows)
        else:
            sentence = "Its JobSets were deleted."
            rows[name] = PhaseState(
                name=name, run=f"{programme.name}-{name}", status=GONE, sentence=sentence, cause=STAGE_DELETED
            )
    current = phases.current_phase(programme.chains)
    states = {name: looks[name][0] for name, chain in programme.chains.items() if chain}
    state = states[current]
    if all(each.succeeded for each in states.values()):
        current, state = _at_the_end(programme.name, current, state, rows)
    elif state.succeeded:  # a phase lacks its last JobSet
        current, state = next((name, each) for name, each in states.items() if not each.succeeded)
    place = f"Phase {current} ({list(rows).index(current) + 1} of {len(rows)})"
    folder = phases.folder_of(programme.current.jobset, programme.current.artifacts)
    if state.succeeded and state.advice:
        state = replace(state, advice=f"pilothouse report {folder}")
    elif state.phase == "paused":
        state = replace(state, advice=f"pilothouse resume {programme.name} -n {state.namespace}")
    totals = [row.total_tokens for row in rows.values()]
    whole = replace(
        state,
        name=programme.name,
        programme=programme.name,
        sentence="Every phase completed successfully." if state.succeeded else f"{place}: {state.sentence}",
        warnings=_warnings(programme.name, current, state, states, rows),
        jobsets=tuple(itertools.chain.from_iterable(each.jobsets for each in states.values())),
        training_succeeded=all(row.training_succeeded for row in rows.values()),
        restarts=sum(each.restarts for each in states.values()),
        preemptions=sum(each.preemptions for each in states.values()),
        created_at=min(each.created_at for each in states.values()),
        artifacts=folder,
    )
    return ProgrammeState(
        **{each.name: getattr(whole, each.name) for each in fields(State)},
        current_phase=current,
        phases=tuple(rows.values()),
        tokens_trained=sum(row.tokens_trained or 0 for row in rows.values()),
        total_tokens=None if None in totals else sum(filter(None, totals)),
    )


def progress_of(state: ProgrammeState, progress: Progress) -> Progress:
    """The current phase's, on the one curve. Each phase has its own speed, so only the last knows the time left."""
    current = next(row for row in state.phases if row.name == state.current_phase)
    parents, line = {row.name: row.parent for row in state.phases}, {current.name}
    for row in state.phases:
        if parents[row.name] in line:
            line.add(row.name)
    end = next(row for row in reversed(state.phases) if row.name in line)
    is_last = all(row.training_succeeded for row in state.phases if row is not current)
    offset, validated = current.step_offset, progress.validation_step
    return replace(
        progress,
        step=current.step,
        total_steps=end.last_step,
        origin_step=None,
        validation_step=None if offset is None or validated is None else validated + offset,
        validation_loss=None if offset is None else progress.validation_loss,
        time_left_s=progress.time_left_s if is_last else None,
    )


def time_to_end(
    state: ProgrammeState, programme: ProgrammeSnapshot, looks: Mapping[str, tuple[State, Progress]]
) -> Likely | None:
    """Of all phases, while one trains. None if the length or the speed of one that is still to come is not known."""
    runs = {name: snapshot.run for name, snapshot in programme.snapshots.items() if snapshot.run}
    speeds = {name: progress.step_time_s for name, (_, progress) in looks.items() if name in runs}
    measurement = Measurement([measured_at(runs[name], seconds) for name, seconds in speeds.items() if seconds])
    left = {row.name: row.time_to_end_s for row in state.phases if row.time_to_end_s}
    if not left:
        return None
    for row in state.phases:
        if row.training_succeeded or row.name in left:
            continue
        if row.name not in runs or row.first_step is None or row.last_step is None:
            return None
        offset = row.step_offset or 0
        own = measurement.time_left(runs[row.name], (row.step or row.first_step - 1) - offset, row.last_step - offset)
        if not own:
            return None
        left[row.name] = own
    return until_the_last(left, {row.name: row.parent for row in state.phases})


def _phase(
    name: str, snapshot: Snapshot, state: State, progress: Progress, earlier: Mapping[str, PhaseState]
) -> PhaseState:
    row = PhaseState(
        name=name,
        run=state.name,
        parent=phases.parent_of(snapshot.chain) or None,
        status=_status(state),
        stage=state.stage,
        sentence=state.sentence,
        cause=state.cause,
        waits_for=state.waits_for,
        training_succeeded=state.training_succeeded,
        gpus=state.gpus,
        loss=progress.loss,
        time_left_s=progress.time_left_s,
        time_to_end_s=progress.time_to_end_s,
    )
    return _placed(row, snapshot, progress, earlier.get(row.parent or ""))


def _placed(row: PhaseState, snapshot: Snapshot, progress: Progress, parent: PhaseState | None) -> PhaseState:
    """With its steps and tokens. Its values give a length, and only its log and its parent say for sure where it is."""
    run = snapshot.run
    if not run:
        return row
    start: int | None = run.origin.step  # the steps before it, on the curve
    offset: int | None = 0
    if row.parent:
        start = parent.last_step if parent else None
        offset = (parent.step_offset if parent else None) if run.checkpoint.load_from else start
    origin = None if start is None or offset is None else start - offset
    if not run.checkpoint.load_from:
        origin = 0
    steps = run.own_steps or None
    if progress.step is not None and progress.total_steps:
        origin = max(progress.total_steps - run.own_steps, 0) if origin is None else origin
        steps = progress.total_steps - origin
    step_tokens = run.step_tokens
    if run.tokens and steps and steps != run.own_steps:  # it has kept the batch that it began with
        step_tokens = round(run.tokens / steps)
    done = steps if row.training_succeeded else None
    if done is None and progress.step is not None:
        done = max(progress.step - (origin or 0), 0)
    return replace(
        row,
        first_step=None if start is None else start + 1,
        last_step=None if start is None or steps is None else start + steps,
        step=None if start is None or done is None else start + done,
        step_offset=offset,
        tokens_trained=None if done is None else done * step_tokens,
        total_tokens=None if steps is None else steps * step_tokens,
    )


def _status(state: State) -> str:
    if state.succeeded:
        return DONE
    if state.waits_for and state.phase == "queued":
        return WAITING
    if state.phase != "running":
        return state.phase
    if state.stage in BEFORE_TRAINING:
        return PREPARING
    return EXPORTING if state.training_succeeded else TRAINING


def _install_again(programme: str, namespace: str) -> str:
    return f"`helm upgrade` installs it again, or `pilothouse delete {programme} -n {namespace}` ends the programme"


def _at_the_end(programme: str, current: str, state: State, rows: Mapping[str, PhaseState]) -> tuple[str, State]:
    """Every phase that has JobSets has succeeded."""
    gone = next((row for row in rows.values() if row.status == GONE), None)
    if not gone:
        return current, state
    advice = _install_again(programme, state.namespace)
    return gone.name, replace(
        state, phase="blocked", sentence=gone.sentence, cause=gone.cause, advice=advice, waiting_helps=False
    )


def _warnings(
    programme: str, current: str, state: State, states: Mapping[str, State], rows: Mapping[str, PhaseState]
) -> tuple[Notice, ...]:
    """The current phase's, and whatever is wrong with the others. They share one controller."""
    notices = list(state.warnings)
    for name, row in rows.items():
        if name == current:
            continue
        if row.status == GONE:
            found = [Notice(row.cause, row.sentence, _install_again(programme, state.namespace))]
        else:
            other = states[name]
            found = list(other.warnings)
            if other.phase == "failed":
                advice = f"`pilothouse diagnose {other.name} -n {other.namespace}` says more"
                found.append(Notice(PHASE_FAILED, other.sentence, advice))
            elif other.phase in ("blocked", "stuck") and other.cause != PHASE_FAILED:
                found.append(Notice(other.cause, other.sentence, other.advice or "see `pilothouse status`"))
        for notice in found:
            said = (state.cause, *(each.cause for each in notices))
            if notice.cause != CONTROLLER_DOWN or CONTROLLER_DOWN not in said:
                notices.append(replace(notice, summary=f"Phase {name}: {notice.summary}"))
    return tuple(notices)
