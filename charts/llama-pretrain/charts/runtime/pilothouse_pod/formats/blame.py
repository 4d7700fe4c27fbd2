"""How pod 0 tells of the nodes that earlier attempts failed on. `pilothouse status` and `heal` read it back."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from pilothouse_pod.formats.artifact_format import timestamp

OPENING = "earlier in this run, "
_ENTRY = re.compile(r"restart (\d{1,9}) failed first on node ([\w.-]+) \((\w+)\) at (\S+)Z after (\d{1,9}) s")


class Entry(NamedTuple):
    restart: int
    node: str
    cause: str
    at: float  # Unix time
    lasted_s: float

    def __str__(self) -> str:
        when = f"at {timestamp(self.at)} after {max(self.lasted_s, 0):.0f} s"
        return f"restart {self.restart} failed first on node {self.node} ({self.cause}) {when}"


def entries(text: str) -> Iterator[Entry]:
    for restart, node, cause, at, lasted_s in _ENTRY.findall(text):
        with contextlib.suppress(ValueError):
            yield Entry(int(restart), node, cause, datetime.fromisoformat(f"{at}+00:00").timestamp(), int(lasted_s))
