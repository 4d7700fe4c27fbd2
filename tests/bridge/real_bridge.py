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


def python_path():
    folders = [
        Path(__file__).with_name("without_gpu"),
        os.environ.get("PILOTHOUSE_TEST_BRIDGE_LIB"),
        installed("bridge"),
    ]
    return os.pathsep.join(str(folder) for folder in folders if folder)
