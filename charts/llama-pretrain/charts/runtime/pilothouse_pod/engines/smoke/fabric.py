"""Proves each way between nodes with one all-reduce. Training alone would use NVLink wherever there is any.

NCCL reads its variables once, so every rank starts this file as a process for each way.
"""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import timedelta

ELEMENTS = 2**24
PATIENCE_S = 120
_BROKEN = re.compile(r".*(?:NCCL error|nccl\w+Error|Watchdog caught|the sum is wrong).*")


@dataclass(frozen=True)
class Proof:
    text: str
    failed: bool = False
    proven: bool = False


def judge(way: str, plugin: str, code: int | None, output: str) -> Proof:
    """`code` is None for a process that did not end. Only what NCCL itself has said fails the run."""
    if code != 0:
        if broken := _BROKEN.search(output):
            return Proof(broken[0].strip(), failed=True)
        return Proof("it did not end" if code is None else output.strip().rpartition("\n")[2])
    if not (done := re.search(r"^reduced with (\w+) (.+)", output, re.MULTILINE)):
        return Proof("it printed no result")
    if done[1] != "nccl":
        return Proof(f"there are no GPUs, so {done[1]} reduced {done[2]}")
    if way == "NVLink":
        crossed = re.search(r" nNodes 1 .* MNNVL 1", output)  # NCCL counts an NVLink domain as one node
        return Proof(done[2], proven=True) if crossed else Proof("NCCL did not use it; are the nodes in one rack?")
    used = re.search(r"Using network (\S+)", output)
    if used and used[1].lower() == plugin.lower():
        return Proof(f"{done[2]}, through {used[1]}", proven=True)
    return Proof(
        f"NCCL used {used[1] if used else 'a network that it did not name'}", bool(used and used[1] == "Socket")
    )


def prove(way: str, plugin: str) -> tuple[Proof, str]:
    """With the process's output."""
    env = {name: value for name, value in os.environ.items() if name != "NCCL_DEBUG_FILE"}
    env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"}
    env |= {} if way == "NVLink" else {"NCCL_MNNVL_ENABLE": "0"}
    argv = [sys.executable, "-m", __name__, way]
    try:
        child = subprocess.run(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=2 * PATIENCE_S)
        code, output = child.returncode, child.stdout.decode(errors="replace")
    except subprocess.TimeoutExpired as late:
        return judge(way, plugin, None, (late.stdout or b"").decode(errors="replace")), ""
    return judge(way, os.environ.get("NCCL_NET") or plugin, code, output), output


def _reduce(way: str) -> None:
    import torch
    import torch.distributed as dist

    env, patience = os.environ, timedelta(seconds=PATIENCE_S)
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    on_gpu = torch.cuda.device_count() >= int(env["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(env["LOCAL_RANK"]))
    # torchrun's own store, under a prefix that the trainer's group will not meet.
    store = dist.PrefixStore(way, dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=patience))  # type: ignore[attr-defined]
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
    for _ in range(2):  # the first connects
        numbers = torch.full((ELEMENTS if on_gpu else 2**16,), rank + 1, device="cuda" if on_gpu else "cpu")
        began = time.monotonic()
        dist.all_reduce(numbers)
        if not bool((numbers == size * (size + 1) // 2).all()):
            sys.exit("the sum is wrong")
    print(f"\nreduced with {backend} {numbers.nbytes / 2**20:g} MiB in {1000 * (time.monotonic() - began):.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    _reduce(sys.argv[1])
