"""The guarantees that every command gets from the release driver, with real Helm and a real API server."""

import dataclasses
import subprocess

import pytest
from operate_rig import install_another_chart

from pilothouse.clients import helm
from pilothouse.clients.kube import Unreachable
from pilothouse.clients.kube_kinds import COMPUTE_DOMAIN, CONFIG_MAP, JOBSET, POD, SECRET, name_of
from pilothouse.clients.request import Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.paths import CHART
from pilothouse.releases.driver import Driver
from pilothouse.status import watching
from pilothouse.values.recipes import request_for
from support.proxy import Proxy


@pytest.fixture
def driver(apiserver, namespace):
    return Driver(Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))


@pytest.fixture
def smoke():
    return dataclasses.replace(request_for("smoke"), name="x").with_set("artifacts.bucket=logs")


def start_pod(apiserver, namespace):
    metadata = {"name": "x-0", "labels": {"jobset.sigs.k8s.io/jobset-name": "x"}}
    spec = {"nodeName": "dead", "containers": [{"name": "workload", "image": "nemo"}]}
    apiserver.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, namespace)


def test_an_interrupt_removes_a_temporary_release_and_a_pod_that_cannot_end(driver, smoke, apiserver, monkeypatch):
    monkeypatch.setattr("pilothouse.releases.driver._TEMPORARY_STOP_S", 0)
    with pytest.raises(KeyboardInterrupt), driver.temporary(smoke):
        start_pod(apiserver, driver.cluster.namespace)
        raise KeyboardInterrupt
    assert [driver.cluster.items(kind) for kind in (JOBSET, CONFIG_MAP, SECRET, POD)] == [[]] * 4


def test_a_temporary_release_that_loses_the_race_for_its_name_leaves_the_winner(driver, smoke, monkeypatch):
    monkeypatch.setattr(driver, "require_free", lambda name: helm.install(smoke, driver.target))
    with pytest.raises(helm.NameInUse), driver.temporary(smoke):
        pass
    assert driver.exists("x")


def test_a_temporary_release_neither_starts_beside_old_pods_nor_deletes_them(driver, smoke, apiserver):
    start_pod(apiserver, driver.cluster.namespace)
    with pytest.raises(PilothouseError, match="1 pod"), driver.temporary(smoke):
        pass
    assert not driver.exists("x") and len(driver.cluster.items(POD)) == 1


def test_another_charts_release_is_never_removed(driver, apiserver, namespace, tmp_path):
    install_another_chart("x", apiserver.kubeconfig, namespace, tmp_path)
    with pytest.raises(InputError, match="helm uninstall x"):
        driver.remove("x")
    driver.remove("x", artifacts="gs://logs/x")
    assert driver.exists("x")


def test_a_release_whose_install_was_killed_before_its_first_object_is_removed(driver, apiserver, namespace, tmp_path):
    install_another_chart("x", apiserver.kubeconfig, namespace, tmp_path)  # which has no objects either
    (record,) = driver.cluster.items(SECRET)
    driver.cluster.patch(SECRET, name_of(record), {"metadata": {"labels": {"status": "pending-install"}}})
    driver.remove("x")
    assert not driver.exists("x")


def test_a_run_that_writes_to_another_folder_is_someone_elses(driver, smoke):
    driver.install(smoke)
    driver.remove("x", artifacts="gs://logs/mine")
    assert driver.exists("x")
    driver.remove("x", artifacts="gs://logs/x")
    assert not driver.exists("x")


def test_the_values_of_a_failed_upgrade_are_not_the_runs(driver, smoke, apiserver, namespace, tmp_path):
    driver.install(smoke)
    before = driver.values("x")
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text(f"{{apiVersion: v2, name: {CHART.name}, version: 1.0.0}}")
    (tmp_path / "templates/refused.yaml").write_text("{apiVersion: v1, kind: ConfigMap, metadata: {name: Not_A_Name}}")
    flags = ["-n", namespace, "--kubeconfig", apiserver.kubeconfig, "--set=training.learningRate=1e-4"]
    assert subprocess.run([helm.executable(), "upgrade", "x", tmp_path, *flags], capture_output=True).returncode
    assert len(driver.cluster.items(SECRET, labels="owner=helm,status=failed")) == 1
    assert driver.values("x") == before


def test_an_install_waits_until_the_old_compute_domain_is_gone(driver, smoke, monkeypatch):
    driver.install(smoke)
    old = driver.cluster.patch(COMPUTE_DOMAIN, "x", {"metadata": {"finalizers": ["resource.nvidia.com/computeDomain"]}})
    driver.remove("x")
    with monkeypatch.context() as patched, pytest.raises(PilothouseError, match="computedomains/x"):
        patched.setattr("pilothouse.releases.driver._OLD_OBJECTS_S", 0)
        driver.install(smoke)
    assert not driver.exists("x")

    driver.notify = lambda text: driver.cluster.patch(COMPUTE_DOMAIN, "x", {"metadata": {"finalizers": None}})
    driver.install(smoke)
    assert driver.cluster.get(COMPUTE_DOMAIN, "x")["metadata"]["uid"] != old["metadata"]["uid"]


def test_waiting_for_pods_outlasts_an_outage_but_not_its_own_timeout(apiserver, namespace, monkeypatch):
    monkeypatch.setattr(watching, "RETRY_S", 0)
    with Proxy(apiserver) as proxy:
        driver = Driver(Target(kubeconfig=proxy.kubeconfig, namespace=namespace))
        failures = [(503, b"upgrading"), (500, {"message": "etcd has no leader"})]
        proxy.intercept = lambda path, query: failures.pop() if failures else None
        driver.wait_for_pods("x", 60)
        assert failures == []
        proxy.intercept = lambda path, query: (503, b"upgrading")
        with pytest.raises(Unreachable):
            driver.wait_for_pods("x", 0)
