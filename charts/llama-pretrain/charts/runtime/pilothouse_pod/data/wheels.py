"""Pinned wheels that the images lack. They come from shared storage or a package index, and their code is run."""

import glob
import hashlib
import os
import posixpath
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pilothouse_pod.spec.run import Run


def tool_folders(run: Run) -> list[str]:
    """Where a user may put them, on a cluster with no package index."""
    shared = posixpath.dirname(run.phase.folder or run.artifacts.folder) if run.artifacts.url else ""
    return [f"{each}/.tools" for each in (run.finetune.folder, shared) if each]


def find(folders: Iterable[str], pin: str, sha256: str | None) -> str | None:
    """`pin` is NAME==VERSION."""
    wheels = (each for folder in folders for each in glob.glob(f"{glob.escape(folder)}/{pin.replace('==', '-')}-*.whl"))
    return next((each for each in wheels if hashlib.sha256(Path(each).read_bytes()).hexdigest() == sha256), None)


def download(folder: str, pins: Iterable[str], timeout_s: float, retries: int = 0) -> None:
    """pip's output is dropped, as the address of an index may hold a password."""
    options = ["--no-deps", "--only-binary=:all:", "--timeout=10", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "download", *options, f"--retries={retries}", f"--dest={folder}", *pins]
    unconstrained = os.environ | {"PIP_CONSTRAINT": ""}  # NVIDIA's images pin their own releases
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(command, env=unconstrained, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s)
