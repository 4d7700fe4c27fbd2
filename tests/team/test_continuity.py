"""Which changes a run's checkpoints can take."""

import functools
from dataclasses import replace

import pytest

from pilothouse.releases.continuity import cautions, layout_obstacle, obstacles
from support.commands import chart

TRAIN = "training.mode=train,training.data.allowMock=true,training.steps=1000,artifacts.bucket=logs,checks.layout=false"
CLAIM = "volumes.mounts={one:/c},training.checkpoint.folder=/c/run"
MOVED = "training.checkpoint.folder=/artifacts/a/c"
NEMO = "training.engine=nemo2,training.precision=bf16,training.fsdp=false"


@functools.cache
def rendered(*sets):
    return chart(TRAIN, *filter(None, sets), recipe="llama3-70b-fp8mx")


@pytest.mark.parametrize(
    ("before", "change", "expected"),
    [
        ("", "training.learningRate=1e-4,training.steps=2000,workload.gpus=128,training.globalBatchSize=256", None),
        ("", "training.parallelism.tp=4", None),
        ("", "training.model=llama3_8b,training.parallelism.tp=2", "tensors would not fit"),
        ("", "workload.arguments={model.num_layers=40}", "from 80 to 40"),
        ("", "training.steps=499", "has reached 500"),
        ("", "training.profile.nsys=true", "startStep=5 has passed"),
        ("training.profile.nsys=true", "training.steps=2000", None),
        ("", "artifacts.bucket=other", "would look in gs://other/"),
        (MOVED, "artifacts.bucket=other,training.checkpoint.loadFrom=/artifacts/a/c", "would look in gs://other/a/c"),
        (MOVED, "artifacts.bucket=other,training.checkpoint.loadFrom=/old/c,volumes.mounts={gs://logs/a:/old}", None),
        (CLAIM, "volumes.mounts={two:/c}", "of the claim one"),
        ("owner=ann", "owner=bo", "takeOver=true"),
        ("", "training.checkpoint.step=100", "pilothouse rollback"),
        ("", NEMO, "whose checkpoints differ"),
        (NEMO, "training.learningRate=1e-4", "takes the schedule from its checkpoint"),
    ],
)
def test_what_a_checkpoint_cannot_take_is_named(before, change, expected):
    found = "\n".join(obstacles(rendered(before), rendered(before, change), 500))
    assert expected in found if expected else not found


@pytest.mark.parametrize("reshardable", [False, True])
def test_a_run_of_an_earlier_release_takes_another_layout_only_if_it_is_reshardable(reshardable):
    now, after = rendered("").run, rendered("training.parallelism.tp=4").run
    earlier = replace(now, checkpoint=replace(now.checkpoint, any_layout=False, reshardable=reshardable))
    assert bool(layout_obstacle(earlier, after)) != reshardable
    assert not layout_obstacle(now, after) and not layout_obstacle(earlier, now)


def test_a_change_that_moves_the_data_is_only_a_warning():
    before, after = rendered(""), rendered("training.seed=7")
    assert not list(obstacles(before, after, 500))
    assert ["training.seed" in text for text in cautions(before.run, after.run)] == [True]
