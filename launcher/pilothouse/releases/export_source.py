"""The run that `pilothouse export` was given, by its name or folder. A programme stands for one of its phases."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from pilothouse.clients.kube_kinds import JOBSET, dig
from pilothouse.clients.programme_folder import PHASES, open_programme
from pilothouse.clients.request import Request, Target
from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import is_bucket, open_storage
from pilothouse.errors import InputError
from pilothouse.releases import export_release
from pilothouse.releases.driver import Driver
from pilothouse.status.checkpoints import newest_save
from pilothouse.status.jobsets import is_completed
from pilothouse.status.snapshot import NoSuchRun, names_a_release, read_phase_names, read_run
from pilothouse_pod.records.artifact_format import Start
from pilothouse_pod.spec.run import Phase, Run

Say = Callable[[str], None]


@dataclass(frozen=True)
class ExportSource:
    run: Run
    values: Request  # with which a release can export it


def find_source(where: str, target: Target, say: Say) -> ExportSource:
    return _from_release(where, Driver(target, say), say) if names_a_release(where) else _from_folder(where, say)


def _from_release(name: str, driver: Driver, say: Say) -> ExportSource:
    cluster = driver.cluster

    def has_saved(phase: Run) -> bool:
        """Where this machine cannot see the checkpoints, it goes by whether the training has completed."""
        step = newest_save(phase)
        return bool(step) if step is not None else is_completed(cluster.get(JOBSET, phase.name) or {})

    run = read_run(cluster, name)
    if not run and (names := read_phase_names(cluster, name)):
        phases = filter(None, (read_run(cluster, f"{name}-{each}") for each in reversed(names)))
        run = _last_with_checkpoint(name, filter(has_saved, phases), say)
    if not (run and run.phase.name):
        driver.find(name)
        if not run:
            raise NoSuchRun(name, cluster.namespace)
        return ExportSource(run, Request(name="").with_values(driver.values(name)))
    # A phase's length and schedule make sense only in its programme, so it keeps just what an export needs.
    whole = driver.values(run.phase.programme)
    entry = {each["name"]: each for each in whole.get("phases") or ()}.get(run.phase.name, {})
    values = Request(name="").with_values({key: whole[key] for key in whole if key not in ("phases", "training")})
    envs = [each for level in (whole, entry) for each in dig(level, "workload", "envs") or ()]
    values = values.with_values({"workload": (entry.get("workload") or {}) | {"envs": envs, "arguments": None}})
    values = values.with_values({"training": export_release.stored_values(run, {})["training"]})
    return ExportSource(_among(run, read_phase_names(cluster, run.phase.programme)), values)


def _from_folder(location: str, say: Say) -> ExportSource:
    folder = RunFolder.open(location, only_first_pods=True)
    place = folder.location.rstrip("/") if is_bucket(location) else os.path.realpath(os.path.expanduser(location))
    start = _training_start(folder)
    if start:
        is_in_programme = start.run.phase.name and place.endswith(f"/{PHASES}/{start.run.phase.name}")
        return _source(start, place, _phases_in(place.rsplit("/", 2)[0]) if is_in_programme else {})
    phases = _phases_in(place)
    if not phases:
        raise InputError(f"{location} has no record of a training run; give the run's artifact folder, or its name")
    sources = [_source(each, f"{place}/{PHASES}/{name}", phases) for name, each in reversed(phases.items()) if each]
    none = (0,) if is_bucket(place) else (0, None)  # checkpoints on a claim cannot be seen from here
    run = _last_with_checkpoint(location, (each.run for each in sources if newest_save(each.run) not in none), say)
    return next(each for each in sources if each.run is run)


def _source(start: Start, place: str, phases: dict[str, Start | None]) -> ExportSource:
    """`place` is where the run's folder is now. Without `phases`, that is in no programme's folder."""
    run = start.run
    if run.embedded == is_bucket(place):  # a local run in a bucket, or the reverse
        original = run.artifacts.url or run.artifacts.folder
        raise InputError(f"{place} is a copy of a run that wrote to {original}; export from that folder")
    if run.phase.name:
        run = _among(run, list(phases)) if phases else replace(_among(run, []), phase=Phase())
    old, new = (run.phase.folder, place.rsplit("/", 2)[0]) if phases else (run.artifacts.folder, place)
    if run.embedded:
        run, mounts = export_release.moved(run, old, new), {}
    else:
        run = replace(
            run, artifacts=replace(run.artifacts, url=place), phase=replace(run.phase, url=new if phases else "")
        )
        mounts = {"volumes.gcsMounts": export_release.bucket_mounts(run, old, new)}
    return ExportSource(run, Request(name="").with_values(export_release.stored_values(run, start.env) | mounts))


def _training_start(folder: RunFolder) -> Start | None:
    starts = map(folder.start, reversed(folder.starts))
    return next((each for each in starts if each and each.run.training_stage.trains and not each.run.refusals), None)


def _phases_in(programme: str) -> dict[str, Start | None]:
    """In order. One that has not begun to train has no record."""
    found = open_programme(open_storage(programme), only_first_pods=True)
    return {name: _training_start(phase.folder) for name, phase in found.phases.items()} if found else {}


def _last_with_checkpoint(programme: str, last_first: Iterable[Run], say: Say) -> Run:
    run = next(iter(last_first), None)
    if not run:
        raise InputError(f"no phase of {programme} is known to have a checkpoint; wait for a save, or name a phase")
    say(f"{programme} is a programme, and {run.phase.name} is its last phase with a checkpoint.")
    return run


def _among(run: Run, names: Sequence[str]) -> Run:
    """The programme's export is for the phase that is its last now, which a later-added one may have become."""
    phase, folder = run.phase, run.export.folder
    if phase.name in names[-1:]:
        folder = folder or (phase.folder and f"{phase.folder}/export")
    elif phase.name in phase.names[-1:]:
        folder = ""
    return replace(run, phase=replace(phase, names=tuple(names)), export=replace(run.export, folder=folder))
