"""What a rehearsal found."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

RECORD = "rehearsal.json"  # in the rehearsal's folder


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(kw_only=True)
class Findings:
    """Each part of a rehearsal adds to it."""

    checks: list[Check] = field(default_factory=list)  # in order, up to the part that failed
    changes: list[str] = field(default_factory=list)  # how the copy differs from the real run
    not_tried: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    device: str = ""  # cpu or cuda, once the copy has been started
    folder: str = ""

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed, **dataclasses.asdict(self)}
