"""Stopping a long command."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """CI's SIGTERM and a closed terminal are treated like Ctrl-C. Under nohup, the latter stays ignored."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    stops = (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else []))
    previous = [signal.signal(number, signal.default_int_handler) for number in stops]
    try:
        yield
    finally:
        for number, handler in zip(stops, previous, strict=True):
            signal.signal(number, handler)
