"""What a check of the cluster found, and the one sentence that says what a run is doing."""

from dataclasses import dataclass, replace
from typing import Literal

from pilothouse_pod.records.artifact_format import Failure

ADMIN_PAGE = "docs/administer/cluster.md"


@dataclass(frozen=True)
class Finding:
    """An error can never work as asked. A warning may come to nothing. Unknown is what the user may not read."""

    check: str
    level: Literal["ok", "warning", "unknown", "error"]
    message: str
    fix: str = ""


def unknown(check: str, what: str) -> Finding:
    fix = f"nothing, if you trust the cluster; the reader role in {ADMIN_PAGE} lets you see it"
    return Finding(check, "unknown", f"you may not read {what}", fix)


Phase = Literal[
    "queued", "blocked", "starting", "stuck", "running", "restarting", "paused", "deleting", "succeeded", "failed"
]


@dataclass(frozen=True)
class Headline:
    """A blocked run holds no GPUs and a stuck one does; both need someone to act."""

    phase: Phase
    sentence: str
    advice: str = ""
    waiting_helps: bool | None = None  # None: it is not waiting, or nobody can tell
    failure: Failure | None = None  # why it failed or does not start, which `diagnose` shows

    def because_of(self, failure: Failure) -> "Headline":
        """With that failure and its advice, so that `status` and `diagnose` give the same."""
        advice = failure.advice[:1].lower() + failure.advice[1:].removesuffix(".")
        return replace(self, failure=failure, advice=advice)


@dataclass(frozen=True)
class Notice:
    """Something that needs attention, although the run goes on for now."""

    cause: str
    summary: str
    advice: str


def clause(text: object, limit: int = 400) -> str:
    """Someone else's message, made fit to end one of our sentences."""
    line = " ".join(str(text or "").split()).rstrip(".")
    return line if len(line) <= limit else line[: limit - 2] + ".."
