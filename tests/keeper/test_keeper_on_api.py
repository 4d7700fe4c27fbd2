"""The keeper's chart and program against the real API server, under its own service account; and `nodes` and `heal`."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import time
import urllib.request
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest
import yaml

from pilothouse.status.snapshot import STAGE
from pilothouse_keeper import records
from pilothouse_keeper.api import Api
from pilothouse_keeper.objects import NODE, POD, WORKLOAD, stamp
from pilothouse_keeper.repairs import EVICTED, FREED, IMAGE_ID, REQUEUING, Write
from pilothouse_pod.records import log_lines
from support import ROOT, racks
from support.apiserver import ApiError
from support.commands import chart, cli, free_port
from support.keeper import mount_program
from support.proxy import Proxy

CHART = ROOT / "charts/keeper"


def until(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


class Rack:
    """Nodes k0 to k2, and a run x on the first two."""

    def __init__(self, api, namespace, uid="uid-x"):
        self.api, self.namespace, self.uid = api, namespace, uid
        self.nodes = [self.create(racks.node(f"k{i}")) for i in range(3)]
        self.workload = self.create(racks.workload(["k0", "k1"], uid=uid))
        self.pods = [self.pod(f"k{i}", i) for i in range(2)]

    def pod(self, on, index, **options):
        return self.create(racks.pod(on, index, time.time(), **{"uid": self.uid, **options}))

    def create(self, document, namespace=None):
        metadata = {key: document["metadata"].get(key) for key in ("name", "labels", "annotations")}
        made = self.api.create({**document, "metadata": metadata}, namespace or self.namespace)
        return self.set_status(made, document["status"])

    def path(self, document):
        home = document["metadata"].get("namespace")
        return f"{self.api.path(document['apiVersion'], document['kind'], home)}/{document['metadata']['name']}"

    def set_status(self, document, status):
        return self.api.call("PATCH", self.path(document) + "/status", {"status": status})

    def read(self, document):
        with contextlib.suppress(ApiError):
            return self.api.call("GET", self.path(document))
        return None

    def remove(self, document):
        with contextlib.suppress(ApiError):
            self.api.call("DELETE", self.path(document) + "?gracePeriodSeconds=0")

    def kill(self, index, ago_s=60):
        self.set_status(self.nodes[index], racks.ready("Unknown", stamp(time.time() - ago_s)))

    def fail(self, cause, index):
        for pod in self.pods:
            self.set_status(pod, racks.failed(time.time(), cause, f"k{index}"))

    def quarantined(self):
        return [index for index, node in enumerate(self.nodes) if records.is_quarantined(self.read(node))]

    def events(self):
        return sorted(event["reason"] for event in self.api.items("v1", "Event", self.namespace))

    def clear(self):
        for document in (*self.nodes, self.workload, *self.api.items("v1", "Pod", self.namespace)):
            self.remove({"apiVersion": "v1", "kind": "Pod", **document})


@pytest.fixture
def rack(apiserver, namespace):
    jobset = chart("workload.gpus=8", recipe="smoke", platform="a4x").jobset
    jobset["metadata"] |= {"name": "x", "namespace": namespace}
    made = Rack(apiserver, namespace, apiserver.create(jobset)["metadata"]["uid"])
    yield made
    made.clear()


@pytest.fixture
def install(apiserver, namespace, tmp_path):
    """Installs the chart. The function that it returns starts the program as the Deployment would, behind a proxy."""
    helm = ["helm", "--kubeconfig", apiserver.kubeconfig, "-n", namespace]
    with contextlib.ExitStack() as stack:

        def install(*sets):
            values = [word for value in (f"namespaces={{{namespace}}}", *sets) for word in ("--set", value)]
            subprocess.run([*helm, "install", "keeper", CHART, *values], check=True, capture_output=True)
            stack.callback(subprocess.run, [*helm, "uninstall", "keeper"], check=True, capture_output=True)
            home = f"/api/v1/namespaces/{namespace}"
            (deployment,) = apiserver.items("apps/v1", "Deployment", namespace)
            mount_program(deployment, apiserver.call("GET", f"{home}/configmaps/pilothouse-keeper"), tmp_path)
            token = apiserver.call("POST", f"{home}/serviceaccounts/pilothouse-keeper/token", {"spec": {}})
            (tmp_path / "token").write_text(token["status"]["token"])
            (tmp_path / "ca.crt").write_bytes((apiserver.folder / "tls.crt").read_bytes())
            (container,) = deployment["spec"]["template"]["spec"]["containers"]
            # -E and -S leave it the standard library alone, as in its image.
            argv = [sys.executable, "-E", "-S", *container["command"][1:], *container["args"], f"--account={tmp_path}"]
            proxy = stack.enter_context(Proxy(apiserver))
            env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(proxy.server_port)}

            def start():
                with (tmp_path / "log").open("a") as log:
                    process = subprocess.Popen(argv, cwd=tmp_path, env=os.environ | env, stdout=log, stderr=log)
                stack.callback(lambda: (process.kill(), process.wait()))
                until(lambda: sum("watch=true" in path for path in proxy.requests) >= 3)
                return process

            return SimpleNamespace(start=start, account=tmp_path, proxy=proxy, log=(tmp_path / "log").read_text)

        yield install


def test_the_keeper_repairs_under_its_own_rights_and_through_its_own_death_and_an_outage(rack, install):
    keeper = install()
    outsider = rack.create(racks.pod("k0", 0, time.time(), run="theirs"), rack.api.new_namespace())
    for index in range(2, 40):
        rack.pod("elsewhere", index, run="healthy", uid="other")
    process = keeper.start()
    assert len(keeper.proxy.requests) == 6

    # A bad node, whose pods are deleted at once. The restart wins the race.
    rack.fail("gpu_fault", 1)
    for pod in rack.pods:
        rack.remove(pod)
    rack.pods = [rack.pod(f"k{i}", i, attempt=1) for i in range(2)]
    until(lambda: "PodEvicted" in rack.events())
    assert rack.quarantined() == [1]
    assert [entry["reason"] for entry in rack.read(rack.pods[1])["status"]["conditions"]] == [EVICTED]
    assert rack.read(rack.pods[1])["metadata"]["deletionGracePeriodSeconds"] == 30
    on_nodes = [event for event in rack.api.items("v1", "Event") if event["involvedObject"]["name"] == "k1"]
    assert any("gpu_fault in run x" in event["message"] for event in on_nodes)

    # A dead node. The keeper dies between its two writes, and the next one starts in an outage.
    keeper.proxy.intercept = lambda path, query: (503, {}) if path.endswith(rack.pods[0]["metadata"]["name"]) else None
    rack.kill(0)
    until(lambda: rack.read(rack.pods[0])["status"].get("reason") == FREED)
    process.kill()
    refusals = iter([(503, {})] * 3)
    keeper.proxy.intercept = lambda path, query: next(refusals, None)
    keeper.start()
    until(lambda: "PodFreed" in rack.events())
    assert not rack.read(rack.pods[0])
    assert rack.read(outsider)["status"]["phase"] == "Running"
    assert "following nodes again" in keeper.log()

    # Kueue does not swap the quarantined node out.
    for pod in rack.pods:
        rack.remove(pod)
    waiting = racks.pod("k1", 1, time.time(), uid=rack.uid, attempt=2)
    rack.create({**waiting, "spec": waiting["spec"] | {"nodeName": None}, "status": racks.refused()})
    until(lambda: rack.read(rack.workload)["spec"].get("active") is False)
    evicted = {"type": "Evicted", "status": "True", "reason": "Deactivated", "message": ""}
    rack.set_status(rack.workload, {"conditions": [evicted | {"lastTransitionTime": stamp(time.time())}]})
    until(lambda: rack.read(rack.workload)["spec"]["active"])
    assert "forbidden" not in keeper.log().lower()
    rack.remove(outsider)


def test_the_policy_keeps_the_keeper_to_our_pods_and_workloads_and_its_own_fields(rack, install):
    as_keeper = Api(rack.api.url, install().account)
    foreign_pod, foreign_workload = racks.pod("k2", 0, time.time()), racks.workload(["k2"], run="theirs")
    foreign_pod["metadata"]["labels"], foreign_workload["spec"]["podSets"][0]["template"]["metadata"] = None, {}
    controller = racks.pod("k2", 0, time.time())
    controller["metadata"]["labels"] = {"app.kubernetes.io/part-of": "pilothouse"}
    foreign_pod, controller, foreign_workload = map(rack.create, (foreign_pod, controller, foreign_workload))
    node, pod, taints = rack.nodes[0], rack.pods[0], rack.nodes[0]["spec"]["taints"]

    def outcome(method, document, body=None, subresource=""):
        kind = {"Node": NODE, "Pod": POD, "Workload": WORKLOAD}[document["kind"]]
        try:
            as_keeper.send(Write(method, kind, body or {}, rack.namespace, document["metadata"]["name"], subresource))
        except HTTPError as error:
            with error:
                return "denied" if b"the keeper may" in error.read() else error.code
        return "done"

    def labelled(**labels):
        return {"metadata": {"labels": labels}}

    numbers = itertools.count()  # a write that changes nothing would be allowed
    until(lambda: outcome("PATCH", rack.nodes[2], labelled(tried=str(next(numbers)))) == "denied")
    denied = [
        ("DELETE", foreign_pod),
        ("DELETE", controller),
        ("PATCH", foreign_pod, {"status": {"phase": "Failed"}}, "status"),
        ("PATCH", foreign_pod, {"metadata": {"labels": pod["metadata"]["labels"]}}, "status"),
        ("PATCH", pod, labelled(app="web"), "status"),
        ("DELETE", foreign_workload),
        ("PATCH", foreign_workload, {"spec": {"active": False}}),
        ("PATCH", rack.workload, {"spec": {"priority": 1000}}),
        ("PATCH", rack.workload, {"metadata": {"finalizers": ["example.com/held"]}}),
        ("PATCH", node, {"spec": {"unschedulable": True}}),
        ("PATCH", node, {"spec": {"taints": [records.TAINT]}}),
        ("PATCH", node, {"spec": {"taints": [*taints, records.TAINT | {"effect": "NoExecute"}]}}),
        ("PATCH", node, labelled(**{"cloud.google.com/fault-behavior": "XID"})),
        ("PATCH", node, labelled(accelerator=None)),
        ("PATCH", node, {"metadata": {"annotations": {"other": "x"}}}),
    ]
    assert [outcome(*write) for write in denied] == ["denied"] * len(denied)
    assert outcome("POST", foreign_pod, {"apiVersion": "policy/v1", "kind": "Eviction"}, "eviction") == 403
    record = records.Quarantine(cause="gpu_fault", reason="", by="keeper", at=1, probing_since=1)
    done = [
        ("PATCH", node, records.with_quarantine(node, record, tainted=True)),
        ("PATCH", pod, {"metadata": {"annotations": {IMAGE_ID: "sha256:1"}}, "status": {"phase": "Failed"}}, "status"),
        ("DELETE", pod),
        ("PATCH", rack.workload, {"metadata": {"annotations": {REQUEUING: "k0"}}, "spec": {"active": False}}),
        ("DELETE", rack.workload),
    ]
    assert [outcome(*write) for write in done] == ["done"] * len(done)
    assert rack.api.call("PATCH", rack.path(node), {"spec": {"unschedulable": True}})["spec"]["unschedulable"]
    rack.remove(foreign_workload)


def test_a_rebooted_node_gets_the_charts_probe_and_is_released_by_its_result(rack, install):
    keeper = install()
    rack.set_status(rack.nodes[1], {"nodeInfo": {"bootID": "first"}})
    keeper.start()
    rack.fail("gpu_fault", 1)
    until(lambda: rack.quarantined() == [1])
    rack.remove(rack.workload)
    rack.set_status(rack.nodes[1], {"nodeInfo": {"bootID": "second"}})
    labels = until(lambda: records.PROBE in (found := rack.read(rack.nodes[1])["metadata"]["labels"]) and found)
    assert command(rack, "nodes", "--json").json[0]["state"] == "quarantined, probing"
    templates = [each["spec"]["template"] for each in rack.api.items("apps/v1", "DaemonSet", rack.namespace)]
    (template,) = [each for each in templates if each["spec"]["nodeSelector"].items() <= labels.items()]
    (container,) = template["spec"]["initContainers"]
    assert container["image"] == chart().run.image
    assert container["resources"]["limits"] == rack.nodes[1]["status"]["allocatable"]

    # The real program, from the files that the chart mounts, with two ranks on CPUs.
    *python, program, _, _ = container["command"][1:]
    argv = [sys.executable, *python, program.replace("/keeper", str(keeper.account)), "2", keeper.account / "result"]
    code = subprocess.run(argv, env=os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}).returncode
    ended = {"terminated": {"exitCode": code, "message": (keeper.account / "result").read_text()}}
    status = {"name": "probe", "image": "i", "imageID": "", "ready": True, "restartCount": 0, "state": ended}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": "probe"}}
    rack.create(pod | {"spec": template["spec"] | {"nodeName": "k1"}, "status": {"initContainerStatuses": [status]}})
    if os.path.exists("/dev/nvidiactl"):  # with a driver, the probe never falls back to the CPUs
        until(lambda: records.quarantine_of(rack.read(rack.nodes[1])).probe_result)
    else:
        until(lambda: rack.quarantined() == [])
    assert records.PROBE not in rack.read(rack.nodes[1])["metadata"]["labels"]


def test_the_keeper_serves_metrics_on_its_port(rack, install):
    port = free_port()
    install("metrics.enabled=true", f"metrics.port={port}").start()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    until(lambda: b"pilothouse_keeper_following 1\n" in direct.open(f"http://127.0.0.1:{port}/metrics").read())


def allowed(api, account, verb, resource, namespace=""):
    name, _, subresource = resource.partition("/")
    attributes = {"verb": verb, "resource": name, "subresource": subresource, "namespace": namespace}
    review = {"spec": {"user": f"system:serviceaccount:{account}:pilothouse-keeper", "resourceAttributes": attributes}}
    return api.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]


def test_a_dry_run_says_what_it_would_do_and_has_no_right_to_do_it(rack, install):
    install("dryRun=true").start()
    rack.kill(0)
    rack.set_status(rack.pods[1], racks.failed(time.time(), "gpu_fault", "k1"))
    until(lambda: "DryRun" in rack.events())
    assert (rack.quarantined(), rack.read(rack.pods[0])["status"]["phase"]) == ([], "Running")
    assert allowed(rack.api, rack.namespace, "list", "nodes")
    assert not allowed(rack.api, rack.namespace, "patch", "nodes")
    assert not allowed(rack.api, rack.namespace, "delete", "pods", rack.namespace)


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_the_chart_grants_little_and_runs_restricted(helm):
    text = subprocess.run(
        [helm, "template", CHART, "--set", "namespaces={team}"], capture_output=True, check=True
    ).stdout
    objects = list(filter(None, yaml.safe_load_all(text)))
    writes = {
        (role["metadata"].get("namespace"), verb, resource)
        for role in objects
        for rule in role.get("rules", [])
        for verb in set(rule["verbs"]) - {"list", "watch"}
        for resource in rule["resources"]
    }
    on_pods = {("team", "delete", "pods"), ("team", "patch", "pods/status")}
    on_runs = {("team", "patch", "workloads"), ("team", "delete", "workloads"), ("team", "create", "events"), *on_pods}
    assert writes == {(None, "patch", "nodes"), ("default", "create", "events"), *on_runs}
    pod = next(document for document in objects if document["kind"] == "Deployment")["spec"]["template"]["spec"]
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]


# With no keeper.


def command(rack, *words):
    return cli(*words, "-n", rack.namespace, "--kubeconfig", rack.api.kubeconfig)


def test_nodes_quarantines_lists_and_releases_and_keeps_other_taints(rack):
    result = command(rack, "nodes", "quarantine", "k1", "--reason", "slow [bold]\x1b[2J")
    assert "kubectl label node k1 cloud.google.com/fault-behavior=unspecified" in result.out
    assert "run x has a pod on k1" in result.err
    listed = command(rack, "nodes", "--json").json
    assert [(row["name"], row["quarantined"], row["reason"]) for row in listed[:2]] == [
        ("k1", True, "slow [bold] [2J"),
        ("k0", False, ""),
    ]
    assert "already" in command(rack, "nodes", "quarantine", "k1").out
    assert command(rack, "nodes", "release", "k1").out == "Released k1.\n"
    assert rack.read(rack.nodes[1])["spec"]["taints"] == rack.nodes[1]["spec"]["taints"]
    assert command(rack, "nodes", "release", "k1").out == "k1 is not quarantined.\n"
    for words, said in (
        (["quarantine", "k1x"], "did you mean k1"),
        (["release", ".."], "no node"),
        (["drain"], "no action"),
    ):
        result = command(rack, "nodes", *words)
        assert (result.code, said in result.err) == (2, True)


def test_nodes_quarantine_takes_over_from_the_keeper_and_keeps_its_reason(rack):
    node = rack.read(rack.nodes[2])
    record = records.Quarantine(cause="gpu_fault", reason="Xid 79.", by=records.KEEPER, at=1, probing_since=2)
    rack.api.call("PATCH", rack.path(node), records.with_quarantine(node, record, tainted=True))
    [row] = command(rack, "nodes", "quarantine", "k2", "--json").json
    assert (row["cause"], row["reason"], row["state"]) == (records.BY_HAND, "Xid 79.", "quarantined")
    assert records.PROBE not in rack.read(node)["metadata"]["labels"]


def test_status_names_the_stuck_pod_and_heal_frees_it(rack):
    assert "no pod on a dead" in command(rack, "heal", "x").out
    rack.kill(1)
    rack.api.call("PATCH", rack.path(rack.pods[1]), {"metadata": {"labels": {STAGE: "workload"}}})
    states = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"}]
    rack.set_status(rack.pods[1], {"conditions": states})
    state = command(rack, "status", "x", "--json").json
    assert (state["phase"], "on k1 cannot end" in state["sentence"]) == ("stuck", True)
    assert f"pilothouse heal x -n {rack.namespace}" in state["advice"]
    assert command(rack, "heal", "x", "--dry-run").out.startswith("Dry run, so not done: Freed pod")
    (row,) = command(rack, "heal", "x", "--json").json
    assert (row["name"], row["quarantined"], row["repairs"][0]["action"]) == ("k1", False, "PodFreed")
    assert not rack.read(rack.pods[1])
    assert "Node k1 is not ready" in command(rack, "status", "x", "--json").json["last_repair"]


def test_status_and_heal_learn_of_a_bad_node_from_pod_0_after_the_restart(rack):
    for pod in rack.pods:
        rack.remove(pod)
    rack.pods = [rack.pod(f"k{i}", i, attempt=2) for i in range(2)]
    rack.api.call("PATCH", rack.path(rack.pods[0]), {"metadata": {"labels": {STAGE: "workload"}}})
    jobset = rack.api.items("jobset.x-k8s.io/v1alpha2", "JobSet", rack.namespace)[0]
    rack.set_status(jobset, {"restarts": 2, "restartsCountTowardsMax": 2})
    with Proxy(rack.api) as proxy:
        told = "; ".join(
            str(log_lines.BlamedAttempt(restart, "k1", "rank_crashed", time.time(), 9)) for restart in (0, 1)
        )
        told += f"; {log_lines.BlamedAttempt(1, 'k2', 'gpu_fault', time.time(), 9)}"  # which the run does not hold
        proxy.write(rack.pods[0]["metadata"]["name"], f"[pilothouse] {log_lines.EARLIER_FAILURES}{told}")
        where = ("-n", rack.namespace, "--kubeconfig", proxy.kubeconfig)
        state = cli("status", "x", "--json", *where).json
        assert (state["bad_node"], "twice in a row (rank_crashed); `pilothouse heal x" in state["advice"]) == (
            "k1",
            True,
        )
        (row,) = cli("heal", "x", "--json", *where).json
        assert [repair["action"] for repair in row["repairs"]] == ["Quarantined", "PodEvicted"]
        cli("nodes", "release", "k1", *where)
        assert cli("status", "x", "--json", *where).json["bad_node"] == ""


def test_heal_needs_and_has_the_documented_roles(rack):
    rack.fail("gpu_fault", 1)
    pages = "".join((ROOT / f"docs/administer/{page}.md").read_text() for page in ("cluster", "keeper"))
    documents = [d for block in re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL) for d in yaml.safe_load_all(block)]
    roles = {document["metadata"]["name"]: document for document in documents if "rules" in document}
    where = ("-n", rack.namespace, "--kubeconfig", rack.api.kubeconfig_for("viewer"))
    with contextlib.ExitStack() as stack:
        for name, said in (
            ("pilothouse-user", "needs the pilothouse-operator role"),
            ("pilothouse-operator", "Quarantined"),
        ):
            role, metadata = roles[name], {"name": f"{name}-{rack.namespace}"}
            reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": role["kind"], **metadata}
            binding = {
                "kind": role["kind"] + "Binding",
                "roleRef": reference,
                "subjects": [{"kind": "User", "name": "viewer"}],
            }
            for document in (role, {"apiVersion": role["apiVersion"], **binding}):
                stack.callback(rack.remove, rack.api.create({**document, "metadata": metadata}, rack.namespace))
            until(lambda: said in str(cli("heal", "x", *where)))  # noqa: B023
    assert rack.quarantined() == [1]
