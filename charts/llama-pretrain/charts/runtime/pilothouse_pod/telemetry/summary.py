"""summary.json and summary.md: one attempt's figures, readable in the bucket without the command."""

import dataclasses
import json
import math
import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from pilothouse_pod.records.artifact_format import FORMAT, Exit, Start, timestamp
from pilothouse_pod.records.set_loss import SetLoss
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.training_defaults import KEPT_SETTINGS
from pilothouse_pod.telemetry import throughput
from pilothouse_pod.telemetry.steps import CheckpointEvent, Event, MemoryPeaks, PreferenceAccuracy, Step, ValidationLoss

WINDOW_STEPS = 1000  # a long run's figures are those of its newest steps
_CURVES = {"loss": "Loss", "validation_loss": "Validation loss", "preference_accuracy": "Preference accuracy"}
_LOSS_ROWS = 20


class Summary:
    """Give it every event of one start of a pod. Its memory does not grow with the run."""

    def __init__(self, start: Start) -> None:
        self._start = start
        self._count = 0
        self._recent: deque[Step] = deque(maxlen=WINDOW_STEPS)
        self._samples: list[Step] = []  # every `_stride`th step since the first
        self._stride = 1
        self._first_at = self._last_at = 0.0
        self._peak_bytes = 0
        self._saved: int | None = None
        self._validated: deque[ValidationLoss] = deque(maxlen=_LOSS_ROWS)
        self._accuracies: deque[PreferenceAccuracy] = deque(maxlen=_LOSS_ROWS)
        self._sets: dict[str, SetLoss] = {}  # the newest of each

    def add(self, event: Event, at: float) -> None:
        if isinstance(event, MemoryPeaks):
            self._peak_bytes = max(self._peak_bytes, event.allocated_bytes)
        elif isinstance(event, CheckpointEvent) and event.kind == "saved":
            self._saved = event.step
        elif isinstance(event, ValidationLoss):
            self._validated.append(event)
        elif isinstance(event, SetLoss):
            self._sets[event.name] = event
        elif isinstance(event, PreferenceAccuracy):
            self._accuracies.append(event)
        elif isinstance(event, Step) and event.number is not None:
            self._add_step(event, at)

    def _add_step(self, step: Step, at: float) -> None:
        if not self._recent:
            self._first_at = at
        elif self._recent[-1].number == step.number:  # a second logger or rank printed it too
            return
        if self._count % self._stride == 0:
            self._samples.append(step)
        if len(self._samples) > _LOSS_ROWS:
            self._samples = self._samples[::2]
            self._stride *= 2
        self._last_at = at
        self._count += 1
        self._recent.append(step)

    def files(self, exit: Exit | None) -> dict[str, bytes]:
        """File name -> content; nothing until a numbered step was seen. `exit` is None while the pod runs."""
        if not self._recent:
            return {}
        skip = max(0, throughput.warm_up(self._count) - (self._count - len(self._recent)))
        steady = [step for step in list(self._recent)[skip:] if step.seconds]
        run, last = self._start.run, self._recent[-1]
        speed = throughput.speed(run, [step.seconds for step in steady if step.seconds], last.batch)
        losses = {step.number: step.loss for step in (*self._samples, last) if step.loss is not None}
        data = {
            "format": FORMAT,
            "name": run.name,
            "description": throughput.describe(run),
            "image": run.image,
            "status": exit.outcome if exit else "running",
            "failure": dataclasses.asdict(exit.failure) if exit and exit.failure else None,
            "will_restart": bool(exit and exit.will_restart),
            "pod": self._start.pod,
            "started_at": timestamp(self._start.started_at),
            "last_step_at": timestamp(self._last_at),
            "first_step": self._samples[0].number,
            "last_step": last.number,
            "total_steps": run.steps or last.total,
            "training": {key: value for key, value in settings(run).items() if key in KEPT_SETTINGS},
            "window": {"first": steady[0].number, "last": steady[-1].number} if steady else None,
            **dataclasses.asdict(speed),
            "peak_memory_bytes": self._peak_bytes or None,
            "time_to_first_step_s": round(self._first_at - self._start.started_at, 3),
            "last_checkpoint": self._saved,
            "loss": {step: _finite(loss) for step, loss in losses.items()},
            "validation_loss": {step: _finite(loss) for step, loss in self._validated},
        }
        if self._accuracies:
            data["preference_accuracy"] = dict(self._accuracies)
        if sets := self._sets.values():
            data["validation_sets"] = {each.name: {each.step: _finite(each.loss)} for each in sets}
            data["bits_per_byte"] = {each.name: {each.step: _finite(each.bits_per_byte)} for each in sets}
        text = _markdown(data, speed).encode(errors="replace")
        return {"summary.json": json.dumps(data, indent=1).encode() + b"\n", "summary.md": text}


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _markdown(data: dict[str, Any], speed: throughput.Speed) -> str:
    total, window, peak = data["total_steps"], data["window"], data["peak_memory_bytes"]
    rows = [
        ("Steps", f"{data['first_step']} to {data['last_step']}" + (f" of {total}" if total else "")),
        *throughput.speed_rows(speed),
        ("Measured over", f"the median of steps {window['first']} to {window['last']}" if window else ""),
        ("Peak memory on this pod", f"{peak / 1e9:.1f} GB" if peak else ""),
        ("Start to first step", f"{data['time_to_first_step_s']:.1f} s"),
        ("Last checkpoint", f"step {data['last_checkpoint']}" if data["last_checkpoint"] else ""),
        ("Started", data["started_at"]),
        ("Last step", data["last_step_at"]),
        ("Image", _code(data["image"]) if data["image"] else ""),
    ]
    restart = ", and will restart" if data["will_restart"] else ""
    lines = [f"# {data['name']}: {data['status']}{restart}", "", _code(data["description"]), ""]
    if failure := data["failure"]:
        lines += [f"    {' '.join(failure[key].split())}" for key in ("summary", "evidence", "advice") if failure[key]]
        lines.append("")
    lines += [*markdown_table([("Figure", "This attempt"), *(row for row in rows if row[1])]), ""]
    for key, title in _CURVES.items():
        losses = [(str(step), "NaN" if loss is None else f"{loss:.6g}") for step, loss in data.get(key, {}).items()]
        if losses:
            lines += [*markdown_table([("Step", title), *losses]), ""]
    sets = [
        (_code(name), str(step), *("-" if x is None else f"{x:.6g}" for x in (loss, data["bits_per_byte"][name][step])))
        for name, newest in data.get("validation_sets", {}).items()
        for step, loss in newest.items()
    ]
    if sets:
        lines += [*markdown_table([("Validation set", "Step", "Loss", "Bits per byte"), *sets]), ""]
    lines.append(
        "For all attempts, and a comparison with NVIDIA's figure, run `pilothouse report` on the run's folder."
    )
    return "\n".join(lines) + "\n"


def markdown_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Padded, as the Cloud console shows Markdown as plain text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    return [lines[0], "".join(f"|{'-' * (width + 2)}" for width in widths) + "|", *lines[1:]]


def _code(text: str) -> str:
    return f"`{re.sub(r'[`|]', ' ', ' '.join(text.split()))}`"
