"""A programme's folder, and the folder of a run that began from another's checkpoint."""

import csv
import dataclasses
import io
import shutil
import time

import pytest

from pilothouse import api
from pilothouse.logs import stored
from pilothouse_pod.spec.run import Span
from support.checkpoint_folders import files_of, write
from support.commands import cli
from support.loopback_bucket import LoopbackBucket
from support.made_programmes import STEP_TOKENS, branching_runs, write_stage, write_training, write_whole
from support.made_runs import CRASH, T0, exit_of, loss_at, two_pods, write_attempt, write_pod

TOKENS = [20 * STEP_TOKENS, 8 * STEP_TOKENS, 10 * 2 * STEP_TOKENS, 12 * 4 * STEP_TOKENS]


@pytest.fixture
def whole(tmp_path):
    return write_whole(tmp_path / "x")


def report(folder, *flags):
    return cli("report", folder, "--json", *flags).json


def column(found, key):
    return [phase[key] for phase in found["phases"]]


def test_the_phases_make_one_curve_and_a_side_branch_is_beside_it(whole):
    found = report(whole)
    assert (found["name"], found["status"], found["last_step"], found["total_steps"]) == ("x", "succeeded", 42, 42)
    assert column(found, "name") == ["main", "trial", "anneal", "long"]
    assert column(found, "parent") == [None, "main", "main", "anneal"]
    assert (column(found, "first_step"), column(found, "last_step")) == ([1, 21, 21, 31], [20, 28, 30, 42])
    assert (column(found, "tokens"), found["tokens_trained"]) == (TOKENS, sum(TOKENS))
    assert found["loss"] == {str(step): loss_at(step if step <= 30 else step - 30) for step in range(1, 43)}
    assert list(found["learning_rate"]) == list(found["metrics"]["loss scale"]) == list(found["loss"])
    assert list(found["phases"][1]["loss"]) == [str(step) for step in range(21, 29)]
    assert [(each["phase"], each["first_step"], each["repeated_steps"]) for each in found["attempts"]] == [
        *(("main", 1, 0), ("trial", 21, 0), ("anneal", 21, 2), ("anneal", 26, 0), ("long", 31, 0))
    ]
    from_python = api.report(whole)
    assert (from_python.tokens_trained, list(from_python.phases)) == (sum(TOKENS), found["phases"])


def test_each_phase_has_its_own_speed_and_time_and_cost_add_up(whole):
    found = report(whole, "--price", 2)
    assert (column(found, "step_time_s"), found["step_time_s"], found["figures_of"]) == ([10, 10, 20, 50], 50, "long")
    assert found["phases"][3]["tokens_per_s_per_gpu"] == pytest.approx(4 * STEP_TOKENS / 50 / 4)
    lasted = [305, 185, 300 + 205, 705]
    assert found["gpu_hours"] * 3600 == pytest.approx(8 * sum(lasted[:3]) + 4 * lasted[3] + 2 * 100)
    assert found["cost_usd"] == pytest.approx(sum(column(found, "cost_usd"))) == pytest.approx(2 * found["gpu_hours"])
    between = (400 - 305) + (1000 - 905)
    assert (found["goodput"]["wall_s"], found["goodput"]["useful_s"]) == (sum(lasted) + between, 200 + 80 + 200 + 600)


def test_starting_it_again_does_not_count_a_finished_phase_as_waiting(whole):
    before = report(whole)["goodput"]["wall_s"]
    at, line = T0 + 1705, "[pilothouse] all 20 steps are done: found a finished checkpoint from /c at iteration 20"
    for index in range(2):
        ended = exit_of("succeeded", at + 105)
        write_pod(
            whole / "phases/main",
            branching_runs()["main"],
            index,
            at,
            [(at, line)],
            ended,
            job="again",
            release="second",
        )
    assert report(whole)["goodput"]["wall_s"] == before + 105


def test_a_phase_whose_folder_was_deleted_is_left_out_with_a_warning(whole):
    shutil.rmtree(whole / "phases/main")
    found = report(whole)
    assert (found["status"], found["last_step"], found["tokens_trained"]) == ("succeeded", 42, sum(TOKENS[1:]))
    assert len(found["warnings"]) == 1


def test_the_csv_and_the_text_name_each_phase(whole):
    rows = list(csv.DictReader(io.StringIO(cli("report", whole, "--csv").out)))
    assert [int(row["step"]) for row in rows if row["phase"] == "long"] == list(range(31, 43))
    assert [int(row["step"]) for row in rows if row["repeated_later"] == "1"] == [26, 27]
    text = cli("report", whole).out
    assert "trial (side branch)" in text and "31 to 42" in text


@pytest.mark.parametrize("export", ["trial", "long"])
def test_it_has_not_succeeded_without_every_export(whole, export):
    shutil.rmtree(whole / f"phases/{export}/pods/export-0000")
    assert (report(whole)["status"], report(whole)["current_phase"]) == ("running", export)
    write_stage(whole, export, "export", T0 + 3000, "failed", failure=CRASH)
    assert (report(whole)["status"], cli("artifacts", whole, "--json").json[0]["status"]) == ("failed", "failed")


def test_phases_that_have_not_begun_are_shown_and_a_later_failure_waits_for_its_turn(tmp_path):
    (tmp_path / "values.yaml").write_text("phases: [{name: long, from: anneal, training: {steps: 12}}]")
    now = time.time()
    write_stage(tmp_path, "trial", "data", now - 300)
    write_stage(tmp_path, "anneal", "data", now - 200, "failed", failure=CRASH)
    write_training(tmp_path, "main", range(1, 11), None, at=now - 250)
    found = report(tmp_path)
    assert (found["status"], found["failure"], found["last_step"], found["total_steps"]) == ("running", None, 10, 42)
    assert column(found, "status") == ["running", "waiting", "failed", "not started"]
    assert (column(found, "last_step"), column(found, "tokens")) == (
        [10, None, None, None],
        [10 * STEP_TOKENS, 0, 0, 0],
    )
    assert CRASH.summary in cli("report", tmp_path).out
    diagnosis = cli("diagnose", tmp_path, "--json").json
    assert (diagnosis["phase"], diagnosis["stage"], diagnosis["cause"]) == ("anneal", "data", CRASH.cause)
    assert "iteration       10/" in cli("logs", tmp_path).out
    assert cli("logs", tmp_path, "--phase", "anneal").out == "data of anneal\n"
    assert cli("logs", tmp_path, "--phase", "other").code == cli("diagnose", tmp_path, "--phase", "other").code == 2


def test_following_a_folder_goes_on_with_the_next_phase(tmp_path, monkeypatch):
    write_training(tmp_path, "main", range(1, 21))
    acts = [
        lambda: write_stage(tmp_path, "trial", "export", T0 + 500),
        lambda: write_stage(tmp_path, "anneal", "data", T0 + 700, "failed", failure=CRASH),
    ]
    monkeypatch.setattr(stored.time, "sleep", lambda _: acts.pop(0)())
    assert cli("logs", tmp_path, "-f").out == "export of trial\ndata of anneal\n"


def test_a_bucket_reads_like_the_folder_and_its_checkpoints_are_not_listed(whole, tmp_path, monkeypatch):
    write(files_of(whole / "phases/main/checkpoints", 20))
    with LoopbackBucket(tmp_path) as bucket:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url)
        remote = cli("report", "gs://runs/x", "--json").out
        (listed,) = cli("artifacts", "gs://runs", "--json").json
        files = [each["path"] for each in cli("artifacts", "gs://runs", "--files", "--json").json]
    assert remote == cli("report", whole, "--json").out.replace(str(whole), "gs://runs/x")
    assert (listed["location"], listed["status"], listed["attempts"]) == ("gs://runs/x", "succeeded", 5)
    assert set(files) == {str(path.relative_to(tmp_path)) for path in whole.glob("phases/*/pods/*/*/*")}


def test_checkpoints_lists_every_phase_under_its_own_steps(whole):
    write(files_of(whole / "phases/main/checkpoints", 20) + files_of(whole / "phases/long/checkpoints", 12))
    listed = cli("checkpoints", whole, "--json").json
    assert [(each["phase"], each["step"], each["complete"]) for each in listed] == [
        ("main", 20, True),
        ("long", 12, True),
    ]
    assert cli("checkpoints", whole, "--phase", "long", "--json").json == listed[1:]


def test_compare_takes_a_programme_as_its_phases_or_as_one_among_others(whole, tmp_path):
    phases = cli("compare", whole, "--json").json["runs"]
    assert [each["tokens_trained"] for each in phases] == TOKENS
    parents = [each["parent"] and (each["parent"]["name"], each["parent"]["inherited"]) for each in phases]
    assert parents == [None, ("x-main", "schedule"), ("x-main", "schedule"), ("x-anneal", "weights")]
    write_whole(tmp_path / "y")
    both = cli("compare", tmp_path, "--json", "--html", tmp_path / "page.html").json
    assert ([each["tokens_trained"] for each in both["runs"]], both["differences"]) == ([sum(TOKENS)] * 2, {})


def test_a_run_from_another_runs_checkpoint_names_it_and_counts_from_there(tmp_path):
    run = two_pods()
    checkpoint = dataclasses.replace(
        run.checkpoint, load_from="/artifacts/base/checkpoints", skip_steps=(Span(44, 45),)
    )
    write_attempt(tmp_path, dataclasses.replace(run, checkpoint=checkpoint), [41, 42, 43, *range(46, 51)])
    found = report(tmp_path)
    assert (found["parent"]["name"], found["parent"]["step"]) == ("base", 40)
    assert found["tokens_trained"] == 8 * run.global_batch_size * run.sequence_length
    assert "base at step 40" in cli("report", tmp_path).out


def test_a_local_programme_has_failed_when_any_phases_data_has(tmp_path, monkeypatch):
    for name, run in branching_runs().items():
        monkeypatch.setitem(branching_runs(), name, dataclasses.replace(run, embedded=True))
    write_stage(tmp_path, "main", "data", T0)
    write_stage(tmp_path, "long", "data", T0 + 200, "failed", failure=CRASH)
    found = report(tmp_path)
    assert (found["status"], found["current_phase"], found["failure"]["cause"]) == ("failed", "long", CRASH.cause)
    assert cli("report", tmp_path, "--html", tmp_path / "page.html").code == 0


def test_a_folder_that_is_only_named_phases_is_no_programme(tmp_path):
    write_attempt(tmp_path / "phases/one", two_pods(), range(1, 5))
    (listed,) = cli("artifacts", tmp_path, "--json").json
    assert (listed["location"], listed["phases"]) == (str(tmp_path / "phases/one"), [])
