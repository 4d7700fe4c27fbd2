"""Where the wall time went: a timeline of spans that neither overlap nor leave gaps, and their sums."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.report.history import Attempt
from pilothouse.report.stalls import Stall, stalls_of

PARTS = {
    "useful": "Useful steps",
    "startup": "Start-up",
    "saving": "Saving",
    "stalled": "Stalls",
    "repeated": "Repeated steps",
    "downtime": "Downtime",
}


@dataclass(frozen=True)
class Span:
    attempt: int  # from 1; the wait for the next attempt belongs to the one before
    part: str
    start: float
    end: float


@dataclass(frozen=True)
class Goodput:
    spans: tuple[Span, ...]
    stalls: tuple[tuple[int, Stall], ...] = ()  # each after the number of its attempt

    @property
    def wall_s(self) -> float:
        return self.spans[-1].end - self.spans[0].start

    @property
    def fraction(self) -> float:
        return self.seconds("useful") / self.wall_s

    def seconds(self, part: str) -> float:
        return math.fsum(span.end - span.start for span in self.spans if span.part == part)

    def to_json(self) -> dict[str, float]:
        """Scripts add these five parts up to the wall time, so stalls are counted in downtime."""
        parts = {f"{part}_s": self.seconds(part) for part in PARTS}
        parts["downtime_s"] += parts.pop("stalled_s")
        return {"fraction": self.fraction, "wall_s": self.wall_s, **parts}


def kept_steps(attempts: Sequence[Attempt]) -> list[int]:
    """How many of each attempt's steps lasted. The others were done again by a later attempt."""
    kept, redone_from = [], math.inf
    for attempt in reversed(attempts):
        kept.append(bisect.bisect_left(attempt.steps.numbers, redone_from))
        redone_from = min(redone_from, attempt.redoes_from)
    return kept[::-1]


def goodput_of(attempts: Sequence[Attempt]) -> Goodput | None:
    """None without a clock."""
    if not attempts or not attempts[0].started_at:
        return None
    untils = [*(attempt.started_at for attempt in attempts[1:]), attempts[-1].ended_at]
    spans: list[Span] = []
    stalls: list[tuple[int, Stall]] = []
    for number, (attempt, kept, until) in enumerate(zip(attempts, kept_steps(attempts), untils, strict=True), 1):
        own = stalls_of(attempt)
        stalls += [(number, stall) for stall in own]
        spans += _spans(number, attempt, kept, until, own)
    return Goodput(tuple(spans), tuple(stalls)) if spans else None


def _spans(number: int, attempt: Attempt, kept: int, until: float, stalls: Sequence[Stall]) -> list[Span]:
    steps = attempt.steps
    if steps:
        began = steps.ended_at[0] - steps.seconds[0] * steps.stride
        ends = [
            ("startup", began),
            ("useful", steps.ended_at[kept - 1] if kept else 0),
            ("repeated", steps.ended_at[-1]),
        ]
    else:
        ends = [("startup", attempt.ended_at)]
    ends.append(("downtime", until))
    pauses = sorted([(*save, "saving") for save in attempt.saves] + [(s.start, s.end, "stalled") for s in stalls])
    starts = [start for start, _, _ in pauses]
    # Pods' clocks differ a little, so every edge is held inside the attempt.
    edges = {attempt.started_at, *(at for _, at in ends), *starts, *(end for _, end, _ in pauses)}
    spans: list[Span] = []
    for start, end in itertools.pairwise(sorted(edge for edge in edges if attempt.started_at <= edge <= until)):
        pause = bisect.bisect_right(starts, start) - 1
        paused = pause >= 0 and start < pauses[pause][1]
        spans.append(Span(number, pauses[pause][2] if paused else next(p for p, at in ends if start < at), start, end))
    return spans
