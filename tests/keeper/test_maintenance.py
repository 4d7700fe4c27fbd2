"""A run saves before its node goes down for maintenance, also when it has nowhere to move."""

import pytest
from keeper_world import GKE, World

from pilothouse_keeper import records
from pilothouse_keeper.objects import name_of, stamp
from support import racks

GRACE_S = 1200
PROMISE = "stopped in time to save"
ASKED_FOR = {"metadata": {"labels": {GKE + "perform-maintenance": "true"}}}
WINDOW = {"spec": {"taints": [{"key": GKE + "maintenance-window-started", "effect": "PreferNoSchedule"}]}}


def due_in(seconds, marked="a1", nodes="a0 a1"):
    world = World(nodes)
    world.due = int(world.now + seconds)
    for name in marked.split():
        world.change(name, metadata={"labels": {GKE + "scheduled-maintenance-time": str(world.due)}})
    return with_grace(world)


def with_grace(world):
    for pod in world.pods:
        pod["spec"]["terminationGracePeriodSeconds"] = GRACE_S
    return world


def stopped():
    world = due_in(3000)
    world.now = world.due - GRACE_S
    world.settle()
    world.pods, world.workloads = [], []
    return world


def test_with_no_spare_the_run_trains_until_there_is_just_time_to_save():
    world = due_in(3000)
    world.now = world.due - GRACE_S - 310
    assert world.settle() == ["NotQuarantined a1"]
    assert PROMISE in world.repairs[0].message
    world.now += 20
    assert world.settle() == ["Quarantined a1", "PodEvicted a1"]
    assert world.pods[1]["status"]["conditions"][0]["type"] == "DisruptionTarget"
    assert "gracePeriodSeconds" not in world.repairs[-1].writes[-1].body


def test_a_marked_rack_is_taken_out_with_its_spares_and_leaves_the_cap_to_faulty_nodes():
    world = due_in(600, "a0 a1 a2 a3", "a0 a1 a2 a3 b0 b1 b2 c0")
    world.change("c0", metadata={"labels": {"accelerator": "h200", GKE + "active-node-maintenance": "ONGOING"}})
    assert world.settle(max_quarantined=1)[:2] == ["Quarantined a0", "PodEvicted a0"]
    assert world.quarantined == ["a0", "a1", "a2", "a3"]
    assert world.start("b0 b1").fail("gpu_fault", "b1").settle(max_quarantined=1) == ["Quarantined b1"]


def test_a_node_is_taken_out_even_if_its_pod_has_saved_and_gone_by_then():
    world = due_in(600)
    world.gone = [world.pods.pop() | {"status": racks.failed(world.now, code=143)}]
    assert world.settle() == ["Quarantined a1"]


def test_the_node_stays_out_until_it_has_been_through_its_maintenance_even_if_its_label_stays():
    world = stopped()
    world.now = world.due + 600
    assert (world.settle(), world.kill("a1").settle(), world.quarantined) == ([], [], ["a1"])
    assert world.change("a1", status=racks.ready(since=stamp(world.now))).settle() == ["Released a1"]
    assert with_grace(world.start()).settle() == []


@pytest.mark.parametrize(("later_s", "postponed_s"), [(4 * 3600 + 1, 0), (0, 86400)])
def test_the_run_does_not_wait_for_a_maintenance_that_does_not_come(later_s, postponed_s):
    world = stopped()
    world.now = world.due + later_s
    world.change("a1", metadata={"labels": {GKE + "scheduled-maintenance-time": str(world.due + postponed_s)}})
    assert world.settle() == ["Released a1"]
    assert with_grace(world.start()).settle() == []


@pytest.mark.parametrize("why", ["no quarantine is allowed", "it tolerates the taint", "someone released the node"])
def test_a_run_that_would_come_back_to_the_node_saves_once(why):
    world, settings = due_in(3000), {"max_quarantined": 0} if why.startswith("no") else {}
    if why.startswith("someone"):
        released = records.Quarantine(cause="maintenance", reason="", by="pilothouse", at=world.now)
        world.change("a1", **records.with_quarantine(world.nodes["a1"], released, tainted=False))
    world.now = world.due - GRACE_S
    for evictions in (1, 0):
        if why.startswith("it"):
            world.pods[1]["spec"]["tolerations"] = [{"operator": "Exists"}]
        assert world.settle(**settings).count("PodEvicted a1") == evictions
        with_grace(world.start())


def test_a_request_for_maintenance_stops_no_run_since_it_has_no_effect_without_an_event():
    world = World("a0 a1").change("a1", **ASKED_FOR)
    assert world.settle() == ["NotQuarantined a1"]
    assert PROMISE not in world.repairs[0].message


@pytest.mark.parametrize("mark", [ASKED_FOR, WINDOW])
def test_a_maintenance_that_begins_days_early_stops_the_run_at_once(mark):
    world = due_in(7 * 86400, "a0 a1").change("a0", **mark).change("a1", **mark)
    assert world.settle() == ["Quarantined a0", "PodEvicted a0", "Quarantined a1", "PodEvicted a1"]


@pytest.mark.parametrize("mark", [ASKED_FOR, WINDOW])
def test_a_run_that_cannot_be_kept_from_an_early_maintenance_is_not_evicted_for_ever_nor_promised_a_stop(mark):
    world = due_in(7 * 86400).change("a1", **mark)
    assert world.settle(max_quarantined=0) == ["NotQuarantined a1"]
    assert PROMISE not in world.repairs[0].message


def step(world):
    """As the keeper does: every Event up to the first repair that writes."""
    done = []
    for repair in world.decide():
        done.append(f"{repair.reason} {name_of(repair.node)}")
        for write in repair.writes:
            world.apply(write)
        if repair.writes:
            break
    return done


def test_the_save_and_a_dead_node_do_not_wait_for_the_other_nodes_that_are_due():
    due = " ".join(f"a{i}" for i in range(9))
    world = due_in(600, due, due + " b0")
    with_grace(world.start("a0 a1 a2"))
    world.pods.append(racks.pod("b0", 9, world.now, uid="uid-y"))
    world.kill("b0")
    done = [each for _ in range(5) for each in step(world)]
    assert done == ["Quarantined a0", "PodEvicted a0", "PodFreed b0", "Quarantined a1", "PodEvicted a1"]
    world.settle()
    assert world.quarantined == due.split()


def test_a_restart_that_lands_on_a_node_that_is_due_is_stopped_before_anything_else():
    due = " ".join(f"a{i}" for i in range(9))
    world = due_in(600, due, due)
    assert step(world) + step(world) == ["Quarantined a0", "PodEvicted a0"]
    world.gone = world.pods
    with_grace(world.start("a7 a8"))
    assert step(world) + step(world) == ["Quarantined a7", "PodEvicted a7"]
