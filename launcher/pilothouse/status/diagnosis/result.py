"""What a diagnosis holds."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from pilothouse.status.messages import after_training
from pilothouse_pod.records.artifact_format import Failure, timestamp
from pilothouse_pod.records.redaction import Redactor

# "unfinished": no failure and no end, as with a run that is still going. "waiting": it has yet to start.
Status = Literal["failed", "interrupted", "succeeded", "unfinished", "waiting"]
_YEAR_9999 = 253_370_764_800


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A failure or a warning, and where it was seen."""

    failure: Failure
    source: str = ""  # a pod, or a plain log
    file: str = ""
    line: int | None = None  # in `file`, or else in the pod's log
    stage: str = ""
    attempt: int | None = None  # from 1

    def to_json(self) -> dict[str, Any]:
        failure = self.failure
        # Plain logs have not been through a pod's masking.
        masked = Redactor({}).text
        return {
            "cause": failure.cause,
            "kind": failure.kind,
            "summary": masked(failure.summary),
            "source": self.source or failure.pod or None,
            "evidence": masked(failure.evidence) or None,
            "advice": masked(failure.advice.replace("{node}", failure.node or "NODE")) or None,
            "pod": failure.pod or None,
            "node": failure.node or None,
            "rank": failure.rank,
            "file": self.file or None,
            "line": self.line,
            "time": timestamp(failure.at) if 0 < failure.at < _YEAR_9999 else None,
            "stage": self.stage or None,
            "attempt": self.attempt,
        }


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    status: Status
    finding: Cause | None = None
    summary: str = ""  # when there is no finding
    logs: int = 0  # how many were read
    echoes: int = 0  # of those, the ones whose pod failed only because a peer did
    alike: int = 0  # other logs with the same cause
    warnings: tuple[Cause, ...] = ()
    earlier: tuple[Cause, ...] = ()  # failures that the run was restarted after
    notes: tuple[str, ...] = ()  # what could not be read
    phase: str = ""  # the one that was examined, of a programme
    to_export: str = ""  # if the training succeeded and only the export failed: the run, as `export` takes it

    def noting(self, *notes: str) -> "Diagnosis":
        """A copy with these notes added."""
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def to_json(self) -> dict[str, Any]:
        blank = dict.fromkeys(Cause(failure=Failure(cause="", kind="", summary="")).to_json())
        finding = self.finding
        if finding and self.to_export:
            finding = replace(finding, failure=after_training(finding.failure, self.to_export))
        return {
            "status": self.status,
            **(finding.to_json() if finding else {**blank, "summary": self.summary}),
            "phase": self.phase or None,
            "logs": self.logs,
            "echoes": self.echoes,
            "alike": self.alike,
            "warnings": [warning.to_json() for warning in self.warnings],
            "earlier": [failure.to_json() for failure in self.earlier],
            "notes": list(self.notes),
        }


def in_natural_order(name: str) -> list[str]:
    """A sort key that puts pod-2 before pod-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
