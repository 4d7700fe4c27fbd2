"""The signals that stop a long command."""

import contextlib
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any


@contextlib.contextmanager
def stops_handled_by(handler: Any) -> Iterator[None]:
    """Sets the handler for Ctrl-C, SIGTERM and a closed terminal. Under nohup, a closed terminal stays ignored."""
    stops = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        stops.append(signal.SIGHUP)
    previous = [signal.signal(number, handler) for number in stops]
    try:
        yield
    finally:
        for number, before in zip(stops, previous, strict=True):
            signal.signal(number, before)


def stoppable() -> AbstractContextManager[None]:
    """Inside it, each of those signals raises KeyboardInterrupt, as Ctrl-C does."""
    return stops_handled_by(signal.default_int_handler)
