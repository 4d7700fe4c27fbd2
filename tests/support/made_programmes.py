"""Programmes' folders with a chosen history."""

import dataclasses
import functools

from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render_all
from support.made_runs import T0, exit_of, write_attempt, write_pod

BATCH, LENGTH = 16, 4096
STEP_TOKENS = BATCH * LENGTH
VALUES = {
    "training": {"model": "llama3_8b", "precision": "bf16", "globalBatchSize": BATCH, "sequenceLength": LENGTH},
    "training.data": {"raw": ["/text/web"], "tokenizer": "/text/tokenizer"},
    "workload.gpus": 8,
    "volumes.mounts": ["gs://text:/text"],
    "artifacts.bucket": "runs",
    "queue": "a4x",
}
WITH_A_BRANCH = [
    {"name": "main", "training": {"steps": 20}},
    {"name": "trial", "training": {"steps": 8}},
    {"name": "anneal", "from": "main", "training": {"steps": 10, "globalBatchSize": 2 * BATCH}},
    {"name": "long", "inherit": "weights", "workload": {"gpus": 4}, "training": {"steps": 12, "sequenceLength": 16384}},
]


def render_phases(phases):
    """As the release `x`."""
    request = dataclasses.replace(request_for(None, "a4x"), name="x")
    return render_all(request.with_values(VALUES | {"phases": phases}))


@functools.cache
def branching_runs():
    return {part.run.phase.name: part.run for part in render_phases(WITH_A_BRANCH)}


def write_stage(root, phase, stage, at, outcome="succeeded", **ending):
    """It lasts 100 s."""
    ended, run = exit_of(outcome, at + 100, **ending), branching_runs()[phase]
    return write_pod(
        root / "phases" / phase, run, 0, at, [(at, f"{stage} of {phase}")], ended, job=f"j{at:.0f}", stage=stage
    )


def write_training(root, phase, steps, outcome="succeeded", **options):
    return write_attempt(root / "phases" / phase, branching_runs()[phase], steps, outcome, **options)


def write_whole(root):
    """WITH_A_BRANCH to its end. The anneal fails once, and the trial trains beside it."""
    write_training(root, "main", range(1, 21))
    write_training(root, "trial", range(21, 29), at=T0 + 400)
    write_stage(root, "trial", "export", T0 + 600)
    write_training(root, "anneal", range(21, 28), "failed", at=T0 + 400, seconds=20.0, saves=[25], will_restart=True)
    write_training(root, "anneal", range(26, 31), at=T0 + 700, seconds=20.0)
    write_training(root, "long", range(1, 13), at=T0 + 1000, seconds=50.0)
    write_stage(root, "long", "export", T0 + 2000)
    return root
