"""Diagnosing what the user named: a release, a run folder, or logs that any launcher wrote."""

import re
from concurrent.futures import ThreadPoolExecutor

from pilothouse.clients.programme_folder import ProgrammeFolder, check_phase, open_folder
from pilothouse.clients.request import Target
from pilothouse.clients.run_folder import RunFolder, attempts_of
from pilothouse.clients.storage import PARALLEL, NotFoundError, Storage, is_bucket, open_storage
from pilothouse.errors import InputError, PilothouseError
from pilothouse.logs.files import is_log_file, read_chunks
from pilothouse.status.diagnosis.artifacts import diagnose_folder
from pilothouse.status.diagnosis.blame import judge
from pilothouse.status.diagnosis.pod_logs import ScannedLog, logs_in
from pilothouse.status.diagnosis.programme import diagnose_programme, diagnose_programme_folder
from pilothouse.status.diagnosis.result import Diagnosis, in_natural_order
from pilothouse.status.snapshot import looking_up, names_a_release, read_phase_chains

MAX_FILES = 10_000
MAX_FOLDERS = 5_000
MAX_DEPTH = 6
_NOT_A_LOG = re.compile(
    r"\.(?:py[ci]?|sh|md|ya?ml|toml|html|png|svg|pt|pth|ckpt|distcp|safetensors|bin|idx|npy|pkl|pickle|nsys-rep|sqlite|so)$"
    r"|(?:^|/)(?:\.|events\.out\.)",
    re.IGNORECASE,
)
_NO_LOGS_INSIDE = re.compile(r"(?:^|/)(?:\.[^/]*|iter_\d+|__pycache__|__MACOSX|node_modules)$")


def diagnose(
    location: str, target: Target, *, attempt: int | None = None, release: bool = False, phase: str = ""
) -> Diagnosis:
    """A name that is also a path is taken as the path, unless `release` is set."""
    if not location.strip():
        raise InputError("PATH is empty; give a release, a run folder, a gs:// prefix or a log")
    if release or names_a_release(location):
        from pilothouse.status.diagnosis.release import diagnose_release

        with looking_up(location, target) as cluster:
            if read_phase_chains(cluster, location):
                return diagnose_programme(cluster, location, phase, attempt)
            check_phase(phase, location, ())
            return diagnose_release(cluster, location, attempt)
    return diagnose_path(location, attempt, phase)


def diagnose_path(location: str, attempt: int | None = None, phase: str = "") -> Diagnosis:
    """The folder of a run or a programme, a folder of logs or one log, local or in a bucket."""
    if is_log_file(location):
        check_phase(phase, location, ())
        _refuse_attempt(location, attempt)
        return _diagnose_file(location)
    storage = open_storage(location)
    folder = open_folder(storage)
    if isinstance(folder, ProgrammeFolder):
        return diagnose_programme_folder(folder, phase, attempt)
    check_phase(phase, location, ())
    files: list[str] = []
    if not folder.starts:
        files, runs = _find_logs(storage)
        if len(runs) > 1:
            names = ", ".join(storage.url(run) for run in runs[:3])
            raise InputError(f"{storage.location} holds {len(runs)} runs; name one, such as {names}")
        if runs:
            folder = RunFolder(storage.under(runs[0]))
    if folder.starts:
        return diagnose_folder(folder, attempts_of(folder), attempt)
    _refuse_attempt(location, attempt)
    may_be_one_object = is_bucket(location) and storage.location.count("/") >= 3
    if files or not may_be_one_object:
        return _diagnose_files(storage, files)
    try:
        return _diagnose_file(storage.location)
    except NotFoundError as error:
        raise InputError(f"there is no log at or under {storage.location}; check the name") from error


def _refuse_attempt(location: str, attempt: int | None) -> None:
    if attempt is not None:
        raise InputError(f"--attempt needs a run folder, and {location} is not one; leave it out")


def _diagnose_file(path: str) -> Diagnosis:
    notes: list[str] = []
    logs = logs_in(read_chunks(path, notes.append), path)
    if not logs:
        raise InputError(f"{path} is empty; give a log that holds the run's output")
    return judge(logs).noting(*notes)


def _diagnose_files(storage: Storage, paths: list[str]) -> Diagnosis:
    notes: list[str] = []

    def read(url: str) -> list[ScannedLog]:
        try:
            return logs_in(read_chunks(url, notes.append), url)
        except PilothouseError as error:
            notes.append(f"left out: {error}")
            return []

    logs = []
    with ThreadPoolExecutor(PARALLEL if storage.remote else 1) as pool:
        for found in pool.map(read, map(storage.url, paths)):
            logs += found
    if not logs:
        reason = f" ({min(notes)})" if notes else ""
        raise InputError(
            f"{storage.location} holds no readable log{reason}; give a run folder or a folder of text logs"
        )
    return judge(logs).noting(*sorted(notes))


def _find_logs(storage: Storage) -> tuple[list[str], list[str]]:
    """The files that may be logs, and the folders that look like run folders."""
    files, runs = [], []
    pending, visited = [""], 0
    while pending:
        folder = pending.pop()
        folders, entries = storage.children(folder)
        if folder and f"{folder}/pods" in folders and _is_run(storage, folder):
            runs.append(folder)
            continue
        files += [entry.path for entry in entries if entry.size and not _NOT_A_LOG.search(entry.path)]
        inner = [name for name in folders if not _NO_LOGS_INSIDE.search(name)]
        pending += inner
        visited += len(inner)
        if len(files) > MAX_FILES or visited > MAX_FOLDERS or any(name.count("/") >= MAX_DEPTH for name in inner):
            raise InputError(
                f"{storage.location} exceeds the limit of {MAX_FILES:,} files in {MAX_FOLDERS:,} folders, "
                f"{MAX_DEPTH} deep; give the folder of one run's logs"
            )
    return sorted(files, key=in_natural_order), sorted(runs)


def _is_run(storage: Storage, folder: str) -> bool:
    return any(re.search(r"/[a-z]+-\d{4,}$", name) for name in storage.children(f"{folder}/pods")[0])
