"""Whether a step's loss is a spike, from the recent range of the loss and the gradient norm."""

import itertools
import statistics
from collections import deque
from collections.abc import Iterable

from pilothouse_pod.formats.ledger import Reading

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
