"""A tiny model through a programme's phases on the real Megatron-Bridge."""

import json
import math

import pytest
import torch
from tiny_runs import logged, train, write_inputs
from validated import Reference, assert_figures, held_out, write_sets

from pilothouse.report.build import report_for
from pilothouse_pod.data import chat
from support.faults import Saboteur
from support.launchers import Finished
from support.saved_tensors import tensors
from support.small_model import Loaded, harbour_text, write_text

pytestmark = pytest.mark.timeout(1200)
TOKENS_A_STEP = 4 * 64


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("programme"))
    write_text(folder / "code.jsonl", range(2000, 2600))
    write_text(folder / "books.jsonl", range(3000, 3600))
    asked = [[{"role": "user", "content": f"Is berth {n} clear?"}] for n in range(40)]
    answers = [[{"role": "assistant", "content": text}] for text in harbour_text(range(40))]
    rude = [{"role": "assistant", "content": "Go and look."}]
    talks = [{"messages": question + answer} for question, answer in zip(asked, answers, strict=True)]
    pairs = [
        {"prompt": question, "chosen": answer, "rejected": rude}
        for question, answer in zip(asked, answers, strict=True)
    ]
    for name, records in (("chat", talks), ("pairs", pairs)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return folder


class KillsIn(Saboteur):
    def __init__(self, phase):
        super().__init__([("kill-rank", 0, 0)])
        self.victim = phase

    def started(self, stage, attempt, pods):
        super().started(stage, attempt, pods)
        self.armed = self.armed and f"-{self.victim}-workload-" in pods[0].name


def programme(work, name, phases, training=None, model="dense", **options):
    """From random weights, at the default rate and warm-up."""
    blend = [0.7, str(work / "text.jsonl"), 0.3, str(work / "code.jsonl")]
    common = {"weights": "random", "data": {"raw": blend, "tokenizer": str(work / "tokenizer")}}
    values = {"phases": phases, "workload.max_workload_restarts": 1} | options.pop("values", {})
    return train(work / name, work / model, common | (training or {}), values=values, **options)


def phase(run, name):
    return Finished(run.outcome, run.out / "phases" / name, run.watcher)


def assert_same_weights(ours, theirs, step):
    first, second = (tensors(each.out / f"checkpoints/iter_{step:07}") for each in (ours, theirs))
    assert first.keys() == second.keys()
    assert not [key for key in first if not torch.equal(first[key], second[key])]


def four_phases(work):
    chat = {"task": "sft", "epochs": 1, "sequenceLength": 128, "data": {"chat": [str(work / "chat.jsonl")]}}
    return [
        {"name": "main", "training": {"tokens": 6 * TOKENS_A_STEP}},
        {"name": "anneal", "training": {"tokens": 18 * TOKENS_A_STEP, "decay": 1, "checkpoint": {"interval": 10}}},
        {
            "name": "long",
            "inherit": "weights",
            "training": {
                "steps": 3,
                "sequenceLength": 128,
                "rope": {"base": 50000},
                "data": {"raw": [str(work / "books.jsonl")]},
            },
        },
        {"name": "chat", "training": chat},
    ]


def test_four_phases_with_a_kill_in_the_second_end_in_a_chat_model_and_two_give_the_weights_of_one_run(work):
    watcher = KillsIn("anneal")
    held = {"training.data.heldOut": 0.005}
    validating = {"schedule": "wsd", "validation": {"interval": 6, "sets": write_sets(work)}}
    run = programme(work, "four", four_phases(work), validating, watcher=watcher, values=dict(held))
    single = programme(work, "single", None, {"tokens": 24 * TOKENS_A_STEP, "decay": 18 * TOKENS_A_STEP}, values=held)

    starts = {each.name: len(list(each.glob("pods/[wt]*/*"))) for each in run.out.glob("phases/*")}
    assert (len(watcher.struck), starts) == (1, {"main": 1, "anneal": 2, "long": 1, "chat": 1})
    assert_same_weights(phase(run, "anneal"), single, 24)
    rates = logged(phase(run, "main"), "learning rate") | logged(phase(run, "anneal"), "learning rate")
    assert rates == logged(single, "learning rate")
    assert rates[2] == rates[6] > rates[8] > rates[24] > 0

    losses = {name: logged(phase(run, name), "lm loss") for name in ("main", "anneal", "long")}
    assert losses["long"][1] - losses["anneal"][24] < 0.2 * (losses["main"][1] - losses["anneal"][24])
    assert not list(run.out.glob("phases/*/pods/import-*")) + list(run.out.glob("phases/*/export"))
    export = Reference(run.out / "export")
    assert export.model.config.rope_parameters["rope_theta"] == 50000
    record = json.loads((run.out / "export/pilothouse-export.json").read_text())
    assert record["export_loss"] == pytest.approx(record["trainer_loss"], rel=0.02)
    report = report_for(str(run.out))
    assert [each["name"] for each in report.to_json()["phases"]] == ["main", "anneal", "long", "chat"]

    # The sets, and the first phase's sources, are still cut at that phase's length.
    contexts = {work / "text.jsonl": 64, work / "code.jsonl": 64, work / "books.jsonl": 128}
    wanted = export.of_the_sets() | {file: export.of_texts(held_out(file, 0.005), n) for file, n in contexts.items()}
    talks = [json.loads(line)["messages"] for line in (work / "chat.jsonl").read_text().splitlines()]
    wanted[work / "chat.jsonl"] = export.of_talks([min(talks, key=chat.draw_of)], 128)
    assert_figures(report, report.last_step_trained, wanted)
    assert list(report.validation_sets["talks"])[:5] == [6, 12, 18, 24, 27]


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "schedule"), [("dense", None), ("experts", "wsd"), ("dense", "linear")])
def test_three_phases_give_the_weights_of_one_run_wherever_they_are_cut(work, model, schedule):
    """The first cut is in the warm-up, and the second in the decay."""
    training = {"schedule": schedule, "warmupSteps": 4, "validation": {"interval": 5, "batches": 1}}
    phases = [{"name": name, "training": {"steps": steps}} for name, steps in (("a", 3), ("b", 26), ("c", 1))]
    options = {"model": model, "values": {"training.export.enabled": False}}
    split = programme(work, f"split-{model}-{schedule}", phases, training, **options)
    single = programme(work, f"whole-{model}-{schedule}", None, training | {"steps": 30}, model=model)
    assert_same_weights(phase(split, "c"), single, 30)


@pytest.mark.thorough
def test_the_rate_follows_a_growing_batch_on_more_gpus_and_warms_up_again_with_only_the_optimizer(work):
    phases = [
        {"name": "small", "training": {"steps": 6}},
        {"name": "large", "workload": {"gpus": 2}, "training": {"steps": 4, "globalBatchSize": 16}},
        {
            "name": "down",
            "training": {"steps": 4, "decay": 1, "globalBatchSize": 16, "parallelism": {"tp": 2}},
            "workload": {"gpus": 2},
        },
        {"name": "again", "inherit": "optimizer", "training": {"steps": 6, "schedule": "constant"}},
    ]
    training = {"learningRate": 1e-3, "warmupSteps": 2, "schedule": "wsd"}
    run = programme(work, "growing", phases, training, values={"training.export.enabled": False})
    rates = {step: rate for each in phases for step, rate in logged(phase(run, each["name"]), "learning rate").items()}
    # Megatron logs the rate for the step to come.
    expected = [0.5, 1, 1, 1, 1, 1, 2, 2, 2, 2, 1.55, 1.1, 0.65, 0.2, 0.5, 1, 1, 1, 1, 1]
    assert [rates[step] * 1e3 for step in range(1, 21)] == pytest.approx(expected, rel=1e-4)


@pytest.mark.thorough
def test_a_programme_run_again_trains_only_what_was_added_and_refuses_a_child_of_other_weights(work):
    phases = [{"name": "a", "training": {"steps": 3}}, {"name": "b", "inherit": "weights", "training": {"steps": 3}}]
    programme(work, "again", phases)
    run = programme(work, "again", [*phases, {"name": "c", "inherit": "weights", "training": {"steps": 2}}])
    assert [name for name in "abc" if "| lm loss" in phase(run, name).log(attempt=-2 if name == "c" else -1)] == ["c"]
    assert json.loads((run.out / "export/pilothouse-export.json").read_text())["step"] == 2

    phases[0]["training"]["steps"] = 5
    run = programme(work, "again", phases, succeeds=False)
    assert phase(run, "b").record("exit.json")["failure"]["cause"] == "another_run"


@pytest.mark.thorough
def test_preference_tuning_follows_as_the_fifth_phase_on_the_newer_bridge(work):
    pairs = {"task": "dpo", "steps": 6, "learningRate": 3e-4, "sequenceLength": 128, "globalBatchSize": 8}
    pairs["data"] = {"chat": [str(work / "pairs.jsonl")]}
    phases = [*four_phases(work), {"name": "align", "training": pairs}]
    run = programme(work, "five", phases, values={"workload.envs": [{"name": "OMP_NUM_THREADS", "value": "1"}]})
    losses = report_for(str(phase(run, "align").out)).loss
    assert losses[1] == pytest.approx(math.log(2), abs=1e-3)  # the reference is the chat phase's model
    assert losses[6] < 0.9 * losses[1]
    card = (run.out / "export/README.md").read_text()
    assert all(f"tiny-{each['name']}" in card for each in phases)
    assert Loaded(run.out / "export").model.config.rope_parameters["rope_theta"] == 50000
