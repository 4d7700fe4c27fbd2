"""`deploy --prepare` and `export NAME` on a real API server. It runs no controllers, so the tests end the JobSets."""

from pathlib import Path

import pytest
from gcp_storage_emulator.server import create_server
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from pilothouse.cli import status
from pilothouse.values.rendering import run_of
from pilothouse_pod.engines.stage_commands import data_folder, weights_folder
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import Start, StartId
from support.checkpoint_folders import files_of
from support.commands import chart, cli, free_port

JOBSETS = ("jobset.x-k8s.io/v1alpha2", "JobSet")
DEPLOY = ("deploy", "own-finetune", "--name", "mine", "--queue", "q", "--bucket", "logs", "--skip-checks")


class Cluster:
    def __init__(self, apiserver, namespace):
        self.api, self.namespace, self.followed, self.failing = apiserver, namespace, [], set()

    def cli(self, *words):
        return cli(*words, "-n", self.namespace, "--kubeconfig", self.api.kubeconfig)

    def runs(self):
        names = (item["metadata"]["name"] for item in self.api.items(*JOBSETS, self.namespace))
        maps = f"/api/v1/namespaces/{self.namespace}/configmaps"
        return {name: run_of(self.api.call("GET", f"{maps}/{name}-run")) for name in names}

    def follow(self, _, name):
        self.followed.append(self.runs())
        state = "Failed" if name in self.failing else "Completed"
        condition = {"type": state, "status": "True", "reason": "Test", "message": "by hand"}
        ended = {"terminalState": state, "conditions": [condition | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]}
        self.api.call("PATCH", f"{self.api.path(*JOBSETS, self.namespace)}/{name}/status", {"status": ended})
        return state == "Completed"


@pytest.fixture
def cluster(apiserver, namespace, monkeypatch):
    made = Cluster(apiserver, namespace)
    monkeypatch.setattr(status, "follow", made.follow)
    return made


def stages(runs):
    return {name: [stage.name for stage in run.stages] for name, run in runs.items()}


def test_the_run_is_queued_only_once_each_stage_has_succeeded_alone(cluster):
    cluster.failing = {"mine-data"}
    result = cluster.cli(*DEPLOY, "--prepare")
    assert (result.code, "pilothouse diagnose mine-data" in result.err) == (1, True)
    assert list(map(stages, cluster.followed)) == [{"mine-import": ["import"]}, {"mine-data": ["data"]}]
    assert list(cluster.runs()) == ["mine-data"]

    cluster.failing = set()
    assert cluster.cli(*DEPLOY, "--prepare").code == 0
    assert stages(cluster.runs()) == {"mine": ["train", "export"]}
    run = cluster.runs()["mine"]
    assert weights_folder(cluster.followed[0]["mine-import"]) == weights_folder(run)
    assert data_folder(cluster.followed[1]["mine-data"]) == data_folder(run)
    assert cluster.followed[1]["mine-data"].artifacts == run.artifacts


def test_an_export_is_a_release_of_one_pod_that_reads_the_runs_folders(cluster):
    assert cluster.cli(*DEPLOY).code == 0
    result = cluster.cli("export", "mine", "--step", 200, "--merge", "--wait")
    assert (result.code, result.out) == (0, "Exported to /shared/own-finetune/export-step-200\n"), result.err
    run, export = (cluster.followed[0][name] for name in ("mine", "mine-export"))
    assert [(stage.name, stage.nodes, stage.gpus_per_node) for stage in export.stages] == [("export", 1, 1)]
    assert (export.checkpoint.folder, weights_folder(export)) == (run.checkpoint.folder, weights_folder(run))
    assert (export.export.step, export.export.merge, export.queue) == (200, True, "q")
    assert list(cluster.runs()) == ["mine"]


def test_a_run_that_saves_nothing_has_nothing_to_export(cluster):
    assert cluster.cli("deploy", "smoke").code == 0
    result = cluster.cli("export", "smoke")
    assert (result.code, "nothing to export" in result.err) == (2, True)


def test_a_run_whose_release_is_gone_is_exported_from_its_folder_in_the_bucket(cluster, monkeypatch):
    sets = "training.mode=train,training.data.raw={/text},volumes.mounts={gs://text:/text:ro},queue=q"
    run = chart(sets, "artifacts.bucket=gs://runs/team", recipe="llama3-8b-bf16").run
    start = Start(pod="pod", node="node", stage="workload", index=0, started_at=1.0, run=run)
    files = [(f"{StartId(1.0, 'workload', 0, 'a', 'b').folder}/start.json", jsonform.dump(start))]
    port = free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="runs"):
        bucket = storage.Client(project="test", credentials=AnonymousCredentials()).bucket("runs")
        for path, content in (*files, *files_of(Path("checkpoints"), 40)):
            bucket.blob(f"team/{run.name}/{path}").upload_from_string(content)
        refused = cluster.cli("export", run.artifacts.url, "--step", 30)
        result = cluster.cli("export", run.artifacts.url, "--json")
    assert (refused.code, "40" in refused.err) == (2, True)
    assert result.json["folder"] == f"{run.artifacts.url}/export", result.err
    (export,) = cluster.runs().values()
    assert (export.checkpoint.url, export.model, export.queue) == (run.checkpoint.url, run.model, "q")
    assert (export.data.tokenizer, stages(cluster.runs())) == (run.data.tokenizer, {export.name: ["export"]})
