"""A chain of JobSets from plain Helm, on a real cluster with JobSet and Kueue. `make e2e` runs these."""

import json
import re
import subprocess
import time

import pytest
from e2e_rig import DEPLOY, FAULTS, KUBECONFIG, NAMESPACE, Run, Site, until

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import condition, dig, label, name_of
from pilothouse.paths import CHART
from pilothouse.status.snapshot import JOBSET_NAME, STAGE, read_workload
from pilothouse_keeper.repairs import Write

pytestmark = [
    pytest.mark.skipif(not (KUBECONFIG and FAULTS), reason="needs a cluster whose nodes it may kill: run `make e2e`"),
    pytest.mark.timeout(7200),
]

ACCELERATOR = "cloud.google.com/gke-accelerator"
STAGES = ("import", "data", "train", "export")


def flag(name):
    return DEPLOY[DEPLOY.index(name) + 1]


def helm(*words):
    return subprocess.run(["helm", "--kubeconfig", KUBECONFIG, "-n", NAMESPACE, *words], capture_output=True, text=True)


class Chain(Run):
    """The smoke engine makes up the weights and the data, so this needs no files."""

    def __init__(self, site, name, *sets):
        self.site, self.name = site, f"e2e-{name}-{int(time.time()) % 10**6}"
        values = (
            f"platform={flag('--platform')},queue={flag('--queue')},artifacts.bucket={flag('--bucket')}",
            "training.engine=smoke,training.mode=train,training.task=sft,training.export.enabled=true",
            "training.checkpoint.interval=4,workload.arguments={train.step_delay_s=1},checks.probe=false",
            *sets,
        )
        site.cleanup.callback(site.cli, "delete", self.name, "--yes", "--wait")
        installed = helm("install", self.name, CHART, *(f"--set={each}" for each in values))
        assert installed.returncode == 0, installed.stderr

    def upgrade(self, values):
        return helm("upgrade", self.name, CHART, "--reuse-values", "--set", values)

    def all_pods(self, more=""):
        return self.site.cluster.items(
            kinds.POD, labels=f"app.kubernetes.io/instance={self.name},{more or JOBSET_NAME}"
        )

    def until_in(self, stage):
        """Returns one of the stage's pods, once it is on a node."""

        def placed():
            return next((pod for pod in self.all_pods(f"{STAGE}={stage}") if dig(pod, "spec", "nodeName")), None)

        return until(placed, f"stage {stage}")

    def workload(self):
        return read_workload(self.site.cluster, self.site.cluster.get(kinds.JOBSET, self.name))

    def last_pods_log(self):
        pod = self.pods().get(1)
        return b"\n".join(self.site.cluster.log(name_of(pod), "workload")).decode() if pod else ""

    def stage_pods(self):
        return sorted((label(pod, STAGE), pod["metadata"]["uid"]) for pod in self.all_pods(f"{STAGE} in (import,data)"))


def gpus_in_use(site):
    queue = site.cluster.get(kinds.LOCAL_QUEUE, flag("--queue"))
    resources = [each for flavor in dig(queue, "status", "flavorsReservation") for each in flavor["resources"]]
    return sum(int(each["total"]) for each in resources if each["name"] == "nvidia.com/gpu")


def gpu_nodes(site):
    return [node for node in site.cluster.items(kinds.NODE) if label(node, ACCELERATOR)]


def test_four_stages_hold_only_their_own_gpus_and_an_upgrade_keeps_the_admission(tmp_path):
    site = Site()  # with no keeper, unless the cluster has its own
    with site.cleanup:
        run, used, nodes = Chain(site, "chain", "training.steps=5000,training.learningRate=1e-3"), {}, {}
        for stage in ("import", "data"):
            nodes[stage] = run.until_in(stage)["spec"]["nodeName"]
            used[stage] = gpus_in_use(site)
            for pod in run.all_pods("app.kubernetes.io/component=controller"):
                site.cluster.send(Write("DELETE", kinds.POD, {}, NAMESPACE, name_of(pod)))
        training_nodes, prepared = run.until_saved(), run.stage_pods()
        used["train"], admitted = gpus_in_use(site), condition(run.workload(), "Admitted")

        everything = sum(int(node["status"]["allocatable"]["nvidia.com/gpu"]) for node in gpu_nodes(site))
        rival = Run(site, "rival", tmp_path, f"workload.gpus={everything - 4}")
        until(lambda: rival.status()["phase"] == "queued", "the rival to wait")

        refused = run.upgrade("workload.image=example.com/another:1")
        assert "workload.image would change" in refused.stderr
        assert len(json.loads(helm("history", run.name, "-o", "json").stdout)) == 1

        assert (
            run.upgrade("training.learningRate=2e-5,training.minLearningRate=2e-5,training.warmupSteps=0").returncode
            == 0
        )
        began = time.monotonic()
        run.until(lambda: re.search(r"learning rate: 2\.0+E-05", run.last_pods_log()), "the new rate")
        print(f"\nThe run trained at the new rate {time.monotonic() - began:.0f} s after the upgrade.")
        state = run.status()
        assert (state["restarts"], state["restarts_counted"]) == (1, 0)
        assert (run.nodes(), condition(run.workload(), "Admitted")) == (training_nodes, admitted)
        assert not condition(Chain.workload(rival), "QuotaReserved")
        assert not condition(Chain.workload(rival), "Admitted", "False")  # nor was it let in and evicted
        site.delete(rival.name)

        last_step = state["step"] + 150  # time for the change to arrive
        assert run.upgrade(f"training.steps={last_step}").returncode == 0
        nodes["export"] = run.until_in("export")["spec"]["nodeName"]
        until(lambda: gpus_in_use(site) == 0, "the training's quota to be free", 10)
        state = run.until_finished()
        assert (state["succeeded"], state["stages"]) == (True, list(STAGES)), state["sentence"]
        assert f"a model of step {last_step}" in site.cli("logs", run.name, "--stage", "export").out
        assert used == {"import": 0, "data": 0, "train": 8}
        assert run.stage_pods() == prepared
        if len(gpu_nodes(site)) < len(site.cluster.items(kinds.NODE)):
            assert not set(nodes.values()) & set(map(name_of, gpu_nodes(site)))


def test_training_moves_to_the_spare_when_the_node_that_ran_the_data_stage_dies(site):
    def cordon(nodes, value):
        for node in nodes:
            site.cluster.patch(kinds.NODE, name_of(node), {"spec": {"unschedulable": value}})

    # With two nodes to choose from, the data stage must run on one that then trains.
    first, _, *others = gpu_nodes(site)
    site.cleanup.callback(cordon, others, None)
    cordon(others, True)
    on_gpus = "nodeSelector." + ACCELERATOR.replace(".", r"\.") + f"={label(first, ACCELERATOR)}"
    run = Chain(site, "data-node", "training.steps=90", on_gpus)
    node = run.until_in("data")["spec"]["nodeName"]
    assert node in run.until_saved().values()
    prepared = run.stage_pods()
    cordon(others, None)

    not_ready_at = site.break_node("kill", node)
    print(f"\nThe run was on the spare {run.until_running_without(node) - not_ready_at:.0f} s after NotReady.")
    assert not dig(run.workload(), "status", "schedulingStats", "evictions")
    assert run.until_finished()["succeeded"]
    assert set(run.stage_pods()) <= set(prepared)
