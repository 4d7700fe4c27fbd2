"""`pilothouse report` on large logs, beside `grep -c` on the same file; and its page for a month of 256 pods."""

import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Figure, interleaved_medians, program

from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Phase, Run
from support.made_runs import CRASH, T0, run_of, write_attempt

SIZE_BYTES = 200 * 10**6
NOISE_PER_STEP = 50  # lines of NCCL_DEBUG=INFO output, which is what makes a log large
ATTEMPTS, STEPS_EACH, PODS = 100, 2000, 256  # a month, at 13 s a step
# How the attempts before the last end, in turn: by a fault, by an eviction, and with no exit records.
ENDINGS = ({"outcome": "failed", "failure": CRASH, "will_restart": True}, {"outcome": "interrupted"}, {"outcome": None})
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


def usage(argv: list[str]) -> tuple[float, float]:
    """CPU seconds and peak MB. Through a small process, because a child's peak starts from the size of its parent."""
    between = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    cpu_s, peak = map(float, subprocess.check_output([sys.executable, "-c", between, *argv]).split())
    return cpu_s, peak / (10**6 if sys.platform == "darwin" else 10**6 / 1024)


def peak_mb(log: Path) -> float:
    return usage(report_argv(log))[1]


def write_month(folder: Path, run: Run, attempts: range) -> None:
    for number in attempts:
        done = number - attempts[0]
        steps = range(done * STEPS_EACH + 1, (done + 1) * STEPS_EACH + 1)
        end = ENDINGS[number % len(ENDINGS)] if number < attempts[-1] else {}
        first = write_attempt(folder, run, steps, at=T0 + number * 26_400, seconds=13, saves=steps[499::500], **end)[0]
        start = json.loads((first / "start.json").read_bytes())
        (first / "start.json").write_text(json.dumps(start | {"nodes": [f"node-{index}" for index in range(PODS)]}))


def month(phases: int) -> list[Figure]:
    """Each later phase takes only the weights, which costs most, as its steps must be moved onto the curve."""
    each, names = ATTEMPTS // phases, tuple(f"p{number}" for number in range(phases))
    sets = (f"workload.gpus={4 * PODS}", f"training.steps={each * STEPS_EACH}")
    run = run_of(*sets, recipe="llama3-70b-bf16", platform="a4x")
    with tempfile.TemporaryDirectory() as name:
        folder, page = Path(name, "run"), Path(name, "run.html")
        for number, (parent, own) in enumerate(itertools.pairwise(("", *names))):
            phase = Phase(programme="x", name=own, parent=parent, names=names) if phases > 1 else Phase()
            place = folder / "phases" / own if phases > 1 else folder
            write_month(place, dataclasses.replace(run, phase=phase), range(number * each, (number + 1) * each))
        argv = [sys.executable, "-m", "pilothouse", "report", str(folder), "--html", str(page)]
        cpu_s, peak = sorted(usage(argv) for _ in range(3))[1]
    return [
        Figure(f"report --html on a month of {PODS} pods, in {counted(phases, 'phase')}", cpu_s, "CPU s", 10),
        Figure("its memory", peak, "MB", 300),
    ]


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
    return figures + month(1) + month(5)
