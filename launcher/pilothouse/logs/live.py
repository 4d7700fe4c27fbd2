"""`pilothouse logs` for a release: one pod's output across restarts and stages, from the bucket once it is gone."""

import dataclasses
import re
from collections.abc import Iterator

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Cluster, Unreachable
from pilothouse.clients.kube_kinds import Object, condition, dig, label, name_of
from pilothouse.clients.programme_folder import check_phase
from pilothouse.clients.run_folder import RunFolder
from pilothouse.errors import InputError, PilothouseError
from pilothouse.logs.stored import Line, LogRequest, NoLog, Note, check_index, check_stage, folder_lines
from pilothouse.status import jobsets, phases, pods, scoring, snapshot
from pilothouse.status.state import State, explain
from pilothouse.status.watching import Outage
from pilothouse.values.requirements import PodSet
from pilothouse_pod.records import backlog, scores
from pilothouse_pod.records.chain import is_gated

POLL_S = 2
_MAX_LINES_PER_SECOND = 5000  # more than a trainer prints in a second
_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d) ")


class Cursor:
    """How far a pod's log has been shown. The kubelet resumes a log only at a whole second, so it repeats lines."""

    def __init__(self) -> None:
        self.since = ""
        self._shown_in_second = 0

    def new_lines(self, raw_lines: Iterator[bytes]) -> Iterator[Line]:
        resumed_at, skip = self.since, self._shown_in_second
        for raw in raw_lines:
            text = raw.decode(errors="replace").rstrip("\r")
            stamp = _STAMP.match(text)
            if not stamp:  # a message from the kubelet itself
                yield "", text
                continue
            second = stamp[1] + stamp[3]
            if second < resumed_at:
                continue
            if second == resumed_at and skip:
                skip -= 1
                continue
            if second >= self.since:
                self._shown_in_second = self._shown_in_second + 1 if second == self.since else 1
                self.since = second
            yield stamp[0][:-1], text[stamp.end() :]


def release_lines(cluster: Cluster, name: str, wanted: LogRequest, note: Note, phase: str = "") -> Iterator[Line]:
    """For a programme, those of that phase, or else of the current one. Raises NoSuchRun."""
    chains = snapshot.read_phase_chains(cluster, name)
    check_phase(phase, name, chains)
    if chains and not phase:
        return _programme_lines(cluster, name, chains, wanted, note)
    return _run_lines(cluster, f"{name}-{phase}" if phase else name, wanted, note)


def _programme_lines(
    cluster: Cluster, name: str, chains: phases.Chains, wanted: LogRequest, note: Note
) -> Iterator[Line]:
    """Following goes on with the next phase, once one has ended."""
    shown = set()
    while chains and (phase := phases.current_phase(chains)) not in shown:
        shown.add(phase)
        note(f"phase {phase}; --phase shows another")
        yield from _run_lines(cluster, f"{name}-{phase}", wanted, note)
        if not wanted.follow or wanted.stage or wanted.attempt:
            return
        chains = Outage(note).retry(lambda: snapshot.read_phase_chains(cluster, name))
        wanted = dataclasses.replace(wanted, tail=None)


def _run_lines(cluster: Cluster, name: str, wanted: LogRequest, note: Note) -> Iterator[Line]:
    chain = snapshot.read_chain(cluster, name)
    if wanted.stage == backlog.STAGE and not jobsets.jobset_of(chain, backlog.STAGE):
        return _scoring_lines(cluster, chain[0], wanted, note)
    reader = _Reader(cluster, chain, wanted, note)
    if wanted.attempt:
        return reader.from_bucket("the cluster keeps no earlier attempts")
    return reader.follow() if wanted.follow else reader.once()


def _scoring_lines(cluster: Cluster, jobset: Object, wanted: LogRequest, note: Note) -> Iterator[Line]:
    """Of the newest Job that scores the run. Following ends with that Job."""
    name = jobsets.release_of(jobset)
    stored = f"each step's log is in {snapshot.artifacts_of(jobset)}/{scores.FOLDER}"
    if wanted.node or wanted.attempt:
        raise InputError(f"--stage {backlog.STAGE} has one pod, so leave out --node and --attempt; {stored}")
    pod = scoring.read_job(cluster, name)[1]
    if not pod or not pods.container_to_read(pod):
        found = scoring.read_scorings(cluster, [name])
        why = "; ".join(filter(None, (found[0].sentence, found[0].problem))) if found else "it has no benchmarks"
        raise NoLog(f"no pod is scoring {name}: {why}")
    note(f"reading pod {pods.place_of(pod)}; {stored}")
    lines = cluster.log(name_of(pod), pods.container_to_read(pod), tail=wanted.tail, follow=wanted.follow)
    yield from Cursor().new_lines(lines)


class _Reader:
    def __init__(self, cluster: Cluster, chain: list[Object], wanted: LogRequest, note: Note) -> None:
        self.cluster, self.chain, self.wanted, self.note = cluster, chain, wanted, note
        self.name = jobsets.release_of(chain[0])
        self.run = snapshot.read_run(cluster, self.name)
        self.cursors: dict[str, Cursor] = {}  # by pod UID
        self.read_to_end: set[str] = set()  # the UIDs of pods that have ended, and whose whole log has been shown
        self.last_note = ""
        check_stage(wanted.stage, [stage.name for stage in jobsets.stages_of(chain)])
        self.stage = self._first_stage()  # the one being read
        check_index(wanted.index, self.stage.name, self.stage.count)

    def _first_stage(self) -> PodSet:
        stages = jobsets.stages_of(self.chain)
        if self.wanted.stage:
            return next(stage for stage in stages if stage.name == self.wanted.stage)
        for stage in stages:
            if self._names_pod_of(stage):
                return stage
        current = jobsets.current_stage(jobsets.current_jobset(self.chain))
        return jobsets.training_stage(self.chain) if (self.wanted.index or 0) >= current.count else current

    def _next_stage(self) -> PodSet | None:
        """The one to follow now, if this one has succeeded."""
        if self.wanted.stage or not jobsets.has_succeeded(self.chain, self.stage.name):
            return None
        stages = jobsets.stages_of(self.chain)
        later = stages[[stage.name for stage in stages].index(self.stage.name) + 1 :]
        return next((stage for stage in later if (self.wanted.index or 0) < stage.count), None)

    def _names_pod_of(self, stage: PodSet) -> bool:
        jobset = jobsets.jobset_of(self.chain, stage.name)
        return jobset is not None and self.wanted.node.startswith(f"{name_of(jobset)}-{stage.name}-")

    def _pods(self, labels: str = "", fields: str = "") -> list[Object]:
        jobset = jobsets.jobset_of(self.chain, self.stage.name)
        if not jobset:  # it was deleted while we followed it
            return []
        selector = f"{snapshot.JOBSET_NAME}={name_of(jobset)},{snapshot.STAGE}={self.stage.name}"
        if labels:
            selector += f",{labels}"
        found = self.cluster.items(kinds.POD, labels=selector, fields=fields)
        return [pod for pod in found if snapshot.belongs_to(jobset, pod)]

    def _pod(self) -> Object | None:
        node, index = self.wanted.node, self.wanted.index
        if node and index is None:
            field = "metadata.name" if self._names_pod_of(self.stage) else "spec.nodeName"
            return snapshot.newest(self._pods(fields=f"{field}={node}"))
        index = snapshot.printer_index(self.run, self.stage.count) if index is None else index
        return snapshot.newest(self._pods(f"{snapshot.INDEX}={index}"))

    def _read(self, pod: Object, follow: bool = False) -> Iterator[Line]:
        uid, container = pod["metadata"]["uid"], pods.container_to_read(pod)
        if uid not in self.cursors:
            text = f"reading pod {pods.place_of(pod)}"
            if container != pods.main_container(pod):
                text += f", container {container}"
            restart = label(pod, snapshot.ATTEMPT).lstrip("0")
            if restart:
                text += f", restart {restart}"
            self.note(text)
        cursor = self.cursors.setdefault(uid, Cursor())
        tail = self.wanted.tail if len(self.cursors) == 1 and not cursor.since else None
        if tail is not None and follow:
            # A tail can begin in the middle of a second, and the cursor must have counted all of that second.
            lines = list(cursor.new_lines(self.cluster.log(name_of(pod), container, tail=tail + _MAX_LINES_PER_SECOND)))
            yield from lines[len(lines) - min(tail, len(lines)) :]
            tail = None
        yield from cursor.new_lines(
            self.cluster.log(name_of(pod), container, tail=tail, since=cursor.since, follow=follow)
        )

    def once(self) -> Iterator[Line]:
        pod, shown = None, False
        try:
            pod = self._pod()
            if not pod or not pods.container_to_read(pod):
                raise NoLog(f"pod {name_of(pod)} has not started" if pod else "there is no such pod on the cluster")
            for line in self._read(pod):
                shown = True
                yield line
        except (NoLog, ApiError, Unreachable) as error:
            if shown:
                raise
            yield from self._fall_back(str(error))

    def _fall_back(self, why: str) -> Iterator[Line]:
        now = snapshot.read_snapshot(self.cluster, self.name)
        state = explain(now)
        if self._has_not_started(now, state):
            if not now.earlier and not self.wanted.stage:
                raise NoLog(f"{self.name} has no logs yet. {state.sentence}")
            if self.wanted.stage or self.wanted.node:
                raise NoLog(f"stage {self.stage.name} of {self.name} has not started. {state.sentence}")
            self.stage = jobsets.current_stage(now.earlier[-1])
            self.wanted = dataclasses.replace(self.wanted, stage=self.stage.name)
            self.note(f"{state.sentence} Showing stage {self.stage.name}, which has ended")
            yield from self.once()
            return
        try:
            yield from self.from_bucket(why)
        except PilothouseError as error:
            # When a Job fails, its other pods are deleted and the one that failed stays.
            failed = snapshot.newest([pod for pod in now.pods if dig(pod, "status", "phase") == "Failed"])
            if self.wanted.node or not failed or label(failed, snapshot.STAGE) != self.stage.name:
                raise NoLog(f"no log of {self.name}: {error}. {state.sentence}") from error
            self.note(f"{error}; showing the pod that failed")
            yield from self._read(failed)

    def _has_not_started(self, now: snapshot.Snapshot, state: State) -> bool:
        jobset = jobsets.jobset_of(now.chain, self.stage.name)
        if jobset is not now.jobset:
            return jobset in now.later
        admitted = any(condition(now.workload, "Admitted", status) for status in ("True", "False"))
        return is_gated(now.jobset) or bool(state.phase in ("queued", "blocked") and now.workload and not admitted)

    def from_bucket(self, why: str) -> Iterator[Line]:
        location = snapshot.artifacts_of(self.chain[0])
        if not location.startswith("gs://"):
            kept = f"its artifacts are in {location}, on a volume" if location else "the run has no artifacts.bucket"
            raise NoLog(f"{why}, and {kept}")
        try:
            folder = RunFolder.open(location)
        except PilothouseError as error:
            raise NoLog(f"{why}, and {error}") from error
        newest = folder.start(folder.starts[-1]) if folder.starts else None
        if not folder.starts or (newest and newest.jobset_uid and not jobsets.has_written(self.chain, newest)):
            raise NoLog(f"{why}, and {location} has no log of this release")
        self.note(f"{why}; reading the bucket")
        stage = self.stage.name if self.wanted.node and not self.wanted.attempt else self.wanted.stage
        yield from folder_lines(folder, dataclasses.replace(self.wanted, stage=stage, follow=False), self.note)

    def follow(self) -> Iterator[Line]:
        outage = Outage(self.note)
        while True:
            try:
                # Whether the run and the pod have ended is read before the log, so that no last line is missed.
                now = snapshot.read_snapshot(self.cluster, self.name)
                if not now.is_of(self.chain):
                    raise snapshot.NoSuchRun(self.name, self.cluster.namespace)
                self.chain, state = now.chain, explain(now)
                following = self._next_stage()
                ended = state.finished or jobsets.has_succeeded(self.chain, self.wanted.stage)
                if ended and not self.cursors:
                    yield from self.once()
                    return
                pod = self._pod()
                if pod and pods.container_to_read(pod) and pod["metadata"]["uid"] not in self.read_to_end:
                    yield from self._read_until_cut(pod, follow=not ended and not following)
                elif not ended and not following:
                    self._note_once(state.sentence)
                if following:  # one stage at a time, so that a short one is not missed
                    self.stage = following
                    continue
                if ended:
                    self.note(state.sentence)
                    return
                outage.over()
                self.cluster.wait_for_change(kinds.JOBSET, now.jobset, POLL_S)
            except snapshot.NoSuchRun:
                self.note(f"{self.name} was deleted")
                return
            except (ApiError, Unreachable) as error:
                outage.wait(error)

    def _read_until_cut(self, pod: Object, *, follow: bool) -> Iterator[Line]:
        try:
            yield from self._read(pod, follow)
        except (ApiError, Unreachable) as error:
            if isinstance(error, ApiError) and error.status in (401, 403):
                raise
            # The pod or its node has gone, or the connection was cut. The next snapshot shows which.
            self._note_once(f"the log was cut off: {error}")
        else:
            if dig(pod, "status", "phase") in ("Succeeded", "Failed"):
                self.read_to_end.add(pod["metadata"]["uid"])

    def _note_once(self, text: str) -> None:
        if text != self.last_note:
            self.last_note = text
            self.note(text)
