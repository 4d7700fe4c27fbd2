"""Steps in MLPerf Training's `:::MLLOG` lines.

Submissions count progress in steps, samples or tokens, and time each step, every few, or only the blocks between
evaluations. The finest that a log has is used.
"""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pilothouse_pod.telemetry import steps
from pilothouse_pod.telemetry.steps import Located, ValidationLoss, step_events

MARK = b":::MLLOG "
_LINE = re.compile(MARK + rb"(\{[^\n]{0,8000})")
_SCORED_BY_LOSS = ("gpt", "llama", "deepseek", "stable", "flux")
_BLOCKS, _LOSSES, _TIMED_STEPS = range(3)  # what steps are read from, from the coarsest to the finest


class _Record(NamedTuple):
    offset: int
    at: float
    key: str
    value: Any
    numbers: dict[str, float]  # its metadata, and its value's fields


class MlperfReader:
    def __init__(self) -> None:
        self._batch = self._length = 0
        self._scored_by_loss = True
        self._counts_samples: bool | None = None  # whether the field `step` counts samples, and not steps
        self._finest = _BLOCKS  # that has been seen so far
        self._since: tuple[float, int] | None = None  # when training last went on, and from which step
        self._stopped_at = 0.0
        self._step = 0

    def locate(self, chunk: bytes) -> Located:
        records = list(_records(chunk))
        for record in records:
            if record.key == "global_batch_size":
                self._batch = _whole(record.value)
            elif record.key == "max_sequence_length":
                self._length = _whole(record.value)
            elif record.key == "submission_benchmark":
                self._scored_by_loss = str(record.value).startswith(_SCORED_BY_LOSS)
        timed = [record for record in records if _is_timed_step(record)]
        if timed and self._counts_samples is None:
            self._learn_unit(timed)
        found: Located = []
        for record in records:
            found += self._events(record)
        return found

    def _learn_unit(self, timed: list[_Record]) -> None:
        """Two timed steps show how many steps lie between them, and so what `step` counts."""
        self._finest = _TIMED_STEPS
        rises = []
        for a, b in itertools.pairwise(timed[:8]):
            between = max(1, round(min((b.at - a.at) / b.numbers["train_step_time"], 1e9)))
            rises.append((_count(b) - _count(a)) / between)
        rise = sorted(rises)[len(rises) // 2] if rises else _count(timed[0])
        self._counts_samples = "samples_count" in timed[0].numbers or rise > 2
        if self._counts_samples and not self._batch:
            self._batch = _whole(rise)

    def _events(self, record: _Record) -> Located:
        numbers = record.numbers
        if record.key in ("run_start", "block_start"):
            self._since = record.at, self._step
        elif record.key == "block_stop":
            self._stopped_at = record.at
        elif _is_timed_step(record):
            number = _count(record) / max(self._batch, 1) if self._counts_samples else _count(record) + 1
            values = {steps.SECONDS: numbers["train_step_time"], steps.LOSS: numbers["reduced_train_loss"]}
            return self._step_events(record.offset, _whole(number), values, record.at)
        elif record.key == "train_loss" and self._finest != _TIMED_STEPS:
            return self._loss_events(record)
        elif record.key == "eval_accuracy":
            return self._evaluation_events(record)
        return []

    def _loss_events(self, record: _Record) -> Located:
        number = self._number(record)
        if not number:
            return []
        self._finest = _LOSSES
        names = {steps.LOSS: "value", steps.RATE: "lr"}
        values = {meaning: record.numbers[name] for meaning, name in names.items() if name in record.numbers}
        return self._step_events(record.offset, number, values, record.at)

    def _evaluation_events(self, record: _Record) -> Located:
        number = self._number(record)
        if not number:
            return []
        found: Located = []
        if self._finest == _BLOCKS and number > self._step:
            stopped = self._since and self._stopped_at > self._since[0]
            found += self._step_events(record.offset, number, {}, self._stopped_at if stopped else record.at)
        if self._scored_by_loss and "value" in record.numbers:
            found.append((record.offset, ValidationLoss(number, record.numbers["value"])))
        return found

    def _number(self, record: _Record) -> int:
        """The step that a count of samples or tokens stands for; 0 if it is not known."""
        if not self._batch:
            return 0
        count = record.numbers.get("samples_count") or record.numbers.get("epoch_num", 0)
        tokens = self._batch * self._length
        in_tokens = tokens and "samples_count" not in record.numbers and count % tokens == 0
        return _whole(count / (tokens if in_tokens else self._batch))

    def _step_events(self, offset: int, number: int, values: dict[str, float], at: float) -> Located:
        # A block may begin between two losses, and then it is not known at which step.
        if self._since and number > self._since[1] and (self._finest != _LOSSES or not self._stopped_at):
            since_at, since_step = self._since
            values.setdefault(steps.SECONDS, (at - since_at) / (number - since_step))
        self._since = at, number
        self._step = number
        self._stopped_at = 0.0
        if self._batch:
            values[steps.BATCH] = self._batch
        return step_events(offset, number, None, values)


def _records(chunk: bytes) -> Iterator[_Record]:
    decoder = json.JSONDecoder(parse_int=float)
    for line in _LINE.finditer(chunk):
        with contextlib.suppress(ValueError, RecursionError):  # cut short, or mixed with another rank's
            data, _ = decoder.raw_decode(line[1].decode(errors="replace"))
            value = data.get("value")
            numbers = _numbers(data) | _numbers(data.get("metadata")) | _numbers(value)
            yield _Record(line.start(), numbers.get("time_ms", 0) / 1000, str(data.get("key")), value, numbers)


def _numbers(table: Any) -> dict[str, float]:
    """The fields that are numbers. Only a loss may be NaN or infinite."""
    if not isinstance(table, dict):
        return {}
    return {
        name: number
        for name, number in table.items()
        if type(number) is float and (math.isfinite(number) or name in ("value", "reduced_train_loss"))
    }


def _is_timed_step(record: _Record) -> bool:
    """The same key without a loss is a block's mean, under a count that may be the block's size."""
    return record.numbers.get("train_step_time", 0) > 1e-9 and "reduced_train_loss" in record.numbers


def _count(record: _Record) -> float:
    return record.numbers.get("samples_count", record.numbers.get("step", 0))


def _whole(value: Any) -> int:
    return round(value) if isinstance(value, int | float) and 0 <= value < 1e15 else 0
