"""The parts of a self-contained page. Text is escaped; only what these functions return is taken as markup."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from pilothouse.errors import InputError
from pilothouse.files.text import printable
from pilothouse.report.charts import layout_chart


def page(
    *,
    title: str,
    verdict: str,
    tone: str,
    subtitle: str = "",
    notes: Sequence[str] = (),
    tiles: Sequence[tuple[str, str]] = (),
    sections: Sequence[tuple[str, Markup]] = (),
) -> str:
    """`tone` is good, bad, warn or empty. Tiles are the headline figures. A section with no body is left out."""
    return str(part("page", title, verdict, tone, subtitle, notes, tiles, sections))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """Empty without rows."""
    listed = list(rows)
    return part("table", header, listed) if listed else Markup()


def plot(
    title: str,
    points: Sequence[tuple[float, float]],
    *,
    x_label: str = "step",
    reference: tuple[float, str] | None = None,
    marks: Sequence[tuple[float, str]] = (),
    from_zero: bool = False,
) -> Markup:
    """A line through points sorted by x, with a gap where y is NaN. Empty if there is nothing to draw.

    `reference` is a labelled horizontal line, and `marks` are labelled vertical ones.
    """
    chart = layout_chart(title, points, x_label, reference, marks, from_zero)
    return part("plot", chart) if chart else Markup()


def side_by_side(*parts: Markup) -> Markup:
    return part("side_by_side", parts) if any(parts) else Markup()


def part(name: str, *arguments: object) -> Markup:
    """A macro of templates/parts.html."""
    return Markup(getattr(_macros(), name)(*arguments))


def write_page(path: Path, text: str) -> None:
    target = Path(os.path.expanduser(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}; name a file in a folder that you can write"
        ) from error


def _plain(value: object) -> object:
    if value is None:
        return ""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _macros() -> Any:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pilothouse.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=_plain,
    )
    return environment.get_template("parts.html").module
