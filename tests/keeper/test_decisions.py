"""The keeper's decisions, on objects in memory. Node a2 is in rack a."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from keeper_world import GKE, NOW, World, merge

from pilothouse_keeper import evidence, records
from pilothouse_keeper.objects import GPU, STAGE, has_ended, stamp
from pilothouse_keeper.runs import assigned_nodes
from pilothouse_keeper.spares import Fate
from pilothouse_pod.records import exit_codes, survey
from pilothouse_pod.telemetry import signatures
from support import racks

# Dead nodes.


@pytest.mark.parametrize(("ago_s", "done"), [(19, []), (20, ["PodFreed a1"])])
def test_a_pod_on_a_dead_node_is_freed_once_it_has_had_time_to_stop_by_itself(ago_s, done):
    world = World().kill("a1", ago_s=ago_s)
    assert world.settle() == done
    assert (len(world.pods), world.quarantined) == (2 - len(done), [])


def test_a_freed_pod_fails_as_disrupted_before_it_is_deleted_and_a_half_done_repair_is_finished():
    world = World().kill("a1")
    (repair,) = world.decide()
    world.apply(repair.writes[0])
    assert world.pods[1]["status"]["conditions"][0].items() >= {"type": "DisruptionTarget", "status": "True"}.items()
    world.change("a1", status=racks.ready())
    assert [write.method for repair in world.decide() for write in repair.writes] == ["DELETE"]


def test_a_pod_that_was_deleted_by_force_is_still_made_to_end():
    world = World().kill("a1")
    world.pods[1]["metadata"] |= {"deletionTimestamp": stamp(world.now), "deletionGracePeriodSeconds": 0}
    assert world.decide()[0].writes[0].body["status"]["phase"] == "Failed"


@pytest.mark.parametrize(("overdue_s", "done"), [(-600, []), (100, []), (130, ["PodFreed a1"])])
def test_a_pod_on_a_ready_node_keeps_its_whole_grace_period(overdue_s, done):
    world = World()
    world.pods[1]["metadata"] |= {"deletionTimestamp": stamp(world.now - overdue_s), "deletionGracePeriodSeconds": 900}
    assert world.settle() == done


def test_when_most_nodes_fall_silent_only_pods_that_are_being_deleted_are_freed():
    world = World("a0 a1 a2 a3").kill("a0", "a1", "a2")
    assert world.settle() == ["NotFreed a0"]
    world.pods[1]["metadata"] |= {"deletionTimestamp": stamp(world.now + 900), "deletionGracePeriodSeconds": 900}
    assert world.settle() == ["PodFreed a1", "NotFreed a0"]


def test_it_touches_only_our_pods_in_its_namespaces():
    assert World().kill("a1").settle(namespaces=("elsewhere",)) == []
    assert World().fail("gpu_fault", "a1").settle(namespaces=("elsewhere",)) == []
    world = World().fail("gpu_fault", "a0").kill("a1")
    world.pods[1]["status"] = {"phase": "Running"}
    for pod in world.pods:
        pod["metadata"]["labels"]["app.kubernetes.io/part-of"] = "something"
    assert world.settle() == []


# Bad nodes.


@pytest.mark.parametrize("cause", evidence.HARDWARE)
def test_hardware_evidence_quarantines_the_node_at_once_and_stays_on_it(cause):
    world = World().fail(cause, "a1", evidence="Xid 79\x1b[31m")
    assert world.settle() == ["Quarantined a1"]
    assert [taint["key"] for taint in world.nodes["a1"]["spec"]["taints"]] == [GPU, "pilothouse/quarantined"]
    record = records.quarantine_of(world.nodes["a1"])
    assert (record.cause, record.reason.endswith("Xid 79 [31m).")) == (cause, True)
    assert world.nodes["a1"]["metadata"]["labels"] == racks.node("a1")["metadata"]["labels"]


def test_the_causes_and_codes_are_the_pod_runtimes():
    kinds = {signature.cause: signature.kind for signature in signatures.IN_LOGS}
    own = {"gpus_missing", "unrecognised", "launcher_failed", "peer_lost", evidence.POD_FAILED}
    own |= {survey.PROBE_FAILED, survey.NODE_SLOW}
    assert own & set(evidence.HARDWARE) == {"gpus_missing", survey.PROBE_FAILED, survey.NODE_SLOW}
    assert {kinds[cause] for cause in {*evidence.HARDWARE, *evidence.COUNTS_IF_REPEATED} - own} == {"fault"}
    for code in (exit_codes.FATAL, exit_codes.INTERRUPTED):
        assert World().fail("gpu_fault", "a1", code=code).settle() == []


@pytest.mark.parametrize(
    ("nodes", "done"),
    [("a0 a1 a2", "Quarantined a1"), ("a0 a1", "NotQuarantined a1"), ("a0 a1 b0 b1", "NotQuarantined a1")],
)
def test_a_slow_node_is_left_only_for_a_spare_in_its_rack_however_often_it_is_slow(nodes, done):
    world = World(nodes).fail(survey.NODE_SLOW, "a1", code=exit_codes.INTERRUPTED)
    assert world.settle() == [done]
    if not world.quarantined:
        assert world.start().fail(survey.NODE_SLOW, "a1", code=exit_codes.INTERRUPTED).settle() == [done]


@pytest.mark.parametrize("paused", [True, False])
def test_a_slow_node_stays_when_its_run_is_paused_or_deleted(paused):
    world = World().fail(survey.NODE_SLOW, "a1", code=exit_codes.INTERRUPTED)
    world.pods, world.gone = [], world.pods
    world.workloads = [world.workloads[0] | {"status": {}}] if paused else []
    assert world.settle() == []


@pytest.mark.parametrize(
    ("cause", "reason", "waited_s", "released"),
    [
        (survey.NODE_SLOW, "NodeFailures", 61, True),
        (survey.NODE_SLOW, "NodeFailures", 30, False),
        (survey.NODE_SLOW, "Preempted", 61, False),
        (survey.PROBE_FAILED, "NodeFailures", 61, False),
    ],
)
def test_a_run_that_waits_for_a_node_gets_its_slow_one_back(cause, reason, waited_s, released):
    world = World().fail(cause, "a1")
    world.settle()
    states = [{"type": "Evicted", "status": "True", "reason": reason}, {"type": "QuotaReserved", "status": "False"}]
    world.workloads[0]["status"] = {"conditions": [each | {"lastTransitionTime": stamp(world.now)} for each in states]}
    world.pods, world.now = [], world.now + waited_s
    assert world.settle() == (["Released a1"] if released else [])


BLAMELESS = [s.cause for s in signatures.IN_LOGS if s.kind != "fault"] + [
    *("mount_lost", "storage_full", "storage_error", "checkpoint_folder_unwritable", "preparation_hung"),
    *("hang", "dns_timeout", "hub_unreachable", "displaced", "from_a_later_release"),
]


@pytest.mark.parametrize("cause", BLAMELESS)
def test_fatal_errors_lost_peers_and_storage_faults_never_count(cause):
    world = World()
    for _ in range(3):
        assert world.fail(cause, "a1").settle() == []
        world.start()


@pytest.mark.parametrize(("alike", "done"), [("", "Quarantined a1"), ("\nAlike: a0", "NotQuarantined a1")])
def test_a_pod_of_the_first_release_is_understood(alike, done):
    world = World().fail("gpu_fault", "a1")
    ended = world.pods[1]["status"]["containerStatuses"][0]["state"]["terminated"]
    ended["message"] = f"Failed (gpu_fault): A GPU failed.\nWhere: pod p, node a1, rank 3{alike}\nEvidence: Xid 79"
    assert world.settle() == [done]
    assert "Xid 79" in world.repairs[0].message


def test_a_pods_message_counts_only_against_its_own_node():
    assert World().fail("gpu_fault", "a2").settle() == []
    world = World().fail("gpu_fault", "a1")
    del world.pods[1]
    assert world.settle() == []


@pytest.mark.parametrize("ending", [{"cause": "rank_crashed"}, {"cause": "", "code": 137}])
def test_the_first_to_fail_twice_in_a_row_is_quarantined_though_the_first_pod_is_gone(ending):
    world = World()
    for done in ([], ["Quarantined a1"]):
        world.start().fail("peer_lost", "a1").pods[1]["status"] = racks.failed(world.now, on="a1", **ending)
        assert world.settle() == done


def test_failures_that_are_not_in_a_row_do_not_add_up():
    world = World()
    for node in ("a1", "a0", "a1", "a0"):
        assert world.start().fail("rank_crashed", node).settle() == []


def test_a_pod_that_was_killed_for_being_deleted_says_nothing():
    world = World()
    for _ in range(2):
        world.start().pods[1]["status"] = racks.failed(world.now + 30, code=137)
        world.pods[1]["metadata"] |= {"deletionTimestamp": stamp(world.now), "deletionGracePeriodSeconds": 0}
        world.now += 60
        assert world.settle() == []


@pytest.mark.parametrize("cause", ["gpu_fault", "host_out_of_memory"])
@pytest.mark.parametrize("ending", [{"blamed": ["a0", "a1"]}, {"blamed": ["a1"], "alike": ["a0"]}])
def test_nodes_that_fail_alike_are_left_alone(cause, ending):
    world = World()
    for _ in range(3):
        world.start().fail(cause, *ending["blamed"], alike=ending.get("alike", ()))
        assert [repairs.split()[0] for repairs in world.settle()] == ["NotQuarantined"]


def test_it_waits_a_moment_for_the_other_pods_to_end():
    world = World().fail("gpu_fault", "a1")
    world.pods[0]["status"] = {"phase": "Running"}
    assert world.settle() == []
    world.now += 6
    assert world.settle() == ["Quarantined a1"]


def test_a_failure_that_follows_the_run_clears_the_node_and_takes_no_other():
    world = World("a0 a1 a2 a3")
    for on, done in (("a1", []), ("a1", ["Quarantined a1"]), ("a2", []), ("a2", ["Released a1", "NotQuarantined a2"])):
        assert world.start(f"a0 {on}").fail("unrecognised", on, after_s=2400).settle() == done
    assert world.start().fail("unrecognised", "a2", after_s=9000).settle() == ["NotQuarantined a2"]


def test_a_second_bad_node_under_another_pod_does_not_clear_the_first():
    world = World("a0 a1 a2 a3")
    for on, bad in (("a1", "a1"), ("a1", "a1"), ("a2", "a0"), ("a2", "a0")):
        world.start(f"a0 {on}").fail("rank_crashed", bad).settle()
    assert world.quarantined == ["a0", "a1"]


def test_what_may_be_a_bug_in_the_run_costs_no_node_for_long():
    alone, pair = World(on="a0", slice_size=1), World()
    for world in (alone, pair) * 2:
        world.start().fail("unrecognised", "a0").settle()
    assert (alone.quarantined, pair.quarantined) == ([], ["a0"])
    pair.now += 86401
    assert pair.settle() == ["Released a0"]


def test_more_failures_than_a_node_stores_come_to_rest():
    world = World("a0 a1")
    for _ in range(8):
        world.gone += world.pods
        world.start().fail("unrecognised", "a1").settle()
    assert [seen.attempt for seen in records.failures_of(world.nodes["a1"])] == [4, 5, 6, 7, 8]


def test_a_restart_that_won_the_race_is_mended():
    world = World().fail("gpu_fault", "a1")
    world.gone = world.pods
    assert world.start().settle() == ["Quarantined a1", "PodEvicted a1"]


def test_a_pod_that_tolerates_the_taint_is_not_evicted_for_ever():
    world = World().change("a1", spec={"taints": [records.TAINT]})
    world.pods[1]["spec"]["tolerations"] = [{"operator": "Exists"}]
    assert world.settle() == ["NotMoved a1"]


def test_evidence_that_is_old_or_overruled_does_not_count():
    world = World().fail("gpu_fault", "a1")
    assert world.settle() == ["Quarantined a1"]
    assert world.change("a1", spec={"taints": racks.node("a1")["spec"]["taints"]}).settle() == []
    assert world.start().fail("gpu_fault", "a1").settle() == ["Quarantined a1"]
    old = World().fail("gpu_fault", "a1")
    old.now += 3600
    assert old.settle() == []


@pytest.mark.parametrize(("cap", "quarantined"), [(None, 2), (0, 0), (3, 3)])
def test_the_cap_holds_across_runs(cap, quarantined):
    world = World(" ".join(f"a{i}" for i in range(10)))
    world.pods = [racks.pod(f"a{i}", 0, world.now, run=f"r{i}") for i in range(5)]
    for pod in world.pods:
        pod["status"] = racks.failed(world.now, "gpu_fault", pod["spec"]["nodeName"])
    world.settle(max_quarantined=cap)
    assert len(world.quarantined) == quarantined
    assert "raise maxQuarantined" in world.repairs[-1].message


def test_a_node_that_offers_too_few_gpus_for_its_pinned_pod_is_quarantined():
    world = World().change("a1", status={"allocatable": {GPU: "3"}})
    del world.pods[1]["spec"]["nodeName"]
    unplaced = {"type": "PodScheduled", "status": "False", "lastTransitionTime": stamp(world.now)}
    world.pods[1]["status"] = {"phase": "Pending", "conditions": [unplaced]}
    assert world.settle() == []
    world.now += 301
    assert world.settle() == ["Quarantined a1"]


@pytest.mark.parametrize(
    ("down", "restarts", "done"), [([1], 2, ["a1"]), ([1], 1, []), ([0, 1, 2], 2, []), ([0, 1, 2, 3], 9, [])]
)
def test_a_sidecar_that_starts_on_most_nodes_tells_against_the_others(down, restarts, done):
    world = World("a0 a1 a2 a3 a4 a5", on="a0 a1 a2 a3")
    for index in down:
        world.pods[index]["status"] = racks.without_sidecar(restarts)
    world.settle()
    assert world.quarantined == done


# Other people's runs.


def without_gpus(world):
    for pod in world.pods:
        pod["spec"]["containers"][0]["resources"]["limits"][GPU] = "0"
    return world


def training(on, world, age_s, **options):
    pod = racks.pod(on, 0, world.now - age_s, run="theirs", **options)
    running = {"name": "workload", "state": {"running": {"startedAt": stamp(world.now - age_s)}}}
    return pod | {"status": {"phase": "Running", "containerStatuses": [running]}}


@pytest.mark.parametrize("cause", ["", "rank_killed", "host_out_of_memory", "gpu_fault"])
def test_a_pod_without_gpus_never_counts_against_its_node(cause):
    world = World(on="a0", slice_size=0)
    for _ in range(3):
        assert without_gpus(world.start()).fail(cause, "a0", code=137).settle() == []
    assert records.failures_of(world.nodes["a0"]) == []


def test_a_pod_without_gpus_gets_no_marked_node_quarantined():
    world = without_gpus(World(on="a0"))
    assert world.change("a0", metadata={"labels": {GKE + "active-node-maintenance": "ONGOING"}}).settle() == []


@pytest.mark.parametrize("user", ["pod", "workload"])
def test_a_failure_takes_no_node_from_another_namespace(user):
    world = World("a0 a1 a2 a3").fail("gpu_fault", "a1")
    if user == "pod":
        world.pods.append(training("a1", world, 60, namespace="b"))
    else:
        world.other_workloads = [racks.workload(["a1"], run="theirs", namespace="b")]
    assert world.settle() == ["NotQuarantined a1"]


@pytest.mark.parametrize(("namespace", "done"), [("b", "NotMoved a1"), ("team", "PodEvicted a1")])
def test_another_namespaces_pod_that_came_before_the_taint_stays(namespace, done):
    world = World("a0 a1 a2 a3").fail("gpu_fault", "a1")
    world.settle()
    world.pods, world.workloads = [training("a1", world, 1, namespace=namespace)], []
    assert world.settle() == [done]


@pytest.mark.parametrize(
    ("cause", "age_s", "cleared"), [("rank_killed", 1900, True), ("rank_killed", 60, False), ("gpu_fault", 1900, False)]
)
def test_a_healthy_run_on_a_node_clears_it_of_all_but_a_hardware_fault(cause, age_s, cleared):
    beforehand, afterwards = World("a0 a1 a2 a3"), World("a0 a1 a2 a3")
    for world in (beforehand, afterwards):
        world.fail("rank_killed", "a1").settle()
        world.start().fail(cause, "a1")
    afterwards.settle()
    assert afterwards.quarantined == ["a1"]
    for world in (beforehand, afterwards):
        world.now += 1
        world.pods.append(training("a1", world, age_s))
        world.settle()
        assert world.quarantined == ([] if cleared else ["a1"])


def test_a_pod_with_another_namespaces_uid_is_not_judged_with_that_runs_workload_or_failures():
    world = World().kill("a1")
    world.pods = [racks.pod("a1", 1, world.now, namespace="b", uid="uid-x") | {"status": racks.refused()}]
    assert (world.settle(), world.view().runs[0].workload) == ([], None)
    world = World().fail("rank_crashed", "a1")
    world.settle()
    world.options, world.queued = {"namespace": "b"}, False
    assert world.start().fail("rank_crashed", "a1").settle() == []


def test_a_releases_controller_is_no_run():
    world = World(on="a0").kill("a0")
    world.pods[0]["metadata"]["labels"] = {"app.kubernetes.io/part-of": "pilothouse", "app.kubernetes.io/instance": "x"}
    assert (world.settle(), world.view().runs) == ([], [])


# What a taint costs.


def held_by_a_workload(world):
    world.other_workloads = [racks.workload(["a2"], run="other")]


def held_by_a_pod(world):
    world.others = [racks.pod("a2", 0, NOW, run="other")]


NO_SPARE = {
    "another rack's": lambda world: world.change("a2", metadata={"labels": {racks.RACK: "b"}}),
    "another Workload's": held_by_a_workload,
    "somebody's pod's": held_by_a_pod,
    "dead": lambda world: world.kill("a2"),
    "cordoned": lambda world: world.change("a2", spec={"unschedulable": True}),
    "tainted": lambda world: world.change("a2", spec={"taints": [{"key": "k", "effect": "NoSchedule"}]}),
    "short of GPUs": lambda world: world.change("a2", status={"allocatable": {GPU: "3"}}),
    "of another type": lambda world: world.change("a2", metadata={"labels": {"accelerator": "h200"}}),
    "marked": lambda world: world.change("a2", metadata={"labels": {GKE + "perform-maintenance": "true"}}),
}


@pytest.mark.parametrize("case", NO_SPARE)
def test_with_no_spare_a_node_gets_a_second_chance_and_no_third(case):
    world = World()
    NO_SPARE[case](world)
    assert world.fail("gpu_fault", "a1").settle() == ["NotQuarantined a1"]
    assert world.forecast("a1").fate is Fate.WAIT
    assert world.start().fail("gpu_fault", "a1").settle() == ["Quarantined a1"]


def test_with_no_spare_a_run_that_makes_progress_or_may_itself_be_at_fault_is_not_made_to_wait():
    slow, odd = World("a0 a1"), World("a0 a1")
    for _ in range(3):
        slow.start().fail("gpu_fault", "a1", after_s=7200).settle()
        odd.start().fail("unrecognised", "a1").settle()
    assert (slow.quarantined, odd.quarantined) == ([], [])
    odd.workloads[0]["status"]["conditions"] = [{"type": "Finished", "status": "True"}]
    slow.workloads[0]["status"]["conditions"] = [{"type": "Finished", "status": "True"}]
    assert (slow.settle(), odd.settle()) == (["Quarantined a1"], [])


def test_a_run_that_fits_in_another_rack_is_requeued_for_a_fault_but_not_for_maintenance():
    world = World("a0 a1 b0 b1").fail("gpu_fault", "a1")
    assert world.forecast("a1").fate is Fate.REQUEUE
    assert world.settle() == ["Quarantined a1"]
    marked = World("a0 a1 b0 b1").change("a1", metadata={"labels": {GKE + "perform-maintenance": "true"}})
    assert marked.settle() == ["NotQuarantined a1"]


def test_a_cordoned_node_of_the_run_turns_a_swap_into_an_eviction():
    world = World().change("a0", spec={"unschedulable": True}).fail("gpu_fault", "a1")
    assert world.settle() == ["NotQuarantined a1"]
    assert world.forecast("a1").also_lost == ("a0",)
    assert "a0 is cordoned" in world.repairs[0].message


def test_one_spare_is_not_promised_to_two_runs():
    world = World("a0 a1 a2 a3 a4")
    world.pods += [racks.pod(name, index, world.now, run="y") for index, name in enumerate(["a2", "a3"])]
    world.other_workloads = [racks.workload(["a2", "a3"], run="y")]
    for name in ("a1", "a3"):
        world.change(name, metadata={"labels": {GKE + "perform-maintenance": "true"}})
    assert world.settle() == ["Quarantined a1", "PodEvicted a1", "NotQuarantined a3"]


def test_two_bad_nodes_are_swapped_in_turn():
    world = World("a0 a1 a2 a3 a4 a5 a6 a7", "a0 a1 a2 a3 a4 a5", slice_size=6).fail("gpu_fault", "a1", "a2")
    assert world.settle() == ["Quarantined a1"]
    world.workloads = [racks.workload(["a0", "a6", "a2", "a3", "a4", "a5"])]
    assert world.forecast("a2").fate is Fate.SWAP
    assert world.settle() == ["Quarantined a2"]


@pytest.mark.parametrize(("nodes", "done"), [("a0 a1 b0", "Quarantined a1"), ("a0 a1", "NotQuarantined a1")])
def test_a_run_without_kueue_needs_only_a_free_node(nodes, done):
    assert World(nodes, queued=False).fail("gpu_fault", "a1").settle() == [done]


@pytest.mark.parametrize(
    "placed",
    [
        {"domains": [{"values": ["gke-n0-x"], "count": 1}, {"values": ["gke-n1-x"], "count": 1}]},
        {"slices": [{"valuesPerLevel": [{"individual": {"prefix": "gke-n", "suffix": "-x", "roots": ["0", "1"]}}]}]},
        {"slices": [{"valuesPerLevel": [{"universal": name}]} for name in ("gke-n0-x", "gke-n1-x")]},
    ],
)
def test_both_versions_of_kueues_assignment_are_read(placed):
    pods = {"topologyAssignment": {"levels": ["kubernetes.io/hostname"], **placed}}
    assert list(assigned_nodes({"status": {"admission": {"podSetAssignments": [pods]}}})) == ["gke-n0-x", "gke-n1-x"]


# GKE's marks.

MARKS = [
    {"spec": {"taints": [{"key": GKE + "impending-node-termination", "effect": "NoSchedule"}]}},
    {"spec": {"taints": [{"key": GKE + "maintenance-window-started", "effect": "PreferNoSchedule"}]}},
    {"metadata": {"labels": {GKE + "active-node-maintenance": "ONGOING"}}},
    {"metadata": {"labels": {GKE + "scheduled-maintenance-time": str(int(NOW) + 1800)}}},
    {"status": {"conditions": [*racks.ready()["conditions"], {"type": "XidCriticalError", "status": "True"}]}},
]


@pytest.mark.parametrize("mark", MARKS)
def test_a_run_moves_off_a_marked_node_if_it_can_and_the_node_comes_back_with_its_mark_gone(mark):
    has_begun = evidence.is_going_down(mark)
    without_spare = ["Quarantined a1", "PodEvicted a1"] if has_begun else ["NotQuarantined a1"]
    assert World("a0 a1").change("a1", **mark).settle() == without_spare
    world = World().change("a1", **mark)
    assert world.settle() == ["Quarantined a1", "PodEvicted a1"]
    clean = racks.node("a1")
    clean["metadata"]["annotations"] = world.nodes["a1"]["metadata"]["annotations"]
    clean["spec"]["taints"].append(records.TAINT)
    world.nodes["a1"] = clean
    assert world.start("a0 a2").settle() == ["Released a1"]
    assert (clean["spec"], clean["metadata"]["annotations"]) == (racks.node("a1")["spec"], {})


@pytest.mark.parametrize("due", [str(int(NOW) + 7200), str(int(NOW) - 10**6), "soon", "9" * 60])
def test_maintenance_that_is_far_off_moves_nothing(due):
    assert World().change("a1", metadata={"labels": {GKE + "scheduled-maintenance-time": due}}).settle() == []


JSON = st.recursive(
    st.none() | st.floats() | st.text(max_size=5), lambda inner: st.lists(inner, max_size=2), max_leaves=4
)
RECORDS = st.dictionaries(st.sampled_from(["node", "run", "attempt", "pod", "cause", "reason", "by", "at"]), JSON)


@given(st.text() | (JSON | RECORDS | st.lists(RECORDS)).map(json.dumps))
def test_annotations_that_someone_has_edited_do_not_stop_a_repair(text):
    world = World().change("a2", metadata={"annotations": {records.QUARANTINE: text, records.FAILURES: text}})
    assert world.fail("gpu_fault", "a1").settle() == ["Quarantined a1"]
    assert all(map(has_ended, world.pods))


# A swap that Kueue does not make.


def unswapped():
    world = World().kill("a1")
    world.pods[1]["spec"]["nodeName"], world.pods[1]["status"] = None, racks.refused()
    return world


def test_a_run_that_kueue_keeps_on_a_node_that_is_out_is_queued_again_even_once_its_pods_are_gone():
    world = unswapped()
    (workload,) = world.workloads
    assert (world.settle(), workload["spec"]["active"]) == (["AdmissionGivenUp a1"], False)
    world.pods, workload["status"] = [], {}
    assert world.settle(namespaces=("other",)) == []
    assert (world.settle(), workload["spec"]["active"]) == (["Requeued a1"], True)
    assert workload["metadata"]["annotations"] == {}


@pytest.mark.parametrize(
    "change",
    [
        {"status": {"unhealthyNodes": [{"name": "a1"}]}},  # Kueue is at it
        {"status": racks.workload(["a0", "a2"])["status"]},  # it has done it
        {"spec": {"active": False}},  # the user has paused the run
        {"spec": {"active": False}, "status": {"admission": None}},
    ],
)
def test_but_not_one_that_kueue_or_its_user_has_in_hand(change):
    world = unswapped()
    merge(world.workloads[0], change)
    assert world.settle() == []


def test_nor_one_whose_node_is_back():
    assert unswapped().change("a1", status=racks.ready()).settle() == []


def stalled(nodes="a0 a1 a2", waited_s=130, **status):
    """Its pod for the dead node a1 has a successor, which Kueue does not place."""
    world = World(nodes).kill("a1")
    world.pods[1] = racks.gated(world.pods[1])
    world.workloads[0]["status"] |= {"unhealthyNodes": [{"name": "a1"}], **status}
    world.now += waited_s
    return world


FINISHED_STAGE = {"reclaimablePods": [{"name": "data", "count": 1}]}
EVICTED = {"conditions": [{"type": "Evicted", "status": "True", "lastTransitionTime": stamp(NOW)}]}


@pytest.mark.parametrize(
    ("options", "stage", "done"),
    [
        ({"waited_s": 110}, "workload", []),
        ({}, "workload", ["AdmissionGivenUp a1"]),
        (FINISHED_STAGE, "workload", ["AdmissionGivenUp a1"]),
        ({"nodes": "a0 a1"}, "workload", ["NotRequeued a1"]),
        ({"unhealthyNodes": []}, "workload", ["NotRequeued "]),
        (FINISHED_STAGE, "data", ["WorkloadRenewed a1"]),
        ({**FINISHED_STAGE, **EVICTED, "unhealthyNodes": []}, "data", ["WorkloadRenewed "]),
    ],
)
def test_a_swap_that_does_not_happen_is_repaired_where_a_new_admission_helps(options, stage, done):
    world = stalled(**options)
    world.pods[1]["metadata"]["labels"][STAGE] = stage
    assert world.settle() == done
    assert all(event.body["involvedObject"]["name"] for repair in world.repairs for event in repair.events(NOW))


def test_the_workload_of_a_paused_run_is_never_deleted_as_that_would_resume_it():
    world = stalled(**FINISHED_STAGE, **EVICTED)
    world.pods[1]["metadata"]["labels"][STAGE], world.workloads[0]["spec"]["active"] = "data", False
    assert world.settle() == []


def test_a_run_that_trains_is_not_disturbed_for_a_swap():
    world = World("a0 a1 a2 a3").kill("a2", ago_s=900)
    world.workloads[0]["status"]["unhealthyNodes"] = [{"name": "a2"}]
    world.now += 900
    assert world.settle() == []
