"""The report as one page, verdict first."""

import math

from markupsafe import Markup

from pilothouse.report import html, wording
from pilothouse.report.acceptance import Acceptance
from pilothouse.report.goodput import PARTS, Goodput
from pilothouse.report.history import FAILED, INTERRUPTED, SUCCEEDED
from pilothouse.report.model import Report
from pilothouse_pod.health import wording as health
from pilothouse_pod.speed.figures import figure, speed_rows

_TONES = {SUCCEEDED: "good", FAILED: "bad", INTERRUPTED: "warn"}
_LANES = 12  # with more attempts than this, the timeline is one lane
_LANE_HEIGHT, _LEFT, _WIDTH = 22, 70, 1030


def report_page(report: Report, acceptance: Acceptance | None = None) -> str:
    history = report.history
    tiles = speed_rows(report.speed)
    tiles += [("Of published", f"{report.ratio:.1%}")] if report.ratio else []
    tiles += [("Final loss", wording.loss_text(report.final_loss))] if report.final_loss is not None else []
    tiles += [("Goodput", f"{report.goodput.fraction:.1%}")] if report.goodput and report.steps else []
    attempts = html.table(wording.ATTEMPT_HEADER, wording.attempt_rows(report))
    versions = {f"version of {name}": version for name, version in history.versions.items()}
    pods = [
        (number, pod.index, pod.name, pod.node, pod.outcome or "no exit record")
        for number, attempt in enumerate(history.attempts, 1)
        for pod in attempt.pods
    ]
    probed = health.table(history.probe) if history.probe and history.probe.typical else [()]
    return html.page(
        title=f"{report.name}: {report.status}",
        verdict=wording.verdict(report),
        tone=_tone(report, acceptance),
        subtitle=wording.subject(report),
        notes=[
            *([acceptance.reason] if acceptance else []),
            *wording.alerts(report),
            *(f"Warning: {warning}." for warning in report.warnings),
        ],
        tiles=tiles,
        sections=[
            ("Training", _plots(report)),
            ("Stages before training", html.table(("Stage", "Lasted", "Outcome"), wording.stage_rows(report))),
            ("Attempts", (_timeline(report.goodput) if report.goodput else Markup()) + attempts),
            ("Events", html.table(wording.EVENT_HEADER, wording.event_rows(report))),
            ("Figures", html.table(("Figure", "Value"), wording.figure_rows(report))),
            ("The probe's figures", html.table(probed[0], probed[1:])),
            ("Configuration", html.table(("Setting", "Value"), (report.settings | versions).items())),
            ("Pods and nodes", html.table(("Attempt", "Index", "Pod", "Node", "Outcome"), pods)),
        ],
    )


def _tone(report: Report, acceptance: Acceptance | None) -> str:
    if acceptance and not acceptance.passed:
        return "bad"
    if report.status != FAILED and (report.history.silent_s or math.isnan(report.final_loss or 0)):
        return "warn"
    return _TONES.get(report.status, "")


def _plots(report: Report) -> Markup:
    attempts = report.history.attempts
    marks = [
        (each.steps.numbers[0], f"attempt {n} began") for n, each in enumerate(attempts, 1) if each.steps and n > 1
    ]
    times = [pair for pair in zip(report.steps.numbers, report.steps.seconds, strict=True) if pair[1]]
    median_s, rate = report.speed.step_time_s, report.speed.tokens_per_s_per_gpu
    time_line = (median_s, f"median, {figure(median_s)} s") if median_s else None
    throughput = Markup()
    if median_s and rate:
        tokens, rate_line = rate * median_s, (rate, f"median, {figure(rate)}")
        if report.published and report.ratio:
            target = report.published.row.tokens_per_s_per_gpu
            rate_line = (target, f"published, {figure(target)}")
            time_line = (tokens / target, f"at the published rate, {figure(tokens / target)} s")
        # Earlier attempts may have had other settings, to which this step's token count does not apply.
        rates = [(number, tokens / seconds) for number, seconds in times if number >= report.measured_from]
        throughput = html.plot("Tokens/s/GPU", rates, reference=rate_line, marks=marks, from_zero=True)
    return html.side_by_side(
        html.plot("Loss", list(report.loss.items()), marks=marks),
        html.plot("Validation loss", list(report.validation_loss.items()), marks=marks),
        html.plot("Step time (s)", times, reference=time_line, marks=marks, from_zero=True),
        throughput,
    )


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
            f"{PARTS[span.part]}: {wording.duration(span.end - span.start)} from {wording.clock(span.start)} UTC",
        )
        for span in goodput.spans
    ]
    legend = [(part, f"{title}, {wording.duration(goodput.seconds(part))}") for part, title in PARTS.items()]
    labels = [(index * _LANE_HEIGHT, label) for index, label in enumerate(lanes)]
    return html.part("timeline", labels, bars, legend, len(lanes) * _LANE_HEIGHT)
