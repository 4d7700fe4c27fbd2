"""Deciding when a run has hung, from the steps and saves that any pod has seen. Times are monotonic seconds."""

from collections import deque
from collections.abc import Iterator

from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.artifact_format import FAULT, Failure
from pilothouse_pod.spec.engines import engine_of, silent_save_interval
from pilothouse_pod.spec.run import Run
from pilothouse_pod.supervisor.monitors.monitor import Monitor, SharedProgress

HANG = "hang"
STEP_FACTOR = 5
SAVE_FACTOR = 3


class Watchdog(SharedProgress):
    def __init__(self, run: Run, now: float) -> None:
        super().__init__(run)
        self._last_at = now
        self._gaps: deque[float] = deque(maxlen=40)
        self._first_gap = 0.0
        self._saving: int | None = None  # the step being saved
        self._pruning: int | None = None  # the step just saved, until the next one
        self._scheduled = self._saved = 0  # the newest steps whose saves went into the background, and became final
        self._scheduled_at = self._longest_save = 0.0
        self._validated = 0
        self._profiled_until = 0

    def note(self, now: float, kind: str, step: int | None = None, total: int | None = None) -> None:
        gap, self._last_at = now - self._last_at, now
        if kind == "saving":
            self._saving = step or self.last_step or 0
        elif kind == "scheduled":
            self._saving, self._scheduled, self._scheduled_at = None, step or 0, now
        elif kind == "saved":
            took = now - self._scheduled_at if step == self._scheduled else gap
            self._saved, self._longest_save = step or 0, max(self._longest_save, took)
            if not step or step >= (self._saving or 0):  # otherwise it is the previous save, which this one waited for
                self._saving = None
            self._pruning = (step or 0) if engine_of(self._run).prunes_after_saving else None
        elif kind == "validated":
            self._validated = step or 0
        elif kind == "profiling":
            self._profiled_until = max(self._profiled_until, total or 0)
        elif kind == "step":
            if not self.stepped:
                self._first_gap = gap
            elif self._saving is None and not self._profiling:
                self._gaps.append(gap)
            if step is None or step > (self._pruning or 0):
                self._pruning = None
            # The last pod's line for the step that is being saved can arrive after the first pod began to save.
            if step is not None and self._saving is not None and step > self._saving:
                self._saving = None
        super().note(now, kind, step, total)

    def allowance(self) -> tuple[float, str]:
        """How long the run may now go without progress, and what it is thought to be doing."""
        limits, interval = self._run.resilience, silent_save_interval(self._run)
        unlogged = 2 * (self._run.log_interval - 1) * limits.step_time_s
        if not self.stepped:
            return limits.startup_timeout_s + unlogged, "start-up (resilience.startupTimeout)"
        # Two pods print each step, so the first gaps may be tiny. Until there are three, start-up's time is the bound.
        observed = max(STEP_FACTOR * max(self._gaps, default=0), self._first_gap if len(self._gaps) < 3 else 0)
        step = max(limits.step_timeout_s + unlogged, observed)
        what = "a step (resilience.stepTimeout)"
        if self._validating():
            # Megatron is silent meanwhile. A batch with no backward pass takes less than a step.
            step += self._run.validation.batches * max(self._gaps, default=limits.step_time_s)
            what = "a validation (resilience.stepTimeout, and a step's time for each batch)"
        save_due = interval and (self.last_step or 1) % interval == 0
        leaving = self.finished or self.stopped  # the trainer then waits for its last save
        if self._saving is not None or self._pruning is not None or leaving or save_due:
            return step + self._save_allowance, "a save (resilience.saveTimeout)"
        if self._profiling:
            return step + self._save_allowance, "a step and its trace (resilience.stepTimeout and .saveTimeout)"
        return step, what

    @property
    def _profiling(self) -> bool:
        return (self.last_step or 0) < self._profiled_until

    @property
    def _save_allowance(self) -> float:
        return max(self._run.resilience.save_timeout_s, SAVE_FACTOR * self._longest_save)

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


class HangMonitor(Watchdog, Monitor):
    def __init__(self, pod: Pod, now: float) -> None:
        super().__init__(pod.run, now)
        self._pod, self._warned_of = pod, 0

    def findings(self, now: float, connected: bool) -> Iterator[Failure | str]:
        pod = self._pod
        # Only the first pod sees saves. The last keeps watch too, a little later, in case the first is frozen whole.
        watches = pod.run.resilience.watchdog and pod.stage.trains and (pod.index == 0 or (pod.is_last and connected))
        evidence = self.overdue(now, extra_s=10 if pod.index else 0) if watches else None
        if evidence:
            yield hang(evidence)
        late = self._scheduled > self._saved and now - self._scheduled_at > self._save_allowance
        if late and pod.index == 0 and self._warned_of != self._scheduled:
            self._warned_of = self._scheduled  # the next save waits for this one, and is then a hang
            yield f"the background save of step {self._scheduled} is not complete after {self._save_allowance:.0f} s"


def hang(evidence: str) -> Failure:
    advice = "Compare the ranks' stacks in each pod's files/stacks/ folder; the one that differs is the likely cause."
    return Failure(cause=HANG, kind=FAULT, summary="Training hung.", evidence=evidence, advice=advice)
