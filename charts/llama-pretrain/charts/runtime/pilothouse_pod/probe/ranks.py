"""`ranks.py LISTENER RANKS FIRST_GPU GPUS_NEEDED`: answers each task on standard input with a trial.

It imports torch once, never touches a GPU, and forks new ranks for each task. So NCCL reads its variables afresh, and a
rank that hangs or crashes does not affect the next task.
"""

import dataclasses
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pilothouse_pod.probe.measures import Bench
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.survey import BURN_IN, NETWORK, NODE, PAIRED, Gpu, Task, Trial

_DRIVER = "/dev/nvidiactl"
_EXIT_WAIT_S = 4  # twice this is within the agent's slack


class Place(NamedTuple):
    listener: int  # a listening socket's descriptor
    ranks: int
    first_gpu: int
    gpus_needed: int  # local pods share a machine's GPUs, and use its CPUs if those are too few


def _device(place: Place, local_rank: int) -> torch.device:
    found = torch.cuda.device_count()
    if found >= (place.gpus_needed or place.ranks):
        device = torch.device("cuda", place.first_gpu + local_rank)
        torch.cuda.set_device(device)
        return device
    if os.path.exists(_DRIVER) and not place.gpus_needed:  # or a node with a broken driver would pass on its CPUs
        raise OSError(f"torch can use {found} of the {place.ranks} GPUs")
    return torch.device("cpu")


def _measure(task: Task, place: Place, local_rank: int) -> tuple[Gpu | None, dict[str, float]]:
    if task.test == NETWORK:
        os.environ["NCCL_MNNVL_ENABLE"] = "0"  # NVLink would hide a bad NIC
    os.environ.pop("TORCH_NCCL_DEBUG_INFO_PIPE_FILE", None)  # or a hang in training would find our dead pipes
    torch.set_num_threads(1)
    device = _device(place, local_rank)
    bench = Bench(device)
    gpu = None if task.test in PAIRED else bench.gpu(task.seconds)
    rank, size = task.place * place.ranks + local_rank, len(task.nodes) * place.ranks
    if task.test == BURN_IN or size == 1:
        return gpu, {}
    timeout = timedelta(seconds=2 * task.allowed_s)  # our own deadline comes first
    hosting: dict[str, Any] = {} if rank else {"is_master": True, "master_listen_fd": place.listener}
    store = dist.TCPStore(task.host, task.port, timeout=timeout, wait_for_workers=False, **hosting)  # type: ignore[attr-defined]
    backend = "nccl" if device.type == "cuda" else "gloo"
    prefixed = dist.PrefixStore(task.label, store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=prefixed, rank=rank, world_size=size, timeout=timeout)
    return gpu, {"inside" if task.test == NODE else task.test: bench.bus_bandwidth()}


def _rank(task: Task, place: Place, local_rank: int, answer: Connection) -> None:
    try:
        answer.send(_measure(task, place, local_rank))
    except Exception as error:
        traceback.print_exc()
        answer.send(" ".join(f"{type(error).__name__}: {error}".split())[:400])
        return
    if dist.is_initialized():  # NCCL's multicast groups and imported memory are best given back in order
        dist.destroy_process_group()


def _gather(task: Task, ranks: dict[Connection, Any]) -> Trial:
    results, deadline = {}, time.monotonic() + task.allowed_s
    places = {pipe: index for index, pipe in enumerate(ranks)}

    def failed(error: str) -> Trial:
        return Trial(test=task.test, nodes=task.nodes, error=error)

    while waiting := [pipe for pipe in ranks if pipe not in results]:
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            return failed(f"it did not end in {task.allowed_s:g} s")
        for pipe in (pipe for pipe in waiting if pipe in ready):
            try:
                results[pipe] = pipe.recv()
            except EOFError:
                ranks[pipe].join(1)
                return failed(f"rank {places[pipe]} died with status {ranks[pipe].exitcode}")
            if isinstance(results[pipe], str):
                return failed(f"rank {places[pipe]} raised {results[pipe]}")
    in_order = [results[pipe] for pipe in ranks]
    gpus = tuple(gpu for gpu, _ in in_order if gpu)
    figures = {}
    if gpus:
        figures = {name: min(gpu.figures[name] for gpu in gpus) for name in gpus[0].figures}
    if task.test == BURN_IN:
        figures = {"sustained": figures["matmul"]}
    else:
        _, bandwidth = in_order[0]  # which is the same on every rank
        figures |= bandwidth
    return Trial(test=task.test, nodes=task.nodes, figures=figures, gpus=gpus)


def run_task(task: Task, place: Place) -> Trial:
    context, ranks = multiprocessing.get_context("fork"), {}
    for local_rank in range(place.ranks):
        ours, theirs = context.Pipe(duplex=False)
        ranks[ours] = context.Process(target=_rank, args=(task, place, local_rank, theirs))
        ranks[ours].start()
        theirs.close()
    trial = _gather(task, ranks)
    _join(ranks.values(), 0 if trial.error else _EXIT_WAIT_S)
    for rank in ranks.values():
        rank.kill()
    _join(ranks.values(), _EXIT_WAIT_S)  # so that their GPU memory is free again
    return trial


def _join(ranks: Iterable[Any], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))


def main(place: Place) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # NCCL logs to standard output
        answers.write("{}\n")
        for line in sys.stdin:
            trial = run_task(jsonform.load(Task, json.loads(line)), place)
            answers.write(json.dumps(dataclasses.asdict(trial)) + "\n")


if __name__ == "__main__":
    main(Place(*map(int, sys.argv[1:])))
    os._exit(0)  # torch's teardown would only delay the launch
