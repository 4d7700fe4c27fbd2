"""Turning a log's lines into events.

The pod's own parser reads Megatron and NeMo 2. Until it has found a step, the readers for MLPerf, NeMo 1, torchtitan
and NeMo Automodel are tried too.
"""

import re

from pilothouse.logs.lines import any_time
from pilothouse.logs.mlperf import MARK, MlperfReader
from pilothouse_pod.telemetry import steps
from pilothouse_pod.telemetry.steps import Located, Step, ValidationLoss, locate_events, step_events

_REACH = 2000
# Lightning's progress bar, as NeMo 1 fills it
_BAR = re.compile(rb"Epoch \d{1,9}: [^\n]{0,300}?(\d{1,12})/(\d{1,12}) \[([^\n\][]{0,2000})\]")
_PACE = re.compile(rb"(\d{1,9}\.\d{1,9})(s/it|it/s)")
# torchtitan and NeMo Automodel
_PLAIN_STEP = re.compile(rb"step:? {1,12}(\d{1,12})(?:/(\d{1,12}))?(?=[ ,|][^\n]{0,80}?loss:? )")
_MISSING_COLON = re.compile(rb"(?<=[a-z]) (?=[-\d]|nan\b)")
_VALIDATING = re.compile(rb"(?i)\b(?:val|eval)\w*\W{1,4}$")


class EventReader:
    """Give it one log's chunks in order. `other_trainers=False` says that the log is Megatron's or NeMo 2's."""

    def __init__(self, *, other_trainers: bool = True) -> None:
        self._other_trainers = other_trainers
        self._mlperf = MlperfReader()
        self._last: tuple[int, float] | None = None  # a step, and when it was printed

    def locate(self, chunk: bytes) -> Located:
        """The chunk's events in order, each after its offset."""
        found = locate_events(chunk, validation=True, details=True)
        if self._other_trainers and any(isinstance(event, Step) for _, event in found):
            self._other_trainers = False
        if not self._other_trainers:
            return found
        other = self._mlperf.locate(chunk) if MARK in chunk else []
        if not other and b"global_step" in chunk:
            other = _progress_bars(chunk)
        if not other and b"loss" in chunk:
            other = self._plain_steps(chunk)
        return sorted(found + other, key=lambda each: each[0])

    def _plain_steps(self, chunk: bytes) -> Located:
        found: Located = []
        for head in _PLAIN_STEP.finditer(chunk):
            at, number = head.start(), int(head[1])
            before = chunk[max(at - _REACH, 0) : at].rpartition(b"\n")[2]
            after = chunk[head.end() : at + _REACH].partition(b"\n")[0]
            values = steps.fields_in(_MISSING_COLON.sub(b": ", after))
            if steps.LOSS not in values or before[-1:].isalpha():
                continue
            if _VALIDATING.search(before[-24:]):
                found.append((at, ValidationLoss(number, values[steps.LOSS])))
                continue
            # They print no step time, but their loggers print the time of day. Every rank may print each step.
            now = any_time(before.decode(errors="replace"), 2000)
            if now and not (self._last and self._last[0] == number):
                if self._last and number > self._last[0]:
                    last_number, last_at = self._last
                    values.setdefault(steps.SECONDS, round((now - last_at) / (number - last_number), 6))
                self._last = number, now
            found += step_events(at, number, int(head[2] or 0) or None, values)
        return found


def _progress_bars(chunk: bytes) -> Located:
    found: Located = []
    for bar in _BAR.finditer(chunk):
        values = steps.fields_in(bar[3])
        if not 0 <= values.get(steps.INDEX, -1) < 1e12:
            continue
        number, total = round(values[steps.INDEX]) + 1, None
        position = int(bar[1])
        # The bar may count micro batches or validation steps. It counts training steps if it is near global_step.
        if abs(position - number) <= max(1, number // 200):
            total = int(bar[2])
            if number > 1000:  # global_step is rounded to three digits
                number = position
            pace = _PACE.search(bar[3])
            if pace and float(pace[1]):
                values.setdefault(steps.SECONDS, float(pace[1]) if pace[2] == b"s/it" else 1 / float(pace[1]))
        found += step_events(bar.start(), number, total, values)
    return found
