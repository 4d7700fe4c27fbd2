"""training.validation.sets, from the values to the run."""

import pytest

from pilothouse.releases.change import preparation_of
from pilothouse_pod.spec.validation import files_of_sets, validated_pairs
from support.commands import chart, refusal
from support.made_programmes import render_phases

TRAIN = {"training.model": "llama3_8b", "training.mode": "train", "artifacts.bucket": "runs"}
TRAIN |= {"volumes.mounts": ["gs://text:/text"], "training.steps": 100}
PATHS = TRAIN | {"training.data": {"paths": ["/text/a"], "tokenizer": "/text/tokenizer"}}
SETS = {"training.validation.sets": {"wiki": ["/text/a=b.jsonl", "/text/*.txt"], "chat": "/text/chat", "gone": None}}


def test_sets_bring_a_data_stage_to_a_run_on_tokens_and_a_change_prepares_again():
    plain, run = chart(values=PATHS).run, chart(values=PATHS | SETS).run
    assert files_of_sets(run) == {"chat": ["/text/chat"], "wiki": ["/text/a=b.jsonl", "/text/*.txt"]}
    assert [stage.name for stage in run.stages] == ["data", *(stage.name for stage in plain.stages)]
    assert run.data == plain.data and validated_pairs(run) == 500
    assert preparation_of(chart(values=PATHS | {"training.validation.sets.wiki": ["/text/b"]}).run) != preparation_of(
        run
    )


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"training.validation.sets": {"a b": ["/text/a"]}}, '"a b"'),
        ({"training.validation.sets": {"a": []}}, "sets.a"),
        ({"training.validation.sets": {"a": ["hf://datasets/a/b"]}}, "hf://datasets/a/b"),
        ({"training.validation.sets": {"a": ["/elsewhere/a"]}}, "/elsewhere/a"),
        (SETS | {"training.data": {"paths": ["/text/a"]}}, "training.data.tokenizer"),
        (SETS | {"training.engine": "nemo2"}, "training.validation.sets"),
    ],
)
def test_sets_that_cannot_be_scored_are_refused(values, named):
    assert named in refusal(values=PATHS | values)


def test_the_grace_period_has_room_for_the_pairs_that_dpo_validates_on():
    dpo = TRAIN | {"training.task": "dpo", "training.data.chat": ["/text/pairs"], "training.globalBatchSize": 16}
    dpo |= {"resilience.stepTime": "10s", "workload.gpus": 8, "training.parallelism": {"tp": 1, "pp": 1}}
    run, plain = (chart(values=dpo | more).run for more in ({}, {"training.validation.interval": 0}))
    assert run.resilience.grace_s - plain.resilience.grace_s == run.validation.batches * 5 == 315


def test_each_phase_may_have_sets_of_its_own():
    phases = [{"name": name, "training": {"steps": 9, "validation": {"sets": {name: ["/text/x"]}}}} for name in "ab"]
    assert [part.run.validation.sets for part in render_phases(phases)] == [("a=/text/x",), ("b=/text/x",)]
