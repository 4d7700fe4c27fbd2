"""What a rehearsal found."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pilothouse.values.phases import texts_once

RECORD = "rehearsal.json"  # in the rehearsal's folder


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str

    def of_phase(self, phase: str) -> "Check":
        return dataclasses.replace(self, name=f"{phase}/{self.name}") if phase else self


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

    def add(self, by_phase: Mapping[str, "Findings"]) -> None:
        """What was found of each phase, or of the one run."""
        self.checks += [check.of_phase(name) for name, found in by_phase.items() for check in found.checks]
        for kind in ("changes", "not_tried", "warnings"):
            getattr(self, kind).extend(texts_once({name: getattr(found, kind) for name, found in by_phase.items()}))

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed, **dataclasses.asdict(self)}
