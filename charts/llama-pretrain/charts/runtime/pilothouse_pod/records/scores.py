"""Benchmark scores. This is stored data: later releases must read what an earlier one wrote.

In the artifact folder:

evaluation/step-N.json      a `StepScores`
evaluation/step-N/          lm-eval's own results for each task, and log.txt
evaluation/reference.json   a `Standing`
evaluation/withdrawn/       those of steps that the run has since gone back from
evaluation/inputs/          lm-eval and the tasks' data. The phases of a programme share one, in its folder
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.checkpoint_records import Save
from pilothouse_pod.spec.run import Run

FORMAT = 1
FOLDER, STANDING_FILE = "evaluation", "reference.json"
RECORD_FILE = re.compile(r"step-(\d{1,12})\.json")
REFERENCE_VARIABLE = "PILOTHOUSE_REFERENCE_DIR"  # where the pod finds a reference that is in a bucket
MOST_TRIES = 3  # of one task on one checkpoint
BEHIND, NOT_SCORED = "behind_reference", "not_scored"  # kinds of alert and event


@dataclass(frozen=True, kw_only=True)
class Score:
    """Of a task's first metric."""

    task: str
    asked: str = ""  # the entry of training.evaluation.tasks, which may stand for several tasks
    version: str = ""  # of a task of the user's own: a digest of its examples, settings and code
    metric: str = ""
    value: float
    error: float | None = None  # the standard error, if lm-eval gives one
    higher_is_better: bool | None = None
    examples: int = 0
    shots: int = 0


@dataclass(frozen=True, kw_only=True)
class Unscored:
    asked: str
    tries: int = 1
    reason: str = ""  # none while a try is under way, or after one whose pod was killed


@dataclass(frozen=True, kw_only=True)
class StepScores:
    format: int = FORMAT
    step: int
    checkpoint: str = ""  # `Save.digest`, which tells it from another save of that step
    tokens: int = 0  # that the model has been trained on, with its parents'
    phases: tuple[str, ...] = ()  # that lead to it, and its own last
    chat: bool = False  # the prompts were in its chat template
    scores: tuple[Score, ...] = ()
    unscored: tuple[Unscored, ...] = ()

    def lacking(self, tasks: Iterable[str], most_tries: float = MOST_TRIES) -> list[str]:
        """Those that have no score, and have not been given up."""
        settled = {each.asked for each in self.scores}
        settled |= {each.asked for each in self.unscored if each.tries >= most_tries and each.reason}
        return [task for task in tasks if task not in settled]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A score, and the reference's at equal tokens."""

    step: int
    checkpoint: str = ""
    task: str
    value: float
    expected: float
    expected_error: float = 0.0
    gap: float = 0.0  # by which it is worse, in standard errors of the difference
    behind: bool = False  # clearly

    def __str__(self) -> str:
        return f"{self.task} is {self.value:.4g} against {self.expected:.4g} ({self.gap:.1f} standard errors)"


@dataclass(frozen=True, kw_only=True)
class Standing:
    format: int = FORMAT
    reference: str = ""
    comparisons: tuple[Comparison, ...] = ()  # oldest first
    problem: str = ""  # why nothing could be compared
    alerted: str = ""  # the `checkpoint` of the shortfall that the webhook was told of

    @property
    def shortfalls(self) -> list[Comparison]:
        return [each for each in self.comparisons if each.behind]


def edition(task: str, version: str, first_version: str | None) -> str:
    """The name of a task's scores. Once it has been edited they get another, so that no curve mixes two tests."""
    return task if first_version in (None, version) else f"{task}@{version}"


def record_file(step: int) -> str:
    return f"step-{step}.json"


def parse(content: bytes) -> StepScores:
    """Raises ValueError."""
    record = jsonform.load(StepScores, json.loads(content))
    if record.format > FORMAT:
        raise ValueError(f"it has format {record.format}; upgrade Pilothouse")
    return record


def is_to_be_scored(save: Save, run: Run) -> bool:
    """A milestone, one for evaluation.every, or the end. Multiples count for saves from before the setting."""
    periods = filter(None, (run.evaluation.every, run.checkpoint.keep_every))
    is_chosen = save.to_score or save.milestone or any(not save.step % period for period in periods)
    return bool(save.sizes) and (is_chosen or 0 < run.steps <= save.step)


def due_steps(saves: Sequence[Save], records: Mapping[int, StepScores], run: Run) -> list[int]:
    """Of the saves that are to be scored, those for which a task has no score and is not given up. Oldest first."""
    due = []
    for save in saves:
        record = records.get(save.step)
        if not record or record.checkpoint != save.digest:
            record = StepScores(step=save.step)
        if is_to_be_scored(save, run) and record.lacking(run.evaluation.tasks):
            due.append(save.step)
    return sorted(due)
