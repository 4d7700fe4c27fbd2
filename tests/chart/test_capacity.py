"""Reservations, Spot and flex-start."""

import queue
import time
from dataclasses import replace

import pytest

from pilothouse_pod.node import lease
from pilothouse_pod.spec.run import Capacity
from support.commands import chart, refusal
from support.pods import pod_of

GKE = "cloud.google.com/"
ON_A4 = {"recipe": "llama3-70b-bf16", "platform": "a4"}
TRAIN = ("training.mode=train", "training.data.allowMock=true", "training.steps=100000", "artifacts.bucket=logs")


@pytest.mark.parametrize(
    ("setting", "selector", "taints"),
    [
        ("capacity.type=null", {}, []),
        ("capacity.reservation=my-block", {"reservation-name": "my-block"}, ["reservation-name"]),
        ("capacity.type=spot", {"gke-spot": "true"}, ["gke-spot", "gke-provisioning"]),
        ("capacity.type=flex-start", {"gke-flex-start": "true"}, ["gke-flex-start", "gke-queued"]),
    ],
)
def test_each_type_selects_and_tolerates_its_nodes(setting, selector, taints):
    rendered = chart(setting, "queue=a4", **ON_A4)
    spec = rendered.pod["spec"]
    assert spec["nodeSelector"] == {GKE + k: v for k, v in {"gke-accelerator": "nvidia-b200", **selector}.items()}
    assert [entry["key"] for entry in spec["tolerations"]] == ["nvidia.com/gpu", *(GKE + key for key in taints)]
    assert bool(rendered.run.topology) == ("flex-start" not in setting)


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ("platform=a4x capacity.type=spot", "Google offers a4x only by reservation"),
        ("platform=a4x-max capacity.type=flex-start", "only by reservation"),
        ("capacity.type=spot capacity.reservation=r", "cannot draw on capacity.reservation=r"),
        ("capacity.type=reservation", "needs capacity.reservation"),
        ("capacity.reservation=projects/p/reservations/r", "without its project or block"),
        ("capacity.type=spot dwsSettings.maxRunDurationSeconds=9000", "asks for flex-start"),
        ("capacity.lease=2h", "set capacity.type=flex-start"),
        ("capacity.type=flex-start capacity.lease=8d", "more than GKE's 604800"),
        ("capacity.type=flex-start dwsSettings.maxRunDurationSeconds=9000", "there is no queue"),
        ("queue=q capacity.lease=2h dwsSettings.maxRunDurationSeconds=9000", "both give the lease"),
        (r"capacity.type=spot nodeSelector.cloud\.google\.com/gke-spot=false", "capacity sets it to true"),
    ],
)
def test_what_gke_does_not_offer_is_refused(sets, message):
    assert message in refusal("training.engine=custom,workload_launcher=ls", "platform=a4", *sets.split())


def test_spot_saves_more_often_and_promises_no_last_save():
    usual, spot = chart(*TRAIN, **ON_A4).run, chart(*TRAIN, "capacity.type=spot", **ON_A4).run
    assert spot.checkpoint.interval < usual.checkpoint.interval / 3
    assert "no save is promised" in " ".join(spot.notices)


@pytest.mark.parametrize(
    ("setting", "lease_s"),
    [("capacity.lease=null", 604800), ("capacity.lease=6h", 21600), ("dwsSettings.maxRunDurationSeconds=9000", 9000)],
)
def test_a_flex_start_run_stops_in_time_to_save(setting, lease_s):
    run = chart(*TRAIN, "queue=a4", "capacity.type=flex-start", setting, **ON_A4).run
    assert run.capacity.stop_at_uptime_s + run.resilience.grace_s + 600 == lease_s


def test_a_run_that_saves_nothing_uses_all_of_its_lease():
    assert lease.seconds_until_stop(chart("capacity.type=flex-start", **ON_A4).run, uptime_s=100) is None


def test_the_stop_comes_by_the_nodes_uptime_and_a_later_attempt_trains_on():
    at_s = time.clock_gettime(time.CLOCK_BOOTTIME) + 0.2
    run, heard = replace(pod_of().run, capacity=Capacity(type="flex-start", stop_at_uptime_s=at_s)), queue.Queue()
    lease.watch(run, lambda text: None, lambda: heard.put(time.clock_gettime(time.CLOCK_BOOTTIME)))
    assert lease.seconds_until_stop(run, heard.get(timeout=30)) is None
    assert lease.seconds_until_stop(run, at_s - 60) == pytest.approx(60)
