"""The record inside an export. This is stored data: later releases must read what an earlier one wrote."""

from dataclasses import dataclass, field

RECORD = "pilothouse-export.json"
TOKEN_IDS = "token-ids.json"  # only in the unfinished export, where it passes `TokenIds` to the stage


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    run: str = ""
    step: int = 0
    checkpoint: str = ""  # distinguishes it from another save of the same step
    merged: bool = False
    base: str = ""  # what an adapter was trained on
    inputs: str = ""  # a digest of all else that decides the content
    files: dict[str, int] = field(default_factory=dict)  # their sizes


@dataclass(frozen=True, kw_only=True)
class TokenIds:
    stops: tuple[int, ...]  # those that the model was trained to end with come first
    bos: int | None = None
    pad: int | None = None
    base_stops: bool = True  # an adapter's base model stops at the first of them
