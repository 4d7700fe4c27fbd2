"""`deploy`, `pause` and `export` of a chain. The API server runs no controllers, so the tests end the JobSets."""

from pathlib import Path

import pytest
from gcp_storage_emulator.server import create_server
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from pilothouse.cli import status
from pilothouse.clients.kube import Cluster as Client
from pilothouse.clients.kube_kinds import dig, name_of
from pilothouse.errors import InputError
from pilothouse.values.rendering import run_of
from pilothouse_pod.engines.stage_commands import weights_folder
from pilothouse_pod.records import chain, jsonform
from pilothouse_pod.records.artifact_format import Start, StartId
from support.apiserver import KUEUE
from support.checkpoint_folders import files_of
from support.commands import chart, cli, free_port

JOBSETS = ("jobset.x-k8s.io/v1alpha2", "JobSet")
DEPLOY = ("deploy", "own-finetune", "--name", "mine", "--queue", "q", "--bucket", "logs", "--skip-checks")


class Cluster:
    def __init__(self, apiserver, namespace):
        self.api, self.namespace, self.followed = apiserver, namespace, []

    def cli(self, *words):
        return cli(*words, "-n", self.namespace, "--kubeconfig", self.api.kubeconfig)

    def jobsets(self):
        return {name_of(item): item for item in self.api.items(*JOBSETS, self.namespace)}

    def runs(self):
        maps = self.api.items("v1", "ConfigMap", self.namespace)
        return {name_of(each).removesuffix("-run"): run_of(each) for each in maps if name_of(each).endswith("-run")}

    def patch(self, name, **change):
        path = f"{self.api.path(*JOBSETS, self.namespace)}/{name}"
        self.api.call("PATCH", path + ("/status" if "status" in change else ""), change)

    def open_gate(self, name):
        self.patch(name, metadata={"annotations": {chain.GATE: None}})

    def end(self, name, state="Completed"):
        condition = {"type": state, "status": "True", "reason": "Test", "message": "by hand"}
        condition["lastTransitionTime"] = "2026-01-01T00:00:00Z"
        self.open_gate(name)
        self.patch(name, status={"terminalState": state, "conditions": [condition]})

    def queue(self, name):
        pods = [{"name": "main", "count": 1, "template": {"spec": {"containers": [{"name": "c", "image": "i"}]}}}]
        metadata = {"name": name, "labels": {"kueue.x-k8s.io/job-uid": self.jobsets()[name]["metadata"]["uid"]}}
        workload = {"apiVersion": KUEUE, "kind": "Workload", "metadata": metadata}
        self.api.create(workload | {"spec": {"podSets": pods, "active": True}}, self.namespace)

    def follow(self, _, name):
        self.followed.append(self.runs())
        self.end(name)
        return True


@pytest.fixture
def cluster(apiserver, namespace, monkeypatch):
    made = Cluster(apiserver, namespace)
    monkeypatch.setattr(status, "follow", made.follow)
    return made


def stages(runs):
    return {name: [stage.name for stage in run.stages] for name, run in runs.items()}


@pytest.mark.parametrize(("data", "code"), [("Completed", 0), ("Failed", 1)])
def test_prepare_returns_when_the_stages_before_training_have_ended(cluster, monkeypatch, data, code):
    ends = [("mine-import", "Completed"), ("mine-data", data)]
    monkeypatch.setattr(Client, "wait_for_change", lambda *_: cluster.end(*ends.pop(0)))
    result = cluster.cli(*DEPLOY, "--prepare")
    assert (result.code, ends, "pilothouse diagnose mine " in result.err) == (code, [], bool(code)), result.err
    assert stages(cluster.runs()) == {"mine": ["import", "data", "train", "export"]}


def test_a_pause_holds_every_stage_that_is_left_and_a_resume_starts_none_before_its_turn(cluster):
    def held():
        workloads = cluster.api.items(KUEUE, "Workload", cluster.namespace)
        data = cluster.jobsets()["mine-data"]
        inactive = {name_of(each) for each in workloads if not each["spec"]["active"]}
        inactive &= cluster.jobsets().keys()  # without the spares
        return inactive, data["spec"]["suspend"], dig(data, "metadata", "annotations", chain.PAUSED)

    assert cluster.cli(*DEPLOY).code == 0
    for name in ("mine-import", "mine", "mine-export"):
        cluster.queue(name)
    assert "not paused" in cluster.cli("resume", "mine").out
    assert cluster.cli("pause", "mine").code == 0 and held() == ({"mine-import", "mine", "mine-export"}, True, "true")
    assert cluster.cli("resume", "mine").code == 0 and held() == (set(), True, None)

    cluster.end("mine-import")
    assert cluster.cli("pause", "mine").code == 0
    cluster.open_gate("mine-data")  # its turn comes during the pause
    assert "already paused" in cluster.cli("pause", "mine").out and held() == ({"mine", "mine-export"}, True, "true")
    assert cluster.cli("resume", "mine").code == 0 and held() == (set(), False, None)

    cluster.end("mine-data", "Failed")
    assert "has ended" in cluster.cli("pause", "mine").err


def test_delete_waits_for_the_pods_of_any_stage_but_not_for_the_controllers(cluster):
    def start(name, **labels):
        metadata = {"name": name, "labels": {"app.kubernetes.io/instance": "mine", **labels}}
        spec = {"containers": [{"name": "c", "image": "i"}]}
        cluster.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, cluster.namespace)

    assert cluster.cli(*DEPLOY).code == 0
    start("controller")
    start("data", **{"jobset.sigs.k8s.io/jobset-name": "mine-data"})
    result = cluster.cli("delete", "mine", "--yes", "--now", "--wait", "--timeout", 0)
    assert (result.code, "1 pod " in result.err, cluster.jobsets()) == (1, True, {})
    assert "1 pod " in cluster.cli(*DEPLOY).err and not cluster.jobsets()


@pytest.mark.parametrize("own_export", ["waiting", "Failed", "Completed"])
def test_an_export_is_a_release_of_one_pod_that_reads_the_runs_folders(cluster, own_export):
    assert cluster.cli(*DEPLOY).code == 0
    if own_export != "waiting":
        for name in ("mine-import", "mine-data", "mine"):
            cluster.end(name)
        cluster.end("mine-export", own_export)
    before = cluster.jobsets()
    result = cluster.cli("export", "mine", "--step", 200, "--merge", "--wait")
    assert (result.code, result.out) == (0, "Exported to /shared/own-finetune/export-step-200\n"), result.err
    run, export = (cluster.followed[0][name] for name in ("mine", "mine-exporter"))
    assert [(stage.name, stage.nodes, stage.gpus_per_node) for stage in export.stages] == [("export", 1, 1)]
    assert (export.checkpoint.folder, weights_folder(export)) == (run.checkpoint.folder, weights_folder(run))
    assert (export.export.step, export.export.merge, export.queue) == (200, True, "q")
    assert (list(cluster.runs()), cluster.jobsets()) == (["mine"], before)


def test_an_export_keeps_out_of_the_folder_that_the_runs_own_stage_is_writing(cluster):
    assert cluster.cli(*DEPLOY).code == 0
    for name in ("mine-import", "mine-data", "mine"):
        cluster.end(name)
    cluster.open_gate("mine-export")
    counts = dict.fromkeys(("failed", "succeeded", "suspended"), 0) | {"name": "export", "active": 1, "ready": 1}
    cluster.patch("mine-export", status={"replicatedJobsStatus": [counts]})
    refused = cluster.cli("export", "mine")
    assert (refused.code, "--out" in refused.err, list(cluster.runs())) == (2, True, ["mine"])
    assert cluster.cli("export", "mine", "--step", 200).code == 0


@pytest.mark.thorough
def test_an_average_is_a_release_that_mounts_each_other_run_and_has_a_folder_of_its_own(cluster, monkeypatch):
    sets = "training.mode=train,training.data.allowMock=true,volumes.gcsMounts[0].bucketName=text"
    for name in ("one", "two"):
        flags = ("--name", name, "--bucket", f"runs/{name}", "--set", f"{sets},volumes.gcsMounts[0].mountPath=/text")
        assert cluster.cli("deploy", "llama3-8b-bf16", *flags, "--skip-checks").code == 0
    port, runs = free_port(), cluster.runs()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="runs"):
        bucket = storage.Client(project="test", credentials=AnonymousCredentials()).bucket("runs")
        for name, step in (("one", 10), ("one", 20), ("two", 30)):
            for path, content in files_of(Path(name, name, "checkpoints"), step):
                bucket.blob(str(path)).upload_from_string(content)
            bucket.blob(f"{name}/{name}/checkpoints/.pilothouse/run.json").upload_from_string("{}")
        wrong = ("10", "20,one", "10,", "10,two@20", "10,three", "10,./here", "10,20 --step 10")
        for flags in (*wrong, "10,20 --out /artifacts/one/one/export"):
            assert cluster.cli("export", "one", "--average", *flags.split()).code == 2, flags
        planned = cluster.cli("export", "one", "--average", "10,one", "--dry-run", "--json")
        result = cluster.cli("export", "one", "--average", "10,two,/text/other@5", "--json")
        held = [blob.name for blob in bucket.list_blobs() if "/hold-" in blob.name]
    assert sorted((name[:3], name.split("-")[1]) for name in held) == [("one", "10"), ("two", "30")]
    assert planned.json["folder"] == "gs://runs/one/one/export-average-10-20"
    assert result.json["folder"].startswith("gs://runs/one/one/export-average-"), result.err
    export = cluster.runs()["one-average"]
    assert export.export.average == ("10", "/average/0/iter_0000030", "/text/other/iter_0000005")
    assert export.buckets == runs["one"].buckets | {"/average/0": runs["two"].checkpoint.url}


@pytest.mark.parametrize(
    "sets", ["training.task=lora", "training.engine=nemo2", "training.finetune.train=true", "training.export.step=1"]
)
def test_an_average_of_adapters_on_another_engine_or_beside_other_work_is_refused(sets):
    only = "training.task=sft,training.finetune.train=false,training.finetune.prepared=true,training.mode=train"
    only += ",training.model=llama3_70b,artifacts.bucket=logs,training.export.enabled=true,checks.layout=false"
    assert not chart(only, sets).run.refusals
    with pytest.raises(InputError, match="average"):
        chart(only, sets, "training.export.average={1,2}")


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
