"""Reading a chunk that is dense with Megatron's steps a column at a time, which is several times faster."""

import functools
import itertools
import math
import re
from array import array
from typing import NamedTuple

from pilothouse.report.trace import Steps, Trace
from pilothouse_pod.telemetry import steps
from pilothouse_pod.telemetry.steps import MEGATRON_STEP

_SAMPLE_BYTES, DENSE_STEPS = 2**16, 4
_NEEDED = (steps.SECONDS, steps.LOSS, steps.BATCH)
_WANTED = (*_NEEDED, steps.NORM, steps.RATE)


class _Layout(NamedTuple):
    pattern: "re.Pattern[bytes]"
    meanings: tuple[str, ...]  # of its groups
    exponent: int  # of the time's unit


def add_in_bulk(trace: Trace, chunk: bytes) -> bool:
    """For steps whose fields are all those of the first. Returns False, having added nothing, if any needs a look."""
    heads = list(itertools.islice(MEGATRON_STEP.finditer(chunk, 0, _SAMPLE_BYTES), DENSE_STEPS))
    if len(heads) < DENSE_STEPS or not trace.steps:
        return False
    first = chunk[heads[0].start() : chunk.find(b"\n", heads[0].end())]
    _, *parts, rest = first.split(b"|") if b"|" in first else (b"", first)
    layout = None if rest.strip() else _layout(tuple(part.partition(b":")[0] for part in parts))
    rows = layout.pattern.findall(chunk) if layout else []
    # A checkpoint, a memory report or a step with other fields would say "iteration" once more.
    if not layout or chunk.count(b"iteration") != first.count(b"iteration") * len(rows):
        return False
    texts = dict(zip(("number", "total", *layout.meanings), zip(*rows, strict=True), strict=True))
    unit = b"e%d" % layout.exponent
    texts[steps.SECONDS] = tuple(((unit + b" ").join(texts[steps.SECONDS]) + unit).replace(b" e", b"e").split())
    try:
        numbers, batches = array("q", map(int, texts["number"])), {*map(int, set(texts[steps.BATCH]))}
        seconds, losses, norms, rates = (
            array("d", map(float, texts.get(meaning, ())))
            for meaning in (steps.SECONDS, steps.LOSS, steps.NORM, steps.RATE)
        )
    except ValueError:
        return False
    plain = len(seconds) == len(rows) and 1e-9 < min(seconds) <= max(seconds) < 1e9 and batches == {trace.batch}
    if not (plain and math.isfinite(sum(seconds) + sum(losses) + sum(norms) + sum(rates))):
        return False
    if len({*numbers, trace.steps.numbers[-1]}) <= len(rows):  # a step that was printed twice
        return False
    trace.steps.extend(Steps(numbers, seconds, losses, array("d", bytes(8 * len(rows))), norms, rates))
    trace.total = int(texts["total"][-1]) or trace.total
    return True


@functools.lru_cache(maxsize=16)
def _layout(names: tuple[bytes, ...]) -> _Layout | None:
    known = [steps.meaning_of(name.strip()) if name.isascii() else None for name in names]
    best = {each[0]: each for each in sorted(filter(None, known), key=lambda each: -each[1]) if each[0] in _WANTED}
    taken = [each if each in best.values() else None for each in known]
    meanings = tuple(each[0] for each in taken if each)
    if len(meanings) != len(best) or not all(meaning in best for meaning in _NEEDED):
        return None
    values = (rb":([^|]*)\|" if each else rb"[^|]*\|" for each in taken)
    rest = b"".join(re.escape(name) + value for name, value in zip(names, values, strict=True))
    return _Layout(re.compile(MEGATRON_STEP.pattern + rb" *\|" + rest), meanings, best[steps.SECONDS][2])
