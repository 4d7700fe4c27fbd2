"""Whole rehearsals, on the real Megatron-Bridge."""

import json
import os

import pytest
from model_configs import REAL, written
from real_bridge import installed
from safetensors.torch import load_file, save_file

from pilothouse.rehearsal import made_up, procedure
from support import ROOT
from support.benchmarks import LM_EVAL_WHEELS, write_tasks
from support.commands import cli
from support.small_model import TOKENS, write_model, write_text

pytestmark = [pytest.mark.slow, pytest.mark.thorough, pytest.mark.timeout(900)]
AFTER_THE_STAGES = ["train", "resume", "repeat", "proof", "checksums", "export", "agreement", "generate"]
# A resume that has the right weights, and so passes the proof, but has lost Adam's moments.
FORGETS_THE_OPTIMIZER = """
import os, sys
if "entry" in sys.orig_argv and os.environ["PILOTHOUSE_RESTART_ATTEMPT"] == "1":
    import torch
    step = torch.optim.AdamW.step
    def forgetting(self):
        for state in self.state.values():
            state["exp_avg"].zero_()
        return step(self)
    torch.optim.AdamW.step = forgetting
"""


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    installed("bridge")
    return write_model(tmp_path_factory.mktemp("rehearsals") / "tokenizer")


def rehearse(folder, tokenizer, recipe, model, *values):
    config = written(folder / "model", REAL[model] | {"vocab_size": TOKENS})
    data = f"raw={{{write_text(folder / 'text.jsonl')}}}"
    if recipe == "own-finetune":
        data = f"chat={{{ROOT}/examples/chat.jsonl}}"
    if "training.task=dpo" in values:
        (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, made_up.pairs())))
        data = f"chat={{{folder}/pairs.jsonl}}"
    given = [f"training.data.{data}", f"training.data.tokenizer={tokenizer}", *values]
    given += [] if recipe == "own-pretrain" else ["training.weights=/shared/weights"]
    result = cli("rehearse", recipe, "--model", config, "--set", ",".join(given), "--out", folder / "out", "--json")
    assert result.code == (0 if result.json["passed"] else 1)
    return {check["name"]: check["passed"] for check in result.json["checks"]}, result.out


@pytest.mark.parametrize(
    ("recipe", "model", "values"),
    [
        ("own-pretrain", "DeepSeek-V3", "training.recompute.layers=2"),
        ("own-continue", "Qwen3-235B", "training.schedule=wsd"),
        ("own-finetune", "Qwen2.5-72B", "training.task=lora"),
        ("own-finetune", "Qwen3-235B", "training.task=dpo"),
        ("own-finetune", "GPT-OSS-120B", "training.task=sft"),
        ("own-finetune", "Mixtral-8x22B", "training.export.merge=true"),
    ],
)
def test_a_large_run_passes_every_check(tmp_path, tokenizer, recipe, model, values):
    checks, printed = rehearse(tmp_path, tokenizer, recipe, model, values)
    stages = ["data"] if recipe == "own-pretrain" else ["import", "data"]
    assert checks == dict.fromkeys(["values", "sample", *stages, *AFTER_THE_STAGES], True), printed
    report = cli("report", tmp_path / "out", "--json").json
    assert [each["resumed_from"] for each in report["attempts"]] == [None, 4]
    assert "SIGKILL" in json.dumps(report["attempts"][0]["failure"])


def test_a_lost_optimizer_a_flipped_bit_and_a_missing_weight_each_fail_their_check(tmp_path, tokenizer, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FORGETS_THE_OPTIMIZER)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]]))
    run_locally = procedure.run_locally

    def run_and_damage(request, out, watcher):
        run_locally(request, out, watcher)
        shard = max(out.glob("checkpoints/iter_0000008/*.distcp"), key=os.path.getsize)
        content = bytearray(shard.read_bytes())
        content[len(content) // 2] ^= 1
        shard.write_bytes(content)
        weights = load_file(out / "export/model.safetensors")
        save_file({name: each.clone() for name, each in weights.items() if name != "lm_head.weight"}, tmp_path / "cut")
        (tmp_path / "cut").replace(out / "export/model.safetensors")

    monkeypatch.setattr(procedure, "run_locally", run_and_damage)
    checks, printed = rehearse(tmp_path, tokenizer, "own-pretrain", "Llama-3.1-8B")
    assert [name for name, passed in checks.items() if not passed] == ["repeat", "checksums", "generate"], printed


def test_the_benchmarks_are_tried_on_a_few_examples(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(LM_EVAL_WHEELS))
    values = f"training.evaluation.tasks=choice,training.evaluation.taskFolder={write_tasks(tmp_path / 'tasks')}"
    checks, printed = rehearse(tmp_path, tokenizer, "own-pretrain", "Llama-3.1-8B", values)
    assert checks == dict.fromkeys(["values", "sample", "data", *AFTER_THE_STAGES, "evaluate"], True), printed
    assert json.loads((tmp_path / "out/evaluation/step-8.json").read_text())["scores"][0]["examples"] == 4
