"""The figures of a step's line that have no field of their own in the report."""

import math

from pilothouse.report.build import report_for
from pilothouse.report.trace import MAX_METRICS
from support.commands import cli
from support.made_runs import CRASH, T0, bridge_line, loss_at, nemo_line, two_pods, write_attempt

ALWAYS = {"loss scale", "number of skipped iterations", "number of nan iterations"}


def report_on(tmp_path, lines):
    (tmp_path / "log").write_text("".join(f"2026-01-02T03:04:05.678Z {line}\n" for line in lines))
    return report_for(str(tmp_path / "log"))


def test_each_figure_keeps_its_name_sign_and_steps(tmp_path):
    def figures(step):
        always = {"mtp_1 loss": step / 4, "mtp_2 loss": step / 8, "layer.3/drift (%)": (-10.0) ** (step - 3)}
        return always | ({"now and then": step} if step in (2, 4) else {}) | {"z_loss": math.inf if step == 5 else 0}

    lines = [bridge_line(step, metrics=figures(step)) for step in (1, 2, 2, 3, 4, 5)]
    report = report_on(tmp_path, lines)
    found = report.to_json()["metrics"]
    assert set(found) == ALWAYS | set(figures(2))
    for name in figures(2):
        logged = {str(step): figures(step)[name] for step in range(1, 6) if name in figures(step)}
        assert found[name] == logged | ({"5": None} if name == "z_loss" else {})
    assert report.loss == {step: loss_at(step) for step in range(1, 6)}


def test_a_name_that_ends_like_one_of_megatrons_does_not_replace_it(tmp_path):
    figures = {"head lr": 7.0, "my loss": 8.0, "teacher lm loss": 9.0, "head grad norm": 10.0}
    report = report_on(tmp_path, [bridge_line(1, metrics=figures)])
    assert (report.loss, report.learning_rate, report.grad_norm) == ({1: 11}, {1: 2.4e-4}, {1: 1.162})
    assert {name: report.metrics[name][1] for name in figures} == figures


def test_a_figure_that_was_cut_short_is_left_out_and_nemos_last_is_not(tmp_path):
    line = bridge_line(1, metrics={"aux": 12345.0})
    assert report_on(tmp_path, [line[: line.index("aux: ") + 9]]).metrics == {}
    assert report_on(tmp_path, [nemo_line(1) + " | aux: 0.25"]).metrics == {"aux": {1: 0.25}}


def test_names_without_end_are_cut_off(tmp_path):
    lines = [bridge_line(step, 500, metrics={f"expert {step}": 1.0}) for step in range(1, 500)]
    assert len(report_on(tmp_path, lines).metrics) == MAX_METRICS


def test_a_step_that_was_done_again_has_the_later_attempts_figures(tmp_path):
    run, failed = two_pods("training.steps=9"), {"failure": CRASH, "will_restart": True}
    write_attempt(tmp_path, run, range(1, 7), "failed", metrics=lambda step: {"old": step, "both": 1}, **failed)
    write_attempt(tmp_path, run, range(4, 10), at=T0 + 1000, metrics=lambda step: {"both": 2, "new": -step})
    found = cli("report", tmp_path, "--json").json["metrics"]
    assert found["old"] == {"1": 1, "2": 2, "3": 3}
    assert found["both"] == {str(step): 1 if step < 4 else 2 for step in range(1, 10)}
    assert found["new"] == {str(step): -step for step in range(4, 10)}
