"""Printing. Results go to stdout and everything else to stderr. Markup is off, so that users' text stays text."""

import contextlib
import json
import operator
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

REDRAW_S, PROGRESS_S = 0.5, 5.0


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 200)


def progress_bar(*columns: "str | ProgressColumn") -> "Progress":
    """A bar that is shown only on a terminal, and is erased when it ends."""
    from rich.progress import Progress

    return Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty())


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Shows how much has been read from buckets: on a terminal in one temporary line, elsewhere every few seconds."""
    from pilothouse.clients.storage import TRAFFIC

    done, on_terminal = threading.Event(), sys.stderr.isatty()
    before = TRAFFIC.listed, TRAFFIC.files, TRAFFIC.bytes

    def show() -> None:
        with contextlib.ExitStack() as stack:
            status = None
            while not done.wait(REDRAW_S if on_terminal else PROGRESS_S):
                listed, files, size = map(operator.sub, (TRAFFIC.listed, TRAFFIC.files, TRAFFIC.bytes), before)
                text = f"reading the bucket: {listed:,} files listed, {files:,} read, {size / 1e6:,.1f} MB"
                if not (listed or size):
                    continue
                if not on_terminal:
                    say(text)
                elif status is None:
                    status = stack.enter_context(console(stderr=True).status(text))
                else:
                    status.update(text)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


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
