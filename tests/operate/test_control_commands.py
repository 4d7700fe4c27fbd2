import io
import subprocess

import pytest
from operate_rig import FakeRun, rendered

from pilothouse.clients import helm
from pilothouse.clients.request import Request, Target


@pytest.fixture
def queued(apiserver, namespace):
    return FakeRun(apiserver, namespace, rendered("queue=a4x", "artifacts.bucket=logs"))


def test_a_queued_run_is_paused_through_its_workload(queued):
    queued.admit()
    result = queued.cli("pause", "x")
    assert result.code == 0 and "start again from its first step" in result.err
    assert queued.read(queued.workload)["spec"]["active"] is False
    assert "suspend" not in queued.read(queued.jobset)["spec"]
    assert queued.status()["phase"] == "paused" and "already paused" in queued.cli("pause", "x").out
    assert "Resumed" in queued.cli("resume", "x").out and queued.read(queued.workload)["spec"]["active"] is True
    assert "not paused" in queued.cli("resume", "x").out


def test_a_run_without_a_queue_is_suspended(apiserver, namespace):
    run = FakeRun(apiserver, namespace, rendered())
    assert run.cli("pause", "x").code == 0 and run.status()["phase"] == "paused"
    assert run.cli("resume", "x").code == 0 and run.read(run.jobset)["spec"]["suspend"] is False


def test_pause_waits_for_the_pods_when_asked(queued):
    queued.admit()
    pod = queued.pod(0)
    late = queued.cli("pause", "x", "--wait", "--timeout", 0)
    assert late.code == 1 and "still has 1 pod" in late.err
    queued.remove(pod)
    assert queued.cli("pause", "x", "--wait").code == 0


def test_what_cannot_be_paused_says_why(queued):
    assert "no Workload" in queued.cli("pause", "x").err
    queued.admit()
    admin = queued.kubeconfig
    queued.as_viewer(("jobset.x-k8s.io", "jobsets"), ("kueue.x-k8s.io", "workloads"))
    denied = queued.cli("pause", "x")
    assert denied.code == 1 and 'cannot patch resource "workloads"' in denied.err
    queued.kubeconfig = admin
    queued.end()
    assert "has ended" in queued.cli("resume", "x").err


@pytest.fixture
def installed(apiserver, namespace):
    request = Request(name="x", sets=("queue=a4x", "artifacts.bucket=logs"))
    helm.install(request, Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
    return FakeRun(apiserver, namespace, rendered(*request.sets), create=False)


def remains(run):
    kinds = [("v1", "ConfigMap"), ("v1", "Secret"), ("jobset.x-k8s.io/v1alpha2", "JobSet")]
    kinds.append(("resource.nvidia.com/v1beta1", "ComputeDomain"))
    return [item["metadata"]["name"] for kind in kinds for item in run.api.items(*kind, run.namespace)]


def test_delete_asks_before_ending_a_running_job(installed, monkeypatch):
    installed.admit()
    installed.stages(workload="ready")
    for answer in ("", "no\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        result = installed.cli("delete", "x")
        assert result.code == 1 and "running on 256 GPUs" in result.err and "--yes" in result.err
        assert "x" in remains(installed)
    monkeypatch.setattr("sys.stdin", io.StringIO("Y\r\n"))
    assert installed.cli("delete", "x").out == "Deleted x. Its artifacts stay in gs://logs/x.\n"
    assert remains(installed) == []
    assert installed.cli("delete", "x").code == 2


@pytest.mark.parametrize("situation", ["yes", "queued", "no JobSet"])
def test_delete_does_not_ask_otherwise(installed, situation):
    if situation == "yes":
        installed.admit()
    elif situation == "no JobSet":
        installed.remove(installed.jobset)
    result = installed.cli("delete", "x", *["--yes"] * (situation == "yes"))
    assert (result.code, result.err, remains(installed)) == (0, "", [])


def test_delete_leaves_other_releases_alone(queued, tmp_path):
    (tmp_path / "Chart.yaml").write_text("apiVersion: v2\nname: database\nversion: 1.0.0\n")
    install = [helm.executable(), "install", "db", tmp_path, "-n", queued.namespace, "--kubeconfig", queued.kubeconfig]
    subprocess.run(install, check=True, capture_output=True)
    before = remains(queued)
    assert "helm uninstall db" in queued.cli("delete", "db", "--yes").err
    assert "not installed with Helm" in queued.cli("delete", "x", "--yes").err
    assert remains(queued) == before
