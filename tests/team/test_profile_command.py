"""`profile` on a cluster. A script stands in for kubectl, and a thread with a made-up step for the rank."""

import gzip
import json
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from pilothouse.paths import RUNTIME
from pilothouse_pod.engines.bridge import profiling
from support.commands import chart, cli
from support.pod_exec import install_two_pods, replace_kubectl

KUBECTL = f"""#!/bin/bash
while [[ $2 != -c ]]; do shift; done
export PILOTHOUSE_SCRATCH_DIR=${{0%/*}}/$1 PILOTHOUSE_RUNTIME={RUNTIME} PATH={sys.prefix}/bin:$PATH
shift 4
exec "$@"
"""


@pytest.fixture
def where(apiserver, namespace, tmp_path, monkeypatch):
    """A release with two pods of four ranks, of which rank 5 makes steps."""
    replace_kubectl(KUBECTL, tmp_path, monkeypatch)
    rendered = chart("workload.gpus=8", recipe="llama3-8b-bf16", platform="a4x")
    name = rendered.run.name
    install_two_pods(apiserver, namespace, rendered)

    monkeypatch.setenv("RANK", "5")
    monkeypatch.setattr(profiling, "say_in_rank", len)  # which would be taken for the command's output
    config = SimpleNamespace(model=None, profiling=None, train=SimpleNamespace(train_iters=10**9))
    state, done = SimpleNamespace(cfg=config, train_state=SimpleNamespace(step=100)), threading.Event()
    step = profiling._Tracer(rendered.run, state, tmp_path / "pod-1/output").around(lambda: time.sleep(0.01))

    def train():
        while not done.is_set():
            step()
            state.train_state.step += 1

    thread = threading.Thread(target=train)
    thread.start()
    yield name, "-n", namespace, "--kubeconfig", apiserver.kubeconfig
    assert thread.is_alive()
    done.set()
    thread.join()


@pytest.mark.thorough
def test_each_rank_has_an_outcome_and_a_profiler_that_fails_ends_nothing(where, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.profiler.profile, "export_chrome_trace", lambda *_: 1 / 0)
        assert [each["state"] for each in cli("profile", *where, "--rank", 5, "--json").json] == ["failed"]

    result = cli("profile", *where, "--rank", 5, "--rank", 0, "--steps", 2, "--json")
    idle, traced = result.json
    assert (result.code, idle["state"], traced["state"], traced["rank"]) == (1, "failed", "written", 5)
    with gzip.open(traced["location"]) as file:
        names = {each["name"] for each in json.load(file)["traceEvents"] if each["name"].startswith("step ")}
    assert names == {f"step {traced['first_step']}", f"step {traced['first_step'] + 1}"}

    for wrong in (("--rank", 8), ("--rank", -1), ("--steps", 0), ("--steps", 21)):
        assert cli("profile", *where, *wrong).code == 2


def test_a_folder_with_no_live_run_is_refused(tmp_path):
    assert cli("profile", tmp_path).code == 1
