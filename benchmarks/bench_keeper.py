"""How the time of one of the keeper's decisions grows with the run, on objects in memory."""

import functools
import time
from typing import Any

from harness import Figure, interleaved_medians

from pilothouse_keeper.decisions import Settings, decide
from pilothouse_keeper.runs import View
from support import racks

SMALL, LARGE = 208, 2080  # pods, 16 to a rack
CASES = ("all is well", "every pod has failed alike", "every node is marked for maintenance")


def cluster(size: int, case: str, now: float) -> dict[str, Any]:
    names = [f"rack{index // 18}-{chr(97 + index % 18)}" for index in range(size // 16 * 18)]
    nodes = {name: racks.node(name) for name in names}
    held = [name for name in names if name[-1] < "q"]
    pods = [racks.pod(name, index, now - 600, slice_size=16) for index, name in enumerate(held)]
    for pod in pods if "failed" in case else ():
        pod["status"] = racks.failed(now, "gpu_fault", pod["spec"]["nodeName"])
    for node in nodes.values() if "marked" in case else ():
        node["metadata"]["labels"]["cloud.google.com/perform-maintenance"] = "true"
    return {"nodes": nodes, "pods": pods, "workloads": [racks.workload(held)]}


def measure() -> list[Figure]:
    def once(objects: dict[str, Any]) -> object:
        return list(decide(View(**objects), Settings(), now))

    figures, now = [], time.time()
    for case in CASES:
        actions = (functools.partial(once, cluster(size, case, now)) for size in (SMALL, LARGE))
        small_s, large_s = interleaved_medians(*actions, rounds=5)
        detail = f"{large_s:.3f} s for {LARGE:,} pods against {small_s:.3f} s for {SMALL}"
        figures.append(Figure(f"a decision when {case}", large_s / small_s, "x", 20, detail))
    return figures
