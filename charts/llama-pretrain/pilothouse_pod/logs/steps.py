"""Steps, validations, checkpoints and memory in the output of Megatron-Bridge, Megatron-LM, NeMo 2 and DLLogger.

No pattern is anchored: kubectl and torchrun put prefixes on lines, and ranks that share a pipe glue theirs together.
Digits are bounded, so that int() and float() cannot fail on what a pattern took.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Step(NamedTuple):
    number: int | None  # from 1 in every format; None on Bridge's `Step Time` line, which rank 0 prints
    total: int | None = None
    seconds: float | None = None
    loss: float | None = None  # None: not logged. Not finite: the trainer's loss was not
    batch: int | None = None  # the global batch size


class CheckpointEvent(NamedTuple):
    kind: str  # saving, scheduled (it goes on in the background), saved, loaded, or finished (nothing is left to train)
    step: int | None


class ValidationLoss(NamedTuple):
    step: int
    loss: float


class Memory(NamedTuple):
    """The peaks of one rank so far."""

    allocated_bytes: int
    reserved_bytes: int | None


Event = Step | CheckpointEvent | ValidationLoss | Memory
_Found = Iterator[tuple[int, Event]]

COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_REACH = 4096  # how far a step's fields may lie from its start
_NUMBER = rb"([-+]?(?:\d{1,20}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,2})?(?![\d.eE])|(?i:nan|inf)))"


def _field(name: bytes) -> Callable[[bytes, int, int], "re.Match[bytes] | None"]:
    """Finds `name: 1`, and DLLogger's `"name": 1` and `name : 1`."""
    return re.compile(name + rb'\\?"? ?:\s{0,16}' + _NUMBER).search


_HEAD = re.compile(rb"iteration\s{1,16}(\d{1,12})/\s{0,16}(\d{1,12})\s{1,4}\|")
# Megatron's fields come in one order, and each ends with a bar, so a line that was cut short gives no wrong number.
_OTHER_FIELDS = rb"(?:[^|\n]{0,200}\|){0,8}?\s{0,4}"
MEGATRON_STEP = re.compile(
    _HEAD.pattern
    + (_OTHER_FIELDS + rb"elapsed time per iteration \(ms\):\s{0,16}(\d{1,12}(?:\.\d{1,9})?)\s{0,4}\|")
    + (rb"(?:" + _OTHER_FIELDS + rb"global batch size:\s{0,16}(\d{1,12})\s{0,4}\|)?")
    + (rb"(?:" + _OTHER_FIELDS + rb"(?:lm loss:\s{0,16}" + _NUMBER + rb"\s{0,4}\||(loss scale)))?")
)
_BATCH = _field(rb"global_batch_size")
_TIMING = _field(rb"train_step_timing in s")
_TRAIN_LOSS = _field(rb"reduced_train_loss")
_GLOBAL_STEP = _field(rb"global_step")
_DLL_STEP = _field(rb'"step')
_DLL_HEAD = re.compile(rb"DLLL ?\{|DLL \d{4}-")
_STEP_TIME = re.compile(rb"Step Time ?: ?(\d{1,9}\.\d{1,9}) ?s")
_GRAD_NORM = _field(rb"grad[ _]norm")
_CHECKPOINT = re.compile(
    rb"(saving|scheduled|saved|loaded|finished) (?:local |an async )?checkpoint (?:save )?(?:at|from) (?:[^\n]*? at )?$"
)
_CHECKPOINT_STEP = re.compile(rb"iteration {1,16}(\d{1,12})(?![\d/])")
_VALIDATION = re.compile(
    rb"(?<=validation loss at )iteration (\d{1,12})(?: on validation set)? \|"
    + _OTHER_FIELDS
    + rb"lm loss value: "
    + _NUMBER
)
_MEMORY = {  # what follows "(after N " -> bytes in its unit, and its two fields
    b"iterations) memory (GB)": (10**9, _field(b"max-allocated-gigabytes"), _field(b"max-reserved-gigabytes")),
    b"iterations) memory (MB)": (2**20, _field(b"max allocated"), _field(b"max reserved")),
}
_NEMO_MEMORY = (1, _field(b"max_memory_allocated"), _field(b"max_memory_reserved"))


def read_events(chunk: bytes, *, validation: bool = False) -> Iterator[Event]:
    """The events in whole lines of a log, in order; validation losses only on request. Never raises."""
    return (event for _, event in locate_events(without_colour(chunk), validation=validation))


def locate_events(chunk: bytes, *, validation: bool = False) -> _Found:
    """Each event with its offset in a chunk that has no colour codes. Three plain searches skip all other text."""
    found = [*_iterations(chunk, validation), *_step_times(chunk), *_dllogger(chunk)]
    return iter(sorted(found, key=operator.itemgetter(0)))


def grad_norm_of(chunk: bytes, offset: int) -> float | None:
    """Of the step at that offset."""
    return _value(_GRAD_NORM(chunk, offset, _end(chunk, offset + 1, _HEAD)))


def without_colour(chunk: bytes) -> bytes:
    return COLOUR.sub(b"", chunk) if b"\x1b" in chunk else chunk


def _iterations(chunk: bytes, validation: bool) -> _Found:
    at = chunk.find(b"iteration")
    while at >= 0:
        resume = at + 9
        if line := MEGATRON_STEP.match(chunk, at):
            yield at, _megatron_step(line)
            resume = line.end()
        elif head := _HEAD.match(chunk, at):
            yield from _nemo_step(chunk, at, _end(chunk, head.end(), _HEAD), head)
        elif units := _MEMORY.get(chunk[at : at + 23]):
            yield from _memory(chunk, at, _end(chunk, resume, _HEAD), *units)
        elif validation and (result := _VALIDATION.match(chunk, at)):
            yield at, ValidationLoss(int(result[1]), float(result[2]))
        elif step := _CHECKPOINT_STEP.match(chunk, at):
            found = _CHECKPOINT.search(chunk, max(chunk.rfind(b"\n", max(0, at - 1024), at), at - 1024, 0), at)
            if found:
                yield at, CheckpointEvent(found[1].decode(), int(step[1]))
        at = chunk.find(b"iteration", resume)


def _megatron_step(line: "re.Match[bytes]") -> Step:
    number, total, elapsed_ms, batch, loss_text, past_the_loss = line.groups()
    loss = float(loss_text) if loss_text else None
    if past_the_loss and b" loss:" not in line[0]:
        loss = math.nan  # Megatron prints a loss only if it is above zero, which NaN is not.
    return Step(int(number), int(total), float(elapsed_ms + b"e-3") or None, loss, int(batch) if batch else None)


def _nemo_step(chunk: bytes, at: int, end: int, head: "re.Match[bytes] | None") -> _Found:
    seconds, loss = _value(_TIMING(chunk, at, end)), _value(_TRAIN_LOSS(chunk, at, end))
    index = _whole(_GLOBAL_STEP(chunk, at, end))
    if index is None:
        index = int(head[1]) if head else _whole(_DLL_STEP(chunk, at, end))
    if index is None or (seconds is None and loss is None):
        return
    # NeMo counts from 0, and its "iteration I/LAST" starts again with each epoch.
    total = int(head[2]) + 1 if head and int(head[1]) == index else None
    yield at, Step(index + 1, total, _duration(seconds), loss, _whole(_BATCH(chunk, at, end)))
    yield from _memory(chunk, at, end, *_NEMO_MEMORY)


def _step_times(chunk: bytes) -> _Found:
    at = chunk.find(b"Step Time")
    while at >= 0:
        if match := _STEP_TIME.match(chunk, at):
            yield at, Step(None, None, _duration(float(match[1])))
        at = chunk.find(b"Step Time", at + 9)


def _dllogger(chunk: bytes) -> _Found:
    for head in _DLL_HEAD.finditer(chunk):
        yield from _nemo_step(chunk, head.start(), _end(chunk, head.end(), _DLL_HEAD), None)


def _memory(chunk: bytes, at: int, end: int, unit: int, *fields: Callable[..., "re.Match[bytes] | None"]) -> _Found:
    allocated, reserved = (_whole(field(chunk, at, end), unit) for field in fields)
    if allocated:
        yield at, Memory(allocated, reserved)


def _end(chunk: bytes, start: int, next_head: "re.Pattern[bytes]") -> int:
    """Where a record stops: at the end of its line, or where another rank's begins."""
    end = chunk.find(b"\n", start, start + _REACH)
    end = start + _REACH if end < 0 else end
    glued = next_head.search(chunk, start, end)
    return glued.start() if glued else end


def _value(match: "re.Match[bytes] | None") -> float | None:
    return float(match[1]) if match else None


def _whole(match: "re.Match[bytes] | None", unit: int = 1) -> int | None:
    value = float(match[1]) * unit if match else -1
    return round(value) if 0 <= value < 1e15 else None


def _duration(seconds: float | None) -> float | None:
    return seconds if seconds is not None and 1e-9 < seconds < 1e9 else None
