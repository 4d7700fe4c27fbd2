"""Following a run for as long as it lasts, which may be days."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from pilothouse.clients.kube import ApiError, Cluster, Unreachable
from pilothouse.clients.kube_kinds import JOBSET
from pilothouse.status.bad_nodes import bad_node
from pilothouse.status.changes import read_answer, refusal_in
from pilothouse.status.checkpoints import newest_save
from pilothouse.status.pods import STOPPED
from pilothouse.status.programme import explain_programme, progress_of, time_to_end
from pilothouse.status.progress import Progress, read_progress
from pilothouse.status.snapshot import (
    NoSuchRun,
    ProgrammeSnapshot,
    Snapshot,
    read_programme,
    read_release,
    read_snapshot,
    read_trained,
)
from pilothouse.status.state import State, explain
from pilothouse_pod.records.log_lines import CHANGE
from pilothouse_pod.spec.run import BESIDE_TRAINING

LOOK_EVERY_S = 5  # for what does not touch the JobSet: Kueue's messages, pods and steps
OUTAGE_S = 900.0  # an upgrade of a zonal GKE control plane takes several minutes
RETRY_S = 2.0
T = TypeVar("T")


class Outage:
    """Retries while the API server cannot be reached, which does not stop the run itself."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._since: float | None = None

    def over(self) -> None:
        self._since = None

    def retry(self, read: Callable[[], T]) -> T:
        """The result of `read`, which is tried again meanwhile."""
        while True:
            try:
                result = read()
            except (ApiError, Unreachable) as error:
                self.wait(error)
            else:
                self.over()
                return result

    def wait(self, error: ApiError | Unreachable) -> None:
        """Raises the error if it will not pass, or has lasted too long."""
        if isinstance(error, ApiError) and error.status < 500:
            raise error
        if self._since is None:
            self._since = time.monotonic()
            self._note(f"{error}; trying again for up to {OUTAGE_S / 60:g} minutes")
        if time.monotonic() - self._since >= OUTAGE_S:
            raise error
        time.sleep(RETRY_S)


def look(cluster: Cluster, snapshot: Snapshot) -> tuple[State, Progress]:
    """The run's state with what only its logs show: its progress, a node that keeps failing, and a change."""
    state = explain(snapshot)
    if state.phase in ("starting", "running", "restarting", "failed"):
        found = bad_node(cluster, snapshot, time.time())
        if found:
            node, advice = found
            if state.advice:
                advice += f"; {state.advice}"
            state = replace(state, bad_node=node, advice=advice, waiting_helps=None)
    answer = read_answer(cluster, snapshot) if state.phase in ("running", "restarting") else None
    if answer and answer.kind == CHANGE and state.cause in ("", *STOPPED):
        sentence = "Taking its new values: it saves, and starts again on the same nodes."
        state = replace(state, phase="restarting", sentence=sentence, cause="", waiting_helps=True)
    refusals = refusal_in(answer, snapshot)
    if refusals and snapshot.run:
        state = replace(state, warnings=(*refusals, *state.warnings))
        snapshot = replace(snapshot, run=replace(snapshot.run, steps=0))  # the log has the number in force
    return state, read_progress(cluster, snapshot, running=state.phase == "running", faults=state.restarts_counted)


def look_at_release(
    cluster: Cluster, release: Snapshot | ProgrammeSnapshot, trained: dict[str, Progress] | None = None
) -> tuple[State, Progress]:
    """As `look`, also for a programme. `trained` keeps how its phases ended, by UID, so that each log is read once."""
    if isinstance(release, Snapshot):
        return look(cluster, release)
    trained = {} if trained is None else trained
    looks = {}
    for name, snapshot in release.snapshots.items():
        state, progress = look(cluster, snapshot)
        if state.training_succeeded:
            uid = snapshot.jobset["metadata"]["uid"]
            if uid not in trained or trained[uid].log_problem:
                trained[uid] = read_progress(cluster, read_trained(cluster, snapshot), running=False)
            progress = trained[uid]
        looks[name] = state, progress
    whole = explain_programme(release, looks)
    progress = progress_of(whole, looks[whole.current_phase][1] if whole.current_phase in looks else Progress())
    return whole, replace(progress, time_to_end_s=time_to_end(whole, release, looks))


def paused_saves(release: Snapshot | ProgrammeSnapshot) -> dict[str, int]:
    """By run: the newest checkpoint's step, or 0, of those paused in their training. It lists their folders."""
    snapshots = [release] if isinstance(release, Snapshot) else release.snapshots.values()
    found = {}
    for snapshot in snapshots:
        state = explain(snapshot)
        if snapshot.run and state.phase == "paused" and state.stage not in BESIDE_TRAINING and not state.waits_for:
            found[snapshot.name] = newest_save(snapshot.run)
    return {name: step for name, step in found.items() if step is not None}


def watch(cluster: Cluster, name: str, note: Callable[[str], None]) -> Iterator[tuple[State, Progress]]:
    """The state of a run or a programme, every few seconds. It ends when that has finished, or is deleted."""
    snapshot, outage = read_release(cluster, name), Outage(note)
    read: Callable[[Cluster, str], Snapshot | ProgrammeSnapshot]
    read = read_snapshot if isinstance(snapshot, Snapshot) else read_programme
    chain = snapshot.chain
    trained: dict[str, Progress] = {}
    while snapshot.is_of(chain):
        chain = snapshot.chain  # a programme's phases may be replaced one by one
        state, progress = outage.retry(partial(look_at_release, cluster, snapshot, trained))
        yield state, progress
        if state.finished:
            return
        current = snapshot if isinstance(snapshot, Snapshot) else snapshot.current
        cluster.wait_for_change(JOBSET, current.jobset, LOOK_EVERY_S)
        try:
            snapshot = outage.retry(lambda: read(cluster, name))
        except NoSuchRun:
            return
