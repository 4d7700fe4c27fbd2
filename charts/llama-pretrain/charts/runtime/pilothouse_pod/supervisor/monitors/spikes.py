"""Finds and records loss spikes, and with resilience.onLossSpike=rollback ends an attempt in which one lasts."""

import itertools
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
from pilothouse_pod.spec.run import Span
from pilothouse_pod.supervisor.monitors.monitor import Finding, Monitor, News
from pilothouse_pod.telemetry.steps import CheckpointEvent

WINDOW = 20  # readings
MARGIN = 8  # above the highest recent loss, in mean changes from one reading to the next
JOLT = 3  # times the highest recent gradient norm
LEAD = 5  # readings by which a jolt may come before the loss follows
LASTING = 10  # readings


class LossRange:
    """Harder data raises the loss too. So a high one counts only with a jolt of the gradient, or if it has doubled."""

    def __init__(self, calm: Iterable[Reading] = ()) -> None:
        self.calm = deque(calm, maxlen=WINDOW)
        self.high = 0  # readings of the spike under way
        self._jolted: list[Reading] = []

    @property
    def highest(self) -> float:
        return max((each.loss or 0.0 for each in self.calm), default=0.0)

    def add(self, reading: Reading) -> None:
        loss, known = reading.loss, len(self.calm) == WINDOW
        jolt = known and (bool(self._jolted) or reading.grad_norm > JOLT * max(r.grad_norm for r in self.calm) > 0)
        if loss is None or (known and (self.high or jolt or loss > 2 * self.highest) and loss > self._ceiling()):
            self.high, self._jolted = self.high + 1, []
        elif jolt and not self.high and len(self._jolted) < LEAD:
            self._jolted.append(reading)
        else:
            self.calm.extend((*self._jolted, reading))
            self.high, self._jolted = 0, []

    def _ceiling(self) -> float:
        losses = (each.loss or 0.0 for each in self.calm)
        return self.highest + MARGIN * statistics.fmean(abs(a - b) for a, b in itertools.pairwise(losses))


_NOT_FINITE = "loss_not_finite"  # the trainer's own check


class SpikeMonitor(Monitor):
    def __init__(self, pod: Pod, now: float) -> None:
        self._run = pod.run
        self._begin(ResumePoint())

    def _begin(self, beginning: ResumePoint) -> None:
        self._beginning, self._range = beginning, LossRange(beginning.calm)
        self._step, self._replay = beginning.step, beginning.replay
        self._suspect: Span | None = None

    def hear(self, news: News) -> Iterator[Finding]:
        match news:
            case ResumePoint():
                self._begin(news)
            case Reading(step) if step > self._step and not self._suspect:
                yield from self._read(news)
            case CheckpointEvent("loaded", int(step)):
                self._step = max(self._step, step) if self._run.checkpoint.load_from else self._step
            case CheckpointEvent("saving", int(step)) if (
                self._run.checkpoint.folder and engine_of(self._run).checkpoints
            ):
                yield JournalEntry("calm", step, calm=tuple(self._range.calm))
            case Exit(failure=failure) if failure and failure.cause == _NOT_FINITE:
                step = min(self._step + self._run.log_interval, self._run.steps or self._step + 1)
                yield Incident(log_lines.LOSS_SPIKE, step, "the trainer stopped on a NaN in the loss or a gradient")
                yield from self._order(self._suspect or self._since_calm(step), failure.node)
            case Exit(failure=failure) if failure and self._suspect:
                yield from self._order(self._suspect)

    def _read(self, reading: Reading) -> Iterator[Finding]:
        step, loss, usual = reading.step, reading.loss, self._range
        self._step = step
        usual.add(reading)
        words = "the loss is not a number"
        if loss is not None:
            words = f"the loss is {loss:.4g}, where it had been at most {usual.highest:.4g}"
            words += f", and the gradient norm is {reading.grad_norm:.4g}" * bool(reading.grad_norm)
        if usual.high == 1:
            yield Incident(log_lines.LOSS_SPIKE, step, words)
        yield from self._judge_replay(step)
        if loss is not None and usual.high < LASTING:
            return
        if self._beginning.rollbacks_left > 0:
            self._suspect = self._since_calm(step)
            summary = f"The loss spiked in {self._suspect.words}, so the run goes back to a checkpoint from before."
            advice = "`pilothouse report` lists the rollbacks, and what came of each."
            yield Failure(cause=log_lines.LOSS_SPIKE, kind=FAULT, summary=summary, evidence=words, advice=advice)
        elif loss is not None:
            self._range = LossRange()  # or nothing more would ever be told
            used_up = ", and resilience.maxRollbacks are used up" * bool(self._run.resilience.max_rollbacks)
            yield Incident(log_lines.LOSS_SPIKE, step, f"the spike lasts{used_up}: {words}")

    def _judge_replay(self, step: int) -> Iterator[Incident]:
        if not (replay := self._replay) or step < replay.suspect.first - NEAR_STEPS:
            return
        if self._range.high:
            self._replay = None
        elif step >= min(replay.suspect.last + NEAR_STEPS, self._run.steps):
            self._replay = None
            where = f"; it showed first on node {replay.node}" * bool(replay.node)
            text = (
                f"the spike of {replay.suspect.words} did not come again in the replay, so hardware is suspect{where}"
            )
            yield Incident(log_lines.HARDWARE_SUSPECT, replay.suspect.first, text)

    def _since_calm(self, step: int) -> Span:
        calm = self._range.calm
        return Span(min(calm[-1].step + 1 if calm else self._step + 1, step), step)

    def _order(self, suspect: Span, node: str = "") -> Iterator[JournalEntry]:
        if self._beginning.rollbacks_left > 0:
            yield JournalEntry("suspect", suspect=suspect, node=node)
