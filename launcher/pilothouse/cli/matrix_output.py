"""What `pilothouse matrix run` shows while it runs, and afterwards."""

import contextlib
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.live import Live
from rich.table import Table

from pilothouse.cli.output import console, print_json, print_table, say
from pilothouse.files.json_files import write_file
from pilothouse.matrix import results
from pilothouse.matrix.judging import PENDING, SKIPPED, Result
from pilothouse.matrix.page import page_html
from pilothouse.matrix.ranking import SPEED
from pilothouse.matrix.scheduler import WAITING
from pilothouse_pod.speed.figures import figure

_COLOURS = {"passed": "green", "failed": "red", "error": "red", "skipped": "dim"}


@contextlib.contextmanager
def live_table(current: Mapping[str, Result]) -> Iterator[Callable[[Result], None]]:
    """Yields what to call after each change. On a terminal that redraws a table; elsewhere it prints a line."""
    if not sys.stderr.isatty():

        def log(result: Result) -> None:
            if result.status != PENDING:
                say(f"{result.name}: {result.status}")
            elif not result.reason.split(": ")[-1].startswith("step "):
                say(f"{result.name}: {_one_line(result.reason)}")

        yield log
        return
    screen = console(stderr=True)
    # Redrawn on changes alone: the local runner forks, which does not mix with a refresh thread.
    with Live(_table(current, screen.height), console=screen, auto_refresh=False, transient=True) as live:
        yield lambda _: live.update(_table(current, screen.height), refresh=True)


def _table(current: Mapping[str, Result], height: int) -> Table:
    """The running cases first, so that they stay in view in a long matrix."""
    ordered = [result for _, result in results.ranked(current.values(), SPEED)]
    ordered.sort(key=lambda result: result.status != PENDING or result.reason == WAITING)
    table = Table(box=None, pad_edge=False, expand=True, caption=results.tally(ordered), caption_justify="left")
    table.add_column("Case", no_wrap=True, ratio=2)
    table.add_column("State", no_wrap=True, width=7)
    table.add_column("Tokens/s/GPU", justify="right", width=12)
    table.add_column("", no_wrap=True, ratio=3)
    for result in ordered[: max(1, height - 4)]:
        state = result.status if result.status != PENDING else "waiting" if result.reason == WAITING else "active"
        rate = result.figures.tokens_per_s_per_gpu
        row = (result.name, state, figure(rate) if rate else "", _one_line(result.reason))
        table.add_row(*row, style=_COLOURS.get(result.status))
    return table


def write_results(out: Path, matrix: str, final: Sequence[Result], by: str | None = None) -> None:
    write_file(out / "results.json", results.results_json(matrix, final, by))
    write_file(out / "junit.xml", results.junit_xml(matrix, final))
    write_file(out / "index.html", page_html(matrix, final, by))


def print_results(final: Sequence[Result], out: Path, as_json: bool, by: str | None = None) -> None:
    if as_json:
        print_json(results.cases_json(final, by))
    else:
        print_table(*results.table(final, by))
        for _, result in results.ranked(final, by):
            recorded = [verdict.detail for verdict in result.verdicts if verdict.detail.startswith("recorded")]
            if result.status != PENDING and (notes := [note for note in (result.reason, *recorded) if note]):
                print(f"\n{result.name} {result.status}: {results.printable('; '.join(notes))}")
            for run in result.runs:
                if run.reason and run.artifacts:
                    print(f"  pilothouse diagnose {shlex.quote(run.artifacts)}")
    nothing = " Nothing ran, which counts as a failure." * all(result.status == SKIPPED for result in final)
    say(f"\n{results.tally(final)}.{nothing} Results: {out / 'index.html'}")


def _one_line(text: str) -> str:
    return results.printable(" ".join(text.split()))
