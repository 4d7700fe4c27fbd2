"""What rank 0 does for all ranks."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pilothouse_pod.checkpoints import journal
from pilothouse_pod.records.log_lines import Incident

T = TypeVar("T")


def say(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(line, flush=True)


def warn(text: str) -> None:
    say(f"[pilothouse] warning: {text}")


def from_rank_0(find: Callable[[], T]) -> T:
    import torch

    found: list[Any] = [find() if os.environ["RANK"] == "0" else None]
    torch.distributed.broadcast_object_list(found, src=0)
    value: T = found[0]
    return value


def name_parent(journal_folder: str, checkpoint: Path) -> None:
    """Tells pod 0 which of another run's checkpoints the trainer loaded."""
    if os.environ["RANK"] == "0":
        journal.add(Path(journal_folder), journal.JournalEntry("parent", text=str(checkpoint)))


def report(journal_folder: str, incident: Incident) -> None:
    """Has pod 0 log it, and send its alert."""
    if os.environ["RANK"] == "0":
        journal.add(Path(journal_folder), journal.JournalEntry("incident", incident.step, text=str(incident)))
