"""`pilothouse report` on large logs, beside `grep -c` on the same file."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Figure, interleaved_medians, program

SIZE_BYTES = 200 * 10**6
NOISE_PER_STEP = 50  # lines of NCCL_DEBUG=INFO output, which is what makes a log large
_STEP = (
    "Step Time : 62.53s GPU utilization: 1984.0MODEL_TFLOP/s/GPU\n"
    " [2026-01-02 03:04:05] iteration {0:8d}/ 9999999 | consumed samples: {0:12d} | elapsed time per iteration (ms):"
    " 62530.0 | learning rate: 2.400000E-04 | global batch size:  1536 | lm loss: 5.476463E+00 | loss scale: 1.0 |"
    " grad norm: 1.162 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
)
_NOISE = (
    "node-63:812:1290 [{0}] NCCL INFO AllReduce: opCount 1f{0:02x} sendbuff 0xfffd2c000000 recvbuff 0xfffd2c000000"
    " count 16777216 datatype 9 op 0 root 0 comm 0xaaab5e3c1d40 [nranks=4] stream 0xaaab5d9f7e10\n"
)


def step_bytes() -> int:
    return len(_STEP.format(1))


def write_log(path: Path, size_bytes: int, noise_per_step: int) -> int:
    """Returns the number of steps."""
    noise = "".join(_NOISE.format(line % 4) for line in range(noise_per_step))
    steps = size_bytes // (step_bytes() + len(noise))
    with path.open("w") as file:
        file.writelines(_STEP.format(step) + noise for step in range(1, steps + 1))
    return steps


def report_argv(log: Path) -> list[str]:
    return [sys.executable, "-m", "pilothouse", "report", str(log), "--recipe", "llama31-405b-fp8mx"]


def peak_mb(log: Path) -> float:
    """Through a small process in between, because a child's peak starts from the size of its parent."""
    between = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", between, *report_argv(log)]))
    return peak / (10**6 if sys.platform == "darwin" else 10**6 / 1024)


def beside_grep(name: str, log: Path, steps: int, at_most: float | None) -> tuple[Figure, float]:
    data = json.loads(subprocess.run([*report_argv(log), "--json"], check=True, capture_output=True).stdout)
    assert (len(data["loss"]), round(data["tokens_per_s_per_gpu"])) == (steps, 786)
    grep = program(["grep", "-c", "lm loss", log])
    ours, theirs = interleaved_medians(program(report_argv(log)), grep, rounds=3)
    detail = f"{ours:.2f} s, with start-up and Helm, against {theirs:.2f} s; {steps:,} steps"
    return Figure(name, ours / theirs, "x", at_most, detail), ours


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "run.log")
        steps = write_log(log, SIZE_BYTES, NOISE_PER_STEP)
        speed, seconds = beside_grep("report on a 200 MB log, against grep -c", log, steps, 15)
        figures = [speed, Figure("report's memory on that log", peak_mb(log), "MB", 200)]

        if shutil.disk_usage(folder).free < 11 * SIZE_BYTES:
            raise OSError(f"the 2 GB log needs more room in {folder}")
        write_log(log, 10 * SIZE_BYTES, NOISE_PER_STEP)
        (tenfold,) = interleaved_medians(program(report_argv(log)), rounds=3)
        detail = f"{tenfold:.2f} s against {seconds:.2f} s"
        figures.append(Figure("report on 2 GB, against 200 MB", tenfold / seconds, "x", 11, detail))
        figures.append(Figure("report's memory on 2 GB", peak_mb(log), "MB", 200))

        steps = write_log(log, SIZE_BYTES, 0)
        figures.append(beside_grep("report on 200 MB of step lines alone, against grep -c", log, steps, None)[0])
        figures.append(Figure("report's memory on those steps", peak_mb(log), "MB", 200))
    return figures
