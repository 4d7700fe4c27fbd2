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
from pilothouse.report.plots import Boundary, Mark, Menu, Plot, Ruler, axes_of, plot_data
from pilothouse.text import printable


class Charts:
    """All the charts of one page, which share an x axis and zoom together."""

    def __init__(
        self,
        names: Sequence[str],
        rulers: Sequence[Ruler] = (),
        marks: Sequence[Mark] = (),
        boundaries: Sequence[Boundary] = (),
        *,
        across: str = "steps",
    ) -> None:
        """`names` are the runs', for the legend. The x axis begins as `across` if every ruler has that."""
        self._names, self._rulers, self._marks, self._boundaries = names, rulers, marks, boundaries
        self._across = across
        self._drawn: list[list[Plot]] = []

    def __bool__(self) -> bool:
        return bool(self._drawn)

    def grid(self, charts: Iterable[Plot | Menu]) -> Markup:
        """Those with nothing to draw are left out."""
        figures = []
        for chart in charts:
            plots = list(filter(None, chart.plots if isinstance(chart, Menu) else [chart]))
            if plots:
                figures.append((len(self._drawn), chart.title, plots, isinstance(chart, Menu)))
                self._drawn.append(plots)
        return part("grid", figures) if figures else Markup()

    def controls(self) -> Markup:
        data = plot_data(self._drawn, self._rulers, self._marks, self._boundaries)
        return part("controls", axes_of(self._rulers), self._across, self._names if len(self._names) > 1 else (), data)


def page(
    *,
    title: str,
    verdict: str,
    tone: str,
    subtitle: str = "",
    notes: Sequence[str] = (),
    tiles: Sequence[tuple[str, str]] = (),
    cards: Markup | None = None,
    sections: Sequence[tuple[str, Markup]] = (),
    charts: Charts | None = None,
) -> str:
    """`tone` is good, bad, warn or empty. Tiles or cards are the headline figures. An empty section is left out."""
    controls, scripts = (charts.controls(), _scripts()) if charts else (Markup(), {})
    return str(part("page", title, verdict, tone, subtitle, notes, tiles, cards, controls, sections, scripts))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], shown: int = 0) -> Markup:
    """Empty without rows. Those after the first `shown` wait for a click, unless they are few."""
    listed = list(rows)
    return part("table", header, listed, shown if 0 < shown < len(listed) - 3 else len(listed)) if listed else Markup()


def folded(title: str, body: Markup) -> Markup:
    """Shown once the reader opens it."""
    return part("folded", title, body) if body else Markup()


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
