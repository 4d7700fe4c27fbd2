"""`pilothouse tune`: on a real API server with made-up results, and under real torchrun."""

import time

import pytest
import yaml
from matrix_cluster import interrupt, publish, upload

from pilothouse.clients.request import Request
from pilothouse.planning.cost.step_cost import step_cost
from pilothouse.planning.search.suggestions import effect_of
from pilothouse.sweeps.trial_values import changed, recipe_text, trial_values
from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import given_values, render
from pilothouse_pod.records.artifact_format import Exit, Failure, Start
from support.commands import cli

TOKEN = "hf_" + "x" * 34
LONG_RUN = [
    *("training.mode=train", "training.tokens=2T", "training.warmupSteps=2000", "training.data.allowMock=true"),
    *(
        "training.checkpoint.interval=500",
        "training.checkpoint.keep=4",
        "training.wandb.project=real",
        "workload.wandbKeySecret=wandb",
    ),
    *("resilience.onLossSpike=rollback", "artifacts.bucket=runs", f"workload.hfToken={TOKEN}"),
]


def run_out_of_memory(bucket, run):
    at = time.time()
    failure = Failure(cause="gpu_out_of_memory", kind="fatal", summary="A GPU ran out of memory.", at=at + 60)
    start = Start(pod="pod", node="node", stage="workload", index=0, started_at=at, run=run)
    upload(bucket, start, Exit(outcome="failed", code=1, finished_at=at + 60, failure=failure))


@pytest.mark.thorough
def test_trials_of_a_long_run_learn_from_running_out_of_memory_and_go_on_after_an_interruption(cluster, bucket):
    words = ["tune", "llama3-70b-fp8mx", *cluster.options, "--json", "--skip-checks", "--set", ",".join(LONG_RUN)]
    seen = []

    def train(names):
        for name in names:
            seen.append(run := cluster.resolved(name))
            if len(seen) == 2:
                run_out_of_memory(bucket, run)
            else:  # a cluster on which the starting layout is half as fast as the model says
                publish(bucket, run, range(1, 21), 1000 * step_cost(run, run.model).total_s * (1 + (len(seen) == 1)))
            cluster.end(name, "Failed" if len(seen) == 2 else "Completed")

    cluster.on_wait = lambda names: train(names) if len(seen) < 2 else interrupt(names)
    first = cli(*words, "--trials", 4)
    assert first.code == 130, first.err
    assert [trial["status"] for trial in first.json["trials"]] == ["passed", "out of memory"]
    assert "pilothouse matrix stop tune-llama3-70b-fp8mx --out" in first.err

    cluster.on_wait = train
    second = cli(*words, "--trials", 4)
    trials, best = second.json["trials"], second.json["best"]
    assert (second.code, len(cluster.uids), cluster.leftovers()) == (0, 4, [])
    assert [(trial["start"], trial["reused"]) for trial in trials] == [
        (True, True),
        (False, True),
        *[(False, False)] * 2,
    ]
    assert trials[2]["expected_tokens_per_s_per_gpu"] < 0.7 * trials[2]["tokens_per_s_per_gpu"]
    assert best["tokens_per_s_per_gpu"] == max(trial["tokens_per_s_per_gpu"] or 0 for trial in trials)
    assert best["speedup"] > 1.5
    whole = second.json["forecast"]
    assert (whole["basis"], whole["tokens_per_s_per_gpu"]) == ("measured", round(best["tokens_per_s_per_gpu"], 1))
    assert whole["days_low"] < whole["train_time_s"] / 86400 < whole["days"] < whole["days_high"]

    def reserved(trial):
        flags = [word for item in trial["set"] for word in ("--set", item)]
        return cli("plan", "llama3-70b-fp8mx", "--json", *flags).json["memory"]["reserved_bytes"]

    assert reserved(trials[3]) < reserved(trials[1]) or reserved(trials[3]) <= reserved(trials[0])
    assert {(run.global_batch_size, run.precision, run.steps, run.checkpoint.folder) for run in seen} == {
        (2048, "fp8_mx", 20, "")
    }
    assert not any(run.wandb.project for run in seen)

    assert not any(TOKEN in path.read_text() for path in cluster.out.rglob("*") if path.is_file())
    assert "workload.hfToken" in second.err
    winner = render(request_for(best["recipe"]).with_set(f"workload.hfToken={TOKEN}")).run
    assert (winner.mode, winner.tokens, winner.checkpoint.interval) == ("train", 2 * 10**12, 500)
    assert effect_of(winner) == effect_of(seen[[trial["name"] for trial in trials].index(best["name"])])

    spent = cli(*words, "--trials", 9, "--gpu-hours", second.json["gpu_hours"] * 1.01)
    assert (spent.code, len(spent.json["trials"]), len(cluster.uids)) == (0, 4, 4)
    assert "exceed the budget" in spent.json["stopped"]


@pytest.mark.slow
@pytest.mark.thorough
def test_it_tunes_the_smoke_engine_on_this_machine_and_the_recipe_is_that_run(tmp_path):
    words = ["tune", "smoke", "--platform", "local", "--gpus", 1, "--trials", 2, "--trial-steps", 12, "--out", tmp_path]
    result = cli(*words, "--json")
    assert result.code == 0, result.err
    start, other = result.json["trials"]
    assert start["batch"]["micro"] != other["batch"]["micro"] and start["batch"]["global"] == other["batch"]["global"]
    assert cli("report", other["artifacts"], "--json").json["tokens_per_s_per_gpu"] == other["tokens_per_s_per_gpu"]
    assert cli("plan", result.json["best"]["recipe"], "--json").json["batch"] == result.json["best"]["batch"]
    again = cli(*words)
    assert again.err.count("from an earlier command") == 2 and "fastest" in again.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "add --bucket"),
        (["--bucket", "runs", "--gpus", 100], "own layout, which is not valid"),
        (["--bucket", "runs", "--gpu-hours", "nan"], "give a number above 0"),
        (["--set", "training.engine=custom,workload_launcher=train"], "pilothouse matrix"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_anything_starts(words, message, tmp_path):
    result = cli("tune", "--out", tmp_path / "out", *words)
    assert (result.code, message in result.err, [*tmp_path.iterdir()]) == (2, True, [])


def test_a_trial_of_a_moe_run_keeps_its_routing_and_tuning_and_loses_its_length():
    words = ["train.train_iters=9000", "scheduler.lr_warmup_iters=500", "checkpoint.save=/artifacts/c", "rng.seed=3"]
    request = request_for("qwen3-30b-a3b-fp8mx").with_values({"workload.arguments": words})
    request = request.with_set("training.mode=train,training.data.allowMock=true,artifacts.bucket=runs")
    long = render(request).run
    trial = render(Request(name="trial").with_values(trial_values(given_values(request), long, 15))).run
    assert (effect_of(trial), trial.steps, trial.checkpoint.folder) == (effect_of(long), 15, "")
    assert trial.arguments == ("model.moe_router_force_load_balancing=false", "rng.seed=3")


def test_a_recipe_keeps_text_as_text_and_holds_no_secret(tmp_path):
    plain = {"A": "1e5", "B": "y", "C": "010", "D": "two\nlines: {é}"}
    envs = [{"name": name, "value": value} for name, value in (plain | {"MY_API_KEY": "open-sesame"}).items()]
    given = {"workload": {"envs": envs, "arguments": ["logger.password=open-barley"]}, "training": {"steps": 7}}
    text, left_out = recipe_text(given, {"training.steps": None, "workload.gpus": 8}, "A heading")
    assert "open-" not in text and left_out == ["MY_API_KEY", "one that is now marked [redacted]"]
    (path := tmp_path / "best.yaml").write_text(text)
    read = given_values(request_for(str(path)))
    assert {entry["name"]: entry["value"] for entry in read["workload"]["envs"]} == plain
    assert (read["workload"]["gpus"], yaml.safe_load(text)["training"]) == (8, {})


def test_removing_a_key_that_is_not_there_adds_nothing():
    assert changed({"a": {"b": 1}}, {"c.d": None, "a.b": None, "e.f": 2}) == {"a": {}, "e": {"f": 2}}


@pytest.mark.parametrize("recipe", ["own-finetune", "own-pretrain"])
def test_trials_of_ones_own_work_share_its_prepared_data_and_export_nothing(recipe):
    request = request_for(recipe).with_set("artifacts.bucket=runs,training.parallelism.tp=2")
    long = render(request).run
    trial = render(Request(name="trial").with_values(trial_values(given_values(request), long, 20))).run
    assert (trial.finetune, trial.data.own, effect_of(trial)) == (long.finetune, long.data.own, effect_of(long))
    assert [stage.name for stage in trial.stages] == [stage.name for stage in long.stages if stage.name != "export"]
