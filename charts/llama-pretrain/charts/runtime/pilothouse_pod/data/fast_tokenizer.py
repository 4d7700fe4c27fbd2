"""Finds tokenizers 1.0, which is many times faster than the images' release.

transformers cannot work with it, so it is unpacked into a folder that only the workers import from.
"""

import os
import posixpath
import sys
import zipfile

from pilothouse_pod.data import wheels
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.spec.run import Run

VERSION = "1.0.1"
WORTH_IT_BYTES = 2**23  # of input
# Of its wheels for Linux.
_SHA256 = {
    "x86_64": "e2ae2080ccb2cd967f66f89e1912ba88d1da565477c7fd5fd91f2e49e9f4a751",
    "aarch64": "b5a896c9529380632941d275f11039c5ec137f934544d040fd0269019c63a8fa",
}
_PIN, _PIP_S = f"tokenizers=={VERSION}", 30


def unpack(run: Run, scratch: str) -> str:
    """The folder to import it from, or an empty text if it cannot be had."""
    if sys.platform != "linux" or sys.version_info < (3, 11):
        return ""
    folders = wheels.tool_folders(run)
    wheel = wheels.find(folders, _PIN, _SHA256.get(os.uname().machine)) or _download(scratch)
    if not wheel:
        place = f"{posixpath.dirname(run.artifacts.url)}/.tools" if run.artifacts.url else folders[0]
        say(
            f"warning: pip could not fetch tokenizers {VERSION}, so tokenising takes over ten times as long; "
            f"copy its wheel for {os.uname().machine} to {place}/"
        )
        return ""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(f"{scratch}/unpacked")
    return f"{scratch}/unpacked"


def _download(folder: str) -> str | None:
    wheels.download(folder, [_PIN], _PIP_S)
    return wheels.find([folder], _PIN, _SHA256.get(os.uname().machine))
