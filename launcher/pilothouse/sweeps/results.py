"""The results of a matrix: their order, a table's cells, results.json and JUnit XML.

results.json is stored data, which later releases read as a baseline.
"""

import dataclasses
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree import ElementTree

from pilothouse import __version__
from pilothouse.report.formatting import loss_text
from pilothouse.sweeps.cases import Case
from pilothouse.sweeps.records import FAILED, FORMAT
from pilothouse.sweeps.verdicts import (
    ERROR,
    LOSS,
    PASSED,
    PENDING,
    SKIPPED,
    STATUSES,
    CaseResult,
    all_have_validation_loss,
    loss_of,
    rank_by,
)
from pilothouse.text import printable
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.telemetry.throughput import figure

_HEADER = ("Rank", "Case", "Result", "Layout", "GPUs", "Tokens/s/GPU", "TFLOP/s/GPU", "MFU", "Step (s)", "Checks")
_RUN_FIELDS = ("phase", "release", "state", "artifacts", "started_at", "finished_at")
_JUNIT_TAGS = {FAILED: "failure", ERROR: "error", PENDING: "error", SKIPPED: "skipped"}


def ranked(results: Iterable[CaseResult], by: str | None = None) -> list[tuple[int | None, CaseResult]]:
    """Best first. Only a case that passed has a rank: a fast run with the wrong losses must not lead the table."""
    listed = list(results)
    by_loss, validation = rank_by(listed, by) == LOSS, all_have_validation_loss(listed)

    def score(result: CaseResult) -> tuple[float, ...] | None:
        if by_loss:
            loss = loss_of(result, validation)
            return None if loss is None or math.isnan(loss) else (loss,)
        figures = result.figures
        return (-(figures.tokens_per_s_per_gpu or 0), figures.step_time_s) if figures.step_time_s else None

    ordered = sorted(listed, key=lambda result: (STATUSES.index(result.status), score(result) or (math.inf,)))
    return [
        (place if result.status == PASSED and score(result) else None, result)
        for place, result in enumerate(ordered, 1)
    ]


def table(results: Iterable[CaseResult], by: str | None = None) -> tuple[list[str], list[list[str]]]:
    """The header and the ranked rows, without the columns that no case fills."""
    listed = list(results)
    by, validation = rank_by(listed, by), all_have_validation_loss(listed)
    header = (*_HEADER[:3], "Validation loss" if validation else "Final loss", *_HEADER[3:])
    rows = [
        _cells(rank, result, loss_of(result, validation) if by == LOSS else None) for rank, result in ranked(listed, by)
    ]
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return [header[column] for column in used], [[row[column] for column in used] for row in rows]


def _cells(rank: int | None, result: CaseResult, loss: float | None) -> list[str]:
    run, figures = result.prepared.run, result.figures
    tokens, tflops, seconds = (
        "" if value is None else figure(value)
        for value in (figures.tokens_per_s_per_gpu, figures.tflops_per_gpu, figures.step_time_s)
    )
    checks = ", ".join(f"{check.check} {'ok' if check.passed else 'FAILED'}" for check in result.check_results)
    mfu = "" if figures.mfu is None else f"{figures.mfu:.1%}"
    return [
        str(rank or ""),
        result.name,
        result.status,
        "" if loss is None else loss_text(loss),
        layout_of(result),
        str(run.gpus),
        tokens,
        tflops,
        mfu,
        seconds,
        checks,
    ]


def layout_of(result: CaseResult) -> str:
    run = result.prepared.run
    return run.layout.label() if engine_of(run).built_in else ""


def status_counts(results: Iterable[CaseResult]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])


def succeeded(results: Sequence[CaseResult]) -> bool:
    """False if every case was skipped, as nothing was tested then."""
    return {result.status for result in results} - {SKIPPED} == {PASSED}


def printable_lines(text: str) -> str:
    """Text from a trainer, made safe for a terminal and legal in XML."""
    return re.sub("[\ufffe\uffff]", " ", "\n".join(map(printable, text.split("\n"))))


def shown_values(case: Case, keys: Iterable[str]) -> dict[str, Any]:
    """Values for a file or a terminal, with tokens masked."""
    named = {key: value for key, value in case.values.items() if isinstance(value, str)}
    words = []
    for value in case.values.values():
        for item in value if isinstance(value, list) else ():
            if isinstance(item, dict) and "name" in item:
                named[str(item["name"])] = str(item.get("value") or "")
            words.append(str(item))
    redactor = Redactor(named, words, secret_names=("workload.hfToken", "workload.wandbKey"))
    return {key: redactor.tree(case.values[key]) for key in keys if key in case.values}


def cases_json(results: Iterable[CaseResult], by: str | None = None) -> list[dict[str, Any]]:
    return [
        {
            "name": result.name,
            "status": result.status,
            "reason": result.reason,
            "rank": rank,
            "completed": result.completed,
            "values": shown_values(result.prepared.case, result.prepared.case.swept),
            "layout": layout_of(result),
            "gpus": result.prepared.run.gpus,
            **dataclasses.asdict(result.figures),
            "checks": [
                {"check": check.check, "passed": check.passed, "detail": check.detail} for check in result.check_results
            ],
            "runs": [{key: getattr(run, key) for key in _RUN_FIELDS} for run in result.runs],
        }
        for rank, result in ranked(results, by)
    ]


def results_json(matrix: str, results: Sequence[CaseResult], by: str | None = None) -> str:
    data = {"format": FORMAT, "matrix": matrix, "version": __version__, "passed": succeeded(results)}
    by = rank_by(results, by)
    ranking = {"ranked_by": by, "cases": cases_json(results, by)}
    return json.dumps(data | ranking, indent=1, allow_nan=False) + "\n"


def junit_xml(matrix: str, results: Sequence[CaseResult]) -> str:
    """In the file's order. A case that was interrupted is an error, so that CI never takes half a matrix as a pass."""
    tags = Counter(_JUNIT_TAGS.get(result.status) for result in results)
    seconds = [sum(run.finished_at - run.started_at for run in result.runs if run.finished_at) for result in results]
    totals = {
        "name": printable_lines(matrix),
        "tests": str(len(results)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "skipped": str(tags["skipped"]),
        "time": f"{sum(seconds):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals)
    for result, time_s in zip(results, seconds, strict=True):
        case = ElementTree.SubElement(
            suite, "testcase", classname=totals["name"], name=result.name, time=f"{time_s:.3f}"
        )
        if result.status in _JUNIT_TAGS:
            reason = printable_lines(f"not finished: {result.reason}" if result.status == PENDING else result.reason)
            ElementTree.SubElement(case, _JUNIT_TAGS[result.status], message=reason.split("\n")[0]).text = reason
        lines = [f"{check.check}: {check.detail}" for check in result.check_results]
        lines += [f"{run.phase}: {run.artifacts}" for run in result.runs if run.artifacts]
        if lines:
            ElementTree.SubElement(case, "system-out").text = printable_lines("\n".join(lines))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
