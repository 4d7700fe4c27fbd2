"""The checks before an attempt, and their order."""

import os
import socket

import pytest

from pilothouse_pod.checkpoints import megatron
from pilothouse_pod.checks import preparation
from pilothouse_pod.checks.check import Result
from pilothouse_pod.checks.network import wait_for_name
from pilothouse_pod.engines.command import Command
from pilothouse_pod.formats.artifact_format import FAULT, Failure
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
        "memory": lambda attempt: Result(measurements={"gib": 184}),
        "link": lambda attempt: Result(slow, {"gb_per_s": 3}),
        "never": lambda attempt: pytest.fail("the run had failed"),
    }
    monkeypatch.setattr(preparation, "CHECKS", checks)
    prepared = preparation.Preparation(pod_of(), Command(argv=()), {}, print)
    assert prepared.run() == slow
    assert list(prepared.measurements) == ["memory", "link"]
    assert (prepared.measurements["memory"]["gib"], prepared.measurements["link"]["gb_per_s"]) == (184, 3)


@pytest.mark.slow
def test_a_checkpoint_folder_that_never_answers_ends_every_pod(tmp_path):
    os.mkfifo(tmp_path / megatron.TRACKER)
    values = {"training.mode": "train", "training.checkpoint.folder": str(tmp_path), "resilience.startupTimeout": 2}
    values |= {"resilience.watchdog": False, "workload.max_workload_restarts": 0}
    run = run_script("sleep 300", tmp_path / "out", values)
    assert (run.exit_codes, run.leftovers) == ([1, 1], [])
    assert "the checkpoint_folder step did not end in 2 s" in run.outcome.reason
    assert run.record("start.json", 1)["checks"]["dns"]["seconds"] >= 0
