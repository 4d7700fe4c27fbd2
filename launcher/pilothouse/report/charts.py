"""Thinning a long series. Pages use nothing else here: the rest is the released geometry of a line chart."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

Point = tuple[float, float]
MAX_POINTS = 800
_MAX_DOTS = 60
_MAX_MARKS = 100


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    path: str
    dots: list[tuple[float, float, str]]
    marks: list[tuple[float, str]]
    reference: tuple[float, str] | None
    width = 370
    height = 210
    left = 50
    right = 352
    top = 10
    bottom = 176


def layout_chart(
    title: str,
    points: Sequence[Point],
    x_label: str,
    reference: tuple[float, str] | None,
    marks: Sequence[tuple[float, str]],
    from_zero: bool,
) -> Chart | None:
    shown = list(thin(points))
    drawn = [(x, y) for x, y in shown if math.isfinite(y)]
    if not drawn:
        return None
    heights = [*(y for _, y in drawn), *([reference[0]] if reference else []), *([0.0] if from_zero else [])]
    y_ticks = ticks(min(heights), max(heights))
    first, last = shown[0][0], max(shown[-1][0], shown[0][0] + 1)
    across = _scale(first, last, Chart.left, Chart.right)
    up = _scale(y_ticks[0], y_ticks[-1], Chart.bottom, Chart.top)
    stretches = (list(run) for finite, run in itertools.groupby(shown, lambda p: math.isfinite(p[1])) if finite)
    return Chart(
        title=title,
        x_label=x_label,
        x_ticks=[(across(x), _label(x)) for x in ticks(first, last) if first <= x <= last and x == round(x)],
        y_ticks=[(up(y), _label(y)) for y in y_ticks],
        # The closing h0 makes a stretch of one point visible.
        path="".join("M" + "L".join(f"{across(x)} {up(y)}" for x, y in run) + "h0" for run in stretches),
        dots=[(across(x), up(y), f"{x_label} {_label(x)}: {y:.6g}") for x, y in drawn if len(drawn) <= _MAX_DOTS],
        marks=[(across(x), label) for x, label in marks[-_MAX_MARKS:] if first <= x <= last],
        reference=(up(reference[0]), reference[1]) if reference else None,
    )


def thin(points: Sequence[Point], limit: int = MAX_POINTS) -> Iterator[Point]:
    """Of each stretch of a long series, the lowest, the highest and a gap, so that no spike is lost."""
    if len(points) <= limit:
        yield from points
        return
    size = math.ceil(2 * len(points) / limit)
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        finite = sorted((point for point in stretch if math.isfinite(point[1])), key=lambda point: point[1])
        gap = [point for point in stretch if not math.isfinite(point[1])][:1]
        yield from sorted({*finite[:1], *finite[-1:], *gap}, key=lambda point: point[0])


def ticks(low: float, high: float) -> list[float]:
    """Round values that enclose the range."""
    if high - low <= 1e-6 * abs(high) + 1e-200:
        margin = abs(high) / 10 if abs(high) > 1e-100 else 1
        low, high = low - margin, high + margin
    rough = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 and value == round(value) else f"{value:.6g}"
