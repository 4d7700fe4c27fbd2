"""With no Python at the install, Helm refuses what is simple to state, and the first pod the rest."""

import json

import pytest

from pilothouse.clients import helm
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
    ],
)
def test_helm_alone_refuses_the_schema_sizes_missing_storage_and_mock_data(sets, named):
    with pytest.raises(InputError, match=named):
        helm.template(request_for(None).with_set(*sets.split()))


@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_what_helm_lets_through_ends_the_first_pod_with_no_restart(task, tmp_path, monkeypatch):
    sets = ["training.mode=train", f"training.task={task}", "training.weightDecay=0.1", "workload.gpus=1"]
    assert "training.weightDecay" in refusal(*sets, recipe="smoke", platform="local", values={"artifacts.folder": "/a"})
    monkeypatch.setattr(rendering, "_accepted", lambda run: run)  # as if by plain Helm

    result = cli("run", "smoke", "--platform=local", f"--out={tmp_path}", *(f"--set={each}" for each in sets))

    (end,) = (json.loads(path.read_text()) for path in tmp_path.rglob("exit.json"))
    assert (result.code, end["code"], end["failure"]["cause"]) == (1, 42, "bad_configuration")
    assert "training.weightDecay" in end["failure"]["summary"]


def test_a_release_whose_chart_resolved_the_run_is_still_read():
    run = chart().run
    assert rendering.run_of({"data": {"run.json": jsonform.dump(run).decode()}}) == run
