"""What supervisors tell each other. On the line a message is a JSON object with its `type` and the sender's `pod`."""

import json
from dataclasses import dataclass
from typing import Any

from pilothouse_pod.formats import jsonform
from pilothouse_pod.formats.artifact_format import KINDS, Failure
from pilothouse_pod.formats.ledger import Reading
from pilothouse_pod.monitors.progress import Note
from pilothouse_pod.supervisor.verdict import exit_code

PROGRESS, FAILED, LOST, STOPPING, GOODBYE = "progress", "failed", "lost", "stopping", "goodbye"
MEASURED = "measured"
_FAR_FUTURE = 1e11


@dataclass(frozen=True)
class Progressed:
    note: Note


@dataclass(frozen=True)
class Measured:
    """From the last pod, which sees the loss, to pod 0 alone."""

    readings: tuple[Reading, ...]


@dataclass(frozen=True)
class Failed:
    failure: Failure
    code: int


@dataclass(frozen=True)
class Lost:
    """A pod's connection ended with no goodbye."""

    pod: str
    node: str = ""
    at: float = 0.0  # Unix time


@dataclass(frozen=True)
class Stopping:
    pod: str


@dataclass(frozen=True)
class Goodbye:
    pod: str


PeerMessage = Progressed | Measured | Failed | Lost | Stopping | Goodbye
TYPES: dict[type, str] = {
    Progressed: PROGRESS,
    Measured: MEASURED,
    Failed: FAILED,
    Lost: LOST,
    Stopping: STOPPING,
    Goodbye: GOODBYE,
}
_CLASSES = {name: kind for kind, name in TYPES.items()}


def parse(data: dict[str, Any]) -> PeerMessage | None:
    """None unless it is a message that a supervisor could have sent."""
    try:
        json.dumps(data, ensure_ascii=False, allow_nan=False).encode()  # what is stored later must be storable
        if data["type"] == PROGRESS:
            kind, step, total = data["note"]
            counts = all(count is None or (type(count) is int and 0 <= count < 1e15) for count in (step, total))
            return Progressed((kind, step, total)) if isinstance(kind, str) and counts else None
        message: PeerMessage = jsonform.load(_CLASSES[data["type"]], data)
    except (KeyError, TypeError, ValueError, RecursionError):
        return None
    if isinstance(message, Failed):
        failure, code = message.failure, message.code
        sound = failure.kind in KINDS and 0 <= failure.at < _FAR_FUTURE and 0 < code < 256
        return Failed(failure, exit_code(failure, code)) if sound else None
    return None if isinstance(message, Lost) and not 0 <= message.at < _FAR_FUTURE else message
