"""`pilothouse matrix`."""

import contextlib
import functools
import inspect
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.live import Live
from rich.table import Table

from pilothouse.cli.options import AsJson, Command, Context, Kubeconfig, Namespace, SkipChecks, takes_recipe
from pilothouse.cli.output import console, print_json, print_notices, print_table, say
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError
from pilothouse.interrupts import stoppable
from pilothouse.sweeps import results
from pilothouse.sweeps.backends import Backend, ClusterBackend, LocalBackend
from pilothouse.sweeps.case_request import release_of
from pilothouse.sweeps.cases import load_matrix
from pilothouse.sweeps.criteria import criteria_of
from pilothouse.sweeps.page import page_html
from pilothouse.sweeps.preparation import case_notices, file_notices, plan_cases, prepare_cases
from pilothouse.sweeps.records import open_records, write_file
from pilothouse.sweeps.references import References
from pilothouse.sweeps.scheduler import (
    Scheduler,
    SchedulerOptions,
    live_releases,
    remove_releases,
    require_same_cluster,
)
from pilothouse.sweeps.verdicts import LOSS, PENDING, SKIPPED, SPEED, CaseResult
from pilothouse.text import at_home
from pilothouse.values import flags
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.telemetry.throughput import figure

DEFAULT_MAX_PARALLEL = 4
_COLOURS = {"passed": "green", "failed": "red", "error": "red", "skipped": "dim"}
app = typer.Typer(no_args_is_help=True, help="Run many variations of a run from one file, check them and rank them.")

File = Annotated[Path, typer.Argument(help="The matrix file.", show_default=False)]
Filters = Annotated[
    list[str] | None,
    typer.Option(
        "--filter",
        "-k",
        metavar="NAME|KEY=VALUE",
        help="Only these cases: a name, part of a name, a glob, or KEY=VALUE[,VALUE].",
    ),
]
Out = Annotated[Path | None, typer.Option(help="The folder for results and progress. Default: runs/matrix-NAME.")]


def _takes_values(command: Command) -> Command:
    """The value options of `takes_recipe`, for all cases. Each case names its own recipe, release and layout."""
    full = takes_recipe(as_option=True)(command)
    parameters = inspect.signature(full).parameters
    hidden = {name: parameters[name].default for name in ("recipe", "name", *(f.parameter for f in flags.NEMO_FLAGS))}

    @functools.wraps(full)
    def wrapper(**given: Any) -> None:
        full(**hidden, **given)

    kept = [parameter for name, parameter in parameters.items() if name not in hidden]
    wrapper.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in kept}
    return wrapper


@app.command()
@_takes_values
def expand(
    request: Request,
    file: File,
    filters: Filters = None,
    scripts: Annotated[bool, typer.Option("--scripts", help="Also print each case's script or values.")] = False,
    plan: Annotated[
        bool, typer.Option(help="Check each recipe's layout, and mark the invalid ones as skipped.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """List the cases of a matrix file, without running them. It needs no cluster."""
    matrix = load_matrix(file, filters or ())
    planned = plan_cases(matrix, [case for case in matrix.cases if case.recipe and plan], request)
    skipped = {case.name: case.skipped for case in planned if case.skipped}
    listed: list[dict[str, Any]] = []
    for case in matrix.cases:
        try:
            checks = criteria_of(case, matrix.path.parent).names
        except InputError as error:
            raise matrix.error(case, str(error)) from error
        entry: dict[str, Any] = {
            "name": case.name,
            "release": release_of(matrix.path.stem, case.name),
            "script": case.script,
        }
        values = (
            results.shown_values(case, [key for key in case.values if key != "script"]) if as_json or scripts else {}
        )
        listed.append(
            {**entry, "recipe": case.recipe, "values": values, "checks": checks, "skipped": skipped.get(case.name)}
        )
    if as_json:
        print_json(listed)
        return
    for entry in listed:
        title = entry["name"] + (f"  skipped: {entry['skipped']}" if entry["skipped"] else "")
        body = entry["script"] or "\n".join(f"{key}: {value}" for key, value in entry["values"].items())
        print(results.printable_lines(f"# {title}\n{body}\n" if scripts else title))
    say(counted(len(listed), "case") + (f", {len(skipped)} skipped" if skipped else ""))


@app.command()
@_takes_values
def run(
    request: Request,
    file: File,
    filters: Filters = None,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine, one case at a time.")] = False,
    out: Out = None,
    max_parallel: Annotated[
        int | None,
        typer.Option(
            "--max-parallel",
            "-j",
            min=1,
            help=f"How many runs to have on the cluster at once. Default: {DEFAULT_MAX_PARALLEL}.",
        ),
    ] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Write the golden files from these runs, replacing any that exist.")
    ] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run the cases that failed again.")] = False,
    fresh: Annotated[
        bool,
        typer.Option("--fresh", help="Run every chosen case again: forget its result, and stop it if it is running."),
    ] = False,
    skip_checks: SkipChecks = False,
    rank_by: Annotated[
        str | None,
        typer.Option(
            metavar="speed|loss",
            help="How to rank the cases. Default: loss if they differ in how they learn, else speed.",
        ),
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Run the cases of a matrix file, check them and rank them.

    It writes results.json, junit.xml and index.html to --out, and exits 1 if any case fails.
    If it is interrupted, the runs on the cluster keep going; repeat the command to continue.
    """
    if rank_by not in (None, SPEED, LOSS):
        raise InputError(f"--rank-by {rank_by} is not known; write speed or loss")
    if local and (max_parallel or 1) > 1:
        raise InputError(f"--max-parallel {max_parallel} is for the cluster; --local runs one case at a time")
    matrix = load_matrix(file, filters or ())
    name, out = matrix.path.stem, _out_folder(out, matrix.path)
    cases = prepare_cases(matrix, request, local)
    print_notices(map(results.printable_lines, (*file_notices(matrix), *case_notices(cases))))
    warn = functools.cache(lambda text: say(f"warning: {results.printable_lines(text)}"))
    target = Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace)
    backend: Backend = LocalBackend(out) if local else ClusterBackend(target, not skip_checks, warn)
    options = SchedulerOptions(
        max_parallel=1 if local else (max_parallel or DEFAULT_MAX_PARALLEL), fresh=fresh, retry_failed=retry_failed
    )
    with open_records(out, name) as folder:
        scheduler = Scheduler(cases, folder, backend, References(out, record), options)
        interrupted = False
        try:
            with stoppable():
                scheduler.load_earlier_runs(matrix.all_names)
                if scheduler.stopped_releases:
                    say(f"Stopped and removed, as no longer needed: {', '.join(scheduler.stopped_releases)}.")
                if scheduler.redefined:
                    say(f"Changed since their last run: {counted(scheduler.redefined, 'case')}.")
                if scheduler.reused:
                    say(f"Already finished in {out}: {counted(scheduler.reused, 'case')}. --fresh runs them again.")
                with _live_table(scheduler.results) as on_change:
                    scheduler.run(on_change)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            final = list(scheduler.results.values())
            _write_results(out, name, final, rank_by)
            left = [each.release for each in live_releases(folder)]
            if left:
                say(f"Still on the cluster: {', '.join(left)}. `pilothouse matrix stop` removes them.")
    _print_results(final, out, as_json, rank_by)
    if interrupted:
        without = " without --fresh" if fresh else ""
        say(f"Interrupted. Run the same command{without} to continue.")
        raise typer.Exit(130)
    raise typer.Exit(0 if results.succeeded(final) else 1)


@app.command()
def stop(
    file: File, out: Out = None, kubeconfig: Kubeconfig = None, context: Context = None, namespace: Namespace = None
) -> None:
    """Stop the runs that an interrupted `matrix run` left on the cluster. Results and artifacts are kept."""
    out = _out_folder(out, file)
    if not (out / "cases").is_dir():
        raise InputError(f"{out} holds no matrix run; give the --out that `matrix run` had")
    with open_records(out, file.stem) as folder:
        if not live_releases(folder):
            say("The matrix has no release on the cluster.")
            return
        backend = ClusterBackend(Target(kubeconfig=kubeconfig, context=context, namespace=namespace))
        require_same_cluster(folder, backend)
        for record in list(folder.records.values()):
            for release in remove_releases(folder, backend, record):
                say(f"Removed {release}.")


def _out_folder(out: Path | None, file: Path) -> Path:
    return at_home(out or Path("runs", "matrix-" + re.sub(r"[^\w.-]+", "-", file.stem))).resolve()


@contextlib.contextmanager
def _live_table(current: Mapping[str, CaseResult]) -> Iterator[Callable[[CaseResult], None]]:
    """Yields what to call after each change. On a terminal that redraws a table; elsewhere it prints a line."""
    if not sys.stderr.isatty():

        def log(result: CaseResult) -> None:
            if result.status != PENDING:
                say(f"{result.name}: {result.status}")
            elif result.step is None:
                say(f"{result.name}: {_one_line(result.reason)}")

        yield log
        return
    screen = console(stderr=True)
    # Redrawn on changes alone: the local runner forks, which does not mix with a refresh thread.
    with Live(_table(current, screen.height), console=screen, auto_refresh=False, transient=True) as live:
        yield lambda _: live.update(_table(current, screen.height), refresh=True)


def _table(current: Mapping[str, CaseResult], height: int) -> Table:
    """The running cases first, so that they stay in view in a long matrix."""
    ordered = [result for _, result in results.ranked(current.values(), SPEED)]
    ordered.sort(key=lambda result: result.status != PENDING or result.waiting)
    table = Table(box=None, pad_edge=False, expand=True, caption=results.status_counts(ordered), caption_justify="left")
    table.add_column("Case", no_wrap=True, ratio=2)
    table.add_column("State", no_wrap=True, width=7)
    table.add_column("Tokens/s/GPU", justify="right", width=12)
    table.add_column("", no_wrap=True, ratio=3)
    for result in ordered[: max(1, height - 4)]:
        state = result.status
        if state == PENDING:
            state = "waiting" if result.waiting else "active"
        rate = result.figures.tokens_per_s_per_gpu
        row = (result.name, state, figure(rate) if rate else "", _one_line(result.reason))
        table.add_row(*row, style=_COLOURS.get(result.status))
    return table


def _write_results(out: Path, matrix: str, final: Sequence[CaseResult], by: str | None = None) -> None:
    write_file(out / "results.json", results.results_json(matrix, final, by))
    write_file(out / "junit.xml", results.junit_xml(matrix, final))
    write_file(out / "index.html", page_html(matrix, final, by))


def _print_results(final: Sequence[CaseResult], out: Path, as_json: bool, by: str | None = None) -> None:
    if as_json:
        print_json(results.cases_json(final, by))
    else:
        print_table(*results.table(final, by))
        for _, result in results.ranked(final, by):
            notes = [result.reason] if result.reason else []
            notes += [check.detail for check in result.check_results if check.recorded]
            if notes and result.status != PENDING:
                print(f"\n{result.name} {result.status}: {results.printable_lines('; '.join(notes))}")
            for run in result.runs:
                if run.reason and run.artifacts:
                    print(f"  pilothouse diagnose {shlex.quote(run.artifacts)}")
    all_skipped = all(result.status == SKIPPED for result in final)
    nothing = " Nothing ran, which counts as a failure." if all_skipped else ""
    say(f"\n{results.status_counts(final)}.{nothing} Results: {out / 'index.html'}")


def _one_line(text: str) -> str:
    return results.printable_lines(" ".join(text.split()))
