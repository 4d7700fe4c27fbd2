"""`pilothouse run` with the bridge engine: what it refuses, what its pods are given, and a real run."""

import json
import os
import re
import subprocess
import sys

import pytest
from model_configs import REAL, UNSIZED, tiny, written
from real_bridge import installed

from pilothouse.local import bridge, library, runner
from pilothouse.local.machine import Machine
from pilothouse.paths import CHART
from support import ROOT
from support.commands import chart, cli
from support.launchers import run_script
from support.small_model import TOKENS, Loaded, write_model, write_text

LAPTOP = Machine(memory_bytes=16 * 10**9)
FOUR_GPUS = Machine(memory_bytes=16 * 10**9, gpu_bytes=(80 * 10**9,) * 4, has_driver=True)
WITH_THE_ENGINE = Machine(memory_bytes=16 * 10**9, gpu_bytes=(80 * 10**9,), has_transformer_engine=True)


def local_run(*sets, config=None):
    return chart(*sets, platform="local", values={"training.modelConfig": json.dumps(config or tiny("llama"))}).run


@pytest.fixture
def laptop(monkeypatch):
    monkeypatch.setattr(runner, "this_machine", lambda: LAPTOP)


def test_a_model_of_ones_own_gets_one_rank_and_short_sequences_from_the_library():
    run = local_run(config=REAL["SmolLM2-135M"])
    assert (run.gpus, run.global_batch_size, run.sequence_length, run.config_source) == (1, 2, 256, "library")
    assert list(bridge.obstacles(run, LAPTOP)) == []
    assert chart(recipe="llama3-8b-bf16", platform="local").run.config_source == "library"
    assert chart(recipe="llama3-8b-bf16", platform="a3ultra").run.config_source == "script"


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("llama3-8b-bf16", "run_script.py"),
        ("llama31-405b-fp8mx --platform local", "no recipe"),
        ("--platform local", "fp8_mx"),
        ("llama3-8b-bf16 --platform local", "GB of memory"),
        ("--platform local --model TINY -c fp8_cs", "fp8_cs"),
        ("--platform local --model TINY -fsdp", "training.fsdp"),
        ("--platform local --model TINY -cg", "training.cudaGraphs"),
    ],
)
def test_what_cannot_work_here_is_refused_before_anything_is_written(laptop, tmp_path, words, named):
    config = written(tmp_path / "model", tiny("llama"))
    result = cli("run", *words.replace("TINY", str(config)).split(), "--out", tmp_path / "out")
    assert result.code == 2 and named in result.err and "pilothouse rehearse" in result.err
    assert not (tmp_path / "out").exists()


def test_fp8_needs_both_a_gpu_and_transformer_engine():
    run = local_run("training.precision=fp8_cs")
    no_gpu = Machine(memory_bytes=16 * 10**9, has_transformer_engine=True)
    refused = [bool(list(bridge.obstacles(run, machine))) for machine in (no_gpu, FOUR_GPUS, WITH_THE_ENGINE)]
    assert refused == [True, True, False]


@pytest.mark.parametrize("config", [UNSIZED, tiny("qwen3_5_text")], ids=["unsized", "sized"])
def test_a_family_whose_layers_the_standins_would_change_is_refused(config):
    run = local_run(config=config)
    (obstacle,) = bridge.obstacles(run, LAPTOP)
    assert run.model.name in obstacle


def test_memory_is_that_of_the_gpus_and_of_the_shape_after_overrides():
    large = REAL["Llama-3.1-8B"]
    assert list(bridge.obstacles(local_run("workload.gpus=4", config=large), FOUR_GPUS)) == []
    assert list(bridge.obstacles(local_run(config=large), FOUR_GPUS))
    cut = local_run("workload.arguments={model.num_layers=2,model.hidden_size=256}", config=large)
    assert list(bridge.obstacles(cut, LAPTOP)) == []


def test_each_pod_gets_gpus_of_its_own_or_all_use_the_cpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    assert [FOUR_GPUS.visible_gpus(local_run("workload.gpus=4"), pod) for pod in (0, 1)] == ["7,5", "3,1"]
    assert FOUR_GPUS.visible_gpus(local_run("workload.gpus=6"), 0) == ""


@pytest.mark.slow
def test_the_pods_of_a_real_run_see_those_gpus(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(runner, "this_machine", lambda: FOUR_GPUS)
    values = {"training.engine": "smoke", "checks.earlyStop": False}
    run = run_script('echo "sees $CUDA_VISIBLE_DEVICES."; meet', tmp_path, values)
    assert "sees 0,1." in run.log(0) and "sees 2,3." in run.log(1)


def test_a_missing_library_is_named_with_the_command_that_installs_it(laptop, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "folder", lambda: tmp_path / "nothing")
    config = written(tmp_path / "model", tiny("llama"))
    for words in (("run", "--platform", "local", "--model", config), ("rehearse", "llama3-8b-bf16")):
        result = cli(*words, "--out", tmp_path / "out")
        assert result.code == 2 and "pilothouse install-bridge" in result.err


def test_a_library_on_the_runs_own_pythonpath_is_left_alone(tmp_path):
    (tmp_path / "megatron/bridge").mkdir(parents=True)
    run = local_run("workload.envs[0].name=PYTHONPATH", "workload.envs[0].value=/code")
    assert bridge.python_path(run, str(tmp_path)) == str(tmp_path)
    assert bridge.python_path(run, "/code").split(os.pathsep)[:2] == [str(bridge.STANDINS), "/code"]
    assert bridge.python_path(chart(recipe="smoke", platform="local").run, "/code") == "/code"


@pytest.mark.thorough
def test_an_install_that_fails_leaves_nothing_that_counts_as_installed(monkeypatch, tmp_path):
    (tmp_path / "pins.txt").write_text("not-a-package-here==1.0\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(library, "PINS", tmp_path / "pins.txt")
    monkeypatch.setattr(library, "_BESIDE_TORCH", ("pip",))
    monkeypatch.setattr(library, "folder", lambda: tmp_path / "bridge")
    assert cli("install-bridge").code == 1 and not library.is_installed()


def test_no_standin_travels_to_a_cluster(whole_chart):
    assert not bridge.STANDINS.is_relative_to(CHART)
    assert not re.search("standins|PILOTHOUSE_KILL", chart(recipe="own-pretrain").text)


REPLACED = """
import sys, torch
torch.cuda.device_count = lambda: int(sys.argv[1])
real = torch.Tensor.cuda
import megatron.bridge
from megatron.core.transformer.dot_product_attention import DotProductAttention
print(torch.Tensor.cuda is not real, DotProductAttention.forward.__module__.startswith("pilothouse."))
"""


@pytest.mark.thorough
@pytest.mark.parametrize(("gpus", "replaced"), [(0, "True True"), (1, "False True")])
def test_with_a_gpu_only_transformer_engine_is_replaced(gpus, replaced):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(bridge.STANDINS), str(installed("bridge"))])}
    printed = subprocess.check_output([sys.executable, "-c", REPLACED, str(gpus)], env=env, text=True)
    assert printed.splitlines()[-1] == replaced


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_a_folder_and_some_text_train_and_export_with_no_variable_set(tmp_path):
    installed("bridge")
    model = write_model(tmp_path / "model")
    values = f"training.mode=train,training.steps=8,training.weights={model},training.export.enabled=true"
    values += f",training.data.raw={{{write_text(tmp_path / 'text.jsonl')}}},training.sequenceLength=64"
    result = cli("run", "--platform", "local", "--model", model, "--set", values, "--out", tmp_path / "out", "--json")
    assert result.code == 0, result.err
    assert result.json["versions"]["megatron-bridge"] in (ROOT / library.PINS).read_text()
    unseen = [("", "The harbour has 9000 boats today, and berth 5 is clear.")]
    exported = Loaded(tmp_path / "out/export")
    assert exported.model.config.vocab_size == TOKENS and exported.loss(unseen) < Loaded(model).loss(unseen) / 2
