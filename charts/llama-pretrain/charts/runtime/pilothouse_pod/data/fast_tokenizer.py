"""Finds tokenizers 1.0, which is many times faster than the images' release.

transformers cannot work with it, so it is unpacked into a folder that only the workers import from.
"""

import glob
import hashlib
import os
import posixpath
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

from pilothouse_pod.records.log_lines import say
from pilothouse_pod.spec.run import Run

VERSION = "1.0.1"
WORTH_IT_BYTES = 2**23  # of input
# Of its wheels for Linux. The file comes from shared storage or a package index, and its code is run.
_SHA256 = {
    "x86_64": "e2ae2080ccb2cd967f66f89e1912ba88d1da565477c7fd5fd91f2e49e9f4a751",
    "aarch64": "b5a896c9529380632941d275f11039c5ec137f934544d040fd0269019c63a8fa",
}
_PIP_S = 30


def unpack(run: Run, scratch: str) -> str:
    """The folder to import it from, or an empty text if it cannot be had."""
    if sys.platform != "linux" or sys.version_info < (3, 11):
        return ""
    shared = posixpath.dirname(run.artifacts.folder) if run.artifacts.url else ""
    folders = [f"{each}/.tools" for each in (run.finetune.folder, shared) if each]
    wheel = next(filter(None, map(_wheel_in, folders)), None) or _download(scratch)
    if not wheel:
        place = f"{posixpath.dirname(run.artifacts.url)}/.tools" if shared else folders[0]
        say(
            f"warning: pip could not fetch tokenizers {VERSION}, so tokenising takes over ten times as long; "
            f"copy its wheel for {os.uname().machine} to {place}/"
        )
        return ""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(f"{scratch}/unpacked")
    return f"{scratch}/unpacked"


def _wheel_in(folder: str) -> str | None:
    wanted = _SHA256.get(os.uname().machine)
    wheels = glob.glob(f"{glob.escape(folder)}/tokenizers-{VERSION}-*.whl")
    return next((each for each in wheels if hashlib.sha256(Path(each).read_bytes()).hexdigest() == wanted), None)


def _download(folder: str) -> str | None:
    """pip's output is dropped, as the address of an index may hold a password."""
    options = ["--no-deps", "--only-binary=:all:", "--retries=0", "--timeout=10", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "download", *options, f"--dest={folder}", f"tokenizers=={VERSION}"]
    unconstrained = os.environ | {"PIP_CONSTRAINT": ""}  # NVIDIA's images pin their own release
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(command, env=unconstrained, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PIP_S)
    return _wheel_in(folder)
