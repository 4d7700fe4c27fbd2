"""Which of a run's checkpoints have benchmark scores, and which wait for them."""

import contextlib
import os
import time
from pathlib import Path

from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.records import scores
from pilothouse_pod.records.scores import StepScores
from pilothouse_pod.spec.run import Run


def folder_of(run: Run) -> Path:
    return Path(run.artifacts.folder, scores.FOLDER)


def record_of(folder: Path, step: int) -> StepScores | None:
    with contextlib.suppress(OSError, ValueError):
        return scores.parse((folder / scores.record_file(step)).read_bytes())
    return None


def records_in(folder: Path) -> list[StepScores]:
    """Oldest first."""
    return [record for step in steps_in(folder) if (record := record_of(folder, step))]


def records_under(root: Path) -> list[StepScores]:
    """Of a run, or of all the phases of a programme."""
    folders = [root / scores.FOLDER, *sorted(root.glob(f"phases/*/{scores.FOLDER}"))]
    return [record for folder in folders for record in records_in(folder)]


def waiting_steps(run: Run) -> list[int]:
    """The steps that are due now, oldest first. It raises OSError if the checkpoint folder cannot be read."""
    if not run.evaluation.tasks:
        return []
    store = CheckpointStore(Path(run.checkpoint.folder))
    present = {each.step for each in store.stored()}
    saves = [save for save in store.saves() if save.step in present and scores.is_to_be_scored(save, run)]
    records = {save.step: record for save in saves if (record := record_of(folder_of(run), save.step))}
    return scores.due_steps(saves, records, run)


def withdraw_after(run: Run, step: int) -> None:
    """The run goes on from that step, so the scores of later ones are of weights that it has given up."""
    for later in steps_in(folder_of(run)) if run.artifacts.folder else ():
        if later > step:
            withdraw(folder_of(run), later)


def withdraw(folder: Path, step: int) -> None:
    """File by file, since a bucket may be unable to rename a folder."""
    place = folder / "withdrawn" / f"step-{step}-{time.time():.0f}"
    with contextlib.suppress(OSError):
        place.mkdir(parents=True, exist_ok=True)
        for file in (folder / scores.record_file(step), *folder.glob(f"step-{step}/*")):
            file.replace(place / file.name)
        (folder / f"step-{step}").rmdir()


def steps_in(folder: Path) -> list[int]:
    with contextlib.suppress(OSError):
        return sorted(int(match[1]) for match in map(scores.RECORD_FILE.fullmatch, os.listdir(folder)) if match)
    return []
