"""The one sentence that says what a run is doing."""

from dataclasses import dataclass
from typing import Literal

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


def clause(text: object, limit: int = 400) -> str:
    """Someone else's message, made fit to end one of our sentences."""
    line = " ".join(str(text or "").split()).rstrip(".")
    return line if len(line) <= limit else line[: limit - 2] + ".."
