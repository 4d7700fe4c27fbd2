"""The credentials that the chart kept out of this pod's spec and ConfigMaps."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from pilothouse_pod.node import changes
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.spec.allocation import Allocation
from pilothouse_pod.spec.plugin import PLUGIN_FILE
from pilothouse_pod.spec.recipe import files_of

_CARRIER = "PILOTHOUSE_SECRET_"  # variables that only bring an argument, or a part of a variable, from the Secret


def take_arguments(pod: Pod) -> list[str]:
    """The arguments as the user wrote them; the run has them masked. No child process inherits the carriers."""
    carried = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_CARRIER)}
    return [carried.get(f"{_CARRIER}ARGUMENT_{index}", word) for index, word in enumerate(pod.run.arguments)]


def write_plugin(pod: Pod, in_force: Allocation | None) -> None:
    """One that holds a credential is not in the allocation, and comes from the Secret."""
    text = (in_force or changes.mounted()).plugin
    pod.plugin.write_bytes(text.encode() or (pod.runtime.parent / PLUGIN_FILE).read_bytes())


def redactor_for(pod: Pod, arguments: Sequence[str]) -> Redactor:
    """It knows the credentials in the user's files too, which `set -x` or a dump of the configuration would print."""
    files = set()
    with contextlib.suppress(OSError, KeyError):
        files.add(Path(os.environ["PILOTHOUSE_LAUNCHER"]).read_text(errors="replace"))
        files.update(files_of(json.loads((pod.runtime.parent / "values.json").read_bytes())))
    plugins = [pod.plugin.read_text("utf-8")] if pod.plugin.exists() else []
    return Redactor(os.environ, arguments, pod.run.secret_env, files, plugins)
