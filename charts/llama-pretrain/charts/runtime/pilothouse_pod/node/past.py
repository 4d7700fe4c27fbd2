"""Resolving the run with what its folders say: the values that it began with, and the size of its data."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path

from pilothouse_pod.checkpoints import attempts, data_position
from pilothouse_pod.checkpoints.resume_point import store_of
from pilothouse_pod.engines.stage_commands import data_folder
from pilothouse_pod.node import changes
from pilothouse_pod.node.pod import Past
from pilothouse_pod.node.timed_subprocess import TimedSubprocess
from pilothouse_pod.records import prepared
from pilothouse_pod.records.artifact_format import FAULT, Failure
from pilothouse_pod.records.exit_codes import LASTING_ERRNOS
from pilothouse_pod.spec.allocation import Allocation, Known
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.resolve import resolve
from pilothouse_pod.spec.run import BEFORE_TRAINING, KEPT, Run


def resolve_with_past(asked: Allocation, release: str) -> tuple[Run, Past]:
    known, past = _read_in_time(asked, release)
    allocation = past.allocation or asked
    run = resolve(dataclasses.replace(allocation, known=known))
    if known.settings is None or run.follows_schedule:  # whose defaults follow from its origin every time
        return run, past
    ours, afresh = (
        settings(run),
        settings(resolve(dataclasses.replace(allocation, known=Known(sequences=known.sequences)))),
    )
    kept = [key for key, source in run.sources.items() if source == KEPT and ours.get(key) != afresh.get(key)]
    return run, dataclasses.replace(past, kept={key: ours[key] for key in kept if key in ours})


def _read_in_time(asked: Allocation, release: str) -> tuple[Known, Past]:
    """If the folders cannot be read, the attempt fails: pods must not guess, and differ."""
    run = resolve(asked)
    if not (run.checkpoint.folder or run.checkpoint.load_from or run.epochs):
        return Known(), Past()
    found: list[tuple[Known, Past]] = []
    errors: list[str] = []
    reader = TimedSubprocess(lambda send: send(_read_patiently(asked, run, release)), found.append, errors.append)
    if not reader.wait(run.resilience.startup_timeout_s):
        reader.abandon()
        return Known(), Past(began=True, hung=True)
    return found[0] if found else (Known(), Past(began=True, failure=_unreadable(errors[0])))


def _read_patiently(asked: Allocation, run: Run, release: str) -> tuple[Known, Past]:
    """A bucket may deny access for a moment, and after many restarts that would be taken for the end."""
    is_restart = int(os.environ.get("PILOTHOUSE_RESTART_ATTEMPT") or 0) and not run.embedded
    deadline = time.monotonic() + (run.resilience.startup_timeout_s / 10 if is_restart else 0)
    while True:
        known, past = _read(asked, run, release)
        if not past.failure or time.monotonic() >= deadline:
            return known, past
        time.sleep(1)


def _read(asked: Allocation, run: Run, release: str) -> tuple[Known, Past]:
    known, past = Known(), Past()
    try:
        if run.checkpoint.folder:
            past = Past(progress=attempts.read_progress(Path(run.checkpoint.folder), release))
        if asked.run.revision:
            trains = os.environ.get("PILOTHOUSE_STAGE") == run.training_stage.name
            allocation = changes.in_force(asked, release, may_change=trains)
            tries_plugin = trains and changes.tries_plugin(allocation, release)
            past = dataclasses.replace(past, allocation=allocation, tries_plugin=tries_plugin)
            run = run if allocation is asked else resolve(allocation)
        with contextlib.suppress(ValueError):  # the checks before the launch report damaged records
            known = _known(run, release)
            past = dataclasses.replace(past, began=known.settings is not None)
            if run.epochs:
                made = prepared.used_by(Path(data_folder(run)), release)
                known = dataclasses.replace(known, sequences=made.sequences if made else 0)
    except OSError as error:
        progress = attempts.Progress() if error.errno in LASTING_ERRNOS else None  # which limits the restarts
        past = Past(began=True, progress=past.progress or progress, failure=_unreadable(str(error)))
    return known, past


def _known(run: Run, release: str) -> Known:
    known = data_position.known_of(run)
    if known.is_foreign and run.phase.name and os.environ.get("PILOTHOUSE_STAGE") in BEFORE_TRAINING:
        return Known()  # the phase before may still be training
    if known.settings is not None or not (run.checkpoint.folder and engine_of(run).checkpoints):
        return known
    # A rollback may have set every checkpoint aside since pod 0 looked.
    ledger = store_of(run).ledger()
    return Known(settings=ledger.settings, origin=ledger.origin) if ledger.release == release and ledger.kept else known


def _unreadable(error: str) -> Failure:
    return Failure(cause="storage_error", kind=FAULT, summary="The run's folders cannot be read.", evidence=error)
