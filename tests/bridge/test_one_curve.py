"""TensorBoard, W&B and profiles on the real Megatron-Bridge, against the losses in its log."""

import gzip
import itertools
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from real_bridge import installed, python_path
from tiny_runs import losses, train, write_inputs

from pilothouse import api
from pilothouse.rehearsal import made_up
from pilothouse.report.build import report_for
from support.saved_tensors import tensors
from support.trackers import KEY, LIBRARIES, Wandb, tensorboard

pytestmark = pytest.mark.thorough
SECRET = "hf_" + "aB3" * 12
# The trainer waits before step 3 for a request, and its first attempt dies before step 8, three steps after a save.
PATCH = """
import os, pathlib, signal, time
from megatron.bridge.training import train

handle = train.handle_profiling_step
work, scratch = (pathlib.Path(os.environ[name]) for name in ("PILOTHOUSE_TEST_FIXTURES", "PILOTHOUSE_SCRATCH_DIR"))

def before_step(config, done, *more):
    if os.environ["PILOTHOUSE_RESTART_ATTEMPT"] == "0":
        if done == 2:
            (work / "ready").touch()
            while not (work / "asked").exists():
                time.sleep(0.05)
        if done == 7:
            while (scratch / "profile/0/request").exists():
                time.sleep(0.05)
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
    return handle(config, done, *more)

train.handle_profiling_step = before_step
"""
PLUGIN = f"""
import wandb
from megatron.bridge.training.callbacks import Callback

class Logs(Callback):
    def on_train_step_end(self, context):
        step = context.state.train_state.step + 1
        wandb.log({{"twice": 2 * step, "word": "no number"}}, step=step)
        context.state.tensorboard_logger.add_scalars("pair", {{"left": step}}, step)
        print("a plugin says", "{SECRET[:9]}" + "{SECRET[9:]}")

callbacks = [Logs()]
"""


def steps_in(trace):
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert any(each["name"] == "aten::embedding" for each in events)
    return sorted(int(each["name"].split()[1]) for each in events if each["name"].startswith("step "))


def training_of(work, **more):
    training = {"steps": 12, "learningRate": 3e-3, "schedule": "constant", "warmupSteps": 0, "weights": "random"}
    data = {"raw": [str(work / "text.jsonl")], "tokenizer": str(work / "tokenizer")}
    return training | {"data": data, "checkpoint": {"interval": 4, "async": False}, "export": {"enabled": False}} | more


def values_of(work, server, **more):
    env = {"PYTHONPATH": os.pathsep.join([python_path(), LIBRARIES]), "PILOTHOUSE_TEST_FIXTURES": str(work)}
    env |= server.env(work / "home") | more
    return {"workload.envs": [{"name": name, "value": value} for name, value in env.items()]}


def ask_twice(work):
    while not (work / "ready").exists():
        time.sleep(0.05)
    with ThreadPoolExecutor(2) as pool:
        asked = [pool.submit(api.profile, work / "run", steps=2) for _ in range(2)]
        while not any(each.done() for each in asked):
            time.sleep(0.05)
        (work / "asked").touch()
        return {trace.state: trace for each in asked for trace in each.result()}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("curve"))


@pytest.fixture(scope="module")
def restarted(work):
    (work / "patch.py").write_text(PATCH)
    training = training_of(work, tensorboard=True, wandb={"project": "p"}, validation={"interval": 6, "batches": 1})
    training |= {"profile": {"pytorch": True, "startStep": 8, "endStep": 10}, "plugin": PLUGIN}
    with Wandb() as server, ThreadPoolExecutor(1) as pool:
        values = values_of(work, server, PILOTHOUSE_TEST_PATCH=str(work / "patch.py"))
        values |= {"workload.max_workload_restarts": 1, "checks.checkpoints": False}
        asked = pool.submit(ask_twice, work)
        try:
            run = train(
                work / "run", work / "dense", training, f"profiling.memory_snapshot_path={SECRET}", values=values
            )
        finally:
            (work / "ready").touch()
    return run, server, asked.result()


def test_tensorboard_has_each_step_once(restarted):
    run, _, _ = restarted
    assert run.outcome.restarts == 1 and not run.leftovers
    board = tensorboard(run.out / "tensorboard")
    shown = board["."]
    assert [step for step, _ in shown["lm loss"]] == list(range(1, 13))
    assert board["samples"]["lm loss vs samples"] == [[4 * step, loss] for step, loss in shown["lm loss"]]
    assert dict(board["pair_left"]["pair"])[12] == 12
    assert dict(shown["lm loss"]) == pytest.approx(losses(run), rel=1e-5)
    assert dict(shown["lm loss validation"]) == pytest.approx(report_for(str(run.out)).validation_loss, rel=1e-5)


def test_wandb_has_one_run_with_the_steps_of_both_attempts(restarted):
    run, server, _ = restarted
    logged = server.series("lm loss")
    assert dict(logged) == pytest.approx(losses(run), rel=1e-5)
    # A row goes twice if the kill comes between it and the summary.
    assert [step for step, _ in itertools.groupby(step for step, _ in logged)] == [*range(1, 8), *range(5, 13)]
    assert dict(server.series("lm loss validation")).keys() == {6, 12}
    (only,) = server.runs.values()
    assert (only["displayName"], only["exits"][-1]) == ("tiny", 0) and "memory_snapshot_path" in only["config"]


def test_wandb_has_the_log_the_checkpoints_and_a_plugins_own_call(restarted):
    run, server, _ = restarted
    output = "\n".join(*(each["output"] for each in server.runs.values()))
    assert {int(step) for step in re.findall(r"iteration +(\d+)/", output)} >= set(range(5, 13))
    assert "a plugin says [redacted]" in output
    saves = {name["alias"]: json.loads(each["metadata"]) for each in server.artifacts for name in each["aliases"]}
    assert saves["iter_0000012"] == {"iteration": 12, "location": str(run.out / "checkpoints/iter_0000012")}
    assert dict(server.series("twice")) == {step: 2 * step for step in range(1, 13)}


def test_both_have_each_validation_set(restarted):
    run, server, _ = restarted
    ((name, expected),) = report_for(str(run.out)).validation_sets.items()
    tag = f"validation/{name.lstrip('/')}"
    for logged in (tensorboard(run.out / "tensorboard")["."][tag], server.series(tag)):
        assert dict(logged) == pytest.approx(expected, rel=1e-5)


def test_no_secret_reaches_wandb_or_the_artifacts(restarted):
    run, server, _ = restarted
    files = [path for path in run.out.rglob("*") if path.is_file() and "checkpoints" not in path.parts]
    everything = b"".join([server.received, *(path.read_bytes() for path in files)])
    assert KEY.encode() not in everything and SECRET.encode() not in everything


def test_a_live_run_is_traced_for_one_of_two_requests(restarted):
    run, _, traces = restarted
    assert traces.keys() == {"written", "busy"}
    written = traces["written"]
    assert written.location == str(run.out / "profiles/steps-3-4/rank-0.json.gz")
    assert steps_in(run.out / written.location) == [written.first_step, written.last_step] == [3, 4]


def test_the_window_of_a_resumed_run_counts_from_its_start(restarted):
    run, _, _ = restarted
    assert steps_in(run.attempts[-1][0] / "files/torch_profile/rank-0.json.gz") == [9, 10]
    steps = report_for(str(run.out)).steps
    assert [step for step, seconds in zip(steps.numbers, steps.seconds, strict=True) if not seconds] == [
        3,
        4,
        9,
        10,
        11,
    ]


def test_traces_leave_the_weights_alone_and_an_outage_leaves_the_run_alone(work, restarted):
    training = training_of(work, wandb={"project": "p"}, validation={"interval": 6, "batches": 1})
    with Wandb() as server:
        server.fault = "hang"
        plain = train(work / "plain", work / "dense", training, values=values_of(work, server))
    assert server.turned_away and not plain.leftovers
    assert losses(plain) == losses(restarted[0])
    ours, theirs = (tensors(work / name / "checkpoints/iter_0000012") for name in ("plain", "run"))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def test_a_programme_is_one_curve_and_a_side_branch_another(work):
    phases = [
        {"name": "main", "training": {"steps": 4}},
        {"name": "side", "training": {"steps": 2}},
        {"name": "tune", "from": "main", "inherit": "weights", "training": {"steps": 3}, "workload": {"gpus": 2}},
    ]
    training = training_of(work, steps=None, tensorboard=True, wandb={"project": "p"})
    with Wandb() as server:
        values = values_of(work, server) | {"phases": phases, "checks.checkpoints": False}
        run = train(work / "programme", work / "dense", training, values=values)
    expected, shown = losses(run), tensorboard(run.out / "tensorboard")
    assert list(expected) == list(range(1, 8)) and dict(shown["."]["lm loss"]) == pytest.approx(expected, rel=1e-5)
    assert [step for step, _ in shown["branch-side"]["lm loss"]] == [5, 6]
    assert [samples for samples, _ in shown["samples-main"]["lm loss vs samples"]] == [4, 8, 12, 16]
    logged = {
        each["displayName"]: [(row["step"], row["lm loss"]) for row in each["history"] if "lm loss" in row]
        for each in server.runs.values()
    }
    assert logged == {"tiny": list(map(tuple, shown["."]["lm loss"])), "tiny-side": logged["tiny-side"]}
    assert [step for step, _ in logged["tiny-side"]] == [5, 6]


def test_preference_tuning_on_the_newer_bridge_is_logged_and_profiled(work):
    installed("newer-bridge")
    (work / "pairs.jsonl").write_text("\n".join(map(json.dumps, made_up.pairs())))
    training = {"task": "dpo", "steps": 3, "sequenceLength": 256, "export": {"enabled": False}}
    training |= {"data": {"chat": [str(work / "pairs.jsonl")], "heldOut": 0}, "wandb": {"project": "p"}}
    training |= {"tensorboard": True, "profile": {"pytorch": True, "startStep": 1}}
    with Wandb() as server:
        values = values_of(work, server, PYTHONPATH=LIBRARIES.split(os.pathsep)[0]) | {"checks.checkpoints": False}
        run = train(work / "dpo", work / "dense", training, values=values)
    assert report_for(str(run.out)).history.versions["megatron-bridge"] == "0.8.0"
    for logged in (tensorboard(run.out / "tensorboard")["."]["dpo loss"], server.series("dpo loss")):
        assert dict(logged) == pytest.approx(losses(run), rel=1e-5) and len(logged) == 3
    assert steps_in(run.attempts[-1][0] / "files/torch_profile/rank-0.json.gz") == [2]
    assert [json.loads(each["metadata"])["iteration"] for each in server.artifacts] == [3]
