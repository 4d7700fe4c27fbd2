"""Replay finished runs: what `pilothouse report` forecasts from the first 2% of each, against the time that it took.

It takes any log that `report` reads, Megatron-LM's golden values (JSON), and the logs of the trainers in STEP_LINES.
Each is written again in Megatron's format, with its length, its validations and its saves. docs/train/forecast.md
names the public logs and gives the results.
"""

import argparse
import bisect
import itertools
import json
import re
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from pilothouse.logs.lines import any_time
from pilothouse.planning.cost.likely import Likely
from pilothouse.report.build import report_for
from pilothouse_pod.records.artifact_format import timestamp

TARGET = 0.03
LEAST_LINES, LEAST_S = 200, 1800  # of a run that is worth a forecast
_START = 1.7e9  # for a log that has only durations
STEP_LINES = {
    "fairseq": re.compile(r'\[train_inner\].*"num_updates": "(?P<step>\d+)"'),
    "InsightFace": re.compile(r"Global Step: (?P<step>\d+)"),
    "modded-nanogpt": re.compile(r"^step:(?P<step>\d+)/\d+ train_loss:\S+ train_time:(?P<ms>\d+)ms"),
}
_VALIDATED = re.compile(r'"valid_num_updates": "(\d+)"|\]\[(\d+)\]XNorm')
_SAVED = re.compile(r"Saved checkpoint .* @ (\d+) updates")


@dataclass
class Log:
    ended_at: dict[int, float] = field(default_factory=dict)  # by step
    validated: set[int] = field(default_factory=set)
    saved: set[int] = field(default_factory=set)


def read(path: Path) -> Log:
    if path.suffix == ".json":
        return _golden_values(json.loads(path.read_text())["iteration-time"]["values"])
    log = Log()
    for line in path.read_text(errors="replace").splitlines():
        if found := next(filter(None, (pattern.search(line) for pattern in STEP_LINES.values())), None):
            at = _START + int(found["ms"]) / 1000 if "ms" in found.groupdict() else any_time(line, 2000)
            log.ended_at[int(found["step"])] = at or 0.0
        elif found := _VALIDATED.search(line):
            log.validated.add(int(found[1] or found[2]))
        elif found := _SAVED.search(line):
            log.saved.add(int(found[1]))
    if log.ended_at:
        return log
    report = report_for(str(path))
    saved = {step for attempt in report.history.attempts for step in attempt.saved}
    return Log(dict(zip(report.steps.numbers, report.steps.ended_at, strict=True)), set(report.validation_loss), saved)


def _golden_values(values: dict[str, float | str] | list[float]) -> Log:
    """They have the mean time of the steps since the line before, without saves and validations."""
    log, last, at = Log(), 0, _START
    for step, seconds in values.items() if isinstance(values, dict) else ():
        if isinstance(seconds, float):
            last, at = int(step), at + (int(step) - last) * seconds
            log.ended_at[last] = at
    return log


def as_megatron_writes(log: Log, until: int) -> str:
    total, lines = max(log.ended_at), []
    for (before, began), (step, at) in itertools.pairwise(sorted(log.ended_at.items())):
        if step <= until:
            each_ms = 1000 * (at - began) / (step - before)
            line = f"iteration {step}/{total} | elapsed time per iteration (ms): {each_ms:.1f}"
            lines.append((step, f"{timestamp(at)}  {line} | lm loss: 2.0 |"))
    lines += [(step, f" validation loss at iteration {step} | lm loss value: 2.0 |") for step in log.validated]
    lines += [(step, f"  successfully saved checkpoint from iteration {step} to /c") for step in log.saved]
    return "".join(f"{text}\n" for step, text in sorted(lines, key=lambda each: each[0]) if step <= until)


def replay(log: Log, share: float) -> Likely | None:
    """The forecast of the time from the first line to the last, over the time that it took."""
    steps = sorted(log.ended_at)
    until = steps[max(bisect.bisect_right(steps, steps[0] + share * (steps[-1] - steps[0])) - 1, 0)]
    with tempfile.NamedTemporaryFile("w", suffix=".log") as file:
        file.write(as_megatron_writes(log, until))
        file.flush()
        forecast = report_for(file.name).forecast if file.tell() else None
    if not (forecast and forecast.finish_at):
        return None
    began = log.ended_at[steps[0]]
    return forecast.finish_at.plus(-began).times(1 / (log.ended_at[steps[-1]] - began))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--share", type=float, default=0.02, help="of each run's steps that the forecast sees")
    arguments, results, short = parser.parse_args(), [], 0
    for path in arguments.files:
        log = read(path)
        seconds = max(log.ended_at.values(), default=0) - min(log.ended_at.values(), default=0)
        if len(log.ended_at) < LEAST_LINES or seconds < LEAST_S:
            short += 1
            continue
        found = replay(log, arguments.share)
        results.append(found)
        text = f"{found.value - 1:+7.1%} ({found.low - 1:+.1%} to {found.high - 1:+.1%})" if found else "no forecast"
        print(f"{seconds / 3600:6.1f} h {text}  {path.name}")
    errors = [abs(each.value - 1) for each in results if each]
    if errors:
        inside = sum(each.low <= 1 <= each.high for each in results if each)
        print(
            f"{len(results)} runs ({short} more are too short): {sum(error <= TARGET for error in errors)} within "
            f"{TARGET:.0%}, a median error of {statistics.median(errors):.1%}, and {inside} inside their range"
        )


if __name__ == "__main__":
    main()
