"""Replacing a release with one of other values, so that the old one can be put back whatever happens."""

import hashlib
import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from pilothouse.clients import helm
from pilothouse.clients.kube import Cluster
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases import control
from pilothouse.text import read_text
from pilothouse_pod.records.whole_file import replacing

Values = dict[str, Any]


def request_of(name: str, target: Target, values: Values) -> Request:
    return Request(name=name, namespace=target.namespace).with_values(values)


def _file(cluster: Cluster, name: str) -> Path:
    server = hashlib.sha256(cluster.server.encode()).hexdigest()[:12]
    return platformdirs.user_state_path("pilothouse") / "replaced" / server / f"{cluster.namespace}.{name}.json"


def remember(cluster: Cluster, name: str, values: Values) -> None:
    """In a file that only this user can read, as the values may hold tokens."""
    file = _file(cluster, name)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(file) as temporary,
            open(temporary, "w", opener=lambda path, how: os.open(path, how, 0o600)) as stream,
        ):
            json.dump(values, stream)
    except OSError as error:
        raise PilothouseError(
            f"nothing was stopped, as the present values cannot be kept in {file.parent}: {error.strerror}; "
            "set XDG_STATE_HOME to a folder that you can write"
        ) from error


def remembered(cluster: Cluster, name: str) -> Values:
    if not (file := _file(cluster, name)).exists():
        raise InputError(
            f"no earlier values of {name} in namespace {cluster.namespace} are kept on this machine; "
            "each attempt's values.yaml in its artifact folder can be given to `pilothouse deploy`"
        )
    try:
        return dict(json.loads(read_text(file, 16 * 2**20)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is damaged; deploy the values.yaml of the run's artifact folder") from error


def forget(cluster: Cluster, name: str) -> None:
    if os.path.exists(file := _file(cluster, name)):
        file.unlink()


def replace(
    cluster: Cluster,
    release: control.Release,
    new: Request,
    timeout_s: float,
    say: Callable[[str], None],
    once_stopped: Callable[[], object] = lambda: None,
) -> None:
    """`remember` comes first. If `once_stopped` raises InputError, the old release goes on."""
    name, target = release.name, release.target
    undo = shlex.join(["pilothouse", "update", name, "--undo", *target.flags])
    paused = control.stop(cluster, release, timeout_s, say)
    try:
        once_stopped()
    except InputError:
        if paused:
            control.set_paused(cluster, name, False)
        raise
    try:
        control.remove(release)
        helm.install(new, target)
    except (PilothouseError, KeyboardInterrupt) as error:
        why = str(error)[:500] or "interrupted"
        raise PilothouseError(f"{name} was stopped, and not installed again ({why}); `{undo}` puts it back") from error
