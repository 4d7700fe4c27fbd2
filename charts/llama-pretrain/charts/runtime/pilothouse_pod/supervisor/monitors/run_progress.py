"""How the release stands: this attempt's steps and saves, on top of the tally of those before."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.checkpoint_records import Counters, Reading
from pilothouse_pod.records.exit_codes import INTERRUPTED
from pilothouse_pod.supervisor.monitors.monitor import Finding, Monitor, News
from pilothouse_pod.telemetry import throughput

RECENT_STEPS = 20


class RunProgress(Monitor):
    """It finds nothing. Other threads read it, and `before` is set once it has been read from the artifact folder."""

    def __init__(self, pod: Pod, now: float) -> None:
        self.before = Counters()
        self._pod, self._to_unix = pod, pod.started_at - now
        self._own, self._total = Counters(), pod.run.steps
        self._reading: Reading | None = None
        self._times: deque[float] = deque(maxlen=RECENT_STEPS)

    @property
    def stepped(self) -> bool:
        return bool(self._own.step_at)

    def note(self, now: float, kind: str, step: int | None, total: int | None) -> None:
        own, at = self._own, now + self._to_unix
        if kind == "saved":
            self._own = replace(own, saved_step=step, saved_at=at)
        elif kind == "step" and step is not None and (step != own.step or not self.stepped):
            self._total = self._total or total or 0
            steps = step - (own.step or 0) if self.stepped else 0
            if steps > 0 and not (self._reading and self._reading.seconds):  # the trainer's own timer is better
                self._times.append((at - own.step_at) / steps)
            timed = max(steps, 0) * bool(self._times)
            timed_s = own.timed_s + timed * (self._speed().step_time_s or 0)
            self._own = replace(own, step=step, step_at=at, timed_steps=own.timed_steps + timed, timed_s=timed_s)
            self._saw(step)

    def hear(self, news: News) -> Iterable[Finding]:
        if isinstance(news, ResumePoint) and news.step:
            self._own = replace(self._own, step=news.step, saved_step=news.step)
        elif isinstance(news, Reading):
            self._reading = news
            self._times += [news.seconds] * (news.seconds > 0)
            self._saw(news.step)
        return ()

    def _saw(self, step: int) -> None:
        first = max(step - self._pod.run.log_interval, 0)
        if self._own.first_step is None or first < self._own.first_step:
            self._own = replace(self._own, first_step=first)

    def _speed(self) -> throughput.Speed:
        return throughput.speed(self._pod.run, [seconds for seconds in self._times.copy() if seconds > 0])

    def tally(self) -> Counters:
        pod, own, before = self._pod, self._own, self.before
        restarted = bool(before.release) and pod.stage == pod.run.stages[0]
        return Counters(
            release=pod.jobset_uid,
            began_at=before.began_at or pod.started_at,
            attempt=pod.restart_attempt,
            restarts=max(before.restarts + restarted, pod.restart_attempt),
            free_restarts=before.free_restarts + (before.code == INTERRUPTED and pod.restart_attempt > before.attempt),
            nodes=before.nodes,
            first_step=own.first_step if before.first_step is None else before.first_step,
            step=before.step if own.step is None else own.step,
            step_at=own.step_at or before.step_at,
            timed_steps=before.timed_steps + own.timed_steps,
            timed_s=before.timed_s + own.timed_s,
            saved_step=own.saved_step or before.saved_step,
            saved_at=own.saved_at or before.saved_at,
        )

    def samples(self, now: float) -> dict[str, float | None]:
        """By the names of `artifacts/metrics.py`. `now` is Unix time."""
        tally, speed, reading = self.tally(), self._speed(), self._reading
        run = self._pod.run
        step_s = tally.timed_s / tally.timed_steps if tally.timed_steps else speed.step_time_s
        kept = max((tally.step or 0) - (tally.first_step or 0), 0)
        left = max(self._total - (tally.step or 0), 0)
        return {
            "step": tally.step,
            "planned_steps": self._total or None,
            "loss": None if not reading else math.nan if reading.loss is None else reading.loss,
            "grad_norm": (reading and reading.grad_norm) or None,
            "step_seconds": speed.step_time_s,
            "tokens_per_second_per_gpu": speed.tokens_per_s_per_gpu,
            "mfu_ratio": speed.mfu,
            "remaining_seconds": left * step_s if step_s and self._total else None,
            "attempt_age_seconds": now - self._pod.started_at,
            "last_step_age_seconds": max(now - tally.step_at, 0) if tally.step_at else None,
            "last_checkpoint_step": tally.saved_step,
            "last_checkpoint_age_seconds": max(now - tally.saved_at, 0) if tally.saved_at else None,
            "checkpoint_interval_seconds": run.checkpoint.interval * run.resilience.step_time_s,
            "restarts_total": tally.restarts,
            "goodput_ratio": min(kept * step_s / max(now - tally.began_at, 1e-3), 1) if step_s else None,
        }
