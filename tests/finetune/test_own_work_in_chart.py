"""The stages, schedule and export of a user's own run, as the chart resolves them."""

import pytest

from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.command import PodFacts
from support.commands import chart, refusal

NEW, MORE, TUNE = "own-pretrain", "own-continue", "own-finetune"


@pytest.mark.parametrize(
    ("recipe", "order"),
    [
        (NEW, ["data", "workload", "export"]),
        (MORE, ["import", "data", "workload", "export"]),
        (TUNE, ["import", "data", "train", "export"]),
    ],
)
def test_each_journey_has_its_stages_in_order(recipe, order):
    assert [each["spec"]["replicatedJobs"][0]["name"] for each in chart(recipe=recipe).jobsets] == order


def test_each_stage_has_its_own_size():
    stages = chart("queue=a4x,training.data.pods=3", recipe=NEW).run.stages
    assert [(stage.nodes, stage.gpus_per_node) for stage in stages] == [(3, 0), (2, 4), (1, 1)]


def test_a_prepared_run_reads_what_its_stages_wrote_alone():
    whole, prepared = (chart(*sets, recipe=MORE).run for sets in ((), ("training.finetune.prepared=true",)))
    assert [stage.name for stage in prepared.stages] == ["workload", "export"]
    assert trainer_command(prepared, (), PodFacts()) == trainer_command(whole, (), PodFacts())


@pytest.mark.parametrize(
    ("tokens", "steps"), [("2T", 1_907_349), ("1.5b", 1431), ("1048576", 1), ("1048577", 2), ("3e9", 2862), (3e9, 2862)]
)
def test_tokens_become_enough_steps(tokens, steps):
    assert chart(recipe=NEW, values={"training.tokens": tokens, "training.globalBatchSize": 128}).run.steps == steps


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        ("training.schedule=linear", {"scheduler.lr_decay_style=linear"}),
        ("training.schedule=wsd", {"scheduler.lr_decay_style=WSD", "scheduler.lr_wsd_decay_iters=476"}),
        ("training.seed=0", {"rng.seed=0"}),
    ],
)
def test_the_schedule_and_the_seed_reach_the_trainer(sets, words):
    assert words <= set(trainer_command(chart(sets, recipe=NEW).run, (), PodFacts()).argv)


@pytest.mark.parametrize(
    ("recipe", "sets", "message"),
    [
        (NEW, "training.tokens=lots", "training.tokens=lots"),
        (NEW, "training.tokens=0", "training.tokens=0"),
        (NEW, "training.steps=10", "training.tokens"),
        (NEW, "training.data.chat={/shared/c.jsonl}", "training.task"),
        (TUNE, "training.data.raw={/shared/t}", "training.data.chat"),
        (NEW, "training.data.paths={/shared/p}", "keep one"),
        (NEW, "training.data.raw={text.jsonl}", "absolute path on a mount"),
        (NEW, "training.data.raw={/elsewhere}", "on no mount"),
        (TUNE, "training.data.maskDocuments=true", "goes with training.data.raw or .paths"),
        (TUNE, "training.data.heldOut=5", "write 0.05 for 5%"),
        (TUNE, "training.data.chat={2,/shared/a}", "takes no weights"),
        (NEW, "training.export.merge=true", "is for an adapter"),
        (NEW, "training.export.folder=/tmp/model", "durable storage"),
        (NEW, "training.export.folder=/shared", "holds other things"),
        ("llama3-8b-bf16", "training.export.enabled=true,artifacts.bucket=logs", "saves none"),
    ],
)
def test_what_cannot_work_is_refused(recipe, sets, message):
    assert message in refusal(sets, recipe=recipe)


@pytest.mark.parametrize(
    ("recipe", "length"),
    [
        (NEW, "training.tokens=10B"),
        (NEW, "training.tokens=null,workload.arguments={train.train_iters=5000}"),
        (TUNE, "training.steps=300"),
    ],
)
def test_a_run_on_own_data_does_not_lose_its_model_for_want_of_a_mode(recipe, length):
    unsaved = (length, "training.checkpoint.folder=null,training.export.folder=null,artifacts.bucket=logs")
    assert "set training.mode=train" in refusal(*unsaved, "training.mode=null", recipe=recipe)
    assert chart(*unsaved, "training.mode=train", recipe=recipe).run.checkpoint.folder
    assert not chart(*unsaved, "training.mode=benchmark", recipe=recipe).run.checkpoint.folder


def test_a_short_trial_on_own_data_runs_and_says_that_it_saves_nothing():
    unsaved = "training.mode=null,training.steps=20,training.checkpoint.folder=null,training.export.folder=null"
    assert any("set training.mode=train" in notice for notice in chart(unsaved, recipe=TUNE).run.notices)
