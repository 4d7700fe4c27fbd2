"""Choosing how to read what the user named."""

import os

from pilothouse.clients.request import Target
from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import NotFoundError, is_bucket, open_storage
from pilothouse.errors import InputError
from pilothouse.status.diagnosis.artifacts import attempts_of, diagnose_folder
from pilothouse.status.diagnosis.plain_logs import diagnose_file, diagnose_files, find_logs
from pilothouse.status.diagnosis.result import Diagnosis
from pilothouse.status.snapshot import looking_up, names_a_release


def diagnose(location: str, target: Target, *, attempt: int | None = None, release: bool = False) -> Diagnosis:
    """A name that is also a path is taken as the path, unless `release` is set."""
    if not location.strip():
        raise InputError("PATH is empty; give a release, a run folder, a gs:// prefix or a log")
    if release or names_a_release(location):
        return _diagnose_release(location, target, attempt)
    return diagnose_path(location, attempt)


def diagnose_path(location: str, attempt: int | None = None) -> Diagnosis:
    """A run folder, a folder of logs or one log, local or in a bucket."""
    path = os.path.expanduser(location)
    if location == "-" or (os.path.exists(path) and not os.path.isdir(path)):
        _refuse_attempt(location, attempt)
        return diagnose_file(location)
    storage = open_storage(location)
    folder = RunFolder(storage)
    if not folder.starts:
        files, runs = find_logs(storage)
        if len(runs) > 1:
            names = ", ".join(storage.url(run) for run in runs[:3])
            raise InputError(f"{storage.location} holds {len(runs)} runs; name one, such as {names}")
        folder = RunFolder(storage.under(runs[0])) if runs else folder
        if not folder.starts:
            _refuse_attempt(location, attempt)
            if files or not is_bucket(location) or storage.location.count("/") < 3:
                return diagnose_files(storage, files)
            try:
                return diagnose_file(storage.location)
            except NotFoundError as error:
                raise InputError(f"there is no log at or under {storage.location}; check the name") from error
    return diagnose_folder(folder, attempts_of(folder), attempt)


def _diagnose_release(name: str, target: Target, attempt: int | None) -> Diagnosis:
    from pilothouse.status.diagnosis.release import diagnose_release

    with looking_up(name, target) as cluster:
        return diagnose_release(cluster, name, attempt)


def _refuse_attempt(location: str, attempt: int | None) -> None:
    if attempt is not None:
        raise InputError(f"--attempt needs a run folder, and {location} is none; leave it out")
