"""What an export says of itself. This is stored data: later releases must read what an earlier one wrote."""

from dataclasses import dataclass, field

RECORD = "pilothouse-export.json"
TOKEN_IDS = "token-ids.json"  # only in the draft, from one of the stage's programs to the stage


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    run: str = ""
    step: int = 0
    checkpoint: str = ""  # tells it from another save of that step
    merged: bool = False
    base: str = ""  # what an adapter was trained on
    inputs: str = ""  # a digest of all else that decides the content
    files: dict[str, int] = field(default_factory=dict)  # their sizes


@dataclass(frozen=True, kw_only=True)
class TokenIds:
    stops: tuple[int, ...]  # first those that training taught
    bos: int | None = None
    pad: int | None = None
    base_stops: bool = True  # an adapter's base model stops at the first of them
