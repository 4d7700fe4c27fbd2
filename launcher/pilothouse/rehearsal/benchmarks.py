"""The benchmarks in a rehearsal: the copy's last checkpoint is scored on a few examples of each task."""

import contextlib
from typing import Any

from pilothouse.rehearsal.places import Places, Unreachable
from pilothouse.rehearsal.results import Check, Findings
from pilothouse.report.history import History
from pilothouse.values.rendering import Rendered
from pilothouse_pod.records import task_inputs
from pilothouse_pod.spec.run import Run

EXAMPLES = 4


def settings_of(rendered: Rendered, findings: Findings) -> dict[str, Any]:
    """The copy's, under `training`."""
    asked, folder = rendered.run.evaluation, ""
    with contextlib.suppress(Unreachable):
        folder = asked.task_folder and Places(rendered).locate(asked.task_folder)
    if asked.task_folder and not folder.startswith("/"):
        findings.not_tried.append(f"the benchmarks, as this machine lacks {asked.task_folder}")
        return {}
    if asked.reference:
        findings.not_tried.append(f"the comparison with {asked.reference}")
    return {"evaluation.tasks": list(asked.tasks) or None, "evaluation.taskFolder": folder or None}


def check(run: Run, history: History, findings: Findings) -> Check | None:
    """A built-in task whose data this machine cannot fetch is no fault of the run's."""
    fetched = task_inputs.fetched(run) or task_inputs.Fetched()
    absent = [task for task in fetched.failures if task not in fetched.broken]
    if absent:
        findings.not_tried.append(f"the benchmarks {', '.join(absent)}: {fetched.failures[absent[0]]}")
    last = next((each for each in history.evaluations.records if each.step == run.steps), None)
    if not last:
        return Check("evaluate", False, f"step {run.steps} was not scored; `pilothouse evaluate` on the copy says why")
    for each in last.unscored:
        if each.asked not in absent:
            return Check("evaluate", False, f"{each.asked}: {each.reason}")
    tasks = ", ".join(dict.fromkeys(each.asked for each in last.scores))
    return Check("evaluate", True, f"lm-eval scored up to {EXAMPLES} examples of {tasks}") if tasks else None
