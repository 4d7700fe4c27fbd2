"""`pilothouse branch`, on folders and buckets as a run leaves them. tests/bridge/test_branches.py trains."""

import json
import math
import shutil
from pathlib import Path

import pytest
from gcp_storage_emulator.server import create_server
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from test_chained_releases import cluster  # noqa: F401

from pilothouse import api
from pilothouse.cli import changes
from pilothouse.clients import helm
from pilothouse.clients.kube import Cluster as Client
from pilothouse.clients.request import Request, Target
from pilothouse.errors import InputError
from pilothouse.local.runner import local_request
from pilothouse.releases import branch, export_average, holding, rerun
from pilothouse.values.rendering import given_values, render_all
from pilothouse_pod.checkpoints import journal
from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import begin, store_of
from pilothouse_pod.engines.stage_commands import data_folder, weights_folder
from pilothouse_pod.records import jsonform, log_lines
from pilothouse_pod.records.artifact_format import Start, StartId
from pilothouse_pod.spec.curve import rate_at
from support.checkpoint_folders import contents, files_of, write
from support.commands import chart, cli, free_port

TRAINING = {"mode": "train", "model": "llama3_8b", "precision": "bf16", "parallelism": {"tp": 1, "pp": 1}}
TRAINING |= {"globalBatchSize": 16, "learningRate": 1e-3, "warmupSteps": 10, "schedule": "wsd"}
TRAINING |= {"weights": "org/model", "data": {"raw": ["/text/web"]}, "checkpoint": {"keep": -1}}
BASE = {"platform": "a3ultra", "training": TRAINING, "workload.gpus": 8, "volumes.mounts": ["text:/text"]}
ON_A_PVC = {"artifacts.folder": "/text/runs/mine", "queue": "q"}
PHASES = [
    {"name": "main", "training": {"steps": 100, "decay": 0.2}},
    {"name": "anneal", "training": {"steps": 50, "decay": 1}},
    {"name": "long", "inherit": "weights", "training": {"steps": 30}},
]


def request_of(values):
    return Request(name="mine").with_values(BASE).with_values(values)


def leave_folder(rendered, folder, *steps):
    """As the run leaves it after saving those steps."""
    run = rendered.run
    start = Start(pod="pod", node="node", stage=run.training_stage.name, index=0, started_at=1.0, run=run)
    records = folder / StartId(1.0, start.stage, 0, "a", "b").folder
    write([(records / "start.json", jsonform.dump(start))])
    write([(each / "values.yaml", json.dumps(rendered.values).encode()) for each in (records, folder)])
    store = store_of(run, str(folder / "checkpoints"))
    begin(store, run, "uid", lambda _: None)
    for step in steps:
        list(journal.apply(store, run, [JournalEntry("saving", step)]))
        write(files_of(store.folder, step))
        list(journal.apply(store, run, [JournalEntry("saved", step)]))
    return run


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "parent"
    own = {"training.steps": 100, "training.decay": 0.5, "training.wandb": {"project": "p", "name": "parents"}}
    own |= {"training.export.folder": str(out.with_name("model")), "training.checkpoint.skipSteps": "7"}
    own["workload.arguments"] = ["optimizer.weight_decay=0.2", "optimizer.lr=0.001"]
    own["training.minLearningRate"] = 2e-4
    return leave_folder(render_all(local_request(request_of(own), out))[0], out, 40, 60, 100)


def planned(folder, step, values=None, out=None):
    asked = Request(name="").with_values(values or {})
    return branch.prepare(str(folder), step, asked, Target(), out=out, local=local_request)


def test_it_has_the_parents_values_and_curve_and_folders_of_its_own(parent):
    before = contents(Path(parent.artifacts.folder))
    found = planned(parent.artifacts.folder, 60)
    run = found.rendered.run
    assert (run.checkpoint.load_from, run.own_steps) == (f"{parent.checkpoint.folder}/iter_0000060", 40)
    assert [rate_at(run, step) for step in range(61, 101)] == [rate_at(parent, step) for step in range(61, 101)]
    assert (data_folder(run), weights_folder(run)) == (data_folder(parent), weights_folder(parent))
    assert found.out.parent == Path(parent.artifacts.folder).parent
    assert {Path(each.folder).parent for each in (run.checkpoint, run.export)} == {found.out}
    assert (run.wandb.project, run.wandb.name, run.checkpoint.skip_steps) == ("p", "", ())
    assert run.arguments == ("optimizer.weight_decay=0.2",) and contents(Path(parent.artifacts.folder)) == before


def test_its_length_rates_and_price_count_from_the_step(parent):
    sets = "training.tokens=1B,training.decay=1,training.globalBatchSize=64"
    facts = cli("branch", parent.artifacts.folder, "--step", 40, "--set", sets, "--price", 3, "-d", "--json").json
    steps = math.ceil(1e9 / 64 / parent.sequence_length)
    assert (facts["parent"], facts["step"], facts["steps"], facts["last_step"]) == ("mine", 40, steps, 40 + steps)
    assert (facts["first_rate"], facts["last_rate"]) == pytest.approx((2e-3, 4e-4))
    alone = api.plan(values=BASE | {"training.globalBatchSize": 64, "training.tokens": "1B"} | ON_A_PVC, price=3)
    assert facts["cost_usd"] == pytest.approx(alone.cost_usd, rel=0.02)


def test_another_task_inherits_the_weights_and_starts_at_step_1(parent):
    values = {"training.task": "sft", "training.steps": 20, "training.data.chat": ["/text/chat"]}
    run = planned(parent.artifacts.folder, None, values).rendered.run
    assert (run.checkpoint.pretrained, run.checkpoint.load_from) == (f"{parent.checkpoint.folder}/iter_0000100", "")
    assert (run.steps, run.data.raw, run.data.tokenizer) == (20, (), parent.data.tokenizer)
    assert [stage.name for stage in run.stages] == ["data", "train", "export"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--step 50", "40, 60, 100"),
        ("--step 100", "training.tokens"),
        ("--step 40 --set training.checkpoint.loadFrom=/x", "loadFrom"),
        ("--step 40 --set training.task=sft,training.checkpoint.inherit=optimizer", "inherit"),
        ("--step 40 --set training=x", "training"),
        ("--step 40 --set training.task={a}", "task"),
        ("--step 40 --out PARENT", "--out"),
        ("--step 40 --set training.checkpoint.folder=PARENT/checkpoints", "checkpoints"),
    ],
)
def test_what_is_refused(parent, flags, named):
    result = cli("branch", parent.artifacts.folder, *flags.replace("PARENT", parent.artifacts.folder).split())
    assert (result.code, named in result.err) == (2, True), result.err
    assert not list(Path(parent.checkpoint.folder).glob(".pilothouse/hold-*"))


def test_a_step_of_a_programme_is_one_on_its_whole_curve_wherever_its_folder_is_now(tmp_path):
    parts = render_all(local_request(request_of({"phases": PHASES}), tmp_path / "first"))
    main = parts[0].run
    for each, steps in zip(parts, [(60, 100), (120, 150), (10, 30)], strict=True):
        leave_folder(each, Path(each.run.artifacts.folder), *steps)
    root = shutil.move(tmp_path / "first", tmp_path / "moved")
    run = planned(root, 60).rendered.run
    assert (run.phase.name, run.steps, run.finetune.folder) == ("", 100, f"{root}/prepared")
    assert [rate_at(run, step) for step in range(61, 101)] == [rate_at(main, step) for step in range(61, 101)]
    assert rate_at(run, 100) > 0.7e-3 and not run.artifacts.folder.startswith(f"{root}/")
    late = planned(root, 160).rendered.run.checkpoint
    assert (late.load_from, late.pretrained) == (
        f"{root}/phases/long/checkpoints/iter_0000010",
        f"{root}/phases/anneal/checkpoints",
    )
    assert "60, 100, 120, 150, 160, 180" in cli("branch", root, "--step", 10).err


@pytest.mark.parametrize(
    ("sets", "stages"),
    [
        ("training.checkpoint.loadFrom=/text/ck/iter_0000040", ["data", "import", "workload"]),
        ("training.checkpoint.loadFrom=/text/ck", ["import", "data", "workload"]),
        (
            "training.checkpoint.loadFrom=/text/ck/iter_0000040,training.data.raw=null,training.data.paths={/text/a}",
            ["data", "import", "workload"],
        ),
    ],
)
def test_with_plain_helm_a_stage_outside_the_queue_comes_first(sets, stages):
    rendered = chart(sets, "training.steps=100", values=BASE | ON_A_PVC, recipe="llama3-8b-bf16", platform="a3ultra")
    assert [stage.name for stage in rendered.run.stages] == stages
    assert ("kueue.x-k8s.io/queue-name" in rendered.jobsets[0]["metadata"]["labels"]) == (stages[0] == "import")


def install(cluster, request):  # noqa: F811
    helm.install(request, Target(kubeconfig=cluster.api.kubeconfig, namespace=cluster.namespace))


@pytest.mark.thorough
def test_on_a_cluster_the_start_is_held_when_the_command_returns_and_until_the_branch_is_deleted(
    cluster,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    request = request_of({"phases": PHASES, "artifacts.bucket": "runs/team", "queue": "q", "workload.hfToken": "hf_x"})
    install(cluster, request)
    leave_folder(render_all(request)[0], tmp_path / "team/mine/phases/main", 40, 60)
    port = free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")

    def held():
        rows = cli("checkpoints", "gs://runs/team/mine/phases/main", "--json").json
        return {row["step"]: row["held_for"] for row in rows if row["held_for"]}

    with create_server("127.0.0.1", port, in_memory=True, default_bucket="runs"):
        bucket = storage.Client(project="test", credentials=AnonymousCredentials()).bucket("runs")
        for path, content in contents(tmp_path).items():
            bucket.blob(path).upload_from_string(content)
        flags = ("--step", 40, "--skip-checks", "--name")
        assert cluster.cli("branch", "mine-main", *flags, "other", "--bucket", "other").code == 2
        assert cluster.cli("branch", "mine-main", *flags, "trial").code == 0 and held() == {40: ["trial"]}
        taken = cluster.cli("branch", "mine", "--step", 60, "--skip-checks", "--name", "trial")
        assert (taken.code, held()) == (2, {40: ["trial"]}), taken.err
        run = cluster.runs()["trial"]
        assert (run.artifacts.url, run.queue, run.own_steps) == ("gs://runs/team/trial", "q", 60)
        target = Target(kubeconfig=cluster.api.kubeconfig, namespace=cluster.namespace)
        assert helm.values_of("trial", target)["workload"]["hfToken"] == "hf_x"
        assert cluster.cli("delete", "trial", "--yes").code == 0 and held() == {}


@pytest.mark.thorough
@pytest.mark.parametrize("fails", [False, True])
def test_on_a_pvc_the_command_waits_until_a_pod_holds_the_start(cluster, monkeypatch, fails):  # noqa: F811
    install(cluster, request_of({"training.steps": 100} | ON_A_PVC))
    log = []

    def start_pod(*_):
        cluster.end("trial-data", "Failed") if fails else log.append(("", f"{log_lines.HOLDING}/text"))

    monkeypatch.setattr(Client, "wait_for_change", start_pod)
    monkeypatch.setattr(holding, "release_lines", lambda *_: log)
    result = cluster.cli("branch", "mine", "--step", 40, "--name", "trial", "--skip-checks", "--json")
    assert result.code == int(fails), result.err
    assert fails or (log and result.json["held"] and result.json["artifacts"] == "/text/runs/trial")


def test_a_programme_is_rerun_whole_and_a_phase_is_not(tmp_path, monkeypatch):
    request, started = request_of({"phases": PHASES[:2], "training.checkpoint.folder": str(tmp_path / "saves")}), []
    for each in render_all(local_request(request, tmp_path / "first")):
        leave_folder(each, Path(each.run.artifacts.folder))
    (tmp_path / "first/values.yaml").write_text(json.dumps(given_values(request)))
    monkeypatch.setattr(
        changes, "run_here", lambda again, out, **_: started.extend(render_all(local_request(again, out)))
    )
    assert cli("rerun", tmp_path / "first/phases/main").code == 2
    assert cli("rerun", tmp_path / "first", "--out", tmp_path / "first").code == 2
    assert cli("rerun", tmp_path / "first", "--out", tmp_path / "second").code == 0
    assert [each.run.artifacts.folder for each in started] == [
        f"{tmp_path}/second/phases/{name}" for name in ("main", "anneal")
    ]
    assert not {each.run.checkpoint.folder for each in started} & {
        f"{tmp_path}/saves/{name}" for name in ("main", "anneal")
    }


def test_a_phase_of_a_release_keeps_its_own_and_the_top_levels_variables_with_their_secrets():
    top = {"envs": [{"name": "MY_API_KEY", "value": "hush-123456"}, {"name": "PLAIN", "value": "1"}]}
    own = {"envs": [{"name": "OWN", "value": "2"}, {"name": "OWN_API_KEY", "value": "hush-654321"}]}
    top["arguments"], own["arguments"] = ["a.api_key=hush-111111", "a.b=1"], ["c.api_key=hush-222222"]
    request = request_of(ON_A_PVC | {"workload": top, "phases": [PHASES[0] | {"workload": own}]})
    whole, (phase,) = given_values(request), render_all(request, may_be_refused=True)
    assert "hush-123456" not in str(phase.values)
    found = rerun._with_secrets(phase.values, whole, whole["phases"][0])["workload"]
    assert {key: found[key] for key in top} == {key: top[key] + own[key] for key in top}


@pytest.mark.parametrize("own", ["", "registry.example/team/trainer:1"])
def test_a_dpo_branch_leaves_nvidias_older_image_behind_and_keeps_the_users(parent, tmp_path, own):
    image, out = own or f"{parent.image}@sha256:{'a' * 64}", tmp_path / "parent"
    request = request_of({"training.steps": 20, "workload.image": image})
    leave_folder(render_all(local_request(request, out))[0], out, 20)
    values = {"training.task": "dpo", "training.steps": 20, "training.data.chat": ["/text/pairs"]}
    assert planned(out, None, values).rendered.run.image.endswith(own or "/nemo:26.12")


def test_a_branch_has_no_step_0_to_export(parent):
    assert export_average.kept_step(parent, 0) == 0
    with pytest.raises(InputError, match="iter_0000060"):
        export_average.kept_step(planned(parent.artifacts.folder, 60).rendered.run, 0)
