"""The release's progress, for alerts and metrics: this attempt's steps and saves, added to those of earlier ones."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.checkpoint_records import Counters, Reading
from pilothouse_pod.records.exit_codes import INTERRUPTED
from pilothouse_pod.supervisor.monitors.monitor import Finding, Monitor, MonitorEvent
from pilothouse_pod.telemetry import metrics, throughput

RECENT_STEPS = 20
# Each metric's name, after pilothouse_, and its help text.
METRICS = {
    "step": "The newest step.",
    "planned_steps": "The step at which the run ends.",
    "loss": "The loss of the newest step.",
    "grad_norm": "The gradient norm of the newest step.",
    "step_seconds": f"The median time of the last {RECENT_STEPS} steps.",
    "tokens_per_second_per_gpu": "The throughput at the median step time.",
    "mfu_ratio": "Model FLOPs over the GPUs' dense peak.",
    "remaining_seconds": "The time that the remaining steps need.",
    "attempt_age_seconds": "The time since pod 0 started.",
    "last_step_age_seconds": "The time since the newest step, of any attempt, without pauses.",
    "last_checkpoint_step": "The step of the newest complete checkpoint.",
    "last_checkpoint_age_seconds": "The time since this release last completed a checkpoint, without pauses.",
    "checkpoint_interval_seconds": "The planned time between checkpoints. 0 if the run saves none.",
    "restarts_total": "Restarts of the release, whether or not they count towards its limit.",
    "goodput_ratio": "The share of the release's wall time, without pauses, spent in steps that were kept.",
}


class RunProgress(Monitor):
    """A monitor that only counts. Other threads read it, and set `before` from the artifact folder."""

    def __init__(self, pod: Pod, now: float) -> None:
        self.before = Counters()  # of all earlier attempts
        self._pod = pod
        self._unix_offset_s = pod.started_at - now
        self._own = Counters()
        self._total_steps = pod.run.steps
        self._reading: Reading | None = None
        self._step_times: deque[float] = deque(maxlen=RECENT_STEPS)

    @property
    def stepped(self) -> bool:
        return bool(self._own.step_at)

    @property
    def follows_pause(self) -> bool:
        return self.before.code == INTERRUPTED and self._pod.last_pause not in (0, self.before.last_pause)

    def note(self, now: float, kind: str, step: int | None, total: int | None) -> None:
        at = now + self._unix_offset_s
        if kind == "saved":
            self._own = replace(self._own, saved_step=step, saved_at=at)
        elif kind == "step" and step is not None and (step != self._own.step or not self.stepped):
            self._total_steps = self._total_steps or total or 0
            self._count_step(step, at)

    def _count_step(self, step: int, at: float) -> None:
        own = self._own
        new_steps = max(step - (own.step or 0), 0) if self.stepped else 0
        trainer_times_steps = self._reading and self._reading.seconds  # its timer is better than ours
        if new_steps and not trainer_times_steps:
            self._step_times.append((at - own.step_at) / new_steps)
        timed = new_steps if self._step_times else 0
        timed_s = own.timed_s + timed * (self._speed().step_time_s or 0)
        self._own = replace(own, step=step, step_at=at, timed_steps=own.timed_steps + timed, timed_s=timed_s)
        self._update_first_step(step)

    def on_event(self, event: MonitorEvent) -> Iterable[Finding]:
        if isinstance(event, ResumePoint) and event.step:
            self._own = replace(self._own, step=event.step, saved_step=event.step)
        elif isinstance(event, Reading):
            self._reading = event
            if event.seconds > 0:
                self._step_times.append(event.seconds)
            self._update_first_step(event.step)
        return ()

    def _update_first_step(self, step: int) -> None:
        first = max(step - self._pod.run.log_interval, 0)
        if self._own.first_step is None or first < self._own.first_step:
            self._own = replace(self._own, first_step=first)

    def _speed(self) -> throughput.Speed:
        return throughput.speed(self._pod.run, [seconds for seconds in self._step_times.copy() if seconds > 0])

    def counters(self) -> Counters:
        """Of the whole release. The last step and save do not age in a pause, or a resume would set off alerts."""
        pod, own, before = self._pod, self._own, self.before
        restarts, free_restarts, paused_s = before.restarts, before.free_restarts, 0.0
        if self.follows_pause:
            paused_s = max(pod.started_at - pod.last_pause, 0)
        else:
            restarts += max(pod.restart_attempt - before.attempt, 1 if before.release else 0)
        if before.code == INTERRUPTED and pod.restart_attempt > before.attempt:
            free_restarts += 1
        return Counters(
            release=pod.jobset_uid,
            began_at=before.began_at or pod.started_at,
            attempt=pod.restart_attempt,
            restarts=restarts,
            free_restarts=free_restarts,
            last_pause=pod.last_pause,
            paused_s=before.paused_s + paused_s,
            nodes=() if self.follows_pause else before.nodes,
            first_step=own.first_step if before.first_step is None else before.first_step,
            step=before.step if own.step is None else own.step,
            step_at=own.step_at or (before.step_at and before.step_at + paused_s),
            timed_steps=before.timed_steps + own.timed_steps,
            timed_s=before.timed_s + own.timed_s,
            saved_step=own.saved_step or before.saved_step,
            saved_at=own.saved_at or (before.saved_at and before.saved_at + paused_s),
        )

    def samples(self, now: float) -> dict[str, float | None]:
        """The value of each of `METRICS`, or None if it is unknown. `now` is Unix time."""
        run, counters, speed, reading = self._pod.run, self.counters(), self._speed(), self._reading
        step_s = counters.timed_s / counters.timed_steps if counters.timed_steps else speed.step_time_s
        steps_kept = max((counters.step or 0) - (counters.first_step or 0), 0)
        steps_left = max(self._total_steps - (counters.step or 0), 0)
        save_interval = run.checkpoint.interval if run.checkpoint.folder else 0
        wall_s = max(now - counters.began_at - counters.paused_s, 1e-3)
        loss = grad_norm = None
        if reading:
            loss = math.nan if reading.loss is None else reading.loss
            grad_norm = reading.grad_norm or None
        return {
            "step": counters.step,
            "planned_steps": self._total_steps or None,
            "loss": loss,
            "grad_norm": grad_norm,
            "step_seconds": speed.step_time_s,
            "tokens_per_second_per_gpu": speed.tokens_per_s_per_gpu,
            "mfu_ratio": speed.mfu,
            "remaining_seconds": steps_left * step_s if step_s and self._total_steps else None,
            "attempt_age_seconds": now - self._pod.started_at,
            "last_step_age_seconds": max(now - counters.step_at, 0) if counters.step_at else None,
            "last_checkpoint_step": counters.saved_step,
            "last_checkpoint_age_seconds": max(now - counters.saved_at, 0) if counters.saved_at else None,
            "checkpoint_interval_seconds": save_interval * run.resilience.step_time_s,
            "restarts_total": counters.restarts,
            "goodput_ratio": min(steps_kept * step_s / wall_s, 1) if step_s else None,
        }

    def exposition(self, now: float) -> bytes:
        """The text for /metrics. What is unknown is left out."""
        labels = {"run": self._pod.run.name}
        families = [
            metrics.family(f"pilothouse_{name}", METRICS[name], [(labels, value)])
            for name, value in self.samples(now).items()
            if value is not None
        ]
        return "".join(families).encode()
