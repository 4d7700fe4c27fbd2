"""A checkpoint's proof: a few sequences, and the loss that the trainer gave each of their tokens just before the save.

This is stored data: later releases must read what an earlier one wrote. Whatever claims to be that model, such as a
resumed trainer or an export, must give those losses back. They are compared token by token, because a model with
scrambled weights can have much the same mean.
"""

import dataclasses
import enum
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pilothouse_pod.records import jsonform

PROOF_FILE = "pilothouse-proof.json"  # in the checkpoint
SEQUENCES, TOKENS = 4, 256  # that are scored, at most
# By the first letters of the precision: the gap up to which rounding explains it, and the gap from which nothing can.
# benchmarks/bench_proof.py measures what rounding does. Two unrelated models have a gap of 1 or more.
_GAPS = {"bf1": (0.05, 0.25), "fp8": (0.15, 0.5), "nvf": (0.4, 0.8)}
_LEAST_SPREAD = 0.02  # so that a model which gives every token the same loss is not judged by its rounding

Losses = Sequence[Sequence[float]]  # for each sequence, the loss of each token but the first


@dataclass(frozen=True, kw_only=True)
class Proof:
    format: int = 1
    tokens: tuple[tuple[int, ...], ...] = ()  # from the run's data, so they stay out of logs and exports
    losses: tuple[tuple[float, ...], ...] = ()
    precision: str = "bf16"
    model: str = ""  # the user's overrides of the model, which may change what the weights compute
    setup: str = ""  # the layout, precision and image
    writer: str = ""  # the UID of the JobSet that saved it
    background: bool = False
    plugin: str = ""  # its digest, if its code is built into the model
    hooked: bool = False  # its hooks change the model's losses, and these are without them


class Agreement(enum.Enum):
    SAME = "same"
    DOUBTFUL = "doubtful"  # which only warns
    DIFFERENT = "different"


@dataclass(frozen=True, kw_only=True)
class LossComparison:
    agreement: Agreement
    gap: float  # the mean difference in a token's loss, as a share of how much that loss varies between tokens
    expected: float  # the two mean losses
    found: float

    def __str__(self) -> str:
        return f"a loss of {self.found:.4f} against {self.expected:.4f}, and a gap of {self.gap:.1%} token by token"


def compare(expected: Losses, found: Losses, *precisions: str) -> LossComparison:
    """The coarsest of the `precisions` sets the limits. Where one side has a shorter sequence, its tokens count."""
    pairs = [pair for both in zip(expected, found, strict=True) for pair in zip(*both, strict=False)]
    means = [sum(side) / len(pairs) for side in zip(*pairs, strict=True)]
    usual, clear = max(_GAPS.get(name[:3], _GAPS["nvf"]) for name in ("bf16", *precisions))
    middle = statistics.median(first for first, _ in pairs)
    spread = sum(abs(first - middle) for first, _ in pairs)
    gap = sum(abs(first - second) for first, second in pairs) / max(spread, _LEAST_SPREAD * len(pairs))
    if not math.isfinite(means[0]):  # the trainer had diverged, which says nothing about the save
        agreement = Agreement.DOUBTFUL
    elif gap <= usual:
        agreement = Agreement.SAME
    elif gap < clear:
        agreement = Agreement.DOUBTFUL
    else:
        agreement = Agreement.DIFFERENT
    return LossComparison(agreement=agreement, gap=gap, expected=means[0], found=means[1])


def write_proof(checkpoint: Path, proof: Proof) -> None:
    (checkpoint / PROOF_FILE).write_text(json.dumps(dataclasses.asdict(proof)) + "\n")


def read_proof(checkpoint: Path) -> Proof | None:
    """None if the checkpoint has none that this release can use."""
    try:
        proof = jsonform.load(Proof, json.loads((checkpoint / PROOF_FILE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return proof if proof.format == Proof.format and proof.tokens else None
