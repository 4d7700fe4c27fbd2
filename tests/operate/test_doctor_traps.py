"""The doctor's decisions on buckets, versions and add-ons, with no cluster."""

import pytest
from operate_rig import rendered

from pilothouse.clients.bucket_policy import BucketPolicy
from pilothouse.cluster.doctor import bucket_checks, version_checks
from pilothouse.cluster.doctor.bucket_checks import BucketUse, ServiceAccount
from pilothouse.values import requirements

HEADLINE = ("queue=a4x", "artifacts.bucket=logs")
TRAIN = ("training.mode=train", "training.data.allowMock=true", "training.steps=100000")
POOL = "iam.googleapis.com/projects/7/locations/global/workloadIdentityPools/proj.svc.id.goog"
MINE = f"principal://{POOL}/subject/ns/team/sa/default"
LINKED = "wl@proj.iam.gserviceaccount.com"


def run_of(*sets):
    return rendered(*HEADLINE, *sets).run


def trainers(*sets):
    return requirements.pod_sets(rendered(*HEADLINE, *sets).jobset)[-1]


def node(gke="1.35.0-gke.100", driver="580.105.08", **labels):
    metadata = {"labels": labels, "annotations": {"cloud.google.com/cuda.driver-version.full": driver}}
    return {"metadata": metadata, "status": {"nodeInfo": {"kubeletVersion": f"v{gke}"}}}


def levels(findings):
    return [finding.level for finding in findings]


def grant(role, member, linked="", **use):
    use = BucketUse(
        **{"bucket": "logs", "writes": True, "checkpoints": False, "host_network": True, "as_node": False} | use
    )
    account = ServiceAccount(namespace="team", name="default", project="proj", linked=linked)
    return bucket_checks.check_grant(use, account, BucketPolicy(grants={f"roles/storage.{role}": {member}}))


@pytest.mark.parametrize(
    ("role", "member", "level"),
    [
        ("objectUser", MINE, "ok"),
        ("objectAdmin", f"principalSet://{POOL}/namespace/team", "ok"),
        ("admin", "serviceAccount:proj.svc.id.goog[team/default]", "ok"),
        ("objectViewer", MINE, "warning"),
        ("objectCreator", MINE, "warning"),
        ("objectUser", MINE + "2", "warning"),
        ("objectUser", MINE.replace("/team/", "/other/"), "warning"),
        ("objectUser", MINE.replace("/proj.", "/other."), "warning"),
    ],
)
def test_a_grant_must_name_the_pods_and_let_them_replace_files(role, member, level):
    assert grant(role, member).level == level


def test_reading_takes_less_than_writing():
    assert grant("objectViewer", MINE, writes=False).level == "ok"
    assert "--role roles/storage.objectViewer" in grant("objectUser", "user:x", writes=False).fix


def test_cluster_toolkits_linked_account_counts_only_off_the_host_network():
    assert grant("objectAdmin", f"serviceAccount:{LINKED}", LINKED, host_network=False).level == "ok"
    finding = grant("objectAdmin", f"serviceAccount:{LINKED}", LINKED)
    assert finding.level == "warning" and "does not count on the host network" in finding.message
    assert finding.fix == (
        "gcloud storage buckets add-iam-policy-binding gs://logs --role roles/storage.objectUser --member "
        + MINE.replace("/7/", "/$(gcloud projects describe proj --format='value(projectNumber)')/")
    )


def test_the_project_is_read_from_a_node_or_the_context():
    assert bucket_checks.project_of("gke_one_us-east4_c", [{"spec": {"providerID": "gce://two/zone/n"}}]) == "two"
    assert [bucket_checks.project_of(context, []) for context in ("gke_one_us-east4_c", "mine")] == ["one", ""]


def test_a_claim_for_a_bucket_is_reached_as_the_node():
    sets = (*TRAIN, "volumes.mounts={ckpt:/ckpt,gs://data:/data}", "training.checkpoint.folder=/ckpt/run")
    claimed = {"ckpt": {"driver": bucket_checks.GCS_DRIVER, "volumeHandle": "saves:unique"}}
    uses = bucket_checks.uses(run_of(*sets), trainers(*sets), claimed)
    assert {use.bucket: (use.writes, use.checkpoints, use.as_node) for use in uses} == {
        "logs": (True, False, False),
        "data": (False, False, False),
        "saves": (True, True, True),
    }


def test_soft_delete_is_priced_and_versioning_is_no_better():
    run = run_of(*TRAIN)
    (finding,) = bucket_checks.check_deleted(run, "logs", BucketPolicy(soft_delete_s=604800))
    week = 604800 / (run.checkpoint.cost.step_s * run.checkpoint.interval) * run.checkpoint.cost.bytes
    assert f"7 days: an estimated {week / 1e12:,.0f} TB, or ${week / 1e9 * 0.02:,.0f} a month" in finding.message
    assert finding.fix == "gcloud storage buckets update gs://logs --clear-soft-delete"
    policies = BucketPolicy(soft_delete_s=0), BucketPolicy(soft_delete_s=0, versioned=True), BucketPolicy()
    assert [levels(bucket_checks.check_deleted(run, "logs", p)) for p in policies] == [["ok"], ["warning"], []]


@pytest.mark.parametrize(
    ("version", "benchmark", "train"),
    [((25, 3, 0), "warning", "error"), ((25, 8, 0), "ok", "ok"), ((0, 4, 1), "ok", "ok")],
)
def test_a_dra_driver_that_never_forgets_a_node(version, benchmark, train):
    found = version_checks.check_dra_driver(version, run_of()) + version_checks.check_dra_driver(
        version, run_of(*TRAIN)
    )
    assert levels(found) == [benchmark, train]


@pytest.mark.parametrize(("kueue", "found"), [((0, 16, 9), ["warning"]), ((0, 17, 0), []), ((), [])])
def test_a_kueue_that_replaces_no_node_matters_to_training(kueue, found):
    assert levels(version_checks.check_node_replacement(kueue, run_of(*TRAIN))) == found
    assert version_checks.check_node_replacement(kueue, run_of()) == []


def test_the_dns_cache_matters_on_the_host_network_until_its_fix_is_applied():
    cached = [node(**{version_checks.DNS_CACHE: "true"})]
    (finding,) = version_checks.check_dns_cache(trainers(), cached, "10.0.0.9")
    for setting in (finding.fix.removeprefix("--set "), "network.mode=multinic"):
        assert version_checks.check_dns_cache(trainers(setting), cached, "") == []
    assert version_checks.check_dns_cache(trainers(), [node()], "") == []


def test_kube_dns_matters_above_1000_pods_before_gke_1_36():
    large = trainers("training.engine=custom,workload_launcher=ls", "workload.gpus=4096")
    assert levels(version_checks.check_dns_size(large, [node("1.36.0-gke.1"), node()])) == ["warning"]
    assert (
        version_checks.check_dns_size(large, [node("1.36.0-gke.1")])
        == version_checks.check_dns_size(trainers(), [])
        == []
    )


def test_a_gpu_driver_too_old_for_gib():
    nodes = [node(), node(driver="570.172.08"), node(driver="")]
    (finding,) = version_checks.check_gpu_driver(run_of(), nodes)
    assert finding.level == "warning" and "580.95.05 or later, and 570.172.08 is on 1 node" in finding.message
    assert levels(version_checks.check_gpu_driver(run_of(), nodes[:1])) == ["ok"]
    assert version_checks.check_gpu_driver(run_of("network.gibVersion=v1.1.0"), nodes) == []


@pytest.mark.parametrize(
    ("gke", "found"), [("1.33.3-gke.1136000", ["warning"]), ("1.33.3-gke.1226000", []), ("1.30.0", [])]
)
def test_an_old_gke_reaches_buckets_as_the_node(gke, found):
    assert levels(version_checks.check_pod_identity(trainers(), [node(gke)])) == found
