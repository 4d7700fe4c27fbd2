"""DPO on the real Megatron-Bridge 0.8.0, against TRL. The runs find the library as any local run does."""

import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from model_configs import tiny
from real_bridge import installed
from tiny_runs import STILL, by_transformers, logged, losses, packs_of, train
from validated import Reference, assert_figures, write_sets

from pilothouse.local.standins import crash
from pilothouse.report.build import report_for
from pilothouse_pod.data import chat
from pilothouse_pod.data.pairs import pair_of
from support.small_model import TOKENS, Loaded, random_model, write_model, write_text

pytestmark = [pytest.mark.timeout(1200), pytest.mark.thorough]
BETA = 0.2
PAIRS = [
    {"prompt": "Berth? " * 5, "chosen": "No.", "rejected": "The tide is low, and the pilot is ashore."},
    {"prompt": "Why?", "chosen": "Wait for the flood, then go slowly. " * 2, "rejected": "Go."},
    {"prompt": "Fog?", "chosen": "Yes, all day.", "rejected": "None at all."},
    {"prompt": "Wind?", "chosen": "South.", "rejected": "Four, and rising."},
]


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps(each) + "\n" for each in pairs))
    return str(path)


def pairs_of_words(count):
    """Some words are always preferred to the others, and a step shows only a few of them."""
    good = ["time", "work", "day", "water", "school", "book", "law", "air", "fire", "mind"]
    bad = ["year", "life", "world", "food", "home", "art", "war", "land", "light", "body"]
    draw = random.Random(0)
    return [
        {"prompt": f"A word, boat {n}?", "chosen": f"Say {draw.choice(good)}", "rejected": f"Say {draw.choice(bad)}"}
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    installed("newer-bridge")
    folder = tmp_path_factory.mktemp("dpo")
    write_model(folder / "tokenizer")
    random_model(folder / "dense", tiny("llama", vocab_size=TOKENS, num_hidden_layers=4), folder / "tokenizer")
    experts = tiny("qwen3_moe", vocab_size=TOKENS, norm_topk_prob=True, moe_intermediate_size=128)
    random_model(folder / "experts", experts, folder / "tokenizer")
    write_pairs(folder / "four.jsonl", PAIRS)
    write_pairs(folder / "words.jsonl", pairs_of_words(80))
    return folder


def run_of(work, name, training, *overrides, model="dense", data="four.jsonl", env=None, values=None, **options):
    given = {"task": "dpo", "globalBatchSize": 8, "schedule": "constant", "warmupSteps": 0, "learningRate": 2e-4}
    given |= {"sequenceLength": 128, "dpo": {"beta": BETA}, "data": {"chat": [str(work / data)], "heldOut": 0}}
    envs = [{"name": name, "value": value} for name, value in ({"OMP_NUM_THREADS": "1"} | (env or {})).items()]
    values = {"workload.envs": envs} | (values or {})
    return train(work / name, work / model, given | training, *overrides, values=values, **options)


def by_trl(policy, reference, out, pairs=PAIRS):
    """The loss, the norm of its gradient, and that gradient by weight."""
    out.mkdir()
    given = {"policy": str(policy), "reference": str(reference), "pairs": pairs, "beta": BETA, "out": str(out)}
    given["adapter"] = (policy / "adapter_config.json").exists()
    env = os.environ | {"PYTHONPATH": f"{installed('trl')}{os.pathsep}{installed('bridge')}", "HF_HUB_OFFLINE": "1"}
    program = [sys.executable, Path(__file__).with_name("trl_reference.py"), json.dumps(given)]
    printed = subprocess.check_output(program, env=env, text=True)
    return *json.loads(printed.splitlines()[-1]), torch.load(out / "gradients.pt")


def assert_step_matches(run, step, wanted):
    """The margins are differences of sums in bf16, so a loss that is not the first is less exact."""
    found = losses(run)[step], logged(run, "grad norm")[step]
    print("ours", found, "TRL", wanted[:2])
    assert found == (pytest.approx(wanted[0], abs=1e-5 if step == 1 else 0.01), pytest.approx(wanted[1], rel=0.02))


@pytest.fixture(scope="module")
def at_the_start(work):
    return by_trl(work / "dense", work / "dense", work / "trl")


def test_the_first_step_is_trls_and_so_is_the_next_after_a_resume(work, at_the_start):
    one = run_of(work, "full", {"steps": 1, "export": {"enabled": True}})
    assert_step_matches(one, 1, at_the_start)
    assert losses(one)[1] == pytest.approx(math.log(2), abs=1e-6)

    # Adam's first step goes against the sign of the gradient.
    before, after = (Loaded(each).model.state_dict() for each in (work / "dense", one.out / "export"))
    for name, gradient in at_the_start[2].items():
        moved = (after[name] - before[name]).sign()
        if gradient.dim() == 2:  # a norm's weights are too large for bf16 to show the step
            assert (moved * gradient).sum() / (moved * gradient).abs().sum() < -0.99, name

    wanted = by_trl(one.out / "export", work / "dense", work / "trl-full")
    assert wanted[0] < 0.65
    assert_step_matches(run_of(work, "full", {"steps": 2}), 2, wanted)


def test_the_policy_and_the_reference_both_have_the_rope_of_a_longer_context(work):
    rope = {"base": 50, "yarnFactor": 8, "originalLength": 16}
    run = run_of(work, "yarn", {"steps": 1, "learningRate": 1e-12, "rope": rope, "export": {"enabled": True}})
    assert Loaded(run.out / "export").model.config.rope_parameters["factor"] == 8
    assert_step_matches(run, 1, by_trl(run.out / "export", run.out / "export", work / "trl-yarn"))


def test_an_adapters_steps_are_trls(work):
    lora = {"dpo": {"beta": BETA, "lora": True}, "export": {"enabled": True, "merge": False}}
    still = run_of(work, "still", lora | {"steps": 1, "learningRate": 1e-12})
    assert_step_matches(still, 1, by_trl(still.out / "export", work / "dense", work / "trl-still"))
    one = run_of(work, "lora", lora | {"steps": 1, "learningRate": 5e-4})
    wanted = by_trl(one.out / "export", work / "dense", work / "trl-lora")
    assert wanted[0] < 0.65
    # Another file has to be scored anew, and by the model without its adapter.
    write_pairs(work / "reversed.jsonl", PAIRS[::-1])
    again = lora | {"steps": 2, "learningRate": 5e-4, "checkpoint": {"interval": 1, "changeId": "new"}}
    assert_step_matches(run_of(work, "lora", again, data="reversed.jsonl"), 2, wanted)


@pytest.mark.parametrize(
    ("gpus", "training"),
    [
        (2, {"microBatchSize": 4}),
        (2, {"parallelism": {"tp": 2}}),
        (3, {"parallelism": {"pp": 3, "layout": "Et|tt|tL"}}),
        (2, {"parallelism": {"pp": 2, "vp": 2}}),
    ],
    ids=["dp", "tp", "pp", "vp"],
)
def test_every_layout_has_trls_first_step(work, at_the_start, request, gpus, training):
    run = run_of(work, request.node.callspec.id, training | {"steps": 2}, gpus=gpus)
    assert_step_matches(run, 1, at_the_start)
    assert losses(run)[2] < 0.65


def test_the_balancing_loss_of_experts_does_not_drown_the_preferences(work):
    run = run_of(work, "moe", {"steps": 1, "parallelism": {"ep": 2}}, model="experts", gpus=2)
    assert_step_matches(run, 1, by_trl(work / "experts", work / "experts", work / "trl-experts"))


def on_words(work, **more):
    data = {"chat": [str(work / "words.jsonl")], "heldOut": 0.25}
    saves = {"interval": 4, "async": False}
    return {"data": data, "checkpoint": saves} | more


@pytest.fixture(scope="module")
def whole(work):
    return run_of(work, "whole", on_words(work, epochs=1, validation={"interval": 1}))


def test_in_one_epoch_the_accuracy_on_held_out_pairs_rises(whole):
    made = json.loads(next(whole.out.glob("pods/data-*/*/files/prepared.json")).read_text())
    trained, held = (part["records"] for part in made["parts"])
    report = report_for(str(whole.out))
    accuracy = list(report.to_json()["preference_accuracy"].values())
    print(accuracy)
    assert trained + held == 80 and len(accuracy) == len(report.loss) == math.ceil(trained / 4)
    assert accuracy[0] < 0.9 < accuracy[-1]
    assert all(share * held == pytest.approx(round(share * held), abs=1e-4) for share in accuracy)  # each counts once


def test_sets_and_the_chosen_answers_are_scored_beside_the_preferences(work):
    validation = {"interval": 1, "sets": write_sets(work)}
    training = on_words(work, steps=2, validation=validation, tensorboard=True, parallelism={"pp": 2}) | STILL
    run = run_of(work, "sets", training | {"sequenceLength": 64}, gpus=2)
    report, reference = report_for(str(run.out)), Reference(work / "dense")
    held = [each for each in map(pair_of, pairs_of_words(80)) if chat.draw_of(each.prompt) < 0.25 * 2**64]
    chosen = reference.of_talks(each.chosen.messages for each in held)
    assert_figures(report, 2, reference.of_the_sets() | {work / "words.jsonl": chosen})
    assert report.validation_loss == pytest.approx({1: math.log(2), 2: math.log(2)}, abs=1e-3)
    events = b"".join(file.read_bytes() for file in run.out.rglob("*tfevents*"))
    assert b"validation/notes" in events and b"bits per byte/talks" in events


def test_a_run_that_is_killed_and_later_lengthened_keeps_its_reference(work, whole):
    restarts = {"workload.max_workload_restarts": 1}
    killed = run_of(work, "killed", on_words(work, steps=8), env={crash.VARIABLE: "6"}, values=restarts)
    assert [each.resumed_from for each in report_for(str(killed.out)).history.attempts][-1] == 4
    assert "the reference model has scored" not in killed.log() and "gives back the trainer's loss" in killed.log()
    longer = run_of(work, "killed", on_words(work, epochs=1))
    assert "the reference model has scored" in longer.log()
    assert losses(longer) == losses(whole)


def test_it_goes_on_from_a_fine_tune_of_the_older_release_and_the_export_stops(work):
    talks = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in PAIRS]
    write_pairs(work / "talks.jsonl", talks)
    tuning = {"task": "sft", "dpo": None, "steps": 40, "learningRate": 3e-3, "globalBatchSize": 4}
    sft = run_of(work, "sft", tuning | {"export": {"enabled": True}}, data="talks.jsonl")
    start = {"checkpoint": {"pretrained": str(sft.out / "checkpoints")}, "export": {"enabled": True}}
    run = run_of(work, "aligned", start | {"steps": 1, "learningRate": 1e-5})
    releases = [report_for(str(each.out)).history.versions["megatron-bridge"] for each in (sft, run)]
    assert releases == ["0.5.1", "0.8.0"]
    assert_step_matches(run, 1, by_trl(sft.out / "export", sft.out / "export", work / "trl-sft"))
    model = Loaded(run.out / "export")
    question = [{"role": "user", "content": "Fog?"}]
    prompt = model.tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    assert model.continues(prompt) == "Yes, all day.<|im_end|>"


def test_an_unknown_image_with_an_older_library_is_refused_by_the_first_pod(work):
    own = {"env": {"PYTHONPATH": str(installed("bridge"))}, "values": {"workload.image": "example.org/ours:1"}}
    run = run_of(work, "old", {"steps": 1}, succeeds=False, **own)
    assert len(run.attempts) == 1 and run.record("exit.json")["failure"]["cause"] == "bad_configuration"
    assert "0.5.1" in run.console()


def test_pre_training_has_the_same_losses_on_both_releases(work):
    data = {"raw": [str(write_text(work / "text.jsonl"))]}
    training = {"task": "pretrain", "dpo": None, "data": data, "steps": 4, "weights": str(work / "dense")}
    older = run_of(work, "older", training)
    newer = run_of(work, "newer", training, values={"workload.image": "nvcr.io/nvidia/nemo:26.12"})
    assert report_for(str(newer.out)).history.versions["megatron-bridge"] == "0.8.0"
    assert losses(newer) == pytest.approx(losses(older), rel=1e-3)


def test_a_fine_tune_on_the_newer_release_has_the_loss_of_transformers_and_resumes_under_another_layout(work):
    write_pairs(work / "answers.jsonl", [{"prompt": each["prompt"], "completion": each["chosen"]} for each in PAIRS])
    options = {"data": "answers.jsonl", "values": {"workload.image": "nvcr.io/nvidia/nemo:26.12"}}
    tuning = {"task": "sft", "dpo": None, "globalBatchSize": 2, "sequenceLength": 192, "learningRate": 1e-12}
    first = run_of(work, "tuned", tuning | {"steps": 1}, **options)
    loss, norm = by_transformers(work / "dense", packs_of(first))
    assert len(packs_of(first)) == 2
    again = run_of(work, "tuned", tuning | {"steps": 2, "parallelism": {"tp": 2}}, gpus=2, **options)
    assert losses(again) == pytest.approx({1: loss, 2: loss}, rel=0.002)
    assert logged(again, "grad norm") == pytest.approx({1: norm, 2: norm}, rel=0.015)
