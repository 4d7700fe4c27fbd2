"""`pilothouse export` of a phase or a programme, by its folder or its name."""

import json
import shutil
from pathlib import Path

import pytest
from test_chained_releases import cluster  # noqa: F401

from pilothouse.cli import export
from pilothouse.clients import helm
from pilothouse.clients.request import Request, Target
from pilothouse.local.runner import LocalOutcome, local_request
from pilothouse.values.rendering import render, render_all
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import Start, StartId
from support.checkpoint_folders import files_of, write
from support.commands import cli
from support.launchers import run_request

TRAINING = {"model": "llama3_8b", "precision": "bf16", "steps": 20, "data": {"tokenizer": "org/model"}}
TRAINING |= {"parallelism": {"tp": 1, "pp": 1}}
PHASES = [
    {"name": "main", "training": {"schedule": "wsd", "data": {"raw": ["/text/web"]}}},
    {"name": "anneal", "training": {"decay": 1}, "workload": {"envs": [{"name": "MINE", "value": "anneal"}]}},
    {"name": "align", "training": {"task": "dpo", "dpo": {"lora": True}, "data": {"chat": ["/text/pairs"]}}},
]


def programme(phases, **more):
    values = {"platform": "a3ultra", "training": TRAINING, "workload.gpus": 8, "phases": phases, "checks.layout": False}
    return Request(name="p").with_values(values | {"volumes.mounts": ["text:/text"]} | more)


def leave_records(request, root, at, **steps):
    """As those phases leave them once they have begun, and saved that step if it is not 0."""
    for run in (each.run for each in render_all(local_request(request, root)) if each.run.phase.name in steps):
        start = Start(pod="pod", node="node", stage=run.training_stage.name, index=0, started_at=at, run=run)
        folder = Path(run.artifacts.folder, StartId(at, start.stage, 0, "a", "b").folder)
        write([(folder / "start.json", jsonform.dump(start))])
        write(files_of(Path(run.checkpoint.folder), steps[run.phase.name]) if steps[run.phase.name] else ())


def test_the_programmes_folder_is_for_its_last_phase_wherever_it_has_been_moved(tmp_path, monkeypatch):
    runs, root = [], tmp_path / "first"

    def run_locally(request, out):
        runs.append(render(local_request(request, out)).run)
        return LocalOutcome(succeeded=True, reason="", restarts=0)

    def exported(where, *flags):
        result = cli("export", root / where, *flags, "--json")
        assert result.code == 0, result.err
        return [str(Path(each).relative_to(root)) for each in (runs[-1].checkpoint.folder, result.json["folder"])]

    monkeypatch.setattr(export, "run_locally", run_locally)
    leave_records(programme(PHASES[:2]), root, 1.0, main=20, anneal=40)
    assert exported("") == ["phases/anneal/checkpoints", "export"]
    leave_records(programme(PHASES), root, 2.0, align=0)
    assert exported("") == ["phases/anneal/checkpoints", "phases/anneal/export"]
    write(files_of(root / "phases/align/checkpoints", 20))
    root = shutil.move(root, tmp_path / "moved")
    assert exported("phases/align") == ["phases/align/checkpoints", "export"]
    assert (runs[-1].trains_adapter, runs[-1].checkpoint.pretrained) == (True, f"{root}/phases/anneal/checkpoints")
    assert exported("phases/anneal", "--average", "main,40")[1].startswith("phases/anneal/export-average-")
    assert runs[-1].export.average == (f"{root}/phases/main/checkpoints/iter_0000020", "40")


def test_a_phase_is_exported_with_its_programmes_mounts_and_secrets(cluster):  # noqa: F811
    more = {"artifacts.folder": "/text/p", "workload.hfToken": "hf_secret", "queue": "q"}
    more["workload.envs"] = [{"name": "SHARED", "value": "all"}]
    helm.install(programme(PHASES, **more), Target(kubeconfig=cluster.api.kubeconfig, namespace=cluster.namespace))
    assert cluster.cli("export", "p").code == 2
    cluster.end("p-main")
    cluster.end("p-anneal")
    result = cluster.cli("export", "p", "--json")
    assert result.json == {"name": "p-anneal-export", "folder": "/text/p/phases/anneal/export", "exported": False}
    assert "anneal" in result.err
    assert cluster.cli("export", "p-align", "--json").json["folder"] == "/text/p/export"
    run = cluster.runs()["p-anneal-export"]
    assert (run.checkpoint.folder, run.queue, run.phase.name) == ("/text/p/phases/anneal/checkpoints", "q", "")
    assert {"MINE", "SHARED"} <= set(run.user_env) and "HF_TOKEN" in json.dumps(cluster.jobsets()["p-anneal-export"])


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_a_phase_that_is_added_later_exports_to_the_same_place_and_the_earlier_model_is_kept(tmp_path):
    values = {"training": {"engine": "smoke", "model": "tiny_llama", "steps": 2, "schedule": "constant"}}
    values |= {"training.data.allowMock": True, "workload.gpus": 1}
    for names in ("ab", "abc"):
        request = Request(name="p").with_values(values | {"phases": [{"name": name} for name in names]})
        run = run_request(request, tmp_path / "p")
        assert run.outcome.succeeded, run.console()[-3000:]
    last, earlier = (
        json.loads((run.out / name / "pilothouse-export.json").read_text()) for name in ("export", "export-b-step-4")
    )
    chain = [(each["phase"], each["step"], each["tokens"] * 3) for each in (last, *last["parents"])]
    assert chain == [(name, step, last["total_tokens"]) for name, step in (("c", 6), ("b", 4), ("a", 2))]
    assert (earlier["phase"], earlier["total_tokens"]) == ("b", 2 * last["tokens"])
    assert cli("export", run.out / "phases/b", "--json").json["folder"] == str(run.out / "phases/b/export")
