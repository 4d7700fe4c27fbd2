"""Node faults on a real cluster with JobSet and Kueue. `make e2e` runs these; see docs/develop/testing.md."""

import time

import pytest
from e2e_rig import FAULTS, KUBECONFIG, NAMESPACE, STEPS, Run, Site, launcher, until

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import name_of
from pilothouse_keeper.repairs import Write

pytestmark = [
    pytest.mark.skipif(not (KUBECONFIG and FAULTS), reason="needs a cluster whose nodes it may kill: run `make e2e`"),
    pytest.mark.timeout(7200),
]

ON_THE_SPARE_S = 45
# The node that pod 1 first runs on is the bad one.
GPU_FAULT = """bad=$ARTIFACT_DIR/bad-node
if [[ $RANK == $((WORLD_SIZE - 1)) ]]; then
  [[ -e $bad ]] || echo "$NODE_NAME" >"$bad"
fi
if [[ $LOCAL_RANK == $((GPUS_PER_NODE - 1)) && -e $bad && $(<"$bad") == "$NODE_NAME" ]]; then
  echo "[rank$RANK]: RuntimeError: CUDA error: uncorrectable ECC error encountered"; exit 1
fi"""


@pytest.fixture(scope="module")
def undisturbed_loss(tmp_path_factory):
    site = Site()
    with site.cleanup:
        return Run(site, "calm", tmp_path_factory.mktemp("calm")).final_loss()


@pytest.mark.parametrize("index", [0, 1])
def test_a_run_leaves_a_killed_node(undisturbed_loss, site, tmp_path, index):
    run = Run(site, "kill", tmp_path)
    node, killed_at = run.until_saved()[index], time.time()
    not_ready_at = site.break_node("kill", node)
    running_at = run.until_running_without(node)
    print(f"killed: NotReady after {not_ready_at - killed_at:.0f} s, running {running_at - not_ready_at:.0f} s later")
    assert running_at - not_ready_at <= ON_THE_SPARE_S
    assert run.final_loss() == undisturbed_loss
    assert "PodFreed" in run.events()


def test_a_run_leaves_a_node_with_a_gpu_fault(undisturbed_loss, site, tmp_path):
    run = Run(site, "gpu", tmp_path, script=launcher(GPU_FAULT))
    (node,) = run.until(lambda: site.quarantined() - site.quarantined_before, "a quarantine")
    quarantined_at = time.time()
    running_at, state = run.until_running_without(node), run.status()
    print(f"a GPU fault: running after {running_at - quarantined_at:.0f} s and {state['restarts']} restarts")
    assert run.final_loss() == undisturbed_loss
    assert run.status()["restarts"] <= 2
    assert site.quarantined() - site.quarantined_before == {node}
    assert node not in run.nodes("Succeeded").values()


@pytest.mark.parametrize("index", [0, 1])
def test_a_node_that_was_cut_off_and_comes_back_writes_nothing(undisturbed_loss, site, tmp_path, index):
    run = Run(site, "cut", tmp_path)
    node = run.until_saved()[index]
    not_ready_at = site.break_node("cut", node)
    running_at = run.until_running_without(node)
    print(f"pod {index}'s node cut off: running {running_at - not_ready_at:.0f} s after NotReady")
    site.restore("cut", node)
    assert run.final_loss() == undisturbed_loss
    assert run.overlapping_writers() == []
    site.delete(run.name)
    again = Run(site, run.name, tmp_path, f"training.steps={STEPS + 1}")
    assert again.until_finished()["succeeded"]
    assert f"at iteration {STEPS}" in again.log(0).partition("successfully loaded checkpoint")[2].partition("\n")[0]


def test_a_keeper_that_is_killed_in_mid_repair_completes_it(undisturbed_loss, site, tmp_path):
    run = Run(site, "keeper", tmp_path)
    node = run.until_saved()[1]
    not_ready_at = site.break_node("kill", node)
    time.sleep(max(0, not_ready_at + 19 - time.time()))
    (pod,) = site.keeper_pods()
    site.cluster.send(Write("DELETE", kinds.POD, {"gracePeriodSeconds": 0}, pod["metadata"]["namespace"], name_of(pod)))
    print(f"the keeper killed: running {run.until_running_without(node) - not_ready_at:.0f} s after NotReady")
    assert run.final_loss() == undisturbed_loss


def test_with_no_spare_the_status_is_clear_and_the_run_goes_on_when_the_node_returns(undisturbed_loss, site, tmp_path):
    probe = Run(site, "probe", tmp_path)
    probe.until_running_without("")
    nodes = probe.nodes()
    site.cleanup.close()
    run = Run(site, "alone", tmp_path, f"targetNodes={{{nodes[0]},{nodes[1]}}}")
    node = run.until_saved()[1]
    site.break_node("kill", node)

    def queued_with_advice():
        state = run.status()
        return state if state["phase"] == "queued" and state["advice"] else None

    state = run.until(queued_with_advice, "a clear status")
    print(state["sentence"], state["advice"])
    assert f"no spare to swap for node {node}" in state["sentence"]
    assert "when a node returns" in state["advice"]
    site.restore("kill", node)
    ready_at = time.time()
    print(f"no spare: running {run.until_running_without('') - ready_at:.0f} s after the node's return")
    assert run.final_loss() == undisturbed_loss


@pytest.mark.parametrize(
    ("error", "cause"),
    [("torch.OutOfMemoryError: CUDA out of memory.", "A GPU ran out of memory"), ("MemoryError", "host_out_of_memory")],
)
def test_running_out_of_memory_on_every_node_quarantines_none(site, tmp_path, error, cause):
    run = Run(site, "memory", tmp_path, script=launcher(f'echo "[rank$RANK]: {error}"; exit 1'))
    state = run.until_finished()
    print(state["sentence"])
    assert not state["succeeded"]
    assert cause in state["sentence"]
    assert cause in site.cli("diagnose", run.name).out
    time.sleep(10)
    assert site.quarantined() == site.quarantined_before
    assert "Quarantined" not in run.events()


def test_a_run_saves_and_moves_ahead_of_maintenance(undisturbed_loss, site, tmp_path):
    def mark(value):
        labels = {"cloud.google.com/scheduled-maintenance-time": value}
        site.cluster.patch(kinds.NODE, node, {"metadata": {"labels": labels}})

    run = Run(site, "moves", tmp_path)
    node, marked_at = run.until_saved()[0], time.time()
    site.cleanup.callback(mark, None)
    mark(str(int(marked_at) + 600))
    print(f"maintenance: running {run.until_running_without(node) - marked_at:.0f} s after the mark")
    assert run.final_loss() == undisturbed_loss
    assert run.status()["restarts_counted"] == 0
    mark(None)
    until(lambda: node not in site.quarantined(), "the release", 60)


def test_a_run_leaves_a_node_that_another_pod_of_its_namespace_is_on(undisturbed_loss, site, tmp_path):
    run = Run(site, "shared", tmp_path)
    node = run.until_saved()[1]
    idle = {"name": "idle", "image": "python:3.12-slim", "command": ["sleep", "3600"]}
    spec = {"nodeName": node, "containers": [idle], "tolerations": [{"operator": "Exists"}]}
    site.cluster.send(Write("POST", kinds.POD, {"metadata": {"name": run.name}, "spec": spec}, NAMESPACE))
    site.cleanup.callback(site.cluster.send, Write("DELETE", kinds.POD, {"gracePeriodSeconds": 0}, NAMESPACE, run.name))
    site.cli("nodes", "quarantine", node, "--reason", f"run {run.name}")
    quarantined_at = time.time()
    print(f"a shared node: running {run.until_running_without(node) - quarantined_at:.0f} s after the quarantine")
    assert run.final_loss() == undisturbed_loss
    assert run.status()["restarts_counted"] == 0
