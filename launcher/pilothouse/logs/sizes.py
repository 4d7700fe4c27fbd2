"""The global batch size, sequence length and GPU count that a log states. A report prefers them to the recipe's."""

import re
from typing import NamedTuple

MAX_HEADER_BYTES = 8 * 2**20
# After a setting's name: Megatron's row of dots, YAML, JSON, a command line, prose, or an MLPerf record
_VALUE = rb"""(?:\\?["'])?(?:, "value")? ?(?:\.{2,80}|[:=])? ?(\d{1,9})(?![\w.]\d|\w)"""
_BATCH = re.compile(rb"lobal[_ -][Bb]atch[_ -][Ss]ize" + _VALUE)
_EVALUATION_PREFIX = re.compile(rb"(?i)(?:val|eval|test)\w*[_ /.-]g$")
_LENGTH = re.compile(
    rb"seq(?:(?<=[ '\"/-]seq)[_-]|(?<=encoder_seq)_|(?<=max_seq)uence_|(?<=, seq)uence )length" + _VALUE
)
_GPUS = re.compile(rb"world(?:(?<=using world) size:|_size \.{2,80}) (\d{1,9})\b")


class _Consumed(NamedTuple):
    step: int
    samples: int


class LoggedSizes:
    def __init__(self) -> None:
        self.batch_since = 0  # the first step with the last batch size, if it changed
        self._batch_field = 0  # from the steps' own lines
        self._batch_setting = 0  # from the settings above them
        self._samples_per_step = 0  # from the rise in consumed samples
        self._lengths: set[int] = set()
        self._gpus: set[int] = set()
        self._header_bytes = 0
        self._first = self._last = _Consumed(0, 0)
        self._last_rise = 0.0
        self._samples_are_exact = False

    @property
    def batch(self) -> int | None:
        """From the steps' own field, else from the rise in consumed samples, else from the settings above them."""
        if self._batch_field:
            return self._batch_field
        if self._samples_per_step and self._samples_are_exact:
            return self._samples_per_step
        first, last = self._first, self._last
        mean = 0.0
        if last.step != first.step:
            mean = (last.samples - first.samples) / (last.step - first.step)
        elif last.step and not self._batch_setting and last.samples % last.step == 0:  # a single line
            mean = last.samples / last.step
        # The mean comes from rounded counts, so a setting that is near it is the better figure.
        if mean > 0 and abs(mean - self._batch_setting) > 0.1 * mean:
            return round(mean) or None
        return self._batch_setting or None

    @property
    def sequence_length(self) -> int | None:
        return _only_value(self._lengths)

    @property
    def gpus(self) -> int | None:
        return _only_value(self._gpus)

    def read_header(self, text: bytes) -> None:
        """Reads settings from text that comes before the first step."""
        self._header_bytes += len(text)
        if self._header_bytes > MAX_HEADER_BYTES:
            return
        for found in _BATCH.finditer(text):
            if not _EVALUATION_PREFIX.search(text, max(found.start() - 24, 0), found.start()):
                self._batch_setting = int(found[1])
        self._lengths.update(map(int, _LENGTH.findall(text)))
        self._gpus.update(map(int, _GPUS.findall(text)))

    def add_batch(self, step: int, batch: int) -> None:
        if self._batch_field and batch != self._batch_field:
            self.batch_since = step
        self._batch_field = batch

    def add_consumed_samples(self, step: int, samples: int) -> None:
        last = self._last
        if self._batch_field or step == last.step:
            return
        if float(f"{samples:.3g}") != samples:  # a progress bar rounds to three digits
            self._samples_are_exact = True
        if step < last.step or not last.step:
            self._first = _Consumed(step, samples)
        elif samples > last.samples:
            rise = (samples - last.samples) / (step - last.step)
            # One odd step, such as an epoch's last, is not a change of the batch size.
            confirmed = rise == self._last_rise or not self._samples_per_step
            if rise.is_integer() and rise != self._samples_per_step and confirmed:
                self.batch_since = last.step if self._samples_per_step and self._samples_are_exact else 0
                self._samples_per_step = int(rise)
            self._last_rise = rise
        self._last = _Consumed(step, samples)


def _only_value(values: set[int]) -> int | None:
    """None if the log states several."""
    if len(values) != 1:
        return None
    return min(values) or None
