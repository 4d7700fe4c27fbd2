"""What supervision costs: time per step, and memory under a flood of output."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil
from harness import Figure

from pilothouse.local.pods import LocalPod
from pilothouse.local.runner import Watcher, local_request, run_locally
from pilothouse.paths import RUNTIME
from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.telemetry.steps import Step, read_events
from support.commands import free_port

ROUNDS = 7
STEPS = 40
LINE = "[rank3]: NCCL INFO Channel 00/0 : 3[3] -> 0[0] via P2P/CUMEM, and some more words to make a hundred"


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        return [*_step_time(Path(folder)), _memory(Path(folder))]


def _step_times(log: bytes) -> list[float]:
    steps = (event for event in read_events(log) if isinstance(event, Step))
    return [step.seconds for step in steps if step.seconds and (step.number or 0) > 5]


class _Timer(Watcher):
    """Keeps the log, and the supervisor's CPU time at each step."""

    def __init__(self) -> None:
        self.log = b""
        self.cpu: list[float] = []

    def output(self, pod: LocalPod, lines: bytes) -> None:
        self.log += lines
        if _step_times(lines):
            tasks = Path(f"/proc/{pod.process.pid}/task").glob("*/schedstat")
            children = sum(psutil.Process(pod.process.pid).cpu_times()[2:4])  # the only children that end meanwhile
            self.cpu.append(sum(int(task.read_text().split()[0]) for task in tasks) / 1e9 + children)


def _step_time(folder: Path) -> list[Figure]:
    """One rank, so that the second core is not contended, with steps of about half a second."""
    values = {"workload.gpus": 1, "training.steps": STEPS, "training.globalBatchSize": 128, "artifacts.publishEvery": 5}
    request = request_for("smoke", "local").with_values(values | {"metrics.port": free_port()})
    site = PodFacts(runtime=str(RUNTIME))
    argv = trainer_command(render(local_request(request, folder)).run, [], site).argv
    ratios, shares, bare_times = [], [], []
    for number in range(ROUNDS):
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        bare = statistics.median(_step_times(subprocess.check_output([*torchrun, *argv], env=env)))
        timer = _Timer()
        assert run_locally(request, folder / f"run-{number}", timer).succeeded
        times = _step_times(timer.log)
        ratios.append(statistics.median(times) / bare)
        shares.append((timer.cpu[-1] - timer.cpu[0]) / sum(times[1:]))
        bare_times.append(bare)
    spread = f"{ROUNDS} pairs of runs gave {min(ratios):.3f} to {max(ratios):.3f}"
    spread += f"; a step takes {statistics.median(bare_times):.2f} s"
    return [
        Figure("Supervised step against bare torchrun", statistics.median(ratios), "x", 1.01, spread),
        Figure(
            "Supervisor's CPU time per step",
            100 * statistics.median(shares),
            "% of the step",
            1,
            "with its forked children, publishing every 5 s",
        ),
    ]


class _Peak(Watcher):
    def __init__(self) -> None:
        self.peak_bytes = 0

    def output(self, pod: LocalPod, lines: bytes) -> None:
        if b"flood over" in lines:
            status = Path(f"/proc/{pod.process.pid}/status").read_text()
            self.peak_bytes = 1024 * int(status.split("VmHWM:")[1].split()[0])


def _memory(folder: Path) -> Figure:
    script = f"yes '{LINE}' | head -c 1000000000; sleep 3; echo; echo flood over; sleep 1"
    values = {"training.engine": "custom", "workload.gpus": 1, "workload_launcher": script}
    watcher = _Peak()
    assert run_locally(request_for("smoke", "local").with_values(values), folder / "flood", watcher).succeeded
    stored = sum(path.stat().st_size for path in folder.glob("flood/pods/*/*/log-*"))
    assert stored > 10**9 and watcher.peak_bytes
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()"], stdin=PIPE, stdout=PIPE, stderr=DEVNULL
    ) as idle:
        assert idle.stdout
        idle.stdout.readline()
        ratio = watcher.peak_bytes / psutil.Process(idle.pid).memory_info().rss
    return Figure(
        "Supervisor's peak memory with a 1 GB log",
        watcher.peak_bytes / 1e6,
        "MB",
        50,
        f"{ratio:.1f} times an idle Python",
    )
