"""Stalls, changed settings, and the curves beside the loss."""

import csv
import io

import pytest

from pilothouse.report.build import report_for
from support.commands import cli
from support.made_runs import (
    T0,
    bridge_line,
    exit_of,
    headline_log,
    nemo_line,
    run_of,
    two_pods,
    write_attempt,
    write_pod,
)


def folder_with(tmp_path, gaps, timed=None, after=None, usual=0.2):
    """40 steps. `gaps` and `timed` give a step another gap before it, and another time on its line."""
    run, now, lines = run_of("workload.gpus=4", recipe="smoke"), T0 + 10, []
    for step in range(1, 41):
        now += gaps.get(step, usual)
        lines.append((now, bridge_line(step, 40, (timed or {}).get(step, usual))))
        lines += [(now + delay, text) for delay, text in (after or {}).get(step, ())]
    write_pod(tmp_path, run, 0, T0, lines, exit_of("succeeded", now + 1), job="a")
    return report_for(str(tmp_path)).to_json()


def stalls(data):
    return [event["step"] for event in data["events"] if event["kind"] == "stall"]


@pytest.mark.parametrize(("step", "timed"), [(20, {}), (20, {20: 36.2}), (3, {})], ids=["between", "within", "early"])
def test_a_freeze_is_a_stall_and_not_useful_time(tmp_path, step, timed):
    data = folder_with(tmp_path, {step: 36.2}, timed)
    goodput = data["goodput"]
    assert (data["stalled_s"], goodput["useful_s"], stalls(data)) == (pytest.approx(36), pytest.approx(8), [step])
    assert sum(value for key, value in goodput.items() if key not in ("fraction", "wall_s")) == pytest.approx(
        goodput["wall_s"]
    )


def test_a_pause_shorter_than_a_step_is_a_stall_if_the_trainer_did_not_time_it(tmp_path):
    assert folder_with(tmp_path, {20: 100}, usual=60)["stalled_s"] == pytest.approx(40)


def test_a_stall_that_the_pod_told_of_is_listed_once(tmp_path):
    told = {20: [(0, "[pilothouse] warning: stall at step 20: no step for 36 s")]}
    assert stalls(folder_with(tmp_path, {20: 36.2}, after=told)) == [20]


SAVE = [(0, "saving checkpoint at iteration 19 to /c"), (36, "successfully saved checkpoint from iteration 19 to /c")]
SLOWER = dict.fromkeys(range(30, 41), 8)


@pytest.mark.parametrize(
    ("gaps", "timed", "after"),
    [
        ({20: 36.2}, {}, {19: SAVE}),
        ({20: 36.2}, {}, {19: [(36, " validation loss at iteration 19 | lm loss value: 2.0E+00 |")]}),
        ({2: 30}, {2: 30}, {}),
        ({step: 0 if step % 10 else 20 for step in range(1, 41)}, dict.fromkeys(range(1, 41), 2), {}),
        ({29: 3} | SLOWER, {29: 3} | SLOWER, {}),
    ],
    ids=["a save", "a validation", "warm-up", "buffered output", "a slowdown"],
)
def test_other_long_gaps_are_no_stalls(tmp_path, gaps, timed, after):
    data = folder_with(tmp_path, gaps, timed, after)
    assert (data["stalled_s"], stalls(data)) == (0, [])


def test_the_settings_that_changed_between_attempts_are_named(tmp_path):
    write_attempt(tmp_path, two_pods("training.learningRate=0.0003"), range(1, 21), "interrupted", saves=[20])
    write_attempt(
        tmp_path, two_pods("training.learningRate=0.0001", "training.parallelism.cp=2"), range(21, 51), at=T0 + 999
    )
    result = cli("report", tmp_path, "--json")
    (event,) = result.json["events"]
    assert (event["kind"], event["step"], event["attempt"]) == ("settings_changed", 20, 2)
    assert event["changes"] == {"learningRate": ["0.0003", "0.0001"], "parallelism.cp": ["1", "2"]}
    assert "learningRate from 0.0003 to 0.0001" in cli("report", tmp_path).out
    assert "parallelism.cp" in result.err


def test_gradient_norm_and_learning_rate_are_given_by_step(tmp_path):
    (tmp_path / "log").write_text(headline_log(range(1, 50)) + bridge_line(50, loss="vanished"))
    data = cli("report", tmp_path / "log", "--json").json
    assert data["grad_norm"] == {str(step): 1.162 for step in range(1, 50)} | {"50": None}
    assert data["learning_rate"] == {str(step): 2.4e-4 for step in range(1, 51)}
    row = next(csv.DictReader(io.StringIO(cli("report", tmp_path / "log", "--csv").out)))
    assert (row["grad_norm"], row["learning_rate"], row["validation_loss"]) == ("1.162", "0.00024", "")


def test_a_validation_loss_that_lightning_repeats_counts_once(tmp_path):
    repeated = {step: f" | val_loss: {9 - (step - 1) // 10}" for step in range(11, 31)}
    (tmp_path / "log").write_text("".join(nemo_line(step) + repeated.get(step, "") + "\n" for step in range(1, 31)))
    assert report_for(str(tmp_path / "log")).validation_loss == {10: 8, 20: 7}
