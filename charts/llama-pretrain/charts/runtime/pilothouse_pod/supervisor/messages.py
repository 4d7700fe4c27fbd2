"""The messages between a run's supervisors, and which of them pod 0 passes on.

A message is sent as a JSON object with its `type` and the sender's `pod`. If pod 0 passed on every message, N pods that
fail together would cause N x N of them.
"""

import json
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import KINDS, PEER_FAILED, Failure
from pilothouse_pod.records.checkpoint_records import Reading
from pilothouse_pod.supervisor import verdict
from pilothouse_pod.supervisor.monitors.monitor import Note

PROGRESS, FAILED, LOST, STOPPING, GOODBYE = "progress", "failed", "lost", "stopping", "goodbye"
MEASURED = "measured"
_FAR_FUTURE = 1e11  # Unix time
_REPEAT_S = 1  # a launcher may print each step on every pod
_LOWEST_PRECEDENCE = (len(KINDS), 0.0)

Message = dict[str, Any]  # as JSON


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


def parse(data: Message) -> PeerMessage | None:
    """None unless it is a message that a supervisor could have sent."""
    try:
        json.dumps(data, ensure_ascii=False, allow_nan=False).encode()  # what is stored later must be storable
        if data["type"] == PROGRESS:
            kind, step, total = data["note"]
            valid = isinstance(kind, str) and _is_count(step) and _is_count(total)
            return Progressed((kind, step, total)) if valid else None
        message: PeerMessage = jsonform.load(_CLASSES[data["type"]], data)
    except (KeyError, TypeError, ValueError, RecursionError):
        return None
    if isinstance(message, Failed):
        failure, code = message.failure, message.code
        valid = failure.kind in KINDS and 0 <= failure.at < _FAR_FUTURE and 0 < code < 256
        return Failed(failure, verdict.exit_code(failure, code)) if valid else None
    if isinstance(message, Lost) and not 0 <= message.at < _FAR_FUTURE:
        return None
    return message


def _is_count(value: object) -> bool:
    return value is None or (type(value) is int and 0 <= value < 1e15)


class Relay:
    """Decides which messages add to what the other pods already know."""

    def __init__(self) -> None:
        self._best: dict[str, tuple[tuple[int, float], Message]] = {}
        self._alike: dict[str, set[str]] = {}  # nodes, by cause
        self._notes: set[Hashable] = set()
        self._notes_since = 0.0

    @property
    def history(self) -> list[Message]:
        """What a pod that connects late must be sent."""
        return [message for _, message in self._best.values()]

    @property
    def has_failed(self) -> bool:
        return FAILED in self._best and self._best[FAILED][0] < _LOWEST_PRECEDENCE

    def topic_of_news(self, message: Message, now: float) -> Hashable | None:
        """None if the message adds nothing. Otherwise it replaces any unsent message of the same topic."""
        topic, precedence = message["type"], _LOWEST_PRECEDENCE
        match parse(message):
            case Progressed(note):
                if now > self._notes_since + _REPEAT_S:
                    self._notes, self._notes_since = set(), now
                repeated = note in self._notes
                self._notes.add(note)
                return None if repeated else (note[0], note[1] is None)
            case Measured(readings):
                return topic, readings
            case Failed(failure):
                precedence = verdict.precedence(failure)
                if failure.kind != PEER_FAILED and self._is_among_the_first(failure):
                    self._keep_if_best(topic, precedence, message)
                    return topic, failure.cause, failure.node
            case Lost(pod, node, at):
                topic, precedence = FAILED, verdict.precedence(verdict.peer_lost(pod, node, at))
            case Goodbye() if STOPPING not in self._best:
                return None  # it tells the others something only while they are saving
            case None if topic != FAILED:
                return None
        return str(topic) if self._keep_if_best(topic, precedence, message) else None

    def _keep_if_best(self, topic: str, precedence: tuple[int, float], message: Message) -> bool:
        """Keeps the message if it is the first or the best of its topic, and returns whether it is."""
        better = topic not in self._best or precedence < self._best[topic][0]
        if better:
            self._best[topic] = precedence, message
        return better

    def _is_among_the_first(self, failure: Failure) -> bool:
        """A few nodes that fail in the same way are enough to show that none of them is to blame."""
        nodes = self._alike.setdefault(failure.cause, set())
        new = failure.node not in nodes and len(nodes) <= verdict.ALIKE_NAMED
        if new:
            nodes.add(failure.node)
        return new
