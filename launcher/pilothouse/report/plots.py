"""What a page's charts show, and the form in which templates/plots.js is given it. BokehJS draws them."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pilothouse.text import printable

MAX_POINTS = 400_000  # of a chart, over all its curves. Past that, zooming no longer reaches every step
MAX_MARKS = 1000
_FEWEST_POINTS = 16  # of a curve, however many share a chart
Numbers = Sequence[float] | NDArray[Any]


@dataclass(frozen=True)
class Ruler:
    """Where a run's steps lie on the other two axes: pairs of steps and places. Empty where that is not known."""

    tokens: tuple[Numbers, Numbers] = (), ()
    seconds: tuple[Numbers, Numbers] = (), ()


@dataclass(frozen=True)
class Curve:
    name: str
    steps: Numbers  # rising
    values: Numbers  # NaN leaves a gap
    run: int = 0  # which ruler, and which colour
    errors: Numbers = ()  # drawn above and below each value
    is_reference: bool = False  # another run's values at this run's steps


@dataclass(frozen=True)
class Plot:
    title: str
    curves: Sequence[Curve]
    reference: tuple[float, str] | None = None  # a labelled horizontal line
    from_zero: bool = False
    falls_at_first: bool = False  # as a loss does, so the scale of a long one suits what follows
    has_marks: bool = True
    points: int = 0  # the most that it keeps, if fewer than MAX_POINTS

    def __bool__(self) -> bool:
        return any(np.isfinite(curve.values).any() for curve in self.curves)


@dataclass(frozen=True)
class Menu:
    """A chart that shows whichever of these plots the reader chooses."""

    title: str
    plots: Sequence[Plot]


@dataclass(frozen=True)
class Mark:
    step: float
    label: str
    run: int = 0


@dataclass(frozen=True)
class Boundary:
    """Where a phase begins: after this step."""

    step: float
    name: str
    run: int = 0


def axes_of(rulers: Sequence[Ruler]) -> list[str]:
    """The x axes, other than steps, that every run has values for."""
    return [axis for axis in ("tokens", "seconds") if rulers and all(len(getattr(each, axis)[0]) for each in rulers)]


def plot_data(
    charts: Sequence[Sequence[Plot]], rulers: Sequence[Ruler], marks: Sequence[Mark], boundaries: Sequence[Boundary]
) -> dict[str, Any]:
    """Columns are floats in base 64, and one that several curves share is there once."""
    columns: dict[tuple[int, bytes], int] = {}

    def column(values: Numbers, size: int = 4) -> int:
        with np.errstate(over="ignore"):
            return columns.setdefault((size, np.asarray(values, f"<f{size}").tobytes()), len(columns))

    def curve(each: Curve, limit: int) -> dict[str, Any]:
        values = np.asarray(each.values, float)
        kept = thin(values, limit)
        return {
            "name": printable(each.name),
            "run": each.run,
            "steps": column(np.asarray(each.steps)[kept]),
            "values": column(values[kept]),
            "errors": column(np.asarray(each.errors)[kept]) if len(each.errors) else None,
            "isReference": each.is_reference,
            "isWhole": len(kept) == len(values),
        }

    def plot(each: Plot) -> dict[str, Any]:
        limit = max((each.points or MAX_POINTS) // len(each.curves), _FEWEST_POINTS)
        return {
            "curves": [curve(one, limit) for one in each.curves],
            "reference": each.reference,
            "fromZero": each.from_zero,
            "fallsAtFirst": each.falls_at_first,
            "hasMarks": each.has_marks,
        }

    def places(each: Ruler, axis: str) -> list[int]:
        steps, values = map(np.asarray, getattr(each, axis))
        stride = 1 + len(steps) * len(rulers) // MAX_POINTS
        kept = np.unique(np.append(np.arange(0, len(steps), stride), len(steps) - 1))
        # After trillions of tokens, 32 bits could not tell one step from the next.
        return [column(steps[kept]), column(values[kept], 8 if axis == "tokens" else 4)]

    return {
        "charts": [[*map(plot, options)] for options in charts],
        "rulers": [{axis: places(each, axis) for axis in axes_of(rulers)} for each in rulers],
        "marks": [{"step": m.step, "label": printable(m.label)[:300], "run": m.run} for m in marks[-MAX_MARKS:]],
        "phases": [{"step": each.step, "name": printable(each.name), "run": each.run} for each in boundaries],
        "columns": [[size, base64.b64encode(data).decode()] for size, data in columns],
    }


def thin(values: NDArray[Any], limit: int) -> NDArray[Any]:
    """The indices to keep of a long series: its ends, and each stretch's lowest, highest and one NaN."""
    if len(values) <= limit:
        return np.arange(len(values))
    size = math.ceil(2 * len(values) / limit)
    stretches = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    gaps = ~np.isfinite(stretches)
    within = (np.where(gaps, np.inf, stretches).argmin(1), np.where(gaps, -np.inf, stretches).argmax(1))
    starts = np.arange(len(stretches)) * size
    gap_at = (starts + gaps.argmax(1))[gaps.any(1)]
    return np.unique(np.concatenate([[0, len(values) - 1], *(starts + each for each in within), gap_at]))
