"""`pilothouse status` on a real API server, for a run of 64 pods and one of 1,024. A proxy answers for the kubelet."""

import importlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import Figure, interleaved_medians, program

from support import ROOT
from support.apiserver import ApiServer
from support.proxy import Proxy

SIZES = (64, 1024)
ROUNDS = 5


def measure() -> list[Figure]:
    sys.path.append(str(ROOT / "tests/operate"))
    rig = importlib.import_module("operate_rig")
    with tempfile.TemporaryDirectory() as folder, ApiServer(folder) as api, Proxy(api) as proxy:
        runs, pods = [], []
        with ThreadPoolExecutor(4) as pool:
            for size in SIZES:
                run = rig.FakeRun(api, api.new_namespace(), rig.rendered("queue=a4x", f"workload.gpus={4 * size}"))
                run.admit()
                runs.append(run)
                pods += [(run, pod) for pod in pool.map(run.pod, range(size), ["Pending"] * size)]
            # Status reads every pod that is not running, so this is its worst case.
            figures = _compare("starting", runs, proxy, at_most=3)
            list(pool.map(lambda pair: pair[0].patch(pair[1], status={"phase": "Running"}), pods))
        for run, size in zip(runs, SIZES, strict=True):
            run.job(ready=size)
            proxy.write(f"x-workload-0-{size - 1}-r0", *map(rig.step_line, range(1, 41)))
        return _compare("running", runs, proxy, at_most=1.5) + figures


def _compare(phase: str, runs: list[Any], proxy: Any, at_most: float) -> list[Figure]:
    command = [str(Path(sys.executable).with_name("pilothouse")), "status", "x", f"--kubeconfig={proxy.kubeconfig}"]
    actions = [program([*command, "-n", run.namespace]) for run in runs]
    requests = []
    for run, action in zip(runs, actions, strict=True):
        assert run.status()["phase"] == phase
        proxy.requests.clear()
        action()
        requests.append(len(proxy.requests))
    small, large = interleaved_medians(*actions, rounds=ROUNDS)
    name = f"status of a {phase} run, 1,024 pods over 64"
    return [
        Figure(f"{name}: time", large / small, "x", at_most, f"the whole command: {large:.2f} s and {small:.2f} s"),
        Figure(f"{name}: requests", requests[1] / requests[0], "x", 1, f"{requests[1]} and {requests[0]} requests"),
    ]
