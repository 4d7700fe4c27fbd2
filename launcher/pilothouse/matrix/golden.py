"""Golden files, in Megatron-LM's two formats. Only the `lm loss` series is read.

The older format lists every `step_interval`-th value and counts from 0; the newer one maps steps to values.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError
from pilothouse.files.json_files import read_json, write_file

SERIES = "lm loss"
DECIMALS = 5
_SHAPE = '{"lm loss": {"values": {"1": 10.9, "5": 10.8}}}'


def read_golden(path: Path) -> dict[int, float]:
    """Loss by step. Empty if the file has none, as with upstream's placeholders and its inference tests."""
    return parse_golden(read_json(path), str(path))


def parse_golden(data: Any, source: str) -> dict[int, float]:
    if not isinstance(data, dict):
        raise InputError(f"{source} is not a golden file, which looks like {_SHAPE}")
    if SERIES not in data:
        return {}
    series = data[SERIES]
    values = series.get("values") if isinstance(series, dict) else None
    if isinstance(values, list):
        first = _whole(series.get("start_step"), 0, "start_step", source) or 1
        interval = _whole(series.get("step_interval"), 1, "step_interval", source)
        by_step = {first + index * interval: value for index, value in enumerate(values)}
    elif isinstance(values, dict):
        by_step = {_whole(step, 1, "the step", source): value for step, value in values.items()}
    else:
        raise InputError(f'{source}: "{SERIES}" has no "values" list or map; a golden file looks like {_SHAPE}')
    losses = {step: _loss(by_step[step], step, source) for step in sorted(by_step)}
    # Upstream writes "nan" for a step that its run did not log.
    return {step: loss for step, loss in losses.items() if not math.isnan(loss)}


def _whole(value: Any, least: int, what: str, source: str) -> int:
    number = _number(value)
    if number is None or not number.is_integer() or number < least:
        raise InputError(f"{source}: {what} {value!r:.40} is not a whole number of {least} or more; correct it")
    return int(number)


def _loss(value: Any, step: int, source: str) -> float:
    number = _number(value)
    if number is None or math.isinf(number):
        raise InputError(f"{source}: the loss {value!r:.40} of step {step} is not a number such as 10.9; correct it")
    return number


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def write_golden(path: Path, losses: Mapping[int, float]) -> None:
    """Write the newer format, which upstream's own tests can read."""
    steps = sorted(losses)
    series = {
        "start_step": steps[0],
        "end_step": steps[-1],
        "step_interval": math.gcd(*(step - steps[0] for step in steps)) or 1,
        "values": {str(step): round(losses[step], DECIMALS) for step in steps},
    }
    write_file(path, json.dumps({SERIES: series}, indent=4) + "\n")
