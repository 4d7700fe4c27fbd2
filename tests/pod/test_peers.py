"""The line between supervisors, on loopback."""

import queue
import socket

import pytest

from pilothouse_pod.supervisor.messages import FAILED, GOODBYE, LOST
from pilothouse_pod.supervisor.peers import Peers
from support.commands import free_port


class Member:
    def __init__(self, name, port, token="job"):
        self.heard = queue.SimpleQueue()
        self.peers = Peers(token, name, "node", self.heard.put)
        (self.peers.host if name == "first" else self.peers.join)("127.0.0.1", port)

    def next(self):
        message = self.heard.get(timeout=30)
        return message["type"], message["pod"]


@pytest.fixture
def port():
    return free_port()


def test_a_verdict_reaches_a_pod_that_joins_later(port):
    first, second = Member("first", port), Member("second", port)
    second.peers.send(FAILED)
    assert first.next() == Member("third", port).next() == (FAILED, "second")


def test_pods_that_finish_at_different_times_are_not_taken_for_lost(port):
    first, second = Member("first", port), Member("second", port)
    second.peers.leave()
    assert first.next() == (GOODBYE, "second")
    first.peers.leave()
    late = Member("late", port)
    assert late.next() == (GOODBYE, "first")
    with pytest.raises(queue.Empty):
        late.heard.get(timeout=0.3)


def test_a_pod_that_hangs_up_is_lost_and_a_stranger_is_ignored(port):
    first = Member("first", port)
    for hello in (
        b"GET / HTTP/1.1",
        b"[]",
        b'{"token": "other", "pod": "stranger"}',
        b'{"token": "job", "pod": "ours"}',
    ):
        with socket.create_connection(("127.0.0.1", port)) as link:
            link.sendall(hello + b"\n")
    assert first.next() == (LOST, "ours")
    assert first.heard.empty()
