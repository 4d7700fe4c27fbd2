"""`pilothouse rehearse`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from pilothouse.cli.options import AsJson, takes_recipe
from pilothouse.cli.output import print_json, say
from pilothouse.clients.request import Request
from pilothouse.interrupts import stoppable
from pilothouse.rehearsal import procedure
from pilothouse.rehearsal.results import Findings
from pilothouse.text import printable
from pilothouse_pod.records.formatting import counted

# deploy's flags for the cluster are accepted, so that one line of arguments serves both commands.
Switch = Annotated[bool, typer.Option(hidden=True)]


@takes_recipe(chooses_layout=True)
def rehearse(
    request: Request,
    out: Annotated[
        Path | None, typer.Option(help="An empty folder for the small copy. Default: a new one under runs/.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Go on even if the real run does not fit in memory.")] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", "--dryrun", "-d", help="Only check the values, and say what would not be tried."),
    ] = False,
    as_json: AsJson = False,
    wait: Switch = False,
    prepare: Switch = False,
    skip_checks: Switch = False,
    kubeconfig: Annotated[str, typer.Option(hidden=True)] = "",
    context: Annotated[str, typer.Option("--kube-context", "--context", hidden=True)] = "",
) -> None:
    """Try a small copy of a run on this machine, with the real Megatron-Bridge. It takes the arguments of `deploy`.

    It checks the real values, shrinks the model and samples the data. Then it prepares, trains, kills, resumes, exports
    and generates, and prints each check and what it could not try. It leaves the real run's folders alone.
    Each phase of a programme is tried, from the checkpoint of the one before.
    """
    began = time.monotonic()
    try:
        with stoppable():
            findings = procedure.rehearse(request, out, force=force, dry_run=dry_run, say=say)
    except KeyboardInterrupt:
        say("Interrupted.")
        raise typer.Exit(130) from None
    if as_json:
        print_json(findings.to_json())
    else:
        _print(findings, time.monotonic() - began)
    raise typer.Exit(0 if findings.passed else 1)


def _print(findings: Findings, seconds: float) -> None:
    width = max(10, *(len(check.name) + 1 for check in findings.checks))
    for check in findings.checks:
        first, *others = map(printable, check.detail.splitlines())
        heading = f"{'passed' if check.passed else 'FAILED'}  {check.name:<{width}} "
        print(heading + first, *others, sep="\n" + " " * len(heading))
    lists = {"The copy": findings.changes, "Not tried": findings.not_tried, "Warnings": findings.warnings}
    for title, lines in lists.items():
        if lines:
            print(f"\n{title}:", *map(printable, lines), sep="\n- ")
    if not findings.passed:
        logs = f" `pilothouse diagnose {findings.folder}` may say more." if findings.device else ""
        print(f"\nThe rehearsal failed.{logs}")
    elif findings.device:
        where = "a GPU" if findings.device == "cuda" else "CPUs"
        passed = counted(len(findings.checks), "check")
        print(f"\nAll {passed} passed, on {where} in {seconds:.0f} s. The copy is in {findings.folder}.")
    else:
        print("\nDry run: only the values were checked.")
