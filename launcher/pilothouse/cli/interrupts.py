"""Stopping a long command."""

import signal
from contextlib import AbstractContextManager

from pilothouse.operate.stopping import stops_handled_by


def stoppable() -> AbstractContextManager[None]:
    """Every such signal is treated like Ctrl-C."""
    return stops_handled_by(signal.default_int_handler)
