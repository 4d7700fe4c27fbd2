"""Work that touches a mount, done in a child process.

A call into a frozen FUSE mount cannot be interrupted, and a process cannot end while one of its threads is in one. A
child process can be abandoned there.
"""

import contextlib
import gc
import os
import pickle
import signal
import threading
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from pilothouse_pod.node import processes

T = TypeVar("T")


class TimedSubprocess(Generic[T]):
    def __init__(
        self,
        work: Callable[[Callable[[T], None]], None],
        on_value: Callable[[T], None] = lambda _: None,
        on_error: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`work` runs in a fork, where it must take no lock of this process and can change nothing in it.

        It is given a function that sends a value back to `on_value`. Both callbacks are called in a thread.
        """
        self._abandoned = False
        read_end, write_end = os.pipe()
        try:
            self._pid = processes.fork_helper()
            if not self._pid:
                _run_child(work, write_end)
        except OSError:
            os.close(read_end)
            raise
        finally:
            os.close(write_end)
        self._listener = threading.Thread(target=self._listen, args=(read_end, on_value, on_error), daemon=True)
        self._listener.start()

    def wait(self, timeout_s: float) -> bool:
        """Whether it has ended."""
        self._listener.join(timeout_s)
        return not self._listener.is_alive()

    def abandon(self) -> None:
        """Kill it and what it started, without waiting. `on_error` is not called for that."""
        self._abandoned = True
        if self._listener.is_alive():
            processes.kill([self._pid, -self._pid])

    def _listen(self, pipe: int, on_value: Callable[[T], None], on_error: Callable[[str], None]) -> None:
        error = "the process that did the work was killed"
        with open(pipe, "rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                last, value = pickle.load(file)
                if last:
                    error = value
                    break
                on_value(value)
        if error and not self._abandoned:
            on_error(error)
        processes.reap_helper(self._pid)


def _run_child(work: Callable[[Callable[[Any], None]], None], pipe: int) -> NoReturn:
    def write(last: bool, value: object) -> None:
        file.write(pickle.dumps((last, value)))
        file.flush()

    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        gc.freeze()  # or an inherited socket might be collected, and close a descriptor that has been reused
        # An abandoned child that held the container's output or the peers' sockets would make the pod seem alive.
        devnull = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/dev/fd")):
            if descriptor <= 2:
                os.dup2(devnull, descriptor)
            elif descriptor not in (pipe, devnull):
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        with open(pipe, "wb") as file:
            try:
                work(lambda value: write(False, value))
            except Exception as error:
                write(True, str(error) if isinstance(error, OSError) else repr(error))
            else:
                write(True, "")
    finally:
        os._exit(0)
