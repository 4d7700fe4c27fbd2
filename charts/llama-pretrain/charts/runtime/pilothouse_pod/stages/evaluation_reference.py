"""Whether a run's scores are clearly worse than those of another run at equal tokens."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist, fmean

from pilothouse_pod.checkpoints import scored
from pilothouse_pod.records.scores import REFERENCE_VARIABLE, Comparison, Score, StepScores
from pilothouse_pod.spec.run import Run

FALSE_ALARMS = 0.01  # of whole runs that are as good as their reference, about
ASSUMED_ERROR = 0.01  # as a share of a score for which lm-eval gives none, such as a perplexity
# How two equally good runs differ. The first two are in standard errors, and all three are assumptions.
_JUMPS = 1.5  # from one checkpoint to the next, at least
_SEEDS = 1  # at every checkpoint alike
_PACE = 0.1  # the share of the tokens by which one learns a thing later
_AVERAGED = 4  # of a task's latest gaps, at most
_EQUAL_TOKENS = 0.02  # how far beyond the reference's first or last score a run's may lie


def reference_records(run: Run) -> list[StepScores]:
    """Of a programme, those of its furthest phase and of the phases that lead to it."""
    place = os.environ.get(REFERENCE_VARIABLE) or run.evaluation.reference
    for mount, url in run.buckets.items():
        if f"{place}/".startswith(f"{url}/"):
            place = mount + place.removeprefix(url)
    found = scored.records_under(Path(place))
    line = max(found, key=lambda record: record.tokens).phases if found else ()
    return [record for record in found if record.phases == line[: len(record.phases)]]


def compare(ours: Sequence[StepScores], theirs: Sequence[StepScores], planned_steps: int = 0) -> list[Comparison]:
    """The chance of a false alarm is shared out among all the run's scores, with those that are still to come.

    The standard error is only that of the choice of examples. Scores also jump between checkpoints, which a mean of
    the latest gaps evens out, and differ between seeds, which it does not.
    """
    curves: dict[tuple[object, ...], dict[int, Score]] = {}
    for record in theirs:
        for score in record.scores:
            curves.setdefault(_kind(record, score), {})[record.tokens] = score
    tasks = {score.task for record in ours for score in record.scores}
    steps = max(len(ours), planned_steps)
    limit = -NormalDist().inv_cdf(FALSE_ALARMS / max(len(tasks) * steps * min(steps, _AVERAGED), 1))
    jumps = {kind: _jumps(curve) for kind, curve in curves.items()}
    found, gaps = [], dict[str, list[float]]()
    for record in ours:
        for score in {each.task: each for each in record.scores}.values():  # a group may repeat one
            kind = _kind(record, score)
            at = _interpolated(curves.get(kind, {}), record.tokens)
            if at and record.tokens and score.higher_is_better is not None:
                expected, error = at
                worse = (expected - score.value) * (1 if score.higher_is_better else -1)
                unit = math.hypot(_error(score), error) or math.inf
                gap, earlier = worse / unit, _interpolated(curves[kind], round(record.tokens * (1 - _PACE))) or at
                lasting = math.hypot(_SEEDS, (expected - earlier[0]) / unit)
                latest = gaps[score.task] = [gap, *gaps.get(score.task, ())][:_AVERAGED]
                behind = gap > _SEEDS and any(
                    fmean(latest[:count]) > limit * math.hypot(lasting, jumps[kind] / math.sqrt(count))
                    for count in range(1, len(latest) + 1)
                )
                ids = Comparison(step=record.step, task=score.task, value=score.value, expected=expected)
                found.append(replace(ids, checkpoint=record.checkpoint, expected_error=error, gap=gap, behind=behind))
    return found


def _kind(record: StepScores, score: Score) -> tuple[object, ...]:
    return score.task.partition("@")[0], score.version, score.metric, score.examples, score.shots, record.chat


def _jumps(curve: dict[int, Score]) -> float:
    """The noise of a curve in standard errors, from how far each score is from the line between its neighbours."""
    places, found = sorted(tokens for tokens in curve if tokens), []
    for before, at, after in zip(places, places[1:], places[2:], strict=False):
        share = (at - before) / (after - before)
        line = (1 - share) * curve[before].value + share * curve[after].value
        found.append(abs(curve[at].value - line) / (math.hypot(1, share, 1 - share) * _error(curve[at]) or math.inf))
    return max(_JUMPS, fmean(found or [0]) * math.sqrt(math.pi / 2))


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
