"""`matrix run` with real Helm and a real API server. It runs no controllers, so the tests end the JobSets."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from matrix_cluster import interrupt, publish
from matrix_files import by_name, refused, write_matrix

from pilothouse.clients import helm
from pilothouse.sweeps.case_request import release_of
from pilothouse.values.recipes import request_for
from support.commands import cli

SCRIPT = {"script": "true", "platform": "a4", "nodes": 1, "gpus": 8, "time_limit": 1500}

pytestmark = pytest.mark.thorough


def test_the_cap_holds_and_an_interrupted_matrix_continues(cluster, tmp_path):
    path = write_matrix(tmp_path, SCRIPT, [{"name": ["a", "b", "c", "d"]}])
    a, b, c, d = (release_of("m", name) for name in "abcd")
    cluster.on_wait = lambda names: cluster.end(a) if a in names else interrupt(names)
    first = cluster.run(path, "-j", "2", "--queue", "team")
    assert first.code == 130 and f"Still on the cluster: {b}, {c}" in first.err
    assert [case["status"] for case in first.json] == ["passed", "pending", "pending", "pending"]
    labels = cluster.jobsets()[b]["metadata"]["labels"]
    assert (labels["kueue.x-k8s.io/queue-name"], labels["kueue.x-k8s.io/max-exec-time-seconds"]) == ("team", "1500")
    elsewhere = refused("run", path, *cluster.options, "-n", "default")
    assert f"-n {cluster.namespace}" in elsewhere

    cluster.end(b, "Failed")  # while nobody watches
    cluster.on_wait = lambda names: cluster.end(names[0])
    second = cluster.run(path, "-j", "2", "--queue", "team")
    statuses = {name: case["status"] for name, case in by_name(second).items()}
    assert second.code == 1 and statuses == {"a": "passed", "b": "failed", "c": "passed", "d": "passed"}
    assert (cluster.most, len(cluster.uids), cluster.leftovers()) == (2, 4, [])
    assert by_name(second)["d"]["runs"][0]["release"] == d


def test_a_command_that_is_killed_in_an_install_leaves_no_orphan(cluster, tmp_path):
    path = write_matrix(tmp_path, SCRIPT, [{"name": ["a", "b"]}])
    command = [sys.executable, "-m", "pilothouse", "matrix", "run", path, *cluster.options, "--skip-checks"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        while not any(release_of("m", "b") in name for name in cluster.leftovers()) and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    first = cluster.jobsets()[release_of("m", "a")]["metadata"]["uid"]
    assert cluster.run(path).code == 0
    assert first in cluster.uids and len(cluster.uids) == 2 and cluster.leftovers() == []


def test_releases_of_changed_and_removed_cases_go_and_stop_removes_the_rest(cluster, tmp_path):
    cluster.on_wait = interrupt
    cluster.run(write_matrix(tmp_path, SCRIPT, [{"name": ["changed", "removed", "unchosen"]}]))
    before = {name: item["metadata"]["uid"] for name, item in cluster.jobsets().items()}
    path = write_matrix(tmp_path, SCRIPT, [{"name": "changed", "script": "false"}, {"name": "unchosen"}])
    (notice,) = [line for line in cluster.run(path, "-k", "changed").err.splitlines() if line.startswith("Stopped")]
    assert [name for name in ("changed", "removed", "unchosen") if release_of("m", name) in notice] == [
        "changed",
        "removed",
    ]
    kept = {name: item["metadata"]["uid"] == before[name] for name, item in cluster.jobsets().items()}
    assert kept == {release_of("m", "changed"): False, release_of("m", "unchosen"): True}
    assert cli("matrix", "stop", path, *cluster.options).code == 0 and cluster.leftovers() == []


def test_a_deleted_release_and_a_name_in_use_are_errors_that_the_next_command_retries(cluster, tmp_path):
    path, theirs = write_matrix(tmp_path, SCRIPT, [{"name": ["taken", "deleted"]}]), release_of("m", "taken")
    helm.install(dataclasses.replace(request_for("smoke"), name=theirs), cluster.target)
    cluster.on_wait = lambda names: helm.uninstall(release_of("m", "deleted"), cluster.target)
    result = cluster.run(path)
    cases = by_name(result)
    assert result.code == 1 and {case["status"] for case in cases.values()} == {"error"}
    assert "did not start it" in cases["taken"]["reason"] and "was deleted" in cases["deleted"]["reason"]
    assert list(cluster.jobsets()) == [theirs]
    helm.uninstall(theirs, cluster.target)
    cluster.on_wait = lambda names: cluster.end(names[0])
    assert cluster.run(path).code == 0


def test_the_doctor_keeps_a_case_that_could_never_start_off_the_cluster(cluster, tmp_path):
    result = cli("matrix", "run", write_matrix(tmp_path, SCRIPT), *cluster.options, "-n", "missing", "--json")
    assert (result.code, result.json[0]["status"]) == (1, "error")
    assert "nothing was installed" in result.json[0]["reason"] and "Still on the cluster" not in result.err


def test_a_405b_sweep_is_measured_from_the_bucket_and_resharded(cluster, bucket, tmp_path):
    spec = {"recipe": "llama31-405b-fp8mx", "training.steps": 20, "check.throughput": "published"}
    rows = [
        {"name": "slow", "training.parallelism.vp": 4},
        {"name": "fast", "workload.arguments": [["optimizer.weight_decay=0.2"]], "check.reshard": {"tp": 8}},
    ]
    path, seen = write_matrix(tmp_path, spec, rows), {}

    def train(names):
        for name in names:
            run = seen[name] = cluster.resolved(name)
            first, last = 11 if run.checkpoint.load_from else 1, 10 if "train.exit_interval=10" in run.arguments else 20
            publish(bucket, run, range(first, last + 1), 70_000 if run.layout.vp == 4 else 60_000)
            cluster.end(name)

    assert "add --bucket" in refused("run", path, *cluster.options)
    cluster.on_wait = train
    result = cluster.run(path, "--bucket", "gs://runs/sweeps/")
    fast, slow = result.json
    assert (result.code, fast["status"], slow["status"]) == (1, "passed", "failed"), result.out
    assert fast["tokens_per_s_per_gpu"] == pytest.approx(1536 * 8192 / 60 / 256)
    assert "89.7% of NVIDIA's published figure" in slow["reason"]
    full, half, later = (seen[release_of("m", "fast", phase)] for phase in ("", "half", "reshard"))
    assert half.arguments == (*full.arguments, "train.exit_interval=10") and half.checkpoint.reshardable
    assert later.checkpoint.load_from == half.checkpoint.folder and half.checkpoint.folder.startswith(
        "/artifacts/sweeps/"
    )
    assert (later.layout.tp, later.global_batch_size, later.steps) == (8, 1536, 20)
    assert len({run.artifacts.url for run in seen.values()}) == 4


def test_a_recipes_sweep_of_the_learning_rate_puts_the_lowest_loss_first(cluster, bucket, tmp_path):
    def train(names):
        for name in names:
            run = cluster.resolved(name)
            ms, loss = (100, 12) if run.learning_rate == 0.1 else (200, 10)
            publish(bucket, run, range(1, 21), ms, first_loss=loss)
            cluster.end(name)

    cluster.on_wait = train
    spec = {"recipe": "smoke", "training.mode": "train", "training.steps": 20}
    rows = [{"name": "fast", "training.learningRate": 0.1}, {"name": "good", "training.learningRate": 0.01}]
    result = cluster.run(write_matrix(tmp_path, spec, rows), "--bucket", "runs")
    assert [(case["name"], case["rank"]) for case in result.json] == [("good", 1), ("fast", 2)]


def test_a_reshard_that_drifts_from_the_whole_run_fails(cluster, bucket, tmp_path):
    def train(names):
        run = cluster.resolved(names[0])
        first, last = 11 if run.checkpoint.load_from else 1, 10 if "train.exit_interval=10" in run.arguments else 20
        publish(bucket, run, range(first, last + 1), 100, first_loss=10.1 if run.checkpoint.load_from else 10)
        cluster.end(names[0])

    cluster.on_wait = train
    path = write_matrix(tmp_path, {"recipe": "smoke", "training.steps": 20, "check.reshard": {"pp": 2}})
    result = cluster.run(path, "--bucket", "runs")
    (check,) = result.json[0]["checks"]
    assert result.code == 1 and [run["state"] for run in result.json[0]["runs"]] == ["succeeded"] * 3, result.out
    assert (check["check"], check["passed"]) == ("reshard", False) and "do not match within 0.5%" in check["detail"]


def test_artifacts_that_cannot_be_read_yet_are_read_by_the_next_command(cluster, bucket, tmp_path):
    path, seen = write_matrix(tmp_path, {"recipe": "smoke", "check.golden": True}), []
    cluster.on_wait = lambda names: (seen.append(cluster.resolved(names[0])), cluster.end(names[0]))
    first = cluster.run(path, "--bucket", "runs", "--record")
    assert first.code == 1 and "no data" in first.json[0]["reason"]
    publish(bucket, seen[0], range(1, 21), 100)
    assert cluster.run(path, "--bucket", "runs", "--record").code == 0 and len(seen) == 1
    assert json.loads((tmp_path / "golden/smoke.json").read_text())["lm loss"]["values"]["20"] == 8.0


def test_a_local_matrix_is_not_sent_to_the_cluster(cluster, tmp_path):
    path = write_matrix(tmp_path, {"recipe": "smoke", "platform": "local"})
    assert "add --local" in refused("run", path, *cluster.options)
