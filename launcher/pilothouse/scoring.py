"""Scoring a run on demand, for `pilothouse evaluate` and `api.evaluate`."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse.clients.request import Request, Target
from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import open_storage
from pilothouse.errors import InputError, PilothouseError
from pilothouse.local import bridge
from pilothouse.local.machine import this_machine
from pilothouse.local.pods import LocalPod
from pilothouse.local.runner import Watcher, evaluate_locally, local_request
from pilothouse.releases import evaluation, evaluation_release
from pilothouse.releases.driver import Driver
from pilothouse.releases.export_source import find_source
from pilothouse.report.scores import Evaluations, read_evaluations
from pilothouse.values.rendering import render
from pilothouse_pod.records import exit_codes
from pilothouse_pod.spec.run import Run

Say = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Scored:
    name: str
    folder: str  # the run's
    succeeded: bool  # every task has a score at every step that was asked for
    found: Evaluations = Evaluations()  # with `--step` only that one
    failure: str = ""
    installed: str = ""  # the release that is still scoring it on a cluster

    def to_json(self) -> dict[str, Any]:
        def by_step(values: dict[str, dict[int, float]]) -> dict[str, dict[str, float]]:
            return {task: {str(step): value for step, value in each.items()} for task, each in values.items()}

        return {
            "name": self.name,
            "folder": self.folder,
            "succeeded": self.succeeded,
            "installed": self.installed or None,
            "scores": by_step(self.found.by_task(lambda score: score.value)),
            "score_errors": by_step(self.found.by_task(lambda score: score.error)),
            "steps": [dataclasses.asdict(record) for record in self.found.records],
            "warnings": list(self.found.warnings()) or [*filter(None, [self.failure])],
        }


def evaluate(where: str, request: Request, step: int | None, target: Target, say: Say, *, wait: bool = True) -> Scored:
    """`request` has the user's values, which go on top of the run's. Only a cluster can do without `wait`."""
    source = find_source(where, target, say)
    run, folder = source.run, Path(source.run.artifacts.folder)
    request = evaluation.on_demand_request(source, request, step)
    rendered = render(local_request(request, folder) if run.embedded else request)
    if not rendered.run.evaluation.tasks:
        raise InputError(f"{run.name} has no benchmarks; name some, as in --set training.evaluation.tasks=hellaswag")
    if not run.embedded:
        request = evaluation_release.request_for(run, request, step)
        return _on_cluster(Driver(target, say), run, request, step, wait=wait)
    bridge.require_runnable(rendered, this_machine())
    output = _Output(say)
    code = evaluate_locally(rendered, folder, output, evaluation.arguments(step))
    if code == exit_codes.FATAL:
        raise InputError(output.last.removeprefix("invalid configuration: "))
    found = stored_scores(str(folder), step)
    return Scored(
        name=run.name, folder=str(folder), succeeded=not code, found=found, failure=output.last if code else ""
    )


def _on_cluster(driver: Driver, run: Run, request: Request, step: int | None, *, wait: bool) -> Scored:
    evaluation_release.start(driver, run, request)
    scored = Scored(name=run.name, folder=run.artifacts.url or run.artifacts.folder, succeeded=False)
    if not wait:
        return dataclasses.replace(scored, installed=request.name)
    failure = evaluation_release.finish(driver, run, request.name)
    scored = dataclasses.replace(scored, succeeded=not failure, failure=failure)
    try:
        return dataclasses.replace(scored, found=stored_scores(scored.folder, step))
    except PilothouseError as error:
        driver.notify(f"The scores are in {scored.folder}, which cannot be read from here: {error}")
        return scored


def stored_scores(location: str, step: int | None) -> Evaluations:
    found = read_evaluations(RunFolder(open_storage(location), only_first_pods=True))
    return dataclasses.replace(found, records=tuple(each for each in found.records if step in (None, each.step)))


class _Output(Watcher):
    def __init__(self, say: Say) -> None:
        self._say, self.last = say, ""

    def output(self, pod: LocalPod, lines: bytes) -> None:
        for line in lines.decode(errors="replace").splitlines():
            self.last = line.removeprefix("pilothouse: ")
            if line.startswith(("pilothouse: scoring", "pilothouse: fetching", "pilothouse: result: step")):
                self._say(self.last.removeprefix("result: "))

    def event(self, text: str) -> None:
        self._say(text)
