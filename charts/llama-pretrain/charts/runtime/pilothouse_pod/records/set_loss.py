"""The line that gives one validation set's loss. The last rank prints it, and summaries and reports read it back."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_LINE = re.compile(
    rb"\[pilothouse\] validated after (\d{1,12}) steps: (\S{1,30}) nats a token and (\S{1,30}) bits a byte "
    rb'on ("(?:[^"\\\n]|\\.){1,4000}")'
)
_UNKNOWN = "unknown"


class SetLoss(NamedTuple):
    step: int
    name: str  # of a set, or of a source
    loss: float
    bits_per_byte: float | None = None  # None for tokens whose tokenizer is not known

    def __str__(self) -> str:
        bits = _UNKNOWN if self.bits_per_byte is None else f"{self.bits_per_byte:.6f}"
        figures = f"{self.loss:.6f} nats a token and {bits} bits a byte"
        return f"[pilothouse] validated after {self.step} steps: {figures} on {json.dumps(self.name)}"


def set_losses_in(chunk: bytes) -> Iterator[tuple[int, SetLoss]]:
    """Each after its offset."""
    for line in _LINE.finditer(chunk):
        with contextlib.suppress(ValueError):
            bits = None if line[3].decode() == _UNKNOWN else float(line[3])
            yield line.start(), SetLoss(int(line[1]), json.loads(line[4]), float(line[2]), bits)
