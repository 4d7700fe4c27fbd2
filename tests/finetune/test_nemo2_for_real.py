"""The real NeMo builds every preset and option. `make test-all` installs it and runs these."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from nemo2_cases import OPTIONS, PRESETS, command_of, nemo2_run, nvidia_rows, preset_run

from pilothouse.paths import RUNTIME
from pilothouse_pod.engines.command import PodFacts

PYTHON = os.environ.get("PILOTHOUSE_TEST_NEMO_PYTHON")
pytestmark = [pytest.mark.skipif(not PYTHON, reason="needs NeMo 2: `make test-all` runs it"), pytest.mark.timeout(900)]

OURS_TO_CHOOSE = (
    re.compile(  # places, names and the schedule; and settings that we spell out and NVIDIA leaves to defaults
        r"log\b|resume\b|(model\.)?tokenizer\b|data\.(dataset_root|tokenizer\.pretrained_model_name)|.*warmup_steps"
        r"|.*(DeepEPCallback|expert_tensor_parallel_size|pipeline_model_parallel_layout|use_sharp)"
    )
)
SLURM_ONLY = re.compile("HF_TOKEN|NCCL_NET_GDR_|NEMO(RUN)?_HOME|TRANSFORMERS_OFFLINE")
NOT_COMPARABLE = {
    "deepseek_v3-pretrain-h100-bf16-1024",  # NVIDIA's script fails on its own row
    "deepseek_v3-pretrain-h100-fp8-1024",
    "deepseek_v3-sft-h100-bf16-992",  # it trains random weights on mock data
    "llama31_405b-lora-b200-bf16-32",  # it ignores its row's sequence length
}
OVERRIDES = {
    "applied": ("peft.dim=32", "peft.target_modules=[linear_qkv,linear_proj]", "optim.config.weight_decay=0"),
    "misspelt": ("trainer.strategy.expert_tensor_model_parallel_size=4",),
}


@pytest.fixture(scope="module")
def built(upstream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemo")
    runs = {name: preset_run(name) for name in PRESETS} | {name: nemo2_run(text) for name, text in OPTIONS.items()}
    runs |= {name: nemo2_run(OPTIONS["train-lora"], *words) for name, words in OVERRIDES.items()}
    site = PodFacts(output=str(folder))
    cases = {name: {"arguments": command_of(run, site).argv[1:], "constructed": True} for name, run in runs.items()}
    try:
        rows = nvidia_rows(upstream)
    except pytest.skip.Exception:  # only the comparison with NVIDIA's script needs its table
        rows = {}
    for name, row in rows.items():
        task = runs[name].task
        script = f"{'pretrain' if task == 'pretrain' else 'finetune'}_{row['model']}_{row['size']}"
        flags = ["--gpu", row["system"], "-c", row["dtype"], "-ms", "50", *(["-f", task] * (task != "pretrain"))]
        cases[name]["nvidia"] = script, flags, {k: int(v) if v.isdigit() else v or None for k, v in row.items()}
    (folder / "cases.json").write_text(json.dumps(cases))
    env = os.environ | {"HF_HUB_OFFLINE": "1", "NEMO_HOME": str(folder), "NEMORUN_HOME": str(folder)}
    env["PYTHONPATH"] = str(RUNTIME.parent)
    script = Path(__file__).with_name("nemo_build.py")
    subprocess.run([PYTHON, script, "cases.json", "results.json"], cwd=folder, env=env, check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", [*PRESETS, *OPTIONS])
def test_nemo_and_megatron_accept_the_recipe(built, name):
    assert (built[name].get("refused"), built[name].get("constructed_error")) == (None, None)


@pytest.mark.parametrize(
    "name", [n for n, row in PRESETS.items() if row["published"] == "1" and n not in NOT_COMPARABLE]
)
def test_a_preset_is_what_nvidias_script_would_run(upstream, built, name):
    assert name in nvidia_rows(upstream)
    ours, theirs, run = built[name]["config"], built[name]["nvidia"]["config"], preset_run(name)
    keys = {key for key in ours.keys() | theirs.keys() if not OURS_TO_CHOOSE.match(key)}
    if theirs["trainer.strategy.ddp"] == "megatron":  # the defaults, by another name
        keys = {key for key in keys if not key.startswith("trainer.strategy.ddp")}
    differences = {key: (ours.get(key), theirs.get(key)) for key in keys if ours.get(key) != theirs.get(key)}
    assert {key: pair for key, pair in differences.items() if pair != (False, None)} == {}
    etp = "trainer.strategy.expert_tensor_parallel_size"
    assert ours[etp] == (theirs[etp] or run.layout.tp)
    env = {key: value for key, value in built[name]["nvidia"]["env"].items() if value and not SLURM_ONLY.match(key)}
    assert {key: value for key, value in command_of(run).env.items() if value} == env


def test_overrides_are_applied_or_refused(built):
    config = built["applied"]["config"]
    assert (config["peft.dim"], config["peft.target_modules"]) == (32, ["linear_qkv", "linear_proj"])
    assert config["optim.config.weight_decay"] == 0
    assert (
        "MegatronStrategy has no field expert_tensor_model_parallel_size; did you mean" in built["misspelt"]["refused"]
    )
