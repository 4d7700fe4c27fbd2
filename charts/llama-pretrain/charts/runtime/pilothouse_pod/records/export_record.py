"""The record inside an export. This is stored data: later releases must read what an earlier one wrote."""

import sys
from dataclasses import dataclass, field

from pilothouse_pod.records.exit_codes import FATAL
from pilothouse_pod.records.lineage import Lineage

RECORD = "pilothouse-export.json"
# Only in the unfinished export, where they pass from a converter to the stage:
TOKEN_IDS = "token-ids.json"  # `TokenIds`
UNEXPRESSED = "unexpressed.txt"  # the run's settings for which the config has no key


@dataclass(frozen=True, kw_only=True)
class Check:
    """The mean losses on the sequences of a checkpoint's proof, and a value of proof.Agreement. Empty if unchecked."""

    trainer_loss: float | None = None
    export_loss: float | None = None
    agreement: str = ""


@dataclass(frozen=True, kw_only=True)
class Averaged(Check):
    """One checkpoint of an average, and the check of its conversion alone."""

    run: str = ""
    step: int = 0
    location: str = ""


@dataclass(frozen=True, kw_only=True)
class ExportRecord(Lineage, Check):
    checkpoint: str = ""  # distinguishes it from another save of the same step
    merged: bool = False
    base: str = ""  # what an adapter was trained on
    inputs: str = ""  # a digest of all else that decides the content
    files: dict[str, int] = field(default_factory=dict)  # their sizes
    averaged: tuple[Averaged, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TokenIds:
    stops: tuple[int, ...]  # those that the model was trained to end with come first
    bos: int | None = None
    pad: int | None = None
    base_stops: bool = True  # an adapter's base model stops at the first of them


def reject(reason: str) -> int:
    """Prints the line that the supervisor reads as a wrong export, and returns the code to exit with."""
    sys.stderr.write(f"pilothouse: the export failed its check, and is not published: {reason}\n")
    sys.stderr.flush()
    return FATAL
