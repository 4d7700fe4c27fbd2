"""Whether a run's scores are clearly worse than those of another run at equal tokens."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist

from pilothouse_pod.checkpoints import scored
from pilothouse_pod.records.scores import FOLDER, REFERENCE_VARIABLE, Comparison, Score, StepScores
from pilothouse_pod.spec.run import Run

FALSE_ALARMS = 0.01  # of whole runs that are as good as their reference, at most
ASSUMED_ERROR = 0.01  # as a share of a score for which lm-eval gives none, such as a perplexity
_ALSO_BEHIND, _BY_ITSELF = 2, 1.5  # the gap before, in standard errors; or else the multiple of the limit
_EQUAL_TOKENS = 0.02  # how far beyond the reference's first or last score a run's may lie


def reference_records(run: Run) -> list[StepScores]:
    """Of a programme, those of its furthest phase and of the phases that lead to it."""
    place = os.environ.get(REFERENCE_VARIABLE) or run.evaluation.reference
    for mount, url in run.buckets.items():
        if f"{place}/".startswith(f"{url}/"):
            place = mount + place.removeprefix(url)
    folders = [Path(place, FOLDER), *Path(place).glob(f"phases/*/{FOLDER}")]
    found = [record for folder in folders for record in scored.records_in(folder)]
    line = max(found, key=lambda record: record.tokens).phases if found else ()
    return [record for record in found if record.phases == line[: len(record.phases)]]


def compare(ours: Sequence[StepScores], theirs: Sequence[StepScores], planned_steps: int = 0) -> list[Comparison]:
    """The chance of a false alarm is shared out among all the run's scores, with those that are still to come.

    A score may jump between checkpoints by more than its error, so a gap must follow another, or be much larger.
    """
    curves: dict[tuple[object, ...], dict[int, Score]] = {}
    for record in theirs:
        for score in record.scores:
            curves.setdefault(_kind(record, score), {})[record.tokens] = score
    tasks = {score.task for record in ours for score in record.scores}
    limit = -NormalDist().inv_cdf(FALSE_ALARMS / max(len(tasks) * max(len(ours), planned_steps), 1))
    found, gaps = [], dict.fromkeys(tasks, 0.0)
    for record in ours:
        for score in record.scores:
            at = _interpolated(curves.get(_kind(record, score), {}), record.tokens)
            if at and record.tokens and score.higher_is_better is not None:
                expected, error = at
                worse = (expected - score.value) * (1 if score.higher_is_better else -1)
                gap = worse / (math.hypot(_error(score), error) or math.inf)
                behind = gap > limit * (1 if gaps[score.task] > _ALSO_BEHIND else _BY_ITSELF)
                gaps[score.task] = gap
                ids = Comparison(step=record.step, task=score.task, value=score.value, expected=expected)
                found.append(replace(ids, checkpoint=record.checkpoint, expected_error=error, gap=gap, behind=behind))
    return found


def _kind(record: StepScores, score: Score) -> tuple[object, ...]:
    return score.task, score.metric, score.examples, score.shots, record.chat


def _error(score: Score) -> float:
    """lm-eval gives too little if nearly all answers are right or wrong, and 0 if all are."""
    if score.error is None:
        return ASSUMED_ERROR * abs(score.value)
    return math.hypot(score.error, 1 / max(score.examples, 1) if 0 <= score.value <= 1 else 0)


def _interpolated(curve: dict[int, Score], tokens: int) -> tuple[float, float] | None:
    """The value and its error, which grows with the distance from a measured one: the curve need not be straight."""
    before = max((each for each in curve if each <= tokens), default=None)
    after = min((each for each in curve if each >= tokens), default=None)
    if before is None or after is None or before == after:
        nearest = after if before is None else before
        if nearest is None or abs(nearest - tokens) > _EQUAL_TOKENS * tokens:
            return None
        return curve[nearest].value, _error(curve[nearest])
    first, last, share = curve[before], curve[after], (tokens - before) / (after - before)
    rise = last.value - first.value
    error = _error(first) + share * (_error(last) - _error(first))
    return first.value + share * rise, math.hypot(error, share * (1 - share) * rise)
