"""The report as one page, verdict first."""

import itertools
import math
from collections.abc import Callable, Sequence

from markupsafe import Markup

from pilothouse.report import comparison, curves, formatting, html, quality
from pilothouse.report.goodput import PARTS, Goodput
from pilothouse.report.headlines import headlines
from pilothouse.report.history import FAILED, INTERRUPTED, SUCCEEDED
from pilothouse.report.lines import lines_of
from pilothouse.report.min_ratio import RatioCheck
from pilothouse.report.model import RunReport
from pilothouse.status.diagnosis.result import in_natural_order
from pilothouse.text import short_count
from pilothouse_pod.probe import node_verdicts as health
from pilothouse_pod.records.formatting import duration
from pilothouse_pod.telemetry.throughput import speed_rows

_TONES = {SUCCEEDED: "good", FAILED: "bad", INTERRUPTED: "warn"}
_ROWS_SHOWN = 6  # of a table that may have one for every source
_LANES = 12  # with more attempts than this, the timeline is one lane
_LANE_HEIGHT, _LEFT, _WIDTH = 22, 70, 1030


def report_page(report: RunReport, acceptance: RatioCheck | None = None) -> str:
    """A training run's has what it learnt first, and a benchmark's how fast it went."""
    (lines,) = lines_of([report], [report.name])
    charts = curves.charts_for(lines, "tokens" if report.is_training else "steps")
    notes = formatting.alerts(report) + [f"Warning: {warning}." for warning in report.warnings]
    if acceptance:
        notes.insert(0, acceptance.reason)
    cards = headlines(report)
    attempts = _table(report, formatting.ATTEMPT_HEADER, formatting.attempt_rows)
    learning = [
        ("Losses", charts.grid(curves.loss_plots(lines)) + html.table(*quality.set_table(report), _ROWS_SHOWN)),
        ("Scores", _scores(report, charts.grid(curves.score_plots(lines, with_reference=True)))),
        ("Contamination", html.table(*quality.contamination_table(report), _ROWS_SHOWN)),
        ("Phases", html.table(formatting.PHASE_HEADER, formatting.phase_rows(report))),
        ("The trainer's figures", charts.grid(curves.trainer_plots(lines))),
    ]
    speed = [("Speed", charts.grid(curves.speed_plots(lines, report)))]
    return html.page(
        title=f"{report.name}: {report.status}",
        verdict=formatting.verdict(report),
        tone=_tone(report, acceptance),
        subtitle=formatting.subject(report),
        notes=notes,
        tiles=[] if report.is_training else _benchmark_tiles(report),
        cards=html.part("cards", cards) if cards else None,
        sections=[
            *(learning + speed if report.is_training else speed + learning),
            ("Attempts", (_timeline(report, report.goodput) if report.goodput else Markup()) + attempts),
            ("Events", _table(report, formatting.EVENT_HEADER, formatting.event_rows)),
            ("Figures", html.table(("Figure", "Value"), formatting.figure_rows(report))),
            ("Stages", _table(report, formatting.STAGE_HEADER, formatting.stage_rows)),
            ("Data", html.table(formatting.SOURCE_HEADER, formatting.source_rows(report), _ROWS_SHOWN)),
            ("Details", _details(report)),
        ],
        charts=charts,
    )


def _benchmark_tiles(report: RunReport) -> list[tuple[str, str]]:
    tiles = speed_rows(report.speed)
    if report.tokens_trained:
        tiles.append(("Tokens trained", short_count(report.tokens_trained)))
    if report.history.parent:
        tiles.append(("Parent", str(report.history.parent)))
    if report.ratio:
        tiles.append(("Of published", f"{report.ratio:.1%}"))
    if report.final_loss is not None:
        tiles.append(("Final loss", formatting.loss_text(report.final_loss)))
    if report.goodput and report.steps:
        tiles.append(("Goodput", f"{report.goodput.fraction:.1%}"))
    return tiles


def _scores(report: RunReport, charts: Markup) -> Markup:
    table = html.table(*quality.score_table(report), curves.MOST_SCORE_CHARTS)
    if not table:
        return table
    text = "Each ± and each bar is one standard error."
    if report.reference_scores:
        text += f" The reference, dashed, is {report.reference} at equal tokens."
    return table + html.part("note", text) + charts


def _details(report: RunReport) -> Markup:
    history = report.history
    versions = {f"version of {name}": version for name, version in history.versions.items()}
    probed = health.table(history.probe) if history.probe and history.probe.typical else [()]
    tables = {
        "The probe's figures": html.table(probed[0], probed[1:]),
        "Settings that differ between the phases": _phase_settings(report),
        "Configuration": html.table(("Setting", "Value"), (report.settings | versions).items()),
        "Pods and nodes": _table(report, ("Attempt", "Index", "Pod", "Node", "Outcome"), _pod_rows),
        "Nodes": _table(report, ("From attempt", "Nodes"), _node_lists),
    }
    return Markup().join(html.folded(title, table) for title, table in tables.items())


def _table(report: RunReport, header: tuple[str, ...], rows_of: Callable[[RunReport], formatting.Rows]) -> Markup:
    return html.table(*formatting.by_phase(report, header, rows_of))


def _pod_rows(report: RunReport) -> formatting.Rows:
    return [
        (str(number), str(pod.index), pod.name, pod.node, pod.outcome or "no exit record")
        for number, attempt in enumerate(report.history.attempts, 1)
        for pod in attempt.pods
    ]


def _phase_settings(report: RunReport) -> Markup:
    trained = {phase.name: phase.own for phase in report.phases if phase.own and phase.own.history.attempts}
    return html.table(("", *trained), comparison.rows(list(trained.values()))[1]) if trained else Markup()


def _tone(report: RunReport, acceptance: RatioCheck | None) -> str:
    if acceptance and not acceptance.passed:
        return "bad"
    is_doubtful = report.history.silent_s or math.isnan(report.final_loss or 0) or quality.tasks_behind(report)
    if report.status != FAILED and is_doubtful:
        return "warn"
    return _TONES.get(report.status, "")


def _node_lists(report: RunReport) -> formatting.Rows:
    """For attempts whose pods were not read one by one: their nodes, wherever those changed."""
    rows: formatting.Rows = []
    previous = ""
    for number, attempt in enumerate(report.history.attempts, 1):
        if not attempt.pods:
            nodes = ", ".join(sorted(attempt.nodes, key=in_natural_order))
            if nodes and nodes != previous:
                rows.append((str(number), nodes))
            previous = nodes
    return rows


def _timeline(report: RunReport, goodput: Goodput) -> Markup:
    count = goodput.spans[-1].attempt
    lane_of = [f"Attempt {number + 1}" if count <= _LANES else "All attempts" for number in range(count)]
    if report.phases:
        lane_of = [phase.name for phase in report.phases if phase.own for _ in phase.own.history.attempts]
    lanes = list(dict.fromkeys(lane_of))
    origin = goodput.spans[0].start
    scale = _WIDTH / (max(span.end for span in goodput.spans) - origin)
    bars = [
        (
            span.part,
            round(_LEFT + (span.start - origin) * scale, 2),
            lanes.index(lane_of[span.attempt - 1]) * _LANE_HEIGHT,
            round((span.end - span.start) * scale, 2),
            f"{PARTS[span.part]}: {duration(span.end - span.start)} from {formatting.clock(span.start)} UTC",
        )
        for span in goodput.spans
    ]
    legend = [(part, f"{title}, {duration(goodput.seconds(part))}") for part, title in PARTS.items()]
    labels = [(index * _LANE_HEIGHT, label) for index, label in enumerate(lanes)]
    return html.part("timeline", labels, bars, legend, len(lanes) * _LANE_HEIGHT)


def comparison_page(reports: Sequence[RunReport]) -> str:
    names = comparison.labels(reports)
    figures, settings = comparison.rows(reports)
    lines = list(itertools.chain(*lines_of(reports, names)))
    charts = curves.charts_for(lines, "tokens")
    learning = [
        ("Losses", charts.grid(curves.loss_plots(lines))),
        ("Scores", charts.grid(curves.score_plots(lines, with_reference=False))),
        ("At equal tokens", html.table(("", "Tokens", *names), comparison.equal_token_rows(reports), 2 * _ROWS_SHOWN)),
        ("The trainer's figures", charts.grid(curves.trainer_plots(lines))),
    ]
    speed = [("Speed", charts.grid(curves.speed_plots(lines)))]
    return html.page(
        title=f"{len(reports)} runs compared",
        verdict=f"{len(reports)} runs compared",
        tone="",
        subtitle=f"Speed is compared with that of {names[0]}.",
        notes=[f"Warning: {text}." for text in comparison.warnings_of(reports)],
        sections=[
            *(learning + speed if any(report.is_training for report in reports) else speed + learning),
            ("Figures", html.table(("", *names), figures)),
            ("Settings that differ", html.table(("", *names), settings)),
        ],
        charts=charts,
    )
