"""What a run cost."""

import pytest

from support.commands import cli
from support.made_runs import T0, headline_log, two_pods, write_attempt


@pytest.mark.parametrize(("outcome", "between_s"), [("failed", 795), ("interrupted", 0)])
def test_the_wait_for_a_restart_is_paid_for_and_a_pause_is_not(outcome, between_s, tmp_path):
    run = two_pods()
    write_attempt(tmp_path, run, range(1, 11), outcome, will_restart=True)  # 205 s
    write_attempt(tmp_path, run, range(11, 21), at=T0 + 1000)
    report = cli("report", tmp_path, "--json", "--price", "3").json
    assert report["gpu_hours"] == pytest.approx(run.gpus * (2 * 205 + between_s) / 3600, rel=1e-3)
    assert report["useful_gpu_hours"] == pytest.approx(run.gpus * 200 / 3600)
    assert report["cost_usd"] == pytest.approx(3 * report["gpu_hours"])


def test_the_cost_is_shown_only_with_a_price(tmp_path):
    write_attempt(tmp_path, two_pods(), range(1, 11), seconds=79.5)  # 8 GPUs for a quarter of an hour
    assert "$8.00 at $4 a GPU-hour, $0.93" in cli("report", tmp_path, "--price", "4").out
    plain = cli("report", tmp_path).out
    assert "GPU-hours" in plain and "$" not in plain


def test_a_log_that_names_no_gpus_has_no_cost_and_says_so(tmp_path):
    (tmp_path / "run.log").write_text(headline_log())
    report = cli("report", tmp_path / "run.log", "--json", "--price", "4").json
    assert report["cost_usd"] is None and "cost" in report["warnings"][-1]
