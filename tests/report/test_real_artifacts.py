"""Folders that the supervisor itself wrote: one now, and one in format 1 that every later release must read."""

import json
from pathlib import Path

import pytest

from support.commands import cli

# A local smoke run whose rank 1 was killed once, without its checkpoints, traceback frames and the machine's details.
# Never write it again with a newer release: add a folder for the newer format beside it.
FORMAT_1 = Path(__file__).with_name("format_1")


def test_a_format_1_folder_is_read(tmp_path):
    result = cli("report", FORMAT_1, "--json", "--html", tmp_path / "page.html")
    data = result.json
    assert (data["status"], data["warnings"], data["mfu"], data["published"]) == ("succeeded", [], None, None)
    attempts = [(each["outcome"], each["first_step"], each["last_step"]) for each in data["attempts"]]
    assert attempts == [("failed", 1, 6), ("succeeded", 5, 12)]
    assert data["attempts"][0]["failure"]["cause"] == "rank_killed"
    assert (list(data["loss"]), data["loss"]["12"]) == ([str(step) for step in range(1, 13)], 1.231768)
    assert data["step_time_s"] == pytest.approx(0.2422)
    assert data["tokens_per_s_per_gpu"] == pytest.approx(16 * 32 / 0.2422 / 4)
    assert all(seconds > 0 for seconds in data["goodput"].values())
    assert "local-1" in (tmp_path / "page.html").read_text()
    assert cli("artifacts", FORMAT_1, "--json").json[0]["attempts"] == 2


def test_the_pods_summary_agrees_with_the_report_on_a_real_run(tmp_path):
    sets = "workload.gpus=1,training.steps=6"
    data = cli("run", "smoke", "--platform", "local", "--set", sets, "--out", tmp_path, "--json").json
    summary = json.loads((tmp_path / "summary.json").read_text())
    for key in ("status", "last_step", "step_time_s", "tokens_per_s_per_gpu", "tflops_per_gpu", "mfu", "loss"):
        assert summary[key] == data[key], key
    assert (data["status"], len(data["loss"])) == ("succeeded", 6)
    assert (tmp_path / "summary.md").read_text().startswith("# smoke: succeeded")

    next(tmp_path.glob("pods/*/*/exit.json")).write_text("{")
    assert cli("report", tmp_path, "--json").json["status"] == "succeeded"  # from the supervisor's last line
