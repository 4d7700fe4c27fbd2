"""Steps, validations, checkpoints, memory and stragglers in the output of Megatron-Bridge, Megatron-LM and NeMo 2.

No pattern is anchored: kubectl and torchrun put prefixes on lines, and ranks that share a pipe glue theirs together.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

# Digits are bounded, so that int() and float() cannot fail on what a pattern took.
NUMBER = rb"([-+]?(?:\d{1,20}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,2})?(?![\d.eE])|(?i:nan|inf)(?![a-z])))"
# `name: 1`, `name=1`, `"name": 1` and `name : 1 ms`
FIELD = re.compile(rb'([A-Za-z][\w ()/-]{0,60})\\?"? ?[:=]\s{0,16}' + NUMBER + rb"(?: ?(ms|s)\b(?! ?[:=]))?")
SECONDS, LOSS, BATCH, SAMPLES, RATE, NORM = "seconds", "loss", "batch", "samples", "learning rate", "grad norm"
INDEX, SKIPPED, NANS, VALIDATED = "index", "skipped", "nans", "validation loss"
_EXPONENTS = {"ms": -3, "msec": -3, "s": 0, "sec": 0, "secs": 0, "seconds": 0}
_UNIT = re.compile(rf" (?:in )?({'|'.join(_EXPONENTS)})$")
# The end of a name -> its meaning. Of two fields with one meaning, the earlier row's counts. None: not that, after all.
_NAMES = (
    (VALIDATED, r"val(?:id|idation)? loss"),
    (None, r"(?:val|valid|validation|eval|test|data|avg|average|max|min|total|ckpt) (?:step|iter\w*) tim\w+"),
    (SECONDS, r"time per (?:iteration|iter|step)|train step tim(?:e|ing)"),
    (SECONDS, r"(?:step|iter|iteration) time|time (?:iter|step)"),
    (LOSS, r"lm loss|reduced train loss"),
    (None, r"(?:balanc\w+|aux\w*|z|mtp(?: \d+)?|moe|router|indexer|kl|sop|eval|test)(?: \w+)? loss"),
    (LOSS, r"^(?:(?:train|training|total|.* -) )?loss"),
    (LOSS, r"loss"),
    (BATCH, r"global batch(?: size)?|gbs"),
    (SAMPLES, r"consumed (?:train )?samples|samples consumed"),
    (None, r"decoupled learning rate"),
    (RATE, r"learning rate|lr"),
    (NORM, r"grad(?:ient)? norm"),
    (INDEX, r"global step"),
    (SKIPPED, r"skipped(?: iterations)?"),
    (NANS, r"nan(?: iterations)?"),
)


@functools.lru_cache(maxsize=512)
def meaning_of(name: bytes) -> tuple[str, int, int] | None:
    """Its meaning, its row, and the power of ten of its unit."""
    words = " ".join(re.sub(r"[_/()]|(?<=\w)-", " ", name.decode().lower()).split())
    unit = _UNIT.search(words)
    words = words[: unit.start()] if unit else words
    for row, (meaning, pattern) in enumerate(_NAMES):
        if re.search(rf"(?:^| )(?:{pattern})$", words):
            return (meaning, row, _EXPONENTS[unit[1]] if unit else 0) if meaning else None
    return None


def fields_in(text: bytes) -> dict[str, float]:
    """By meaning, with times in seconds."""
    values: dict[str, float] = {}
    rows: dict[str, int] = {}
    for name, number, unit in FIELD.findall(text):
        if (found := meaning_of(name)) and found[1] <= rows.get(found[0], found[1]):
            meaning, rows[found[0]], exponent = found
            values[meaning] = scaled(number, _EXPONENTS[unit.decode()] if unit else exponent)
    return values


def scaled(number: bytes, exponent: int) -> float:
    """1234.5 ms is 1.2345 s, which a division would miss in the last digit."""
    if exponent and number[-1:].isdigit() and b"e" not in number.lower():
        return float(b"%be%d" % (number, exponent))
    return float(number) * 10.0**exponent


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


class MemoryPeaks(NamedTuple):
    """The peaks of one rank so far."""

    allocated_bytes: int
    reserved_bytes: int | None


class Detail(NamedTuple):
    """What else the line of the step before it says."""

    grad_norm: float | None = None
    learning_rate: float | None = None
    samples: int | None = None  # consumed so far
    validation_loss: float | None = None  # Lightning repeats the newest on every line


Event = Step | CheckpointEvent | ValidationLoss | MemoryPeaks | Detail
_Found = Iterator[tuple[int, Event]]

COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_REACH = 4096  # how far a step's fields may lie from its start


def _field(name: bytes) -> Callable[[bytes, int, int], "re.Match[bytes] | None"]:
    """Finds `name: 1`, and DLLogger's `"name": 1` and `name : 1`."""
    return re.compile(name + rb'\\?"? ?:\s{0,16}' + NUMBER).search


MEGATRON_STEP = re.compile(rb"iteration:?\s{1,16}(\d{1,12}) ?/ {0,16}(\d{1,12})(?= {0,4}[|,\n])")
_NOT_TRAINING = re.compile(rb"(?i)(?:valid|eval|test)\w*:? $")
_NEMO = re.compile(rb"reduced_train_loss|train_step_timing")
# Megatron ends each field with a bar. Without it, only these forms show that a number was not cut short.
_WHOLE_LAST_FIELD = re.compile(rb"(?:[eE][-+]\d\d|\d ?m?s|\(m?s\): *\d+\.\d+|iterations: +\d)\s*$")
_DLL_STEP = _field(rb'"step')
_DLL_HEAD = re.compile(rb"DLLL ?\{|DLL \d{4}-")
_STEP_TIME = re.compile(rb"Step Time ?: ?(\d{1,9}\.\d{1,9}) ?s")
_CHECKPOINT = re.compile(
    rb"(saving|scheduled|saved|loaded|finished) (?:local |an async )?checkpoint (?:save )?(?:at|from) (?:[^\n]*? at )?$"
)
_CHECKPOINT_STEP = re.compile(rb"iteration {1,16}(\d{1,12})(?![\d/])")
_VALIDATION = re.compile(
    rb"(?:(?<=validation loss at )|(?<=validation results at ))iteration (\d{1,12})(?: on validation set)? \|"
    rb"(?:[^|\n]{0,200}\|){0,8}?\s{0,4}(?:lm[ _-])?loss value: " + NUMBER
)
_MEMORY = {  # what follows "(after N " -> bytes in its unit, and its two fields
    b"iterations) memory (GB)": (10**9, _field(b"max-allocated-gigabytes"), _field(b"max-reserved-gigabytes")),
    b"iterations) memory (MB)": (2**20, _field(b"max allocated"), _field(b"max reserved")),
}
_NEMO_MEMORY = (1, _field(b"max_memory_allocated"), _field(b"max_memory_reserved"))


def read_events(chunk: bytes, *, validation: bool = False) -> Iterator[Event]:
    """The events in whole lines of a log, in order; validation losses only on request. Never raises."""
    return (event for _, event in locate_events(without_colour(chunk), validation=validation))


def locate_events(chunk: bytes, *, validation: bool = False, details: bool = False) -> _Found:
    """Each event with its offset in a chunk that has no colour codes. Three plain searches skip all other text."""
    found = [*_iterations(chunk, validation), *_step_times(chunk), *_dllogger(chunk)]
    wanted = found if details else (each for each in found if type(each[1]) is not Detail)
    return iter(sorted(wanted, key=operator.itemgetter(0)))


def step_of(number: int, total: int | None, values: Mapping[str, float]) -> tuple[Step, Detail]:
    """From the fields of its line."""
    loss, norm = values.get(LOSS), values.get(NORM)
    # Megatron leaves out a loss that is not above zero. It is NaN only if another field shows that: a step that loss
    # scaling skipped has none, and a batch with no token to learn from has 0.
    diverged = norm is not None and not math.isfinite(norm) and not values.get(SKIPPED)
    if loss is None and (values.get(NANS) or diverged):
        loss = math.nan
    step = Step(number, total, _duration(values.get(SECONDS)), loss, _count(values.get(BATCH)))
    samples = _count(values.get(SAMPLES))
    return step, Detail(norm, values.get(RATE), samples, values.get(VALIDATED))


def without_colour(chunk: bytes) -> bytes:
    return COLOUR.sub(b"", chunk) if b"\x1b" in chunk else chunk


def _iterations(chunk: bytes, validation: bool) -> _Found:
    at, taken = chunk.find(b"iteration"), 0
    while at >= 0:
        resume = at + 9
        if (head := MEGATRON_STEP.match(chunk, at)) and not _NOT_TRAINING.search(chunk, max(at - 16, 0), at):
            start = max(chunk.rfind(b"\n", max(at - _REACH, 0), at) + 1, at - _REACH, taken)
            taken = _end(chunk, head.end(), MEGATRON_STEP)
            yield from _step(chunk, at, start, taken, head)
        elif chunk.startswith((b"iteration (", b"iterations:"), at):  # a step's own fields
            pass
        elif units := _MEMORY.get(chunk[at : at + 23]):
            yield from _memory(chunk, at, _end(chunk, resume, MEGATRON_STEP), *units)
        elif validation and (result := _VALIDATION.match(chunk, at)):
            yield at, ValidationLoss(int(result[1]), float(result[2]))
        elif step := _CHECKPOINT_STEP.match(chunk, at):
            found = _CHECKPOINT.search(chunk, max(chunk.rfind(b"\n", max(0, at - 1024), at), at - 1024, 0), at)
            if found:
                yield at, CheckpointEvent(found[1].decode(), int(step[1]))
        at = chunk.find(b"iteration", resume)


def _step(chunk: bytes, at: int, start: int, end: int, head: "re.Match[bytes] | None") -> _Found:
    text = chunk[start:end]
    if head and not _NEMO.search(text):
        whole = text.rfind(b"|") + 1
        values = fields_in(text[:whole] if whole and not _WHOLE_LAST_FIELD.search(text, whole) else text)
        if SECONDS in values or LOSS in values:
            yield from ((at, event) for event in step_of(int(head[1]), int(head[2]), values))
        return
    values = fields_in(text) if head or _NEMO.search(text) else {}
    index = _count(values.get(INDEX))
    if index is None:
        index = int(head[1]) if head else _whole(_DLL_STEP(chunk, at, end))
    if index is not None and (SECONDS in values or LOSS in values):
        # NeMo counts from 0, and its "iteration I/LAST" starts again with each epoch.
        total = int(head[2]) + 1 if head and int(head[1]) == index else None
        yield from ((at, event) for event in step_of(index + 1, total, values))
        yield from _memory(chunk, at, end, *_NEMO_MEMORY)


def _step_times(chunk: bytes) -> _Found:
    at = chunk.find(b"Step Time")
    while at >= 0:
        if match := _STEP_TIME.match(chunk, at):
            yield at, Step(None, None, _duration(float(match[1])))
        at = chunk.find(b"Step Time", at + 9)


def _dllogger(chunk: bytes) -> _Found:
    for head in _DLL_HEAD.finditer(chunk):
        indented = chunk.startswith(b"\n", head.end())  # as a JSON viewer saves it
        end = _end(chunk, head.end(), _DLL_HEAD, b"}" if indented else b"\n")
        yield from _step(chunk, head.start(), head.start(), end, None)


def _memory(chunk: bytes, at: int, end: int, unit: int, *peaks: Callable[..., "re.Match[bytes] | None"]) -> _Found:
    allocated, reserved = (_whole(field(chunk, at, end), unit) for field in peaks)
    if allocated:
        yield at, MemoryPeaks(allocated, reserved)


def _end(chunk: bytes, start: int, next_head: "re.Pattern[bytes]", close: bytes = b"\n") -> int:
    """Where a record stops: at the end of its line, or where another rank's begins."""
    end = chunk.find(close, start, start + _REACH)
    end = start + _REACH if end < 0 else end
    glued = next_head.search(chunk, start, end)
    return glued.start() if glued else end


def _whole(match: "re.Match[bytes] | None", unit: int = 1) -> int | None:
    return _count(float(match[1]) * unit) if match else None


def _count(value: float | None) -> int | None:
    return round(value) if value is not None and 0 <= value < 1e15 else None


def _duration(seconds: float | None) -> float | None:
    return seconds if seconds is not None and 1e-9 < seconds < 1e9 else None


_WARNING = re.compile(rb"STRAGGLER DETECTION WARNING: Some GPUs (have worse relative )?performance[^\n]*")
_RANK = re.compile(rb"StragglerId\(rank=(\d{1,9}), node='([\w.-]{1,253})'\)")


class Stragglers(NamedTuple):
    against: str
    ranks: tuple[tuple[int, str], ...]  # each with its host


def stragglers_in(chunk: bytes) -> Iterator[Stragglers]:
    for warning in _WARNING.finditer(chunk):
        if ranks := sorted((int(rank), host.decode()) for rank, host in _RANK.findall(warning[0])):
            yield Stragglers("the fastest" if warning[1] else "they were", tuple(ranks))
