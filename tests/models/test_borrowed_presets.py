"""A run that NVIDIA has no preset for: its defaults, its layout and its figures."""

import pytest
from model_configs import REAL, written

from support.commands import chart, cli, refusal

TUNING = "artifacts.bucket=runs,training.weights=harbour/model"


@pytest.fixture
def plan(tmp_path):
    return lambda name, *words: cli("plan", "--model", written(tmp_path, REAL[name]), "--json", *words)


@pytest.mark.parametrize(
    ("model", "settings", "nearest"),
    [
        ("llama3_8b", "training.task=lora,training.precision=bf16", "llama3_8b sft in bf16"),
        ("mixtral_8x7b", "training.precision=bf16", "qwen3_30b_a3b pretrain in bf16"),
        ("qwen3_235b_a22b", "training.task=sft,training.precision=fp8_mx", "qwen3_235b_a22b pretrain in fp8_mx"),
    ],
)
def test_a_catalogue_model_borrows_the_nearest_preset_and_says_so(model, settings, nearest):
    settings += ",artifacts.bucket=runs"
    assert "this run needs a layout" in refusal(f"training.model={model}", settings)
    found = cli("plan", "--model", model, "--set", settings, "--json").json
    assert found["valid"]
    assert any(notice.endswith(f"come from the nearest, {nearest}") for notice in found["notices"])


def test_a_model_that_the_engine_cannot_build_borrows_nothing():
    assert "try another training.engine" in refusal("training.model=gpt3_175b,training.parallelism.tp=8")


def test_graphs_and_dispatchers_are_borrowed_only_by_the_same_model(tmp_path):
    def preset(**changes):
        values = {"training.modelConfig": written(tmp_path, REAL["Qwen3-235B"] | changes).read_text()}
        return chart("training.parallelism.ep=32", values=values).run.preset

    same, smaller = preset(), preset(num_hidden_layers=80)
    assert same.borrowed_from == smaller.borrowed_from == "qwen3_235b_a22b pretrain in bf16"
    assert (same.dispatcher, smaller.dispatcher, smaller.graphs) == ("hybridep", "", "")


@pytest.mark.parametrize(
    ("name", "task", "platform"),
    [
        ("Llama-3.3-70B", "pretrain", "a4x"),
        ("Qwen2.5-72B", "lora", "a3ultra"),
        ("Mixtral-8x22B", "sft", "a4"),
        ("Qwen3-235B", "sft", "a4x"),
        ("DeepSeek-V3", "pretrain", "a4x"),
        ("GPT-OSS-120B", "lora", "a4x-max"),
    ],
)
def test_the_command_chooses_a_layout_with_room_to_spare(plan, name, task, platform):
    found = plan(name, "--platform", platform, "--set", f"training.task={task},{TUNING}")
    assert (found.json["valid"], found.json["memory"]["verdict"]) == (True, "fits")
    assert found.err.startswith("notice: chose TP")


def test_the_choice_keeps_what_the_user_gave(plan):
    given = (
        "training.microBatchSize=2,training.globalBatchSize=96,training.parallelism.vp=5,training.recompute.layers=1"
    )
    found = plan("Llama-3.3-70B", "--gpus", 32, "--set", given)
    chosen, batch = found.json, found.json["batch"]
    assert chosen["valid"]
    assert (chosen["gpus"], batch["micro"], batch["global"], chosen["layout"]["vp"]) == (32, 2, 96, 5)
    assert "training.recompute" not in found.err


def test_the_gpus_grow_until_the_model_fits_unless_their_number_was_given(plan, tmp_path):
    refused = plan("DeepSeek-V3", "--gpus", 8)
    assert refused.code == 2
    enough = refused.err.partition("no layout for workload.gpus=8 is valid and fits; use --gpus ")[2].split()[0]
    assert plan("DeepSeek-V3", "--gpus", enough).json["valid"]

    larger = written(tmp_path, REAL["DeepSeek-V3"] | {"n_routed_experts": 2048})
    grown = cli("plan", "--model", larger, "--json").json
    assert (grown["valid"], grown["gpus"] > 256) == (True, True)  # the preset's number


def test_a_sliding_window_limits_context_parallelism(plan):
    found = plan("Mistral-7B", "--gpus", 16, "--set", "training.parallelism.tp=4,training.parallelism.cp=4").json
    assert "with a sliding window, tp=4 x cp=4 must divide the 8 key-value groups" in found["problems"][0]


def test_report_counts_the_flops_of_the_real_shape(tmp_path):
    line = "[2026-01-02 03:04:05] iteration {}/ 20 | elapsed time per iteration (ms): 1000.0 | lm loss: 2.0E+00 |\n"
    (tmp_path / "log.txt").write_text("".join(map(line.format, range(1, 21))))
    path = written(tmp_path, REAL["Qwen3-32B"])
    sizes = "workload.gpus=8,training.parallelism.tp=1,training.globalBatchSize=8,training.sequenceLength=4096"
    found = cli("report", tmp_path / "log.txt", "--model", path, "--set", sizes, "--json").json
    # The heads are 128 wide, and not 5120 / 64.
    weights = 64 * (2 * 5120 * 128 * (64 + 8) + 3 * 5120 * 25600) + 5120 * 151936
    scores = 64 * 64 * 128 * 4096
    assert found["tflops_per_gpu"] == pytest.approx(4096 * 6 * (weights + scores) / 1e12)
