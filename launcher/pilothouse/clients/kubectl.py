"""kubectl, for what needs a stream into a pod."""

import functools
import shutil
from collections.abc import Sequence

from pilothouse.clients import conda
from pilothouse.clients.request import Target
from pilothouse.paths import tools_folder

PACKAGE = "kubernetes-client=1.34"


@functools.cache
def executable() -> str:
    """The one on PATH, else our own copy, fetched on first use."""
    return shutil.which("kubectl") or str(conda.fetch(PACKAGE, tools_folder() / "kubectl", "kubectl"))


def exec_command(target: Target, pod: str, container: str, words: Sequence[str], *options: str) -> list[str]:
    return [executable(), "exec", *target.flags, *options, pod, "-c", container, "--", *words]
