"""What pod 0's monitors see of saves, spikes and the pace, for the errand that tends the checkpoint folder.

Each entry is a file in the pod's scratch folder until it has been acted on, so a later errand takes up what is left.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pilothouse_pod.formats import jsonform
from pilothouse_pod.formats.ledger import Reading
from pilothouse_pod.formats.run import Span
from pilothouse_pod.formats.whole_file import write_whole


@dataclass(frozen=True)
class Entry:
    kind: str  # `tending.catch_up` lists them
    step: int = 0
    calm: tuple[Reading, ...] = ()
    suspect: Span | None = None
    node: str = ""
    seconds: float = 0.0


def add(folder: Path, entry: Entry) -> None:
    folder.mkdir(exist_ok=True)
    write_whole(folder / f"{time.monotonic_ns():020}", jsonform.dump(entry))


def waiting(folder: Path) -> Iterator[Entry]:
    """Oldest first. An entry is dropped once the next is asked for."""
    for path in sorted(folder.glob("[0-9]*")):
        yield jsonform.load(Entry, json.loads(path.read_bytes()))
        path.unlink()
