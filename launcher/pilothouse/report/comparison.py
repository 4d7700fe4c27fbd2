"""Runs side by side: their figures, and only the settings in which they differ."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pilothouse.errors import InputError
from pilothouse.report.build import reports_for
from pilothouse.report.equal_tokens import BY_NAME, at_equal_tokens
from pilothouse.report.formatting import Rows, gigabytes, loss_text
from pilothouse.report.inventory import phases_at, runs_at
from pilothouse.report.model import RunReport, finite
from pilothouse.report.quality import fixed, with_error
from pilothouse.text import short_count
from pilothouse.values.site import dollars
from pilothouse_pod.records.formatting import duration
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.throughput import figure

UNSET = "-"
MAX_RUNS = 200
_OF_SPEED = (
    *("figures_of", "attempts", "step_time_s", "tokens_per_s_per_gpu", "ratio_to_first", "published_ratio"),
    *("tflops_per_gpu", "mfu", "peak_memory_bytes", "time_to_first_step_s", "goodput"),
)
_LINKS = ("checkpoint.loadFrom", "checkpoint.pretrained")


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    text: Callable[[Any], str]
    values: list[Any]
    errors: Sequence[float | None] = ()  # of a score

    @property
    def cells(self) -> list[str]:
        pairs = itertools.zip_longest(self.values, self.errors)
        return [UNSET if value is None else with_error(value, e) if e else self.text(value) for value, e in pairs]


def reports_at(
    locations: Sequence[str], given: Run | None, warnings: list[str], price: float | None = None
) -> list[RunReport]:
    """A folder that holds several runs gives a report for each. `given` describes the plain logs.

    A programme counts as one run among others, and by itself as its phases.
    """
    found = []
    for location in locations:
        found += runs_at(location, warnings)
    if len(found) == 1:
        found = phases_at(found[0]) or found
    if len(found) < 2:
        raise InputError(
            f"compare needs two or more runs, and {' '.join(locations)} is only one; use `pilothouse report`"
        )
    if len(found) > MAX_RUNS:
        raise InputError(f"found {len(found):,} runs, over the limit of {MAX_RUNS}; name a folder further down")
    return [dataclasses.replace(report, price=price) for report in reports_for(found, given)]


def to_json(reports: Sequence[RunReport]) -> dict[str, Any]:
    ratios = next((each.values for each in measures(reports) if each.key == "ratio_to_first"), [None] * len(reports))
    runs = [each.to_json() | {"ratio_to_first": finite(ratio)} for each, ratio in zip(reports, ratios, strict=True)]
    equal = {each.key: {"tokens": each.tokens, "values": each.values} for each in at_equal_tokens(reports)}
    return {"runs": runs, "differences": differing_settings(reports), "at_equal_tokens": equal}


def columns(reports: Sequence[RunReport]) -> dict[str, Sequence[Any]]:
    """Those of the CSV, which has a row for each run."""
    found: dict[str, Sequence[Any]] = {"run": labels(reports)}
    for measure in measures(reports):
        found[measure.key] = measure.values
        if any(measure.errors):
            found[measure.key.replace(":", "_error:", 1)] = measure.errors
    return found | differing_settings(reports)


def measures(reports: Sequence[RunReport]) -> list[Measure]:
    """The figures that at least one run has. Speed is also given as a share of the first run's."""
    share = "{:.1%}".format
    base = reports[0].speed.tokens_per_s_per_gpu
    readers: list[tuple[str, str, Callable[[Any], str], Callable[[RunReport], Any]]] = [
        ("status", "Status", str, lambda r: r.status),
        ("last_step", "Last step", "{:,}".format, lambda r: r.steps.numbers[-1] if r.steps else None),
        ("parent", "Parent", str, lambda r: r.history.parent.name if r.history.parent else None),
        ("parent_step", "Parent's step", "{:,}".format, lambda r: r.history.parent.step if r.history.parent else None),
        ("tokens_trained", "Tokens trained", "{:,}".format, lambda r: r.tokens_trained),
        ("figures_of", "Speed of phase", str, lambda r: r.run.phase.name if r.phases and r.run else None),
        ("attempts", "Attempts", str, lambda r: len(r.history.attempts)),
        ("step_time_s", "Step time (s)", figure, lambda r: r.speed.step_time_s),
        ("tokens_per_s_per_gpu", "Tokens/s/GPU", figure, lambda r: r.speed.tokens_per_s_per_gpu),
        ("ratio_to_first", "Against the first", "{:.3f}".format, lambda r: _ratio(r.speed.tokens_per_s_per_gpu, base)),
        ("published_ratio", "Against published", "{:.3f}".format, lambda r: r.ratio),
        ("tflops_per_gpu", "TFLOP/s/GPU", figure, lambda r: r.speed.tflops_per_gpu),
        ("mfu", "MFU", share, lambda r: r.speed.mfu),
        ("peak_memory_bytes", "Peak memory", gigabytes, lambda r: r.history.allocated_bytes or None),
        ("final_loss", "Final loss", loss_text, lambda r: r.final_loss),
        ("final_validation_loss", "Validation loss", loss_text, lambda r: r.final_validation_loss),
        ("time_to_first_step_s", "Start to first step", duration, lambda r: r.time_to_first_step_s),
        ("goodput", "Goodput", share, lambda r: r.goodput.fraction if r.goodput and r.steps else None),
        ("gpu_hours", "GPU-hours", figure, lambda r: r.gpu_hours()),
        ("cost_usd", "Cost", dollars, lambda r: r.cost_usd),
    ]
    found = [Measure(key, title, text, [*map(read, reports)]) for key, title, text, read in readers]
    return [measure for measure in (*found, *_newest(reports)) if any(value is not None for value in measure.values)]


def _newest(reports: Sequence[RunReport]) -> Iterator[Measure]:
    """Each run's last figure for each set and each task."""
    for kind, (title, read) in BY_NAME.items():
        tables = [*map(read, reports)]
        errors = [report.score_errors for report in reports] if kind == "score" else []
        for name in dict.fromkeys(itertools.chain(*tables)):
            steps = [max(table.get(name, ()), default=-1) for table in tables]
            values, spreads = (
                [table.get(name, {}).get(step) for table, step in zip(each, steps, strict=False)]
                for each in (tables, errors)
            )
            yield Measure(f"{kind}:{name}", f"{title}: {name}", fixed, values, spreads)


def differing_settings(reports: Sequence[RunReport]) -> dict[str, list[str | None]]:
    """Setting -> its value in each run, None where unset. A log whose settings are unknown is not compared."""
    tables = [report.settings for report in reports]
    if all(report.phases for report in reports):
        tables = [_settings_by_phase(report) for report in reports]
    differing = {}
    for name in dict.fromkeys(itertools.chain(*tables)):
        if len({table.get(name) for table in tables if table}) > 1:
            differing[name] = [table.get(name) for table in tables]
    return differing


def _settings_by_phase(report: RunReport) -> dict[str, str]:
    """The folders that link a programme's phases are its own, and would always differ."""
    table: dict[str, str] = {}
    for phase in report.phases:
        own = phase.own.settings if phase.own else {}
        if phase.parent:
            own = {key: value for key, value in own.items() if key not in _LINKS} | {"from": phase.parent}
        table |= {f"{phase.name}: {key}": value for key, value in own.items()}
    return table


def rows(reports: Sequence[RunReport]) -> tuple[Rows, Rows]:
    """The figures and the settings that differ, each row with its title and a cell for each run."""
    speed_last = any(report.is_training for report in reports)
    ordered = sorted(measures(reports), key=lambda measure: speed_last and measure.key in _OF_SPEED)
    figures: Rows = [(measure.title, *measure.cells) for measure in ordered]
    settings: Rows = []
    for name, values in differing_settings(reports).items():
        settings.append((name, *(value or UNSET for value in values)))
    return figures, settings


def equal_token_rows(reports: Sequence[RunReport]) -> Rows:
    """A title, the tokens and a cell for each run, wherever training runs have come to different lengths."""
    found = at_equal_tokens(reports) if any(report.is_training for report in reports) else []
    return [
        (each.title, short_count(each.tokens), *(fixed(value) or UNSET for value in each.values))
        for each in found
        if not each.is_last
    ]


def labels(reports: Sequence[RunReport]) -> list[str]:
    """Each run's location, without the folders that all of them share."""
    paths = [report.history.location.split("/") for report in reports]
    shared = 0
    while all(len(path) > shared + 1 and path[shared] == paths[0][shared] for path in paths):
        shared += 1
    return ["/".join(path[shared:]) for path in paths]


def warnings_of(reports: Sequence[RunReport]) -> list[str]:
    """Every report's warnings, each after its run's label."""
    warnings = []
    for label, report in zip(labels(reports), reports, strict=True):
        warnings += [f"{label}: {text}" for text in report.warnings]
    return warnings


def _ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value and base else None
