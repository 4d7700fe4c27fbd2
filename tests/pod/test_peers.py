"""The connections between supervisors, on loopback."""

import json
import queue
import resource
import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse_pod.supervisor import messages, peers
from pilothouse_pod.supervisor.messages import FAILED, GOODBYE, LOST, Relay
from pilothouse_pod.supervisor.peers import Peers
from support.commands import free_port


class Member:
    def __init__(self, name, port, token="job"):
        self.received = queue.SimpleQueue()
        self.peers = Peers(token, name, "node", self.received.put)
        (self.peers.host if name == "first" else self.peers.join)("127.0.0.1", port)

    def next(self):
        message = self.received.get(timeout=30)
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
        late.received.get(timeout=0.3)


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
    assert first.received.empty()


def failed(kind, at, code=1, **more):
    return {"type": FAILED, "code": code, "failure": {"cause": kind, "kind": kind, "summary": "s", "at": at, **more}}


def line(pod, **message):
    return json.dumps({"pod": pod, **message}).encode() + b"\n"


def greeted(port, pod):
    link = socket.create_connection(("127.0.0.1", port), timeout=30)
    link.sendall(line(pod, token="job"))
    assert b"token" in link.recv(4096)
    return link


def test_pods_that_have_said_goodbye_still_hear_a_late_cause_and_little_else(port):
    first, threads = Member("first", port), threading.active_count()
    links = {f"pod-{index}": greeted(port, f"pod-{index}") for index in range(100)}
    assert threading.active_count() <= threads
    for at, (pod, link) in enumerate(links.items(), 1):
        link.sendall(line(pod, **failed("fatal" if at == 100 else "fault", at)) + line(pod, type=GOODBYE))
        link.shutdown(socket.SHUT_WR)
        assert [first.next(), first.next()] == [(FAILED, pod), (GOODBYE, pod)]
    first.peers.leave()
    for link in list(links.values())[1:-1]:
        with link, link.makefile() as file:
            assert [json.loads(text)["pod"] for text in file] == ["pod-0", "pod-99", "first"]


def test_a_peer_is_not_lost_for_a_bad_line(port):
    first = Member("first", port)
    with greeted(port, "ours") as link:
        link.sendall(b"\xff\n[]\nnull\n{}\n" + b"[" * 200_000 + b"\n" + line("ours", type="stopping"))
        assert first.next() == ("stopping", "ours")


def test_idle_callers_make_room_for_a_pod_when_files_are_few(port, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (70, 70))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    monkeypatch.setattr(peers, "HELLO_S", 3600)
    first = Member("first", port)
    idle = [socket.create_connection(("127.0.0.1", port), timeout=30) for _ in range(30)]
    Member("second", port).peers.send("stopping")
    assert first.next() == ("stopping", "second")
    assert [link.recv(1) for link in idle[:24]] == [b""] * 24


def step(number):
    return {"type": "progress", "note": ["step", number, 9]}


STOP, BYE = ({"type": kind, "pod": "a"} for kind in ("stopping", GOODBYE))


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        ([failed("echo", 1), failed("fault", 5), failed("fault", 6), failed("fault", 4), failed("fatal", 9)], "yynyy"),
        ([failed("unknown", 1), {"type": LOST, "pod": "a", "at": 2}, {"type": LOST, "pod": "b", "at": 3}], "yyn"),
        ([failed("echo", 1), {"type": FAILED}, {"type": "progress"}, {"type": "news"}], "ynnn"),
        ([BYE, STOP, STOP, BYE, BYE], "nynyn"),
        ([step(1), step(1), step(2), step(1)], "ynyn"),
    ],
)
def test_only_news_is_passed_on(sent, passed):
    relay = Relay()
    assert "".join("n" if relay.topic_of_news(message, 5) is None else "y" for message in sent) == passed


@pytest.mark.parametrize(
    "message",
    [
        {"type": "progress"},
        {"type": "progress", "note": ["step", "7", None]},
        {"type": "progress", "note": ["step", 10**400, None]},
        {"type": LOST, "pod": None},
        failed("grave", 1),
        failed("fault", 1, code=0),
        failed("fault", 1, code=256),
        failed("fault", float("nan")),
        failed("fault", 10**400),
        failed("fault", 1, evidence="\ud800"),
        failed("fault", 1, rank="7"),
    ],
)
def test_a_bad_message_is_dropped(message):
    assert messages.parse(failed("fault", 1)) and messages.parse(message) is None


ANY = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=4)


@given(st.sampled_from([step(1), failed("fault", 1), STOP, {"type": LOST, "pod": "a", "at": 2}]), st.data())
def test_a_message_with_any_field_changed_is_dropped_or_keeps_its_type(sound, data):
    changed = sound | {data.draw(st.sampled_from(sorted(sound))): data.draw(ANY)}
    assert type(messages.parse(changed)) in (type(None), type(messages.parse(sound)))


def test_a_better_failure_does_not_let_a_stop_overtake_the_first(port):
    Member("first", port)
    with greeted(port, "a") as talker, greeted(port, "b") as listener, listener.makefile() as file:
        talker.sendall(
            b"".join(line("a", **each) for each in (failed("unknown", 1), {"type": "stopping"}, failed("fault", 2)))
        )
        assert [json.loads(file.readline())["type"] for _ in range(2)] == [FAILED, "stopping"]


def test_a_few_nodes_that_fail_alike_are_passed_on_though_they_are_no_better():
    relay, reports = Relay(), [failed("fault", at) for at in range(1, 7)]
    for number, report in enumerate(reports):
        report["failure"]["node"] = f"node-{number}"
    assert [relay.topic_of_news(report, 5) is not None for report in reports] == [True] * 4 + [False] * 2
    assert relay.history == reports[:1]
