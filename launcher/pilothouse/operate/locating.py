"""RUN is a release's name, a folder or a gs:// prefix."""

import contextlib
import os
from collections.abc import Iterator

from pilothouse.clients.kube import Cluster, Unreachable, connect
from pilothouse.clients.request import Target
from pilothouse.clients.storage import is_bucket
from pilothouse.errors import InputError, PilothouseError
from pilothouse.operate.snapshot import NoSuchRun, artifacts_of, is_name, read_jobset


def names_a_release(run: str) -> bool:
    """A name that is also a path is taken as the path."""
    return is_name(run) and not os.path.lexists(run)


@contextlib.contextmanager
def looking_up(name: str, target: Target) -> Iterator[Cluster]:
    """Its errors allow that the name may be a mistyped folder."""
    no_path = "" if os.path.lexists(name) else f"{name} is no file or folder here, and "
    try:
        cluster = connect(target)
    except Unreachable:
        raise
    except PilothouseError as error:
        raise InputError(f"{no_path}a release cannot be looked up: {error}") from error
    try:
        yield cluster
    except NoSuchRun as error:
        raise InputError(f"{no_path}{error}. For a deleted run, give its gs:// folder") from error


def location_of(run: str, target: Target) -> str:
    """A release's artifact folder. Anything else stands for itself."""
    if not names_a_release(run):
        return run
    with looking_up(run, target) as cluster:
        folder = artifacts_of(read_jobset(cluster, run))
    if not is_bucket(folder):
        where = f"writes to {folder}, which is in no bucket; name that folder where it is mounted"
        piped = f"`pilothouse logs {run} | pilothouse report -` reads its log"
        raise InputError(f"{run} {where if folder else 'has no artifact folder; deploy with --bucket'}. {piped}")
    return folder
