import csv
import json

import pytest

from pilothouse.values.rank_preview import preview
from support.commands import chart
from support.presets import PRESETS, preset_preview

NOT_COMPARED = (
    "NCCL_NET_GDR_",
    "HF_HUB_OFFLINE",
    "TRANSFORMERS_OFFLINE",
    "NCCL_TUNER_",
    "NCCL_SOCKET_",
    "GLOO_SOCKET_",
)
SIZES = {"num_gpus": "gpus", "global_batch_size": "gbs", "micro_batch_size": "mbs", "tensor_model_parallel_size": "tp"}
SIZES |= {"pipeline_model_parallel_size": "pp", "context_parallel_size": "cp", "expert_model_parallel_size": "ep"}
# The upstream tables are v0.5.0's, and v0.5.1 retuned these. test_final_configs.py compares them with its script.
RETUNED = {
    "deepseek_v3|pretrain|gb200|fp8_mx|large_scale",
    "deepseek_v3|pretrain|gb300|fp8_mx|large_scale",
    "qwen3_235b_a22b|pretrain|b200|fp8_mx|large_scale",
    "qwen3_235b_a22b|pretrain|b200|fp8_mx|v2",
    "qwen3_30b_a3b|pretrain|b200|fp8_mx|v1",
}


def test_every_preset_is_reachable_through_values_and_gives_its_layout():
    for key, row in PRESETS.items():
        argv = preset_preview(key).argv
        assert {column: argv[argv.index(f"--{flag}") + 1] for flag, column in SIZES.items()}.items() <= row.items(), key
        assert argv[argv.index("--virtual_pipeline_model_parallel_size") + 1] == (row["vp"] or "None"), key


def test_our_table_is_upstreams(upstream):
    with upstream("data/presets.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["family"] != "nemotronh"]
    theirs = {"|".join(row[key] for key in ("recipe", "task", "gpu", "compute_dtype", "variant")): row for row in rows}
    assert theirs.keys() == PRESETS.keys()
    for key, row in theirs.items():
        if key in RETUNED:
            row["vp"] = "3" if "235b" in key else row["vp"]
            assert (PRESETS[key]["graphs"], PRESETS[key]["a2a_overlap"]) == ("full_iteration", "1")
        assert all(row[name] == PRESETS[key][name] for name in ("gbs", "mbs", "tp", "pp", "cp", "vp", "ep", "fsdp")), (
            key
        )


def test_the_environment_of_every_preset_is_nvidias(upstream):
    def compared(env):
        return {name: value for name, value in env.items() if not name.startswith(NOT_COMPARED)}

    expected = json.loads(upstream("data/env_by_preset.json").read_text())
    for key in PRESETS.keys() - RETUNED:
        env = preset_preview(key).env
        assert compared(env) == compared(expected[key]), key
        assert not any(name.startswith("NCCL_NET_GDR_") for name in env)


def test_another_gpu_count_rescales_the_batch_and_says_so():
    run = chart("workload.gpus=128").run
    assert run.global_batch_size == 768
    assert "rescaled from 1536 on 256 GPUs to 768 on 128" in " ".join(run.notices)


def test_the_headlines_layout_does_not_leak_into_another_preset():
    run = chart("training.model=llama3_8b").run
    assert (run.gpus, run.layout.label(), run.global_batch_size) == (8, "TP1 PP1", 128)


@pytest.mark.parametrize(
    ("sets", "name", "value"),
    [
        (
            "training.model=llama3_70b workload.arguments={model.pipeline_model_parallel_size=1}",
            "NCCL_P2P_NET_CHUNKSIZE",
            None,
        ),
        ("platform=a3ultra training.model=llama3_8b training.precision=fp8_cs", "CUDA_DEVICE_MAX_CONNECTIONS", "8"),
        (
            "platform=a3ultra training.model=llama3_8b training.precision=fp8_cs "
            "workload.arguments={model.tensor_model_parallel_size=2}",
            "CUDA_DEVICE_MAX_CONNECTIONS",
            "1",
        ),
        ("training.model=deepseek_v3 training.parallelism.ep=32", "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "32"),
        ("training.userBuffers=true", "PYTORCH_CUDA_ALLOC_CONF", None),
        ("training.deterministic=true", "NCCL_ALGO", "Ring"),
        ("workload.envs[0].name=NCCL_NVLS_ENABLE workload.envs[0].value=1", "NCCL_NVLS_ENABLE", "1"),
        ("network.ncclTunerConfig=auto", "NCCL_TUNER_CONFIG_PATH", None),
        ("workload.nemoHome=/nemo", "NEMO_HOME", "/nemo"),
    ],
)
def test_the_environment_follows_the_effective_run(sets, name, value):
    assert preview(chart(*sets.split())).env.get(name) == value
