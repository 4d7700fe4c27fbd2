"""Sent to a pod as `python3 -c`, so that it works on a release of any age. It prints the ranks' stacks as JSON.

The pod's startup/sitecustomize.py has each process of a rank answer SIGURG, into a file named RANK-PID.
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
    processes = []
    for file in folder.glob("*-*"):
        rank, _, pid = file.name.partition("-")
        with contextlib.suppress(OSError, ValueError):
            state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            if state != "Z" and f"RANK={rank}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                os.truncate(file, 0)
                os.kill(int(pid), signal.SIGURG)
                processes.append((int(fields[18]), int(pid), rank, state, file))
    deadline = time.monotonic() + ANSWER_S
    sizes: list[int] = []
    while time.monotonic() < deadline:
        time.sleep(0.2)
        previous, sizes = sizes, [file.stat().st_size for *_, file in processes]
        if sizes == previous and all(sizes):
            break
    stacks: dict[str, str] = {}
    for _, _, rank, state, file in sorted(processes):  # a rank is older than its loaders, and younger than nsys
        text = file.read_text(errors="replace")
        os.truncate(file, 0)  # or it would pass for evidence of a later hang
        why = _CANNOT_ANSWER.get(state)
        stacks[rank] = stacks.get(rank) or text or (f"no answer: {why}" if why else "")
    return stacks


if __name__ == "__main__":
    print(json.dumps(dump(Path(os.environ["PILOTHOUSE_SCRATCH_DIR"], "stacks"))))
