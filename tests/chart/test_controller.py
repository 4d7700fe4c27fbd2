"""The chain's controller against the real API server, under the account and the Role that the chart gives it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pilothouse.clients import helm
from pilothouse.clients.request import Request
from pilothouse.values.rendering import Rendered
from pilothouse_pod.node import hand_over
from pilothouse_pod.records import chain
from pilothouse_pod.stages import controller
from support.commands import chart, free_port

JOBSETS = ("jobset.x-k8s.io/v1alpha2", "JobSet")
FOUR_STAGES = {"training.engine": "smoke", "training.mode": "train", "training.task": "sft"}
FOUR_STAGES |= {"training.export.enabled": True, "artifacts.bucket": "logs", "queue": "q"}


class Release:
    def __init__(self, api, namespace, folder, values=FOUR_STAGES):
        self.server, self.namespace = api, namespace
        self.rendered = Rendered(helm.template(Request(name="x", namespace=namespace).with_values(values)))
        pod = self.rendered.of_kind("Deployment")[0]["spec"]["template"]["spec"]
        self.runs = pod["containers"][0]["args"][1:]
        for document in self.rendered.objects:
            api.create(document)
        asked = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
        made = api.call("POST", api.path("v1", "ServiceAccount", namespace) + "/x-controller/token", asked)
        (folder / "token").write_text(made["status"]["token"])
        (folder / "ca.crt").write_bytes((api.folder / "tls.crt").read_bytes())
        self.api = controller.Api(api.url, folder, namespace)
        review = {"resourceAttributes": {"namespace": namespace, "verb": "get", "resource": "configmaps"}}
        review["resourceAttributes"]["name"] = f"{self.runs[0]}-chain"
        review["user"] = f"system:serviceaccount:{namespace}:x-controller"
        document = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": review}
        assert any(api.create(document | {"metadata": {}})["status"]["allowed"] for _ in range(1000))

    def change(self, name, patch, part=""):
        return self.server.call("PATCH", f"{self.server.path(*JOBSETS, self.namespace)}/{name}{part}", patch)

    def end(self, name, state="Completed"):
        self.change(name, {"status": {"terminalState": state}}, "/status")

    def jobsets(self):
        return {each["metadata"]["name"]: each for each in self.server.items(*JOBSETS, self.namespace)}

    def advance(self):
        """Returns the JobSets that are no longer gated."""
        controller.advance(self.api, self.runs)
        return {name for name, each in self.jobsets().items() if not chain.is_gated(each)}

    def keys(self):
        return self.server.call("GET", self.server.path("v1", "ConfigMap", self.namespace) + "/x-chain").get("data", {})


@pytest.fixture
def release(apiserver, namespace, tmp_path):
    return Release(apiserver, namespace, tmp_path)


def test_each_stage_starts_when_the_one_before_has_completed_and_learns_the_releases_uid(release):
    names, stages = ["x-import", "x-data", "x", "x-export"], ["import", "data", "train", "export"]
    uid = release.jobsets()["x"]["metadata"]["uid"]
    for count, name in enumerate(names, 1):
        assert release.advance() == release.advance() == set(names[:count])
        assert release.keys() == dict.fromkeys(stages[:count], uid)
        suspended = {name for name, each in release.jobsets().items() if each["spec"].get("suspend")}
        assert suspended == set(names[count:]) - {"x"}
        release.end(name)
    assert "suspend" not in release.jobsets()["x"]["spec"]  # which is Kueue's


def test_nothing_starts_after_a_stage_that_failed_or_is_missing_and_what_has_started_stays_so(release):
    release.advance()
    release.end("x-import", "Failed")
    assert release.advance() == {"x-import"}
    release.end("x-import")
    assert release.advance() == {"x-import", "x-data"}
    path = release.server.path(*JOBSETS, release.namespace)
    release.server.call("DELETE", f"{path}/x-import")
    assert (release.advance(), list(release.keys())) == ({"x-data"}, ["data"])
    release.server.call("DELETE", f"{path}/x-data")
    assert (release.advance(), release.keys()) == (set(), {})


def test_a_paused_stage_stays_suspended_and_another_gate_stays_shut(release):
    marks = {chain.PAUSED: "true", chain.GATE: f"example.com/budget,{chain.GATE_NAME}"}
    release.change("x-import", {"metadata": {"annotations": marks}})
    assert release.advance() == {"x-import"}
    found = release.jobsets()["x-import"]
    assert (found["spec"]["suspend"], chain.gates(found)) == (True, ["example.com/budget"])


def test_it_has_no_rights_beyond_its_release_and_training_pods_have_none(release):
    for kind, name in ((controller.JOBSETS, "other"), (controller.CONFIG_MAPS, "x-run")):
        with pytest.raises(OSError, match="Forbidden"):
            release.api.call(kind, name)
    assert "x-controller" not in str(release.rendered.jobsets)


PHASES = {
    "training.engine": "smoke",
    "training.task": "sft",
    "training.steps": 5,
    "artifacts.bucket": "logs",
    "queue": "q",
}
PHASES["phases"] = [{"name": "a"}, {"name": "b"}, {"name": "c", "from": "a"}]


def test_later_data_is_prepared_meanwhile_and_a_phase_starts_when_its_parent_and_its_data_are_done(
    apiserver, namespace, tmp_path
):
    release, started = Release(apiserver, namespace, tmp_path, PHASES), {"x-a-import"}
    assert release.advance() == started
    for ended, starts in (
        ("x-a-import", {"x-a-data"}),
        ("x-a-data", {"x-a", "x-b-data"}),
        ("x-b-data", {"x-c-data"}),
        ("x-a", {"x-b"}),
        ("x-c-data", {"x-c"}),
        ("x-b", {"x-b-export"}),
        ("x-c", {"x-c-export"}),
    ):
        release.end(ended)
        started |= starts
        assert release.advance() == started
    assert started == set(release.jobsets())


@pytest.mark.parametrize("is_its_pod", [True, False])
def test_the_next_phase_queues_while_the_last_pod_of_its_parent_holds_the_nodes(
    apiserver, namespace, tmp_path, monkeypatch, is_its_pod
):
    release, port = Release(apiserver, namespace, tmp_path, PHASES), free_port()
    for name in ("x-a-import", "x-a-data", "x-b-data"):
        release.end(name)
    for name in ("x-a", "x-b", "x-c"):
        release.change(
            name, {"metadata": {"annotations": {chain.HAND_OVER: f"127.0.0.1:{port}" if name == "x-a" else None}}}
        )
    assert "x-b" not in release.advance()
    monkeypatch.setenv("MASTER_PORT", str(port - chain.HAND_OVER_PORT))
    run = SimpleNamespace(phase=SimpleNamespace(name="a"), queue="q", embedded=False)
    uid = release.jobsets()["x-a"]["metadata"]["uid"] if is_its_pod else "of an earlier release"
    pod = SimpleNamespace(index=0, stage=SimpleNamespace(trains=True), run=run, jobset_uid=uid)
    with ThreadPoolExecutor() as pool:
        ending, held = pool.submit(hand_over.hand_over, pod), []
        monkeypatch.setattr(controller.time, "sleep", lambda _: held.append(not ending.done()))
        while not ending.done():
            started = release.advance()
    assert (ending.result(), "x-b" in started, held) == ("", is_its_pod, [True] * is_its_pod)


def test_its_pod_has_all_of_its_program(whole_chart, tmp_path):
    rendered = chart(values=FOUR_STAGES)
    data = {each["metadata"]["name"]: each.get("data") for each in rendered.of_kind("ConfigMap")}
    pod = rendered.of_kind("Deployment")[0]["spec"]["template"]["spec"]
    for source in pod["volumes"][0]["projected"]["sources"]:
        for item in source["configMap"]["items"]:
            (tmp_path / item["path"]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / item["path"]).write_text(data[source["configMap"]["name"]][item["key"]])
    module = pod["containers"][0]["command"][-1]
    subprocess.run(
        [sys.executable, "-S", "-c", "import pilothouse_pod.stages.evaluator"], cwd=tmp_path, check=True, env={}
    )
    (tmp_path / "pilothouse_pod/stages/evaluator.py").write_text("raise RuntimeError")  # which must stop no stage
    subprocess.run([sys.executable, "-S", "-c", f"import {module}"], cwd=tmp_path, env={}, check=True)
