"""Finding stalls and slowdowns in the gaps between a run's step lines."""

import statistics
from collections import deque

from pilothouse_pod.records.formatting import duration
from pilothouse_pod.records.log_lines import SLOWDOWN, STALL
from pilothouse_pod.telemetry.throughput import figure

WARM_UP = 5  # gaps
WINDOW, WINDOW_S = 10, 5  # a slowdown lasts at least so many gaps, and so long
SLOWER = 1.1  # times the baseline. In a noisy run, also slower than 19 of 20 usual gaps
STALL_FACTOR, STALL_S = 3, 5  # a stall is so many times the usual gap, and so much longer
BLOCK = 100  # gaps that make a baseline


class Pace:
    """Give it only gaps with no save or validation. The baseline never rises, so that a gradual slowdown shows."""

    def __init__(self, baseline_s: float = 0.0) -> None:
        """`baseline_s` is an earlier attempt's time for a step."""
        self.baseline_s = baseline_s  # 0 until there has been a whole block
        self._usual_s, self._margin = baseline_s, SLOWER
        self._block: list[float] = []
        self._slow_times: list[float] = []
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._seen, self._slow_s, self._in_slowdown = 0, 0.0, False

    def add(self, gap_s: float, steps: int, *, burdened: bool = False) -> tuple[str, str] | None:
        """Returns an incident's kind and text, if any. A gap `burdened` by a background save can only be a stall."""
        self._seen += 1
        if self._seen <= WARM_UP:
            return None
        step_s, usual_s = gap_s / steps, self._usual_s
        expected_s = steps * max(usual_s, self._recent[-1] if self._recent else step_s)
        self._recent.append(step_s)
        if gap_s > max(STALL_FACTOR * expected_s, expected_s + STALL_S):
            return STALL, f"no step for {duration(gap_s)}, where {figure(expected_s)} s is usual"
        if burdened:
            return None
        if self._in_slowdown:
            some_slow = max(self._recent) > usual_s * SLOWER
            self._in_slowdown = some_slow and statistics.median(self._recent) > usual_s * 1.02
        elif usual_s and step_s > usual_s * self._margin:
            self._slow_times.append(step_s)
            self._slow_s += gap_s
            if len(self._slow_times) >= WINDOW and self._slow_s >= WINDOW_S:
                now_s = statistics.median(self._slow_times)
                self._in_slowdown, self._slow_times, self._slow_s = True, [], 0.0
                more = f"{now_s / usual_s - 1:.0%} more than the usual {figure(usual_s)} s"
                return SLOWDOWN, f"steps take {figure(now_s)} s, {more}"
        else:
            self._learn([*self._slow_times, step_s])
            self._slow_times, self._slow_s = [], 0.0
        return None

    def _learn(self, times: list[float]) -> None:
        self._block += times
        full = len(self._block) >= BLOCK
        if not (full or (len(self._block) >= WINDOW and self._seen <= BLOCK)):
            return
        twentieths = statistics.quantiles(self._block, n=20)
        median = twentieths[9]
        self._margin = max(SLOWER, twentieths[-1] / median)
        # Only a clearly faster block lowers the baseline, or it would sink to the luckiest of thousands.
        if not self.baseline_s or (full and twentieths[14] < self.baseline_s):
            self._usual_s = median
        if full:
            self.baseline_s, self._block = self._usual_s, []
