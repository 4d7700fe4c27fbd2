"""What we share with kubectl: its rules for choosing a cluster and a user, and `kubectl exec` into a pod."""

import functools
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse.clients import conda
from pilothouse.clients.request import Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.paths import tools_folder
from pilothouse.text import at_home, read_text
from pilothouse.yaml_files import parse_yaml

KUBECTL_PACKAGE = "kubernetes-client=1.34"
MAX_BYTES = 16 * 2**20
_HOW_TO_GET_ONE = "run `gcloud container clusters get-credentials CLUSTER --location LOCATION`, or pass --kubeconfig"
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


@dataclass(frozen=True, kw_only=True)
class KubeContext:
    """One context of the kubeconfig, with its cluster and user."""

    name: str
    namespace: str
    cluster: dict[str, Any]
    user: dict[str, Any]

    def as_kubeconfig(self) -> dict[str, Any]:
        return {
            "current-context": self.name,
            "contexts": [{"name": self.name, "context": {"cluster": "cluster", "user": "user"}}],
            "clusters": [{"name": "cluster", "cluster": self.cluster}],
            "users": [{"name": "user", "user": self.user}],
        }


def choose(target: Target) -> KubeContext:
    files = [(path, _read(path)) for path in _paths(target)]
    source = ", ".join(str(path) for path, _ in files)
    contexts, clusters, users = (_section(files, word) for word in ("context", "cluster", "user"))
    current = (str(config["current-context"]) for _, config in files if config.get("current-context"))
    name = target.context or next(current, "")
    if not contexts:
        raise PilothouseError(f"the kubeconfig {source} names no cluster; {_HOW_TO_GET_ONE}")
    if name not in contexts:
        problem = f"no context {name!r}" if name else "no current context"
        raise InputError(f"the kubeconfig {source} has {problem}; pass --context with one of {', '.join(contexts)}")
    context = contexts[name]
    cluster, user = clusters.get(str(context.get("cluster")), {}), users.get(str(context.get("user")), {})
    server = cluster.get("server")
    if not server or not isinstance(server, str):
        raise InputError(f"context {name!r} in {source} has no server; {_HOW_TO_GET_ONE}")
    if isinstance(user.get("auth-provider"), dict) and user["auth-provider"].get("name") == "gcp":
        raise InputError(
            f"context {name!r} uses the gcp auth provider, which Helm no longer has; "
            f"install gke-gcloud-auth-plugin, then {_HOW_TO_GET_ONE}"
        )
    return KubeContext(
        name=name,
        namespace=target.namespace or str(context.get("namespace") or "default"),
        cluster={**cluster, "server": server if "://" in server else f"https://{server}"},
        user=user,
    )


def _paths(target: Target) -> list[Path]:
    if target.kubeconfig:
        return [at_home(target.kubeconfig)]
    listed = os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [os.path.expanduser(path) for path in listed.split(os.pathsep) if path]
    found = [Path(path) for path in paths if os.path.exists(path)]
    if not found:
        raise PilothouseError(f"no kubeconfig at {listed}; {_HOW_TO_GET_ONE}")
    return found


def _read(path: Path) -> dict[str, Any]:
    config = parse_yaml(read_text(path, MAX_BYTES), str(path)) or {}
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a kubeconfig; {_HOW_TO_GET_ONE}")
    return config


def _section(files: list[tuple[Path, dict[str, Any]]], word: str) -> dict[str, dict[str, Any]]:
    """Entries by name. The first file to use a name wins, and paths are relative to that file."""
    merged: dict[str, dict[str, Any]] = {}
    for path, config in files:
        entries = config.get(f"{word}s") or []
        if not isinstance(entries, list) or not all(
            isinstance(entry, dict) and isinstance(entry.get(word) or {}, dict) for entry in entries
        ):
            rule = f"`{word}s` must be a list of `name` and `{word}`"
            raise InputError(f"{path} is not a kubeconfig: {rule}; {_HOW_TO_GET_ONE}")
        for entry in entries:
            body = {key: value for key, value in (entry.get(word) or {}).items() if value not in (None, "")}
            for key in body.keys() & _PATH_KEYS:
                body[key] = str(path.absolute().parent / str(body[key]))
            plugin = body.get("exec")
            if isinstance(plugin, dict) and os.sep in str(plugin.get("command")):
                body["exec"] = {**plugin, "command": str(path.absolute().parent / str(plugin["command"]))}
            merged.setdefault(str(entry.get("name")), body)
    return merged


@functools.cache
def executable() -> str:
    """The kubectl on PATH, else our own copy, fetched on first use."""
    return shutil.which("kubectl") or str(conda.fetch(KUBECTL_PACKAGE, tools_folder() / "kubectl", "kubectl"))


def exec_command(target: Target, pod: str, container: str, words: Sequence[str], *options: str) -> list[str]:
    return [executable(), "exec", *target.flags, *options, pod, "-c", container, "--", *words]
