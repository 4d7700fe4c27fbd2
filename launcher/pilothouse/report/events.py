"""What happened in a run besides its steps, as the JSON, the tables and the charts' marks show it."""

from collections.abc import Iterator, Sequence
from typing import Any

from pilothouse.report.goodput import Goodput
from pilothouse.report.history import Attempt, History
from pilothouse.status.diagnosis.planned_stops import stopped_for
from pilothouse_pod.records.formatting import duration
from pilothouse_pod.records.log_lines import STALL
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.throughput import figure

Changes = dict[str, list[str | None]]  # setting -> before and after; None where it was not set


def events_of(history: History, goodput: Goodput | None) -> list[dict[str, Any]]:
    """Each event has its kind, its step or the last before it, a text, and its attempt."""
    events = _between_attempts(history) + _during_attempts(history.attempts, goodput)
    for event in history.evaluations.events(history.step_offset):
        savers = (number for number, each in enumerate(history.attempts, 1) if event["step"] in each.saved)
        events.append(event | {"attempt": max(savers, default=len(history.attempts))})
    return sorted(events, key=lambda event: event["attempt"])


def _between_attempts(history: History) -> list[dict[str, Any]]:
    attempts, before = history.attempts, history.step_offset + history.origin_step

    def event(index: int, kind: str, text: str, **more: object) -> dict[str, Any]:
        step = next((each.steps.numbers[-1] for each in reversed(attempts[:index]) if each.steps), before)
        return {"kind": kind, "step": step, "text": text, "attempt": index + 1, **more}

    events = []
    for index, attempt in enumerate(attempts[:-1], 1):
        if request := attempt.stopped_for:
            events.append(event(index, "planned_stop", f"Attempt {index} was {stopped_for(request)}.", reason=request))
    for swap in history.swaps:
        cause = swap.failure.cause if swap.failure else None
        nodes = {"left": list(swap.left), "joined": list(swap.joined)}
        events.append(event(swap.attempt, "node_swap", swap.description, **nodes, cause=cause))
    for index, changed in changes(attempts):
        text = "; ".join(f"{name} from {old or 'unset'} to {new or 'unset'}" for name, (old, new) in changed.items())
        events.append(event(index, "settings_changed", f"Attempt {index + 1} changed {text}.", changes=changed))
    return events


def _during_attempts(attempts: Sequence[Attempt], goodput: Goodput | None) -> list[dict[str, Any]]:
    """The incidents that the pods logged, and the stalls that they did not."""
    events = []
    for number, attempt in enumerate(attempts, 1):
        events += [{**incident._asdict(), "attempt": number} for incident in attempt.incidents]
    logged = {(event["attempt"], event["step"]) for event in events if event["kind"] == STALL}
    for number, stall in goodput.stalls if goodput else ():
        if (number, stall.step) not in logged:
            lasted = duration(stall.end - stall.start)
            text = f"training stood still for {lasted}; a step takes {figure(stall.usual_s)} s"
            events.append({"kind": STALL, "step": stall.step, "text": text, "attempt": number})
    return sorted(events, key=lambda event: event["step"])


def settings_with(run: Run, env: dict[str, str]) -> dict[str, str]:
    return settings(run) | {f"env.{name}": value for name, value in env.items()}


def changes(attempts: Sequence[Attempt]) -> Iterator[tuple[int, Changes]]:
    """The index of each attempt whose settings differ from those of the one before it, and the differences."""
    before: dict[str, str] | None = None
    run = None
    for index, attempt in enumerate(attempts):
        if attempt.run is None or attempt.run is run:  # a plain log's attempts, which may be many, all share one
            continue
        run = attempt.run
        now = settings_with(run, attempt.env)
        if before is not None and before != now:
            pairs = {name: [before.get(name), now.get(name)] for name in before | now}
            yield index, {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        before = now
