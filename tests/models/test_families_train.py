"""Each family trains on the real Megatron-Bridge through the chart, from `--model` to an export, in a minute."""

import json

import pytest
import yaml
from model_configs import LINEAR, YARN, tiny, written
from real_bridge import python_path

from pilothouse.clients.request import Request
from pilothouse.report.build import report_for
from pilothouse.values.models import with_model
from support.launchers import run_request
from support.small_model import SEEN, TOKENS, Loaded, harbour_text, random_model, write_model, write_text

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.thorough,
]
STEPS = 10


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """It names code of its own, which fails the run if anything imports it."""
    folder = write_model(tmp_path_factory.mktemp("families") / "tokenizer")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"auto_map": {"AutoTokenizer": [None, "own.Own"]}})
    )
    (folder / "own.py").write_text("import os\nos._exit(3)\n")
    return folder


def train(folder, model, training, gpus=1):
    env = {"PYTHONPATH": python_path(), "PILOTHOUSE_TEST_FIXTURES": str(folder), "OMP_NUM_THREADS": "1"}
    common = {"mode": "train", "steps": STEPS, "warmupSteps": 1, "globalBatchSize": 2, "parallelism": {"tp": 1}}
    common |= {"checkpoint": {"interval": STEPS, "async": False}, "export": {"enabled": True}}
    values = {
        "platform": "a3ultra",
        "training": common | training,
        "workload.gpus": gpus,
        "workload.arguments": ["dataset.num_workers=1"],
        "workload.envs": [{"name": name, "value": value} for name, value in env.items()],
        "workload.max_workload_restarts": 0,
    }
    run = run_request(with_model(Request(name="own").with_values(values), str(model)), folder / "run")
    assert run.outcome.succeeded, run.console()[-5000:]
    return run


@pytest.mark.parametrize(
    ("family", "task", "more"),
    [
        ("mistral", "sft", {"rope_scaling": LINEAR}),
        ("qwen2", "lora", {"rope_scaling": YARN, "tie_word_embeddings": True}),
        ("qwen3", "sft", {}),
        ("mixtral", "lora", {}),
        ("qwen3_moe", "sft", {"norm_topk_prob": True}),
        ("deepseek_v3", "lora", {"rope_scaling": YARN}),
        ("gpt_oss", "lora", {}),
    ],
)
def test_a_fine_tune_gives_an_export_that_is_better_on_unseen_chat(tmp_path, tokenizer, family, task, more):
    model = random_model(tmp_path / "model", tiny(family, vocab_size=TOKENS, **more), tokenizer)
    (tmp_path / "chat.jsonl").write_text(SEEN)
    training = {"task": task, "learningRate": 0.01, "sequenceLength": 192}
    run = train(tmp_path, model, training | {"data": {"chat": [str(tmp_path / "chat.jsonl")]}})
    before = Loaded(model).chat_loss()
    assert report_for(str(run.out)).loss[1] == pytest.approx(before, rel=0.05)
    assert Loaded(run.out / "export").chat_loss() < before - 0.3
    trained = yaml.safe_load(next(run.out.glob("checkpoints/iter_*/run_config.yaml")).read_text())["model"]
    assert trained["moe_router_bias_update_rate"] == 0


@pytest.mark.parametrize(
    ("config", "parallelism"),
    [
        (tiny("mixtral"), {"ep": 2}),
        (tiny("deepseek_v3", num_nextn_predict_layers=1), {"pp": 2, "layout": "Et|tmL"}),
        (tiny("gpt_oss"), {"ep": 2}),
        (tiny("llama"), {"tp": 2, "sequence": False}),
    ],
    ids=["mixtral", "deepseek_v3", "gpt_oss", "llama"],
)
def test_a_config_and_raw_text_pre_train_on_two_ranks(tmp_path, monkeypatch, tokenizer, config, parallelism):
    # transformers passes over DeepSeek's prediction layer, but only as layer 61.
    ignored = "transformers.DeepseekV3PreTrainedModel._keys_to_ignore_on_load_unexpected"
    monkeypatch.setattr(ignored, [r"model\.layers\.2\."])
    path = written(tmp_path / "model", config | {"vocab_size": TOKENS + 4})  # more than the tokenizer has
    data = {"raw": [str(write_text(tmp_path / "text.jsonl"))], "tokenizer": str(tokenizer)}
    training = {"learningRate": 0.01, "sequenceLength": 64, "data": data, "parallelism": parallelism}
    run = train(tmp_path, path, training, gpus=2)
    first = report_for(str(run.out)).loss[1]
    assert Loaded(run.out / "export").loss(("", text) for text in harbour_text(range(300, 305))) < 0.7 * first


def test_a_family_that_we_cannot_size_trains(tmp_path, tokenizer):
    """With no export, as its bridge knows only the grouped experts of Transformer Engine."""
    glm = {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"], "first_k_dense_replace": 0}
    path = written(tmp_path / "model", tiny("qwen3_moe", vocab_size=TOKENS, head_dim=16, n_routed_experts=4) | glm)
    data = {"raw": [str(write_text(tmp_path / "text.jsonl"))], "tokenizer": str(tokenizer)}
    training = {"learningRate": 0.01, "sequenceLength": 64, "data": data, "export": {"enabled": False}}
    report = report_for(str(train(tmp_path, path, training).out))
    assert report.loss[STEPS] < 0.7 * report.loss[1]
    assert report.to_json()["tflops_per_gpu"] is None
