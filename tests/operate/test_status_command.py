import math

import pytest
from operate_rig import FakeRun, as_one_jobset, conditions, rendered, script, step_line

from pilothouse.cli.status import follow
from pilothouse.clients import kube
from pilothouse.clients.request import Target
from pilothouse.status import watching
from pilothouse.status.progress import progress_in
from pilothouse_pod.records.artifact_format import Exit, Failure
from pilothouse_pod.supervisor import verdict
from support.commands import cli
from support.proxy import Proxy

HEADLINE = ("queue=a4x", "artifacts.bucket=logs")
IN_USE = "couldn't assign flavors to pod set workload: insufficient unused quota for nvidia.com/gpu in flavor a4x, 32 more needed"  # noqa: E501


@pytest.fixture
def proxy(apiserver):
    with Proxy(apiserver) as server:
        yield server


@pytest.fixture
def run(apiserver, namespace, proxy):
    made = FakeRun(apiserver, namespace, rendered(*HEADLINE))
    made.kubeconfig = proxy.kubeconfig
    return made


def train(run, proxy, steps=20):
    run.admit()
    run.job(ready=64)
    run.pod(63)
    proxy.write("x-workload-0-63-r0", step_line(1, 300), *map(step_line, range(2, steps + 1)))


def test_a_running_run_shows_its_step_speed_and_time_left(run, proxy):
    train(run, proxy)
    status = run.status()
    assert (status["phase"], status["step"], status["total_steps"], status["loss"]) == ("running", 20, 50, 2.5)
    assert status["tokens_per_s_per_gpu"] == pytest.approx(1536 * 8192 / 62.53 / 256)
    assert status["tflops_per_gpu"] == pytest.approx(1984.25, rel=0.002)  # published for this step time
    assert status["time_left_s"] == pytest.approx(30 * 62.53)
    result = run.cli("status", "x")
    assert result.code == 0 and result.out.startswith("x: Running on 64 nodes.\n")
    for words in ("256 GPUs", "step 20 of 50", "62.53 s/step", "40.5% MFU", "about 31m", "gs://logs/x"):
        assert words in result.out


def test_the_newest_validation_loss_is_shown(run, proxy):
    train(run, proxy)
    proxy.write("x-workload-0-63-r0", step_line(20), " validation loss at iteration 20 | lm loss value: 2.625E+00 |")
    assert (run.status()["validation_step"], run.status()["validation_loss"]) == (20, 2.625)
    assert "validation loss 2.625 at step 20" in run.cli("status", "x").out


def test_one_step_gives_no_speed_and_nan_stays_json():
    progress = progress_in(step_line(1, loss=math.nan).encode() + b"\n", rendered(*HEADLINE).run)
    assert (progress.step, progress.loss, progress.step_time_s, progress.time_left_s) == (1, "nan", None, None)


@pytest.mark.parametrize(("running", "age_s"), [(True, 90.0), (False, None)])
def test_the_age_of_the_last_step_is_that_of_its_line(monkeypatch, running, age_s):
    lines = [("00:01:00.000000001", step_line(1)), ("00:02:00.000000001", step_line(2)), ("00:03:00.5", "a warning")]
    monkeypatch.setattr("time.time", lambda: 210.0)
    log = "".join(f"1970-01-01T{at}Z {text}\n" for at, text in lines).encode()
    assert progress_in(log, rendered(*HEADLINE).run, running).last_step_age_s == age_s


def test_the_requests_do_not_grow_with_the_pods(run, proxy, monkeypatch):
    monkeypatch.setattr(kube, "PAGE", 2)
    run.admit()
    run.pod(63)
    counts = []
    for indexes in (range(1), range(1, 9)):
        for index in indexes:
            run.pod(index, "Pending")
        proxy.requests.clear()
        assert run.status()["phase"] == "starting"
        counts.append(len(proxy.requests))
    assert counts[0] == counts[1] <= 10


BACK_OFF = {"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}}
DENIED = 'MountVolume.SetUp failed for volume "gcs-artifacts" : rpc error: code = PermissionDenied'


@pytest.mark.parametrize(
    ("status", "event", "phase", "words"),
    [
        ({"state": BACK_OFF}, ("Failed", "Failed to pull image: manifest unknown"), "stuck", "manifest unknown"),
        ({"state": BACK_OFF}, ("Failed", "Failed to pull image: 429 Too Many Requests"), "starting", "cannot pull"),
        ({"init": BACK_OFF}, None, "stuck", "cannot pull the image nccl-plugin-installer:1"),
        ({"state": {"waiting": {"reason": "CreateContainerConfigError", "message": "no hf"}}}, None, "stuck", "no hf"),
        ({}, ("FailedMount", DENIED), "stuck", "cannot mount a volume: MountVolume"),
        ({}, ("FailedPrepareDynamicResources", "ComputeDomain not Ready"), "starting", "cannot prepare a device claim"),
        ({"conditions": conditions(PodReadyToStartContainers=[True])}, ("FailedMount", DENIED), "starting", "Starting"),
    ],
)
def test_pods_that_cannot_start_are_explained(run, status, event, phase, words):
    run.admit()
    run.job(ready=62)
    run.pod(63)
    for index in (3, 4):
        pod = run.pod(index, "Pending", **status)
        if event:
            run.warn(pod, *event)
    state = run.status()
    assert state["phase"] == phase and words in state["sentence"]
    assert ("2 of 64 pods (such as x-workload-0-3-r0 on node-3)" in state["sentence"]) == (words != "Starting")
    assert (state["waiting_helps"] is False) == (phase == "stuck")


def test_pods_that_the_server_turns_away_are_explained(run):
    run.admit()
    job = run.patch(run.job(ready=0), status={"active": 0})
    run.warn(job, "FailedCreate", "violates PodSecurity")
    assert "its pods cannot be created: violates PodSecurity" in run.status()["sentence"]


def test_a_failure_gives_the_supervisors_verdict_and_exit_1(run):
    failure = Failure(
        cause="xid", kind="fault", summary="A GPU \x1b[2Jfell off the bus.", pod="p17", node="n17", rank=68
    )
    message = verdict.termination_of(Exit(outcome="failed", code=1, finished_at=0, failure=failure)).text()
    run.pod(0, "Failed", state={"terminated": {"exitCode": 143, "message": "Interrupted"}})
    run.pod(5, "Failed", state={"terminated": {"exitCode": 1, "message": message}})
    run.end("Failed", "ReachedMaxRestarts")
    result = run.cli("status", "x")
    assert result.code == 1 and "\x1b" not in result.out
    assert "fell off the bus (pod p17, node n17, rank 68)." in result.out and "pilothouse diagnose x" in result.out
    assert run.status()["cause"] == "xid"


def test_the_stages_of_one_jobset_are_named_and_only_training_has_steps(apiserver, namespace, proxy):
    manifests = rendered(*HEADLINE, recipe="llama4-maverick-sft")
    run = FakeRun(apiserver, namespace, manifests, jobsets=[as_one_jobset(manifests)])
    run.kubeconfig = proxy.kubeconfig
    run.admit()
    run.stages(**{"import": "succeeded", "data": "ready"})
    run.pod(0, stage="data")
    proxy.write("x-data-0-0-r0", step_line(9))
    state = run.status()
    assert (state["sentence"], state["step"]) == ("Running in stage data (2 of 3) on 1 node.", None)
    run.stages(**{"import": "succeeded", "data": "succeeded", "train": "ready"})
    run.pod(0, stage="train")
    proxy.write("x-train-0-0-r0", "Training epoch 0, iteration 6/99 | global_step: 6 | reduced_train_loss: 1.5")
    state = run.status()
    assert (state["stage"], state["step"], state["loss"]) == ("train", 7, 1.5)  # nemo2 prints on its first pod


def test_a_jobset_without_our_config_map_still_has_a_status(run, proxy):
    train(run, proxy)
    run.remove({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x-run"}})
    state = run.status()
    assert (state["step"], state["step_time_s"], state["tflops_per_gpu"]) == (20, pytest.approx(62.53), None)


def test_pods_of_an_earlier_release_of_the_name_are_ignored(run):
    run.admit()
    run.stages(workload="ready")
    run.uid = "an-earlier-one"
    run.pod(0, "Failed", state={"terminated": {"exitCode": 1}})
    assert run.status()["phase"] == "running"


def test_what_the_user_may_not_read_is_said_and_not_guessed(run):
    run.patch(run.jobset, spec={"suspend": True})
    run.queue(QuotaReserved=[False, "Pending", IN_USE])
    run.as_viewer(("jobset.x-k8s.io", "jobsets"))
    result = run.cli("status", "x")
    assert result.code == 0 and "you may not read the Workload" in result.out and "workloads, jobs, pods" in result.out
    assert run.cli("list", "--json").json[0]["phase"] == "queued"
    denied = run.cli("list", "-A")
    assert denied.code == 1 and 'cannot list resource "jobsets"' in denied.err


@pytest.mark.parametrize("name", ["absent", "../secrets", "", "X y"])
def test_an_unknown_name_is_bad_input(run, name):
    result = run.cli("status", name)
    assert result.code == 2 and "pilothouse list" in result.err


def test_list_shows_our_runs_alone(run, apiserver):
    run.queue(QuotaReserved=[False, "Pending", IN_USE])
    run.create({**rendered(*HEADLINE).jobset, "metadata": {"name": "foreign"}})
    assert [(s["name"], s["phase"], s["gpus"]) for s in run.cli("list", "--json").json] == [("x", "queued", 256)]
    assert "needs 32 more" in run.cli("list").out
    elsewhere = ("--kubeconfig", apiserver.kubeconfig, "-n", apiserver.new_namespace())
    assert cli("list", "--json", *elsewhere).json == []
    assert run.namespace in [state["namespace"] for state in cli("list", "-A", "--json", *elsewhere).json]


def test_watch_prints_each_change_once_and_ends_with_the_run(run, proxy):
    run.queue(QuotaReserved=[False, "Pending", IN_USE])
    more = lambda: proxy.write("x-workload-0-63-r0", step_line(21))  # noqa: E731
    script(proxy, lambda: None, lambda: train(run, proxy), lambda: None, more, run.end)
    result = run.cli("status", "x", "--watch")
    said = [line[9:].split(",")[0] for line in result.out.splitlines()]
    assert result.code == 0
    assert said == [
        "x: Waiting in queue a4x: the quota is in use",
        "waiting will help",
        "x: Running on 64 nodes.",
        "step 20 of 50",
        "step 21 of 50",
        "x: Completed successfully.",
        "pilothouse report gs://logs/x",
    ]


def test_follow_is_false_for_a_failure_and_for_a_deletion(run, proxy, capsys):
    cluster = kube.connect(Target(kubeconfig=proxy.kubeconfig, namespace=run.namespace))
    script(proxy, lambda: run.remove(run.jobset))
    assert follow(cluster, "x") is False
    assert "Deleted before it ended" in capsys.readouterr().err
    run.jobset = run.create(rendered(*HEADLINE).jobset)
    script(proxy, lambda: run.end("Failed", "ReachedMaxRestarts"))
    assert follow(cluster, "x") is False


@pytest.mark.parametrize(("patience_s", "code"), [(900, 0), (0, 1)])
def test_watch_outlasts_an_expired_watch_and_an_outage(run, proxy, monkeypatch, patience_s, code):
    for name, value in (("LOOK_EVERY_S", 0), ("RETRY_S", 0), ("OUTAGE_S", patience_s)):
        monkeypatch.setattr(watching, name, value)
    failures = []

    def intercept(path, query):
        if "watch" in query:
            run.end()
            failures.extend([(503, b"upgrading"), (500, {"message": "etcd has no leader"})])
            return 200, {"type": "ERROR", "object": {"code": 410, "reason": "Expired"}}
        return failures.pop() if failures else None

    proxy.intercept = intercept
    result = run.cli("status", "x", "--watch", "--json")
    assert result.code == code and result.err.count("trying again") == 1
    assert code or result.json["succeeded"]
