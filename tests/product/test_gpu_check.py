"""`make gpu-check`, as far as CPUs can test it."""

import json
import os
import platform
import subprocess
import sys
import time
from dataclasses import replace

import gpu_check
import pytest
from gpu_check import STEPS, Step, run_steps

from support import ROOT

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PROBE, SMOKE = STEPS[:2]


def verdicts(capsys):
    first_part = capsys.readouterr().out.partition("In short")[0]
    return [line.split()[0] for line in first_part.splitlines() if line[:1].isalpha()]


@pytest.mark.slow
def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--out {tmp_path}"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode and "no GPU" in done.stderr and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "manifest", [None, {"pythons": ["3.99"], "arch": platform.machine()}, {"pythons": [PYTHON], "arch": "other"}]
)
def test_files_that_are_missing_or_for_another_machine_name_the_command_that_gathers_them(tmp_path, manifest):
    if manifest:
        (tmp_path / gpu_check.MANIFEST).write_text(json.dumps(manifest))
        (tmp_path / gpu_check.ARCHIVE).touch()
    with pytest.raises(gpu_check.Failed, match=f"gpu-check-files GPU_PYTHON={PYTHON} GPU_ARCH={platform.machine()}"):
        gpu_check.check_files(tmp_path)


@pytest.mark.thorough
def test_it_goes_on_after_a_step_that_fails_or_takes_too_long(tmp_path, capsys):
    passing = Step("passing", "rehearse llama3-8b-bf16 --dry-run", 60, lambda *_: (True, "fine"))
    steps = (
        replace(passing, arguments="run no-such-recipe"),
        replace(PROBE, limit_s=1),
        replace(passing, needs="no_such_package"),
        passing,
    )
    assert not run_steps(steps, tmp_path, dict(os.environ), time.monotonic() + 200, on_cpus=False)
    assert verdicts(capsys) == ["FAILED", "FAILED", "skipped", "passed"]


@pytest.mark.thorough
@pytest.mark.parametrize("on_cpus", [True, False])
def test_steps_that_ran_on_cpus_pass_only_if_that_was_asked_for(tmp_path, capsys, on_cpus):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert run_steps((PROBE, SMOKE), tmp_path, env, time.monotonic() + 200, on_cpus=on_cpus) is on_cpus
    assert verdicts(capsys) == ["passed" if on_cpus else "FAILED"] * 2


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_the_rehearsals_pass_with_no_network(tmp_path, capsys):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    passed = run_steps(STEPS[2:], tmp_path, env, 0, on_cpus=True)
    assert passed, capsys.readouterr().out
