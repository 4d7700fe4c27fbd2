"""Following a run for as long as it lasts, which may be days."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from pilothouse.clients.kube import ApiError, Cluster, Unreachable
from pilothouse.clients.kube_kinds import JOBSET
from pilothouse.status.bad_nodes import bad_node
from pilothouse.status.changes import read_answer, refusal_in
from pilothouse.status.pods import STOPPED
from pilothouse.status.progress import Progress, read_progress
from pilothouse.status.snapshot import NoSuchRun, Snapshot, read_snapshot
from pilothouse.status.state import State, explain
from pilothouse_pod.records.log_lines import CHANGE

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
    return state, read_progress(cluster, snapshot, running=state.phase == "running")


def watch(cluster: Cluster, name: str, note: Callable[[str], None]) -> Iterator[tuple[State, Progress]]:
    """The run's state, every few seconds. It ends when the run has finished, or is deleted."""
    snapshot, outage = read_snapshot(cluster, name), Outage(note)
    chain = snapshot.chain
    while snapshot.is_of(chain):
        state, progress = look(cluster, snapshot)
        yield state, progress
        if state.finished:
            return
        cluster.wait_for_change(JOBSET, snapshot.jobset, LOOK_EVERY_S)
        try:
            snapshot = outage.retry(lambda: read_snapshot(cluster, name))
        except NoSuchRun:
            return
