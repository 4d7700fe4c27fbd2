"""When a run counts as behind its reference."""

from dataclasses import replace

import pytest

from pilothouse.local.evaluation import reference_env
from pilothouse_pod.spec.run import Evaluation
from pilothouse_pod.stages.evaluation_reference import compare, reference_records
from support.loopback_bucket import LoopbackBucket
from support.made_scores import record, write_scores
from support.pods import pod_of
from support.simulated_scores import alert_rate


def one(tokens, value, **fields):
    made = record(tokens, {"task": value}, tokens=tokens, chat=fields.pop("chat", False))
    return replace(made, scores=(replace(made.scores[0], **fields),))


@pytest.mark.parametrize(
    ("ours", "theirs", "both", "behind"),
    [
        (0.46, 0.5, {}, True),
        (0.475, 0.5, {}, False),  # 5 of one error, and 3.5 of both
        (0.54, 0.5, {}, False),
        (0.54, 0.5, {"higher_is_better": False}, True),
        (0.46, 0.5, {"higher_is_better": False}, False),
        (0.0, 0.25, {"error": 0.0, "examples": 4}, False),
        (1.1, 1.0, {"higher_is_better": False, "error": None}, True),
        (1.02, 1.0, {"higher_is_better": False, "error": None}, False),
    ],
)
def test_behind_is_worse_by_more_than_both_errors_explain(ours, theirs, both, behind):
    (found,) = compare([one(100, ours, **both)], [one(100, theirs, **both)])
    assert found.behind is behind


def test_the_more_scores_a_run_will_have_the_clearer_one_must_be():
    assert [compare([one(100, 0.465)], [one(100, 0.5)], steps)[0].behind for steps in (1, 300)] == [True, False]


def test_a_smaller_gap_counts_once_it_follows_another():
    found = compare([one(100, 0.468), one(200, 0.468)], [one(100, 0.5), one(200, 0.5)])
    assert [each.behind for each in found] == [False, True]


def test_a_run_that_has_caught_up_is_not_behind():
    found = compare([one(100, 0.2), one(200, 0.5)], [one(100, 0.5), one(200, 0.5)])
    assert [each.behind for each in found] == [True, False]


@pytest.mark.parametrize(("jump", "behind"), [(0, True), (0.03, False)])
def test_a_task_on_which_the_reference_jumps_about_needs_a_wider_gap(jump, behind):
    theirs = [one(1000 * n, 0.5 + jump * (n % 2)) for n in range(1, 9)]
    assert compare([one(8000, 0.455)], theirs)[0].behind is behind


def test_an_edited_task_is_compared_with_the_same_edition_under_either_name():
    assert compare([one(100, 0.1, task="task@abc", version="abc")], [one(100, 0.9, version="abc")])[0].behind


def test_the_reference_is_interpolated_by_tokens_and_never_extended():
    found = compare([one(tokens, 0.1) for tokens in (50, 99, 125, 200, 300)], [one(100, 0.4), one(200, 0.6)])
    assert {each.step: each.expected for each in found} == pytest.approx({99: 0.4, 125: 0.45, 200: 0.6})
    assert found[1].expected_error > 2 * found[0].expected_error


@pytest.mark.parametrize(
    "other", [{"metric": "f1"}, {"shots": 5}, {"examples": 7}, {"chat": True}, {"task": "else"}, {"version": "abc"}]
)
def test_scores_of_another_kind_are_not_compared(other):
    assert not compare([one(100, 0.1)], [one(100, 0.9, **other)])


def test_equal_runs_seldom_raise_the_alert_and_worse_ones_soon_do():
    assert alert_rate(100, 20, 20, noise=1.5, seed=1) <= 0.02
    assert alert_rate(30, 10, 10, noise=1.5, seed=1, worse=0.06, until=3) > 0.9


def test_a_programme_in_a_bucket_is_read_along_its_furthest_phase(tmp_path, monkeypatch):
    for step, phases in [(1, ("main",)), (2, ("main", "trial")), (3, ("main", "anneal"))]:
        write_scores(tmp_path / "bucket/old/phases" / phases[-1], step, {"a": 0.5}, phases=phases)
    run = replace(pod_of().run, evaluation=Evaluation(reference="gs://runs/old"))
    mounted = replace(run, buckets={str(tmp_path / "bucket"): "gs://runs"})
    assert sorted(each.step for each in reference_records(mounted)) == [1, 3]
    with LoopbackBucket(tmp_path / "bucket") as bucket:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url)
        for name, value in reference_env(run, tmp_path / "copy", pytest.fail).items():
            monkeypatch.setenv(name, value)
    assert sorted(each.step for each in reference_records(run)) == [1, 3]
