"""With no Python at the install, Helm refuses what is simple to state, and the first pod the rest."""

import base64
import dataclasses
import json
import random

import pytest

from pilothouse.clients import helm
from pilothouse.clients.request import Target
from pilothouse.errors import InputError
from pilothouse.values import rendering
from pilothouse.values.recipes import request_for
from pilothouse_pod.records import jsonform
from support.commands import chart, cli, refusal

TRAIN = "training.mode=train artifacts.bucket=logs"


@pytest.mark.parametrize(
    ("sets", "named"),
    [
        ("training.stepz=5", "training.stepz"),
        ("training.steps=many", "training.steps"),
        ("workload.gpus=130", "workload.gpus=130"),
        ("training.parallelism.tp=3", "tp=3"),
        ("workload.arguments={model.tensor_model_parallel_size=3}", "tp=3"),
        ("training.globalBatchSize=100", "training.globalBatchSize"),
        ("training.mode=train training.data.allowMock=true", "training.checkpoint.folder"),
        (f"{TRAIN} training.data.paths={{/data/c4}}", "/data/c4"),
        (TRAIN, "training.data.allowMock"),
        ("workload.arguments={-wdk,0123456789abcdef}", "workload.wandbKeySecret$"),
        ("workload.arguments={--hf_token=0123456789abcdef}", "workload.hfTokenSecret$"),
    ],
)
def test_helm_alone_refuses_the_schema_sizes_missing_storage_and_mock_data(sets, named):
    with pytest.raises(InputError, match=named):
        helm.template(request_for(None).with_set(*sets.split()))


@pytest.mark.parametrize("launcher", [None, "python mine.py"])
def test_a_layout_that_fails_with_the_users_own_launcher_suggests_the_custom_engine(launcher):
    with pytest.raises(InputError, match="gpus=8") as refused:
        helm.template(request_for(None).with_values({"workload.gpus": 8, "workload_launcher": launcher}))
    assert ("training.engine=custom" in str(refused.value)) == bool(launcher)


@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_what_helm_lets_through_ends_the_first_pod_with_no_restart(task, tmp_path, monkeypatch):
    sets = ["training.mode=train", f"training.task={task}", "training.weightDecay=0.1", "workload.gpus=1"]
    assert "training.weightDecay" in refusal(*sets, recipe="smoke", platform="local", values={"artifacts.folder": "/a"})
    monkeypatch.setattr(rendering, "_require_accepted", lambda runs: None)  # as if by plain Helm

    result = cli("run", "smoke", "--platform=local", f"--out={tmp_path}", *(f"--set={each}" for each in sets))

    (end,) = (json.loads(path.read_text()) for path in tmp_path.rglob("exit.json"))
    assert (result.code, end["code"], end["failure"]["cause"]) == (1, 42, "bad_configuration")
    assert "training.weightDecay" in end["failure"]["summary"]
    assert not (tmp_path / "values.yaml").exists()


@pytest.mark.parametrize("word", ["~checkpoint.save", "~checkpoint.load", "~model.pipeline_model_parallel_layout"])
def test_an_argument_without_a_value_changes_no_setting(word):
    sets = ["training.model=deepseek_v3", "artifacts.bucket=logs", "training.checkpoint.loadFrom=/artifacts/other"]
    plain, given = chart(*sets).run, chart(*sets, values={"workload.arguments": [word]}).run
    assert (given.checkpoint, given.layout) == (plain.checkpoint, plain.layout)


@pytest.mark.parametrize("extra", ['"kv_lora_rank": 16', f'"deep": {"[" * 5000}{"]" * 5000}'], ids=["latent", "deep"])
def test_an_odd_config_is_refused_without_a_traceback(extra):
    config = '{"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 4, '
    config += f'"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 256, {extra}}}'
    assert "training.modelConfig" in refusal("training.parallelism.tp=1", values={"training.modelConfig": config})


def test_status_names_a_refusal_at_once_and_update_corrects_it(apiserver, namespace):
    request = dataclasses.replace(request_for("smoke"), name="x").with_set("training.warmupSteps=100")
    helm.install(request, Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
    where = ("x", "-n", namespace, "--kubeconfig", apiserver.kubeconfig)

    state = cli("status", *where, "--json").json
    assert (state["cause"], state["waiting_helps"]) == ("bad_configuration", False)
    assert "training.warmupSteps=100" in state["sentence"]

    updated = cli("update", *where, "--set=training.warmupSteps=5", "--skip-checks")
    assert updated.code == 0, updated.err
    assert cli("status", *where, "--json").json["cause"] == ""


def test_a_release_whose_chart_resolved_the_run_is_still_read():
    run = chart().run
    assert rendering.run_of({"data": {"run.json": jsonform.dump(run).decode()}}) == run


def test_a_release_too_large_for_helms_secret_is_refused_in_plain_words(apiserver, namespace):
    noise = base64.b64encode(random.Random(0).randbytes(700_000)).decode()
    request = request_for("smoke").with_values({"run_script_config": noise})
    with pytest.raises(InputError, match="1 MiB"):
        helm.install(request, Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
