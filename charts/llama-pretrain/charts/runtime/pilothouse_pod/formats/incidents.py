"""What happened during an attempt without ending it. Each is a line of pod 0's log, which `report` reads."""

import re
from collections.abc import Iterator
from typing import NamedTuple

LOSS_SPIKE, ROLLBACK, HARDWARE_SUSPECT, DAMAGE = "loss_spike", "rollback", "hardware_suspect", "checkpoint_damaged"
STALL, SLOWDOWN, STRAGGLER, SLOW_NODE = "stall", "slowdown", "straggler", "slow_node"
_LINE = re.compile(rb"\[pilothouse\] warning: ([a-z_]{1,40}) at step (\d{1,12}): ([^\n]{0,2000})")


class Incident(NamedTuple):
    kind: str
    step: int
    text: str

    def __str__(self) -> str:
        return f"warning: {self.kind} at step {self.step}: {self.text}"


def incidents_in(chunk: bytes) -> Iterator[Incident]:
    for kind, step, text in _LINE.findall(chunk):
        yield Incident(kind.decode(), int(step), text.decode(errors="replace"))
