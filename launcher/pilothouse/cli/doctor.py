"""`pilothouse doctor`."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import TextIO

import typer

from pilothouse.cli.options import AsJson, Context, Kubeconfig, takes_recipe
from pilothouse.cli.output import print_json, print_notices
from pilothouse.clients.kube import connect
from pilothouse.clients.request import Request, Target
from pilothouse.cluster.doctor.examination import examine_all
from pilothouse.errors import InputError
from pilothouse.status.findings import Finding
from pilothouse.text import printable
from pilothouse.values.phases import texts_once
from pilothouse.values.rendering import render_all
from pilothouse_pod.records.formatting import counted


def print_findings(findings: Iterable[Finding], file: TextIO | None = None) -> None:
    """Prints each finding on a line, with its fix below. `file` defaults to stderr."""
    for finding in findings:
        print(printable(f"{finding.level:<8} {finding.check}: {finding.message}"), file=file or sys.stderr)
        if finding.fix:
            print(printable(f"{'':<8} fix: {finding.fix}"), file=file or sys.stderr)


@takes_recipe()
def doctor(request: Request, kubeconfig: Kubeconfig = None, context: Context = None, as_json: AsJson = False) -> None:
    """Check that the cluster can start a run, and say how to fix each problem. It changes nothing.

    An error means that the run can never start as it is, and the command exits 1.
    A warning means that the run may wait, cost more or fail later.
    """
    parts = render_all(request)
    if parts[0].run.platform.name == "local":
        raise InputError("platform local needs no cluster; use `pilothouse run`, or choose another --platform")
    cluster = connect(Target(kubeconfig=kubeconfig, context=context, namespace=request.namespace))
    if parts[0].run.namespace != cluster.namespace:
        parts = render_all(dataclasses.replace(request, namespace=cluster.namespace))
    print_notices(texts_once({part.run.phase.name: part.run.notices for part in parts}))
    findings = examine_all(cluster, parts)
    levels = [finding.level for finding in findings]
    if as_json:
        where = {"context": cluster.context, "namespace": cluster.namespace}
        print_json({"ok": "error" not in levels, **where, "findings": list(map(dataclasses.asdict, findings))})
    else:
        print_findings(findings, sys.stdout)
        errors, warnings = counted(levels.count("error"), "error"), counted(levels.count("warning"), "warning")
        print(f"\n{errors}, {warnings}, {levels.count('unknown')} unknown.")
    if "error" in levels:
        raise typer.Exit(1)
