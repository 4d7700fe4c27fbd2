"""Failures of real torchrun and gloo processes, under the real supervisor."""

import re
from pathlib import Path

import pytest

from pilothouse.values.recipes import request_for
from support.commands import cli
from support.launchers import run_request, run_script

WORKER = """
import os, signal, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    ACTION
dist.barrier()
"""
LAUNCHER = """
exec torchrun --nnodes "$NNODES" --nproc-per-node 1 --node-rank "$JOB_COMPLETION_INDEX" \
  --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "WORKER"
"""
FAILURES = {
    "unrecognised": ("raise KeyError('shard 7')", "KeyError: 'shard 7'"),
    "rank_killed": ("os.kill(os.getpid(), signal.SIGKILL)", "exitcode: -9"),
}


@pytest.fixture(scope="module", params=FAILURES)
def failure(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("failure")
    action, evidence = FAILURES[request.param]
    (folder / "worker.py").write_text(WORKER.replace("ACTION", action))
    return run_script(LAUNCHER.replace("WORKER", str(folder / "worker.py")), folder / "out"), request.param, evidence


def test_the_run_folder_names_the_pod_rank_and_line(failure):
    finished, cause, evidence = failure
    result = cli("diagnose", finished.out, "--json").json
    assert (result["cause"], result["rank"]) == (cause, 1)
    assert result["pod"] == finished.record("start.json", 1)["pod"]
    assert evidence in Path(result["file"]).read_text().splitlines()[result["line"] - 1]


@pytest.mark.parametrize("supervised", [True, False])
def test_the_pods_plain_output_gives_the_same_answer(failure, tmp_path, supervised):
    finished, cause, evidence = failure
    for index in (0, 1):
        text = finished.console(index)
        (tmp_path / f"node-{index}.out").write_text(text if supervised else re.sub(r"\[pilothouse\] .*\n", "", text))
    result = cli("diagnose", tmp_path, "--json").json
    assert (result["cause"], result["rank"], result["source"]) == (cause, 1, str(tmp_path / "node-1.out"))
    assert evidence in result["evidence"]


def test_a_launcher_that_just_exits_is_quoted_by_its_last_words(tmp_path):
    finished = run_script("echo starting; echo no shard 7; exit 3", tmp_path / "out", pods=1)
    result = cli("diagnose", finished.out, "--json").json
    assert (result["cause"], result["evidence"]) == ("launcher_failed", "no shard 7")
    assert Path(result["file"]).read_text().splitlines()[result["line"] - 1].endswith("no shard 7")


def test_a_setting_that_the_trainer_refuses_is_fatal(tmp_path):
    values = {"workload.gpus": 1, "workload.arguments": ["train.step_delay_s=soon"]}
    finished = run_request(request_for("smoke", "local").with_values(values), tmp_path / "out")
    result = cli("diagnose", finished.out, "--json").json
    assert (result["cause"], result["kind"]) == ("bad_configuration", "fatal")
    assert "step_delay_s" in result["evidence"]
