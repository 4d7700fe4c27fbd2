"""These tests change what is cluster-wide, so they have API servers of their own. The first follows the manual."""

import base64
import contextlib
import copy
import re

import pytest
import yaml
from operate_rig import FakeRun, conditions, rendered, wait_for_access

from pilothouse.clients.kube import connect
from pilothouse.clients.request import Target
from pilothouse.cluster.doctor import installation, node_checks, queue_checks
from pilothouse.cluster.doctor.bucket_checks import GCS_DRIVER
from pilothouse.cluster.doctor.examination import examine
from pilothouse.values import requirements
from pilothouse.values.rendering import Rendered
from support import ROOT
from support.apiserver import CRDS, CUSTOM_KINDS, KUEUE, ApiServer, open_crd
from support.commands import cli
from support.loopback_bucket import LoopbackBucket

HEADLINE = ("queue=a4x", "artifacts.bucket=runs")
TRAIN = ("training.mode=train", "training.data.allowMock=true")
CHAIN = (*TRAIN, "training.export.enabled=true", "workload.hfTokenSecret=hf")
PAGE = (ROOT / "docs/administer/cluster.md").read_text()
BLOCKS = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
DOCUMENTS = [document for block in BLOCKS for document in yaml.safe_load_all(block)]
MANIFESTS = {document["kind"]: document for document in DOCUMENTS if "kind" in document}
KUEUE_CONFIG = next(document for document in DOCUMENTS if "kind" not in document)
TEAM_QUEUE = MANIFESTS["LocalQueue"] | {"metadata": {"name": "a4x", "namespace": "training"}}
POOL = "iam.googleapis.com/projects/7/locations/global/workloadIdentityPools/proj.svc.id.goog"
GOOGLE = "cloud.google.com/"


def manifest(api_version, kind, name, namespace="training", **body):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, **body}


def node(number, rack_size=18):
    name = f"node-{number}"
    labels = {
        "gke-accelerator": "nvidia-gb200",
        "gce-topology-block": "b",
        "gce-topology-subblock": number // rack_size,
    }
    labels = {GOOGLE + key: str(value) for key, value in labels.items()} | {"kubernetes.io/hostname": name}
    taints = [{"key": "kubernetes.io/arch", "value": "arm64", "effect": "NoSchedule"}]
    status = {
        "allocatable": {requirements.GPU: "4"},
        "capacity": {requirements.GPU: "4"},
        "conditions": conditions(Ready=[True]),
    }
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": taints}, "status": status}


def controller(product, version, name=""):
    labels = {"control-plane": "controller-manager"}
    pod = {"containers": [{"name": "manager", "image": f"example.com/{product}:v{version}"}]}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    return manifest("apps/v1", "Deployment", name or f"{product}-controller-manager", f"{product}-system", spec=spec)


def kueue_config(config):
    data = {"controller_manager_config.yaml": yaml.safe_dump(config)}
    return manifest("v1", "ConfigMap", "kueue-manager-config", "kueue-system", data=data)


def dra_driver(version):
    return controller("dra", version, installation.DRA_CONTROLLERS[0])


DRIVER = manifest("storage.k8s.io/v1", "CSIDriver", GCS_DRIVER, spec={})
CHANNEL = manifest("resource.k8s.io/v1", "DeviceClass", requirements.CHANNEL_CLASS, spec={})


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("doctor")) as server:
        for document in (
            *MANIFESTS.values(),
            TEAM_QUEUE,
            *(manifest("v1", "Namespace", f"{product}-system") for product in ("kueue", "jobset", "dra")),
            dra_driver("25.8.0"),
            controller("kueue", "0.19.2"),
            controller("jobset", "0.12.0"),
            kueue_config(KUEUE_CONFIG),
            DRIVER,
            CHANNEL,
            manifest("resource.k8s.io/v1", "DeviceClass", "mrdma.google.com", spec={}),
            manifest("v1", "Secret", "hf", data={"token": base64.b64encode(b"hf_s3cret").decode()}),
            *map(node, range(72)),
        ):
            server.create(document)
        yield server


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    with LoopbackBucket(tmp_path) as server:
        server.settings = {"name": "runs", "softDeletePolicy": {"retentionDurationSeconds": "0"}}
        server.grants = {"roles/storage.objectUser": [f"principalSet://{POOL}/*"]}
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


@contextlib.contextmanager
def replaced(api, original, changed=None):
    def remove():
        place = api.path(original["apiVersion"], original["kind"], original["metadata"].get("namespace"))
        api.call("DELETE", f"{place}/{original['metadata']['name']}")

    remove()
    if changed:
        api.create(changed)
    try:
        yield
    finally:
        if changed:
            remove()
        api.create(original)


def problems(api, *sets, user="admin", namespace="training", manifests=None):
    """Each finding that is not ok, as text."""
    cluster = connect(Target(kubeconfig=api.kubeconfig_for(user), namespace=namespace))
    findings = [f for f in examine(cluster, manifests or rendered(*HEADLINE, *sets)) if f.level != "ok"]
    assert all(finding.fix for finding in findings)
    return [f"{f.level} {f.check}: {f.message} => {f.fix}" for f in findings]


def assert_only(found, *patterns):
    assert len(found) == len(patterns) and all(map(re.match, patterns, found)), found


@pytest.mark.usefixtures("whole_chart")
def test_the_administrators_page_gives_a_clean_bill(api):
    options = ("--kubeconfig", api.kubeconfig, "-n", "training", "--queue", "a4x", "--bucket", "runs")
    result = cli(
        "doctor", *options, "--service-account", "trainer", "--hf-token-secret", "hf", "--set", "priority=high"
    )
    assert result.code == 0 and result.out.endswith("0 errors, 0 warnings, 0 unknown.\n")
    for words in ("Kueue 0.19.2", "JobSet 0.12.0", "18/18/18/18", "as nvidia.com/imex-channel", "Secret hf exists"):
        assert words in result.out
    assert api.items("jobset.x-k8s.io/v1alpha2", "JobSet", "training") == []
    assert problems(api, "network.mode=dra") == []
    wrong = cli("doctor", *options, "--hf-token-secret", "hf/key", "--json")
    assert wrong.code == 1 and wrong.json["ok"] is False and "s3cret" not in wrong.out
    assert [f["message"] for f in wrong.json["findings"] if f["level"] != "ok"] == [
        "Secret hf has no key key; its keys: token"
    ]


@pytest.mark.parametrize(
    ("setting", "patterns"),
    [
        ("queue=a4y", ["error queue: .*no LocalQueue a4y => .*one of a4x"]),
        ("queue=null", ["warning queue: the run names no queue"]),
        (
            "workload.gpus=512",
            ["error quota: .*512.*at most 288", "error quota: .*imex", "warning nodes: 72 .*needs 128"],
        ),
        (
            "workload.resources.requests.cpu=500m",
            ["error quota: .*does not cover cpu", "warning nodes: .*short of cpu"],
        ),
        ("platform=a4", ["error quota: .*for other nodes", "warning nodes: no node matches .*nvidia-b200"]),
        ("workload.hfTokenSecret=nope", ["error secret: Secret nope does not exist .*--from-file=token="]),
        ("workload.hfToken=hf_given", []),
        ("workload.imagePullSecrets=ngc", ["error secret: Secret ngc does not exist"]),
        ("volumes.mounts={data:/data}", ["error pvc: PVC data does not exist"]),
        ("workload.serviceAccountName=nope", ["error service-account"]),
        ("workload.priorityClassName=nope", ["error priority-class"]),
        ("priority=nope", ["error workload-priority-class"]),
        ("avoidNodes={node-0,node-1,node-2}", ["warning racks: racks of 18/18/18/15 .*3 slices .*slice-size to 2 "]),
        (
            r"tasSettings.topologyRequest.kueue\.x-k8s\.io/podset-preferred-topology=a",
            ["warning topology: .*no level a"],
        ),
    ],
)
def test_each_mistake_gets_its_finding_and_no_other(api, setting, patterns):
    assert_only(problems(api, setting), *patterns)


def test_the_pages_grant_is_the_one_that_the_readmes_command_needs(api, bucket):
    bucket.grants = {}
    assert_only(problems(api, namespace="default"), "warning bucket: gs://runs does not let .*/ns/default/sa/default$")
    role, member = re.search(r"binding gs://BUCKET --role (\S+) --member \\\s+(\S+)", PAGE).groups()
    bucket.grants = {role: [member]}
    assert problems(api, namespace="default") == []


def test_what_is_read_of_a_bucket_and_what_is_not(api, bucket):
    assert_only(problems(api, "artifacts.bucket=other"), "warning bucket: there is no bucket gs://other")
    bucket.settings["softDeletePolicy"]["retentionDurationSeconds"], bucket.faults = "604800", {"iam": [403]}
    found = [text for text in problems(api, *TRAIN) if "keeper" not in text]
    assert_only(found, r"unknown bucket: .*cannot be read \(HTTP 403\).* => gcloud", "warning soft-delete: .*7 days")


def test_cluster_toolkits_dra_driver_is_named(api):
    with replaced(api, dra_driver("25.8.0"), dra_driver("25.3.0")):
        assert_only(problems(api), "warning dra-driver: .*25.3.0 ")


def test_the_nodes_are_counted_for_the_trainers_and_not_for_a_later_stage(api):
    sets = (*TRAIN, "training.export.enabled=true", "workload.gpus=512", "workload.hfTokenSecret=hf")
    assert [text for text in problems(api, *sets) if re.match("warning nodes: 72 .*needs 128", text)]


def test_a_missing_namespace_is_said_once(api):
    assert_only(problems(api, namespace="nope"), "error namespace: .*kubectl create namespace nope")


def test_a_bad_pod_template_fails_the_dry_run_though_its_jobset_passes(api):
    broken = Rendered(rendered(*HEADLINE).text.replace("name: scratch", "name: Bad_Name"))
    assert_only(problems(api, manifests=broken), "error dry-run: the cluster rejects Job x-workload-0: .*Bad_Name")


def test_a_name_in_use_a_local_claim_and_pod_security_stop_nothing(api):
    namespace = api.new_namespace()
    run = FakeRun(api, namespace, rendered(*HEADLINE))
    run.create(TEAM_QUEUE)
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    run.create(manifest("v1", "PersistentVolumeClaim", "data", spec=spec))
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    api.call("PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": labels}})
    found = problems(api, "volumes.mounts={data:/data}", namespace=namespace)
    assert_only(found, "warning namespace: .*baseline", "warning pvc: .*mounts on one node")


def test_missing_drivers_are_errors_once_there_are_nodes(api):
    with replaced(api, DRIVER), replaced(api, CHANNEL):
        assert_only(problems(api), "error csi-driver: .*GcsFuseCsiDriver", "error device-class")


def test_an_unmapped_device_class_is_an_error_from_kueue_0_18(api):
    with replaced(api, kueue_config(KUEUE_CONFIG), kueue_config({"kind": "Configuration"})):
        assert_only(problems(api), "error device-mapping: .*compute-domain-default-channel.*deviceClassMappings")
        with replaced(api, controller("kueue", "0.19.2"), controller("kueue", "0.17.1")):
            assert problems(api) == []
        with replaced(api, controller("kueue", "0.19.2")):
            assert_only(problems(api), "warning device-mapping")
    gated = kueue_config(KUEUE_CONFIG | {"featureGates": {"KueueDRAIntegration": False}})
    with replaced(api, kueue_config(KUEUE_CONFIG), gated):
        assert_only(problems(api), "error device-mapping: .*gate is off")


def test_a_training_run_wants_a_keeper_and_a_spare_in_each_rack(api):
    assert_only(problems(api, *TRAIN), "warning keeper: the cluster has no keeper.*helm install keeper")
    keeper = controller("keeper", "1")
    keeper["metadata"] = {"name": "pilothouse-keeper", "namespace": "default"}
    made = api.create(keeper)
    path = f"{api.path('apps/v1', 'Deployment')}/pilothouse-keeper"
    assert_only(problems(api, *TRAIN), "warning keeper: the keeper is not running")
    api.call(
        "PATCH", f"{path}/status", {"status": dict.fromkeys(("replicas", "readyReplicas", "availableReplicas"), 1)}
    )
    assert problems(api, *TRAIN) == []
    assert_only(problems(api, *TRAIN, "avoidNodes={node-18,node-19}"), r"warning spares: .* in 1 rack \(1\)")
    for flag, said in (("--dry-run", "in a dry run"), ("--namespace=other", "not look after namespace training")):
        made["spec"]["template"]["spec"]["containers"][0]["args"] = [flag]
        assert said in installation.check_keeper(made, "training").message


def test_a_run_of_several_stages_needs_a_kueue_that_can_hold_one_back(api):
    with replaced(api, controller("kueue", "0.19.2"), controller("kueue", "0.17.1")):
        found = [text for text in problems(api, *CHAIN) if "keeper" not in text]
        assert_only(found, "error stage-gates: .* => .*AdmissionGatedBy: true")


def test_a_default_queue_must_be_able_to_admit_the_pods_without_gpus(api):
    def found(*sets):
        return [text for text in problems(api, *sets) if "keeper" not in text]

    api.create(TEAM_QUEUE | {"metadata": {"name": "default", "namespace": "training"}})
    try:
        assert_only(found(*CHAIN), "error default-queue: .* cpu or memory")
        assert found(*CHAIN, "queue=default") == found(*TRAIN) == []
    finally:
        api.call("DELETE", api.path(KUEUE, "LocalQueue", "training") + "/default")


def test_the_pages_command_turns_graceful_termination_on(api):
    def found():
        return [text for text in problems(api, *TRAIN) if "keeper:" not in text]

    on_gke = node(0)
    on_gke["status"]["nodeInfo"] = {"kubeletVersion": "v1.35.0-gke.100"}
    name, namespace, key, text = re.search(
        r"create configmap (\S+) -n (\S+) \\\s+--from-literal='(.*)=(.*)'", PAGE
    ).groups()
    with replaced(api, node(0), on_gke):
        assert_only(found(), f"warning graceful-termination: .* => .*{name} .*{key}={text}", "warning node-upgrades")
        api.create(manifest("v1", "ConfigMap", name, namespace, data={key: text}))
        assert_only(found(), "warning node-upgrades: .*cannot be read")


def test_an_old_jobset_is_named(api):
    with replaced(api, controller("jobset", "0.12.0"), controller("jobset", "0.9.1")):
        assert_only(problems(api), "warning jobset: JobSet 0.9.1 .*0.10 or later")


def test_the_pages_roles_suffice_and_what_is_hidden_is_unknown(api, monkeypatch):
    denied = problems(api, "workload.hfTokenSecret=hf", user="viewer")
    assert_only([text for text in denied if text.startswith("error")], "error permissions: .*create jobsets")
    assert any(text.startswith("unknown secret") for text in denied)

    def bind(kind, **access):
        api.create(
            MANIFESTS[kind] | {"metadata": {"name": "v"}, "subjects": [{"kind": "User", "name": "viewer"}]}, "training"
        )
        wait_for_access(api, **access)

    bind("RoleBinding", namespace="training", resource="pods")
    hidden = ("namespace", "quota", "device-mapping", "nodes", "csi-driver", "device-class", "dra-driver")
    assert_only(problems(api, user="viewer"), *(f"unknown {check}" for check in hidden))
    bind("ClusterRoleBinding", resource="nodes")
    assert problems(api, user="viewer") == []
    assert not [text for text in problems(api, *TRAIN, user="viewer") if "unknown" in text]
    assert not [text for text in problems(api, *CHAIN, user="viewer") if not text.startswith("warning")]
    options = ("--kubeconfig", api.kubeconfig_for("viewer"), "-n", "training")
    chain = [f"--set={value}" for value in CHAIN]
    assert cli("deploy", "--name", "chain", "--queue", "a4x", "--bucket", "runs", *chain, *options).code == 0
    assert cli("delete", "chain", *options).code == 0
    assert cli("deploy", "--name", "x", "--queue", "a4x", "--bucket", "runs", *options).code == 0
    FakeRun(api, "training", rendered(*HEADLINE), create=False).admit()
    assert cli("status", "x", "--json", *options).json["hidden"] == []
    assert [cli(command, "x", *options).code for command in ("pause", "delete")] == [0, 0]


def test_a_cluster_from_bare_to_kueue_v1beta1(tmp_path):
    with ApiServer(tmp_path, kinds=()) as old:
        errors = [text for text in problems(old, namespace="default") if text.startswith("error")]
        assert_only(errors, "error jobset", "error kueue", "error computedomain")
        assert "pilothouse doctor" in cli("list", "--kubeconfig", old.kubeconfig).err
        beta1 = KUEUE.replace("beta2", "beta1")
        for kind, (version, plural, scope) in CUSTOM_KINDS.items():
            old.call("POST", CRDS, open_crd(kind, version.replace(KUEUE, beta1), plural, scope))
        for version, plural, _ in CUSTOM_KINDS.values():
            old.wait_for_kind(version.replace(KUEUE, beta1), plural)
        waiting = (
            "warning queue",
            "unknown device-mapping",
            "warning nodes",
            "warning csi-driver",
            "warning device-class",
        )
        assert_only(problems(old, namespace="default"), *waiting)
        run = FakeRun(old, "default", rendered(*HEADLINE), kueue=beta1)
        for kind in ("LocalQueue", "ClusterQueue"):
            run.create(MANIFESTS[kind] | {"apiVersion": beta1})
        assert problems(old, "workload.gpus=512", namespace="default")[0].startswith("error quota")
        run.admit()
        assert run.cli("pause", "x").code == 0 and run.status()["phase"] == "paused"


def trainers(*sets):
    return requirements.pod_sets(rendered(*HEADLINE, *sets).jobset)[-1]


def queue(spec=None, gpu_quota=None, status=None):
    cluster_queue = copy.deepcopy(MANIFESTS["ClusterQueue"]) | {"status": status}
    cluster_queue["spec"] |= spec or {}
    cluster_queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"][0] |= gpu_quota or {}
    flavors, topologies = {"a4x": MANIFESTS["ResourceFlavor"]}, {"gke": MANIFESTS["Topology"]}
    return queue_checks.Queue(cluster_queue=cluster_queue, flavors=flavors, topologies=topologies)


RESERVED = {"flavorsReservation": [{"name": "a4x", "resources": [{"name": requirements.GPU, "total": "64"}]}]}


@pytest.mark.parametrize(
    ("options", "amounts", "level", "words"),
    [
        ({"gpu_quota": {"nominalQuota": "1k"}}, [1000], "ok", "quota of 1,000"),
        ({}, [1, 288], "ok", "needs 288"),
        ({"status": RESERVED}, [256], "warning", "224 free"),
        ({"spec": {"cohortName": "all"}}, [512], "warning", "borrowed from cohort all"),
        ({"spec": {"cohort": "all"}, "gpu_quota": {"borrowingLimit": 12}}, [512], "error", "at most 300"),
    ],
)
def test_quota_counts_the_largest_stage_use_and_borrowing(options, amounts, level, words):
    demands = [(trainers(), {requirements.GPU: amount}) for amount in amounts]
    (finding,) = queue_checks.check_quota(queue(**options), demands, installation.KueueSetup())
    assert finding.level == level and words in finding.message


@pytest.mark.parametrize(
    ("kueue", "levels"),
    [
        ({"config": {}}, ["ok", "error"]),
        ({"config": {"resources": {"excludeResourcePrefixes": ["cp"]}}}, ["ok"]),
        ({"config": {"resources": {"quotaCheckStrategy": "IgnoreUndeclared"}}}, ["ok"]),
        ({"forbidden": True}, ["ok", "warning"]),
    ],
)
def test_kueue_may_be_set_to_ignore_an_uncovered_resource(kueue, levels):
    setup, pods = installation.KueueSetup(**kueue), trainers("workload.resources.requests.cpu=500m")
    findings = queue_checks.check_quota(queue(), [(pods, queue_checks.demand(pods, {}, setup))], setup)
    assert [finding.level for finding in reversed(findings)] == levels


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"spec": {"stopPolicy": "Hold"}}, "is stopped (Hold)"),
        ({"spec": {"namespaceSelector": None}}, "does not take work"),
        ({"spec": {"namespaceSelector": {"matchLabels": {"team": "b"}}}}, "does not take work"),
        ({"status": {"conditions": conditions(Active=[False, "FlavorNotFound", "no flavor"])}}, "no flavor"),
    ],
)
def test_a_closed_queue_is_a_warning(options, words):
    finding = queue_checks.check_open(queue(**options), MANIFESTS["LocalQueue"], {"team": "a"})
    assert finding.level == "warning" and words in finding.message


def test_a_stage_that_requests_nothing_is_not_admitted_by_topology():
    idle = requirements.PodSet(name="data", count=1, template={"spec": {"containers": [{"name": "workload"}]}})
    assert "stage data requests no resource" in queue_checks.check_topology(queue(), idle)[0].message
    idle.spec["containers"][0]["resources"] = {"limits": {requirements.GPU: 0}}
    assert queue_checks.check_topology(queue(), idle) == []


def test_unusable_nodes_are_counted_by_cause():
    nodes = list(map(node, range(66)))
    nodes[0]["status"]["conditions"] = conditions(Ready=["Unknown"])
    nodes[1]["spec"]["unschedulable"] = True
    nodes[2]["status"]["allocatable"] = {requirements.GPU: "3"}
    for tainted in nodes[3:5]:
        tainted["spec"]["taints"] = [{"key": "repair", "effect": "NoExecute"}]
    (finding,) = node_checks.check_nodes(trainers(), nodes, [])
    assert "61 of 66" in finding.message
    assert "(2 tainted repair, 1 not ready, 1 cordoned, 1 short of nvidia.com/gpu)" in finding.message
    assert (
        "63 of 66" in node_checks.check_nodes(trainers(), nodes, [{"key": "repair", "operator": "Exists"}])[0].message
    )


def test_a_required_block_must_hold_every_pod():
    pods = trainers(
        rf"tasSettings.topologyRequest.kueue\.x-k8s\.io/podset-required-topology={GOOGLE}gce-topology-block"
    )
    nodes = list(map(node, range(72)))
    assert node_checks.check_nodes(pods, nodes, [])[1].level == "ok"
    for moved in nodes[54:]:
        moved["metadata"]["labels"][f"{GOOGLE}gce-topology-block"] = "other"
    assert "room for 54 pods" in node_checks.check_nodes(pods, nodes, [])[1].message
