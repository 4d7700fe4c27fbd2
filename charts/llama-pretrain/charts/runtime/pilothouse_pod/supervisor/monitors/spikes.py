"""Finds and records loss spikes, and with resilience.onLossSpike=rollback ends an attempt in which one lasts."""

import itertools
import shlex
import statistics
from collections import deque
from collections.abc import Iterable, Iterator

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.checkpoints.rollbacks import NEAR_STEPS
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import log_lines
from pilothouse_pod.records.artifact_format import FAULT, Exit, Failure
from pilothouse_pod.records.checkpoint_records import Reading
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import STREAM, Span
from pilothouse_pod.supervisor.monitors.monitor import Finding, Monitor, MonitorEvent
from pilothouse_pod.telemetry.steps import CheckpointEvent

WINDOW = 20  # readings that define the normal range
MARGIN = 8  # a spike is this far above the highest recent loss, in mean changes from one reading to the next
GRADIENT_JUMP = 3  # times the highest recent gradient norm
LEAD = 5  # readings by which the gradient's jump may come before the loss rises
LASTING = 10  # readings after which a spike is taken to last
_NOT_FINITE = "loss_not_finite"  # the cause when the trainer's own check stops it


class LossRange:
    """Harder data raises the loss too, so a high loss is a spike only if the gradient jumped, or the loss doubled."""

    def __init__(self, calm: Iterable[Reading] = ()) -> None:
        self.calm = deque(calm, maxlen=WINDOW)  # the recent normal readings
        self.spike_length = 0  # in readings
        self._since_jump: list[Reading] = []  # held back until it is clear whether the loss follows

    @property
    def highest(self) -> float:
        return max((each.loss or 0.0 for each in self.calm), default=0.0)

    def add(self, reading: Reading) -> None:
        jumped = self._gradient_jumped(reading)
        if self._is_spike(reading.loss, jumped):
            self.spike_length += 1
            self._since_jump = []
        elif jumped and not self.spike_length and len(self._since_jump) < LEAD:
            self._since_jump.append(reading)
        else:
            self.calm.extend((*self._since_jump, reading))
            self.spike_length, self._since_jump = 0, []

    def _gradient_jumped(self, reading: Reading) -> bool:
        """In this reading, or in one just before."""
        if len(self.calm) < WINDOW:
            return False
        usual = max(each.grad_norm for each in self.calm)
        return bool(self._since_jump) or (usual > 0 and reading.grad_norm > GRADIENT_JUMP * usual)

    def _is_spike(self, loss: float | None, jumped: bool) -> bool:
        if loss is None:
            return True
        if len(self.calm) < WINDOW or not (self.spike_length or jumped or loss > 2 * self.highest):
            return False
        losses = (each.loss or 0.0 for each in self.calm)
        return loss > self.highest + MARGIN * statistics.fmean(abs(a - b) for a, b in itertools.pairwise(losses))


class SpikeMonitor(Monitor):
    def __init__(self, pod: Pod, now: float) -> None:
        self._run = pod.run
        self._begin(ResumePoint())

    def _begin(self, point: ResumePoint) -> None:
        self._resume_point, self._range = point, LossRange(point.calm)
        self._step, self._replay = point.step, point.replay
        self._suspect: Span | None = None

    def on_event(self, event: MonitorEvent) -> Iterator[Finding]:
        match event:
            case ResumePoint():
                self._begin(event)
            case Reading(step) if step > self._step and not self._suspect:
                yield from self._read(event)
            case CheckpointEvent("loaded", int(step)):
                if self._run.checkpoint.load_from:
                    self._step = max(self._step, step)
            case CheckpointEvent("saving", int(step)):
                if self._run.checkpoint.folder and engine_of(self._run).checkpoints:
                    yield JournalEntry("calm", step, calm=tuple(self._range.calm))
            case Exit(failure=failure) if failure and failure.cause == _NOT_FINITE:
                step = min(self._step + self._run.log_interval, self._run.steps or self._step + 1)
                yield Incident(
                    log_lines.LOSS_SPIKE,
                    step,
                    f"the trainer stopped on a NaN in the loss or a gradient{self._where_to_look(step)}",
                )
                yield from self._request_rollback(self._suspect or self._since_calm(step), failure.node)
            case Exit(failure=failure) if failure and self._suspect:
                yield from self._request_rollback(self._suspect)

    def _read(self, reading: Reading) -> Iterator[Finding]:
        step, loss, usual = reading.step, reading.loss, self._range
        self._step = step
        usual.add(reading)
        words = "the loss is not a number"
        if loss is not None:
            words = f"the loss is {loss:.4g}, where it had been at most {usual.highest:.4g}"
            if reading.grad_norm:
                words += f", and the gradient norm is {reading.grad_norm:.4g}"
        if usual.spike_length == 1:
            yield Incident(log_lines.LOSS_SPIKE, step, words + self._where_to_look(step))
        yield from self._check_replay(step)
        if loss is not None and usual.spike_length < LASTING:
            return
        if self._resume_point.rollbacks_left > 0:
            self._suspect = self._since_calm(step)
            summary = f"The loss spiked in {self._suspect.words}, so the run goes back to an earlier checkpoint."
            advice = "`pilothouse report` lists the rollbacks, and what came of each."
            yield Failure(cause=log_lines.LOSS_SPIKE, kind=FAULT, summary=summary, evidence=words, advice=advice)
        elif loss is not None:
            self._range = LossRange()  # this is the new normal, or no later spike would be reported
            used_up = ", and resilience.maxRollbacks are used up" if self._run.resilience.max_rollbacks else ""
            yield Incident(log_lines.LOSS_SPIKE, step, f"the spike has not ended{used_up}: {words}")

    def _where_to_look(self, step: int) -> str:
        run = self._run
        command = f"pilothouse data {shlex.quote(run.artifacts.folder) if run.embedded else run.name} --step {step}"
        return f"; `{command}` shows the step's documents" if run.data.order == STREAM else ""

    def _check_replay(self, step: int) -> Iterator[Incident]:
        replay = self._replay
        if not replay or step < replay.suspect.first - NEAR_STEPS:
            return
        if self._range.spike_length:
            self._replay = None
        elif step >= min(replay.suspect.last + NEAR_STEPS, self._run.steps):
            self._replay = None
            where = f"; it showed first on node {replay.node}" if replay.node else ""
            text = (
                f"the spike of {replay.suspect.words} did not come again in the replay, so hardware is suspect{where}"
            )
            yield Incident(log_lines.HARDWARE_SUSPECT, replay.suspect.first, text)

    def _since_calm(self, step: int) -> Span:
        calm = self._range.calm
        return Span(min(calm[-1].step + 1 if calm else self._step + 1, step), step)

    def _request_rollback(self, suspect: Span, node: str = "") -> Iterator[JournalEntry]:
        if self._resume_point.rollbacks_left > 0:
            yield JournalEntry("suspect", suspect=suspect, node=node)
