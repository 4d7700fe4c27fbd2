"""How long training stands still for a background save, against a blocking one, on the smoke engine.

It needs a slow folder, such as a gcsfuse mount, in PILOTHOUSE_BENCH_MOUNT.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from harness import Figure

from pilothouse.report.build import report_for
from pilothouse.values.recipes import request_for
from support.launchers import run_request

SHAPE = ["model.hidden_size=512", "model.ffn_hidden_size=1536", "train.step_delay_s=1"]


def measure() -> list[Figure]:
    if "PILOTHOUSE_BENCH_MOUNT" not in os.environ:
        print("skipping the saves benchmark: benchmarks/bench_saves.py says what it needs", file=sys.stderr)
        return []
    rounds = [[_stall_s(background) for background in (False, True)] for _ in range(2)]
    blocking, background = map(statistics.fmean, zip(*rounds, strict=True))
    detail = f"{background:.2f} s against {blocking:.2f} s for a blocking save"
    return [Figure("Stall for a background save", background / blocking, "x", 0.2, detail)]


def _stall_s(background: bool) -> float:
    with (
        tempfile.TemporaryDirectory() as out,
        tempfile.TemporaryDirectory(dir=os.environ["PILOTHOUSE_BENCH_MOUNT"]) as folder,
    ):
        checkpoint = {"folder": folder, "interval": 12, "async": background}
        training = {"mode": "train", "steps": 48, "globalBatchSize": 2, "checkpoint": checkpoint}
        values = {"training": training, "workload": {"gpus": 1, "arguments": SHAPE}}
        run = run_request(request_for("smoke", "local").with_values(values), Path(out))
        assert run.outcome.succeeded, run.outcome.reason
        report = report_for(out)
    assert report.saving
    return report.saving.stall_s
