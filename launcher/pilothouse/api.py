"""Pilothouse from Python, for notebooks and CI. The names in `__all__` are public, and none of them prints."""

import dataclasses
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pilothouse import scoring
from pilothouse.clients.kube import connect
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.local.runner import local_request, run_locally
from pilothouse.logs import profiles
from pilothouse.planning import forecast, programme
from pilothouse.planning.default_layout import with_layout
from pilothouse.rehearsal import procedure
from pilothouse.rehearsal.results import Check
from pilothouse.releases import branch as branching
from pilothouse.releases import deploy as deploying
from pilothouse.releases import holding
from pilothouse.report import comparison
from pilothouse.report.build import report_for
from pilothouse.report.measurement import read_measurement
from pilothouse.report.model import RunReport
from pilothouse.status.findings import Finding, Phase
from pilothouse.status.snapshot import location_and_last_pause
from pilothouse.status.watching import watch
from pilothouse.values.models import with_model
from pilothouse.values.phases import has_phases
from pilothouse.values.recipes import request_for
from pilothouse.values.site import price_for
from pilothouse_pod.records.profile_requests import Trace

__all__ = [
    "Branch",
    "Check",
    "Comparison",
    "Deployment",
    "Evaluation",
    "InputError",
    "PilothouseError",
    "Plan",
    "Rehearsal",
    "Report",
    "Status",
    "Trace",
    "branch",
    "compare",
    "deploy",
    "evaluate",
    "plan",
    "profile",
    "rehearse",
    "report",
    "status",
]

Place = str | os.PathLike[str]
Json = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The memory, speed, duration and cost are estimates. Each is None if it cannot be estimated."""

    valid: bool
    problems: tuple[str, ...]
    warnings: tuple[str, ...]
    gpus: int
    nodes: int
    layout: str
    peak_memory_bytes: int | None
    step_time_s: float | None
    tokens_per_s_per_gpu: float | None
    days: float | None
    cost_usd: float | None
    phases: tuple[Json, ...] = field(repr=False)  # of a programme, whose layout, memory and speed are its first's
    json: Json = field(repr=False)  # as `pilothouse plan --json` prints it


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    passed: bool
    checks: tuple[Check, ...]
    not_tried: tuple[str, ...]
    warnings: tuple[str, ...]
    folder: str | None  # None if the values were refused
    json: Json = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Deployment:
    name: str
    namespace: str
    gpus: int
    nodes: int
    artifacts: str | None
    installed: bool
    warnings: tuple[str, ...]
    phases: tuple[str, ...] = ()  # of a programme, whose `gpus` and `nodes` are those of the largest


@dataclass(frozen=True, kw_only=True)
class Branch:
    name: str
    parent: str
    step: int
    steps: int | None  # its own
    tokens: int | None
    first_rate: float | None
    last_rate: float | None
    days: float | None
    cost_usd: float | None
    artifacts: str | None
    installed: bool
    held: bool
    succeeded: bool | None  # None unless it ran on this machine
    warnings: tuple[str, ...]
    json: Json = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    name: str
    succeeded: bool
    scores: dict[str, dict[int, float]]  # by task and step
    score_errors: dict[str, dict[int, float]]
    warnings: tuple[str, ...]
    json: Json = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Status:
    name: str
    phase: Phase
    sentence: str
    advice: str
    finished: bool
    succeeded: bool
    restarts: int
    step: int | None
    total_steps: int | None
    loss: float | None
    tokens_per_s_per_gpu: float | None
    time_left_s: float | None
    json: Json = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Report:
    name: str
    status: str
    cause: str | None  # of a failure
    last_step: int | None
    tokens_trained: int | None
    step_time_s: float | None
    tokens_per_s_per_gpu: float | None
    mfu: float | None
    final_loss: float | None
    goodput: float | None
    cost_usd: float | None
    warnings: tuple[str, ...]
    phases: tuple[Json, ...] = field(repr=False)  # of a programme, as in `json`
    loss: dict[int, float] = field(repr=False)  # by step
    validation_loss: dict[int, float] = field(repr=False)
    scores: dict[str, dict[int, float]] = field(repr=False)  # by task and step
    validation_sets: dict[str, dict[int, float]] = field(repr=False)  # by name, and then by step
    bits_per_byte: dict[str, dict[int, float]] = field(repr=False)
    score_errors: dict[str, dict[int, float]] = field(repr=False)
    metrics: dict[str, dict[int, float]] = field(repr=False)  # the other figures that the trainer logged
    json: Json = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    runs: tuple[Report, ...]
    differences: dict[str, list[str | None]]  # setting -> its value in each run
    warnings: tuple[str, ...]
    json: Json = field(repr=False)


def plan(
    recipe: Place | None = None,
    values: Mapping[str, Any] | None = None,
    *,
    platform: str | None = None,
    model: Place | None = None,
    tokens: str | int | None = None,
    price: float | None = None,
    suggestions: int = 0,
    measured: Place | None = None,
) -> Plan:
    """Check a run and estimate its memory, speed and cost, without a cluster. `values` may be dotted or nested."""
    if not isinstance(suggestions, int) or suggestions < 0:
        raise InputError(f"suggestions={suggestions!r:.40} must be a whole number, 0 or more")
    dollars = price_for(None if price is None else str(price))
    count = None if tokens is None else str(tokens)
    request = _request(recipe, values, platform, model)

    def estimated(each: Request) -> tuple[Json, forecast.Forecast]:
        if has_phases(each):
            whole = programme.forecast_programme(each, count, dollars, suggestions)
            if measured:
                whole = whole.given(read_measurement(str(measured), whole.phases[0].run))
            return programme.to_json(whole), whole.phases[0].forecast
        one = forecast.forecast(each, count, dollars, suggestions)
        if measured:
            one = one.given(read_measurement(str(measured), one.plan.run))
        return forecast.to_json(one), one

    (data, first), chosen = _with_layout(request, estimated)
    estimate = data["estimate"] or {}
    return Plan(
        valid=data["valid"],
        problems=tuple(data["problems"]),
        warnings=(*chosen, *data["notices"], *data["warnings"]),
        gpus=data["gpus"],
        nodes=data["nodes"],
        layout=first.plan.run.layout.label(),
        phases=tuple(_plain(data["phases"])),
        peak_memory_bytes=data["memory"]["peak_bytes"],
        **{key: estimate.get(key) for key in ("step_time_s", "tokens_per_s_per_gpu", "days", "cost_usd")},
        json=_plain(data),
    )


def rehearse(
    recipe: Place | None = None,
    values: Mapping[str, Any] | None = None,
    *,
    platform: str | None = None,
    model: Place | None = None,
    out: Place | None = None,
    force: bool = False,
) -> Rehearsal:
    """Try a small copy of the run on this machine, which takes minutes. A check that fails raises nothing."""
    found = procedure.rehearse(_request(recipe, values, platform, model), Path(out) if out else None, force=force)
    return Rehearsal(
        passed=found.passed,
        checks=tuple(found.checks),
        not_tried=tuple(found.not_tried),
        warnings=tuple(found.warnings),
        folder=found.folder or None,
        json=_plain(found.to_json()),
    )


def deploy(
    recipe: Place | None = None,
    values: Mapping[str, Any] | None = None,
    *,
    platform: str | None = None,
    model: Place | None = None,
    name: str | None = None,
    checks: bool = True,
    force: bool = False,
    dry_run: bool = False,
    namespace: str | None = None,
    kubeconfig: Place | None = None,
    context: str | None = None,
) -> Deployment:
    """Plan the run, check the cluster and install a new release. With `dry_run`, only plan it."""
    target = _target(namespace, kubeconfig, context)
    found: list[Finding] = []
    request = _request(recipe, values, platform, model)
    request = dataclasses.replace(request, name=name or request.name, namespace=namespace)

    def install(each: Request) -> deploying.Checked:
        if dry_run:
            return deploying.check_plans(each, force)
        return deploying.deploy(each, target, checks=checks, force=force, on_findings=found.extend)

    done, chosen = _with_layout(request, install)
    return Deployment(
        name=done.name,
        namespace=done.run.namespace,
        gpus=done.run.gpus,
        nodes=done.run.nodes,
        artifacts=done.artifacts,
        installed=not dry_run,
        warnings=(*chosen, *done.notices, *(each.message for each in found if each.level == "warning")),
        phases=done.run.phase.names,
    )


def branch(
    run: Place,
    values: Mapping[str, Any] | None = None,
    *,
    step: int | None = None,
    name: str | None = None,
    out: Place | None = None,
    price: float | None = None,
    checks: bool = True,
    force: bool = False,
    dry_run: bool = False,
    namespace: str | None = None,
    kubeconfig: Place | None = None,
    context: str | None = None,
) -> Branch:
    """Start a run from a checkpoint of `run`. On this machine it runs to its end, and a failure raises nothing."""
    if not (isinstance(run, str | os.PathLike) and isinstance(values, Mapping | None) and isinstance(step, int | None)):
        raise InputError('give a run, a dict and a whole step, as in branch("mine", {"training.decay": 1}, step=90)')
    target, dollars = _target(namespace, kubeconfig, context), price_for(None if price is None else str(price))
    asked = _with_values(Request(name=name or "", namespace=namespace), values)
    parent = run if isinstance(run, str) else os.path.abspath(run)
    planned = branching.prepare(parent, step, asked, target, out=Path(out) if out else None, local=local_request)
    data, is_held, succeeded = branching.summary(planned, dollars), False, None
    warnings = (*planned.warnings, *planned.rendered.run.notices)
    if dry_run:
        warnings += () if planned.out else deploying.require_valid_plan(planned.rendered, force)
    elif planned.out:
        with planned.held() as is_held:
            succeeded = run_locally(planned.request, planned.out).succeeded
    else:
        with planned.held() as is_held:
            done = deploying.deploy(planned.request, target, checks=checks, force=force)
        is_held = is_held or holding.wait_until_held(done.cluster, planned.rendered.run, lambda _: None)
        warnings += (*done.warnings, *([] if is_held else [planned.unheld]))
    data |= {"installed": not (dry_run or planned.out), "held": is_held}
    known = {each.name: data[each.name] for each in dataclasses.fields(Branch) if each.name in data}
    return Branch(**known, succeeded=succeeded, warnings=warnings, json=data)


def evaluate(
    run: Place,
    values: Mapping[str, Any] | None = None,
    *,
    step: int | None = None,
    namespace: str | None = None,
    kubeconfig: Place | None = None,
    context: str | None = None,
) -> Evaluation:
    """Score the newest checkpoint and the milestones that lack a score, or one step. A failed task raises nothing."""
    is_step = step is None or (isinstance(step, int) and step >= 0)
    if not (isinstance(run, str | os.PathLike) and isinstance(values, Mapping | None) and is_step):
        raise InputError('give a run, a dict and a whole step, as in evaluate("runs/mine", step=90)')
    asked = _with_values(Request(name="", namespace=namespace), values)
    where = run if isinstance(run, str) else os.path.abspath(run)
    done = scoring.evaluate(where, asked, step, _target(namespace, kubeconfig, context), lambda _: None)
    data = _plain(done.to_json())
    return Evaluation(
        name=done.name,
        succeeded=done.succeeded,
        scores=done.found.by_task(lambda score: score.value),
        score_errors=done.found.by_task(lambda score: score.error),
        warnings=tuple(data["warnings"]),
        json=data,
    )


def status(
    name: str,
    *,
    wait_s: float = 0,
    namespace: str | None = None,
    kubeconfig: Place | None = None,
    context: str | None = None,
) -> Status:
    """A run's state, after waiting up to `wait_s` for it to end. The wait survives control plane outages."""
    deadline = time.monotonic() + wait_s
    for state, progress in watch(connect(_target(namespace, kubeconfig, context)), name, lambda _: None):
        if state.finished or time.monotonic() >= deadline:
            data = state.to_json() | dataclasses.asdict(progress)
            known = {each.name: data[each.name] for each in dataclasses.fields(Status) if each.name in data}
            known["loss"] = None if progress.loss is None else float(progress.loss)
            return Status(**known, json=_plain(data))
    raise PilothouseError(f"{name} was deleted or replaced before it ended")


def report(
    run: Place,
    *,
    price: float | None = None,
    namespace: str | None = None,
    kubeconfig: Place | None = None,
    context: str | None = None,
) -> Report:
    """A run's speed, loss and cost. `run` is a release's name, a run folder, a gs:// prefix or a log."""
    dollars = price_for(None if price is None else str(price))
    location, last_pause = _locate(run, _target(namespace, kubeconfig, context))
    found = report_for(location, last_pause=last_pause)
    return _report(dataclasses.replace(found, price=dollars))


def compare(
    runs: Sequence[Place],
    *,
    price: float | None = None,
    namespace: str | None = None,
    kubeconfig: Place | None = None,
    context: str | None = None,
) -> Comparison:
    """Compare runs with the first one. A folder that holds several runs adds them all."""
    target, dollars = _target(namespace, kubeconfig, context), price_for(None if price is None else str(price))
    warnings: list[str] = []
    places = [runs] if isinstance(runs, str | os.PathLike) else runs
    found = comparison.reports_at([_locate(run, target)[0] for run in places], None, warnings, dollars)
    data = comparison.to_json(found)
    return Comparison(
        runs=tuple(map(_report, found, data["runs"])),
        differences=data["differences"],
        warnings=tuple(warnings),
        json=_plain(data | {"runs": []}) | {"runs": [_plain_run(each) for each in data["runs"]]},
    )


def _plain(value: object) -> Any:
    return json.loads(json.dumps(value, default=os.fspath, allow_nan=False))


def _request(
    recipe: Place | None, values: Mapping[str, Any] | None, platform: str | None, model: Place | None
) -> Request:
    if isinstance(recipe, Mapping) or not isinstance(values, Mapping | None):
        raise InputError(
            'give the values as a dict, after the recipe: plan("smoke", {"workload.gpus": 8}), or plan(values=…)'
        )
    if recipe is not None and not isinstance(recipe, str):
        recipe = os.path.abspath(recipe)  # so that a Path is never taken for a recipe's name
    request = _with_values(request_for(recipe, platform), values)
    return request if model is None else with_model(request, os.fspath(model))


def _with_values(request: Request, values: Mapping[str, Any] | None) -> Request:
    for key, value in (values or {}).items():  # one at a time, so that nested and dotted keys merge
        try:
            plain = _plain(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{key} is {type(value).__name__}, which JSON cannot hold; give plain numbers, text, lists and dicts"
            ) from error
        request = request.with_values({str(key): plain})
    return request


def _with_layout(request: Request, work: Callable[[Request], T]) -> tuple[T, tuple[str, ...]]:
    notices: list[str] = []
    result = with_layout(request, work, notices.append)
    return result, tuple(notices)


def profile(
    run: Place,
    *,
    steps: int = profiles.DEFAULT_STEPS,
    ranks: Sequence[int] = (0,),
    wait_s: float = profiles.TIMEOUT_S,
    namespace: str | None = None,
    kubeconfig: Place | None = None,
    context: str | None = None,
) -> list[Trace]:
    """Traces the next steps of a running release, or of the local run in that folder. Gives a `Trace` for each rank."""
    name = run if isinstance(run, str) else os.path.abspath(run)
    return profiles.profile(name, _target(namespace, kubeconfig, context), steps, ranks, wait_s)


def _target(namespace: str | None, kubeconfig: Place | None, context: str | None) -> Target:
    return Target(kubeconfig=Path(kubeconfig) if kubeconfig else None, context=context, namespace=namespace)


def _locate(run: Place, target: Target) -> tuple[str, float]:
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"a run must be a name or a path, not {type(run).__name__}; give its name or its folder")
    return location_and_last_pause(run, target) if isinstance(run, str) else (os.fspath(run), 0.0)


def _plain_run(data: Json) -> Json:
    by_step = ("loss", "grad_norm", "learning_rate", "metrics")  # plain already, and a month has millions of them
    return {key: value if key in by_step else _plain(value) for key, value in data.items()}


def _report(found: RunReport, data: Json | None = None) -> Report:
    data = {key: value for key, value in _plain_run(data or found.to_json()).items() if key != "ratio_to_first"}
    return Report(
        **{
            key: data[key]
            for key in ("name", "status", "last_step", "step_time_s", "tokens_per_s_per_gpu", "mfu", "cost_usd")
        },
        cause=found.history.failure.cause if found.history.failure else None,
        tokens_trained=found.tokens_trained,
        phases=tuple(_plain(data["phases"])),
        final_loss=found.final_loss,
        goodput=found.goodput.fraction if found.goodput else None,
        warnings=found.warnings,
        loss=found.loss,
        validation_loss=found.validation_loss,
        scores=found.scores,
        validation_sets=found.validation_sets,
        bits_per_byte=found.bits_per_byte,
        score_errors=found.score_errors,
        metrics=found.metrics,
        json=data,
    )
