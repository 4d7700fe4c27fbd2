"""Evidence of a hang: every rank's Python stack, and NCCL's flight recorder."""

import contextlib
import os
import signal
import time
from collections.abc import Collection
from pathlib import Path

RECORDER = "flight-recorder"


def dump_env(scratch: Path) -> dict[str, str]:
    """The variable that tells startup/sitecustomize.py where to dump a rank's stacks."""
    (scratch / "stacks").mkdir(parents=True, exist_ok=True)
    return {"PILOTHOUSE_STACK_DIR": str(scratch / "stacks")}


def recorder_env(scratch: Path, output: Path) -> dict[str, str]:
    (output / RECORDER).mkdir(parents=True, exist_ok=True)
    return {
        **dump_env(scratch),
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_FR_DUMP_TEMP_FILE": str(output / RECORDER / "rank-"),
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": str(scratch / "recorder-"),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
    }


def collect(scratch: Path, output: Path, alive: Collection[int]) -> int:
    """Write output/stacks/rank-N.txt, trigger the flight recorder, and return how many ranks answered."""
    dumps = {}
    for path in (scratch / "stacks").glob("*-*"):
        rank, _, pid = path.name.partition("-")
        if pid.isdigit() and int(pid) in alive:
            dumps[path] = rank
            with contextlib.suppress(OSError):
                os.truncate(path, 0)  # it may hold an earlier dump, for `pilothouse stacks`
                os.kill(int(pid), signal.SIGURG)
                os.kill(int(pid), signal.SIGCONT)  # a stopped process handles no signal
    recorders = 0
    for pipe in scratch.glob("recorder-*.pipe"):
        with contextlib.suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb") as request:
            request.write(b"1\n")
            recorders += 1

    deadline = time.monotonic() + (30 if recorders else 3)
    sizes: list[int] = []
    while time.monotonic() < deadline:
        time.sleep(0.2)
        traces = list((output / RECORDER).glob("*"))
        previous, sizes = sizes, [path.stat().st_size for path in (*dumps, *traces)]
        if sizes == previous and all(sizes) and len(traces) >= recorders:
            break

    (output / "stacks").mkdir(exist_ok=True)
    answered = set()
    for path, rank in sorted(dumps.items()):
        if text := path.read_text(errors="replace"):
            answered.add(rank)
            with (output / "stacks" / f"rank-{rank}.txt").open("a") as file:
                file.write(f"Process {path.name.partition('-')[2]}\n{text}\n")
    return len(answered)
