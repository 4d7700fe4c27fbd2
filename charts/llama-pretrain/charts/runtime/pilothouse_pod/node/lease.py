"""Saving before a flex-start node's lease ends. GKE deletes the node then, and promises no time for a save.

A pod cannot read its node's object, so the lease is counted from when the node's kernel started.
"""

import threading
import time
from collections.abc import Callable

from pilothouse_pod.records.formatting import duration
from pilothouse_pod.spec.run import Run


def seconds_until_stop(run: Run, uptime_s: float) -> float | None:
    """None if that time has passed. The attempt then keeps training, in case the lease is longer than we think."""
    left_s = run.capacity.stop_at_uptime_s - uptime_s
    return left_s if left_s > 0 else None


def watch(run: Run, say: Callable[[str], None], stop: Callable[[], None]) -> None:
    def on_time() -> None:
        say("the node's lease is nearly over, so the run stops to save")
        stop()

    left_s = seconds_until_stop(run, time.clock_gettime(time.CLOCK_BOOTTIME))
    if left_s:
        say(f"the run will stop to save in {duration(left_s)}, before the node's lease ends")
        timer = threading.Timer(left_s, on_time)
        timer.daemon = True
        timer.start()
