"""Printing. Results go to stdout and everything else to stderr. Markup is off, so that users' text stays text."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 200)


def progress_bar(*columns: "str | ProgressColumn") -> "Progress":
    """It shows only on a terminal, and leaves nothing behind."""
    from rich.progress import Progress

    return Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def busy(text: str) -> AbstractContextManager[object]:
    """A context that shows on a terminal for how long something has been going on."""
    from rich.progress import SpinnerColumn, TimeElapsedColumn

    bar = progress_bar(SpinnerColumn(), text, TimeElapsedColumn())
    bar.add_task(text, total=None)
    return bar


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    console().print(table)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_notices(notices: Iterable[str]) -> None:
    for notice in notices:
        say(f"notice: {notice}")
