"""`probe.py GPUS RESULT_FILE`: tests one node that has been rebooted or repaired, in a pod of the chart's DaemonSets.

It runs the node test of the runs' own probe. `decisions/recovery.py` reads the result, as the termination message.
"""

import dataclasses
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.survey import CPU, GPU_FLOOR, NODE, Task, Trial

TEST_S = 180
IMPORT_S = 600  # torch, from a cold disk
DRIVER_LIBRARIES = "/usr/local/nvidia/lib64"
# The pod has no RDMA network and no IMEX channel. Between the GPUs of one node NCCL still uses NVLink.
_ONE_NODE = {"NCCL_MNNVL_ENABLE": "0", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}


def run_trial(gpus: int) -> Trial:
    libraries = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), DRIVER_LIBRARIES]))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        task = Task(test=NODE, label=NODE, nodes=("this",), host=host, port=port, allowed_s=TEST_S)
        ranks = subprocess.run(
            [sys.executable, "-m", "pilothouse_pod.probe.ranks", str(listener.fileno()), str(gpus), "0", "0"],
            env={**os.environ, **_ONE_NODE, "LD_LIBRARY_PATH": libraries},
            cwd=Path(__file__).parent,
            input=json.dumps(dataclasses.asdict(task)) + "\n",
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            timeout=IMPORT_S + TEST_S,
            text=True,
            check=True,
        )
    return jsonform.load(Trial, json.loads(ranks.stdout.splitlines()[-1]))


def problem_of(trial: Trial) -> str:
    """Empty if the node has passed. With no other node to compare with, its GPUs are compared with each other."""
    if trial.error:
        return f"The test of its GPUs failed: {trial.error}"
    if not all(gpu.repeats for gpu in trial.gpus) or len({gpu.digest for gpu in trial.gpus}) != 1:
        return "Its GPUs do not all compute the same result."
    for index, gpu in enumerate(trial.gpus):
        for name, value in gpu.figures.items():
            share = value / max(other.figures[name] for other in trial.gpus)
            if share < GPU_FLOOR and gpu.name != CPU:
                return f"GPU {index} has {share:.0%} of the {name} speed of the node's best."
    return ""


def rdma_ports_up(devices: Path = Path("/sys/class/infiniband")) -> bool:
    """False also if the pod sees none."""
    states = [path.read_text() for path in devices.glob("*/ports/*/state")]
    return bool(states) and all(state.split()[-1:] == ["ACTIVE"] for state in states)


def main(gpus: int, result_file: Path) -> int:
    try:
        trial = run_trial(gpus)
        print(trial)
        problem = problem_of(trial)
    except subprocess.SubprocessError as error:
        problem = f"The test of its GPUs did not run: {error}"
    result_file.write_text(json.dumps({"problem": problem, "rdma_ports_up": rdma_ports_up()}))
    return 1 if problem else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), Path(sys.argv[2])))
