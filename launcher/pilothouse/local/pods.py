"""A pod as a local process, started, watched and stopped as the kubelet would."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import psutil

from pilothouse.local.container import Container
from pilothouse_pod.records import termination

_PR_SET_PDEATHSIG = 1
_PRCTL = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def _end_with_parent() -> None:
    if _PRCTL:
        _PRCTL(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


class LocalPod:
    def __init__(self, name: str, index: int, container: Container, on_output: Callable[["LocalPod", bytes], None]):
        self.name, self.index, self.container = name, index, container
        self.exit_code: int | None = None
        self.process = subprocess.Popen(
            container.command,
            env=container.env,
            cwd=container.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that Ctrl-C reaches only us, and we stop the pods in order
            preexec_fn=_end_with_parent,
        )
        self._reader = threading.Thread(target=self._read, args=(on_output,), daemon=True)

    def follow(self) -> None:
        self._reader.start()

    def _read(self, on_output: Callable[["LocalPod", bytes], None]) -> None:
        assert self.process.stdout
        pending = b""
        with self.process.stdout as pipe:
            while data := os.read(pipe.fileno(), 2**18):
                lines, newline, pending = (pending + data).rpartition(b"\n")
                if newline:
                    with contextlib.suppress(OSError):  # a closed terminal must not block the pod
                        on_output(self, lines + newline)

    def poll(self) -> int | None:
        """The exit code, or None while it runs. As in a container, all processes end with the first one."""
        code = self.process.poll()
        if self.exit_code is None and code is not None:
            self.kill()
            if self._reader.is_alive():
                self._reader.join(5)
            self.exit_code = code if code >= 0 else 128 - code
        return self.exit_code

    def members(self) -> list[psutil.Process]:
        """Every live process of the pod. They are found by a variable, since orphans leave the process tree."""
        uid, found = self.container.env["PILOTHOUSE_POD_UID"], []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("PILOTHOUSE_POD_UID") == uid:
                    found.append(process)
        return found

    def terminate(self) -> None:
        self.process.terminate()

    def kill(self) -> None:
        self.process.kill()
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            members = self.members()
            if not members:
                break
            for process in members:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.01)
        self.process.wait()

    @property
    def message(self) -> str:
        """The termination message, without its line of codes."""
        path = self.container.termination_log
        text = path.read_text(errors="replace") if path.exists() else ""
        message = termination.parse(text)
        return message.sentences() if message else text
