"""The signals that stop a long command."""

import contextlib
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any


@contextlib.contextmanager
def stops_handled_by(handler: Any) -> Iterator[None]:
    """Ctrl-C, CI's SIGTERM and a closed terminal. Under nohup, the last stays ignored."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    stops = (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else []))
    previous = [signal.signal(number, handler) for number in stops]
    try:
        yield
    finally:
        for number, before in zip(stops, previous, strict=True):
            signal.signal(number, before)


def stoppable() -> AbstractContextManager[None]:
    """Every such signal is treated like Ctrl-C."""
    return stops_handled_by(signal.default_int_handler)
