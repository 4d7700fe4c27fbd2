"""Records loss spikes, and with resilience.onLossSpike=rollback ends an attempt in which one lasts."""

from collections.abc import Iterator

from pilothouse_pod.checkpoints.beginning import Beginning
from pilothouse_pod.checkpoints.journal import Entry
from pilothouse_pod.checkpoints.rollbacks import NEAR_STEPS
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats import incidents
from pilothouse_pod.formats.artifact_format import FAULT, Exit, Failure
from pilothouse_pod.formats.incidents import Incident
from pilothouse_pod.formats.ledger import Reading
from pilothouse_pod.formats.run import Span
from pilothouse_pod.logs.steps import CheckpointEvent
from pilothouse_pod.monitors.loss_range import LASTING, LossRange
from pilothouse_pod.monitors.monitor import Finding, Monitor, News
from pilothouse_pod.node.pod import Pod

_NOT_FINITE = "loss_not_finite"  # the trainer's own check


class SpikeMonitor(Monitor):
    def __init__(self, pod: Pod, now: float) -> None:
        self._run = pod.run
        self._begin(Beginning())

    def _begin(self, beginning: Beginning) -> None:
        self._beginning, self._range = beginning, LossRange(beginning.calm)
        self._step, self._replay = beginning.step, beginning.replay
        self._suspect: Span | None = None

    def hear(self, news: News) -> Iterator[Finding]:
        match news:
            case Beginning():
                self._begin(news)
            case Reading(step) if step > self._step and not self._suspect:
                yield from self._read(news)
            case CheckpointEvent("loaded", int(step)):
                self._step = max(self._step, step) if self._run.checkpoint.load_from else self._step
            case CheckpointEvent("saving", int(step)) if (
                self._run.checkpoint.folder and engine_of(self._run).checkpoints
            ):
                yield Entry("calm", step, calm=tuple(self._range.calm))
            case Exit(failure=failure) if failure and failure.cause == _NOT_FINITE:
                step = min(self._step + self._run.log_interval, self._run.steps or self._step + 1)
                yield Incident(incidents.LOSS_SPIKE, step, "the trainer stopped on a NaN in the loss or a gradient")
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
            yield Incident(incidents.LOSS_SPIKE, step, words)
        yield from self._judge_replay(step)
        if loss is not None and usual.high < LASTING:
            return
        if self._beginning.rollbacks_left > 0:
            self._suspect = self._since_calm(step)
            summary = f"The loss spiked in {self._suspect.words}, so the run goes back to a checkpoint from before."
            advice = "`pilothouse report` lists the rollbacks, and what came of each."
            yield Failure(cause=incidents.LOSS_SPIKE, kind=FAULT, summary=summary, evidence=words, advice=advice)
        elif loss is not None:
            self._range = LossRange()  # or nothing more would ever be told
            used_up = ", and resilience.maxRollbacks are used up" * bool(self._run.resilience.max_rollbacks)
            yield Incident(incidents.LOSS_SPIKE, step, f"the spike lasts{used_up}: {words}")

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
            yield Incident(incidents.HARDWARE_SUSPECT, replay.suspect.first, text)

    def _since_calm(self, step: int) -> Span:
        calm = self._range.calm
        return Span(min(calm[-1].step + 1 if calm else self._step + 1, step), step)

    def _order(self, suspect: Span, node: str = "") -> Iterator[Entry]:
        if self._beginning.rollbacks_left > 0:
            yield Entry("suspect", suspect=suspect, node=node)
