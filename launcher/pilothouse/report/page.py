"""The report as one page, verdict first."""

import itertools
import math
from collections.abc import Sequence

from markupsafe import Markup

from pilothouse.report import comparison, formatting, html
from pilothouse.report.curves import training_plots
from pilothouse.report.goodput import PARTS, Goodput
from pilothouse.report.history import FAILED, INTERRUPTED, SUCCEEDED
from pilothouse.report.min_ratio import RatioCheck
from pilothouse.report.model import RunReport
from pilothouse.status.diagnosis.result import in_natural_order
from pilothouse_pod.probe import node_verdicts as health
from pilothouse_pod.telemetry.throughput import speed_rows

_TONES = {SUCCEEDED: "good", FAILED: "bad", INTERRUPTED: "warn"}
_LANES = 12  # with more attempts than this, the timeline is one lane
_LANE_HEIGHT, _LEFT, _WIDTH = 22, 70, 1030


def report_page(report: RunReport, acceptance: RatioCheck | None = None) -> str:
    history = report.history
    tiles = speed_rows(report.speed)
    tiles += [("Of published", f"{report.ratio:.1%}")] if report.ratio else []
    tiles += [("Final loss", formatting.loss_text(report.final_loss))] if report.final_loss is not None else []
    tiles += [("Goodput", f"{report.goodput.fraction:.1%}")] if report.goodput and report.steps else []
    attempts = html.table(formatting.ATTEMPT_HEADER, formatting.attempt_rows(report))
    versions = {f"version of {name}": version for name, version in history.versions.items()}
    pods = [
        (number, pod.index, pod.name, pod.node, pod.outcome or "no exit record")
        for number, attempt in enumerate(history.attempts, 1)
        for pod in attempt.pods
    ]
    probed = health.table(history.probe) if history.probe and history.probe.typical else [()]
    return html.page(
        title=f"{report.name}: {report.status}",
        verdict=formatting.verdict(report),
        tone=_tone(report, acceptance),
        subtitle=formatting.subject(report),
        notes=[
            *([acceptance.reason] if acceptance else []),
            *formatting.alerts(report),
            *(f"Warning: {warning}." for warning in report.warnings),
        ],
        tiles=tiles,
        sections=[
            ("Training", training_plots([report], [report.name])),
            ("Stages before training", html.table(("Stage", "Lasted", "Outcome"), formatting.stage_rows(report))),
            ("Attempts", (_timeline(report.goodput) if report.goodput else Markup()) + attempts),
            ("Events", html.table(formatting.EVENT_HEADER, formatting.event_rows(report))),
            ("Figures", html.table(("Figure", "Value"), formatting.figure_rows(report))),
            ("The probe's figures", html.table(probed[0], probed[1:])),
            ("Configuration", html.table(("Setting", "Value"), (report.settings | versions).items())),
            ("Pods and nodes", html.table(("Attempt", "Index", "Pod", "Node", "Outcome"), pods)),
            ("Nodes", html.table(("From attempt", "Nodes"), _rosters(report))),
        ],
    )


def _tone(report: RunReport, acceptance: RatioCheck | None) -> str:
    if acceptance and not acceptance.passed:
        return "bad"
    if report.status != FAILED and (report.history.silent_s or math.isnan(report.final_loss or 0)):
        return "warn"
    return _TONES.get(report.status, "")


def _rosters(report: RunReport) -> list[tuple[int, str]]:
    """Of the attempts whose pods were not read, each that has other nodes than the one before."""
    attempts = enumerate(report.history.attempts, 1)
    lists = [(n, ", ".join(sorted(each.nodes, key=in_natural_order))) for n, each in attempts if not each.pods]
    return [next(same) for nodes, same in itertools.groupby(lists, key=lambda row: row[1]) if nodes]


def _timeline(goodput: Goodput) -> Markup:
    count = goodput.spans[-1].attempt
    lanes = [f"Attempt {number + 1}" for number in range(count)] if count <= _LANES else ["All attempts"]
    origin, scale = goodput.spans[0].start, _WIDTH / goodput.wall_s
    bars = [
        (
            span.part,
            round(_LEFT + (span.start - origin) * scale, 2),
            min(span.attempt - 1, len(lanes) - 1) * _LANE_HEIGHT,
            round((span.end - span.start) * scale, 2),
            f"{PARTS[span.part]}: {formatting.duration(span.end - span.start)} from {formatting.clock(span.start)} UTC",
        )
        for span in goodput.spans
    ]
    legend = [(part, f"{title}, {formatting.duration(goodput.seconds(part))}") for part, title in PARTS.items()]
    labels = [(index * _LANE_HEIGHT, label) for index, label in enumerate(lanes)]
    return html.part("timeline", labels, bars, legend, len(lanes) * _LANE_HEIGHT)


def comparison_page(reports: Sequence[RunReport]) -> str:
    names = comparison.labels(reports)
    figures, settings = comparison.rows(reports)
    return html.page(
        title=f"{len(reports)} runs compared",
        verdict=f"{len(reports)} runs compared",
        tone="",
        subtitle=f"Speed is set against {names[0]}.",
        notes=[
            f"Warning: {name}: {text}." for name, each in zip(names, reports, strict=True) for text in each.warnings
        ],
        sections=[
            ("Training", training_plots(reports, names)),
            ("Figures", html.table(("", *names), figures)),
            ("Settings that differ", html.table(("", *names), settings)),
        ],
    )
