"""`pilothouse tune`'s choice of trials, replayed on the measured sweeps, beside the model alone and random search.

Each sweep is replayed from each of its runs as the starting layout, by constants that never saw its model.
"""

import random
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import Figure

from pilothouse.planning.search.suggestions import MAX_SHARE, Suggestion
from pilothouse.planning.search.trials import LayoutTrial, memory_limit, next_trial

TRIALS, NEAR = 5, 0.02
Chooser = Callable[[Sequence[Suggestion], Sequence[LayoutTrial]], Suggestion]


def regret(results: Sequence[LayoutTrial], start: LayoutTrial, choose: Chooser, *, learns: bool) -> float:
    """What the best of the trials loses to the sweep's best. Every chooser is spared what the plan says cannot fit."""
    done = [start]
    while len(done) < TRIALS:
        limit = memory_limit(done if learns else [], MAX_SHARE)
        untried = [each for each in results if not any(each is one for one in done)]
        fitting = [each for each in untried if each.layout.memory and each.layout.memory.share <= limit]
        if not fitting:
            break
        chosen = choose([each.layout for each in fitting], done)
        done.append(next(each for each in fitting if each.layout is chosen))
    return 1 - max(each.rate for each in done) / max(each.rate for each in results)


def measure() -> list[Figure]:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))
    from measured_runs import measured
    from scoring import layout_of, sweeps

    dice = random.Random(21)
    choosers: dict[str, tuple[Chooser, int]] = {
        "tune": (next_trial, 1),
        "the model alone": (lambda untried, _: max(untried, key=lambda each: each.rate), 1),
        "random search": (lambda untried, _: dice.choice(untried), 20),
    }
    replays = [
        [LayoutTrial(layout=layout_of(each, "model"), rate=each.rate, out_of_memory=not each.rate) for each in sweep]
        for sweep in sweeps([*measured("speed"), *measured("nanotron")])
        if len(sweep) > TRIALS  # any search tries all of a smaller one
    ]
    figures = []
    for name, (choose, repeats) in choosers.items():
        found = [
            [regret(sweep, start, choose, learns=name == "tune") for start in sweep * repeats] for sweep in replays
        ]
        missed = statistics.mean(statistics.mean(each > NEAR for each in sweep) for sweep in found)
        mean, worst = statistics.mean(map(statistics.mean, found)), max(map(max, found))
        detail = (
            f"{len(replays)} sweeps, {sum(map(len, replays))} starts; loses {mean:.1%} on average, {worst:.1%} at worst"
        )
        title = f"{name}: replays not within {NEAR:.0%} of the best after {TRIALS} trials"
        figures.append(Figure(title, 100 * missed, "%", 0 if name == "tune" else None, detail))
    return figures
