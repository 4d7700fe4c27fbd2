"""`update --decay-now`, the warning about a jump in the rate, and the editing of a programme's entries."""

import functools

import pytest

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.releases import entries
from pilothouse.releases.schedule_changes import decay_from, jump
from pilothouse.values.rendering import render
from pilothouse_pod.spec.curve import rate_at

BASE = {"engine": "smoke", "mode": "train", "schedule": "wsd", "learningRate": 0.001, "minLearningRate": 0}
SIZES = {"globalBatchSize": 8, "sequenceLength": 125, "tokens": "1M"}  # 1,000 steps of 1,000 tokens


@functools.cache
def run_with(*changes):
    request = Request(name="x").with_values({"training": BASE | SIZES, "artifacts.bucket": "logs", "workload.gpus": 4})
    return render(request.with_values(dict(changes))).run


@pytest.mark.parametrize(("schedule", "over", "steps"), [("wsd", None, 100), ("constant", "50k", 50)])
def test_the_rate_is_level_up_to_the_step_and_then_falls_to_the_new_end(schedule, over, steps):
    before = run_with(("training.schedule", schedule))
    after = run_with(*decay_from(before, 300, over).items())
    assert after.steps == 300 + steps and not jump(before, after, 300)
    assert [rate_at(after, 301 + done) for done in (0, steps // 2, steps)] == pytest.approx([0.001, 0.0005, 0])


@pytest.mark.parametrize(
    ("schedule", "step", "over"),
    [("wsd", 950, None), ("wsd", 300, "0.1"), ("constant", 300, None), ("cosine", 3, "9k")],
)
def test_a_decay_that_has_begun_or_has_no_length_is_refused(schedule, step, over):
    with pytest.raises(InputError):
        decay_from(run_with(("training.schedule", schedule)), step, over)


def test_a_longer_run_makes_the_rate_jump_only_once_its_decay_has_begun():
    before, longer = run_with(("training.schedule", "wsd")), run_with(("training.tokens", "2M"))
    found = jump(before, longer, 950)
    assert not jump(before, longer, 800) and (found.before, found.after) == pytest.approx((0.0005, 0.001))


def test_a_file_replaces_the_entries_but_for_what_commands_wrote_to_those_that_have_begun():
    chosen = {"parallelism": {"tp": 2}, "microBatchSize": 1}
    stored = [
        {"name": "a", "training": {"steps": 1, "learningRate": "1e-4"}, "workload": {"gpus": 8}},
        {"name": "b", "training": {"steps": 2, "decay": 0.5, **chosen}},
        {"name": "c", "training": {"steps": 3, **chosen}},
    ]
    file = [{"name": "a", "training": {"steps": 1, "learningRate": 0.0001}}]
    file += [{"name": name, "training": {"steps": 9}} for name in "bc"]
    asked = Request(name="x").with_values({"phases": file}).with_set("phases[2].training.seed=5,queue=null")
    values = entries.edit_all({"queue": "q", "phases": stored}, asked, begun="ab", ended="a")
    assert values["phases"][0] == stored[0] and values["queue"] is None
    assert [each["training"] for each in values["phases"][1:]] == [{"steps": 9, **chosen}, {"steps": 9, "seed": 5}]
