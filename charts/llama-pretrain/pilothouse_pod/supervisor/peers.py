"""The line between a run's supervisors: JSON messages, relayed by pod 0 to everyone else.

It lets all pods stop at once and exit with one verdict, so it does not matter whose exit the Job controller sees first.
Training never depends on it: with no connection, each supervisor decides alone.
"""

import contextlib
import json
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

Message = dict[str, Any]
LOST = "lost"  # a peer's connection ended with no goodbye; holds its `pod` and `node`
GOODBYE = "goodbye"
STOPPING = "stopping"
FAILED = "failed"
PROGRESS = "progress"  # the one kind that a late peer need not hear
_MAX_MESSAGE_BYTES = 64 * 2**10


class _Connection:
    def __init__(self, link: socket.socket) -> None:
        self.peer: Message = {}
        self._link = link
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A node that loses power closes nothing. Notice it in two minutes, which outlasts a passing network fault.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("KEEPIDLE", 30), ("KEEPINTVL", 15), ("KEEPCNT", 6), ("USER_TIMEOUT", 120_000)):
            with contextlib.suppress(AttributeError, OSError):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
        threading.Thread(target=self._write, daemon=True).start()  # a frozen peer must not block the others

    def send(self, *messages: Message) -> None:
        """In one write, so that a process which exits meanwhile sends all of them or none."""
        self._outbox.put(b"".join(json.dumps(message).encode() + b"\n" for message in messages))

    def close(self) -> None:
        self._outbox.put(b"")

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._outbox.get():
                self._link.sendall(data)
            self._link.shutdown(socket.SHUT_WR)

    def messages(self, token: str) -> Iterator[Message]:
        """Ends at once unless the first message proves that the peer belongs to this attempt of this run."""
        with (
            contextlib.suppress(OSError, ValueError, AttributeError, RecursionError),
            self._link.makefile("rb") as file,
        ):
            self._link.settimeout(10)
            hello = json.loads(file.readline(_MAX_MESSAGE_BYTES))
            if hello.get("token") == token:
                self._link.settimeout(None)
                self.peer = {"pod": hello.get("pod"), "node": hello.get("node")}
                yield {"type": "hello"}
                while line := file.readline(_MAX_MESSAGE_BYTES):
                    yield dict(json.loads(line))


class Peers:
    def __init__(self, token: str, pod: str, node: str, deliver: Callable[[Message], None]) -> None:
        self._token, self._me, self._deliver = token, {"pod": pod, "node": node}, deliver
        self._lock = threading.Lock()
        self._connections: list[_Connection] = []
        self._history: list[Message] = []  # for peers that come late
        self._stopping = self._left = False

    @property
    def connected(self) -> bool:
        return any(connection.peer for connection in self._connections)

    def host(self, address: str, port: int) -> None:
        dual = not address and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if dual else socket.AF_INET
        server = socket.create_server((address, port), family=family, dualstack_ipv6=dual, backlog=4096)

        def accept() -> None:
            while True:
                try:
                    link = server.accept()[0]
                except OSError:
                    time.sleep(1)
                else:
                    threading.Thread(target=self._serve, args=(link, False), daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()

    def join(self, host: str, port: int) -> None:
        def connect() -> None:
            wait = 0.05
            while True:
                with contextlib.suppress(OSError, UnicodeError):
                    if self._serve(socket.create_connection((host, port), timeout=5), True):
                        return
                time.sleep(wait := min(wait * 1.5, 2))

        threading.Thread(target=connect, daemon=True).start()

    def _serve(self, link: socket.socket, calling: bool) -> bool:
        """Read one connection to its end. Returns whether it was a peer's."""
        connection, said_goodbye = _Connection(link), False
        if calling:
            self._greet(connection)
        for message in connection.messages(self._token):
            if message.get("type") != "hello":
                said_goodbye |= message.get("type") == GOODBYE and message.get("pod") == connection.peer["pod"]
                self._hear(message, connection)
            elif not calling:
                self._greet(connection)
        with self._lock:
            self._connections = [other for other in self._connections if other is not connection]
        connection.close()
        if connection.peer and not (said_goodbye or self._left):
            self._hear({"type": LOST, **connection.peer}, connection)
        return bool(connection.peer)

    def _greet(self, connection: _Connection) -> None:
        with self._lock:
            connection.send({"token": self._token, **self._me}, *self._history)
            self._connections.append(connection)
            if self._left:
                connection.close()

    def _hear(self, message: Message, source: _Connection) -> None:
        # A goodbye matters to others only while the run is stopping. Always relayed, N pods would cost N x N messages.
        if message.get("type") != GOODBYE or self._stopping:
            self._relay(message, source)
        self._deliver(message)

    def _relay(self, message: Message, source: _Connection | None) -> None:
        with self._lock:
            self._stopping |= message.get("type") == STOPPING
            if message.get("type") != PROGRESS:
                self._history.append(message)
            for connection in self._connections:
                if connection is not source:
                    connection.send(message)

    def send(self, kind: str, **content: Any) -> None:
        self._relay({"type": kind, **self._me, **content}, None)

    def leave(self) -> None:
        """Say goodbye, and wait for the peers to hang up: closing with unread data would reset the connection."""
        self.send(GOODBYE)
        with self._lock:
            self._left = True
            for connection in self._connections:
                connection.close()
        deadline = time.monotonic() + 3
        while self._connections and time.monotonic() < deadline:
            time.sleep(0.01)
