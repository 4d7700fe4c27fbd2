"""A resume is the same run, or a change that was asked for."""

import dataclasses
import functools
import shutil

import pytest
import yaml

from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import resolve_changes
from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.spec import identity
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.supervisor.checks import same_run
from support.checkpoint_folders import contents
from support.launchers import run_request
from support.small_model import write_model, write_text

FREE, IF_UNFINISHED, ON_REQUEST, NEVER = range(4)
CHANGES = {
    "workload.gpus": (16, FREE),
    "training.checkpoint.interval": (7, FREE),
    "training.export.folder": ("/shared/elsewhere", FREE),
    "training.learningRate": (1e-6, IF_UNFINISHED),
    "training.schedule": ("wsd", IF_UNFINISHED),
    "workload.arguments": (["optimizer.clip_grad=0.5"], IF_UNFINISHED),
    "training.data.raw": (["/shared/corrected"], ON_REQUEST),
    "training.seed": (0, ON_REQUEST),
    "training.globalBatchSize": (64, ON_REQUEST),
    "training.sequenceLength": (4096, ON_REQUEST),
    "training.steps": (500, ON_REQUEST),
    "training.weights": ("org/another", NEVER),
    "training.data.tokenizer": ("org/another", NEVER),
    "training.model": ("llama3_70b", NEVER),
}


@functools.cache
def deployments():
    values = {"training.tokens": None, "training.steps": 1000, "training.globalBatchSize": 256}
    request = request_for("own-continue", "a4x").with_values(values | {"training.learningRate": 1e-5})
    first, *others = resolve_changes(request, [{}, *({key: value} for key, (value, _) in CHANGES.items())])
    return first, dict(zip(CHANGES, others, strict=True))


def refusal(run, change_id="", finished=None, **ledger):
    first = deployments()[0]
    record = Ledger(**{"settings": settings(first), "inputs": identity.inputs_of(first)} | ledger)
    run = dataclasses.replace(run, checkpoint=dataclasses.replace(run.checkpoint, change_id=change_id))
    return " ".join(identity.refusal(run, record, identity.inputs_of(run), finished) or ())


@pytest.mark.parametrize("key", CHANGES)
def test_what_a_change_needs(key):
    run, rule = deployments()[1][key], CHANGES[key][1]
    found = [refusal(run, "a", finished=1000), refusal(run), refusal(run, "a")]
    assert list(map(bool, found)) == [rule >= IF_UNFINISHED, rule >= ON_REQUEST, rule == NEVER]
    assert all(key in text and "training.checkpoint.folder" in text for text in found if text)
    assert refusal(run, "a", change_ids=("a",)) == refusal(run)
    assert bool(refusal(run, name="another")) == (rule >= IF_UNFINISHED)


def test_the_same_or_a_longer_run_goes_on_and_so_does_one_whose_record_has_no_inputs():
    first = deployments()[0]
    assert not (refusal(first, finished=1000) or refusal(dataclasses.replace(first, steps=2000)))
    assert not refusal(first, inputs={})


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        ({"epochs": 2, "steps": 1004}, 1000),  # a few more examples
        ({"epochs": 2, "steps": 0}, 1000),  # which are not yet prepared
        ({"epochs": 3, "steps": 1500}, 1500),
        ({"steps": 2000, "global_batch_size": 128}, 1000),
        ({"steps": 1001}, 1001),
        ({"steps": 500}, 500),
    ],
)
def test_only_more_length_makes_a_finished_run_unfinished(change, steps):
    first = deployments()[0]
    ledger = Ledger(settings=settings(first) | ({"epochs": "2"} if "epochs" in change else {}))
    assert identity.steps_when_finished(dataclasses.replace(first, **change), ledger) == steps


def test_a_release_that_only_prepares_is_not_taken_for_another_run():
    run = deployments()[1]["training.learningRate"]
    assert not refusal(dataclasses.replace(run, stages=run.stages[:1]), name="another")


def test_large_files_are_told_apart_by_their_content_and_not_their_time_or_place(tmp_path):
    def digest(name, at=None):
        with (tmp_path / name).open("wb") as file:
            file.truncate(2**40)
            if at is not None:
                file.seek(at)
                file.write(b"x")
        return same_run._sampled([tmp_path / name])

    assert digest("a") == digest("b") and len({digest("a"), digest("b", 5), digest("c", 2**40 - 1)}) == 3


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_corrected_files_do_not_pass_for_the_finished_run_and_are_taken_up_on_request(tmp_path):
    text, out = write_text(tmp_path / "text.jsonl", range(500)), tmp_path / "out"
    values = {"training.mode": "train", "workload.gpus": 1, "training.steps": 2, "training.data.raw": [str(text)]}
    values |= {"training.data.tokenizer": str(write_model(tmp_path / "model")), "training.validation.interval": 0}
    values |= {"workload.arguments": ["model.vocab_size=4096"], "training.checkpoint.async": False}

    def deploy(**more):
        changes = {f"training.{key.replace('_', '.')}": value for key, value in more.items()}
        return run_request(request_for("smoke", "local").with_values(values | changes), out)

    assert deploy().outcome.succeeded
    made, recipe = contents(out / "checkpoints"), (out / "values.yaml").read_bytes()
    shutil.copy(text, tmp_path / "copy")
    (tmp_path / "copy").replace(text)
    assert deploy(checkpoint_keep=5).outcome.succeeded  # the same bytes, written again

    write_text(text, range(500, 1000))
    for run in (deploy(checkpoint_changeId="one"), deploy(steps=4)):
        assert run.record("exit.json")["failure"]["cause"] == "another_run" and identity.DATA_FILES in run.log()
    assert (contents(out / "checkpoints"), (out / "values.yaml").read_bytes()) == (made, recipe)

    run = deploy(steps=4, checkpoint_changeId="one")
    assert run.outcome.succeeded and identity.DATA_FILES in run.log() and (out / "checkpoints/iter_0000004").is_dir()
    training = yaml.safe_load((out / "values.yaml").read_text())["training"]
    assert training["steps"] == 4 and "changeId" not in training["checkpoint"]
