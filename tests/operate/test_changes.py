"""How `update` and `rollback` apply a change, with real Helm and a real API server. The tests act for pods and Kueue.

tests/e2e/test_replacement.py has Kueue itself.
"""

import dataclasses
import gzip
import json
from base64 import b64decode, b64encode
from unittest import mock

import pytest
from operate_rig import FakeRun, conditions, rendered
from test_control_commands import installed_run, training, values  # noqa: F401

from pilothouse.clients import helm, kube
from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import dig, label, name_of
from pilothouse.clients.request import Request, Target
from pilothouse.clients.storage import open_storage
from pilothouse.cluster.doctor import version_checks
from pilothouse.errors import PilothouseError
from pilothouse.releases import change, handover, in_force, in_place, late_claim, spare_workloads
from pilothouse.releases.driver import Driver
from pilothouse.status.findings import Finding
from pilothouse.status.snapshot import read_all
from pilothouse.status.state import explain
from pilothouse.values.recipes import request_for
from pilothouse.values.requirements import GPU, PodSet
from pilothouse_keeper.repairs import NO_NODE, REQUEUING
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.accepted import Accepted
from pilothouse_pod.records.log_lines import CHANGE, CHANGE_REFUSED, Incident
from pilothouse_pod.spec.allocation import ALLOCATION_FILE, Allocation
from support.commands import cli

RATE = ("update", "x", "--set", "training.learningRate=1e-4", "--skip-checks", "--json")
IMAGE = ("update", "x", "--set", "workload.image=another", "--skip-checks", "--json")


@pytest.fixture
def run(training, monkeypatch):  # noqa: F811
    monkeypatch.setattr(in_place, "_POLL_S", 0)
    monkeypatch.setattr(handover, "_KUEUE_S", 0)
    training.target = Target(kubeconfig=training.kubeconfig, namespace=training.namespace)
    training.cluster = kube.connect(training.target)
    return training


def pod_0_answers(run, monkeypatch, kind, then=lambda pod: None):
    """It has refused an earlier change, and sees this one only when it is nudged."""
    pod = run.pod(0)
    lines = [f"2026-01-01T00:00:01.000000000Z [pilothouse] {Incident(CHANGE_REFUSED, 3, 'long ago')}"]

    def log(*_, **__):
        if len(lines) == 1 and "pilothouse/nudged-at" in run.read(pod)["metadata"]["annotations"]:
            lines.append(f"2026-01-01T00:00:01.500000000Z [pilothouse] {Incident(kind, 20, 'its reason')}")
            then(pod)
        return map(str.encode, lines)

    monkeypatch.setattr(kube.Cluster, "log", log)


def is_untouched(run):
    return run.read(run.jobset)["metadata"]["uid"] == run.uid and run.read(run.workload)["spec"]["active"]


def test_a_setting_is_changed_in_place_and_the_command_waits_for_the_save(run, monkeypatch):
    pod_0_answers(run, monkeypatch, CHANGE, lambda pod: (run.trained.save(23), run.remove(pod)))
    done = run.cli(*RATE).json
    assert [done[key] for key in ("updated", "in_place", "keeps_nodes", "saved_step")] == [True, True, True, 23]
    assert installed_run(run).learning_rate == 1e-4 and is_untouched(run)


@pytest.mark.parametrize("ending", ["refused", "finished", "pruned"])
def test_helm_gets_the_old_values_again_if_the_pods_do_not_take_the_change(run, monkeypatch, ending):
    words, kind, then, reason = {
        "refused": (RATE, CHANGE_REFUSED, lambda pod: None, "its reason"),
        "finished": (RATE, "stall", lambda pod: run.patch(pod, status={"phase": "Succeeded"}), "ended"),
        "pruned": (
            ("rollback", "x", "--step", 10),
            CHANGE,
            lambda pod: (run.trained.save(30), run.remove(pod)),
            "20, 30",
        ),
    }[ending]
    before = helm.values_of("x", run.target), installed_run(run)
    pod_0_answers(run, monkeypatch, kind, then)
    result = run.cli(*words)
    assert (result.code, reason in result.err) == (2, True), result.err
    assert (helm.values_of("x", run.target), installed_run(run)) == before and is_untouched(run)


def test_a_paused_run_is_changed_in_place_and_put_back_in_the_queue(run):
    assert run.cli("pause", "x").code == 0
    done = run.cli(*RATE).json
    assert (done["in_place"], done["keeps_nodes"], is_untouched(run)) == (True, False, True)


def test_a_plugin_is_changed_in_place_unless_it_holds_a_credential(run, tmp_path):
    assert run.cli("pause", "x").code == 0
    file, digests = tmp_path / "mine.py", set()
    for text, is_in_place in (("callbacks = []\n", True), ("callbacks = []\ntoken = 'Hunter22xyz'\n", False)):
        file.write_text(text)
        result = run.cli("update", "x", "--set-file", f"training.plugin={file}", "--skip-checks", "--json")
        assert result.json["in_place"] == is_in_place and "Hunter22xyz" not in result.out + result.err
        digests.add(installed_run(run).plugin)
    assert len(digests - {""}) == 2


def test_a_release_whose_upgrade_was_killed_is_replaced(run):
    (record,) = run.cluster.items(kinds.SECRET, labels="owner=helm")
    release = json.loads(gzip.decompress(b64decode(b64decode(record["data"]["release"]))))
    release["version"], release["info"]["status"] = 2, "pending-upgrade"
    labels = record["metadata"]["labels"] | {"version": "2", "status": "pending-upgrade"}
    data = {"release": b64encode(b64encode(gzip.compress(json.dumps(release).encode()))).decode()}
    metadata = {"name": "sh.helm.release.v1.x.v2", "labels": labels}
    run.cluster.create(kinds.SECRET, {"kind": "Secret", "type": record["type"], "metadata": metadata, "data": data})
    assert run.cli(*RATE).json["in_place"] is False and installed_run(run).learning_rate == 1e-4


@pytest.fixture
def with_spares(run):
    spare_workloads.stock(run.cluster, installed_run(run))
    run.patch(run.workload, spec={"priority": 7, "podSets": handover.workload_spec(run.jobset)["podSets"]})
    run.spares = [name_of(each) for each in spare_workloads.spares_of(run.cluster, installed_run(run))]
    assert len(run.spares) == spare_workloads.COUNT
    return run


def kueue_admits_the_spare(run, monkeypatch):
    """When the old pods stop. Returns a list, which then holds the spare."""
    seen = []

    def admit(*_):
        (spare,) = [each for each in run.cluster.items(kinds.WORKLOAD) if each["spec"]["active"]]
        seen.append(run.patch(spare, status={"conditions": conditions(Admitted=[True])}))

    monkeypatch.setattr(Driver, "wait_for_pods", admit)
    return seen


def holders(run):
    return run.cluster.items(kinds.CONFIG_MAP, labels="pilothouse/handover-of")


def test_a_replacement_takes_over_a_spare_that_was_admitted_in_the_old_runs_place(with_spares, monkeypatch):
    run, install = with_spares, helm.install
    seen = kueue_admits_the_spare(run, monkeypatch)

    def install_and_adopt(*arguments):
        (holder,), (timer,) = holders(run), run.cluster.items(kinds.JOB)
        owners = [[owner["uid"] for owner in each["metadata"]["ownerReferences"]] for each in (seen[0], holder)]
        assert owners == [[holder["metadata"]["uid"]], [timer["metadata"]["uid"]]]
        assert timer["spec"]["activeDeadlineSeconds"] and timer["spec"]["ttlSecondsAfterFinished"] == 0
        install(*arguments)
        uid = run.cluster.get(kinds.JOBSET, "x")["metadata"]["uid"]
        run.patch(seen[0], metadata={"labels": {"kueue.x-k8s.io/job-uid": uid}})

    monkeypatch.setattr(helm, "install", install_and_adopt)
    done = run.cli(*IMAGE).json
    assert (done["in_place"], done["keeps_nodes"], holders(run)) == (False, True, [])
    (spare,), jobset = seen, run.cluster.get(kinds.JOBSET, "x")
    assert (label(jobset, handover.PREBUILT), spare["spec"]["priority"]) == (name_of(spare), 7)
    pods = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    assert spare["spec"]["podSets"][0]["template"]["spec"] == pods and pods["containers"][0]["image"] == "another"
    left = set(map(name_of, spare_workloads.spares_of(run.cluster, installed_run(run))))
    assert len(left) == spare_workloads.COUNT and set(run.spares) - left == {name_of(spare)}
    assert "prebuiltWorkload" not in values(run)


@pytest.mark.parametrize("admitted", [False, True], ids=["never admitted", "never adopted"])
def test_a_spare_that_kueue_does_not_take_is_dropped_and_the_run_queues(with_spares, monkeypatch, admitted):
    run = with_spares
    if admitted:
        kueue_admits_the_spare(run, monkeypatch)
    result = run.cli(*IMAGE)
    assert (result.json["keeps_nodes"], "warning" in result.err, holders(run)) == (False, True, [])
    assert not label(run.cluster.get(kinds.JOBSET, "x"), handover.PREBUILT)
    assert not any(each["spec"]["active"] for each in run.cluster.items(kinds.WORKLOAD))


def test_an_interrupt_ends_the_hold_on_the_nodes(with_spares, monkeypatch):
    monkeypatch.setattr(Driver, "wait_for_pods", mock.Mock(side_effect=KeyboardInterrupt))
    assert with_spares.cli(*IMAGE).code == 1 and holders(with_spares) == []


def test_a_dry_run_says_why_the_nodes_would_be_lost(with_spares, monkeypatch):
    def outlook(*words):
        result = with_spares.cli(*IMAGE, "--dry-run", *words)
        return result.json["keeps_nodes"], result.err

    assert outlook()[0] is True and is_untouched(with_spares) and holders(with_spares) == []
    assert outlook("--set", "priority=high")[0] is False
    monkeypatch.setattr(kube.Cluster, "allows", lambda _, verb, kind: (verb, kind) != ("delete", kinds.WORKLOAD))
    keeps_nodes, said = outlook()
    assert keeps_nodes is False and "delete workloads" in said


def test_only_a_queued_run_that_saves_gets_spares_and_an_install_does_not_need_them(apiserver, namespace):
    cluster = kube.connect(Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
    deploy = ("deploy", "smoke", "-n", namespace, "--kubeconfig", apiserver.kubeconfig, "--skip-checks")
    deploy += ("--queue", "q", "--bucket", "logs", "--name")
    assert cli(*deploy, "benchmark").code == 0
    with mock.patch.object(kube.Cluster, "create", side_effect=kube.Forbidden(403, "no")):
        assert cli(*deploy, "denied", "--set", "training.mode=train").code == 0
    assert cli(*deploy, "long", "--set", "training.mode=train").code == 0
    spares = cluster.items(kinds.WORKLOAD)
    assert {(dig(each, "metadata", "ownerReferences")[0]["name"], each["spec"]["active"]) for each in spares} == {
        ("long-run", False)
    }


@pytest.mark.parametrize(
    ("reason", "patches"), [("Inadmissible", [(False, NO_NODE), (True, None)]), ("PodsReadyTimeout", [])]
)
def test_a_workload_that_kueue_saw_before_its_claim_template_is_queued_again(
    apiserver, namespace, monkeypatch, reason, patches
):
    manifests = rendered("queue=a4x")
    run = FakeRun(apiserver, namespace, manifests)
    run.patch(run.jobset, spec={"suspend": True})
    run.queue(Requeued=[False, reason])
    cluster = kube.connect(Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
    template = {"kind": "ResourceClaimTemplate", "metadata": {"name": "x-channel"}, "spec": {"spec": {}}}
    cluster.create(kinds.CLAIM_TEMPLATE, template)
    monkeypatch.setattr(late_claim, "_WAIT_S", 0)
    with mock.patch.object(cluster, "patch", wraps=cluster.patch) as patch:
        assert late_claim.requeue_if_marked(cluster, manifests) == ()
    sent = [call.args[2] for call in patch.call_args_list]
    assert [(each["spec"]["active"], each["metadata"]["annotations"][REQUEUING]) for each in sent] == patches


def pods(gpus):
    container = {"resources": {"limits": {GPU: 4}}}
    return PodSet(name="main", count=gpus // 4, template={"spec": {"containers": [container]}})


def workload(gpus=8, day=2, priority=0, active=True, annotations=None, **states):
    metadata = {"name": "other", "creationTimestamp": f"2026-01-{day:02}T00:00:00Z", "annotations": annotations or {}}
    sets = [{"count": pods(gpus).count, "template": pods(gpus).template}]
    spec = {"priority": priority, "active": active, "podSets": sets}
    return {"metadata": metadata, "spec": spec, "status": {"conditions": conditions(**states)}}


@pytest.mark.parametrize(
    ("gpus", "other", "keeps_nodes"),
    [
        (8, workload(day=3), True),
        (4, workload(day=3), True),
        (12, workload(day=3), None),
        (8, workload(day=1), None),
        (8, workload(day=3, priority=1), None),
        (8, workload(day=1, priority=-1), True),
        (8, workload(day=1, active=False), True),
        (8, workload(day=1, annotations={"kueue.x-k8s.io/admission-gated-by": "a/b"}), True),
        (8, workload(day=1, QuotaReserved=[True]), True),
    ],
)
def test_whether_a_run_of_8_gpus_keeps_its_nodes_beside_another_job(gpus, other, keeps_nodes):
    assert spare_workloads.among_others(workload(), workload(), pods(gpus), [other]).keeps_nodes is keeps_nodes


def holder(queue="own", uid="other", **given):
    found = workload(**given, QuotaReserved=[True])
    found["metadata"]["uid"], found["status"]["admission"] = uid, {"clusterQueue": queue}
    return found


def cluster_queue(gpus=16, cohort="", **preemption):
    groups = [{"flavors": [{"resources": [{"name": GPU, "nominalQuota": str(gpus)}]}]}]
    return {"spec": {"cohortName": cohort, "preemption": preemption, "resourceGroups": groups}}


LOWER, OR_NEWER = "LowerPriority", "LowerOrNewerEqualPriority"


@pytest.mark.parametrize(
    ("queue", "other", "is_risky"),
    [
        (cluster_queue(), "hidden", False),
        (cluster_queue(withinClusterQueue=LOWER), "hidden", True),
        (None, "hidden", True),
        (None, holder(priority=1), False),
        (None, holder("next", priority=1), True),
        (cluster_queue(), holder(priority=-1), False),
        (cluster_queue(withinClusterQueue=LOWER), holder(priority=-1), True),
        (cluster_queue(withinClusterQueue=LOWER), holder(priority=-1, Finished=[True]), False),
        (cluster_queue(withinClusterQueue=LOWER), holder(priority=-1, gpus=4), True),
        (cluster_queue(12, withinClusterQueue=LOWER), holder(priority=-1, gpus=4), False),
        (cluster_queue(withinClusterQueue=LOWER), holder(day=3), False),
        (cluster_queue(withinClusterQueue=OR_NEWER), holder(day=3), True),
        (cluster_queue(withinClusterQueue=OR_NEWER), holder(day=1), False),
        (cluster_queue(cohort="c", withinClusterQueue=LOWER), holder("next", priority=-1), False),
        (cluster_queue(cohort="c", reclaimWithinCohort="Any"), holder("next", priority=1), True),
        (cluster_queue(cohort="c", reclaimWithinCohort="Any"), holder("apart"), False),
        (cluster_queue(cohort="c", reclaimWithinCohort=LOWER), holder("next"), False),
        (cluster_queue(cohort="c", borrowWithinCohort={"policy": LOWER}), holder("next", priority=-1), True),
        (cluster_queue(reclaimWithinCohort="Any"), "hidden", False),
    ],
)
def test_whether_holding_8_gpus_could_evict_another_job(queue, other, is_risky):
    own = holder(uid="own")
    queues = {"own": queue, "next": cluster_queue(cohort="c"), "apart": cluster_queue()} if queue else {}
    everyones = None if other == "hidden" else [own, other]
    assert bool(spare_workloads.risk_to_others(own, workload(), pods(8), queues, everyones)) is is_risky


def test_a_user_who_sees_only_one_namespace_gives_up_the_nodes(with_spares, monkeypatch):
    items = kube.Cluster.items

    def in_one_namespace(cluster, kind, **how):
        if kind == kinds.CLUSTER_QUEUE or how.get("namespace") == kube.ALL_NAMESPACES:
            raise kube.Forbidden(403, "no")
        return items(cluster, kind, **how)

    monkeypatch.setattr(kube.Cluster, "items", in_one_namespace)
    result = with_spares.cli(*IMAGE, "--dry-run")
    assert result.json["keeps_nodes"] is False and "reader role" in result.err


def test_rollback_and_undo_stop_nothing_that_they_may_not_install_again(run, monkeypatch):
    assert run.cli(*RATE).code == 0
    monkeypatch.setattr(helm, "can_upgrade", lambda *_: False)
    monkeypatch.setattr(kube.Cluster, "allows", lambda _, verb, kind, *__: (verb, kind) != ("create", kinds.JOBSET))
    for words in (("rollback", "x", "--step", 10), ("update", "x", "--undo")):
        refused = run.cli(*words)
        assert (refused.code, "create jobsets" in refused.err, is_untouched(run)) == (1, True, True)
    assert run.cli("update", "x", "--undo", "--skip-checks").code == 0


def test_a_chain_is_not_installed_anew_on_a_kueue_that_cannot_hold_its_stages_back(run, monkeypatch):
    monkeypatch.setattr(version_checks, "check_admission_gate", lambda *_: [Finding("stage-gates", "error", "no gate")])
    chain = rendered("queue=q", "training.mode=train", "training.task=sft", "artifacts.bucket=logs", recipe="smoke")
    with pytest.raises(PilothouseError, match="no gate"):
        change.require_installable(Driver(run.target), chain)


def allocation_of(run):
    stored = run.cluster.get(kinds.CONFIG_MAP, "x-run")["data"][ALLOCATION_FILE]
    return jsonform.load(Allocation, json.loads(stored))


def pod_0_records(run, folder, allocation, refusal=""):
    """As pod 0 does. A refusal is of the values that Helm has."""
    refused = installed_run(run).revision if refusal else ""
    accepted = Accepted(release=run.uid, allocation=allocation, refused=refused, refusal=refusal)
    (folder / "checkpoints/.pilothouse/accepted.json").write_bytes(jsonform.dump(accepted))


def helm_upgrade(run, *sets):
    helm.upgrade(Request(name="x").with_values(helm.values_of("x", run.target)).with_set(*sets), run.target)


@pytest.mark.parametrize("evidence", ["refused", "not seen yet", "no folder"])
def test_a_replacement_drops_the_values_that_the_pods_refuse(run, tmp_path, evidence):
    began = allocation_of(run)
    helm_upgrade(run, "training.checkpoint.step=10")
    if evidence != "no folder":
        pod_0_records(run, tmp_path, began, "it would go back" if evidence == "refused" else "")
    done = run.cli(*IMAGE).json
    assert (list(done["changes"]), "drops" in done["warnings"][0]) == (["workload.image"], True)
    assert (installed_run(run).image, installed_run(run).checkpoint.step or None) == ("another", None)


def test_a_change_that_the_pods_have_yet_to_take_is_kept_and_a_refused_one_is_not(run, tmp_path):
    began = allocation_of(run)
    helm_upgrade(run, "training.learningRate=1e-4")
    pod_0_records(run, tmp_path, began)
    assert run.cli(*RATE).json["updated"] is False
    pod_0_records(run, tmp_path, began, "a file is missing")
    assert list(run.cli(*RATE, "--dry-run").json["changes"]) == ["training.learningRate"]
    assert run.cli("rollback", "x", "--step", 10).code == 0 and "learningRate" not in values(run)["training"]


def test_a_refusal_that_only_the_log_shows_allows_a_change_in_place_and_no_replacement(run, monkeypatch):
    helm_upgrade(run, "training.learningRate=1e-4")
    monkeypatch.setattr(in_force, "read_answer", lambda *_: Incident(CHANGE_REFUSED, 3, "a file is missing"))
    refused, before = run.cli(*IMAGE), installed_run(run).revision
    assert (refused.code, "a file is missing" in refused.err, is_untouched(run)) == (2, True, True)
    assert run.cli(*RATE).json["updated"] is True and installed_run(run).revision != before


@pytest.mark.parametrize("refusal", ["", "a file is missing"])
def test_update_waits_for_the_checks_after_the_restart(run, monkeypatch, tmp_path, refusal):
    began, read = allocation_of(run), in_place.read_accepted
    pod_0_records(run, tmp_path, began)
    pod_0_answers(run, monkeypatch, CHANGE, run.remove)

    def read_and_then_check(*arguments):
        found = read(*arguments)
        pod_0_records(run, tmp_path, began if refusal else allocation_of(run), refusal)
        return found

    monkeypatch.setattr(in_place, "read_accepted", read_and_then_check)
    result = run.cli(*RATE)
    assert (result.code, refusal in result.err, "to check" in result.err) == (2 if refusal else 0, True, True)
    assert ("learningRate" in values(run)["training"]) is not bool(refusal)


def test_a_run_whose_prebuilt_workload_is_gone_is_blocked_until_it_is_resumed(apiserver, namespace):
    run = FakeRun(apiserver, namespace, rendered("queue=a4x", "prebuiltWorkload=jobset-x-1a2b3"))
    cluster = kube.connect(Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
    cluster.create(
        kinds.LOCAL_QUEUE, {"kind": "LocalQueue", "metadata": {"name": "a4x"}, "spec": {"clusterQueue": "a"}}
    )
    run.patch(run.jobset, spec={"suspend": True})
    run.queue()
    run.patch(run.workload, metadata={"labels": {"kueue.x-k8s.io/job-uid": None}})  # Kueue has yet to adopt it
    assert run.status()["phase"] == "queued"
    run.remove(run.workload)
    state = run.status()
    assert (state["phase"], state["waiting_helps"], "resume x" in state["advice"]) == ("blocked", False, True)
    assert [explain(each).phase for each in read_all(cluster)] == ["blocked"]
    assert "Resumed" in run.cli("resume", "x").out and not label(run.read(run.jobset), handover.PREBUILT)


@pytest.mark.thorough
def test_a_replacement_leaves_out_the_stages_whose_work_is_done(apiserver, namespace, monkeypatch, tmp_path):
    monkeypatch.setattr("pilothouse.status.checkpoints.open_storage", lambda url: open_storage(tmp_path))
    sets = ("training.mode=train", "training.task=sft", "artifacts.bucket=logs")
    request = dataclasses.replace(request_for("smoke"), name="x").with_set(*sets)
    helm.install(request, Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
    run = FakeRun(apiserver, namespace, rendered(*sets, recipe="smoke"), create=False)

    def stages_after(*words):
        result = run.cli("update", "x", *words, "--skip-checks")
        assert result.code == 0, result.err
        return [stage.name for stage in installed_run(run).stages]

    run.complete_before("train")
    assert stages_after("--set", "workload.image=another") == ["train"]
    assert stages_after("--undo") == ["train"]
    assert stages_after("--set", "training.finetune.prepared=false") == ["import", "data", "train"]
    assert stages_after("--set", "workload.image=a-third") == ["import", "data", "train"]  # they have not finished
    FakeRun(apiserver, namespace, rendered(*sets, recipe="smoke"), create=False).complete_before("train")
    assert stages_after("--set", "training.finetune.folder=/artifacts/elsewhere") == ["import", "data", "train"]


def test_an_update_that_would_take_the_name_of_an_export_is_refused_before_the_run_stops(run):
    assert run.cli("export", "x", "--json").json["name"] == "x-export"
    refused = run.cli("update", "x", "--set", "training.export.enabled=true", "--skip-checks")
    assert (refused.code, "pilothouse delete x-export" in refused.err, is_untouched(run)) == (2, True, True)
