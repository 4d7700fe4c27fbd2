"""What a run has learnt, in rows: its validation sets, its scores against the reference, and contamination."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from pilothouse.report.formatting import Rows, Table
from pilothouse.report.model import RunReport
from pilothouse_pod.records.contamination import FOUND
from pilothouse_pod.records.formatting import counted

_ByName = Mapping[str, Mapping[int, float]]


def set_table(report: RunReport) -> Table:
    """Each set's newest validation. Those that rose come first, and the sources, whose names are paths, last."""
    rows: Rows = []
    sets, all_bits, risen = report.validation_sets, report.bits_per_byte, sets_risen(report)
    for name in sorted(sets, key=lambda name: (name not in risen, name.startswith("/"))):
        losses, step = sets[name], max(sets[name])
        best = min(losses, key=lambda each: (math.isnan(losses[each]), losses[each], -each))
        bits = all_bits.get(name, {}).get(step)
        lowest = f"{fixed(losses[best])} at step {best:,}" if best != step else ""
        rows.append((name, fixed(losses[step]), _change(losses), fixed(bits), f"{step:,}", lowest))
    header = ("Validation set", "Loss", "Change", "Bits per byte", "Step", "Lower earlier")
    return _filled(*_with_side_branches(report, header, rows, lambda own: (own.validation_sets, {})))


def sets_risen(report: RunReport) -> list[str]:
    """Those whose loss was higher at the run's last validation than at their one before."""
    sets = report.validation_sets
    last = max((max(losses) for losses in sets.values()), default=0)
    return [name for name, losses in sets.items() if last in losses and _change(losses).startswith("+")]


def score_table(report: RunReport) -> Table:
    """Each task's newest score."""
    rows: Rows = []
    errors, metrics, references = report.score_errors, report.score_metrics, report.reference_scores
    leaked = contaminated_tasks(report)
    for task, values in report.scores.items():
        step, metric = max(values), metrics[task]["metric"]
        if metrics[task]["higher_is_better"] is False:
            metric += ", lower is better"
        theirs, remarks = "", []
        if task in references:
            at, last = max(references[task].items())
            theirs = with_error(last["value"], last["error"]) + ("" if at == step else f" at step {at:,}")
            remarks += ["clearly behind"] if last["behind"] else []
        remarks += ["in the training data"] if task in leaked else []
        score = with_error(values[step], errors.get(task, {}).get(step))
        rows.append((task, score, _change(values), theirs, metric, f"{step:,}", "; ".join(remarks)))
    header = ("Task", "Score", "Change", "Reference", "Metric", "Step", "Note")
    return _filled(*_with_side_branches(report, header, rows, lambda own: (own.scores, own.score_errors)))


def _with_side_branches(
    report: RunReport, header: tuple[str, ...], rows: Rows, read: Callable[[RunReport], tuple[_ByName, _ByName]]
) -> Table:
    """Adds a column for each, with its newest values. `read` gives those, and their errors."""
    cells = {row[0]: dict(enumerate(row)) for row in rows}
    for phase in report.phases:
        values, errors = read(phase.report) if phase.report and not phase.on_curve else ({}, {})
        if not values:
            continue
        last = max(max(by_step) for by_step in values.values())
        for name, by_step in values.items():
            step = max(by_step)
            text = with_error(by_step[step], errors.get(name, {}).get(step))
            cells.setdefault(name, {0: name})[len(header)] = text if step == last else f"{text} at step {step:,}"
        header += (f"{phase.name}, at step {last:,}",)
    return header, [tuple(row.get(index, "") for index in range(len(header))) for row in cells.values()]


def tasks_behind(report: RunReport) -> list[str]:
    """Those that were clearly behind the reference when they were last compared."""
    return [task for task, by_step in report.reference_scores.items() if by_step[max(by_step)]["behind"]]


def contaminated_tasks(report: RunReport) -> list[str]:
    return list(dict.fromkeys(each["task"] for each in report.contamination if each["status"] == FOUND))


def contamination_table(report: RunReport) -> Table:
    """The sources that hold a task's examples, worst first, and then those that were not wholly checked."""
    alike: dict[tuple[str, ...], list[dict[str, Any]]] = {}  # a source may be in several phases
    for each in sorted(report.contamination, key=lambda each: -each["examples_found"] / max(each["examples"], 1)):
        if each["status"] == FOUND:
            examples = f"{each['examples_found']:,} of {each['examples']:,}"
            places = "; ".join(f"{place['file']}, record {place['record']}" for place in each["places"][:2])
            found = (each["task"], each["source"], examples, f"{each['records']:,}", places, each["problem"])
            alike.setdefault(found, []).append(each)
        elif each["problem"]:
            alike.setdefault(("", each["source"], "not known", "", "", each["problem"]), []).append(each)
    rows: Rows = []
    for (_, *cells), entries in alike.items():
        tasks, phases = ([*dict.fromkeys(each.get(key, "") for each in entries)] for key in ("task", "phase"))
        rows.append((tasks[0] if len(tasks) == 1 else counted(len(tasks), "task"), *cells, ", ".join(phases)))
    return _filled(("Examples of", "In source", "Found", "Records", "First in", "Not all checked", "Phase"), rows)


def fixed(value: float | None) -> str:
    if value is None:
        return ""
    return "NaN" if math.isnan(value) else f"{value:.4f}" if abs(value) < 100 else f"{value:,.1f}"


def with_error(value: float, error: float | None) -> str:
    return f"{fixed(value)} ± {fixed(error)}" if error else fixed(value)


def _change(values: Mapping[int, float]) -> str:
    """From the value before the last."""
    last = list(values.values())[-2:]
    if len(last) < 2 or not math.isfinite(last[1] - last[0]):
        return ""
    size = fixed(abs(last[1] - last[0]))
    return size if size == fixed(0) else ("-" if last[1] < last[0] else "+") + size


def _filled(header: tuple[str, ...], rows: Rows) -> Table:
    """Without the columns that are empty."""
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return tuple(header[index] for index in kept), [tuple(row[index] for index in kept) for row in rows]
