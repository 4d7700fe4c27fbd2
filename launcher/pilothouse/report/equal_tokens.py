"""Runs' losses and scores at equal tokens: the furthest point that the most runs have been measured at."""

import bisect
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pilothouse.report.lines import ByStep, Line, between, lines_of
from pilothouse.report.model import RunReport, finite

AVERAGED = 0.01  # the training loss is the mean over this share of the tokens
BY_NAME: dict[str, tuple[str, Callable[[RunReport], Mapping[str, ByStep]]]] = {
    "score": ("Score", lambda report: report.scores),
    "validation": ("Validation loss", lambda report: report.validation_sets),
    "bits_per_byte": ("Bits per byte", lambda report: report.bits_per_byte),
}


@dataclass(frozen=True, kw_only=True)
class AtEqualTokens:
    key: str
    title: str
    tokens: int
    values: list[float | None]  # of each run; None for one that lacks the figure there
    is_last: bool  # each value is its run's last


def at_equal_tokens(reports: Sequence[RunReport]) -> list[AtEqualTokens]:
    """A figure that fewer than two runs have, or that they have at no common tokens, is left out."""
    lines = [
        next((line for line in own if line.corners[0] and not line.is_side_branch), None)
        for own in lines_of(reports, [""] * len(reports))
    ]
    found = (_compared(key, title, lines, tables) for key, title, tables in _figures(lines))
    return list(filter(None, found))


def _compared(key: str, title: str, lines: Sequence[Line | None], tables: Sequence[ByStep]) -> AtEqualTokens | None:
    spans = {
        index: (line.tokens_at(min(table)) or 0, line.tokens_at(max(table)) or 0)
        for index, (line, table) in enumerate(zip(lines, tables, strict=True))
        if line and table
    }
    # A branch may begin after another run has ended.
    covering = {
        end: [each for each, (first, last) in spans.items() if first <= end <= last] for _, end in spans.values()
    }
    tokens = max(covering, key=lambda end: (len(covering[end]), end), default=0)
    runs = covering.get(tokens, [])
    if len(runs) < 2:
        return None
    read = _mean_before if key == "loss" else _value_at
    values = [
        finite(read(line, table, tokens)) if line and index in runs else None
        for index, (line, table) in enumerate(zip(lines, tables, strict=True))
    ]
    is_last = all(spans[each][1] == tokens for each in runs)
    return AtEqualTokens(key=key, title=title, tokens=tokens, values=values, is_last=is_last)


def _figures(lines: Sequence[Line | None]) -> Iterator[tuple[str, str, Sequence[ByStep]]]:
    yield "loss", "Loss", [line.by_step(lambda report: report.loss) if line else {} for line in lines]
    validated = [line.by_step(lambda report: report.validation_loss) if line else {} for line in lines]
    yield "validation_loss", "Validation loss", validated
    for kind, (title, read) in BY_NAME.items():
        found = [line.by_name(read) if line else {} for line in lines]
        for name in dict.fromkeys(itertools.chain(*found)):
            yield f"{kind}:{name}", f"{title}: {name}", [each.get(name, {}) for each in found]


def _value_at(line: Line, table: ByStep, tokens: int) -> float:
    return between([line.tokens_at(step) or 0 for step in table], list(table.values()), tokens)


def _mean_before(line: Line, table: ByStep, tokens: int) -> float:
    """One step's loss says more about its batch than about the run."""
    steps, own = list(table), tokens - line.tokens_before
    end = bisect.bisect_right(steps, tokens, key=lambda step: line.tokens_at(step) or 0)
    start = bisect.bisect_right(steps, tokens - AVERAGED * own, key=lambda step: line.tokens_at(step) or 0)
    return statistics.fmean(table[step] for step in steps[min(start, end - 1) : end]) if end else math.nan
