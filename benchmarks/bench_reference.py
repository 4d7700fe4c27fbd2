"""How often a simulated run of 10 tasks and 30 milestones raises the alert that it is behind its reference."""

from typing import Any

from harness import Figure

from support.simulated_scores import alert_rate

SEEDS: dict[str, Any] = {"noise": 1.5, "seed": 1}
CASES: dict[str, tuple[int, dict[str, Any], float | None]] = {
    "false alarms, with the same seed": (1000, {"noise": 1.5}, 1),
    "false alarms, with another seed": (1000, SEEDS, 2),
    "false alarms, with 7 scores of the reference": (1000, SEEDS | {"theirs": 7}, 2),
    "false alarms, with jumps of 3 standard errors": (1000, SEEDS | {"noise": 3}, 3),
    "alerts by the end, 2 points worse": (300, SEEDS | {"worse": 0.02}, None),
    "alerts by the end, 3 points worse": (300, SEEDS | {"worse": 0.03}, None),
    "alerts by the third milestone, 5 points worse": (500, SEEDS | {"worse": 0.05, "until": 3}, None),
}


def measure() -> list[Figure]:
    return [
        Figure(name=name, value=100 * alert_rate(trials, **case), unit="%", at_most=most, detail=f"{trials} runs")
        for name, (trials, case, most) in CASES.items()
    ]
