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
_helpers: set[int] = set()  # the supervisor's own subprocesses, which are not part of that tree
_helpers_lock = threading.Lock()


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
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if pid == self._process.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(status)
        code = self._process.returncode
        return code if code is None or code >= 0 else 128 - code

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def kill_all(self, warning_s: float = 0) -> None:
        """Sends SIGTERM `warning_s` before SIGKILL. It gives up on a process that is stuck in the GPU driver."""
        if warning_s:
            self.signal_group(signal.SIGTERM)
            deadline = time.monotonic() + warning_s
            while descendants() and time.monotonic() < deadline:
                time.sleep(0.05)
        self.signal_group(signal.SIGKILL)
        deadline = time.monotonic() + 5
        alive = descendants()
        while alive and time.monotonic() < deadline:
            kill(alive)
            time.sleep(0.02)
            alive = descendants()
        self.poll()


def kill(pids: Iterable[int], number: int = signal.SIGKILL) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def fork_helper() -> int:
    with _helpers_lock:
        pid = os.fork()
        _helpers.add(pid)
    return pid


def reap_helper(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # `Launcher.poll` reaps any child
        os.waitpid(pid, 0)
    with _helpers_lock:
        _helpers.discard(pid)


def descendants() -> set[int]:
    """The live processes below this one, apart from its helpers and their children."""
    children: dict[int, list[int]] = {}
    dead = set()
    with _helpers_lock:
        for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
                state, parent = file.read().rpartition(b")")[2].split()[:2]
                children.setdefault(int(parent), []).append(int(name))
                if state == b"Z":
                    dead.add(int(name))
        found = [pid for pid in children.get(os.getpid(), ()) if pid not in _helpers]
    for pid in found:
        found += children.get(pid, ())
    return set(found) - dead
