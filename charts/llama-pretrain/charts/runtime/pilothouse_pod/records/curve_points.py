"""Where a run's curves are kept. This is stored data: later releases must read what an earlier one wrote.

In the artifact folder, or for a phase in its programme's:

tensorboard/                        event files. Those of scores are in scores/, and a side branch's in branch-PHASE/
tensorboard/samples[-PHASE]/        those whose steps count samples
curves/ID/training-TIME.jsonl       what the trainer logged for W&B from that time on: a header, then `Point`s
curves/ID/scores-PHASE.jsonl        the same for the scores. PHASE is empty outside a programme
curves/ID/after-PHASE               the name of the phase that goes on with that one's curve

A pod writes the same paths below SPOOL in its scratch folder, and its supervisor appends them to those.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pilothouse_pod.spec.run import Run

HEADER = b'{"format": 1}\n'
SPOOL, TENSORBOARD, POINTS = "spool", "tensorboard", "curves"
TRAINING, SCORES, SAMPLES = "training", "scores", "samples"


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The curve that a run writes to."""

    id: str = ""  # also that of the W&B run
    step_offset: int = 0  # the steps on it before the run's own step 1
    phase: str = ""  # the run's own
    branch: str = ""  # the phase at which it leaves its programme's curve

    @property
    def events(self) -> Path:
        return Path(TENSORBOARD, self.branch and f"branch-{self.branch}")

    @property
    def points(self) -> Path:
        return Path(POINTS, self.id)


class Point(NamedTuple):
    at: float  # Unix time
    step: int  # on the curve
    values: dict[str, float]  # empty: the trainer has left

    def line(self) -> bytes:
        return json.dumps(self, separators=(",", ":")).encode() + b"\n"


def folder_of(run: Run, experiment: Experiment) -> str:
    """`pilothouse evaluate` knows a phase only by its own folder, phases/NAME."""
    own = run.artifacts.folder
    return run.phase.folder or (own.removesuffix(f"/phases/{experiment.phase}") if experiment.phase else own)


def points_in(data: bytes) -> Iterator[Point]:
    """Without the header, and a line that was cut short."""
    for line in data.splitlines():
        if line.startswith(b"[") and line.endswith(b"}]"):
            yield Point(*json.loads(line))
