"""Pairs of simulated runs, for how often the comparison with a reference raises its alert."""

import math
import random

from pilothouse_pod.records.scores import Score, StepScores
from pilothouse_pod.stages.evaluation_reference import compare

# The examples, the share that chance gets right, and the share at the end. The last task is learnt suddenly.
TASKS = [(10000, 0.25, 0.75), (14000, 0.25, 0.6), (2400, 0.25, 0.75), (1800, 0.5, 0.8), (1300, 0.5, 0.7)]
TASKS += [(1200, 0.25, 0.5), (1000, 0.25, 0.95), (500, 0.25, 0.45), (100, 0.5, 0.9), (1300, 0.01, 0.5)]


def run(rng, places, *, worse=0.0, noise=1.0, seed=0.0):
    """Scores at these shares of the run. Each has an error of its own, `noise` times that of sampling.

    With `seed`, each task is off by about that many standard errors throughout, and is learnt sooner or later.
    """
    records, offsets, pace = [], [rng.gauss(0, seed) for _ in TASKS], rng.gauss(1, 0.05 * seed)
    for tokens in places:
        scores, place = [], tokens * pace
        for number, (examples, chance, last) in enumerate(TASKS):
            sudden = number == len(TASKS) - 1
            learnt = 1 / (1 + math.exp(10 - 20 * place)) if sudden else math.log1p(100 * place) / math.log(101)
            true = max(chance, chance + learnt * (last - chance) - worse)
            value = min(max(true + rng.gauss(offsets[number], noise) * math.sqrt(true * (1 - true) / examples), 0), 1)
            error = math.sqrt(value * (1 - value) / (examples - 1))
            scores.append(Score(task=str(number), value=value, error=error, higher_is_better=True, examples=examples))
        records.append(StepScores(step=len(records) + 1, tokens=int(tokens * 1e12), scores=tuple(scores)))
    return records


def alert_rate(trials, ours=30, theirs=30, *, until=None, worse=0.0, **noise):
    """The share of runs with `ours` scores that raise the alert, by their score number `until`."""
    rng, alerts = random.Random(0), 0
    for _ in range(trials):
        own = run(rng, [n / ours for n in range(1, (until or ours) + 1)], worse=worse, **noise)
        reference = run(rng, [n / theirs for n in range(1, theirs + 1)], **noise)
        alerts += any(each.behind for each in compare(own, reference, ours))
    return alerts / trials
