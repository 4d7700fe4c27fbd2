"""Sent to a pod as `python3 -c`. It prints the ranks' stacks as JSON.

The pod's startup/sitecustomize.py makes each process of a rank write its stacks to a file named RANK-PID when its pipe
PID.ask is opened, or when it gets SIGURG. The signal is safe only while no Python code runs, so it is sent only to a
process that did not answer the pipe.
"""

import contextlib
import json
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

ANSWER_S = 3
_CANNOT_ANSWER = {"T": "its process is stopped", "D": "it waits in the kernel, as for a mount or the GPU driver"}


class _Process(NamedTuple):
    started: int  # in clock ticks since boot
    pid: int
    rank: str
    state: str
    file: Path


def dump(folder: Path) -> dict[str, str]:
    processes, stacks = [], {}
    for file in folder.glob("*-*"):
        rank, _, pid = file.name.partition("-")
        with contextlib.suppress(OSError, ValueError):
            state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            if state == "Z" or f"RANK={rank}".encode() not in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                continue
            pipe = folder / f"{pid}.ask"
            if not pipe.exists():
                stacks[rank] = "not asked: the rank runs an earlier release of Pilothouse, and asking could crash it"
                continue
            os.truncate(file, 0)
            processes.append(_Process(int(fields[18]), int(pid), rank, state, file))
            os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
    _wait_for([process.file for process in processes])
    not_stopped = [process for process in processes if process.state != "T"]
    for process in not_stopped:
        if not process.file.stat().st_size:  # native code holds the GIL
            with contextlib.suppress(OSError):
                os.kill(process.pid, signal.SIGURG)
    _wait_for([process.file for process in not_stopped])
    # Use the oldest process that has something to show. A rank is older than its loaders, and younger than nsys.
    for process in sorted(processes):
        if not stacks.get(process.rank):
            stacks[process.rank] = process.file.read_text(errors="replace")
        if not stacks[process.rank] and process.state in _CANNOT_ANSWER:
            stacks[process.rank] = f"no answer: {_CANNOT_ANSWER[process.state]}"
    return stacks


def _wait_for(files: list[Path]) -> None:
    deadline = time.monotonic() + ANSWER_S
    sizes: list[int] = []
    while time.monotonic() < deadline:
        previous, sizes = sizes, [file.stat().st_size for file in files]
        if sizes == previous and all(sizes):
            break
        time.sleep(0.1)


if __name__ == "__main__":
    print(json.dumps(dump(Path(os.environ["PILOTHOUSE_SCRATCH_DIR"], "stacks"))))
