"""Gives the probe's ranks a simulated clock, and spoils their matmul on the nodes that $FAULTS names as NODE=FAULT.

The arithmetic and the collectives are real. Only their durations are not, so no verdict depends on the machine's load.
"""

import gc
import multiprocessing.connection
import os
import signal
import sys
import time

WORK_S = 0.001  # between two readings of the clock
SLOW_FACTOR = 10


class Clock:
    now_s = 0.0

    def read(self):
        self.now_s += WORK_S
        return self.now_s


def spoil_matmul(fault, clock):
    import torch

    real_matmul = torch.matmul

    def matmul(left, right):
        if fault == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        if fault == "waiting":  # for the test to kill its pod
            signal.pause()
        if fault == "crashed":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "slow":
            clock.now_s += (SLOW_FACTOR - 1) * WORK_S
        product = real_matmul(left, right)
        if fault == "wrong":
            product.view(torch.int32)[3, 5] ^= 1
        return product

    torch.matmul = matmul


def time_out_once_a_rank_has_frozen():
    """So that the test need not wait out a deadline, and the other nodes can have a generous one."""
    real_wait = multiprocessing.connection.wait

    def wait(objects, timeout=None):
        if timeout and isinstance(objects[0], multiprocessing.connection.Connection):
            os.waitid(os.P_ALL, 0, os.WSTOPPED)
            timeout = 0
        return real_wait(objects, timeout)

    multiprocessing.connection.wait = wait


def simulate(fault):
    clock = Clock()
    time.perf_counter = clock.read
    if fault == "no-torch":
        sys.modules["torch"] = None
    elif fault:
        spoil_matmul(fault, clock)
    if fault == "frozen":
        time_out_once_a_rank_has_frozen()


gc.set_threshold(100_000)  # as in tests/support/startup, which this hides
if "pilothouse_pod.probe.ranks" in sys.orig_argv:
    faults = dict(word.split("=") for word in os.environ["FAULTS"].split())
    simulate(faults.get(os.environ.get("NODE_NAME")))
