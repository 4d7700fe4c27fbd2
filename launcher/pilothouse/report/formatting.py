"""The report in words and rows. The terminal and the page both show these."""

import dataclasses
import math
from array import array
from collections.abc import Callable
from datetime import UTC, datetime

from pilothouse.logs.phases import NOT_STARTED, WAITING
from pilothouse.report.goodput import PARTS, Goodput, kept_steps
from pilothouse.report.history import FAILED, INTERRUPTED, RUNNING, SUCCEEDED
from pilothouse.report.model import PhaseReport, RunReport
from pilothouse.status.diagnosis.planned_stops import stopped_for
from pilothouse.text import short_count
from pilothouse.values.site import dollars
from pilothouse_pod.probe import node_verdicts as health
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.records.log_lines import HARDWARE_SUSPECT
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.telemetry.throughput import describe, figure, speed_rows

Rows = list[tuple[str, ...]]
Table = tuple[tuple[str, ...], Rows]  # its header first
ATTEMPT_HEADER = ("Attempt", "Started (UTC)", "Lasted", "Steps", "Repeated later", "Outcome")
PHASE_HEADER = ("Phase", "From", "Status", "Steps", "Tokens", "GPUs", "Tokens/s/GPU", "Last loss", "GPU-hours")
STAGE_HEADER = ("Stage", "Lasted", "Outcome")
SOURCE_HEADER = ("Source", "Tokens read", "Epochs")
EVENT_HEADER = ("Step", "Event")
_OUTLIERS_NAMED = 5


def clock(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S}" if at else ""


def verdict(report: RunReport) -> str:
    """One sentence: how the run ended, how far it got and, for a benchmark, how fast it went."""
    history = report.history
    if report.phases:
        return _programme_verdict(report)
    if history.probe and report.run and engine_of(report.run).only_probes:
        return f"{report.status.capitalize()}: {health.headline(history.probe)}."
    stage = next((stage for stage in history.stages if stage.outcome in (FAILED, RUNNING, INTERRUPTED)), None)
    if stage:
        progress = f"in stage {stage.name}"
    elif report.steps:
        of = f" of {history.total_steps:,}" if history.total_steps else ""
        progress = f"at step {report.steps.numbers[-1]:,}{of}"
        if origin := report.origin_step:
            own = f" of its own {history.total_steps - origin:,}" if history.total_steps else " of its own"
            progress += f" ({report.steps.numbers[-1] - origin:,}{own})"
    else:
        progress = "with no training step logged" if report.status == SUCCEEDED else "before any training step"
    if history.plain and report.status == RUNNING:
        text = f"The log ends {progress}"
    elif report.status == INTERRUPTED and history.attempts and history.attempts[-1].stopped_for:
        text = f"Paused {progress}"
    else:
        text = f"{report.status.capitalize()} {progress}"
    if len(history.attempts) > 1:
        text += f", in {len(history.attempts)} attempts"
    if report.is_training:
        return f"{text}."
    if rate := report.speed.tokens_per_s_per_gpu:
        text += f": {figure(rate)} tokens/s/GPU"
    elif report.speed.step_time_s:
        text += f": {figure(report.speed.step_time_s)} s a step"
    return text + (f", {report.ratio:.1%} of NVIDIA's published figure." if report.ratio else ".")


def _programme_verdict(report: RunReport) -> str:
    tokens, count = f"{short_count(report.tokens_trained or 0)} tokens", len(report.phases)
    if report.status == SUCCEEDED:
        steps = f"{report.steps.numbers[-1]:,} steps and " if report.steps else ""
        return f"Succeeded in {'all ' if count > 2 else ''}{counted(count, 'phase')}: {steps}{tokens}."
    number, phase = next(each for each in enumerate(report.phases, 1) if each[1].is_current)
    place, history = f"phase {phase.name} ({number} of {count})", phase.own.history if phase.own else None
    if not history or phase.status in (NOT_STARTED, WAITING):
        return f"Waiting to train {place}: {tokens} so far."
    is_paused = report.status == INTERRUPTED and history.attempts and history.attempts[-1].stopped_for
    text = f"{'Paused' if is_paused else report.status.capitalize()} in {place}"
    if stage := next((each for each in history.stages if each.outcome in (FAILED, RUNNING, INTERRUPTED)), None):
        text += f", in stage {stage.name}"
    elif phase.last_step:
        total = report.history.total_steps if phase.on_curve else phase.planned_last_step
        text += f", at step {phase.last_step:,}" + (f" of {total:,}" if total else "")
    return f"{text}: {tokens} so far."


def subject(report: RunReport) -> str:
    if report.phases and report.run:
        return f"{report.name}: phase {report.run.phase.name} is {describe(report.run)}"
    return f"{report.name}: {describe(report.run)}" if report.run else report.name


def alerts(report: RunReport) -> list[str]:
    """What the reader must know beside the verdict."""
    history, lines = report.history, []
    if history.silent_s:
        lines.append(
            f"Nothing has been written for {duration(history.silent_s)}. The pods may have been killed outright or be "
            "waiting for their turn; `pilothouse status` asks the cluster."
        )
    for phase in report.phases:
        if phase.report:
            own = dataclasses.replace(phase.report, history=dataclasses.replace(phase.report.history, silent_s=None))
            found = alerts(own)
            lines += [f"Phase {phase.name}: {text}" for text in found[:1]] + found[1:]
    if report.phases:
        return lines
    if history.failure:
        again = "The last attempt failed, and a restart is due. " if report.status == RUNNING else ""
        lines.append(again + _cause(history.failure))
        lines += [text for text in (history.failure.evidence, history.failure.advice) if text]
    bad = [number for number, loss in zip(report.steps.numbers, report.steps.losses, strict=True) if math.isnan(loss)]
    if bad:
        lines.append(f"The loss was NaN or infinite in {len(bad):,} step(s), first at step {bad[0]:,}.")
    suspects = (event["text"] for event in report.events if event["kind"] == HARDWARE_SUSPECT)
    lines += [f"{text[:1].upper()}{text[1:]}." for text in dict.fromkeys(suspects)]
    return lines


def figure_rows(report: RunReport) -> Rows:
    rows: Rows = [("Speed of phase", report.run.phase.name)] if report.phases and report.run else []
    rows += [*speed_rows(report.speed), *_steady_rows(report), *_published_rows(report)]
    history = report.history
    if history.allocated_bytes:
        reserved = f", {gigabytes(history.reserved_bytes)} reserved" if history.reserved_bytes else ""
        rows.append(("Peak memory", f"{gigabytes(history.allocated_bytes)} allocated{reserved}"))
    rows += _training_rows(report)
    if history.probe:
        rows.append(("Probe", health.headline(history.probe) + ("" if history.probe.on_gpus else ", on CPUs")))
    return rows + _time_and_cost_rows(report)


def _training_rows(report: RunReport) -> Rows:
    rows: Rows = []
    steps = report.steps
    if report.history.parent:
        rows.append(("Parent", report.history.parent.in_words))
    if tokens := report.tokens_trained:
        since = f", since step {report.origin_step:,}" if report.origin_step else ""
        rows.append(("Tokens trained", f"{tokens:,}{since}"))
    if report.final_loss is not None:
        first = next(loss for loss in map(steps.loss, range(len(steps))) if loss is not None)
        rows.append(("Loss", f"{loss_text(first)} at the start, {loss_text(report.final_loss)} at the end"))
    norms = array("d", filter(math.isfinite, steps.grad_norms))
    if norms:
        peak = max(norms)
        peak_step = steps.numbers[steps.grad_norms.index(peak)]
        rows.append(("Gradient norm", f"{figure(norms[-1])} at the end; highest {figure(peak)} at step {peak_step:,}"))
    rates = array("d", filter(math.isfinite, steps.learning_rates))
    if rates:
        rows.append(("Learning rate", f"{rates[-1]:.4g} at the end; highest {max(rates):.4g}"))
    losses = report.validation_loss
    if losses:
        last = max(losses)
        best = min(losses, key=lambda step: (math.isnan(losses[step]), losses[step], -step))
        lowest = f"; lowest {loss_text(losses[best])} at step {best:,}" if best != last else ""
        rows.append(("Validation loss", f"{loss_text(losses[last])} at step {last:,}{lowest}"))
    for step, share in list(report.preference_accuracy.items())[-1:]:
        rows.append(("Preference accuracy", f"{share:.1%} of the held-out pairs at step {step:,}"))
    return rows


def _time_and_cost_rows(report: RunReport) -> Rows:
    rows: Rows = []
    if report.time_to_first_step_s is not None:
        rows.append(("Start to first step", duration(report.time_to_first_step_s)))
    if report.goodput and report.steps:
        rows.append(("Goodput", _goodput_text(report.goodput)))
    hours, cost = report.gpu_hours(), report.cost_usd
    if hours:
        rows.append(("GPU-hours", figure(hours)))
    if hours and cost:
        lost = cost * (1 - (report.gpu_hours(useful=True) or 0) / hours)
        text = f"{dollars(cost)} at ${report.price:g} a GPU-hour, {dollars(lost)} of it not spent on useful steps"
        rows.append(("Cost", text + ("; without idle spare nodes" if report.spare_gpu_hours else "")))
    saving = report.saving
    if saving:
        rows.append(("Stall for a save", f"{figure(saving.stall_s)} s, the median of {saving.saves:,}"))
        interval = f"{saving.best_interval:,} steps, at published fault rates; this run's is {saving.interval:,}"
        rows.append(("Best interval", interval))
    return rows


def _goodput_text(goodput: Goodput) -> str:
    text, planned_s = f"{goodput.fraction:.1%} of {duration(goodput.wall_s)}", goodput.seconds("planned")
    if 0 < planned_s < goodput.wall_s:
        text += f"; {goodput.seconds('useful') / (goodput.wall_s - planned_s):.1%} without the planned stops"
    return text


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def loss_text(loss: float) -> str:
    return "NaN" if math.isnan(loss) else f"{loss:.6g}"


def goodput_rows(report: RunReport) -> Rows:
    goodput = report.goodput
    if goodput is None:
        return []
    seconds = {title: goodput.seconds(part) for part, title in PARTS.items()}
    return [(title, duration(value), f"{value / goodput.wall_s:.1%}") for title, value in seconds.items()]


def by_phase(report: RunReport, header: tuple[str, ...], rows_of: Callable[[RunReport], Rows]) -> Table:
    """A run's table. A programme's has the rows of all its phases, after their names."""
    if not report.phases:
        return header, rows_of(report)
    rows = [(phase.name, *row) for phase in report.phases if phase.report for row in rows_of(phase.report)]
    return ("Phase", *header), rows


def phase_rows(report: RunReport) -> Rows:
    return [_phase_row(phase) for phase in report.phases]


def _phase_row(phase: PhaseReport) -> tuple[str, ...]:
    own, steps = phase.own, ""
    if phase.first_step and phase.last_step:
        steps = f"{phase.first_step:,} to {phase.last_step:,}"
        if phase.step_offset:
            steps += f" (its own {phase.first_step - phase.step_offset:,} to {phase.last_step - phase.step_offset:,})"
    rate, loss, hours = (own.speed.tokens_per_s_per_gpu, own.final_loss, own.gpu_hours()) if own else (None,) * 3
    return (
        phase.name if phase.on_curve else f"{phase.name} (side branch)",
        phase.parent or "",
        phase.status,
        steps,
        short_count(phase.tokens) if phase.tokens else "",
        str(own.run.gpus) if own and own.run else "",
        figure(rate) if rate else "",
        "" if loss is None else loss_text(loss),
        figure(hours) if hours else "",
    )


def attempt_rows(report: RunReport, *, brief: bool = False) -> Rows:
    rows: Rows = []
    attempts = report.history.attempts
    for number, (attempt, kept) in enumerate(zip(attempts, kept_steps(attempts), strict=True), 1):
        numbers, ending = attempt.steps.numbers, attempt.ending
        outcome = stopped_for(attempt.stopped_for) if attempt.stopped_for else ending.outcome
        rows.append(
            (
                str(number),
                clock(attempt.started_at),
                duration(attempt.ended_at - attempt.started_at) if attempt.started_at else "",
                f"{numbers[0]:,} to {numbers[-1]:,}" if numbers else "none",
                f"{(len(numbers) - kept) * attempt.steps.stride:,}",
                outcome + (f": {_cause(ending.failure, brief)}" if ending.failure else ""),
            )
        )
    return rows


def event_rows(report: RunReport) -> Rows:
    return [(f"{event['step']:,}", event["text"]) for event in report.events]


def stage_rows(report: RunReport) -> Rows:
    rows: Rows = []
    for stage in report.history.stages:
        if stage.failure:
            outcome = f"{stage.outcome}: {_cause(stage.failure)}"
        else:
            outcome = "; ".join((stage.outcome, *stage.results))
        rows.append((stage.name, "" if stage.seconds is None else duration(stage.seconds), outcome))
    return rows


def source_rows(report: RunReport) -> Rows:
    return [(each["name"], f"{each['tokens']:,}", f"{each['epochs']:.3g}") for each in report.sources]


def _cause(failure: Failure, brief: bool = False) -> str:
    places = (("pod", failure.pod), ("node", failure.node), ("rank", failure.rank))
    where = [f"{kind} {name}" for kind, name in places if name not in ("", None)]
    named = ", ".join([failure.cause, *where])
    return named if brief else f"{failure.summary} ({named})"


def _steady_rows(report: RunReport) -> Rows:
    steady = report.steady
    if steady is None:
        return []
    window = f"steps {steady.first:,} to {steady.last:,}: the median of {steady.steps:,}"
    spread = f"{figure(steady.p5_s)} to {figure(steady.p95_s)} s (5th to 95th percentile)"
    worst = sorted(steady.outliers.items(), key=lambda item: -abs(item[1] - steady.median_s))[:_OUTLIERS_NAMED]
    named = ", ".join(f"step {number:,} ({figure(seconds)} s)" for number, seconds in sorted(worst))
    more = len(steady.outliers) - len(worst)
    return [
        ("Window", f"{window}, with {steady.warm_up_steps:,} left out as warm-up"),
        ("Spread", f"{spread}, mean {figure(steady.mean_s)} s"),
        ("Outliers", (named or "none") + (f" and {more:,} more" if more else "")),
    ]


def _published_rows(report: RunReport) -> Rows:
    published, run = report.published, report.run
    if not run or not report.speed.tokens_per_s_per_gpu:
        return []
    if published is None:
        return [("Published", "none for this model, system and precision")] if run.preset else []
    row = published.row
    rows: Rows = [("Published", f"{figure(row.tokens_per_s_per_gpu)} tokens/s/GPU on {published.label()}")]
    if report.ratio:
        rows.append(("Ratio", f"{report.ratio:.3f}"))
        rows.append(("Sustained ratio", f"{report.sustained_ratio:.3f}, at the mean step time"))
    else:
        rows.append(("Ratio", "none, as the model's shape was changed"))
    rows.append(("Differs in", "; ".join(map(str, published.differences)) or "nothing that NVIDIA lists"))
    if row.note:
        rows.append(("Note", row.note))
    gpu, published_gpu = run.platform.gpu_name, row.gpu.upper()
    if gpu != published_gpu:
        rows.append(("Note", f"this run is on {gpu}, and NVIDIA's nearest figure is for {published_gpu}"))
    return rows
