"""Every module and public name of a release stays importable. released_names.txt only ever gains lines and names."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pilothouse_pod.moved import MOVED
from support import ROOT

RELEASED = {line.split()[0]: line.split()[1:] for line in Path(__file__).with_name("released_names.txt").open()}
NEED_THE_IMAGE = ("megatron", "nemo", "nemo_run", "fiddle", "lightning", "hydra")


@pytest.mark.parametrize(
    "module", [pytest.param(name, marks=[pytest.mark.slow] * (".trainers." in name)) for name in RELEASED]
)
def test_a_released_module_has_all_its_names(module):
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] not in NEED_THE_IMAGE:
            raise
        source = Path(importlib.util.find_spec(module).origin).read_text()
        assert [name for name in RELEASED[module] if not re.search(rf"\b{name}\b", source)] == []
    else:
        assert [name for name in RELEASED[module] if not hasattr(found, name)] == []


def test_an_old_path_gives_the_very_module_in_a_new_process():
    program = """
import pilothouse.rendering, pilothouse.values.rendering, pilothouse_pod.supervisor.loop
from pilothouse_pod import watchdog
from pilothouse_pod.supervisor import Supervisor
assert pilothouse.rendering is pilothouse.values.rendering
assert Supervisor is pilothouse_pod.supervisor.loop.Supervisor
print(watchdog.__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"pilothouse_pod.monitors.watchdog\n"


def test_what_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("pilothouse.renderer")
    assert not hasattr(importlib.import_module("pilothouse.textfiles"), "read_everything")


def test_the_table_holds_only_released_paths_and_the_source_uses_none():
    old = {f"{package}.{name}" for package, table in MOVED.items() for name in table}
    assert old <= RELEASED.keys()
    for path in [*ROOT.glob("launcher/**/*.py"), *ROOT.glob("charts/**/*.py")]:
        used = old & set(re.findall(r"(?m)^\s*from (\S+) import", path.read_text()))
        assert [name for name in used if not hasattr(importlib.import_module(name), "__path__")] == [], path
