"""Sockets: listening, the limit on open files, and JSON lines. The keeper's chart carries this module too."""

import contextlib
import json
import resource
import socket
from typing import Any

_WANTED_FILES = 65_536


def allow_many() -> int:
    """Raises the limit on open files as far as is useful and allowed, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED_FILES:
        with contextlib.suppress(ValueError, OSError):
            wanted = _WANTED_FILES if hard < 0 else min(hard, _WANTED_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return _WANTED_FILES if soft < 0 else soft


def listen(address: str, port: int) -> socket.socket:
    """With no address, it listens on all of them, over IPv6 too."""
    dual = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    return socket.create_server((address, port), family=family, dualstack_ipv6=dual, backlog=4096)


def line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"
