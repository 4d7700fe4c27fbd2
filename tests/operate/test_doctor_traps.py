"""The doctor's decisions on buckets, versions and add-ons, with no cluster."""

import json

import pytest
from operate_rig import rendered

from pilothouse.clients.bucket_policy import BucketPolicy
from pilothouse.cluster.doctor import bucket_checks, maintenance_checks, version_checks
from pilothouse.cluster.doctor.bucket_checks import BucketUse, ServiceAccount
from pilothouse.cluster.doctor.installation import KueueSetup
from pilothouse.values import requirements
from pilothouse_keeper.objects import stamp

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


@pytest.mark.parametrize(
    ("version", "gate", "config", "level"),
    [
        ((0, 19, 0), None, None, "ok"),
        ((0, 19, 2), False, {}, "error"),
        ((0, 18, 2), None, {}, "error"),
        ((0, 17, 0), True, {}, "ok"),
        ((0, 16, 9), True, {}, "error"),
        ((0, 18, 2), None, None, "unknown"),
        ((), None, {}, "unknown"),
    ],
)
def test_only_a_run_of_several_stages_needs_kueues_admission_gate(version, gate, config, level):
    kueue = KueueSetup(version=version, config=config, gates={} if gate is None else {"AdmissionGatedBy": gate})
    chain = run_of(*TRAIN, "training.export.enabled=true", "workload.hfTokenSecret=hf")
    assert levels(version_checks.check_admission_gate(kueue, chain)) == [level]
    assert version_checks.check_admission_gate(kueue, run_of()) == []


@pytest.mark.parametrize(
    ("text", "gke", "level"),
    [
        ("gracefulTermination: true", "1.35.0-gke.1", "ok"),
        ("gracefulTermination: false", "1.32.0-gke.1", "warning"),
        ("{", "1.35.0-gke.1", "warning"),
        ("", "1.35.0-gke.1", "warning"),
        (None, "1.35.0-gke.1", "warning"),
        (None, "1.34.1-gke.2037001", "warning"),
        (None, "1.34.1-gke.1829001", "ok"),
        (None, "1.33.5-gke.2469000", "warning"),
        (None, "1.33.5-gke.1000", "ok"),
        (None, "1.32.9-gke.1", "ok"),
        (None, "unknown", "warning"),
    ],
)
def test_graceful_termination_needs_its_configmap_on_current_gke(text, gke, level):
    config = None if text is None else {"data": {"maintenance-experience.yaml": text}}
    assert maintenance_checks.check_graceful_termination(config, [node(gke)]).level == level
    assert maintenance_checks.check_graceful_termination(None, [node(gke)], forbidden=True).level == "warning"


NOW = 1_800_000_000


def exclusion(first_day, last_day, **options):
    times = {"startTime": stamp(NOW + first_day * 86400), "endTime": last_day and stamp(NOW + last_day * 86400)}
    return times | {"maintenanceExclusionOptions": options}


@pytest.mark.parametrize(
    ("exclusions", "automatic", "level"),
    [
        ([], True, "warning"),
        ([], False, "ok"),
        ([exclusion(-1, 90, scope="NO_MINOR_OR_NODE_UPGRADES")], True, "ok"),
        ([exclusion(-1, None, scope="NO_MINOR_OR_NODE_UPGRADES", endTimeBehavior="UNTIL_END_OF_SUPPORT")], True, "ok"),
        ([exclusion(-1, 90, scope="NO_MINOR_UPGRADES")], True, "warning"),
        ([exclusion(-1, 20)], True, "warning"),
        ([exclusion(20, 40), exclusion(-1, 20)], True, "ok"),
        ([exclusion(2, 90)], True, "warning"),
    ],
)
def test_node_upgrades_must_be_held_back_for_a_month(exclusions, automatic, level):
    settings = {
        "maintenancePolicy": {"window": {"maintenanceExclusions": dict(enumerate(exclusions))}},
        "nodePools": [{"name": "gpus", "management": {"autoUpgrade": True} if automatic else {}}],
    }
    nodes = [node(**{"cloud.google.com/gke-nodepool": "gpus"})]
    assert (
        maintenance_checks.check_upgrades(maintenance_checks.GkeCluster(settings=settings), nodes, NOW).level == level
    )


@pytest.mark.parametrize("script", [None, "exit 1", "echo not json", '''echo "{\\"asked\\": \\"$*\\"}"'''])
def test_gcloud_is_asked_about_the_contexts_cluster_and_no_answer_warns(tmp_path, monkeypatch, script):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "gcloud").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "gcloud").chmod(0o755)
    cluster, flags = maintenance_checks.read_gke_cluster("gke_proj_us-east4_c"), "c --location us-east4 --project proj"
    assert (f"clusters describe {flags}" in json.dumps(cluster.settings)) == ("asked" in str(script))
    finding = maintenance_checks.check_upgrades(cluster, [], NOW)
    assert (finding.level, f"clusters update {flags}" in finding.fix) == ("warning", True)
    assert maintenance_checks.read_gke_cluster("renamed").settings is None
