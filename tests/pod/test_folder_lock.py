"""What attempts leave for each other in the checkpoint folder: the lock on it, and the failures so far."""

import dataclasses
import threading

import pytest

from pilothouse_pod.engines.command import Command
from pilothouse_pod.node.check import CheckContext
from pilothouse_pod.records import log_lines
from pilothouse_pod.records.artifact_format import Exit, Failure
from pilothouse_pod.spec.run import Checkpoint
from pilothouse_pod.supervisor.checks import folder_lock, resume
from support.launchers import run_script
from support.pods import pod_of


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts pod 0 of the next attempt, with its peers on those nodes."""
    monkeypatch.setattr(folder_lock, "POLL_S", 0.01)
    monkeypatch.setattr(folder_lock, "_TIME_TO_STOP_S", 0)
    started = []

    def start(*peers, **fields):
        pod, number = pod_of(nodes=3, mode="train"), len(started)
        run = dataclasses.replace(pod.run, checkpoint=Checkpoint(folder=str(tmp_path / "checkpoints")))
        fields = {"uid": f"u{number}", "restart_attempt": number, "scratch": tmp_path / str(number), **fields}
        pod = dataclasses.replace(pod, run=run, **fields)
        pod.scratch.mkdir()
        pod.joined_file.write_text("".join(f"{node}\n" for node in peers))
        said = []
        attempt = CheckContext(pod, Command(argv=()), said.append, {})
        attempt.said, attempt.failure = said, resume.checkpoint_folder(attempt).failure
        started.append(attempt)
        return attempt

    return start


def fail(attempt, node, alike=(), cause="gpu_fault"):
    failure = Failure(cause=cause, kind="fault", summary="", node=node)
    folder_lock.release(
        attempt.pod, attempt.attempt_mark, Exit(outcome="failed", code=1, finished_at=0, failure=failure, alike=alike)
    )


@pytest.mark.parametrize(("peers", "cause"), [(("b", "a"), "no_progress"), (("a", "spare"), None)])
def test_attempts_on_a_node_that_was_swapped_out_do_not_count(start, peers, cause):
    for _ in range(3):
        fail(start("a", "b"), "b")
    last = start(*peers)
    assert (last.failure and last.failure.cause) == cause
    assert [entry[:3] for entry in log_lines.blamed_attempts(last.said[-1])] == [
        (restart, "b", "gpu_fault") for restart in range(3)
    ]
    assert not cause or last.failure.evidence == last.said[-1]


def test_nor_do_those_whose_pod_0_vanished_with_its_node(start):
    for _ in range(3):
        start("a", "b")
    assert start("a", "b", node="spare").failure is None


@pytest.mark.parametrize("alike", [(), ("a",)])
def test_giving_up_names_the_last_cause(start, alike):
    fail(start("a", "b"), "b", cause="hang")
    for _ in range(2):
        fail(start("a", "b"), "b", alike)
    assert start("a", "b").failure.summary.endswith("no new checkpoint. The last known cause is gpu_fault.")


def test_giving_up_names_no_cause_from_before_the_last_checkpoint(start, tmp_path):
    fail(start("a", "b"), "b")
    (tmp_path / "checkpoints/model.pt").touch()
    for _ in range(3):
        start("a", "b")
    assert start("a", "b").failure.summary == "Giving up: 3 attempts in a row failed with no new checkpoint."


def test_a_failure_on_several_nodes_names_none(start):
    fail(start("a", "b"), "b", alike=("a",))
    assert start("a", "b").said == []


@pytest.mark.parametrize("restart", [0, 1])
def test_a_pod_that_was_given_up_learns_of_it_and_then_leaves_the_folder_alone(start, restart):
    old, displaced = start("a", "b"), []
    watcher = threading.Thread(target=lambda: displaced.append(folder_lock.wait_until_displaced(old.pod)), daemon=True)
    watcher.start()
    watcher.join(0.1)
    assert not displaced
    new = start("a", "b", restart_attempt=restart)
    watcher.join(10)
    assert (displaced[0].cause, "pod 0" in new.said[0]) == ("displaced", True)
    fail(old, "b")
    fail(new, "a")
    assert [entry[:2] for entry in log_lines.blamed_attempts(start("a", "b").said[0])] == [(restart, "a")]


@pytest.mark.parametrize(("later", "kind"), [({}, "fault"), ({"jobset_uid": "next", "restart_attempt": 0}, "fatal")])
def test_it_is_displaced_by_an_attempt_that_has_ended_since_and_by_another_release(start, later, kind):
    old = start("a", "b", restart_attempt=1)
    fail(start("a", "b", **{"restart_attempt": 2, **later}), "a")
    assert folder_lock.wait_until_displaced(old.pod).kind == kind


def test_a_second_live_run_is_refused_and_the_first_goes_on(start, monkeypatch):
    monkeypatch.setattr(folder_lock, "POLL_S", 1)  # time for several polls: one may catch the heartbeat half written
    first, displaced = start("a", "b"), []
    watcher = threading.Thread(
        target=lambda: displaced.append(folder_lock.wait_until_displaced(first.pod)), daemon=True
    )
    watcher.start()
    second = start("c", "d", jobset_uid="second", restart_attempt=0)
    assert (second.failure.cause, second.failure.kind, second.attempt_mark) == ("folder_in_use", "fatal", None)
    assert not displaced
    start("a", "b", restart_attempt=1)
    watcher.join(10)


def test_a_late_write_of_an_earlier_release_displaces_nobody(start):
    old, new = start("a", "b", restart_attempt=5), start("a", "b", jobset_uid="next", restart_attempt=0)
    folder_lock.write_lock(old.pod, ended=True)
    assert folder_lock.take_over(new) is None


def test_a_pod_0_that_wakes_late_leaves_the_live_attempts_save_alone(start, tmp_path):
    start("a", "b", restart_attempt=2)
    (saving := tmp_path / "checkpoints/iter_0000100").mkdir()
    assert start("a", "b", restart_attempt=1).failure.cause == "displaced"
    assert saving.exists()


@pytest.mark.slow
def test_a_displaced_launcher_is_killed_with_no_chance_to_save(tmp_path):
    script = """
    trap 'touch "$ARTIFACT_DIR/saved"' TERM
    sed -i 's/"pod": "/&another/' "$PILOTHOUSE_CHECKPOINT_DIR/.attempts/holder"
    sleep 100 & wait"""
    values = {"training.mode": "train", "workload.max_workload_restarts": 0}
    run = run_script(script, tmp_path, values, pods=1)
    assert (run.record("exit.json")["failure"]["cause"], run.leftovers) == ("displaced", [])
    assert not (tmp_path / "saved").exists()
