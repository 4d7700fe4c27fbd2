"""Where benchmarks run on a cluster, and the controller that starts them, against the real API server."""

import json
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from test_controller import JOBSETS, Release

from pilothouse.clients import helm
from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import connect
from pilothouse.clients.request import Request, Target
from pilothouse.cluster.doctor import evaluator_checks
from pilothouse.planning.cost.budget import checkpoints_of
from pilothouse.status.scoring import read_scorings
from pilothouse.status.snapshot import read_run
from pilothouse.sweeps.backends import ClusterBackend
from pilothouse.values.requirements import pod_sets
from pilothouse_keeper.objects import OURS
from pilothouse_keeper.spares import suits
from pilothouse_pod.node import sockets
from pilothouse_pod.records import backlog, chain, jsonform
from pilothouse_pod.records.scores import Unscored
from pilothouse_pod.spec.run import Evaluation
from pilothouse_pod.stages import controller, evaluator
from pilothouse_pod.stages.backlog import backlog_of
from support.checkpoint_folders import Trained
from support.commands import chart, cli, refusal
from support.made_scores import write_scores
from support.webhooks import Hook

RUN = {"training.mode": "train", "artifacts.bucket": "logs", "queue": "q", "training.evaluation.tasks": "piqa"}
RUN |= {"training.data.raw": ["/artifacts/c4"], "training.data.tokenizer": "org/model", "training.steps": 100}
SMALL = RUN | {"training.model": "llama3_8b", "workload.gpus": 8}
BESIDE = SMALL | {"evaluator.nodePool": "scorers"}


def node(pool, accelerator, gpus=4):
    labels = {"cloud.google.com/gke-nodepool": pool, "cloud.google.com/gke-accelerator": accelerator}
    status = {"allocatable": {"nvidia.com/gpu": gpus, "cpu": 8, "memory": "32Gi"}}
    status["conditions"] = [{"type": "Ready", "status": "True"}]
    return {"metadata": {"name": pool, "labels": labels}, "spec": {}, "status": status}


def test_it_can_take_no_node_that_the_run_could_and_none_of_its_quota():
    nodes = [node(pool, kind) for pool in ("racks", "scorers") for kind in ("nvidia-gb200", "nvidia-l4")]
    confined, queued = {"targetNodepools": "racks"}, SMALL | {"evaluator.queue": "shared"}
    for values, usable, advice in (
        (BESIDE, [3], ["error"]),
        (BESIDE | confined, [2, 3], []),
        (queued, [1, 3], ["warning"]),
        (queued | confined, [1, 2, 3], []),
    ):
        rendered = chart(values=values)
        job, scorer = rendered.evaluator["job"], evaluator_checks.pods_of(rendered.evaluator)
        assert [at for at, each in enumerate(nodes) if suits(each, scorer.template)] == usable
        assert not any(suits(nodes[at], rendered.pod) for at in usable)
        assert not suits(nodes[0], rendered.evaluator["pod"])
        assert {"name": "MASTER_ADDR", "value": "127.0.0.1"} in scorer.spec["containers"][0]["env"]
        assert job["metadata"]["labels"].get(chain.QUEUE) == values.get("evaluator.queue")
        assert OURS.partition("=")[0] not in scorer.template["metadata"]["labels"]  # which the keeper watches
        assert [each.level for each in evaluator_checks.check_nodes(scorer, nodes[2:3])] == advice


def test_by_default_it_waits_for_the_runs_own_nodes_and_moving_it_restarts_nothing():
    default, moved = chart(values=SMALL), chart(values=BESIDE)
    assert (default.evaluator["waits"], moved.evaluator["waits"]) == (True, False)
    assert default.evaluator["job"]["metadata"]["labels"][chain.QUEUE] == "q"
    assert sum("evaluator.nodePool" in each for each in default.run.notices) == 1
    assert [each.level for each in evaluator_checks.check_evaluator(None, default.evaluator)] == ["warning"]
    assert (default.run.revision, default.allocation["fixed"]) == (moved.run.revision, moved.allocation["fixed"])


def test_the_plan_counts_the_checkpoints_that_wait():
    saves = {"training.steps": 1000, "training.checkpoint.interval": 10, "training.evaluation.every": 50}
    assert checkpoints_of(chart(values=SMALL | saves).run, None).held_for_scores == 20


def test_a_run_without_benchmarks_ignores_the_sites_pool_and_grants_no_right_to_pods():
    rendered = chart(values=BESIDE | {"training.evaluation.tasks": None, "targetNodepools": "scorers"})
    granted = {name for rule in rendered.of_kind("Role")[0]["rules"] for name in rule["resources"]}
    assert (rendered.evaluator, granted) == (None, {"jobsets", "configmaps"})


@pytest.mark.parametrize(
    ("values", "gpus", "spills"),
    [({"training.model": "llama3_70b", "evaluator.nodePool": "h100"}, 4, False), ({}, 4, True)],
)
def test_its_size_follows_the_model(values, gpus, spills):
    rendered = chart(values=RUN | values)
    assert evaluator_checks.pods_of(rendered.evaluator).requests()["nvidia.com/gpu"] == gpus
    assert any("evaluator.gpus" in each for each in rendered.run.notices) == spills


@pytest.mark.parametrize(
    ("values", "key"),
    [
        (BESIDE | {"targetNodepools": "racks,scorers"}, "evaluator.nodePool=scorers"),
        (BESIDE | {"queue": "default"}, "evaluator.queue"),
        (SMALL | {"evaluator.queue": "q"}, "evaluator.queue=q"),
        (SMALL | {"evaluator.gpus": 8}, "evaluator.gpus=8"),
        (RUN | {"training.model": "deepseek_v3"}, "evaluator.nodePool"),
        (SMALL | {"training.evaluation.taskFolder": "/tasks"}, "volumes.mounts"),
    ],
)
def test_a_place_where_it_cannot_run_is_refused(values, key):
    assert key in refusal(values=values)


def test_only_the_pod_that_scores_mounts_a_reference_in_another_bucket():
    rendered = chart(values=BESIDE | {"training.evaluation.reference": "gs://older/runs/v1"})
    scorer = evaluator_checks.pods_of(rendered.evaluator).spec
    (csi,) = (each["csi"] for each in scorer["volumes"] if each["name"] == "reference")
    assert (csi["readOnly"], csi["volumeAttributes"]["bucketName"]) == (True, "older")
    assert "only-dir=runs/v1" in csi["volumeAttributes"]["mountOptions"]
    assert "older" not in json.dumps([rendered.evaluator["pod"], rendered.jobsets])


class Scored(Release):
    """It plays the kubelet and the Job controller. The pod that lists answers from a real checkpoint folder."""

    def __init__(self, api, namespace, folder, values, listener):
        super().__init__(api, namespace, folder, values)
        self.folder, self.trained = folder, Trained(folder / "checkpoints", keep_every=20)
        run = replace(self.trained.run, evaluation=Evaluation(tasks=("piqa",)))
        self.trained.run = replace(run, artifacts=replace(run.artifacts, folder=str(folder)))
        self.trained.begin()
        threading.Thread(target=self._answer, args=(listener,), daemon=True).start()

    def _answer(self, listener):
        while True:
            try:
                with listener.accept()[0] as asker:
                    asker.sendall(jsonform.dump(backlog_of(self.trained.run)))
            except OSError:
                return

    def items(self, kind):
        return self.server.items("batch/v1" if kind == "Job" else "v1", kind, self.namespace)

    def _set_status(self, document, status):
        kind, name = document["kind"], document["metadata"]["name"]
        path = self.server.path("batch/v1" if kind == "Job" else "v1", kind, self.namespace)
        self.server.call("PATCH", f"{path}/{name}/status", {"status": status})

    def look(self):
        """Returns each run's state."""
        self.advance()
        for _ in range(2):
            controller.advance_scoring(self.api, self.runs, self.runs)
            for pod in self.items("Pod"):
                self._set_status(pod | {"kind": "Pod"}, {"phase": "Running", "podIP": "127.0.0.1"})
        target = Target(kubeconfig=self.server.kubeconfig, namespace=self.namespace)
        self.scorings = read_scorings(connect(target), self.runs)
        return " ".join(each.state for each in self.scorings)

    def end_job(self, *steps, **fields):
        """As one whose pod is on a dead node ends, after it has scored those."""
        for step in steps:
            values = {} if fields else {"piqa": step / 100}
            write_scores(self.folder, step, values, checkpoint=self.trained.store.save(step).digest, **fields)
        (job,) = (each for each in self.items("Job") if not each["status"].get("conditions"))
        ended = {
            "type": "FailureTarget",
            "status": "True",
            "lastTransitionTime": time.strftime("%FT%TZ", time.gmtime()),
        }
        self._set_status(job | {"kind": "Job"}, {"conditions": [ended]})
        return job["metadata"]["uid"]


@pytest.fixture
def scored(apiserver, namespace, tmp_path, monkeypatch):
    with sockets.listen("127.0.0.1", 0) as listener:
        monkeypatch.setattr(backlog, "PORT", listener.getsockname()[1])
        yield lambda values: Scored(apiserver, namespace, tmp_path, values, listener)


@pytest.fixture
def hook(monkeypatch):
    with Hook() as hook:
        monkeypatch.setenv("PILOTHOUSE_WEBHOOK_URL", hook.url)
        yield hook


def test_a_job_exists_only_for_what_is_due_and_catches_up_and_then_nothing_is_left(scored):
    release = scored(BESIDE)
    assert (release.look(), release.items("Pod")) == ("deferred", [])
    release.end("x-data")
    release.trained.save(10)
    assert (release.look(), release.items("Job")) == ("idle", [])
    release.trained.save(20, 30, 40)
    assert (release.look(), release.scorings[0].due) == ("scoring", (20, 40))
    (job,), uid = release.items("Job"), release.jobsets()["x"]["metadata"]["uid"]
    assert job["spec"]["template"]["metadata"]["annotations"]["pilothouse/training-uid"] == uid
    assert job["metadata"]["ownerReferences"][0]["name"] == "x-evaluator"
    release.trained.save(50, 60)
    assert release.look() == "scoring"
    assert release.end_job(20, 40) == job["metadata"]["uid"]
    release.end("x")
    assert (release.look(), release.scorings[0].due, release.scorings[0].scores) == ("scoring", (60,), {"piqa": 0.4})
    backend = ClusterBackend(Target(kubeconfig=release.server.kubeconfig, namespace=release.namespace))
    case = SimpleNamespace(release="x", artifacts="gs://logs/x")
    assert not backend.progress(case).finished
    release.end_job(60)
    assert (release.look(), release.look(), release.items("Pod")) == ("done", "done", [])
    assert (release.scorings[0].step, release.scorings[0].finished, backend.progress(case).succeeded) == (
        60,
        True,
        True,
    )
    for kind, name in ((evaluator.JOBS, "other"), (evaluator.PODS, "x-workload-0-0")):
        with pytest.raises(OSError, match="Forbidden"):
            release.api.delete(kind, name)
        with pytest.raises(OSError, match="Forbidden"):
            release.api.create(kind, job | {"metadata": {"name": name}})


def test_a_job_that_scores_nothing_is_tried_a_few_times_and_again_when_more_falls_due(scored, hook, monkeypatch):
    release = scored(BESIDE)
    release.end("x-data")
    release.trained.save(20)
    release.look()
    jobs = {release.end_job()}
    assert (release.look(), hook.kinds) == ("retrying", [])
    monkeypatch.setattr(evaluator, "RETRY_AFTER_S", (0, 0))
    while release.look() == "scoring":
        jobs.add(release.end_job())
    assert (release.look(), len(jobs), hook.kinds) == ("failed", 3, ["not_scored"])
    release.trained.save(40)
    assert release.look() == "scoring"
    release.end_job(20, 40, unscored=(Unscored(asked="piqa", tries=3, reason="no data"),))
    release.end("x")
    assert (release.look(), release.items("Pod")) == ("failed", [])
    assert release.scorings[0].finished and "no data" in release.scorings[0].problem


def test_a_pod_that_never_starts_or_is_refused_raises_one_alert_for_each_stall(scored, hook, monkeypatch):
    release = scored(BESIDE | {"notify.webhookSecret": "chat"})
    env = release.rendered.of_kind("Deployment")[0]["spec"]["template"]["spec"]["containers"][0]["env"]
    assert env[-1]["valueFrom"]["secretKeyRef"] == {"name": "chat", "key": "url", "optional": True}
    release.end("x-data")
    release.trained.save(20)
    assert (release.look(), hook.kinds) == ("scoring", [])
    monkeypatch.setattr(evaluator, "ALERT_AFTER_S", 0)
    assert (release.look(), release.look(), hook.kinds) == ("scoring", "scoring", ["not_scored"])
    release.end_job(20)
    assert (release.look(), len(hook.kinds)) == ("idle", 1)

    def refuse(kind, document):
        raise OSError("exceeded quota")

    monkeypatch.setattr(release.api, "create", refuse)
    release.trained.save(40)
    assert (release.look(), release.look(), len(hook.kinds)) == ("looking", "looking", 2)
    assert "exceeded quota" in release.scorings[0].problem

    monkeypatch.delattr(release.api, "create")
    monkeypatch.setattr(evaluator, "RETRY_AFTER_S", ())
    release.end("x")
    release.look()
    release.end_job()
    assert (release.look(), release.scorings[0].finished, len(hook.kinds)) == ("failed", True, 3)


def test_on_the_runs_own_nodes_it_waits_for_every_phase_and_export_and_gives_way_to_a_new_one(scored):
    release = scored(SMALL | {"phases": [{"name": "a"}, {"name": "b"}]})
    release.trained.save(20)
    for name in ("x-a-data", "x-b-data", "x-a", "x-b"):
        release.end(name)
        assert (release.look(), release.items("Job"), release.items("Pod")) == ("deferred deferred", [], [])
    release.end("x-b-export", "Failed")
    assert (release.look(), len(release.items("Job"))) == ("scoring scoring", 1)
    release.end("x-b-export", None)
    assert (release.look(), release.items("Job"), release.items("Pod")) == ("deferred deferred", [], [])


@pytest.mark.thorough
def test_evaluate_keeps_off_a_live_runs_nodes_and_update_moves_the_evaluator_alone(apiserver, namespace):
    target, where = Target(kubeconfig=apiserver.kubeconfig, namespace=namespace), ("--kubeconfig", apiserver.kubeconfig)
    on_a_claim = {"artifacts.bucket": None, "volumes.mounts": ["claim:/artifacts"], "artifacts.folder": "/artifacts/x"}
    helm.install(Request(name="x", namespace=namespace).with_values(SMALL | on_a_claim), target)
    cluster, where = connect(target), (*where, "-n", namespace)
    assert cli("evaluate", "x", *where).code == cli("evaluate", "x", "--set", "evaluator.queue=q", *where).code == 2
    done = cli("evaluate", "x", "--step", 20, "--set", "evaluator.nodePool=scorers", "--json", *where)
    jobset = cluster.get(kinds.JOBSET, done.json["installed"])
    (scorer,) = pod_sets(jobset)
    assert scorer.spec["containers"][0]["command"][-3:] == ["evaluate", "--on-demand", "--step=20"]
    assert (chain.QUEUE in jobset["metadata"]["labels"], list(scorer.spec["nodeSelector"].values())) == (
        False,
        ["scorers"],
    )

    before = read_run(cluster, "x").revision, cluster.get(kinds.JOBSET, "x")["metadata"]["uid"]
    for name in ("x-data", "x"):
        path = f"{apiserver.path(*JOBSETS, namespace)}/{name}/status"
        apiserver.call("PATCH", path, {"status": {"terminalState": "Completed"}})
    assert cli("update", "x", "--set", "evaluator.gpus=2", "--skip-checks", "--json", *where).json["in_place"]
    assert (read_run(cluster, "x").revision, cluster.get(kinds.JOBSET, "x")["metadata"]["uid"]) == before
    assert '"nvidia.com/gpu":2' in cluster.get(kinds.CONFIG_MAP, "x-evaluator")["data"][backlog.OBJECTS_FILE]
    assert [each["state"] for each in cli("status", "x", "--json", *where).json["evaluation"]] == ["deferred"]
