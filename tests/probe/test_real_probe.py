"""The probe on local pods, with real ranks on gloo. Their clock is simulated: see faulty/sitecustomize.py."""

import json
import signal
import socket
from pathlib import Path

import pytest

from pilothouse.values.recipes import request_for
from pilothouse_pod.records import exit_codes
from support.commands import cli
from support.launchers import Recorder, run_request, run_script

# It binds torchrun's port as plainly as a user's launcher might.
TRAINS = """[[ $JOB_COMPLETION_INDEX != 0 ]] || python3 -c "import socket; socket.socket().bind(('127.0.0.1', $MASTER_PORT))" || exit 42
step 1"""  # noqa: E501
# In a millisecond: a product of 128 x 128 matrices, a copy of 256 KiB, or a gather of 2 MiB among 4 or 8 ranks.
MATMUL_TFLOPS = 2 * 128**3 / 1e9
HEALTHY = {
    "matmul": MATMUL_TFLOPS,
    "sustained": MATMUL_TFLOPS,
    "memory": 2 * 2**18 / 1e6,
    "inside": 2**21 * (3 / 4) / 1e6,
    "nvlink": 2**21 * (7 / 8) / 1e6,
    "network": 2**21 * (7 / 8) / 1e6,
}


def faults(text, **values):
    folder = str(Path(__file__).with_name("faulty"))
    return {"workload.envs": [{"name": "FAULTS", "value": text}, {"name": "PYTHONPATH", "value": folder}], **values}


def one_rank_each(pods):
    return {"workload.gpus": pods, "workload.gpusPerNode": 1}


def verdicts(out):
    return {node["name"]: node for node in cli("report", out, "--json").json["probe"]["nodes"]}


def test_healthy_nodes_pass_with_a_burn_in_over_both_links(tmp_path):
    request = request_for("probe", "a4x").with_values(faults("", **{"probe.burnIn": 1}))
    done = run_request(request, tmp_path)
    assert done.outcome.succeeded and not done.leftovers
    nodes = verdicts(tmp_path).values()
    assert [node["verdict"] for node in nodes] == ["pass"] * 2
    for node in nodes:
        assert node["figures"] == pytest.approx(HEALTHY, rel=1e-3)
    assert "2 of 2 nodes passed" in (summary := (tmp_path / "summary.md").read_text()) and "on CPUs" in summary
    assert done.record("start.json", 1)["checks"]["probe"]["network"] > 0


class Killer(Recorder):
    def output(self, pod, lines):
        super().output(pod, lines)
        if b"the node test, round 1" in lines:
            self.pods[1].process.send_signal(signal.SIGKILL)


def test_a_slow_a_frozen_a_wrong_and_a_killed_node_are_results_and_the_rest_are_tested(tmp_path):
    values = faults("local-0=frozen local-1=waiting local-3=slow local-5=wrong", **one_rank_each(7))
    values["probe.timeout"] = 60
    done = run_request(request_for("probe", "local").with_values(values), tmp_path, Killer())
    assert not done.outcome.succeeded and done.exit_codes[0] == exit_codes.FATAL and not done.leftovers
    nodes = verdicts(tmp_path)
    failed = {name: node["evidence"] for name, node in nodes.items() if node["verdict"] != "pass"}
    assert [name for name, node in nodes.items() if node["verdict"] == "fail"] == list(failed)
    assert list(failed) == ["local-0", "local-1", "local-3", "local-5"]
    for evidence, words in zip(failed.values(), ("did not end in 60 s", "vanished", "Matmul", "product"), strict=True):
        assert words in evidence
    assert [name for name, node in nodes.items() if node["slow"]] == ["local-3"]
    assert nodes["local-3"]["figures"]["matmul"] == pytest.approx(MATMUL_TFLOPS / 10, rel=1e-3)


def train(tmp_path, text, **values):
    settings = {"training.mode": "train", "checks.probe": True, **one_rank_each(2), **values}
    return run_script(TRAINS, tmp_path, faults(text, **settings))


def test_a_node_that_crashes_ends_the_attempt_and_its_own_pod_names_it(tmp_path):
    done = train(tmp_path, "local-1=crashed", **{"workload.max_workload_restarts": 0})
    assert done.exit_codes == [exit_codes.FAULT] * 2
    failure = done.record("exit.json", 1)["failure"]
    assert (failure["cause"], failure["pod"], failure["node"]) == ("probe_failed", done.watcher.pods[1].name, "local-1")
    assert "died with status -11" in failure["evidence"] and "iteration" not in done.log(1)


@pytest.mark.thorough
def test_a_slow_node_costs_one_uncounted_restart_and_then_the_run_goes_on_with_it(tmp_path):
    values = {"workload.max_workload_restarts": 0, "resilience.maxAttemptsWithoutProgress": 1}
    done = train(tmp_path, "local-0=slow", **values)
    assert done.outcome.succeeded and done.exit_codes == [exit_codes.INTERRUPTED] * 2 + [0, 0]
    assert done.record("exit.json", 1, 0)["failure"]["cause"] == "node_slow"
    (event,) = cli("report", tmp_path, "--json").json["events"]
    assert event["kind"] == "slow_node" and "local-0" in event["text"]


def test_a_probe_that_cannot_run_passes_with_a_warning(tmp_path):
    done = train(tmp_path, "local-0=no-torch local-1=no-torch")
    assert done.outcome.succeeded and len(done.attempts) == 1
    assert "warning: probe: Most nodes could not take part" in done.log() and "torch" in done.log()
    assert json.loads((done.attempts[0][0] / "files/probe.json").read_text())["trials"] == []


@pytest.mark.parametrize(("engine", "succeeds"), [("custom", True), ("probe", False)])
def test_a_port_in_use_stops_only_a_run_that_has_nothing_else_to_do(tmp_path, engine, succeeds):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        values = {"checks.probe": True, "training.engine": engine, "network.masterPort": taken.getsockname()[1]}
        done = run_script("step 1", tmp_path, values, pods=1)
    assert done.outcome.succeeded == succeeds and "probe could not run" in done.log()
