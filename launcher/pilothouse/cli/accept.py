"""`pilothouse accept`."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, takes_recipe
from pilothouse.cli.output import print_json, say
from pilothouse.cli.report import print_rows
from pilothouse.clients.kube_kinds import NODE
from pilothouse.clients.request import Request, Target
from pilothouse.cluster import nodes
from pilothouse.cluster.acceptance.outcome import Acceptance
from pilothouse.cluster.acceptance.page import acceptance_page
from pilothouse.cluster.acceptance.procedure import Procedure
from pilothouse.errors import InputError, PilothouseError
from pilothouse.interrupts import stoppable
from pilothouse.report.html import write_page
from pilothouse.report.min_ratio import parse_ratio
from pilothouse.text import at_home, printable
from pilothouse_pod.probe import node_verdicts
from pilothouse_pod.probe.node_verdicts import FAIL, UNTESTED

_ROWS_SHOWN = 40


@takes_recipe(as_option=True)
def accept(
    command: typer.Context,
    request: Request,
    recipe: str | None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write the report page. Default: accept-TIME.html.")
    ] = None,
    burn_in: Annotated[
        str | None, typer.Option(metavar="30m", help="Also run every GPU at full load for this long.")
    ] = None,
    min_ratio: Annotated[
        str | None, typer.Option(metavar="0.95", help="The share of NVIDIA's published speed that --recipe must reach.")
    ] = None,
    quarantine: Annotated[bool, typer.Option("--quarantine", help="Quarantine the nodes that fail.")] = False,
    read_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read the results from this folder, where the bucket is mounted.")
    ] = None,
    skip_checks: Annotated[bool, typer.Option("--skip-checks", help="Do not check the cluster first.")] = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Test the GPUs and network of every node in a queue, and name the slow or faulty ones.

    It writes the result as one HTML page, and exits 1 unless every node passes.
    With --recipe, it then runs that benchmark on the nodes that passed. Ctrl-C removes all that it has started.
    """
    if min_ratio is not None and not recipe:
        raise InputError("--min-ratio applies only to a benchmark; add --recipe NAME, or leave it out")
    floor = parse_ratio(min_ratio or "0.95")
    name = command.params["name"] or time.strftime("accept-%Y%m%d-%H%M%S", time.gmtime())
    request = dataclasses.replace(request, name=name)
    if burn_in is not None:
        request = request.with_values({"probe.burnIn": burn_in})
    page = _writable(html or Path(f"{name}.html"))
    procedure = Procedure(request, Target(kubeconfig=kubeconfig, context=context), read_from, _log_progress)
    if recipe:
        procedure.check_benchmark()
    if quarantine and not procedure.cluster.allows("patch", NODE):
        raise PilothouseError(
            "--quarantine needs the pilothouse-operator role of docs/administer/keeper.md; nothing was tested"
        )
    if not skip_checks:
        procedure.check_cluster()
    outcome, interrupted = procedure.outcome, False
    try:
        with stoppable():
            procedure.probe_all()
            if recipe:
                procedure.run_benchmark(recipe, floor)
            if quarantine:
                for node in outcome.judged().of(FAIL):
                    nodes.quarantine(procedure.cluster, node.name, f"It failed {name}. {node.evidence}.")
                    outcome.quarantined.append(node.name)
    except KeyboardInterrupt:
        interrupted = outcome.unfinished = True
        say("Interrupted.")
    except PilothouseError as error:  # what was measured until then is worth keeping
        outcome.unfinished = True
        say(f"error: {error}")
    if outcome.surveys or not interrupted:
        _print(outcome, as_json)
        write_page(page, acceptance_page(outcome))
        say(f"Wrote {page}.")
    if interrupted:
        raise typer.Exit(130)
    raise typer.Exit(0 if outcome.accepted(outcome.judged()) else 1)


def _log_progress(text: str) -> None:
    say(printable(f"{time.strftime('%H:%M:%S')} {text}"))


def _writable(path: Path) -> Path:
    path = at_home(path)
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    right_kind = not path.is_dir() if nearest == path else nearest.is_dir()
    if not right_kind or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write {path}; give --html a file in a folder that you can write")
    return path


def _print(outcome: Acceptance, as_json: bool) -> None:
    if as_json:
        print_json(outcome.to_json())
        return
    judgement, benchmark = outcome.judged(), outcome.benchmark
    lines = [outcome.sentence(judgement), *node_verdicts.remarks(judgement)]
    if benchmark:
        lines.append(f"{benchmark.recipe}: {benchmark.reason}")
    not_passed = [*judgement.of(FAIL), *judgement.of(UNTESTED)[:_ROWS_SHOWN]]
    lines += [f"{node.name}: {node.verdict}. {node.evidence}." for node in not_passed]
    if outcome.quarantined:
        lines.append(f"Quarantined {', '.join(outcome.quarantined)}.")
    print("\n".join(map(printable, lines)))
    header, *rows = node_verdicts.table(judgement)
    print_rows(header, rows[:_ROWS_SHOWN] if judgement.typical else [])
