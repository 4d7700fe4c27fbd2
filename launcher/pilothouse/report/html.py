"""The parts of a self-contained page. Text is escaped; only what these functions return is taken as markup."""

import base64
import functools
import hashlib
import os
from collections.abc import Iterable, Sequence
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from pilothouse.errors import InputError
from pilothouse.report.plots import Boundary, Mark, Plot, Ruler, axes_of, plot_data
from pilothouse.text import printable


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
    scripts = _scripts() if any('<div class="plots" data-charts>' in body for _, body in sections) else {}
    return str(part("page", title, verdict, tone, subtitle, notes, tiles, sections, scripts))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """Empty without rows."""
    listed = list(rows)
    return part("table", header, listed) if listed else Markup()


def plots(
    charts: Sequence[Plot],
    rulers: Sequence[Ruler] = (),
    marks: Sequence[Mark] = (),
    boundaries: Sequence[Boundary] = (),
    *,
    x_label: str = "step",
) -> Markup:
    """Charts that zoom together. Those with nothing to draw are left out."""
    drawn = list(filter(None, charts))
    runs = {}
    for plot in reversed(drawn):  # so that the first chart's name for a run is the one kept
        for curve in plot.curves:
            runs[curve.run] = curve.name
    legend = sorted(runs.items()) if len(runs) > 1 else []
    data = plot_data(drawn, rulers, marks, x_label, boundaries)
    return part("plots", drawn, axes_of(rulers), legend, data) if drawn else Markup()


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


@functools.cache
def _scripts() -> dict[str, Markup]:
    """The page's scripts by their SHA-256 digests. Its Content-Security-Policy lets no other script run."""
    # Importing Bokeh's Python side takes a second, and none of it is used.
    bokeh = metadata.distribution("bokeh")
    files = [Path(str(bokeh.locate_file(f"bokeh/server/static/js/{name}.min.js"))) for name in ("bokeh", "bokeh-api")]
    texts = [file.read_text("utf-8") for file in (*files, resources.files("pilothouse.report") / "templates/plots.js")]
    return {base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(): Markup(text) for text in texts}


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
