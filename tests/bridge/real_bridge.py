"""The real Megatron-Bridge for tests. docs/develop/testing.md says how to name another release, or NVIDIA's scripts."""

import os
from pathlib import Path

import pytest

from support import ROOT

CHECKOUT = os.environ.get("PILOTHOUSE_TEST_BRIDGE_SRC")
SCRIPT = CHECKOUT and f"{CHECKOUT}/scripts/performance/run_script.py"


def installed(name):
    folder = ROOT / ".tools" / name
    if not (folder / ".complete").exists():
        pytest.fail(f"{folder} is missing; `make test` installs it")
    return folder


def library_path():
    """The library with no stand-ins."""
    folders = [os.environ.get("PILOTHOUSE_TEST_BRIDGE_LIB"), installed("bridge"), ROOT / "launcher"]
    return os.pathsep.join(str(folder) for folder in folders if folder)


def python_path():
    standins = ROOT / "launcher/pilothouse/local/standins/startup"
    return os.pathsep.join([str(standins), str(Path(__file__).with_name("variants")), library_path()])
