"""What a page's charts show, and the form in which templates/plots.js is given it. BokehJS draws them."""

import base64
import math
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pilothouse.text import printable

MAX_POINTS = 400_000  # of a chart, over all its curves. Past that, zooming no longer reaches every step
MAX_MARKS = 1000


@dataclass(frozen=True)
class Ruler:
    """Where a run's steps lie on the other two axes. A column is empty if it is not known."""

    steps: Sequence[float]
    tokens: Sequence[float] = ()
    seconds: Sequence[float] = ()


@dataclass(frozen=True)
class Curve:
    name: str
    steps: Sequence[float]  # rising
    values: Sequence[float]  # NaN leaves a gap
    run: int = 0  # which ruler, and which colour


@dataclass(frozen=True)
class Plot:
    title: str
    curves: Sequence[Curve]
    reference: tuple[float, str] | None = None  # a labelled horizontal line
    from_zero: bool = False

    def __bool__(self) -> bool:
        return any(math.isfinite(value) for curve in self.curves for value in curve.values)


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
    return [axis for axis in ("tokens", "seconds") if rulers and all(getattr(ruler, axis) for ruler in rulers)]


def plot_data(
    plots: Sequence[Plot],
    rulers: Sequence[Ruler],
    marks: Sequence[Mark],
    x_label: str,
    boundaries: Sequence[Boundary] = (),
) -> dict[str, Any]:
    """Columns are 32-bit floats in base 64, and one that several curves share is there once."""
    columns: dict[bytes, int] = {}
    axes = ("steps", *axes_of(rulers))

    def column(values: Sequence[float]) -> int:
        floats = array("f", values)
        if sys.byteorder == "big":
            floats.byteswap()
        return columns.setdefault(floats.tobytes(), len(columns))

    def curve(each: Curve, limit: int) -> dict[str, Any]:
        steps, values = each.steps, each.values
        if len(steps) > limit:
            steps, values = zip(*thin(list(zip(steps, values, strict=True)), limit), strict=True)
        return {"name": printable(each.name), "run": each.run, "steps": column(steps), "values": column(values)}

    def ruler(each: Ruler) -> dict[str, int]:
        stride = 1 + len(each.steps) * len(rulers) // MAX_POINTS
        parts = {axis: getattr(each, axis) for axis in axes}
        return {axis: column(part if stride == 1 else [*part[::stride], part[-1]]) for axis, part in parts.items()}

    return {
        "label": x_label,
        "plots": [
            {
                "curves": [curve(each, MAX_POINTS // len(plot.curves)) for each in plot.curves],
                "reference": plot.reference,
                "fromZero": plot.from_zero,
            }
            for plot in plots
        ],
        "rulers": [*map(ruler, rulers)],
        "marks": [{"step": m.step, "label": printable(m.label)[:300], "run": m.run} for m in marks[-MAX_MARKS:]],
        "phases": [{"step": each.step, "name": printable(each.name), "run": each.run} for each in boundaries],
        "columns": [base64.b64encode(data).decode() for data in columns],
    }


def thin(points: Sequence[tuple[float, float]], limit: int) -> Iterator[tuple[float, float]]:
    """Shortens a long series. Each stretch keeps its lowest point, its highest and one NaN, so no spike is lost."""
    if len(points) <= limit:
        yield from points
        return
    size = math.ceil(2 * len(points) / limit)
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        finite = sorted((point for point in stretch if math.isfinite(point[1])), key=lambda point: point[1])
        gap = [point for point in stretch if not math.isfinite(point[1])][:1]
        yield from sorted({*finite[:1], *finite[-1:], *gap}, key=lambda point: point[0])
