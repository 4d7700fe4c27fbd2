"""`pilothouse diagnose`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, Namespace
from pilothouse.cli.output import print_json, reading, say
from pilothouse.clients.request import Target
from pilothouse.status.diagnosis.diagnose import diagnose as find_cause
from pilothouse.text import printable

_PATH_HELP = "A release, a run folder, a gs:// prefix, a folder of plain logs, one log, or - for standard input."
_HEADINGS = {"failed": "Failed", "interrupted": "Stopped", "waiting": "Cannot start"}
_EARLIER_SHOWN = 10


def diagnose(
    path: Annotated[str, typer.Argument(metavar="PATH", help=_PATH_HELP, show_default=False)],
    attempt: Annotated[
        int | None, typer.Option(help="Examine this attempt, counted from 1. Default: the last.")
    ] = None,
    phase: Annotated[
        str,
        typer.Option(
            help="The phase of a programme. Default: the first that has failed, or else the current one.",
            show_default=False,
        ),
    ] = "",
    release: Annotated[
        bool, typer.Option("--release", help="Take PATH as a release's name, even if a folder has the same name.")
    ] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: AsJson = False,
) -> None:
    """Find out why a run failed: which pod failed first, the cause, and what to do.

    It exits with 0 whenever it could read PATH, whether or not it found a failure.
    """
    target = Target(kubeconfig=kubeconfig, context=context, namespace=namespace)
    with reading():
        result = find_cause(path, target, attempt=attempt, release=release, phase=phase).to_json()
    for note in result["notes"]:
        say(f"notice: {printable(note)}")
    if as_json:
        print_json(result)
    else:
        print("\n".join(map(printable, _lines(result))))


def _lines(result: dict[str, Any]) -> Iterator[str]:
    phase = f"Phase {result['phase']}: " if result["phase"] else ""
    if result["cause"]:
        stage = f" in stage {result['stage']}" if result["stage"] not in (None, "workload") else ""
        yield f"{phase}{_HEADINGS[result['status']]}{stage} ({result['cause']}): {result['summary']}"
        yield from _details(result, _others(result))
    else:
        yield phase + result["summary"]
    for warning in result["warnings"]:
        yield ""
        yield f"Warning ({warning['cause']}): {warning['summary']}"
        yield from _details(warning)
    earlier = result["earlier"]
    if earlier:
        yield ""
        yield "Earlier failures" + (f" (the last {_EARLIER_SHOWN}):" if len(earlier) > _EARLIER_SHOWN else ":")
        for failure in earlier[-_EARLIER_SHOWN:]:
            yield f"  {failure['cause']}: {_where(failure) or failure['source']}"


def _details(finding: dict[str, Any], others: str = "") -> Iterator[str]:
    file, line = finding["file"], finding["line"]
    place = file
    if line:
        place = f"{file}:{line}" if file else f"line {line}"
    rows = {
        "Where": _where(finding),
        "Log": place,
        "Evidence": finding["evidence"],
        "Others": others,
        "Advice": finding["advice"],
    }
    yield from (f"  {title:<9} {text}" for title, text in rows.items() if text)


def _where(finding: dict[str, Any]) -> str:
    parts = [f"{key} {finding[key]}" for key in ("attempt", "pod", "node", "rank") if finding[key] is not None]
    if finding["time"]:
        parts.append(f"at {finding['time']}")
    return ", ".join(parts)


def _others(result: dict[str, Any]) -> str:
    counts = {"with the same error": result["alike"], "with only errors caused by another pod": result["echoes"]}
    return "; ".join(f"{count} of {result['logs']} logs {what}" for what, count in counts.items() if count)
