"""captured_states.json is trimmed from the output of JobSet 0.12.0 and Kueue 0.19.2, on fake nodes."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from operate_rig import conditions

from pilothouse.status.snapshot import Snapshot
from pilothouse.status.state import explain
from support import racks

CAPTURED = json.loads(Path(__file__).with_name("captured_states.json").read_text())
EXPECTED = {
    "admitted-running": ("running", None, "Running on 4 nodes."),
    "admitted-running-64": ("running", None, "Running on 64 nodes."),
    "completed": ("succeeded", None, "Completed"),
    "deactivated": ("paused", False, "holds no GPUs"),
    "evicted-pods-ready-timeout": ("queued", None, "not all ready in time; Kueue queues it again at 2026"),
    "failed": ("failed", None, "2 restarts, with no restart left: pod run-node-0-2-4ntrw on a4x-sb0-n10 exited"),
    "failed-fatal-exit-code": ("failed", None, "a restart cannot fix: pod fatal-node-0-1-cxwkz"),
    "job-creation-failed": ("stuck", False, 'Invalid value: "Bad_Name"'),
    "pending-exceeds-capacity": ("blocked", False, "400 nvidia.com/gpu, and flavor a4x can never give more than 288"),
    "pending-no-localqueue": ("blocked", False, "LocalQueue nope does not exist"),
    "pending-quota": ("queued", True, "needs 32 more nvidia.com/gpu"),
    "pending-taint": ("blocked", False, "all 72 nodes have the taint kubernetes.io/arch=arm64:NoSchedule"),
    "pending-topology": ("queued", None, "only 18 of its 20 pods"),
    "preempted": ("queued", True, "Preempted by another workload"),
    "readmitted": ("running", None, "Running on 4 nodes."),
    "restarted": ("running", None, "after 1 restart."),
    "restarted-after-eviction": ("running", None, "after 2 restarts."),
    "slice-not-dividing": ("stuck", False, "never place 1 pod of 3: the slice size 2"),
}
CAUSES = {
    "failed": "container_failed",
    "failed-fatal-exit-code": "container_failed",
    "job-creation-failed": "cannot_start",
    "pending-exceeds-capacity": "cannot_start",
    "pending-no-localqueue": "cannot_start",
    "pending-taint": "cannot_start",
    "slice-not-dividing": "pods_gated",
}


def captured(name, **changes):
    return Snapshot(**copy.deepcopy(CAPTURED[name]) | changes)


def assert_state(state, phase, helps, words):
    assert (state.phase, state.waiting_helps) == (phase, helps), state.sentence
    assert words in state.sentence


@pytest.mark.parametrize("name", CAPTURED)
def test_every_captured_state_is_explained(name):
    state = explain(captured(name))
    assert_state(state, *EXPECTED[name])
    assert state.cause == CAUSES.get(name, "")


def test_the_whole_captures_read_as_the_trimmed_ones(upstream):
    assert {path.parent.name for path in upstream("captures").glob("*/jobset.json")} == set(EXPECTED)
    for name in EXPECTED:
        files = {path.stem: json.loads(path.read_text()) for path in upstream("captures").glob(f"{name}/*.json")}
        lists = {kind: files[kind]["items"] for kind in ("jobs", "pods", "events") if kind in files}
        assert explain(Snapshot(jobset=files["jobset"], workload=files["workload"], **lists)) == explain(captured(name))


def test_restarts_and_preemptions_are_counted_apart():
    state = explain(captured("restarted-after-eviction"))
    assert (state.restarts, state.restarts_counted, state.max_restarts, state.preemptions) == (2, 1, 1, 0)
    assert explain(captured("readmitted")).preemptions == 1


def waiting(message, reason="Pending", **changes):
    snapshot = captured("pending-quota", **changes)
    snapshot.workload["status"]["conditions"] = conditions(QuotaReserved=[False, reason, message])
    return explain(snapshot)


NO_FIT = 'topology "gke" doesn\'t allow to fit any of 4 slice(s). Total nodes: 72; excluded: '
TOO_BIG = (
    "insufficient quota for nvidia.com/gpu in flavor a, previously considered podsets requests (1) + "
    "current podset request (288) > maximum capacity (288)"
)
NO_TEMPLATE = "failed to get claim spec for ResourceClaimTemplate x-channel in podset workload: not found"


@pytest.mark.parametrize(
    ("message", "phase", "helps", "words"),
    [
        ("resource cpu unavailable in ClusterQueue", "blocked", False, "does not cover the resource cpu"),
        ('Flavor "a4x" does not contain the requested level', "blocked", False, "topology level"),
        ("DeviceClass mrdma.google.com is not mapped in DRA configuration", "blocked", False, "class mrdma.google.com"),
        ("failed to assign flavors to pod set data: no TAS flavor assigned", "blocked", False, "stage data"),
        ("ClusterQueue a4x is inactive", "blocked", False, "ClusterQueue a4x is inactive"),
        ("flavor a4 doesn't match node affinity", "blocked", False, "flavor a4 is for other nodes"),
        (NO_TEMPLATE, "queued", True, "x-channel does not exist yet"),
        (TOO_BIG, "blocked", False, "on top of 1 for earlier stages"),
        (TOO_BIG.replace("(1)", "(0)"), "blocked", False, "288 nvidia.com/gpu, and flavor a"),
        (
            f"{TOO_BIG}, insufficient unused quota for nvidia.com/gpu in flavor b, 4 more needed",
            "queued",
            True,
            "4 more",
        ),
        (NO_FIT + "nodeSelector: 72", "blocked", False, "nodeSelector excludes all 72"),
        (NO_FIT + 'resource "nvidia.com/gpu": 70, taint "bad:NoSchedule": 2', "queued", None, "none of its 4 slices"),
        (NO_FIT + 'taint "bad:NoSchedule": 7', "queued", None, "none of its 4 slices"),
        ("a reason from a later Kueue", "queued", None, "a reason from a later Kueue"),
    ],
)
def test_kueues_reasons_say_whether_waiting_helps(message, phase, helps, words):
    assert_state(waiting(message), phase, helps, words)


def test_a_stale_claim_message_does_not_hide_a_mistyped_queue():
    assert_state(waiting(NO_TEMPLATE, "Inadmissible", queue_exists=False), "blocked", False, "LocalQueue a4x")


@given(st.text() | st.sampled_from([TOO_BIG, NO_FIT]).flatmap(lambda head: st.text().map(head.__add__)))
def test_any_message_gives_one_short_line(message):
    sentence = waiting(message).sentence
    assert sentence.endswith(".") and "\n" not in sentence and len(sentence) < 500


def test_an_admission_check_is_named():
    snapshot = captured("pending-quota")
    checks = [{"name": "dws", "state": "Pending", "message": "Waiting for resources"}]
    snapshot.workload["status"] = {"conditions": conditions(QuotaReserved=[True]), "admissionChecks": checks}
    assert_state(explain(snapshot), "queued", True, "dws is Pending Waiting for resources")


@pytest.mark.parametrize(
    ("cause", "words", "phase"),
    [
        ("MaximumExecutionTimeExceeded", "exceeding the maximum execution time", "failed"),
        ("RequeuingLimitExceeded", "exceeding the maximum number of re-queuing retries", "blocked"),
    ],
)
def test_kueues_own_deactivation_is_no_pause(cause, words, phase):
    snapshot = captured("deactivated")
    evicted = [True, f"DeactivatedDueTo{cause}", f"The workload is deactivated due to {words}"]
    snapshot.workload["status"]["conditions"] = conditions(Evicted=evicted)
    assert explain(snapshot).phase == phase


def test_a_resumed_run_is_not_told_that_it_is_deactivated():
    snapshot = captured("deactivated")
    snapshot.workload["spec"]["active"] = True
    assert_state(explain(snapshot), "queued", True, "Waiting in queue a4x for its turn.")


@pytest.mark.parametrize(
    ("reason", "words"), [("SchedulingGated", "Starting"), ("Unschedulable", "cannot be scheduled")]
)
def test_a_pod_that_kueue_has_just_released_is_not_called_unschedulable(reason, words):
    snapshot = captured("slice-not-dividing")
    snapshot.pods[0]["spec"] = {}
    snapshot.pods[0]["status"]["conditions"] = conditions(PodScheduled=[False, reason, "no"])
    assert words in explain(snapshot).sentence


def test_a_sidecar_that_does_not_start_is_named():
    snapshot = captured("slice-not-dividing")
    snapshot.pods[0]["spec"] = {}
    snapshot.pods[0]["status"] = racks.without_sidecar(3)
    assert_state(explain(snapshot), "starting", None, "cannot start the sidecar tcpxo-daemon")


def test_a_missing_pvc_will_not_pass():
    snapshot = captured("slice-not-dividing")
    message = '0/4 nodes are available: persistentvolumeclaim "shared" not found. not found'
    snapshot.pods[0]["status"]["conditions"] = conditions(PodScheduled=[False, "Unschedulable", message])
    assert_state(explain(snapshot), "stuck", False, "cannot mount a volume")


def test_an_evicted_pod_is_named_as_the_reason_for_a_restart_and_its_peers_are_not():
    stopped = {"containerStatuses": [{"name": "workload", "state": {"terminated": {"exitCode": 143}}}]}
    peer, evicted = (racks.pod(f"k{index}", index, 0) for index in (0, 1))
    peer["status"] = {"phase": "Failed", **stopped}
    evicted["status"] = peer["status"] | {"conditions": conditions(DisruptionTarget=[True]), "message": "drained"}
    state = explain(captured("admitted-running", pods=[peer, evicted]))
    assert (state.phase, state.cause) == ("restarting", "interrupted")
    assert "on k1" in state.sentence and "drained" in state.sentence


def test_an_old_attempts_job_means_a_restart_is_under_way():
    snapshot = captured("restarted")
    snapshot.jobset["status"]["restarts"] = 2
    assert_state(explain(snapshot), "restarting", True, "Restart 2")


def test_a_run_that_lost_a_node_and_has_no_spare_says_which_and_what_brings_it_back():
    snapshot = captured("pending-topology")
    said = "Workload was evicted as there was no replacement for unhealthy node(s): gke-7"
    snapshot.workload["status"]["conditions"] += conditions(Evicted=[True, "NodeFailures", said])
    state = explain(snapshot)
    assert_state(state, "queued", None, "Evicted, with no spare to swap for node gke-7, and waiting again in queue")
    assert "when a node returns" in state.advice
