"""The folder of a run whose stages are JobSets of their own, or whose values changed in place."""

import dataclasses
import json

import pytest

from pilothouse_pod.records.artifact_format import log_file, timestamp
from pilothouse_pod.records.log_lines import CHANGE, Incident
from pilothouse_pod.spec.run import Stage
from support.commands import cli
from support.made_runs import CRASH, T0, exit_of, two_pods, write_attempt, write_pod

ATTEMPT_S = 205  # of ten steps


def chained(own_jobsets=True, **changes):
    sizes = {"import": (1, 1), "data": (1, 0), "train": (2, 4), "export": (1, 1)}
    stages = tuple(
        Stage(name=name, nodes=nodes, gpus_per_node=gpus, trains=name == "train", jobset=name if own_jobsets else "")
        for name, (nodes, gpus) in sizes.items()
    )
    return dataclasses.replace(two_pods(), stages=stages, **changes)


def write_stage(root, run, stage, at, outcome="succeeded", release="first", **ending):
    """It lasts 100 s."""
    ended = exit_of(outcome, at + 100, **ending)
    return write_pod(root, run, 0, at, [(at, "working")], ended, job=f"j{at:.0f}", stage=stage, release=release)


def rewrite(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def gpu_seconds(folder):
    return cli("report", folder, "--json").json["gpu_hours"] * 3600


@pytest.mark.parametrize(("own_jobsets", "import_s"), [(True, 100 + 50 + 100), (False, 100)])
def test_each_stage_costs_its_own_gpus_for_as_long_as_it_held_them(tmp_path, own_jobsets, import_s):
    run = chained(own_jobsets)
    write_stage(tmp_path, run, "import", T0 - 5150, "failed", failure=CRASH, will_restart=True)
    write_stage(tmp_path, run, "import", T0 - 5000)
    write_stage(tmp_path, run, "data", T0 - 4000)
    write_attempt(tmp_path, run, range(1, 11))
    write_stage(tmp_path, run, "export", T0 + 9000)
    report = cli("report", tmp_path, "--json").json
    assert (report["status"], report["goodput"]["wall_s"]) == ("succeeded", ATTEMPT_S)
    assert report["gpu_hours"] * 3600 == pytest.approx(import_s + 8 * ATTEMPT_S + 100)


def test_no_training_gpu_is_held_between_a_failed_release_and_the_training_of_the_next(tmp_path):
    run = chained()
    write_stage(tmp_path, run, "import", T0 - 1000)
    write_attempt(tmp_path, run, range(1, 11), "failed", failure=CRASH)
    write_stage(tmp_path, run, "import", T0 + 5000, release="second")
    write_attempt(tmp_path, run, range(11, 21), at=T0 + 6000, release="second")
    assert gpu_seconds(tmp_path) == pytest.approx(2 * (100 + 8 * ATTEMPT_S))


def test_a_run_is_not_listed_as_succeeded_before_its_export(tmp_path):
    def listed():
        (run,) = cli("artifacts", tmp_path, "--json").json
        return run["status"], run["attempts"]

    write_attempt(tmp_path / "run", chained(), range(1, 11))
    assert listed() == ("running", 1)
    write_stage(tmp_path / "run", chained(), "export", T0 + 1000)
    assert listed() == ("succeeded", 1)


@pytest.mark.parametrize(
    ("stage", "cause", "trained", "whole"),
    [
        ("export", "storage_full", True, True),
        ("export", "checkpoint_unreadable", True, False),
        ("data", "x", False, False),
    ],
)
def test_a_failed_export_says_that_the_training_succeeded(tmp_path, stage, cause, trained, whole):
    if trained:
        write_attempt(tmp_path, chained(), range(1, 11))
    write_stage(tmp_path, chained(), stage, T0 + 1000, "failed", failure=dataclasses.replace(CRASH, cause=cause))
    report, diagnosis = (cli(command, tmp_path, "--json").json for command in ("report", "diagnose"))
    assert (report["status"], diagnosis["status"], diagnosis["stage"]) == ("failed", "failed", stage)
    for failure in (report["failure"], diagnosis):
        assert failure["cause"] == cause and CRASH.summary in failure["summary"]
        assert ("training succeeded" in failure["summary"], "are whole" in failure["summary"]) == (trained, whole)
        assert (f"pilothouse export {tmp_path}" in (failure["advice"] or "")) == trained


@pytest.mark.parametrize(("own_jobsets", "status"), [(True, "failed"), (False, "running")])
def test_a_free_restart_of_another_stage_leaves_this_one_no_restart(tmp_path, monkeypatch, own_jobsets, status):
    run = chained(own_jobsets, resilience=dataclasses.replace(two_pods().resilience, max_restarts=1))
    write_stage(tmp_path, run, "import", T0, "interrupted")
    last = write_stage(tmp_path, run, "data", T0 + 200, "failed", failure=CRASH)
    rewrite(last / "start.json", restart_attempt=1)
    monkeypatch.setattr("time.time", lambda: T0 + 301)
    assert cli("report", tmp_path, "--json").json["status"] == status


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize(("asked", "checkpoint"), [("update", {}), ("rollback", {"step": 5, "rollback_id": "r"})])
def test_a_change_in_place_is_a_planned_stop_during_which_the_gpus_are_held(tmp_path, asked, checkpoint, paused):
    run = chained(revision="a")
    later = chained(revision="b", micro_batch_size=7, checkpoint=dataclasses.replace(run.checkpoint, **checkpoint))
    first, _ = write_attempt(tmp_path, run, range(1, 11), "interrupted")
    if not paused:
        with (first / log_file(0)).open("a") as log:
            log.write(f"{timestamp(T0 + 200)} [pilothouse] {Incident(CHANGE, 10, 'new values')}\n")
    begins = checkpoint.get("step", 10) + 1
    for pod in write_attempt(tmp_path, later, range(begins, begins + 10), at=T0 + ATTEMPT_S + 40, seconds=20):
        rewrite(pod / "start.json", last_pause=T0 + 200 if paused else 0)
    report = cli("report", tmp_path, "--json").json
    assert ([each["stopped_for"] for each in report["attempts"]], report["planned_stops_s"]) == ([asked, None], 40)
    assert (report["step_time_s"], report["settings"]["microBatchSize"]) == (20, "7")
    assert gpu_seconds(tmp_path) == pytest.approx(8 * (ATTEMPT_S + (0 if paused else 40) + 305))
    assert cli("diagnose", tmp_path, "--json").json["earlier"] == []
    assert asked in cli("diagnose", tmp_path, "--attempt", 1, "--json").json["summary"]
