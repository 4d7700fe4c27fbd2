"""Deciding when a run has hung, from the steps and saves that any pod has seen. Times are monotonic seconds."""

from collections import deque
from collections.abc import Iterator

from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.artifact_format import FAULT, Failure
from pilothouse_pod.formats.run import Run
from pilothouse_pod.monitors.progress import Progress
from pilothouse_pod.node.pod import Pod

HANG = "hang"
STEP_FACTOR = 5
SAVE_FACTOR = 3


class Watchdog(Progress):
    def __init__(self, run: Run, now: float) -> None:
        super().__init__(run)
        self._last_at = now
        self._gaps: deque[float] = deque(maxlen=40)
        self._first_gap = 0.0
        self._saving: int | None = None  # the step being saved
        self._pruning: int | None = None  # the step just saved, until the next one
        self._longest_save = 0.0
        self._validated = 0

    def note(self, now: float, kind: str, step: int | None = None, total: int | None = None) -> None:
        gap, self._last_at = now - self._last_at, now
        if kind == "saving":
            self._saving = step or self.last_step or 0
        elif kind == "saved":
            self._saving, self._longest_save = None, max(self._longest_save, gap)
            self._pruning = (step or 0) if engine_of(self._run).prunes_after_saving else None
        elif kind == "validated":
            self._validated = step or 0
        elif kind == "step":
            if not self.stepped:
                self._first_gap = gap
            elif self._saving is None:
                self._gaps.append(gap)
            if step is None or step > (self._pruning or 0):
                self._pruning = None
            # The last pod's line for the step that is being saved can arrive after the first pod began to save.
            if step is not None and self._saving is not None and step > self._saving:
                self._saving = None
        super().note(now, kind, step, total)

    def allowance(self) -> tuple[float, str]:
        limits, interval = self._run.resilience, self._run.checkpoint.interval
        unlogged = 2 * (self._run.log_interval - 1) * limits.step_time_s
        if not self.stepped:
            return limits.startup_timeout_s + unlogged, "start-up (resilience.startupTimeout)"
        # Two pods print each step. Until a whole gap has been seen, it is known only to be shorter than start-up was.
        observed = max(STEP_FACTOR * max(self._gaps, default=0), self._first_gap if len(self._gaps) < 3 else 0)
        step = max(limits.step_timeout_s + unlogged, observed)
        what = "a step (resilience.stepTimeout)"
        if self._validating():
            # Megatron is silent meanwhile. A batch with no backward pass takes less than a step.
            step += self._run.validation.batches * max(self._gaps, default=limits.step_time_s)
            what = "a validation (resilience.stepTimeout, and a step's time for each batch)"
        # Our own trainers announce a save. Of the user's, we know only the interval that they gave.
        silent = not engine_of(self._run).built_in and "checkpoint.interval" in self._run.asked
        due = silent and (self.last_step or 1) % interval == 0
        if self._saving is not None or self._pruning is not None or self.finished or due:
            save = max(limits.save_timeout_s, SAVE_FACTOR * self._longest_save)
            return step + save, "a save (resilience.saveTimeout)"
        return step, what

    def _validating(self) -> bool:
        """Whether one may be due before the next step line. A pod that sees no step numbers cannot rule it out."""
        interval, step = self._run.validation.interval, self.last_step
        if not interval or step is None or self.finished:
            return bool(interval)
        return (step + self._run.log_interval - 1) // interval * interval >= max(step, self._validated + 1)

    def overdue(self, now: float, extra_s: float = 0) -> str | None:
        allowed, what = self.allowance()
        if now - self._last_at <= allowed + extra_s:
            return None
        after = "" if self.last_step is None else f" after step {self.last_step}"
        return f"no progress for {now - self._last_at:.0f} s{after}; {allowed:.0f} s are allowed for {what}"


class HangMonitor(Watchdog):
    def __init__(self, pod: Pod, now: float) -> None:
        super().__init__(pod.run, now)
        self._pod = pod

    def findings(self, now: float, connected: bool) -> Iterator[Failure]:
        pod = self._pod
        # Only the first pod sees saves. The last keeps watch too, a little later, in case the first is frozen whole.
        watches = pod.run.resilience.watchdog and pod.stage.trains and (pod.index == 0 or (pod.is_last and connected))
        if watches and (evidence := self.overdue(now, extra_s=10 if pod.index else 0)):
            yield hang(evidence)


def hang(evidence: str) -> Failure:
    advice = "Compare the ranks' stacks in each pod's files/stacks/ folder; the rank that differs is the one to blame."
    return Failure(cause=HANG, kind=FAULT, summary="Training hung.", evidence=evidence, advice=advice)
