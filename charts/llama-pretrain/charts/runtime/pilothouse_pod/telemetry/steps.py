"""The parser for the output of Megatron-Bridge, Megatron-LM and NeMo 2. The pod and the command both use it.

It finds steps, validation losses, checkpoints, memory reports and straggler warnings. No pattern is anchored to the
start of a line: kubectl and torchrun put prefixes on lines, and ranks that share a pipe glue their lines together.
"""

import functools
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pilothouse_pod.records.log_lines import PLUGIN_FIGURES
from pilothouse_pod.records.set_loss import SetLoss, set_losses_in


class Step(NamedTuple):
    number: int | None  # from 1 in every format; None on Bridge's `Step Time` line, which rank 0 prints
    total: int | None = None
    seconds: float | None = None
    loss: float | None = None  # None if it was not logged; NaN or infinite if the trainer's loss was
    batch: int | None = None  # the global batch size


class Detail(NamedTuple):
    """The other fields of a step's line. It always follows its Step."""

    grad_norm: float | None = None
    learning_rate: float | None = None
    samples: int | None = None  # consumed so far
    validation_loss: float | None = None  # Lightning repeats the newest on every line
    others: Sequence[tuple[bytes, bytes]] = ()  # the name and the number of every field that has no meaning here


class CheckpointEvent(NamedTuple):
    kind: str  # saving, scheduled (it goes on in the background), saved, loaded, or finished (nothing is left to train)
    step: int | None


class ValidationLoss(NamedTuple):
    step: int
    loss: float


class PreferenceAccuracy(NamedTuple):
    """It follows DPO's validation loss."""

    step: int
    share: float  # of the held-out pairs, whose chosen answer has gained on the other


class MemoryPeaks(NamedTuple):
    """The peaks of one rank so far."""

    allocated_bytes: int
    reserved_bytes: int | None


class Stragglers(NamedTuple):
    against: str  # what they are slower than: "the fastest" GPUs, or "they were" themselves
    ranks: tuple[tuple[int, str], ...]  # each with its host


Event = Step | CheckpointEvent | ValidationLoss | SetLoss | PreferenceAccuracy | MemoryPeaks | Detail
Located = list[tuple[int, Event]]  # each event after its offset in the chunk

# Digits are bounded, so that int() and float() cannot fail on what a pattern matched.
_NUMBER = rb"([-+]?(?:\d{1,20}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,2})?(?![\d.eE])|(?i:nan|inf)(?![a-z])))"
# `name: 1`, `name=1`, `"name": 1` and `name : 1 ms`
_FIELD = re.compile(rb'([A-Za-z][\w ()/-]{0,60})\\?"? ?[:=](\s{0,16}' + _NUMBER + rb")(?: ?(ms|s)\b(?! ?[:=]))?")
# A whole field of Megatron's or NeMo's, between bars.
_BARRED = re.compile(rb"\| {0,4}(\w[^|:\n]{0,79}):( {0,16}" + _NUMBER + rb")(?= {0,4}(?:\||\r?\Z))")
SECONDS, LOSS, BATCH, SAMPLES, RATE, NORM = "seconds", "loss", "batch", "samples", "learning rate", "grad norm"
INDEX, SKIPPED, NANS, VALIDATED = "index", "skipped", "nans", "validation loss"
_EXPONENTS = {"ms": -3, "msec": -3, "s": 0, "sec": 0, "secs": 0, "seconds": 0}
_UNIT = re.compile(rf" (?:in )?({'|'.join(_EXPONENTS)})$")
# A field's meaning, by the end of its name. The first row that matches counts, and a row with None ignores the field.
# If two fields of a line have the same meaning, the one from the earlier row is used, and then one with no other words.
_NAMES = (
    (VALIDATED, r"val(?:id|idation)? loss"),
    (None, r"(?:val|valid|validation|eval|test|data|avg|average|max|min|total|ckpt) (?:step|iter\w*) tim\w+"),
    (SECONDS, r"time per (?:iteration|iter|step)|train step tim(?:e|ing)"),
    (SECONDS, r"(?:step|iter|iteration) time|time (?:iter|step)"),
    (LOSS, r"(?:lm|dpo) loss|reduced train loss"),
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

_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_new = tuple.__new__  # makes a named tuple in a third of the time
_REACH = 4096  # how far a step's fields may lie from its number
_STEP_NUMBERS = rb":?\s{1,16}(\d{1,12}) ?/ {0,16}(\d{1,12})(?= {0,4}[|,\n])"
_STEP_HEAD = re.compile(b"iteration" + _STEP_NUMBERS)
# The word, with the numbers if it begins a step, but not in the names of a step's own fields.
_ITERATION = re.compile(rb"iteration(?! \(|s:)(?:" + _STEP_NUMBERS + b")?")
_NOT_TRAINING = re.compile(rb"(?i)(?:valid|eval|test)\w*:? $")
_NEMO = re.compile(rb"reduced_train_loss|train_step_timing")
# Megatron ends each field with a bar. Without the bar, only these forms show that a number was not cut short.
_WHOLE_LAST_FIELD = re.compile(rb"(?:[eE][-+]\d\d|\d ?m?s|\(m?s\): *\d+\.\d+|iterations: +\d)\s*$")
_DLLOGGER_HEAD = re.compile(rb"DLLL ?\{|DLL \d{4}-")
_STEP_TIME = re.compile(rb"Step Time ?: ?(\d{1,9}\.\d{1,9}) ?s")
_CHECKPOINT = re.compile(
    rb"(saving|scheduled|saved|loaded|finished) (?:local |an async )?checkpoint (?:save )?(?:at|from) (?:[^\n]*? at )?$"
)
_CHECKPOINT_STEP = re.compile(rb"iteration {1,16}(\d{1,12})(?![\d/])")
_VALIDATION = re.compile(
    rb"(?:(?<=validation loss at )|(?<=validation results at ))iteration (\d{1,12})(?: on validation set)? \|"
    rb"(?:[^|\n]{0,200}\|){0,8}?\s{0,4}(?:lm[ _-]|dpo )?loss value: " + _NUMBER
)
_ACCURACY = re.compile(rb"[^\n]{0,600}?\| accuracy value: " + _NUMBER)
_STRAGGLER_WARNING = re.compile(rb"STRAGGLER DETECTION WARNING: Some GPUs (have worse relative )?performance[^\n]*")
_STRAGGLER = re.compile(rb"StragglerId\(rank=(\d{1,9}), node='([\w.-]{1,253})'\)")


def _field_named(name: bytes) -> "re.Pattern[bytes]":
    """Finds `name: 1`, and DLLogger's `"name": 1` and `name : 1`."""
    return re.compile(name + rb'\\?"? ?:\s{0,16}' + _NUMBER)


class _MemoryFormat(NamedTuple):
    unit_bytes: int
    allocated: "re.Pattern[bytes]"
    reserved: "re.Pattern[bytes]"


_DLLOGGER_STEP = _field_named(rb'"step')
_NEMO_MEMORY = _MemoryFormat(1, _field_named(b"max_memory_allocated"), _field_named(b"max_memory_reserved"))
_MEGATRON_MEMORY = {  # by the 23 bytes that follow "(after N "
    b"iterations) memory (GB)": _MemoryFormat(
        10**9, _field_named(b"max-allocated-gigabytes"), _field_named(b"max-reserved-gigabytes")
    ),
    b"iterations) memory (MB)": _MemoryFormat(2**20, _field_named(b"max allocated"), _field_named(b"max reserved")),
}


def read_events(chunk: bytes, *, validation: bool = False) -> Iterator[Event]:
    """The events in whole lines of a log, in order; validation losses only on request. Never raises."""
    return (event for _, event in locate_events(without_colour(chunk), validation=validation))


def locate_events(chunk: bytes, *, validation: bool = False, details: bool = False) -> Located:
    """The same with their offsets, for a chunk that has no colour codes. Three fast searches skip all other text."""
    found = _megatron_and_nemo(chunk, validation) + _step_times(chunk) + _dllogger(chunk)
    if validation:
        found += set_losses_in(chunk)
    if not details:
        found = [each for each in found if type(each[1]) is not Detail]
    found.sort(key=operator.itemgetter(0))
    return found


def stragglers_in(chunk: bytes) -> Iterator[Stragglers]:
    for warning in _STRAGGLER_WARNING.finditer(chunk):
        ranks = sorted((int(rank), host.decode()) for rank, host in _STRAGGLER.findall(warning[0]))
        if ranks:
            yield Stragglers("the fastest" if warning[1] else "they were", tuple(ranks))


def without_colour(chunk: bytes) -> bytes:
    return _COLOUR.sub(b"", chunk) if b"\x1b" in chunk else chunk


def fields_in(text: bytes) -> dict[str, float]:
    """The values of the fields in a line, by their meaning. Times are in seconds."""
    return _values(text, _fields_of(text.translate(_DIGITS_TO_ZERO)))


def step_events(
    offset: int, number: int, total: int | None, values: Mapping[str, float], others: Sequence[tuple[bytes, bytes]] = ()
) -> Located:
    """A Step and its Detail, from the values of a line's fields."""
    get = values.get
    loss, norm = get(LOSS), get(NORM)
    if loss is None:
        # Megatron leaves out a loss that is not above zero. It is NaN only if another field shows that: a step that
        # loss scaling skipped has no loss, and a batch with no token to learn from has 0.
        diverged = norm is not None and not math.isfinite(norm) and not get(SKIPPED)
        if diverged or get(NANS):
            loss = math.nan
    step = _new(Step, (number, total, _duration(get(SECONDS)), loss, _count(get(BATCH))))
    detail = _new(Detail, (norm, get(RATE), _count(get(SAMPLES)), get(VALIDATED), others))
    return [(offset, step), (offset, detail)]


def _megatron_and_nemo(chunk: bytes, validation: bool) -> Located:
    found: Located = []
    end = 0  # of the previous step's record
    for match in _ITERATION.finditer(chunk):
        at, after = match.span()
        if match[1] and (chunk[at - 2 : at] == b"] " or not _NOT_TRAINING.search(chunk, at - 16, at)):
            earliest = max(at - _REACH, end)
            start = chunk.rfind(b"\n", earliest, at) + 1 or earliest
            end = _record_end(chunk, after, _STEP_HEAD)
            found += _step(chunk, at, start, end, match)
        else:
            found += _other_event(chunk, at, validation)
    return found


def _step(chunk: bytes, at: int, start: int, end: int, head: "re.Match[bytes]") -> Located:
    text = chunk[start:end]
    # Without the signs too, or every few lines would have a new outline.
    outline = text.translate(_DIGITS_TO_ZERO).replace(b"0E-0", b"0E+0").replace(b": -0", b":  0")
    from_nemo, fields, places = _step_layout(outline)
    values = _values(text, fields)
    if SECONDS not in values and LOSS not in values:
        return []
    number, total = int(head[1]), int(head[2])
    others = [(text[name], text[value]) for name, value in places]
    if not from_nemo:
        return step_events(at, number, total, values, others)
    # NeMo counts from 0, and its "iteration I/LAST" starts again with each epoch.
    index = _count(values.get(INDEX))
    if index is None or index == number:
        events = step_events(at, number + 1, total + 1, values, others)
    else:
        events = step_events(at, index + 1, None, values, others)
    return events + _memory(chunk, at, end, _NEMO_MEMORY)


def _other_event(chunk: bytes, at: int, validation: bool) -> Located:
    """The memory report, validation loss or checkpoint whose line has the word "iteration" at this offset."""
    memory_format = _MEGATRON_MEMORY.get(chunk[at : at + 23])
    if memory_format:
        return _memory(chunk, at, _record_end(chunk, at + len("iteration"), _STEP_HEAD), memory_format)
    result = _VALIDATION.match(chunk, at) if validation else None
    if result:
        found: Located = [(at, ValidationLoss(int(result[1]), float(result[2])))]
        if accuracy := _ACCURACY.match(chunk, result.end()):
            found.append((at, PreferenceAccuracy(int(result[1]), float(accuracy[1]))))
        return found
    step = _CHECKPOINT_STEP.match(chunk, at)
    if step:
        earliest = max(at - 1024, 0)
        action = _CHECKPOINT.search(chunk, max(chunk.rfind(b"\n", earliest, at), earliest), at)
        if action:
            return [(at, CheckpointEvent(action[1].decode(), int(step[1])))]
    return []


def _step_times(chunk: bytes) -> Located:
    times = _STEP_TIME.finditer(chunk)
    return [(each.start(), _new(Step, (None, None, _duration(float(each[1])), None, None))) for each in times]


def _dllogger(chunk: bytes) -> Located:
    found: Located = []
    for head in _DLLOGGER_HEAD.finditer(chunk):
        at = head.start()
        indented = chunk.startswith(b"\n", head.end())  # as a JSON viewer saves it
        end = _record_end(chunk, head.end(), _DLLOGGER_HEAD, b"}" if indented else b"\n")
        if not _NEMO.search(chunk, at, end):
            continue
        values = fields_in(chunk[at:end])
        index = _count(values.get(INDEX))
        if index is None:
            index = _count_in(_DLLOGGER_STEP.search(chunk, at, end))
        if index is not None and (SECONDS in values or LOSS in values):
            found += step_events(at, index + 1, None, values) + _memory(chunk, at, end, _NEMO_MEMORY)
    return found


def _memory(chunk: bytes, at: int, end: int, form: _MemoryFormat) -> Located:
    allocated = _count_in(form.allocated.search(chunk, at, end), form.unit_bytes)
    reserved = _count_in(form.reserved.search(chunk, at, end), form.unit_bytes)
    return [(at, MemoryPeaks(allocated, reserved))] if allocated else []


def _record_end(chunk: bytes, start: int, next_head: "re.Pattern[bytes]", close: bytes = b"\n") -> int:
    """Where a record stops: at the end of its line, or where another rank's record begins."""
    end = chunk.find(close, start, start + _REACH)
    if end < 0:
        end = start + _REACH
    glued = next_head.search(chunk, start, end)
    return glued.start() if glued else end


# Finding and naming a line's fields is the slow part, and a trainer prints the same line with other digits at every
# step. No pattern above tells one digit from another, so the work is done once, on the line's outline: the line with
# every digit made 0. After that, reading a line is only converting the numbers at known places.


# A field's meaning, the place of its number, and the power of ten of its unit. A plain tuple is faster to unpack.
_Field = tuple[str, slice, int]


@functools.lru_cache(maxsize=256)
def _step_layout(outline: bytes) -> tuple[bool, tuple[_Field, ...], tuple[tuple[slice, slice], ...]]:
    """Whether NeMo printed a step's line, its fields, and the places of the other fields' names and numbers.

    A last field that may have been cut short is left out.
    """
    trainers = len(outline.partition(PLUGIN_FIGURES.encode())[0])
    from_nemo, last_field = bool(_NEMO.search(outline, 0, trainers)), outline.rfind(b"|") + 1
    if not from_nemo and last_field and not _WHOLE_LAST_FIELD.search(outline, last_field):
        outline = outline[:last_field]
    fields = _fields_of(outline[:trainers])
    taken = {place.stop for meaning, place, _ in fields if meaning not in (SKIPPED, NANS)}
    others = [each for each in _BARRED.finditer(outline) if each.end() not in taken]
    return from_nemo, fields, tuple((slice(*each.span(1)), slice(*each.span(2))) for each in others)


@functools.lru_cache(maxsize=256)
def _fields_of(outline: bytes) -> tuple[_Field, ...]:
    fields: dict[str, _Field] = {}
    ranks: dict[str, int] = {}
    for match in _FIELD.finditer(outline):
        known = _meaning_of(match[1])
        if known is None:
            continue
        meaning, rank, exponent = known
        if rank <= ranks.get(meaning, rank):
            ranks[meaning] = rank
            unit = match[4]
            fields[meaning] = (meaning, slice(*match.span(2)), _EXPONENTS[unit.decode()] if unit else exponent)
    if LOSS in fields:  # these two only show why a loss is missing
        fields.pop(SKIPPED, None)
        fields.pop(NANS, None)
    return tuple(fields.values())


@functools.lru_cache(maxsize=512)
def _meaning_of(name: bytes) -> tuple[str, int, int] | None:
    """A field's meaning, its rank by _NAMES, and the power of ten of the unit in its name."""
    words = " ".join(re.sub(r"[_/()]|(?<=\w)-", " ", name.decode().lower()).split())
    exponent = 0
    unit = _UNIT.search(words)
    if unit:
        words, exponent = words[: unit.start()], _EXPONENTS[unit[1]]
    for row, (meaning, pattern) in enumerate(_NAMES):
        if found := re.search(rf"(?:^| )(?:{pattern})$", words):
            return (meaning, 2 * row + bool(found.start()), exponent) if meaning else None
    return None


def _values(text: bytes, fields: tuple[_Field, ...]) -> dict[str, float]:
    values = {}
    for meaning, place, exponent in fields:
        values[meaning] = _scaled(text[place], exponent) if exponent else float(text[place])
    return values


def _scaled(number: bytes, exponent: int) -> float:
    """1234.5 ms is 1.2345 s, which a division would miss in the last digit."""
    try:
        return float(b"%be%d" % (number, exponent))
    except ValueError:  # it has an exponent already, or is nan or inf
        return float(number) * 10.0**exponent


def _count_in(field: "re.Match[bytes] | None", unit: int = 1) -> int | None:
    return _count(float(field[1]) * unit) if field else None


def _count(value: float | None) -> int | None:
    return round(value) if value is not None and 0 <= value < 1e15 else None


def _duration(seconds: float | None) -> float | None:
    return seconds if seconds is not None and 1e-9 < seconds < 1e9 else None
