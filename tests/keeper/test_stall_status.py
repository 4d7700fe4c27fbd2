"""`status` does not promise that waiting helps while Kueue fails to do what the run waits for."""

import time

import pytest
from keeper_world import World

from pilothouse.status.snapshot import ATTEMPT, STAGE, Snapshot
from pilothouse.status.state import explain
from pilothouse_keeper import records
from pilothouse_keeper.objects import stamp
from pilothouse_keeper.runs import STALL_S
from support import racks
from support.commands import chart

GIVEN_UP = {"unhealthyNodes": [{"name": "k1"}]}
JAMMED = {"reclaimablePods": [{"name": "workload", "count": 1}]}


def state(waited_s, evicted=False, **status):
    since = time.time() - waited_s
    jobset = chart("workload.gpus=8", "queue=a4x", recipe="smoke", platform="a4x").jobset
    jobset["metadata"] |= {"namespace": "team", "uid": "uid-x", "creationTimestamp": racks.LONG_AGO}
    pod, workload = racks.gated(racks.pod("k1", 1, since)), racks.workload(["k0", "k1"])
    pod["metadata"]["labels"] |= {STAGE: "workload", ATTEMPT: "0"}
    types = ["QuotaReserved", "Admitted", *(["Evicted"] if evicted else [])]
    conditions = [
        {"type": name, "status": "True", "reason": name, "lastTransitionTime": stamp(since)} for name in types
    ]
    workload["status"] |= {"conditions": conditions, **status}
    return explain(Snapshot(jobset=jobset, workload=workload, pods=[pod]))


@pytest.mark.parametrize(
    ("waited_s", "status", "phase", "waiting_helps", "heal_helps"),
    [
        (5, {}, "starting", True, False),
        (5, GIVEN_UP, "restarting", None, False),
        (5, {"evicted": True}, "queued", None, False),
        (130, {}, "stuck", False, False),
        (130, GIVEN_UP, "stuck", False, True),
        (130, {"evicted": True}, "stuck", False, False),
        (130, {"evicted": True, **JAMMED}, "stuck", False, True),
    ],
)
def test_a_run_that_waits_for_kueue(waited_s, status, phase, waiting_helps, heal_helps):
    found = state(waited_s, **status)
    assert (found.phase, found.waiting_helps, "pilothouse heal" in found.advice) == (phase, waiting_helps, heal_helps)
    assert found.cause == ("cannot_start" if phase == "stuck" else "")


@pytest.mark.parametrize("how", ["quarantined", "not ready"])
def test_kueue_gets_its_time_to_swap_a_node_however_long_the_pod_had_waited_there(how):
    world = World()
    world.pods[1] = racks.gated(racks.pod("a1", 1, world.now - 600))
    world.workloads[0]["status"]["unhealthyNodes"] = [{"name": "a1"}]
    if how == "quarantined":
        record = records.Quarantine(cause="gpus_missing", reason="", by=records.KEEPER, at=world.now)
        world.change("a1", **records.with_quarantine(world.nodes["a1"], record, tainted=True))
    else:
        world.kill("a1", ago_s=0)
    world.now += STALL_S - 1
    assert world.settle() == []
    world.now += 2
    assert world.settle()[0].startswith("AdmissionGivenUp")


def overlooked(message):
    workload = racks.workload([])
    workload["spec"]["ours"] = True
    conditions = [{"type": "QuotaReserved", "message": message}, {"type": "Requeued", "reason": "Inadmissible"}]
    return workload | {"status": {"conditions": [each | {"status": "False"} for each in conditions]}}


def test_a_run_that_kueue_has_overlooked_is_said_to_be_so_and_is_queued_again_once_the_mark_is_gone():
    workload = overlooked("couldn't assign flavors to pod set workload: insufficient unused quota for nvidia.com/gpu")
    jobset = chart("workload.gpus=8", "queue=a4x", recipe="smoke", platform="a4x").jobset
    jobset["metadata"] |= {"namespace": "team", "uid": "uid-x", "creationTimestamp": racks.LONG_AGO}
    assert explain(Snapshot(jobset=jobset, workload=workload)).waiting_helps is False

    world = World()
    world.pods, world.workloads = [], [workload]
    assert (world.settle(), workload["spec"]["active"]) == (["Overlooked "], False)
    workload["status"]["conditions"].pop()
    assert (world.settle(), workload["spec"]["active"]) == (["Requeued "], True)
    world.workloads = [overlooked("failed to get claim spec for ResourceClaimTemplate x-channel")]
    assert world.settle() == []
