"""Finding the runs under a prefix, and their files, without listing their checkpoints."""

import fnmatch
import itertools
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pilothouse.clients.programme_folder import PHASES, ProgrammeFolder, open_folder, open_programme
from pilothouse.clients.run_folder import PODS, RunFolder, attempts_of
from pilothouse.clients.storage import PARALLEL, Storage, StoredFile, is_bucket, open_storage
from pilothouse.errors import PilothouseError
from pilothouse.logs.outcomes import SUCCEEDED, ending_of, status_of
from pilothouse.logs.phases import current_of, programme_status, standings_of
from pilothouse.status.diagnosis.result import in_natural_order
from pilothouse_pod.records import scores
from pilothouse_pod.records.artifact_format import timestamp
from pilothouse_pod.records.curve_points import TENSORBOARD
from pilothouse_pod.records.profile_requests import PROFILES
from pilothouse_pod.spec.run import BEFORE_TRAINING, BESIDE_TRAINING
from pilothouse_pod.telemetry.throughput import describe

MAX_DEPTH = 4  # how many folders down a run may lie
MAX_FOLDERS = 5000  # how many are looked into
_NO_RUNS_INSIDE = ("checkpoints", "finetune", "data-index", "iter_*", ".*")


@dataclass(frozen=True, kw_only=True)
class ListedRun:
    location: str
    status: str  # as in a report, or "unreadable"
    name: str = ""
    description: str = ""
    attempts: int = 0
    started_at: str = ""  # of its newest attempt
    files: int = 0  # under pods/
    bytes: int = 0
    phases: tuple[str, ...] = ()  # of a programme


def find_runs(storage: Storage, warnings: list[str]) -> list[str]:
    """The folders that have a pods/ folder, and those of programmes; [""] if the storage itself is one."""
    runs: list[str] = []
    level, budget = [""], MAX_FOLDERS

    def inside(folder: str) -> list[str] | None:
        """None for a run."""
        try:
            children = storage.children(folder)[0]
            names = set(map(_name, children))
            is_run = PODS in names or (PHASES in names and open_programme(storage.under(folder), only_first_pods=True))
            return None if is_run else children
        except PilothouseError as error:
            if not folder:
                raise
            warnings.append(str(error))
            return []

    with ThreadPoolExecutor(PARALLEL) as pool:
        for _ in range(MAX_DEPTH + 1):
            if len(level) > budget:
                warnings.append(f"the search stopped after {MAX_FOLDERS:,} folders; give a longer prefix")
                level = level[:budget]
            budget -= len(level)
            deeper = []
            for folder, children in zip(level, pool.map(inside, level), strict=True):
                if children is None:
                    runs.append(folder)
                else:
                    deeper += [child for child in children if not _matches(child, _NO_RUNS_INSIDE)]
            level = deeper
    return sorted(runs)


def runs_at(location: str, warnings: list[str]) -> list[str]:
    """The runs under a sweep's folder. Any other location, such as a run or a log, is returned as it is."""
    if not _is_folder(location):
        return [location]
    storage = open_storage(location)
    runs = sorted(filter(None, find_runs(storage, warnings)), key=in_natural_order)
    return [storage.url(run) for run in runs] or [location]


def phases_at(location: str) -> list[str]:
    """The folders of the phases that have begun. Empty if that is no programme."""
    programme = open_programme(open_storage(location), only_first_pods=True) if _is_folder(location) else None
    return [phase.folder.location for phase in programme.phases.values() if phase.folder.starts] if programme else []


def _is_folder(location: str) -> bool:
    return is_bucket(location) or os.path.isdir(os.path.expanduser(location))


def list_runs(storage: Storage, folders: Sequence[str], warnings: list[str]) -> list[ListedRun]:
    """Newest first. No log is read."""

    def listed(folder: str) -> ListedRun | None:
        try:
            found = open_folder(storage.under(folder))
            return _listed(found, warnings) if isinstance(found, RunFolder) else _listed_programme(found, warnings)
        except PilothouseError as error:
            warnings.append(str(error))
            return ListedRun(location=storage.url(folder), status="unreadable")

    with ThreadPoolExecutor(PARALLEL) as pool:
        return sorted(filter(None, pool.map(listed, folders)), key=lambda run: run.started_at, reverse=True)


def files_of(storage: Storage, runs: Sequence[str], *, everything: bool, only: Sequence[str]) -> list[StoredFile]:
    """The runs' summaries, pods/, events, traces and scores, or with `everything` all that is under the prefix."""

    def records(run: str) -> list[StoredFile]:
        folders, files = storage.children(run)
        phases = [phase for folder in folders if _name(folder) == PHASES for phase in storage.children(folder)[0]]
        files += storage.walk_wide(f"{run}/{PODS}".lstrip("/"))
        files += [
            file for folder in folders if _name(folder) in (TENSORBOARD, PROFILES) for file in storage.walk(folder)
        ]
        files += [file for folder in folders if _name(folder) == scores.FOLDER for file in storage.children(folder)[1]]
        return [*files, *itertools.chain.from_iterable(map(records, phases))]

    if everything:
        entries = storage.walk()
    else:
        with ThreadPoolExecutor(PARALLEL) as pool:
            entries = list(itertools.chain.from_iterable(pool.map(records, runs)))
    return [entry for entry in entries if not only or _matches(entry.path, only)]


def _listed(folder: RunFolder, warnings: list[str]) -> ListedRun | None:
    attempts = attempts_of(folder)
    if not attempts:
        return None
    newest = attempts[-1]
    start, ending = folder.first_start(newest), ending_of(folder, newest, newest=True)
    sizes = [entry.size for pod in folder.starts for entry in folder.files(pod).values()]
    warnings += folder.warnings
    stage, planned = newest[0].stage, start.run.stages if start else ()
    is_last_stage = stage not in BEFORE_TRAINING and (not planned or stage == planned[-1].name)
    uncounted = BESIDE_TRAINING if any(each.trains for each in planned) else BEFORE_TRAINING
    return ListedRun(
        location=folder.location,
        status=status_of(ending, is_last_stage=is_last_stage, now=time.time()),
        name=start.run.name if start else "",
        description=describe(start.run) if start else "",
        attempts=sum(pods[0].stage not in uncounted for pods in attempts),
        started_at=timestamp(min(newest).started_at),
        files=len(sizes),
        bytes=sum(sizes),
    )


def _listed_programme(programme: ProgrammeFolder, warnings: list[str]) -> ListedRun:
    standings = standings_of(programme)
    status, current = programme_status(standings), current_of(standings)
    begun = [each for each in (_listed(phase.folder, warnings) for phase in programme.phases.values()) if each]
    marked = [f"[{name}]" if name == current and status != SUCCEEDED else name for name in standings]
    return ListedRun(
        location=programme.storage.location,
        status=status,
        name=programme.name,
        description=f"programme of {', '.join(marked)}",
        attempts=sum(each.attempts for each in begun),
        started_at=max(each.started_at for each in begun),
        files=sum(each.files for each in begun),
        bytes=sum(each.bytes for each in begun),
        phases=tuple(standings),
    )


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _matches(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(_name(path), pattern) for pattern in patterns)
