"""A programme's report: those of its phases, joined into one curve.

A phase that inherits only weights counts its steps from 1 again, and on the curve they follow its parent's. The curve
itself leads to the last phase. Any other phase is a side branch, whose steps overlap with it.
"""

import math
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from pilothouse.clients.programme_folder import PhaseFolder, ProgrammeFolder
from pilothouse.logs.outcomes import SILENT_S
from pilothouse.logs.phases import NOT_STARTED, WAITING, Standing, current_of, programme_status
from pilothouse.report.goodput import Goodput, TimeSpan
from pilothouse.report.history import RUNNING, SUCCEEDED, Attempt
from pilothouse.report.model import PhaseReport, RunReport, SaveFigures
from pilothouse.report.trace import Steps
from pilothouse_pod.records.set_loss import SetLoss


class ProgrammeReport(RunReport):
    """Its steps and losses are the curve's, and its tokens, time and cost are those of all phases.

    Phases differ in speed, so its speed, memory and settings are those of the one phase `figures_of`.
    """

    @property
    def name(self) -> str:
        return self.run.phase.programme if self.run else self.history.location

    @cached_property
    def _reports(self) -> dict[str, RunReport]:
        return {phase.name: phase.report for phase in self.phases if phase.report}

    @property
    def figures_of(self) -> str:
        return self.run.phase.name if self.run else ""

    @property
    def validation_loss(self) -> dict[int, float]:
        return self._along_curve(lambda report: report.validation_loss)

    @property
    def preference_accuracy(self) -> dict[int, float]:
        return self._along_curve(lambda report: report.preference_accuracy)

    @cached_property
    def set_losses(self) -> list[SetLoss]:
        return [each for phase in self.phases if phase.report and phase.on_curve for each in phase.report.set_losses]

    def _along_curve(self, read: Callable[[RunReport], dict[int, float]]) -> dict[int, float]:
        found: dict[int, float] = {}
        for phase in self.phases:
            if phase.report and phase.on_curve:
                found = read(phase.report) | found  # at a boundary, the phase that ends there
        return dict(sorted(found.items()))

    @property
    def tokens_trained(self) -> int | None:
        return sum(phase.tokens or 0 for phase in self.phases)

    @property
    def events(self) -> list[dict[str, Any]]:
        return [{**event, "phase": name} for name, report in self._reports.items() for event in report.events]

    @cached_property
    def sources(self) -> list[dict[str, Any]]:
        totals: dict[str, dict[str, Any]] = {}
        for phase in self.phases:
            for each in phase.own.sources if phase.own else ():
                total = totals.setdefault(each["name"], {"name": each["name"], "tokens": 0, "epochs": 0.0})
                total["tokens"] += each["tokens"]
                total["epochs"] += each["epochs"]
        return list(totals.values())

    @property
    def contamination(self) -> list[dict[str, Any]]:
        return [{**each, "phase": name} for name, report in self._reports.items() for each in report.contamination]

    @property
    def saving(self) -> SaveFigures | None:
        return self._reports[self.figures_of].saving if self.figures_of in self._reports else None

    def gpu_hours(self, *, useful: bool = False) -> float | None:
        hours = [report.gpu_hours(useful=useful) for report in self._reports.values()]
        if not useful:  # a phase that has yet to train may have imported its weights
            hours += [each.history.stage_gpu_s / 3600 for each in self._reports.values() if not each.goodput]
        return math.fsum(filter(None, hours)) if self.goodput else None

    def attempts_json(self) -> list[dict[str, Any]]:
        return [{**each, "phase": name} for name, report in self._reports.items() for each in report.attempts_json()]

    def stages_json(self) -> list[dict[str, Any]]:
        return [{**each, "phase": name} for name, report in self._reports.items() for each in report.stages_json()]

    def to_json(self) -> dict[str, Any]:
        current = next(phase.name for phase in self.phases if phase.is_current)
        return super().to_json() | {"current_phase": current, "figures_of": self.figures_of}


def join(folder: ProgrammeFolder, reports: Mapping[str, RunReport], standings: dict[str, Standing]) -> ProgrammeReport:
    """`reports` has each phase that has begun."""
    current, status = current_of(standings), programme_status(standings)
    curve = ancestry(folder.phases, list(folder.phases)[-1])
    phases: dict[str, PhaseReport] = {}
    for name, phase in folder.phases.items():
        found = PhaseReport(
            name=name,
            parent=phase.parent or None,
            status=standings[name].status,
            on_curve=name in curve,
            is_current=name == current,
            own=reports.get(name),
        )
        phases[name] = _placed(found, phase, phases.get(phase.parent))
    begun = {name: phase.report for name, phase in phases.items() if phase.report}
    order = [*(name for name in begun if name not in curve), *(name for name in curve if name in begun)]
    if standings[current].trains and current in begun:
        order.append(current)
    shown = begun[max(reversed(order), key=lambda name: (bool(begun[name].steady), bool(begun[name].steps)))]
    steps = Steps()
    for name in curve:
        if name in begun:
            steps.extend(begun[name].steps)
    attempts = tuple(attempt for report in begun.values() for attempt in report.history.attempts)
    first = next(iter(begun.values())).history
    history = replace(
        shown.history,
        location=folder.storage.location,
        status=status,
        failure=begun[current].history.failure if current in begun else None,
        attempts=attempts,
        stages=(),
        swaps=(),
        total_steps=phases[curve[-1]].planned_last_step,
        silent_s=_silent_s(folder, phases[current], attempts) if status == RUNNING else None,
        parent=None if first.run and first.run.phase.parent else first.parent,
    )
    warned: dict[str, list[str]] = {}
    for name, report in begun.items():
        for text in dict.fromkeys(report.warnings):
            warned.setdefault(text, []).append(name)
    warnings = [f"phase{'s' if names[1:] else ''} {', '.join(names)}: {text}" for text, names in warned.items()]
    lost = [name for name, each in standings.items() if each.trains and name not in begun]
    warnings += [f"phase {name} has no records, so its steps, tokens and cost are left out" for name in lost]
    whole = replace(
        shown,
        history=history,
        steps=steps,
        goodput=_goodput(list(begun.values())),
        warnings=(*folder.warnings, *warnings),
        phases=tuple(phases.values()),
    )
    return ProgrammeReport(**{each.name: getattr(whole, each.name) for each in fields(RunReport)})


def ancestry(phases: Mapping[str, PhaseFolder], name: str) -> list[str]:
    """The phases that lead to this one, and then it."""
    found: list[str] = []
    while name in phases and name not in found:
        found.append(name)
        name = phases[name].parent
    return found[::-1]


def _placed(phase: PhaseReport, folder: PhaseFolder, parent: PhaseReport | None) -> PhaseReport:
    own, after = phase.own, parent.planned_last_step if parent else 0
    if not (own and own.history.attempts):
        run = own.run if own else None
        # Before its parent has a checkpoint, a phase does not know its batch, and so the steps of its tokens.
        steps = run.own_steps if run and not (run.tokens or run.epochs) else folder.steps
        if run and not parent:
            steps, after = run.own_steps, run.origin.step
        planned = None if after is None or not steps else after + steps
        return replace(phase, report=own, planned_last_step=planned)
    origin, source = own.origin_step, own.history.parent
    offset = parent.step_offset if parent else 0
    if parent and not (own.run and own.run.checkpoint.load_from):
        offset = offset + source.step if source and source.step else parent.last_step or 0
    total, last = own.history.total_steps, own.last_step_trained
    return replace(
        phase,
        report=_shifted(own, offset) if offset else own,
        step_offset=offset,
        first_step=offset + origin + 1 if last else None,
        last_step=offset + last if last else None,
        planned_last_step=offset + total if total else None,
    )


def _shifted(report: RunReport, by: int) -> RunReport:
    """With each step moved to its place on the curve. Its run still has the phase's own numbers."""

    def steps(own: Steps) -> Steps:
        return replace(own, numbers=array("q", (number + by for number in own.numbers)))

    def attempt(own: Attempt) -> Attempt:
        return replace(
            own,
            steps=steps(own.steps),
            resumed_from=own.resumed_from and own.resumed_from + by,
            saved=frozenset(step + by for step in own.saved),
            validation_loss={step + by: loss for step, loss in own.validation_loss.items()},
            preference_accuracy={step + by: share for step, share in own.preference_accuracy.items()},
            set_losses=tuple(each._replace(step=each.step + by) for each in own.set_losses),
            incidents=tuple(each._replace(step=each.step + by) for each in own.incidents),
        )

    history, steady, goodput = report.history, report.steady, report.goodput
    if steady:
        outliers = {step + by: seconds for step, seconds in steady.outliers.items()}
        steady = replace(steady, first=steady.first + by, last=steady.last + by, outliers=outliers)
    if goodput:
        stalls = tuple((number, stall._replace(step=stall.step + by)) for number, stall in goodput.stalls)
        goodput = replace(goodput, stalls=stalls)
    total = history.total_steps and history.total_steps + by
    return replace(
        report,
        history=replace(history, attempts=tuple(map(attempt, history.attempts)), total_steps=total, step_offset=by),
        steps=steps(report.steps),
        steady=steady,
        measured_from=report.measured_from + by,
        goodput=goodput,
    )


def _goodput(reports: Sequence[RunReport]) -> Goodput | None:
    """Every phase's time, and as downtime that between them. The time of branches that train at once is added up."""
    spans: list[TimeSpan] = []
    attempts_before, requested = 0, set()
    for report in reports:
        for span in report.goodput.spans if report.goodput else ():
            attempt = report.history.attempts[span.attempt - 1]
            # If a programme is started again, a phase that had succeeded did not wait for that meanwhile.
            end = min(span.end, attempt.ended_at) if attempt.ending.outcome == SUCCEEDED else span.end
            if span.start < end:
                spans.append(replace(span, attempt=span.attempt + attempts_before, end=end))
        requested |= {
            attempts_before + after for after, each in enumerate(report.history.attempts[:-1], 2) if each.request
        }
        attempts_before += len(report.history.attempts)
    joined: list[TimeSpan] = []
    latest = None
    for span in sorted(spans, key=lambda span: span.start):
        if latest and latest.end < span.start:
            joined.append(
                TimeSpan(latest.attempt, "planned" if span.attempt in requested else "downtime", latest.end, span.start)
            )
        joined.append(span)
        if not latest or latest.end < span.end:
            latest = span
    return Goodput(tuple(joined)) if joined else None


def _silent_s(folder: ProgrammeFolder, current: PhaseReport, attempts: Sequence[Attempt]) -> float | None:
    if current.own and current.status not in (NOT_STARTED, WAITING, SUCCEEDED):
        return current.own.history.silent_s
    silent_s = time.time() - max([folder.started_at, *(attempt.ended_at for attempt in attempts)])
    return silent_s if silent_s > SILENT_S else None
