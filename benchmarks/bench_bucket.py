"""What publishing asks of a bucket, through the real gcsfuse, at the default period of 30 s.

It needs a mount with the chart's options in PILOTHOUSE_BENCH_MOUNT, and in PILOTHOUSE_BENCH_REQUESTS a file to which
the bucket's server adds a line for each request.
"""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from harness import Figure

from pilothouse_pod.telemetry.publisher import SELDOM
from support.launchers import run_script

PERIOD_S = 30
LOGGING = """
i=0
until [[ -e $STATE/over ]]; do
  echo "NCCL INFO something"
  ((JOB_COMPLETION_INDEX == NNODES - 1)) && step $((++i))
  sleep 5
done
"""
SILENT = "until [[ -e $STATE/over ]]; do sleep 1; done"


def measure() -> list[Figure]:
    if not {"PILOTHOUSE_BENCH_MOUNT", "PILOTHOUSE_BENCH_REQUESTS"} <= os.environ.keys():
        print("skipping the bucket benchmark: benchmarks/bench_bucket.py says what it needs", file=sys.stderr)
        return []
    silent, _ = _requests_a_minute("silent", SILENT, 1, 2 * PERIOD_S)
    logging, whole = _requests_a_minute("logging", LOGGING, 64, SELDOM * PERIOD_S)
    detail = f"the last pod prints steps; with its start and its exit a pod made {whole:.0f} requests"
    return [
        Figure("Bucket requests of a silent pod", silent, "a minute", 0),
        Figure("Bucket requests for each of 64 logging pods", logging, "a minute", 15, detail),
    ]


def _requests() -> int:
    return Path(os.environ["PILOTHOUSE_BENCH_REQUESTS"]).read_bytes().count(b"\n")


def _requests_a_minute(name: str, script: str, pods: int, window_s: int) -> tuple[float, float]:
    """For each pod: the rate once all have started, and the total."""
    counts = [_requests()]

    def count(state: Path) -> None:
        while len(list(state.iterdir())) < pods:
            time.sleep(1)
        time.sleep(3.5 * PERIOD_S)  # for the start's own writes, of which a test server takes few at a time
        counts.append(_requests())
        time.sleep(window_s)
        counts.append(_requests())
        (state / "over").touch()

    with tempfile.TemporaryDirectory() as state:
        threading.Thread(target=count, args=(Path(state),), daemon=True).start()
        values = {"artifacts.publishEvery": PERIOD_S, "workload.envs": [{"name": "STATE", "value": state}]}
        out = Path(os.environ["PILOTHOUSE_BENCH_MOUNT"], name)
        run = run_script(f'touch "$STATE/$JOB_COMPLETION_INDEX"\n{script}', out, values, pods=pods)
    assert run.outcome.succeeded, run.outcome.reason
    return (counts[2] - counts[1]) * 60 / window_s / pods, (_requests() - counts[0]) / pods
