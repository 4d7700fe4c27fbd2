"""A release's values from before its last update or rollback, kept on this machine for `update --undo`."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from pilothouse.clients.kube import Cluster
from pilothouse.errors import InputError, PilothouseError
from pilothouse.text import read_text
from pilothouse_pod.records.whole_file import replacing

_MAX_BYTES = 16 * 2**20


def save(cluster: Cluster, name: str, values: dict[str, Any]) -> None:
    """Only this user can read the file, as the values may hold tokens."""
    file = _file(cluster, name)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(file) as temporary,
            open(temporary, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream,
        ):
            json.dump(values, stream)
    except OSError as error:
        raise PilothouseError(
            f"nothing was stopped, because the current values cannot be saved in {file.parent}: {error.strerror}; "
            "set XDG_STATE_HOME to a folder that you can write"
        ) from error


def load(cluster: Cluster, name: str) -> dict[str, Any]:
    file = _file(cluster, name)
    if not file.exists():
        raise InputError(
            f"this machine has no earlier values of {name} in namespace {cluster.namespace}; "
            "give `pilothouse deploy` the values.yaml of an earlier attempt, from the run's artifact folder"
        )
    try:
        return dict(json.loads(read_text(file, _MAX_BYTES)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is damaged; deploy the values.yaml of the run's artifact folder") from error


def delete(cluster: Cluster, name: str) -> None:
    file = _file(cluster, name)
    if os.path.exists(file):
        file.unlink()


def _file(cluster: Cluster, name: str) -> Path:
    server = hashlib.sha256(cluster.server.encode()).hexdigest()[:12]
    return platformdirs.user_state_path("pilothouse") / "replaced" / server / f"{cluster.namespace}.{name}.json"
