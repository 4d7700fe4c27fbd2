"""A log's events: Megatron's and NeMo's as pods read them, or failing those, another trainer's."""

import re
from collections.abc import Iterator

from pilothouse.logs.mlperf import MARK, MlperfReader
from pilothouse.logs.times import any_time
from pilothouse_pod.telemetry import steps
from pilothouse_pod.telemetry.steps import Event, Step, ValidationLoss, locate_events, step_of

_Found = Iterator[tuple[int, Event]]
_REACH = 2000
# Lightning's progress bar, as NeMo 1 fills it
_BAR = re.compile(rb"Epoch \d{1,9}: [^\n]{0,300}?(\d{1,12})/(\d{1,12}) \[([^\n\][]{0,2000})\]")
_PACE = re.compile(rb"(\d{1,9}\.\d{1,9})(s/it|it/s)")
# torchtitan and NeMo Automodel
_PLAIN = re.compile(rb"step:? {1,12}(\d{1,12})(?:/(\d{1,12}))?(?=[ ,|][^\n]{0,80}?loss:? )")
_BARE_FIELD = re.compile(rb"(?<=[a-z]) (?=[-\d]|nan\b)")
_VALIDATING = re.compile(rb"(?i)\b(?:val|eval)\w*\W{1,4}$")


class EventReader:
    """Give it one log's chunks in order."""

    def __init__(self, *, others: bool = True) -> None:
        self._others = others
        self._mlperf = MlperfReader()
        self._last: tuple[int, float] | None = None  # a step, and when it was printed

    def locate(self, chunk: bytes) -> list[tuple[int, Event]]:
        found = list(locate_events(chunk, validation=True, details=True))
        self._others = self._others and not any(type(event) is Step for _, event in found)
        if not self._others:
            return found
        other = list(self._mlperf.locate(chunk)) if MARK in chunk else []
        other = other or (list(_bars(chunk)) if b"global_step" in chunk else [])
        other = other or (list(self._plain(chunk)) if b"loss" in chunk else [])
        return sorted(found + other, key=lambda each: each[0])

    def _plain(self, chunk: bytes) -> _Found:
        for head in _PLAIN.finditer(chunk):
            at, number = head.start(), int(head[1])
            before = chunk[max(at - _REACH, 0) : at].rpartition(b"\n")[2]
            values = steps.fields_in(_BARE_FIELD.sub(b": ", chunk[head.end() : at + _REACH].partition(b"\n")[0]))
            if steps.LOSS not in values or before[-1:].isalpha():
                continue
            if _VALIDATING.search(before[-24:]):
                yield at, ValidationLoss(number, values[steps.LOSS])
                continue
            # They print no step time, but their loggers print the time of day. Every rank may print each step.
            now = any_time(before.decode(errors="replace"), 2000)
            if now and not (self._last and self._last[0] == number):
                if self._last and number > self._last[0]:
                    values.setdefault(steps.SECONDS, round((now - self._last[1]) / (number - self._last[0]), 6))
                self._last = number, now
            yield from ((at, event) for event in step_of(number, int(head[2] or 0) or None, values))


def _bars(chunk: bytes) -> _Found:
    for bar in _BAR.finditer(chunk):
        values = steps.fields_in(bar[3])
        if not 0 <= values.get(steps.INDEX, -1) < 1e12:
            continue
        number, total = round(values[steps.INDEX]) + 1, None
        # The bar may count micro batches or validation's, and it rounds global_step to three digits.
        if abs(int(bar[1]) - number) <= max(1, number // 200):
            number, total = (int(bar[1]) if number > 1000 else number), int(bar[2])
            if (pace := _PACE.search(bar[3])) and float(pace[1]):
                values.setdefault(steps.SECONDS, float(pace[1]) ** (1 if pace[2] == b"s/it" else -1))
        yield from ((bar.start(), event) for event in step_of(number, total, values))
