"""Sent to a pod as `python3 -c`. It prints the ranks' stacks as JSON.

The pod's startup/sitecustomize.py has each process of a rank write them to a file named RANK-PID: when its pipe PID.ask
is opened, or on SIGURG. The signal is safe only while no Python runs, so it is for those that cannot answer the pipe.
"""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

ANSWER_S = 3
_CANNOT_ANSWER = {"T": "its process is stopped", "D": "it waits in the kernel, as for a mount or the GPU driver"}


def dump(folder: Path) -> dict[str, str]:
    processes, stacks = [], {}
    for file in folder.glob("*-*"):
        rank, _, pid = file.name.partition("-")
        with contextlib.suppress(OSError, ValueError):
            state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            if state == "Z" or f"RANK={rank}".encode() not in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                continue
            if not (bell := folder / f"{pid}.ask").exists():
                stacks[rank] = "not asked, as that could crash a rank of an earlier release of Pilothouse"
                continue
            os.truncate(file, 0)
            processes.append((int(fields[18]), int(pid), rank, state, file))
            os.close(os.open(bell, os.O_WRONLY | os.O_NONBLOCK))
    _wait_for([file for *_, file in processes])
    for _, number, _, state, file in processes:
        if state != "T" and not file.stat().st_size:  # native code holds the GIL
            with contextlib.suppress(OSError):
                os.kill(number, signal.SIGURG)
    _wait_for([file for *_, state, file in processes if state != "T"])
    for _, _, rank, state, file in sorted(processes):  # a rank is older than its loaders, and younger than nsys
        why = _CANNOT_ANSWER.get(state)
        stacks[rank] = stacks.get(rank) or file.read_text(errors="replace") or (f"no answer: {why}" if why else "")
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
