"""Which messages are worth passing on. If pod 0 passed on all of them, N pods that fail together would cost N x N."""

from collections.abc import Hashable
from typing import Any

from pilothouse_pod.formats.artifact_format import ECHO, KINDS, Failure
from pilothouse_pod.supervisor import messages, verdict

Message = dict[str, Any]
_REPEAT_S = 1  # a launcher may print each step on every pod
_LAST = (len(KINDS), 0.0)


class Relay:
    def __init__(self) -> None:
        self._best: dict[str, tuple[tuple[int, float], Message]] = {}
        self._alike: dict[str, set[str]] = {}  # nodes, by cause
        self._notes: set[Hashable] = set()
        self._notes_since = 0.0

    @property
    def history(self) -> list[Message]:
        """What a pod that connects late must hear."""
        return [message for _, message in self._best.values()]

    @property
    def has_failed(self) -> bool:
        return messages.FAILED in self._best and self._best[messages.FAILED][0] < _LAST

    def topic_of_news(self, message: Message, now: float) -> Hashable | None:
        """None if it adds nothing. Otherwise it supersedes any unsent message of the same topic."""
        topic, standing = message["type"], _LAST
        match messages.parse(message):
            case messages.Progressed(note):
                if now > self._notes_since + _REPEAT_S:
                    self._notes, self._notes_since = set(), now
                repeated = note in self._notes
                self._notes.add(note)
                return None if repeated else (note[0], note[1] is None)
            case messages.Measured(readings):
                return topic, readings
            case messages.Failed(failure):
                standing = verdict.standing(failure)
                if failure.kind != ECHO and self._is_among_the_first(failure):
                    self._improves(topic, standing, message)
                    return topic, failure.cause, failure.node
            case messages.Lost(pod, node, at):
                topic, standing = messages.FAILED, verdict.standing(verdict.peer_lost(pod, node, at))
            case messages.Goodbye() if messages.STOPPING not in self._best:
                return None  # it tells the others something only while they are saving
            case None if topic != messages.FAILED:
                return None
        return str(topic) if self._improves(topic, standing, message) else None

    def _improves(self, topic: str, standing: tuple[int, float], message: Message) -> bool:
        if better := topic not in self._best or standing < self._best[topic][0]:
            self._best[topic] = standing, message
        return better

    def _is_among_the_first(self, failure: Failure) -> bool:
        """A few nodes that fail alike are enough to show that none of them is to blame."""
        nodes = self._alike.setdefault(failure.cause, set())
        if new := failure.node not in nodes and len(nodes) <= verdict.ALIKE_NAMED:
            nodes.add(failure.node)
        return new
