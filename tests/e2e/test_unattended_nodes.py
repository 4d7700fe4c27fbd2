"""Maintenance with no spare, and a repaired node's return, on a real cluster. `make e2e` runs these."""

import re
import time

import pytest
from e2e_rig import FAULTS, KUBECONFIG, Run, until

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import name_of
from pilothouse_keeper import records, repairs
from pilothouse_keeper.objects import offered_gpus

pytestmark = [
    pytest.mark.skipif(not (KUBECONFIG and FAULTS), reason="needs a cluster whose nodes it may kill: run `make e2e`"),
    pytest.mark.timeout(7200),
]


def gpu_nodes(site):
    def three():
        names = [name_of(node) for node in site.cluster.items(kinds.NODE) if offered_gpus(node)]
        return names[:3] if len(names) >= 3 else None

    return until(three, "three nodes with GPUs", 120)


def test_a_run_with_no_spare_saves_before_maintenance_and_loses_no_step(site, tmp_path):
    def mark(value):
        for name in targets:
            labels = {"cloud.google.com/scheduled-maintenance-time": value}
            site.cluster.patch(kinds.NODE, name, {"metadata": {"labels": labels}})

    def has_stopped():
        state = run.status()
        steps.append(state["step"] or 0)
        return state["phase"] == "queued" and not run.pods()

    targets, steps = gpu_nodes(site), []
    only_there = f"targetNodes={{{','.join(targets)}}}"
    run = Run(site, "rack", tmp_path, only_there, "training.steps=60", "training.checkpoint.interval=1000")
    node, marked_at = run.until_saved()[0], time.time()
    site.cleanup.callback(mark, None)
    mark(str(int(marked_at) + 60))
    run.until(has_stopped, "the save")
    print(f"maintenance with no spare: saved and stopped {time.time() - marked_at:.0f} s after the mark")
    assert time.time() < marked_at + 60
    assert site.quarantined() - site.quarantined_before == set(targets)

    time.sleep(marked_at + 60 - time.time())
    site.break_node("kill", node)
    site.restore("kill", node)
    until(lambda: node not in site.quarantined(), "the release of the node that was down", 60)
    mark(None)
    cleared_at = time.time()
    print(f"running {run.until_running_without('') - cleared_at:.0f} s after the other marks had gone")
    state = run.until_finished()
    assert (state["succeeded"], state["restarts_counted"]) == (True, 0)
    assert int(re.search(r"successfully loaded checkpoint .* at iteration (\d+)", run.log(0))[1]) >= max(steps) > 5


def test_a_rebooted_node_is_probed_and_released(site):
    name, began = gpu_nodes(site)[0], time.time()
    record = records.Quarantine(cause="gpu_fault", reason="run e2e-", by=records.KEEPER, at=began, boot_id="earlier")
    (write,) = repairs.amend("Quarantined", "", site.node(name), record).writes
    site.cluster.send(write)

    def judged():
        stored = records.quarantine_of(site.node(name))
        return stored if stored.passed or stored.probe_result else None

    assert until(judged, "the probe").probe_result == ""
    print(f"a rebooted node: released after {time.time() - began:.0f} s")
    assert name not in site.quarantined()
    probes = "app.kubernetes.io/component=node-probe"
    until(lambda: not site.cluster.items(kinds.POD, labels=probes, namespace=""), "the probe's pod to leave", 120)
