"""A run's benchmark scores from its folder, and what the report says about them."""

import json
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pilothouse.clients.run_folder import MAX_RECORD_BYTES, RunFolder
from pilothouse.clients.storage import StorageError, StoredFile
from pilothouse_pod.records import jsonform, scores
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.scores import Score, Standing, StepScores


@dataclass(frozen=True)
class Evaluations:
    records: tuple[StepScores, ...] = ()  # oldest first
    standing: Standing = Standing()

    def by_task(self, read: Callable[[Score], float | None], offset: int = 0) -> dict[str, dict[int, float]]:
        found: dict[str, dict[int, float]] = {}
        for record in self.records:
            for score in record.scores:
                if (value := read(score)) is not None:
                    found.setdefault(score.task, {})[record.step + offset] = value
        return found

    def events(self, offset: int) -> Iterator[dict[str, Any]]:
        """The first step at which the run was behind its reference."""
        if shortfalls := self.standing.shortfalls:
            first = [each for each in shortfalls if each.step == shortfalls[0].step]
            text = f"The run is behind {self.standing.reference} at equal tokens: {'; '.join(map(str, first))}."
            tasks = [each.task for each in first]
            yield {"kind": scores.BEHIND, "step": first[0].step + offset, "text": text, "tasks": tasks}

    def warnings(self) -> Iterator[str]:
        standing = self.standing
        if standing.shortfalls:
            steps = sorted({each.step for each in standing.shortfalls})
            last = "; ".join(str(each) for each in standing.shortfalls if each.step == steps[-1])
            yield (
                f"the run is clearly behind {standing.reference} at equal tokens, at {counted(len(steps), 'step')} "
                f"from {steps[0]:,} on; at step {steps[-1]:,} {last}"
            )
        elif standing.problem:
            yield f"the run is not compared with {standing.reference}: {standing.problem}"
        failed: dict[str, list[tuple[int, str]]] = {}
        for record in self.records:
            for each in record.unscored:
                if each.reason:  # without one, it is being scored
                    failed.setdefault(each.asked, []).append((record.step, each.reason))
        for task, failures in failed.items():
            step, reason = failures[-1]
            yield f"{task} could not be scored at {counted(len(failures), 'step')}, last at {step:,}: {reason}"


def read_evaluations(folder: RunFolder) -> Evaluations:
    """A file that cannot be read adds to the folder's warnings."""

    def read(entry: StoredFile) -> StepScores | Standing | None:
        name = posixpath.basename(entry.path)
        try:
            if entry.size > MAX_RECORD_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_RECORD_BYTES:,} bytes")
            if name == scores.STANDING_FILE:
                return jsonform.load(Standing, json.loads(folder.storage.read(entry.path)))
            return scores.parse(folder.storage.read(entry.path)) if scores.RECORD_FILE.fullmatch(name) else None
        except (StorageError, ValueError, RecursionError) as error:
            folder.warn(f"{folder.storage.url(entry.path)} is left out: {error}")
            return None

    found = folder.map(read, folder.storage.children(scores.FOLDER)[1])
    records = sorted((each for each in found if isinstance(each, StepScores)), key=lambda record: record.step)
    standing = next((each for each in found if isinstance(each, Standing)), Standing())
    current = {(record.step, record.checkpoint) for record in records}
    comparisons = tuple(each for each in standing.comparisons if (each.step, each.checkpoint) in current)
    return Evaluations(tuple(records), replace(standing, comparisons=comparisons))
