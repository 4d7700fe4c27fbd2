"""`stacks` and `shell`. A script stands in for kubectl alone: the ranks and what asks them are real processes."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from pilothouse.logs.stacks import Dump, grouped
from pilothouse.paths import RUNTIME
from pilothouse_pod.node.stacks import dump_env
from support.commands import chart, cli
from support.pod_exec import install_two_pods, replace_kubectl

RANK = """
import ctypes, os, signal, threading, time
def all_reduce(): signal.signal(signal.SIGURG, lambda *_: os.abort()); print(flush=True); time.sleep(600)
def next_batch(): print(flush=True); ctypes.PyDLL(None).system(b"read line")  # with the GIL held
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
next_batch() if os.environ["RANK"] == "5" else all_reduce()
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
KUBECTL = """#!/bin/bash
while [[ $2 != -c ]]; do shift; done
export PILOTHOUSE_SCRATCH_DIR=${0%/*}/$1
shift 4
exec "$@"
"""


@pytest.fixture
def run(apiserver, namespace, tmp_path, monkeypatch):
    """Release smoke, with two pods of four ranks."""
    replace_kubectl(KUBECTL, tmp_path, monkeypatch)
    rendered = chart(recipe="smoke", platform="a4x")
    install_two_pods(apiserver, namespace, rendered)
    with contextlib.ExitStack() as stack:
        ranks = []
        for index in range(2):
            env = dump_env(tmp_path / f"pod-{index}") | {"PYTHONPATH": str(RUNTIME / "startup")}
            for rank in range(4 * index, 4 * index + 4):
                its = os.environ | env | {"RANK": str(rank), "LOCAL_RANK": str(rank % 4)}
                ranks.append(subprocess.Popen([sys.executable, "-c", RANK], env=its, **PIPES))
                stack.enter_context(ranks[-1])
                stack.callback(ranks[-1].kill)
        assert all(rank.stdout.readline() for rank in ranks)
        yield ranks, ("smoke", "-n", namespace, "--kubeconfig", apiserver.kubeconfig)


def test_the_odd_rank_comes_first_and_only_one_that_holds_the_gil_is_signalled(run):
    ranks, where = run
    lines = cli("stacks", *where).out.splitlines()
    assert lines[:4] == [
        "8 ranks in 2 places.",
        "",
        "1 rank: 5 on node-1  <- the odd one out",
        "  next_batch (<string>:4)",
    ]
    assert "7 ranks: 0-4, 6-7 on node-0, node-1" in lines and all(rank.poll() is None for rank in ranks)

    ranks[0].send_signal(signal.SIGSTOP)
    ranks[7].kill()
    groups = cli("stacks", *where, "--json").json
    assert [(group["ranks"], group["problem"]) for group in groups[:2]] == [
        ([0], "no answer: its process is stopped"),
        ([7], "it has no process"),
    ]

    assert (
        cli("shell", *where, "--node", "node-1", "--", "bash", "-c", "exit 4${PILOTHOUSE_SCRATCH_DIR: -1}").code == 41
    )
    assert "they are 0 (node-0), 1 (node-1)" in cli("shell", *where, "--node", 2).err


def test_ranks_are_grouped_by_their_main_thread_alone():
    def text(other):
        threads = (f'Thread 0x2 (most recent call first):\n  File "t.py", line {other} in poll', "Current thread 0x1:")
        return "\n".join(threads) + '\n  File "a.py", line 1 in wait\n'

    (group,) = grouped([Dump(1, "n", text(1)), Dump(0, "n", text(2))])
    assert (group.ranks, group.frames) == ((0, 1), ("wait (a.py:1)",))
