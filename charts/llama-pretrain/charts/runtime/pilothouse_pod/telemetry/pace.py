"""Whether a run still steps at its own usual pace."""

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
    """Give it only gaps that hold nothing but steps. The baseline may fall and never rises, so that a creep shows."""

    def __init__(self, baseline_s: float = 0.0) -> None:
        """`baseline_s` is an earlier attempt's time for a step."""
        self.baseline_s = baseline_s  # 0 until there has been a whole block
        self._usual_s, self._margin = baseline_s, SLOWER
        self._block: list[float] = []
        self._high: list[float] = []
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._seen, self._high_s, self._slowed = 0, 0.0, False

    def add(self, gap_s: float, steps: int, *, burdened: bool = False) -> tuple[str, str] | None:
        """The kind and the text of an incident, if the gap makes one. A `burdened` gap can only be a stall."""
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
        if self._slowed:
            self._slowed = max(self._recent) > usual_s * SLOWER and statistics.median(self._recent) > usual_s * 1.02
        elif usual_s and step_s > usual_s * self._margin:
            self._high.append(step_s)
            self._high_s += gap_s
            if len(self._high) >= WINDOW and self._high_s >= WINDOW_S:
                now_s = statistics.median(self._high)
                self._slowed, self._high, self._high_s = True, [], 0.0
                more = f"{now_s / usual_s - 1:.0%} more than the usual {figure(usual_s)} s"
                return SLOWDOWN, f"steps take {figure(now_s)} s, {more}"
        else:
            self._learn([*self._high, step_s])
            self._high, self._high_s = [], 0.0
        return None

    def _learn(self, times: list[float]) -> None:
        self._block += times
        whole = len(self._block) >= BLOCK
        if not (whole or (len(self._block) >= WINDOW and self._seen <= BLOCK)):
            return
        twentieths = statistics.quantiles(self._block, n=20)
        median = twentieths[9]
        self._margin = max(SLOWER, twentieths[-1] / median)
        # Only a block that is clearly faster counts, or the luckiest of thousands would.
        if not self.baseline_s or (whole and twentieths[14] < self.baseline_s):
            self._usual_s = median
        if whole:
            self.baseline_s, self._block = self._usual_s, []
