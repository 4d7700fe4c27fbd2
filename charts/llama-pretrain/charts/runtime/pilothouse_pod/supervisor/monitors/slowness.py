"""Records stalls and slowdowns, and the GPUs that NVRx calls slow. It never ends an attempt."""

from collections.abc import Iterator

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.artifact_format import Exit
from pilothouse_pod.records.log_lines import STRAGGLER, Incident
from pilothouse_pod.spec.engines import has_silent_work
from pilothouse_pod.supervisor.monitors.monitor import Finding, Monitor, MonitorEvent
from pilothouse_pod.telemetry.pace import Pace
from pilothouse_pod.telemetry.steps import Stragglers

_MAX_RANKS_NAMED = 8


class PaceMonitor(Monitor):
    """It times the step lines' arrival, since the trainers' own timers leave out some of the time between steps."""

    def __init__(self, pod: Pod, now: float) -> None:
        self._pod, self._pace, self._stored_s = pod, Pace(), 0.0
        self._step, self._at = 0, now
        self._other_work = True  # since the last step
        self._in_background = 0  # the step whose save is being written
        self._profiled_until = -1
        self._found: list[Finding] = []
        self._stragglers: dict[str, Stragglers] = {}

    def note(self, now: float, kind: str, step: int | None, total: int | None) -> None:
        if self._pod.index:
            return
        if kind != "step":
            self._other_work = True
            if kind == "profiling":
                self._profiled_until = max(self._profiled_until, total or 0)
            elif kind == "scheduled":
                self._in_background = step or 0
            elif kind == "saved" and (step or 0) >= self._in_background:
                self._in_background = 0
        elif step is not None and step != self._step:
            busy = self._other_work or self._step <= self._profiled_until
            busy |= has_silent_work(self._pod.run, self._step, step)
            if step > self._step and now > self._at and not busy:
                found = self._pace.add(now - self._at, step - self._step, burdened=bool(self._in_background))
                if found:
                    incident_kind, text = found
                    self._found.append(Incident(incident_kind, step, text))
            self._step, self._at, self._other_work = step, now, False

    def on_event(self, event: MonitorEvent) -> Iterator[Finding]:
        if isinstance(event, Exit):
            yield from self._found
        elif isinstance(event, ResumePoint):
            self._pace, self._stored_s = Pace(event.step_s), event.step_s
        elif isinstance(event, Stragglers) and event != self._stragglers.get(event.against):
            self._stragglers[event.against] = event
            per_pod, ranks = self._pod.stage.gpus_per_node, event.ranks[:_MAX_RANKS_NAMED]
            named = ", ".join(f"rank {rank} (pod {rank // per_pod}, host {host})" for rank, host in ranks)
            if len(event.ranks) > _MAX_RANKS_NAMED:
                named += f" and {len(event.ranks) - _MAX_RANKS_NAMED} more"
            yield Incident(STRAGGLER, self._step, f"NVRx finds these GPUs slower than {event.against}: {named}")

    def findings(self, now: float, connected: bool) -> Iterator[Finding]:
        found, self._found = self._found, []
        yield from found
        if self._pace.baseline_s != self._stored_s and self._pod.run.checkpoint.folder:
            self._stored_s = self._pace.baseline_s
            yield JournalEntry("pace", seconds=self._stored_s)
