"""The rehearsal of a programme: its small copy, and whole ones on the real Megatron-Bridge."""

import json

import pytest
import yaml
from model_configs import REAL, written
from real_bridge import installed

from pilothouse.local import library
from pilothouse.local.runner import local_request
from pilothouse.rehearsal import made_up, procedure
from pilothouse.values.rendering import render_all
from support import ROOT
from support.commands import cli
from support.small_model import TOKENS, write_model, write_text

pytestmark = pytest.mark.slow
FIRST = ["data", "train", "resume", "repeat", "proof", "checksums"]
LATER = ["data", "train", "inherit", "checksums"]


class Started(Exception):
    pass


def example(folder, tokenizer):
    """The manual's, with its data in `folder`."""
    web, best, books = (
        str(write_text(folder / f"{name}.jsonl", range(200 * n, 200 * n + 200)))
        for n, name in enumerate(("web", "best", "books"))
    )
    (folder / "pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in made_up.pairs()))
    long = {"tokens": "50B", "sequenceLength": 65536, "rope": {"base": 5e6}, "data": {"raw": [books]}}
    chat = {"task": "sft", "epochs": 2, "data": {"chat": [f"{ROOT}/examples/chat.jsonl"]}}
    align = {"task": "dpo", "epochs": 1, "data": {"chat": [str(folder / "pairs.jsonl")]}}
    return {
        "training": {"mode": "train", "schedule": "wsd", "sequenceLength": 4096, "data": {"tokenizer": str(tokenizer)}},
        "workload": {"gpus": 256},
        "phases": [
            {"name": "main", "training": {"tokens": "4T", "data": {"raw": [web]}}},
            {"name": "anneal", "training": {"tokens": "400B", "decay": 1, "data": {"raw": [0.5, web, 0.5, best]}}},
            {"name": "long", "inherit": "weights", "workload": {"gpus": 128}, "training": long},
            {"name": "chat", "workload": {"gpus": 32}, "training": chat},
            {"name": "align", "workload": {"gpus": 32}, "training": align},
        ],
    }


def rehearse(folder, values, model="Llama-3.1-8B"):
    (folder / "whole.yaml").write_text(yaml.safe_dump(values))
    config = written(folder / "model", REAL[model] | {"vocab_size": TOKENS})
    result = cli("rehearse", folder / "whole.yaml", "--model", config, "--out", folder / "out", "--json")
    assert result.code == (0 if result.json["passed"] else 1)
    return {check["name"]: check["passed"] for check in result.json["checks"]}, result.out


@pytest.fixture
def values(tmp_path, monkeypatch):
    """Of a rehearsal that raises Started, with the phases of its copy, where the pods would start."""

    def stop(request, out, _):
        raise Started(*(each.run for each in render_all(local_request(request, out))))

    monkeypatch.setattr(procedure, "run_locally", stop)
    monkeypatch.setattr(library, "require", lambda **_: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    (tmp_path / "tokenizer").mkdir()
    made_up.write_tokenizer(tmp_path / "tokenizer")
    return example(tmp_path, tmp_path / "tokenizer")


def copy_of(folder, values):
    with pytest.raises(Started) as started:
        pytest.fail(rehearse(folder, values)[1])
    return started.value.args


def test_the_copy_has_each_phases_task_links_schedule_rope_and_kind_of_layout(tmp_path, values):
    main, anneal, long, chat, align = runs = copy_of(tmp_path, values)
    assert [(run.task, run.checkpoint.inherit, run.origin.step, run.steps) for run in runs[1:]] == [
        ("pretrain", "schedule", 8, 12),
        *((task, "weights", 0, 4) for task in ("pretrain", "sft", "dpo")),
    ]
    assert (anneal.curve.peak, anneal.curve.falls, anneal.curve.end) == (main.learning_rate, 8, 12)
    assert main.data.raw[0] == anneal.data.raw[1] != anneal.data.raw[3]
    assert [run.rope.base for run in runs] == [0, 0, 5e6, 5e6, 5e6]
    assert (long.sequence_length, long.layout.cp, main.sequence_length, main.gpus) == (256, 2, 128, 1)
    assert (chat.export.folder, align.export.folder) == ("", str(tmp_path / "out/export"))


@pytest.mark.thorough
@pytest.mark.parametrize("unreachable", [0, 3])
def test_all_phases_have_one_vocabulary_though_a_tokenizer_is_out_of_reach(tmp_path, values, unreachable):
    for number, entry in enumerate(values["phases"]):
        is_gated = (number < 3) == (unreachable < 3)
        entry["training"]["data"]["tokenizer"] = "gated/model" if is_gated else str(tmp_path / "tokenizer")
    (tmp_path / "tokenizer/merges.txt").touch()  # tells the real one from the stand-in
    (used,) = {run.data.tokenizer for run in copy_of(tmp_path, values)}
    assert (tmp_path / used / "merges.txt").exists() == (unreachable == 0)


def test_a_bad_record_in_the_last_phase_fails_before_anything_trains(tmp_path, values):
    values["phases"][1:4] = []
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "Is berth 3 free?", "chosen": "Yes."}\n')
    checks, _ = rehearse(tmp_path, values)
    assert checks == {"main/values": True, "align/values": True, "main/sample": True, "align/sample": False}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    installed("bridge")
    return write_model(tmp_path_factory.mktemp("rehearsals") / "tokenizer")


@pytest.mark.thorough
@pytest.mark.timeout(2400)
def test_every_phase_passes_its_checks(tmp_path, tokenizer):
    checks, printed = rehearse(tmp_path, example(tmp_path, tokenizer), "Llama-3.3-70B")
    after = {"main": FIRST, "anneal": LATER, "long": LATER, "chat": LATER}
    after["align"] = [*LATER, "export", "agreement", "generate"]
    names = [f"{phase}/{name}" for phase, own in after.items() for name in ("values", "sample", *own)]
    assert checks == dict.fromkeys(names, True), printed
    assert json.loads((tmp_path / "out/export/config.json").read_text())["rope_theta"] == 5e6


@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_the_phases_of_a_model_with_experts_pass_on_two_ranks(tmp_path, tokenizer):
    values = example(tmp_path, tokenizer)
    values["phases"] = values["phases"][::3]
    for entry in values["phases"]:
        entry["workload"] = {"gpus": 256}
    checks, printed = rehearse(tmp_path, values, "Qwen3-235B")
    assert all(checks.values()) and "chat/generate" in checks and "EP2" in printed, printed


@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_a_bad_template_in_the_last_phase_fails_its_data(tmp_path, tokenizer):
    values, own = example(tmp_path, tokenizer), write_model(tmp_path / "chat-tokenizer")
    (own / "chat_template.jinja").write_text("{{ raise_exception('no such role') }}")
    values["phases"] = values["phases"][::3]
    values["phases"][1]["training"]["data"]["tokenizer"] = str(own)
    checks, printed = rehearse(tmp_path, values)
    assert [name for name, passed in checks.items() if not passed] == ["chat/data"], printed
