"""Branches on the real Megatron-Bridge: their weights, their rates and the documents that reach the model."""

import json
from collections import Counter

import pytest
from test_what_is_read import RECORDER, seen, texts_in, write
from test_whole_programme import assert_same_weights, phase
from tiny_runs import logged, losses, train, write_inputs

from pilothouse import api
from support.launchers import Finished
from support.small_model import Loaded

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(1200)]
TOKENS_A_STEP, PEAK, FLOOR = 4 * 64, 3e-3, 1e-4


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("branches"))
    (folder / "recorder.py").write_text(RECORDER)
    return folder


def start(work, name, training, **options):
    common = {"weights": "random", "learningRate": PEAK, "minLearningRate": FLOOR, "warmupSteps": 4}
    common["data"] = {"raw": [str(work / "text.jsonl")], "tokenizer": str(work / "tokenizer")}
    common["checkpoint"] = {"interval": 2, "async": False, "keep": -1}
    return train(work / name, work / "dense", common | training, patch=work / "recorder.py", **options)


@pytest.fixture(scope="module")
def cosine(work):
    return start(work, "cosine", {"steps": 16})


@pytest.fixture(scope="module")
def wsd(work):
    """Its decay runs from step 6 through the second phase."""
    phases = [
        {"name": "main", "training": {"steps": 12, "decay": 0.5}},
        {"name": "anneal", "training": {"steps": 4, "decay": 1}},
    ]
    return start(work, "wsd", {}, values={"phases": phases})


@pytest.fixture(scope="module")
def constant(work):
    return start(work, "constant", {"steps": 8, "schedule": "constant"})


def branch(parent, step, name, **training):
    out = parent.out.with_name(name)
    done = api.branch(parent.out, {"training": training}, step=step, out=out)
    assert done.succeeded, "".join(path.read_text() for path in out.glob("pods/*/*/log-*.txt"))[-5000:]
    assert done.held and not list(parent.out.glob("**/.pilothouse/hold-*"))
    return Finished(None, out, None)


def rates(run):
    """Bridge logs the rate that follows a step."""
    return logged(run, "learning rate")


def assert_falls_evenly(found, first, last, top, floor):
    wanted = {step: top + (floor - top) * (step - first) / (last - first) for step in range(first + 1, last + 1)}
    assert {step: rate for step, rate in found.items() if step > first} == pytest.approx(wanted, rel=1e-5)


def test_an_unchanged_branch_ends_with_its_parents_weights(cosine):
    run = branch(cosine, 2, "same")
    assert rates(run).items() <= rates(cosine).items() and list(rates(run)) == list(range(3, 17))
    assert_same_weights(run, cosine, 16)


def test_so_does_that_of_a_phase_whose_decay_runs_on_through_the_next(wsd):
    run = branch(wsd, 8, "same-phase")
    assert rates(run).items() <= rates(phase(wsd, "main")).items() and rates(run)[12] > 10 * FLOOR
    assert_same_weights(run, phase(wsd, "main"), 12)


@pytest.mark.parametrize("way", ["branch", "loadFrom"])
def test_an_anneal_reads_each_new_document_once_and_falls_from_where_the_cosine_was(work, cosine, way):
    tokenizer, texts = Loaded(work / "dense").tokenizer, write(work / "gold.jsonl", "Gold", 120)
    steps = sum(len(tokenizer(text).input_ids) + 1 for text in texts) // TOKENS_A_STEP
    data = {"raw": [str(work / "gold.jsonl")], "tokenizer": str(work / "tokenizer")}
    if way == "branch":
        run = branch(cosine, 10, way, tokens=steps * TOKENS_A_STEP, decay=1, data=data)
    else:
        loads = {"loadFrom": str(cosine.out / "checkpoints/iter_0000010"), "async": False}
        run = start(work, way, {"steps": 10 + steps, "decay": 1, "data": data, "checkpoint": loads})
    read = Counter(texts_in(tokenizer, seen(run)))
    assert set(read.values()) == {1} and read.keys() <= set(texts) and len(read) > 0.85 * len(texts)
    assert_falls_evenly(rates(run), 10, 10 + steps, rates(cosine)[10], FLOOR)
    assert not [each for each in api.report(run.out).warnings if "passes over" in each]


def test_a_share_decays_from_the_rate_that_a_decay_had_reached(wsd):
    found, reached = rates(branch(wsd, 10, "share", steps=8, decay=0.5)), rates(phase(wsd, "main"))[10]
    assert [found[step] for step in range(11, 15)] == pytest.approx([reached] * 4, rel=1e-5) and reached < 0.7 * PEAK
    assert_falls_evenly(found, 14, 18, reached, FLOOR)


def test_a_decay_from_within_the_warm_up_starts_at_once(constant):
    assert_falls_evenly(rates(branch(constant, 2, "early", steps=4, decay=1)), 2, 6, rates(constant)[2], FLOOR)


def test_four_times_the_batch_doubles_the_rate_and_a_decay_in_tokens_counts_those_steps(constant):
    found = rates(branch(constant, 6, "wide", globalBatchSize=16, steps=5, decay=3 * 4 * TOKENS_A_STEP))
    assert [found[7], found[8]] == pytest.approx([2 * PEAK] * 2)
    assert_falls_evenly(found, 8, 11, 2 * PEAK, 2 * FLOOR)


def test_with_only_the_optimizer_it_warms_up_again(cosine):
    found = rates(
        branch(cosine, 16, "again", steps=6, warmupSteps=3, learningRate=9e-4, checkpoint={"inherit": "optimizer"})
    )
    assert [found[17], found[18], found[19], found[22]] == pytest.approx([3e-4, 6e-4, 9e-4, 9e-5])


def test_another_task_starts_from_the_weights_and_holds_them_until_its_export(work, cosine):
    talk = [{"role": "user", "content": "Is the berth clear?"}]
    talks = [[*talk, {"role": "assistant", "content": f"The tide turns at berth {n}."}] for n in range(40)]
    (work / "chat.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in talks))
    tune = {"task": "lora", "steps": 2, "sequenceLength": 128, "data": {"chat": [str(work / "chat.jsonl")]}}
    run = branch(cosine, 16, "tuned", **tune, globalBatchSize=2, export={"enabled": True})
    assert list(losses(run)) == [1, 2] and losses(run)[1] < losses(cosine)[1] - 0.5
    assert (run.out / "export/model.safetensors").exists()
