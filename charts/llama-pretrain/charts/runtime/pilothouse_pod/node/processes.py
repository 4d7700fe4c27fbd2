"""The launcher's process tree. torchrun puts each rank in a session of its own, so no process group covers it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

_PR_SET_CHILD_SUBREAPER = 36
_aside: set[int] = set()  # our own helpers, which are no part of that tree
_aside_lock = threading.Lock()


class Launcher:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        # Orphans become our children and stay findable. In a container we are process 1, where that is so anyway.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.output, write_end = os.pipe()
        try:
            self._process = subprocess.Popen(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=write_end, stderr=write_end, start_new_session=True
            )
        finally:
            os.close(write_end)

    def poll(self) -> int | None:
        """Reap every child that has ended. Returns the launcher's exit code, as a shell would give it."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._process.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(ended[1])
        code = self._process.returncode
        return code if code is None or code >= 0 else 128 - code

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def kill_all(self, warning_s: float = 0) -> None:
        """A process stuck in the GPU driver cannot be killed, so give up on it after a few seconds."""
        if warning_s:
            self.signal_group(signal.SIGTERM)
            deadline = time.monotonic() + warning_s
            while descendants() and time.monotonic() < deadline:
                time.sleep(0.05)
        self.signal_group(signal.SIGKILL)
        deadline = time.monotonic() + 5
        while (alive := descendants()) and time.monotonic() < deadline:
            kill(alive)
            time.sleep(0.02)
        self.poll()


def kill(pids: Iterable[int], number: int = signal.SIGKILL) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def fork_aside() -> int:
    with _aside_lock:
        _aside.add(pid := os.fork())
    return pid


def reap_aside(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # `Launcher.poll` reaps any child
        os.waitpid(pid, 0)
    with _aside_lock:
        _aside.discard(pid)


def descendants() -> set[int]:
    """The live processes below this one."""
    children: dict[int, list[int]] = {}
    dead = set()
    with _aside_lock:
        for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
                state, parent = file.read().rpartition(b")")[2].split()[:2]
                children.setdefault(int(parent), []).append(int(name))
                if state == b"Z":
                    dead.add(int(name))
        found = [pid for pid in children.get(os.getpid(), ()) if pid not in _aside]
    for pid in found:
        found += children.get(pid, ())
    return set(found) - dead
