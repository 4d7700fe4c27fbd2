"""`plan`, `command` and `--model` for a programme, and the plan of a run that goes on from another's checkpoint."""

import functools
import json
import math

import pytest
import yaml
from model_configs import REAL, written

from pilothouse import api
from pilothouse.planning.default_layout import with_phase_layouts
from pilothouse.planning.plan import make_plan
from pilothouse.values.models import with_model
from pilothouse.values.recipes import all_recipes, request_for
from pilothouse.values.rendering import given_values, render_all
from support.commands import cli

EXAMPLE = """
training: {mode: train, schedule: wsd, sequenceLength: 4096}
workload: {gpus: 256}
phases:
  - {name: main, training: {tokens: 4T, data: {raw: [0.85, /text/web, 0.15, /text/code]}}}
  - {name: anneal, training: {tokens: 400B, decay: 1, data: {raw: [0.5, /text/web, 0.5, /text/best]}}}
  - {name: long, inherit: weights, workload: {gpus: 128},
     training: {tokens: 50B, sequenceLength: 65536, data: {raw: [/text/books]}}}
  - {name: chat, workload: {gpus: 32}, training: {task: sft, epochs: 2, data: {chat: [/text/chat]}}}
  - {name: align, workload: {gpus: 32}, training: {task: dpo, epochs: 1, data: {chat: [/text/pairs]}}}
"""
STORAGE = {"artifacts.bucket": "logs", "volumes.mounts": ["gs://text:/text"]}
ONE_RUN = ("own-pretrain", "--gpus", "256", "--price", "10", "--set", "training.sequenceLength=4096")


@pytest.fixture
def example(tmp_path):
    (tmp_path / "whole.yaml").write_text(EXAMPLE)
    return str(tmp_path / "whole.yaml")


def programme(folder, *phases, **training):
    training = {"model": "llama3_8b", "precision": "bf16", "globalBatchSize": 16, "sequenceLength": 1024} | training
    values = {"training": training, "workload": {"gpus": 8}, "phases": list(phases)}
    (folder / "mine.yaml").write_text(yaml.safe_dump(values))
    return folder / "mine.yaml"


def phase(name, steps, *raw, **entry):
    return {"name": name, "training": {"steps": steps, "data": {"raw": list(raw) or ["/text/a"]}}, **entry}


@functools.cache
def shipped():
    return cli("plan", "programme", "--price", "10", "--json").json


def test_each_phase_is_priced_as_a_run_of_its_own_length_would_be():
    found = shipped()
    main, anneal, long, chat, _ = found["phases"]
    alone = cli("plan", *ONE_RUN, "--set", "training.tokens=400B,training.globalBatchSize=1024", "--json").json
    assert (anneal["steps"], anneal["tokens"]) == (alone["steps"], 400e9)
    assert (anneal["first_step"], long["first_step"]) == (main["steps"] + 1, 1)
    for key in ("days", "cost_usd"):
        assert anneal[key] == pytest.approx(alone["estimate"][key], rel=0.005)
        assert found[key] == found["estimate"][key] == pytest.approx(main[key] + anneal[key] + long[key], abs=0.02)
    assert (found["tokens"], found["gpus"], long["gpus"]) == (4.45e12, 256, 128)
    assert (chat["steps"], chat["days"], chat["cost_usd"], found["uncounted"]) == (None, None, None, ["chat", "align"])
    assert any("chat and align" in text for text in found["warnings"])


def test_the_rate_goes_on_from_one_phase_to_the_next_and_falls_in_the_anneal():
    main, anneal, *_ = shipped()["phases"]
    peak = main["learning_rate"]
    assert (main["first_learning_rate"], main["last_learning_rate"], anneal["first_learning_rate"]) == (0, peak, peak)
    assert anneal["last_learning_rate"] == pytest.approx(peak / 10, rel=1e-3)


def test_branches_run_side_by_side_and_each_reads_on_from_their_parent(tmp_path):
    web, best = tmp_path / "web.jsonl", tmp_path / "best.jsonl"
    for path in (web, best):
        path.write_text((json.dumps({"text": "abc " * 4096}) + "\n") * 200)  # 50 steps' worth
    phases = [
        phase("main", 40, str(web)),
        phase("short", 20, 0.5, str(web), 0.5, str(best)),
        phase("long", 30, str(web), **{"from": "main"}),
    ]
    found = api.plan(programme(tmp_path, *phases), price=1000).json
    main, short, long = found["phases"]
    assert short["start_day"] == long["start_day"] == main["days"]
    assert found["days"] == pytest.approx(main["days"] + long["days"], abs=1.1e-4) and found["gpus"] == 16
    assert found["cost_usd"] == pytest.approx(sum(each["cost_usd"] for each in found["phases"]), abs=0.02)
    uses = {each["name"]: (each["phases"], each["epochs"]) for each in found["data_sources"]}
    assert uses == {str(web): (["main", "long"], pytest.approx(1.4)), str(best): (["short"], pytest.approx(0.2))}
    assert sum("1.40 times" in text for text in found["warnings"]) == 1


def test_a_fault_in_one_phase_makes_the_plan_invalid_and_names_it(tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"messages": 3}\n')
    chat = {"name": "chat", "training": {"task": "sft", "data": {"chat": [str(tmp_path / "chat.jsonl")]}}}
    result = cli("plan", programme(tmp_path, phase("main", 5), chat), "--json")
    assert (result.code, [each["valid"] for each in result.json["phases"]]) == (1, [True, False])
    assert [text.partition(":")[0] for text in result.json["problems"]] == ["phase chat"]


@pytest.mark.parametrize("model", ["qwen3_30b_a3b", "Qwen2.5-72B"])
def test_with_a_model_the_example_can_be_deployed_as_it_is(example, tmp_path, model):
    tokenizer = "Qwen/Qwen3-30B-A3B"
    if model in REAL:
        model = tokenizer = str(written(tmp_path / "model", REAL[model]).parent)
    mounts = {"volumes.mounts": ["gs://text:/text", f"gs://models:{tmp_path}"]}
    request = with_model(request_for(example).with_values(STORAGE | mounts), model)
    runs = [each.run for each in render_all(with_phase_layouts(request, lambda _: None))]
    assert [(run.gpus, run.data.tokenizer, make_plan(run).problems) for run in runs] == [
        (gpus, tokenizer, ()) for gpus in (256, 256, 128, 32, 32)
    ]
    assert (runs[1].layout, runs[1].global_batch_size) == (runs[0].layout, runs[0].global_batch_size)
    assert [stage.name for stage in runs[0].stages if stage.name == "import"] == ["import"] * (model not in tokenizer)


def test_a_config_brings_the_tokenizer_beside_it(example, tmp_path):
    config = str(written(tmp_path / "model", REAL["Llama-3.1-8B"]))
    assert "data" not in given_values(with_model(request_for(example), config))["training"]
    (tmp_path / "model/tokenizer.json").write_text("{}")
    training = given_values(with_model(request_for(example), config))["training"]
    assert training["data"] == {"tokenizer": str(tmp_path / "model")} and "weights" not in training


def test_a_phase_that_has_no_layout_takes_its_parents_and_one_that_fits_none_is_named(tmp_path):
    first = phase("main", 5)
    first["training"]["parallelism"] = {"tp": 2, "pp": 2}
    config = written(tmp_path / "model", REAL["Llama-3.1-8B"])
    words = ("plan", programme(tmp_path, first, phase("more", 5)), "--model", config)
    found = cli(*words, "--json").json
    assert [each["layout"]["pp"] for each in found["phases"]] == [2, 2]
    assert any("training.data.tokenizer" in text for text in found["warnings"])
    refused = cli(*words, "--set", "phases[1].workload.gpus=1,phases[1].training.sequenceLength=65536")
    assert refused.code == 2 and "phase more:" in refused.err


def test_another_model_drops_only_the_recipes_own_layouts_and_tokenizer():
    request = request_for("programme").with_set("phases[4].training.parallelism.tp=4")
    _, _, long, chat, align = (each["training"] for each in given_values(with_model(request, "llama3_70b"))["phases"])
    assert ("parallelism" in long, "tokenizer" in chat["data"], align["parallelism"]) == (False, False, {"tp": 4})
    assert given_values(with_model(request, "llama3_8b"))["phases"] == given_values(request)["phases"]


@pytest.mark.thorough
@pytest.mark.parametrize("platform", [each.platform for each in all_recipes() if each.name == "programme"])
def test_the_recipe_fits_with_no_layout_chosen_for_it(platform):
    assert [make_plan(each.run).problems for each in render_all(request_for("programme", platform))] == [()] * 5


def test_a_flag_that_phases_override_is_noticed_or_refused(tmp_path):
    file = programme(tmp_path, phase("main", 5), phase("more", 5, workload={"gpus": 4}))
    result = cli("plan", file, "--gpus", "16", "--json")
    assert [each["gpus"] for each in result.json["phases"]] == [16, 4] and "phases[1].workload.gpus" in result.err
    assert cli("plan", file, "--max_steps", "9").code == 2


@pytest.mark.thorough
@pytest.mark.parametrize("words", ["plan --tokens 1B", "plan --phase x", "command --phase x", "tune"])
def test_what_is_for_one_run_or_for_no_phase_is_refused(words):
    result = cli(*words.split(), "programme")
    assert result.code == 2 and "phase" in result.err.splitlines()[-1]


@pytest.mark.thorough
def test_a_suggestion_changes_its_own_phase(tmp_path):
    file = programme(tmp_path, phase("main", 5), phase("more", 5, workload={"gpus": 4}))
    found = cli("plan", file, "--phase", "more", "--suggest", "--top", "3", "--json").json["suggestions"]
    last = next(each for each in found if each["layout"]["dp"] < 4)
    main, more = cli("plan", file, *last["flags"], "--json").json["phases"]
    assert (main["gpus"], main["layout"]["dp"], more["layout"]) == (8, 8, last["layout"])


def test_command_shows_each_phase():
    found = cli("command", "programme", "--json", "--origins").json["phases"]
    assert [each["name"] for each in found] == ["main", "anneal", "long", "chat", "align"]
    origins = {each["key"]: each["origin"] for each in found[2]["origins"]}
    assert origins["workload.gpus"] == "the phase long" and "training.weights" not in origins
    assert "65536" in " ".join(found[2]["argv"]) and "65536" not in " ".join(found[1]["argv"])


@pytest.mark.parametrize(
    "start",
    [
        "training.tokens=3.5T,training.checkpoint.loadFrom=/shared/ck/iter_0400000",
        "training.tokens=3.5T,training.checkpoint.loadFrom=FOLDER",
        "training.tokens=null,training.steps=17233,training.checkpoint.branch=true,"
        "training.checkpoint.loadFrom=/shared/ck/iter_0400000",
    ],
)
def test_a_run_from_a_checkpoint_is_priced_from_its_step(tmp_path, start):
    (tmp_path / "iter_0400000").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("400000")
    words = ("plan", *ONE_RUN, "--json", "--set", "training.globalBatchSize=2048", "--set")
    mount = f"volumes.mounts={{gs://other:{tmp_path}}}"
    found = cli(*words, f"{start.replace('FOLDER', str(tmp_path))},{mount}").json
    alone = cli(*words, "training.tokens=null,training.steps=17233").json
    assert (found["steps"], found["last_step"]) == (17233, math.ceil(3.5e12 / 2048 / 4096))
    assert found["estimate"]["cost_usd"] == pytest.approx(alone["estimate"]["cost_usd"], rel=0.005)
    assert found["checkpoints"]["held"] <= math.ceil(17233 / found["checkpoints"]["interval"])


def test_a_checkpoint_of_unknown_step_is_a_warning():
    found = cli("plan", *ONE_RUN, "--json", "--set", "training.checkpoint.loadFrom=/shared/ck").json
    assert found["first_step"] == 1 and any("/shared/ck" in text for text in found["warnings"])
