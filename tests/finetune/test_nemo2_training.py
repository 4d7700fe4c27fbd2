"""The real NeMo imports, trains and exports tiny models on a CPU, through the chart and the supervisor."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from pilothouse.clients.request import Request
from support import ROOT
from support.launchers import run_request

PYTHON = os.environ.get("PILOTHOUSE_TEST_NEMO_PYTHON")
pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="needs NeMo 2: `make test-all` runs it"),
    pytest.mark.slow,
    pytest.mark.timeout(1800),
]
HERE, STEPS = Path(__file__).parent, 12
MAVERICK, SCOUT = "llama4_maverick_e128", "llama4_scout_e16"
SHAPE = {"num_layers": 4, "hidden_size": 64, "ffn_hidden_size": 128, "num_attention_heads": 4, "num_query_groups": 2}
EXPERTS = {"num_moe_experts": 2, "moe_ffn_hidden_size": 96, "vocab_size": 512}
SHAPES = {  # of the models in nemo_models.py
    "llama3_8b": {},
    MAVERICK: EXPERTS | {"moe_shared_expert_intermediate_size": 96, "moe_layer_freq": [0, 1, 0, 1]},
    SCOUT: EXPERTS | {"moe_shared_expert_intermediate_size": 96},
    "mixtral_8x7b": {"num_moe_experts": 2},
    "qwen3_30b_a3b": {"moe_ffn_hidden_size": 16, "vocab_size": 512},
}


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.packages = _python("-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
        lines = (ROOT / "examples/chat.jsonl").read_text().splitlines(keepends=True)
        (folder / "unseen.jsonl").write_text("".join(lines[-12:]))
        (folder / "chat.jsonl").write_text("".join(lines[:-12]))
        texts = (_rendered(json.loads(line)["messages"]) for line in lines[:-12])
        (folder / "raw.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        _python(HERE / "nemo_models.py", "make", folder, folder / "chat.jsonl")

    def run(self, name, model, training, *overrides, gpus=1):
        shape = [f"model.config.{key}={value}" for key, value in (SHAPE | SHAPES[model]).items()]
        path = os.pathsep.join([str(HERE / "nemo_on_cpu"), str(HERE), self.packages])
        env = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "NEMO_HOME": str(self.folder / "home")}
        common = {"engine": "nemo2", "model": model, "mode": "train", "precision": "bf16", "steps": STEPS}
        common |= {"globalBatchSize": 2, "microBatchSize": 1, "sequenceLength": 256, "fsdp": False}
        common |= {"cudaGraphs": False}
        common |= {"parallelism": dict.fromkeys(("tp", "pp", "cp", "ep", "etp"), 1), "weights": self.source(model)}
        common |= {"finetune": {"folder": str(self.folder / "shared")}, "export": {"enabled": True}}
        values = {
            "platform": "a3ultra",
            "training": common,
            "workload.gpus": gpus,
            "workload.arguments": [*shape, "data.num_workers=0", *overrides],
            "workload.envs": [{"name": key, "value": value} for key, value in env.items()],
            "workload.max_workload_restarts": 0,
        }
        request = Request(name="real").with_values(values).with_values({"training": training})
        finished = run_request(request, self.folder / name)
        return finished.exit_codes, "".join(finished.watcher.text.values())

    def train(self, *arguments, **options):
        codes, log = self.run(*arguments, **options)
        assert not any(codes), log[-6000:]
        return log

    def tuning(self, task):
        data = {"chat": [str(self.folder / "chat.jsonl")], "heldOut": 0.2}
        return {"task": task, "learningRate": 5e-3 if task == "sft" else 2e-2, "data": data}

    def source(self, model):
        return str(self.folder / model)

    def score(self, *names):
        folders = (self.folder / name for name in names)
        scores = json.loads(_python(HERE / "nemo_models.py", "score", self.folder / "unseen.jsonl", *folders))
        print(dict(zip(names, scores, strict=True)))
        return scores


def _python(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run([PYTHON, *arguments], env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _rendered(messages):
    return "".join(f"<|start|>{message['role']}\n{message['content']}<|end|>" for message in messages)


def _logged(log, name):
    return [float(value) for value in re.findall(rf"iteration \d+/.*\| {name}: (\S+)", log)]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("nemo"))


def test_sft_of_maverick_on_two_ranks_exports_a_better_model_and_the_import_is_exact(bench):
    training = bench.tuning("sft") | {"parallelism": {"ep": 2}, "schedule": "wsd", "seed": 7, "warmupSteps": 3}
    log = bench.train("sft", MAVERICK, training | {"validation": {"interval": 6}}, gpus=2)
    assert log.count("validation loss at iteration") == 2
    assert [round(rate / 5e-3, 2) for rate in _logged(log, "lr")] == [0.25, 0.5, 0.75, *[1] * 9]
    first = {"finetune": {"train": False, "prepared": True}, "export": {"step": 0}}
    bench.train("imported", MAVERICK, bench.tuning("sft") | first)
    original, imported, tuned = bench.score(MAVERICK, "imported/export", "sft/export")
    assert imported["distance"] == 0
    assert tuned["loss"] < original["loss"] - 0.5
    config = json.loads((bench.folder / "sft/export/config.json").read_text())
    assert (config["max_position_embeddings"], config["eos_token_id"]) == (16384, [2, 1])  # the end of a turn first


def test_lora_of_maverick_in_a_pipeline_exports_an_adapter_and_the_same_model_merged(bench):
    training = bench.tuning("lora") | {"parallelism": {"pp": 2}, "data": bench.tuning("lora")["data"] | {"heldOut": 0}}
    bench.train("lora", MAVERICK, training, gpus=2)
    again = {"finetune": {"train": False, "prepared": True}, "export": {"merge": True}}
    again["checkpoint"] = {"folder": str(bench.folder / "lora/checkpoints")}
    bench.train("merged", MAVERICK, training | again, gpus=2)
    adapter, merged, original = bench.score("lora/export", "merged/export", MAVERICK)
    assert adapter["loss"] < original["loss"] - 0.1
    assert merged["loss"] == pytest.approx(adapter["loss"], abs=0.01)
    config = json.loads((bench.folder / "lora/export/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == bench.source(MAVERICK)


def test_scout_goes_on_pre_training_on_raw_text(bench):
    data = {"raw": [str(bench.folder / "raw.jsonl")]}
    bench.train("raw", SCOUT, {"data": data, "learningRate": 5e-3, "schedule": "linear"})
    original, trained = bench.score(SCOUT, "raw/export")
    assert trained["loss"] < original["loss"] - 0.5


@pytest.mark.parametrize(
    ("model", "task", "merge"),
    [("llama3_8b", "lora", False), ("mixtral_8x7b", "sft", False), ("qwen3_30b_a3b", "lora", True)],
)
def test_the_other_families_export_a_better_model(bench, model, task, merge):
    bench.train(f"{model}-{task}", model, bench.tuning(task) | {"export": {"merge": merge}, "schedule": "constant"})
    original, tuned = bench.score(model, f"{model}-{task}/export")
    assert tuned["loss"] < original["loss"] - 0.1


def test_weights_of_another_shape_are_refused_before_the_import(bench):
    codes, log = bench.run("other", SCOUT, bench.tuning("sft") | {"weights": bench.source("llama3_8b")})
    assert codes == [42]
    assert "num_moe_experts=None (the recipe has 2)" in log


def test_a_repositorys_code_does_not_run_unasked(bench):
    folder, mark = bench.folder / "with-code", bench.folder / "ran"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')\n")
    codes, log = bench.run("code", "qwen3_30b_a3b", bench.tuning("sft") | {"weights": str(folder)})
    assert (codes, mark.exists()) == ([42], False)
    assert "set training.trustRemoteCode=true" in log
