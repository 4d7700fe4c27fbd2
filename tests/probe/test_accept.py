"""`accept` with real Helm and a real API server. The tests stand in for the pods, with simulated measurements."""

import signal
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse.cluster.acceptance import probing
from pilothouse.cluster.acceptance.candidates import ACCELERATOR, Candidate, batches
from pilothouse.releases.driver import Driver
from pilothouse.values.rendering import run_of
from pilothouse_keeper import records
from pilothouse_keeper.objects import GPU, INDEX, JOBSET_NAME, stamp
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import StartId
from pilothouse_pod.records.survey import NETWORK
from support import racks
from support.apiserver import KUEUE
from support.commands import cli
from support.made_runs import write_attempt
from support.surveys import simulate

JOBSETS = ("jobset.x-k8s.io/v1alpha2", "JobSet")
NODES = [f"{rack}{index}" for rack in "ab" for index in range(4)]


class Site:
    def __init__(self, api, namespace, folder):
        self.api, self.namespace, self.folder, self.made = api, namespace, folder, []
        self.faults, self.releases, self.step_s = {}, [], 1.0
        self.words = ["accept", "--queue", "q", "--bucket", "gs://logs/in", "--read-from", folder, "--skip-checks"]
        self.words += ["--kubeconfig", api.kubeconfig, "-n", namespace, "--html", folder / "page.html", "--name", "t"]
        for name in NODES:
            node = racks.node(name)
            labels = node["metadata"]["labels"] | {ACCELERATOR: "nvidia-gb200", "pool": namespace}
            self.create("v1", "Node", name, labels, spec=node["spec"], status=node["status"])
        self.create(KUEUE, "ResourceFlavor", namespace, spec={"nodeLabels": {"pool": namespace}})
        self.create(KUEUE, "ClusterQueue", namespace, spec=self.quota(32))
        self.create(KUEUE, "LocalQueue", "q", spec={"clusterQueue": namespace})

    def quota(self, gpus):
        flavor = {"name": self.namespace, "resources": [{"name": GPU, "nominalQuota": gpus}]}
        return {"resourceGroups": [{"coveredResources": [GPU], "flavors": [flavor]}]}

    def path(self, version, kind, name):
        return f"{self.api.path(version, kind, self.namespace)}/{name}"

    def create(self, version, kind, name, labels=None, **body):
        self.made.append(self.path(version, kind, name))
        document = {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}, **body}
        return self.api.create(document, self.namespace)

    def accept(self, *words):
        result = cli(*self.words, "--json", *words)
        assert self.leftovers() == []
        return result

    def leftovers(self):
        kinds = (JOBSETS, ("v1", "ConfigMap"), ("v1", "Secret"))
        return [item["metadata"]["name"] for kind in kinds for item in self.api.items(*kind, self.namespace)]

    def play(self, name):
        """What the release's pods would do."""
        run = run_of(self.api.call("GET", self.path("v1", "ConfigMap", f"{name}-run")))
        spec = self.api.call("GET", self.path(*JOBSETS, name))["spec"]["replicatedJobs"][0]["template"]["spec"]
        (term,) = next(iter(spec["template"]["spec"]["affinity"]["nodeAffinity"].values()))["nodeSelectorTerms"]
        self.releases.append(nodes := term["matchExpressions"][-1]["values"])
        folder = self.folder / "in" / name
        if run.engine != "probe":
            write_attempt(folder, run, range(1, 51), seconds=self.step_s)
            done = {"type": "Completed", "status": "True", "reason": "x", "message": "", "lastTransitionTime": stamp(0)}
            return self.api.call("PATCH", self.path(*JOBSETS, name) + "/status", {"status": {"conditions": [done]}})
        assert run.nodes == len(nodes) and run.probe.racks == {node: node[0] for node in nodes}
        pod = racks.pod(nodes[0], 0, 0)
        pod = self.create("v1", "Pod", f"{name}-0", {JOBSET_NAME: name, INDEX: "0"}, spec=pod["spec"])
        killed = self.faults.get(nodes[0]) == "killed"
        self.api.call("PATCH", self.made[-1] + "/status", {"status": racks.failed(0, code=137 if killed else 42)})
        if not killed:
            files = folder / StartId(0, "workload", 0, "job", pod["metadata"]["uid"][:8]).folder / "files"
            files.mkdir(parents=True)
            (files / "probe.json").write_bytes(jsonform.dump(simulate(run.probe.racks, self.faults)))
        return None


@pytest.fixture
def site(apiserver, namespace, tmp_path, monkeypatch):
    made, snapshots = Site(apiserver, namespace, tmp_path), Driver.snapshots

    def played(driver, name):
        made.play(name)
        return snapshots(driver, name)

    monkeypatch.setattr(Driver, "snapshots", played)
    monkeypatch.setattr(probing, "_log", lambda *_: [])  # there is no kubelet to ask
    yield made
    for path in made.made:
        apiserver.call("DELETE", path + "?gracePeriodSeconds=0")


def verdicts(result):
    return "".join(node["verdict"][0] for node in result.json["nodes"])


def test_a_quota_for_half_the_nodes_tests_them_all_and_the_bad_one_is_quarantined(site):
    site.api.call("PATCH", site.path(KUEUE, "ClusterQueue", site.namespace), {"spec": site.quota(16)})
    site.api.call("PATCH", site.path("v1", "Node", "b3"), {"spec": {"unschedulable": True}})
    site.faults = {"a2": {NETWORK: "<script>alert(1)</script>"}}
    result = site.accept("--quarantine")
    assert (result.code, result.json["accepted"], verdicts(result)) == (1, False, "ppfppppu")
    assert result.json["nodes"][-1]["evidence"] == "It is cordoned"
    assert [len(nodes) for nodes in site.releases] == [4, 4] and {node[0] for node in site.releases[0]} == {"a", "b"}
    assert [name for name in NODES if records.is_quarantined(site.api.call("GET", site.path("v1", "Node", name)))] == [
        "a2"
    ]
    page = (site.folder / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and page.count('<li class="pass"') == 6


def test_the_loss_of_the_pod_that_leads_is_that_nodes_result_and_the_rest_are_tried_again(site):
    site.faults = {"a0": "killed"}
    assert verdicts(site.accept()) == "fppppppp" and site.releases == [NODES, NODES[1:]]


@pytest.mark.parametrize(("step_s", "accepted"), [(4.2, True), (9.0, False)])
def test_sound_nodes_are_accepted_only_if_the_benchmark_keeps_up(site, step_s, accepted):
    site.step_s = step_s
    result = site.accept("--recipe", "llama3-8b-fp8mx", "--burn-in", "1m")
    assert (verdicts(result), result.code, result.json["benchmark"]["passed"]) == ("p" * 8, 1 - accepted, accepted)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--queue", "other"), "there is no LocalQueue other"),
        (("--platform", "a4"), "try --platform a4x"),
        (("--recipe", "smoke"), "NVIDIA has published"),
        (("--min-ratio", "0.9"), "add --recipe"),
        (("--read-from", "/no/such/mount"), "is not a folder"),
        (("--html", "/"), "cannot write /"),
        (("--name", "x" * 36), "too long"),
    ],
)
def test_bad_input_is_refused_before_anything_is_installed(site, words, message):
    result = site.accept(*words)
    assert result.code == 2 and message in result.err and not site.releases


def test_ctrl_c_while_helm_installs_leaves_nothing(site):
    command = subprocess.Popen([sys.executable, "-m", "pilothouse", *map(str, site.words)], stderr=subprocess.PIPE)
    while command.poll() is None and not site.api.items("v1", "Secret", site.namespace):  # Helm's first write
        time.sleep(0.02)
    command.send_signal(signal.SIGINT)
    assert b"Traceback" not in command.communicate()[1] and command.returncode == 130
    assert site.leftovers() == []


@given(st.lists(st.integers(1, 18), min_size=1, max_size=5), st.integers(2, 80))
def test_batches_fit_the_quota_and_give_each_node_a_partner_in_its_rack(sizes, room):
    nodes = [Candidate(name=f"{rack}-{n}", rack=str(rack)) for rack, size in enumerate(sizes) for n in range(size)]
    found = batches(nodes, room)
    assert max(map(len, found)) <= room and (len(found) == 1) == (len(nodes) <= room)
    for node in nodes:
        mates = {other for batch in found if node in batch for other in batch} - {node}
        assert len(nodes) == 1 or mates
        assert sizes[int(node.rack)] == 1 or any(other.rack == node.rack for other in mates)
