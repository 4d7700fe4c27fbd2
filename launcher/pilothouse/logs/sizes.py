"""The sizes that a log shows of its own run. Throughput is wrong by as much as a recipe's differ from them."""

import re

MAX_HEADER_BYTES = 8 * 2**20
# After a setting's name: Megatron's row of dots, YAML, JSON, a command line, prose, or an MLPerf record
_VALUE = rb"""(?:\\?["'])?(?:, "value")? ?(?:\.{2,80}|[:=])? ?(\d{1,9})(?![\w.]\d|\w)"""
_BATCH = re.compile(rb"lobal[_ -][Bb]atch[_ -][Ss]ize" + _VALUE)
_NOT_TRAININGS = re.compile(rb"(?i)(?:val|eval|test)\w*[_ /.-]g$")
_LENGTH = re.compile(
    rb"seq(?:(?<=[ '\"/-]seq)[_-]|(?<=encoder_seq)_|(?<=max_seq)uence_|(?<=, seq)uence )length" + _VALUE
)
_GPUS = re.compile(rb"world(?:(?<=using world) size:|_size \.{2,80}) (\d{1,9})\b")


class LoggedSizes:
    def __init__(self) -> None:
        self.batch_since = 0  # the first step with the last batch size, if it changed
        self._field = self._header = self._rise = 0
        self._lengths: set[int] = set()
        self._gpus: set[int] = set()
        self._header_bytes = 0
        self._first = self._last = (0, 0)  # steps, and the samples consumed by then
        self._last_rise = 0.0
        self._exact = False

    @property
    def batch(self) -> int | None:
        """From the steps' own field, else from the rise in consumed samples, else from the settings above them."""
        if self._field or (self._rise and self._exact):
            return self._field or self._rise
        steps = self._last[0] - self._first[0]
        mean = (self._last[1] - self._first[1]) / steps if steps else 0
        if self._last[0] and not (steps or self._header or self._last[1] % self._last[0]):  # a single line
            mean = self._last[1] / self._last[0]
        return (round(mean) if abs(mean - self._header) > 0.1 * mean > 0 else self._header) or None

    @property
    def sequence_length(self) -> int | None:
        return _agreed(self._lengths)

    @property
    def gpus(self) -> int | None:
        return _agreed(self._gpus)

    def read_header(self, text: bytes) -> None:
        """What stands before the first step."""
        self._header_bytes += len(text)
        if self._header_bytes > MAX_HEADER_BYTES:
            return
        for found in _BATCH.finditer(text):
            if not _NOT_TRAININGS.search(text, max(found.start() - 24, 0), found.start()):
                self._header = int(found[1])
        self._lengths |= {*map(int, _LENGTH.findall(text))}
        self._gpus |= {*map(int, _GPUS.findall(text))}

    def told(self, step: int, batch: int) -> None:
        if self._field and batch != self._field:
            self.batch_since = step
        self._field = batch

    def consumed(self, step: int, samples: int) -> None:
        if self._field or step == self._last[0]:
            return
        self._exact |= float(f"{samples:.3g}") != samples  # a progress bar rounds to three digits
        if step < self._last[0] or not self._last[0]:
            self._first = step, samples
        elif samples > self._last[1]:
            rise = (samples - self._last[1]) / (step - self._last[0])
            # One odd step, such as an epoch's last, is no change.
            if rise.is_integer() and rise != self._rise and (rise == self._last_rise or not self._rise):
                self.batch_since = self._last[0] if self._rise and self._exact else 0
                self._rise = int(rise)
            self._last_rise = rise
        self._last = step, samples


def _agreed(values: set[int]) -> int | None:
    return next(iter(values)) or None if len(values) == 1 else None
