"""How often a simulated run of 10 tasks and 30 milestones raises the alert that it is behind its reference."""

from typing import Any

from harness import Figure

from support.simulated_scores import alert_rate

CASES: dict[str, tuple[int, dict[str, Any], float | None]] = {
    "false alarms, with the reference's scores at the same tokens": (3000, {}, 1),
    "false alarms, with 7 scores of the reference": (1000, {"theirs": 7}, 1),
    "false alarms, if runs differ by 1.5 times the standard error": (500, {"noise": 1.5}, None),
    "alerts by the end, 1 point worse": (200, {"worse": 0.01}, None),
    "alerts by the third milestone, 2 points worse": (500, {"worse": 0.02, "until": 3}, None),
    "alerts by the third milestone, 3 points worse": (500, {"worse": 0.03, "until": 3}, None),
}


def measure() -> list[Figure]:
    return [
        Figure(name=name, value=100 * alert_rate(trials, **case), unit="%", at_most=most, detail=f"{trials} runs")
        for name, (trials, case, most) in CASES.items()
    ]
