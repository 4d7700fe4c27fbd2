"""Checks each kind of link between nodes with one all-reduce. Training alone would use NVLink wherever there is any.

NCCL reads its variables once, so every rank starts this file as a new process for each kind of link.
"""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import timedelta

ELEMENTS = 2**24
TIMEOUT_S = 120
_BROKEN = re.compile(r".*(?:NCCL error|nccl\w+Error|Watchdog caught|the sum is wrong).*")


@dataclass(frozen=True)
class LinkResult:
    text: str
    failed: bool = False
    proven: bool = False


def read_result(link: str, plugin: str, code: int | None, output: str) -> LinkResult:
    """Reads a check's output. `code` is None if it timed out. Only what NCCL itself reports fails the run."""
    if code != 0:
        if broken := _BROKEN.search(output):
            return LinkResult(broken[0].strip(), failed=True)
        return LinkResult("it did not end" if code is None else output.strip().rpartition("\n")[2])
    done = re.search(r"^reduced with (\w+) (.+)", output, re.MULTILINE)
    if not done:
        return LinkResult("it printed no result")
    if done[1] != "nccl":
        return LinkResult(f"there are no GPUs, so {done[1]} reduced {done[2]}")
    if link == "NVLink":
        crossed = re.search(r" nNodes 1 .* MNNVL 1", output)  # NCCL counts an NVLink domain as one node
        return (
            LinkResult(done[2], proven=True)
            if crossed
            else LinkResult("NCCL did not use it; are the nodes in one rack?")
        )
    used = re.search(r"Using network (\S+)", output)
    if not used:
        return LinkResult("NCCL used a network that it did not name")
    if used[1].lower() == plugin.lower():
        return LinkResult(f"{done[2]}, through {used[1]}", proven=True)
    return LinkResult(f"NCCL used {used[1]}", failed=used[1] == "Socket")


def check_link(link: str, plugin: str) -> tuple[LinkResult, str]:
    """Runs the all-reduce in a child process, and returns the result and the child's output."""
    env = {name: value for name, value in os.environ.items() if name != "NCCL_DEBUG_FILE"}
    env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"}
    if link != "NVLink":
        env["NCCL_MNNVL_ENABLE"] = "0"
    argv = [sys.executable, "-m", __name__, link]
    try:
        child = subprocess.run(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=2 * TIMEOUT_S)
        code, output = child.returncode, child.stdout.decode(errors="replace")
    except subprocess.TimeoutExpired as expired:
        return read_result(link, plugin, None, (expired.stdout or b"").decode(errors="replace")), ""
    return read_result(link, os.environ.get("NCCL_NET") or plugin, code, output), output


def _reduce(link: str) -> None:
    import torch
    import torch.distributed as dist

    env, timeout = os.environ, timedelta(seconds=TIMEOUT_S)
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    on_gpu = torch.cuda.device_count() >= int(env["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(env["LOCAL_RANK"]))
    # torchrun's own store, under a prefix that the trainer's group will not meet.
    store = dist.PrefixStore(link, dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timeout))  # type: ignore[attr-defined]
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    for _ in range(2):  # the first one sets up the connections, and the second is timed
        numbers = torch.full((ELEMENTS if on_gpu else 2**16,), rank + 1, device="cuda" if on_gpu else "cpu")
        began = time.monotonic()
        dist.all_reduce(numbers)
        if not bool((numbers == size * (size + 1) // 2).all()):
            sys.exit("the sum is wrong")
    print(f"\nreduced with {backend} {numbers.nbytes / 2**20:g} MiB in {1000 * (time.monotonic() - began):.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    _reduce(sys.argv[1])
