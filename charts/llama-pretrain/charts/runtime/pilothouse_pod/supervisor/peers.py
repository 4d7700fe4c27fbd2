"""The connections between a run's supervisors: one JSON message a line, relayed by pod 0, all in one thread.

It lets all pods stop at once and exit with one failure, so it does not matter whose exit the Job controller sees first.
Training never depends on it: with no connection, each supervisor decides alone.
"""

import asyncio
import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from pilothouse_pod.node import sockets
from pilothouse_pod.supervisor.messages import GOODBYE, LOST, MEASURED, PROGRESS, Message, Relay

HELLO_S = 10
SILENT_S = 40  # about as long as Kubernetes waits for a node
LEAVE_S = 3.5  # longer than the time for which pod 0 collects reports
MAX_UNVERIFIED = 4096  # connections that have not yet given the token
_MAX_MESSAGE_BYTES = 64 * 2**10
_SPARE_FILES = 64  # for the rest of the supervisor

_Link = asyncio.StreamWriter


class Peers:
    def __init__(
        self,
        token: str,
        pod: str,
        node: str,
        deliver: Callable[[Message], None],
        on_join: Callable[[str, str], None] = lambda *_: None,
        revision: str = "",
    ) -> None:
        """`deliver` gets each message, and on pod 0 `on_join` each pod's node and revision. Both run in our thread."""
        self._on_join, self._revision = on_join, revision
        self._token, self._me, self._deliver = token, {"pod": pod, "node": node}, deliver
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._relay = Relay()
        self._links: set[_Link] = set()  # those that we have greeted
        self._peers: set[_Link] = set()  # those that have greeted us, and may send more
        self._unverified: dict[asyncio.Task[Any], None] = {}  # oldest first
        self._unsent: dict[Hashable, tuple[bytes, _Link | None]] = {}
        self._hosting = self._started = self._left = False

    @property
    def connected(self) -> bool:
        return bool(self._peers)

    def host(self, address: str, port: int) -> int:
        """Returns how many pods the limit on open files has room for."""
        room = max(0, sockets.allow_many() - _SPARE_FILES)
        server = sockets.listen(address, port)
        server.setblocking(False)
        self._hosting = True
        self._start(self._accept(server, room))
        return room

    def join(self, host: str, port: int) -> None:
        self._start(self._connect(host, port))

    def send(self, kind: str, **content: Any) -> None:
        if self._started:
            self._loop.call_soon_threadsafe(self._pass_on, {"type": kind, **self._me, **content}, None)

    def leave(self) -> None:
        """Say goodbye, and wait for the peers to hang up: closing with unread data would reset the connection."""
        if self._started:
            asyncio.run_coroutine_threadsafe(self._leave(), self._loop).result()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._started = True
        self._spawn(work)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    # Connections.

    async def _accept(self, server: socket.socket, room: int) -> None:
        while True:
            await asyncio.sleep(0)  # under a flood, accepting would never yield
            try:
                client = (await self._loop.sock_accept(server))[0]
            except OSError:
                await asyncio.sleep(0.1)
                continue
            if self._unverified and len(self._unverified) >= min(MAX_UNVERIFIED, room - len(self._links)):
                self._drop_unverified(next(iter(self._unverified)))  # a real peer will connect again
            if len(self._links) >= room:
                client.close()
                continue
            task = self._spawn(self._answer(client))
            self._unverified[task] = None
            self._loop.call_later(HELLO_S, self._drop_unverified, task)

    def _drop_unverified(self, task: "asyncio.Task[Any]") -> None:
        if task in self._unverified:
            del self._unverified[task]
            task.cancel()

    async def _answer(self, client: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                await self._serve(*await asyncio.open_connection(sock=client, limit=_MAX_MESSAGE_BYTES))
        finally:
            self._stop_hello_timer()

    def _stop_hello_timer(self) -> None:
        task = asyncio.current_task()
        if task:
            self._unverified.pop(task, None)

    async def _connect(self, host: str, port: int) -> None:
        wait = 0.05
        while True:
            with contextlib.suppress(OSError, UnicodeError, asyncio.TimeoutError):
                opening = asyncio.open_connection(host, port, limit=_MAX_MESSAGE_BYTES)
                if await self._serve(*await asyncio.wait_for(opening, 15)):
                    return
            wait = min(wait * 1.5, 2)
            await asyncio.sleep(wait)

    async def _serve(self, reader: asyncio.StreamReader, link: _Link) -> bool:
        """Read one connection to its end. Returns whether it was a peer's."""
        said_goodbye = False
        try:
            _keep_alive(link.get_extra_info("socket"))
            if not self._hosting:
                self._greet(link)  # with no time limit from here on: pod 0 would take our hanging up for a death
            hello = await _read(reader)
            if not hello or hello.get("token") != self._token:
                return False
            self._stop_hello_timer()
            self._peers.add(link)
            peer = {"pod": str(hello.get("pod")), "node": str(hello.get("node"))}
            if self._hosting:
                self._greet(link)
                self._on_join(peer["node"], str(hello.get("revision", "")))
            while (message := await _read(reader)) is not None:
                if isinstance(message.get("type"), str):
                    if message["type"] == GOODBYE and message.get("pod") == peer["pod"]:
                        said_goodbye = True
                    self._receive(message, link)
            if not (said_goodbye or self._left):
                self._receive({"type": LOST, **peer, "at": time.time()}, link)
            return True
        finally:
            self._peers.discard(link)
            # A pod that leaves a failed run listens until we leave too, in case the cause is yet to come.
            if not (said_goodbye and self._hosting and self._relay.has_failed and not self._left):
                self._links.discard(link)
                link.close()

    def _greet(self, link: _Link) -> None:
        """In one write, so that a process which exits meanwhile sends all of it or none."""
        greeting = [{"token": self._token, "revision": self._revision, **self._me}, *self._relay.history]
        if self._left:
            greeting.append({"type": GOODBYE, **self._me})
        link.write(b"".join(map(sockets.line, greeting)))
        self._links.add(link)
        if self._left:
            link.write_eof()

    async def _leave(self) -> None:
        if not self._left:
            self._unsent[GOODBYE, "ours"] = sockets.line({"type": GOODBYE, **self._me}), None
            self._flush()
            self._left = True
            for link in self._links:
                with contextlib.suppress(OSError):
                    link.write_eof()
        deadline = time.monotonic() + LEAVE_S
        still_open = self._peers if self._hosting else self._links
        while still_open and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    # Messages.

    def _receive(self, message: Message, source: _Link) -> None:
        if self._hosting and message["type"] != MEASURED:
            self._pass_on(message, source)
        self._deliver(message)

    def _pass_on(self, message: Message, source: _Link | None) -> None:
        """All that arrives in one turn of the loop goes out in one write to each pod."""
        topic = self._relay.topic_of_news(message, time.monotonic())
        if topic is not None:
            if not self._unsent:
                self._loop.call_soon(self._flush)
            if message["type"] == PROGRESS:  # a failure keeps its place, ahead of a stop that came after it
                self._unsent.pop(topic, None)
            self._unsent[topic] = sockets.line(message), source

    def _flush(self) -> None:
        unsent, self._unsent = list(self._unsent.values()), {}
        if not unsent or self._left:
            return
        everything = b"".join(line for line, _ in unsent)
        sources = {source for _, source in unsent}
        for link in self._links:
            if link.is_closing():
                continue
            if link in sources:  # a pod is not sent its own messages
                link.write(b"".join(line for line, source in unsent if source is not link))
            else:
                link.write(everything)


async def _read(reader: asyncio.StreamReader) -> Message | None:
    """None at the end, and an empty message for a line that is too long or no JSON object."""
    try:
        line = await reader.readline()
        if not line:
            return None
        message = json.loads(line)
    except OSError:
        return None
    except (ValueError, RecursionError):
        return {}
    return message if isinstance(message, dict) else {}


def _keep_alive(link: socket.socket) -> None:
    """A node that is cut off closes nothing. Both sides must end their ranks before the keeper frees its pod."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 10, "KEEPINTVL": 5, "KEEPCNT": 6, "USER_TIMEOUT": SILENT_S * 1000}
    for name, value in options.items():
        with contextlib.suppress(AttributeError, OSError):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
