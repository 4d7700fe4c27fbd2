"""The Megatron-Bridge that local runs train with: where it is, and installing it.

It has a folder of its own, because its wheels ask for GPU-only packages and so cannot be installed in the usual way.
A second folder has the newer release, which goes before the first on the path of the runs that need it.
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from pilothouse.errors import InputError, PilothouseError
from pilothouse.paths import CHECKOUT, tools_folder

PINS = Path(__file__).with_name("bridge-requirements.txt")
NEWER_PINS = PINS.with_name("newer-bridge-requirements.txt")
COMMAND = "pilothouse install-bridge"
# These go into Pilothouse's own environment, with all that they need. A torch that is there already is kept.
_TORCH = "torch>=2.13,<2.14"
_BESIDE_TORCH = ("transformers>=5.8.1,<5.9", "peft", "protobuf>=6.31.1")


def folder() -> Path:
    return _folder_of(PINS)


def _folder_of(pins: Path) -> Path:
    """Outside a checkout, several releases of Pilothouse and of Python share one cache."""
    name = pins.name.removesuffix("-requirements.txt")
    if CHECKOUT:
        return tools_folder() / name
    return tools_folder() / f"{name}-{sys.implementation.cache_tag}-{hashlib.sha256(pins.read_bytes()).hexdigest()[:8]}"


def folders(*, newer: bool) -> list[Path]:
    """In their order on the path."""
    return [_folder_of(NEWER_PINS), folder()] if newer else [folder()]


def is_installed(*, newer: bool = False) -> bool:
    return all((each / ".complete").exists() for each in folders(newer=newer))


def is_in(folders: Iterable[str]) -> bool:
    return any(os.path.isdir(os.path.join(each, "megatron", "bridge")) for each in folders if each)


def require(*, newer: bool = False) -> None:
    """The library may also be in this environment already, as it is in NVIDIA's image."""
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if not (is_installed(newer=newer) or is_in(sys.path)):
        missing = ["the newer Megatron-Bridge" if is_installed() else "Megatron-Bridge"]
    if missing:
        raise InputError(f"the bridge engine needs {' and '.join(missing)} on this machine; run `{COMMAND}` once")


def install() -> Path:
    """pip prints its progress on standard error."""
    if sys.platform != "linux":
        raise InputError(f"Megatron Core is built only for Linux, and this is {sys.platform}; use a Linux container")
    tested = ["--constraint", str(CHECKOUT / "constraints.txt")] if CHECKOUT else []
    _pip_install(*tested, *_BESIDE_TORCH, *(() if importlib.util.find_spec("torch") else (_TORCH,)))
    for target, pins in ((folder(), PINS), (_folder_of(NEWER_PINS), NEWER_PINS)):
        _install_into(target, pins)
    return folder()


def _install_into(target: Path, pins: Path) -> None:
    import filelock

    complete = target / ".complete"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(target.parent / ".lock"):
            if not complete.exists() or (CHECKOUT and complete.stat().st_mtime < pins.stat().st_mtime):
                draft = target.with_name(f"{target.name}.part")
                shutil.rmtree(draft, ignore_errors=True)
                _pip_install("--no-deps", "--ignore-requires-python", f"--target={draft}", f"--requirement={pins}")
                (draft / ".complete").touch()
                shutil.rmtree(target, ignore_errors=True)
                draft.rename(target)
    except OSError as error:
        raise PilothouseError(f"cannot write {target}: {error.strerror}; make room, or set XDG_CACHE_HOME") from error


def _pip_install(*arguments: str) -> None:
    if not importlib.util.find_spec("pip"):
        raise InputError(f"this Python has no pip; run `{sys.executable} -m ensurepip`, and then `{COMMAND}` again")
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]
    if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2).returncode:
        raise PilothouseError(f"pip could not install Megatron-Bridge, and says why above; then run `{COMMAND}` again")
