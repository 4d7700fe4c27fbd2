"""A faulty node's way back into use: a reboot or a repair, and then the probe."""

import json
import runpy

import pytest
from keeper_world import GKE, World

from pilothouse_keeper import records
from pilothouse_keeper.objects import GPU, label
from pilothouse_pod.records.survey import Gpu, Trial
from support import ROOT, racks

PASSED = json.dumps({"problem": "", "rdma_ports_up": True})
PROBE = runpy.run_path(str(ROOT / "charts/keeper/probe.py"))


class Repairs(World):
    """Node a1 is in quarantine, and the run has moved on."""

    def __init__(self, cause="gpu_fault"):
        super().__init__("a0 a1 a2")
        self.reboot().break_down(cause)

    def break_down(self, cause="gpu_fault"):
        assert self.start("a0 a1").fail(cause, "a1").settle() == ["Quarantined a1"]
        return self.start("a0 a2")

    def settle(self, **settings):
        return super().settle(**{"probe_namespace": "keeper", **settings})

    def reboot(self):
        self.now += 600
        return self.change("a1", status={"nodeInfo": {"bootID": f"boot-{self.now}"}})

    def report_to_google(self):
        self.change("a1", metadata={"labels": {GKE + "fault-behavior": "XID"}})
        assert self.reboot().settle() == ["InRepair a1"]
        return self.change("a1", metadata={"labels": {GKE + "fault-behavior": None}})

    def probe(self, message=PASSED, code=0, namespace="keeper", **more):
        pod = racks.pod("a1", 0, self.now, namespace=namespace)
        pod["metadata"]["labels"] = {"app.kubernetes.io/component": "node-probe"}
        pod["spec"]["containers"][0]["resources"] = {}
        ended = {"state": {"terminated": {"exitCode": code, "message": message}}}
        self.pods.append(pod | {"status": {"phase": "Running", "initContainerStatuses": [ended | more]}})
        return self

    @property
    def probing(self):
        return label(self.nodes["a1"], records.PROBE)


def test_a_faulty_node_is_released_only_after_a_reboot_and_a_pass():
    world = Repairs()
    world.now += 30 * 86400
    assert world.settle() == []
    assert (world.reboot().settle(), world.probing, world.quarantined) == (["Probing a1"], "4", ["a1"])
    assert (world.probe().settle(), world.probing, world.quarantined) == (["Released a1"], "", [])


def test_the_end_of_its_maintenance_counts_as_a_repair():
    world = Repairs().change("a1", metadata={"labels": {GKE + "active-node-maintenance": "ONGOING"}})
    assert world.settle() == ["InRepair a1"]
    assert world.change("a1", metadata={"labels": {GKE + "active-node-maintenance": None}}).settle() == ["Probing a1"]


@pytest.mark.parametrize(
    "change",
    [
        {"status": racks.ready("Unknown")},
        {"status": {"allocatable": {GPU: "3"}}},
        {"status": {"conditions": [*racks.ready()["conditions"], {"type": "XidCriticalError", "status": "True"}]}},
    ],
)
def test_a_node_that_does_not_look_well_is_neither_probed_nor_released(change):
    before, during = Repairs().reboot(), Repairs().reboot()
    during.settle()
    assert (before.change("a1", **change).settle(), during.probe().change("a1", **change).settle()) == ([], [])


@pytest.mark.parametrize(
    ("cause", "result"),
    [
        ("gpu_fault", {"message": json.dumps({"problem": "GPU 2 is slow.", "rdma_ports_up": True}), "code": 1}),
        ("gpu_fault", {"message": "Killed", "code": 137}),
        ("gpu_fault", {"message": ""}),
        ("gpu_fault", {"message": "[]"}),
        ("gpu_fault", {"lastState": {"terminated": {"exitCode": 1}}}),  # it passed only at the second try
        ("rdma_fault", {"message": json.dumps({"problem": "", "rdma_ports_up": False})}),
    ],
)
def test_after_anything_but_a_pass_it_stays_until_its_next_reboot(cause, result):
    world = Repairs(cause).reboot()
    world.settle()
    assert (world.probe(**result).settle(), world.probing, world.quarantined) == (["ProbeFailed a1"], "", ["a1"])
    assert records.quarantine_of(world.nodes["a1"]).probe_result
    assert world.reboot().settle() == ["Probing a1"]  # and the old pod's result does not count


def test_only_the_keepers_own_pod_can_vouch_for_a_node_and_it_has_an_hour():
    world = Repairs().reboot()
    world.settle()
    assert world.probe(namespace="team").settle() == []
    world.now += 3600
    assert (world.settle(), world.quarantined) == (["ProbeFailed a1"], ["a1"])


@pytest.mark.parametrize(("healthy_days", "done"), [(1, []), (8, ["Probing a1"])])
def test_a_node_that_soon_fails_again_needs_a_repair_and_not_just_a_reboot(healthy_days, done):
    world = Repairs().reboot()
    world.settle()
    world.probe().settle()
    world.now += healthy_days * 86400
    assert world.break_down().reboot().settle() == done
    assert world.report_to_google().settle() == ["Probing a1"]


def test_a_persons_quarantine_is_theirs_to_end():
    world = Repairs()
    by_hand = records.Quarantine(cause=records.BY_HAND, reason="", by="pilothouse", at=world.now, boot_id="old")
    world.change("a1", **records.with_quarantine(world.nodes["a1"], by_hand, tainted=True))
    assert world.reboot().settle() == []


def test_a_record_of_the_first_release_is_probed_after_the_next_reboot():
    stored = '{"cause": "gpu_fault", "reason": "r", "by": "keeper", "run": "u", "attempt": 0, "index": 1, "at": 1.0}'
    world = Repairs().change("a1", metadata={"annotations": {records.QUARANTINE: stored}})
    assert (world.settle(), world.reboot().settle()) == (["AwaitingReboot a1"], ["Probing a1"])


def test_the_probes_pod_leaves_a_node_that_someone_has_untainted_and_when_the_probe_is_turned_off():
    untainted, off = Repairs().reboot(), Repairs().reboot()
    assert off.settle(probe_namespace="") == []
    assert untainted.settle() == off.settle() == ["Probing a1"]
    assert untainted.change("a1", spec={"taints": []}).settle() == off.settle(probe_namespace="") == ["ProbeStopped a1"]
    assert (untainted.probing, off.probing, off.quarantined) == ("", "", ["a1"])


def gpu(matmul=1600.0, **more):
    return Gpu(**{"name": "GB200", "figures": {"matmul": matmul}, "digest": "d", **more})


@pytest.mark.parametrize(
    ("gpus", "error", "passes"),
    [
        ((gpu(), gpu(1500)), "", True),
        ((gpu(), gpu(1300)), "", False),
        ((gpu(), gpu(digest="e")), "", False),
        ((gpu(), gpu(repeats=False)), "", False),
        ((), "rank 1 died", False),
        ((), "", False),
    ],
)
def test_the_probe_compares_a_nodes_gpus_with_each_other(gpus, error, passes):
    assert (PROBE["problem_of"](Trial(test="node", nodes=("this",), gpus=gpus, error=error)) == "") == passes


@pytest.mark.parametrize(("states", "up"), [([], False), (["4: ACTIVE"], True), (["4: ACTIVE", "1: DOWN"], False)])
def test_the_probe_reads_the_rdma_ports(tmp_path, states, up):
    for index, state in enumerate(states):
        (tmp_path / f"mlx5_{index}/ports/1").mkdir(parents=True)
        (tmp_path / f"mlx5_{index}/ports/1/state").write_text(f"{state}\n")
    assert PROBE["rdma_ports_up"](tmp_path) == up
