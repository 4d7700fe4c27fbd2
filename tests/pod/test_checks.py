"""The checks before an attempt, and their order."""

import errno
import os
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from pilothouse_pod.checkpoints import store
from pilothouse_pod.engines.command import Command
from pilothouse_pod.node.check import CheckContext, CheckResult
from pilothouse_pod.records.artifact_format import FAULT, Failure
from pilothouse_pod.supervisor import preflight
from pilothouse_pod.supervisor.checks import storage
from pilothouse_pod.supervisor.checks.inputs import wait_for_name
from support.launchers import run_script
from support.pods import pod_of


def test_waiting_for_rank_0_succeeds_late_or_gives_up():
    answers = iter([socket.gaierror(-2, "Name or service not known"), None])

    def late(name, port):
        if error := next(answers):
            raise error

    def never(name, port):
        raise socket.gaierror(-2, "Name or service not known")

    assert wait_for_name("rank0", 2, print, late) is None
    assert wait_for_name("rank0", 0.05, print, never).cause == "dns_timeout"


def test_checks_run_in_order_until_one_fails_and_their_measurements_are_kept(monkeypatch):
    slow = Failure(cause="slow_link", kind=FAULT, summary="Slow.")
    checks = {
        "elsewhere": lambda attempt: None,
        "memory": lambda attempt: CheckResult(measurements={"gib": 184}),
        "link": lambda attempt: CheckResult(slow, {"gb_per_s": 3}),
        "never": lambda attempt: pytest.fail("the run had failed"),
    }
    monkeypatch.setattr(preflight, "CHECKS", checks)
    prepared = preflight.Preparation(pod_of(), Command(argv=()), {}, print)
    assert prepared.run() == slow
    assert list(prepared.measurements) == ["memory", "link"]
    assert (prepared.measurements["memory"]["gib"], prepared.measurements["link"]["gb_per_s"]) == (184, 3)


@pytest.mark.slow
def test_a_checkpoint_folder_that_never_answers_ends_every_pod(tmp_path):
    os.mkfifo(tmp_path / store.TRACKER)
    values = {"training.mode": "train", "training.checkpoint.folder": str(tmp_path), "resilience.startupTimeout": 2}
    values |= {"resilience.watchdog": False, "workload.max_workload_restarts": 0}
    run = run_script("sleep 300", tmp_path / "out", values)
    assert (run.exit_codes, run.leftovers) == ([1, 1], [])
    assert "the checkpoint_folder step did not end in 2 s" in run.outcome.reason
    assert run.record("start.json", 1)["checks"]["dns"]["seconds"] >= 0


def check_artifacts(folder, pod=None, say=print):
    attempt = CheckContext(pod or pod_of(), Command(argv=()), say, {"ARTIFACT_DIR": str(folder)})
    return storage.artifact_folder(attempt)


def test_the_artifact_folder_is_tried_and_left_clean(tmp_path):
    assert check_artifacts(tmp_path / "run") == CheckResult() and os.listdir(tmp_path / "run") == []
    assert check_artifacts("") is None


@pytest.mark.parametrize(("code", "stops"), [("EACCES", True), ("EROFS", True), ("EIO", False), ("ENOTCONN", False)])
def test_a_refusal_stops_the_first_attempt_and_an_outage_stops_none(tmp_path, monkeypatch, code, stops):
    def fail(*_):
        raise OSError(getattr(errno, code), code)

    monkeypatch.setattr(Path, "write_bytes", fail)
    failure = check_artifacts(tmp_path).failure
    assert (failure and (failure.cause, failure.kind)) == (("artifact_folder_unwritable", "fatal") if stops else None)
    assert check_artifacts(tmp_path, replace(pod_of(), restart_attempt=1)) is None
    assert check_artifacts(tmp_path, pod_of(check_artifacts=False)) is None


def test_a_frozen_artifact_folder_only_warns(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / ".check-u")
    monkeypatch.setattr(storage, "WRITE_TIMEOUT_S", 0.05)
    said = []
    assert check_artifacts(tmp_path, say=said.append) == CheckResult() and "has not answered" in said[0]
    (tmp_path / ".check-u").read_bytes()  # lets the writer go
