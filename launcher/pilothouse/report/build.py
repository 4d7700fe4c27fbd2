"""Building a report: reading a run's history from a location, and computing its figures."""

import dataclasses
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pilothouse.clients.programme_folder import ProgrammeFolder, open_folder
from pilothouse.clients.request import Request
from pilothouse.clients.storage import Storage, is_bucket, open_storage
from pilothouse.errors import InputError
from pilothouse.logs.files import is_log_file
from pilothouse.logs.phases import standings_of
from pilothouse.planning.cost.published import published_for
from pilothouse.report.events import Changes, changes
from pilothouse.report.from_folder import read_folder
from pilothouse.report.from_log import read_logs
from pilothouse.report.goodput import goodput_of, kept_steps
from pilothouse.report.history import Attempt, History, by_settings
from pilothouse.report.model import RunReport
from pilothouse.report.programme import join
from pilothouse.report.steady import Steady, steady_state
from pilothouse.report.trace import Steps
from pilothouse.values.rendering import render
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.throughput import WARM_UP_STEPS, Speed, speed

_LOG_NAME = re.compile(
    r".*(\.(log|txt|out|err)|dllogger\.json|downloaded-logs.*\.(json|csv)|_S\d+\.json)(\.\d+)?(\.gz)?", re.IGNORECASE
)


def report_for(location: str, run: Run | None = None, *, with_pods: bool = False, last_pause: float = 0.0) -> RunReport:
    """The report on the folder of a run or a programme, a log, or a folder of logs; local or gs://. "-" is stdin.

    `run` says what a plain log is a log of; for a run folder it replaces the recorded settings. `with_pods` also
    reads the pods' names and nodes; of a large run, at most those of the newest attempt. `last_pause` is the
    cluster's record, by which a run that is still paused is known.
    """
    found = _read(str(location), run, with_pods, last_pause)
    if isinstance(found, History):
        return summarise(found, run)
    if run:
        raise InputError(
            f"{location} is a programme, whose phases each have their own settings; "
            "leave out --recipe and --set, or name one folder in its phases/"
        )
    return found


def reports_for(locations: Sequence[str], run: Run | None = None) -> list[RunReport]:
    """Several reports, read in parallel. Here `run` describes only the plain logs."""
    with ThreadPoolExecutor(4) as pool:
        histories = list(pool.map(lambda location: _read(location, run, False, 0.0), locations))
    return [summarise(each, run if each.plain else None) if isinstance(each, History) else each for each in histories]


def described_run(request: Request) -> Run:
    """The run that a request describes, though it may lack what only a deployment needs."""
    request = request.with_set("checks.layout=false")
    try:
        return render(request).run
    except InputError as refusal:
        try:
            return render(request.with_set("artifacts.bucket=unused", "training.data.allowMock=true")).run
        except InputError:
            raise refusal from None


def summarise(history: History, given: Run | None = None) -> RunReport:
    attempts, kept = history.attempts, kept_steps(history.attempts)
    steps = _final_steps(attempts, kept)
    warnings = list(history.warnings)
    steady, measured = _measure(attempts, kept, warnings)
    if history.plain and len(steps) == 1 and steps.numbers[0] > WARM_UP_STEPS:
        steady, measured = steady_state([steps], [1], warm=True), list(attempts)
        if steady:
            warnings.append("the figures come from a single step, which would be slow if the run had just resumed")
    run = given or (measured[-1].run if measured else None) or history.run
    batch = next((attempt.batch for attempt in reversed(measured) if attempt.batch), None)
    if run:
        run = _with_logged_sizes(run, history, batch, warnings)
    figures = speed(run, [steady.median_s]) if steady else Speed()
    warnings += _caveats(run, figures, bool(steps))
    return RunReport(
        history=history,
        run=run,
        steps=steps,
        steady=steady,
        measured_from=min((max(a.steps.numbers[0], a.batch_since) for a in measured if a.steps), default=0),
        speed=figures,
        published=published_for(run) if run else None,
        goodput=goodput_of(attempts),
        warnings=tuple(warnings),
    )


def _final_steps(attempts: Sequence[Attempt], kept: list[int]) -> Steps:
    """The steps that no later attempt did again."""
    if len(attempts) == 1:
        return attempts[0].steps  # a copy would double a long log's memory
    steps = Steps()
    for attempt, count in zip(attempts, kept, strict=True):
        steps.extend(attempt.steps[:count])
    return steps


def _measure(attempts: Sequence[Attempt], kept: list[int], warnings: list[str]) -> tuple[Steady | None, list[Attempt]]:
    """A resumed run may have other settings. The figures are those of the newest settings that got past warm-up."""
    groups = by_settings(attempts)
    for chosen in reversed(groups):
        series = [attempts[index].steps for index in chosen]
        since = max(attempts[index].batch_since for index in chosen)
        steady = steady_state(series, [kept[index] for index in chosen], since=since)
        if not steady:  # steps that were done again count only until their repetition is past its own warm-up
            steady = steady_state(series, [len(steps) for steps in series], since=since)
        if not steady:
            continue
        if since:
            warnings.append(f"the global batch size changed; the figures are those from step {since:,} on")
        if len(groups) > 1:
            changed: Changes = {}
            for _, each in changes(attempts):
                changed |= each
            numbers = ", ".join(str(index + 1) for index in chosen)
            warnings.append(
                f"the settings changed between attempts ({', '.join(changed)}); "
                f"the figures are those of attempt {numbers}"
            )
        return steady, [attempts[index] for index in chosen]
    return None, []


def _with_logged_sizes(run: Run, history: History, batch: int | None, warnings: list[str]) -> Run:
    sizes = {
        "global_batch_size": ("global batch size", batch),
        "sequence_length": ("sequence length", history.sequence_length),
        "gpus": ("number of GPUs", history.gpus),
    }
    hint = "" if history.gpus else "; if the GPU count differs too, add --set workload.gpus=N"
    for name, (title, logged) in sizes.items():
        given = getattr(run, name)
        if logged and logged != given:
            if given:
                warnings.append(f"the log's {title}, {logged}, is used in place of {given}{hint}")
            run = dataclasses.replace(run, **{name: logged})  # type: ignore[arg-type]
    return run


def _caveats(run: Run | None, figures: Speed, has_steps: bool) -> list[str]:
    if figures.step_time_s is None:
        return ["the run has no timed step after its warm-up, so there are no speed figures"] if has_steps else []
    if run and run.task == "dpo":  # whose pairs differ in length, so it has only a step time
        return []
    if figures.tokens_per_s_per_gpu is None:
        return ["throughput needs the batch size, the sequence length and the GPU count; give them with --recipe"]
    caveats = []
    if figures.mfu and figures.mfu > 1:
        caveats.append("the figures exceed the GPU's peak, so the settings cannot be those of this log")
    if run and run.embedded and figures.mfu:
        caveats.append(f"the pods ran on one machine, and the peak and published figures are {run.platform.gpu_name}'s")
    return caveats


def _programme_report(programme: ProgrammeFolder, with_pods: bool, last_pause: float) -> RunReport:
    def report(name: str) -> RunReport:
        folder = programme.phases[name].folder
        return summarise(read_folder(folder, time.time(), with_pods=with_pods, last_pause=last_pause))

    begun = [name for name, phase in programme.phases.items() if phase.folder.starts]
    with ThreadPoolExecutor(4 if programme.storage.remote else 1) as pool:
        reports = dict(zip(begun, pool.map(report, begun), strict=True))
    return join(programme, reports, standings_of(programme))


def _read(location: str, run: Run | None, with_pods: bool, last_pause: float) -> History | RunReport:
    """A programme has no one history, and gives its report."""
    if is_log_file(location):
        return read_logs(location, [location], run)
    storage = open_storage(location)
    folder = open_folder(storage)
    if isinstance(folder, ProgrammeFolder):
        return _programme_report(folder, with_pods, last_pause)
    if folder.starts:
        return read_folder(folder, time.time(), with_pods=with_pods, last_pause=last_pause)
    folders, files = storage.children()
    if is_bucket(location) and not folders and not files:
        if _is_object(storage):
            return read_logs(storage.location, [storage.location], run)
        raise InputError(f"there is nothing at {storage.location}; a run writes there once its first pod has started")
    logs = [storage.url(entry.path) for entry in files if _LOG_NAME.fullmatch(entry.path)]
    history = read_logs(storage.location, logs, run)
    if history.attempts:
        return history
    raise InputError(
        f"{storage.location} holds no run (pods/) and no log with training steps; "
        "`pilothouse artifacts` lists the runs under a folder"
    )


def _is_object(storage: Storage) -> bool:
    parent, _, name = storage.location.rpartition("/")
    return parent != "gs:/" and any(entry.path == name for entry in open_storage(parent).children()[1])
