import dataclasses
import io
import json
import shlex
import time
from unittest import mock

import pytest
from operate_rig import FakeRun, install_another_chart, rendered

from pilothouse.clients import helm, kube
from pilothouse.clients.request import Request, Target
from pilothouse.clients.storage import open_storage
from pilothouse.releases.driver import users_values
from pilothouse.status.progress import Progress
from pilothouse.status.snapshot import read_run
from pilothouse_pod.records.artifact_format import LAST_PAUSE
from support.checkpoint_folders import Trained
from support.commands import cli


@pytest.fixture
def queued(apiserver, namespace):
    return FakeRun(apiserver, namespace, rendered("queue=a4x", "artifacts.bucket=logs"))


def test_a_queued_run_is_paused_through_its_workload(queued):
    queued.admit()
    result = queued.cli("pause", "x")
    assert result.code == 0 and "start again from its first step" in result.err
    assert queued.read(queued.workload)["spec"]["active"] is False
    assert "suspend" not in queued.read(queued.jobset)["spec"]
    assert queued.status()["phase"] == "paused" and "already paused" in queued.cli("pause", "x").out
    assert "Resumed" in queued.cli("resume", "x").out and queued.read(queued.workload)["spec"]["active"] is True
    assert "not paused" in queued.cli("resume", "x").out


def test_a_run_without_a_queue_is_suspended(apiserver, namespace):
    run = FakeRun(apiserver, namespace, rendered())
    assert run.cli("pause", "x").code == 0 and run.status()["phase"] == "paused"
    assert run.cli("resume", "x").code == 0 and run.read(run.jobset)["spec"]["suspend"] is False


def test_pause_waits_for_the_pods_when_asked(queued):
    queued.admit()
    pod = queued.pod(0)
    late = queued.cli("pause", "x", "--wait", "--timeout", 0)
    assert late.code == 1 and "still has 1 pod" in late.err
    queued.remove(pod)
    assert queued.cli("pause", "x", "--wait").code == 0


def test_what_cannot_be_paused_says_why(queued):
    assert "no Workload" in queued.cli("pause", "x").err
    queued.admit()
    admin = queued.kubeconfig
    queued.as_viewer(("jobset.x-k8s.io", "jobsets"), ("kueue.x-k8s.io", "workloads"))
    denied = queued.cli("pause", "x")
    assert denied.code == 1 and 'cannot patch resource "workloads"' in denied.err
    queued.kubeconfig = admin
    queued.end()
    assert "has ended" in queued.cli("resume", "x").err


@pytest.fixture
def installed(apiserver, namespace):
    request = Request(name="x", sets=("queue=a4x", "artifacts.bucket=logs"))
    helm.install(request, Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
    return FakeRun(apiserver, namespace, rendered(*request.sets), create=False)


def test_a_pause_is_recorded_where_the_next_pod_reads_it_and_only_if_it_stopped_the_pods(installed):
    def recorded():
        return installed.read({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x-pause"}}).get("data")

    installed.admit()
    assert installed.cli("pause", "x").code == installed.cli("resume", "x").code == 0
    assert not recorded()  # it had no pods, as after an eviction

    volume = installed.pod(0)["spec"]["volumes"][0]
    before = time.time()
    assert installed.cli("pause", "x").code == 0
    at_the_pause = recorded()
    assert installed.cli("pause", "x").code == installed.cli("resume", "x").code == 0
    assert recorded() == at_the_pause
    assert {"configMap": {"name": "x-pause", "optional": True}} in volume["projected"]["sources"]
    assert before - 1 < float(at_the_pause[LAST_PAUSE]) <= time.time()


def test_a_release_from_before_pauses_were_recorded_is_paused_all_the_same(queued):
    queued.admit()
    queued.pod(0)
    assert queued.cli("pause", "x").code == 0 and queued.status()["phase"] == "paused"


def remains(run):
    kinds = [("v1", "ConfigMap"), ("v1", "Secret"), ("jobset.x-k8s.io/v1alpha2", "JobSet")]
    kinds.append(("resource.nvidia.com/v1beta1", "ComputeDomain"))
    return [item["metadata"]["name"] for kind in kinds for item in run.api.items(*kind, run.namespace)]


def test_delete_asks_before_ending_a_running_job(installed, monkeypatch):
    installed.admit()
    installed.stages(workload="ready")
    for answer in ("", "no\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        result = installed.cli("delete", "x")
        assert result.code == 1 and "running on 256 GPUs" in result.err and "--yes" in result.err
        assert "x" in remains(installed)
    monkeypatch.setattr("sys.stdin", io.StringIO("Y\r\n"))
    assert installed.cli("delete", "x").out == "Deleted x. Its artifacts stay in gs://logs/x.\n"
    assert remains(installed) == []
    assert installed.cli("delete", "x").code == 2


@pytest.mark.parametrize("situation", ["yes", "queued", "no JobSet"])
def test_delete_does_not_ask_otherwise(installed, situation):
    if situation == "yes":
        installed.admit()
    elif situation == "no JobSet":
        installed.remove(installed.jobset)
    result = installed.cli("delete", "x", *(["--yes"] if situation == "yes" else []))
    assert (result.code, result.err, remains(installed)) == (0, "", [])


def test_delete_leaves_other_releases_alone(queued, tmp_path):
    install_another_chart("db", queued.kubeconfig, queued.namespace, tmp_path)
    before = remains(queued)
    assert "helm uninstall db" in queued.cli("delete", "db", "--yes").err
    assert "not installed with Helm" in queued.cli("delete", "x", "--yes").err
    assert remains(queued) == before


@pytest.fixture
def training(apiserver, namespace, tmp_path, monkeypatch):
    """A running release whose bucket is a local folder, with checkpoints 10 and 20."""
    sets = ("queue=a4x", "artifacts.bucket=logs", "training.mode=train", "training.data.paths={/artifacts/a}")
    request = Request(name="x", sets=(*sets, "training.checkpoint.skipSteps=3", "workload.hfToken=hf_secret"))
    helm.install(request, Target(kubeconfig=apiserver.kubeconfig, namespace=namespace))
    monkeypatch.setattr("pilothouse.status.checkpoints.open_storage", lambda url: open_storage(tmp_path))
    run = FakeRun(apiserver, namespace, rendered(*sets), create=False)
    run.trained = Trained(tmp_path / "checkpoints").save(10, 20)
    run.admit()
    run.stages(workload="ready")
    return run


def test_delete_keeps_the_compute_domain_until_the_pods_have_saved(training):
    pod, before = training.pod(0), remains(training)
    late = training.cli("delete", "x", "--yes", "--timeout", 0)
    assert (late.code, remains(training)) == (1, before) and "It is paused, and nothing is removed" in late.err
    assert training.read(training.workload)["spec"]["active"] is False
    assert training.cli("delete", "x", "--timeout", 0).code == 1
    training.remove(pod)
    assert (training.cli("delete", "x").code, remains(training)) == (0, [])


def test_delete_now_does_not_wait(training):
    training.pod(0)
    assert (training.cli("delete", "x", "--yes", "--now").code, remains(training)) == (0, [])


def test_rollback_refuses_before_it_stops_anything_and_then_keeps_all_other_values(training):
    assert [each["step"] for each in training.cli("checkpoints", "x", "--json").json] == [10, 20]
    for words, message in (
        (("--step", 15), "The steps that it has are 10, 20."),
        (("--step", 10, "--skip", "14-12"), 'has "14-12"'),
        (("--step", 10, "--skip", "8-9"), "lies before step 11"),
    ):
        refused = training.cli("rollback", "x", *words)
        assert (refused.code, message in refused.err) == (2, True), refused.err
    assert training.cli("rollback", "x", "--step", 10, "--dry-run").code == 0
    assert training.read(training.workload)["spec"]["active"] is True
    target = Target(kubeconfig=training.kubeconfig, namespace=training.namespace)
    before = helm.values_of("x", target)
    done = training.cli("rollback", "x", "--step", 10, "--skip", "12-14")
    assert "go back to step 10, skipping steps 3, 12-14" in done.out and "`pilothouse data x --step 12`" in done.err
    after = users_values(helm.values_of("x", target))
    assert after["training"].pop("checkpoint") == {"step": 10, "skipSteps": ["3", "12-14"], "rollbackId": mock.ANY}
    del before["training"]["checkpoint"]
    assert after == before and training.read(training.jobset)["metadata"]["uid"] == training.uid


def test_a_step_that_is_pruned_while_the_run_stops_leaves_the_run_as_it_was(training, monkeypatch):
    monkeypatch.setattr(helm, "can_upgrade", lambda *_: False)  # as for a run of an earlier release
    monkeypatch.setattr("pilothouse.releases.driver.Driver.wait_for_pods", lambda *_: training.trained.save(30))
    assert "are 20, 30" in training.cli("rollback", "x", "--step", 10).err
    assert training.read(training.workload)["spec"]["active"] is True


def test_a_pause_names_the_step_that_was_saved(training):
    assert training.status()["saved_steps"] == {}
    with mock.patch("pilothouse.releases.driver.Driver.wait_for_pods", lambda *_: training.trained.save(23)):
        assert "step 23" in training.cli("pause", "x", "--wait").out
    assert training.status()["saved_steps"] == {"x": 23} and "step 23" in training.cli("status", "x").out


def values(run):
    return users_values(helm.values_of("x", Target(kubeconfig=run.kubeconfig, namespace=run.namespace)))


def test_update_shows_the_difference_and_installs_only_once_the_pods_have_saved(training):
    before, pod = values(training), training.pod(0)
    change = ("update", "x", "--set", "training.learningRate=1e-4,workload.hfToken=hf_another", "--skip-checks")
    change += ("--set", "workload.image=another")
    dry = training.cli(*change, "--dry-run")
    assert "  training.learningRate: unset -> 1e-4\n" in dry.out and "Memory " in dry.out
    assert "workload.hfToken: [redacted] -> [redacted]" in dry.out and "hf_" not in dry.out + dry.err
    assert training.read(training.workload)["spec"]["active"] is True

    assert training.cli(*change, "--timeout", 0).code == 1 and values(training) == before
    assert training.cli("update", "x", "--undo").code == 0  # which only has to resume it
    assert training.read(training.workload)["spec"]["active"] is True

    training.remove(pod)
    with mock.patch("pilothouse.releases.driver.Driver.wait_for_pods", lambda *_: training.trained.save(23)):
        done = training.cli(*change, "--json").json
    assert (done["updated"], done["saved_step"]) == (True, 23)
    before["workload"]["image"] = "another"
    before["training"]["learningRate"], before["workload"]["hfToken"] = "1e-4", "hf_another"
    assert values(training) == before and training.read(training.jobset)["metadata"]["uid"] != training.uid
    assert "has those values already" in training.cli(*change).out


def test_update_refuses_before_it_stops_anything(training):
    for change, message in (
        ("training.checkpoint.step=10", "pilothouse rollback"),
        ("training.steps=15", "has reached 20"),
        ("workload.gpus=100", "does not divide"),
        ("training.lerningRate=1", "did you mean training.learningRate?"),
    ):
        refused = training.cli("update", "x", "--set", change)
        assert (refused.code > 0, message in refused.err) == (True, True), refused.err
    assert "could never start" in training.cli("update", "x", "--set", "workload.serviceAccountName=gone").err
    assert "no earlier values" in training.cli("update", "x", "--undo").err
    assert training.read(training.workload)["spec"]["active"] is True


def installed_run(run):
    return read_run(kube.connect(Target(kubeconfig=run.kubeconfig, namespace=run.namespace)), "x")


def test_update_keeps_the_rate_and_the_batch_and_asks_the_pods_for_its_change(training, monkeypatch):
    began = installed_run(training)
    report_progress(monkeypatch, step=20)
    for steps in (100_000, 200_000):  # the second time, the values no longer show what it began with
        assert training.cli("update", "x", "--set", f"training.steps={steps}", "--skip-checks", "--json").json[
            "in_place"
        ]
        run = installed_run(training)
        assert (run.learning_rate, run.global_batch_size) == (began.learning_rate, began.global_batch_size)
        assert run.checkpoint.change_id and values(training)["training"].keys() == {
            "mode",
            "data",
            "checkpoint",
            "steps",
        }
    refused = training.cli("update", "x", "--set", "workload.gpus=192", "--skip-checks")
    assert refused.code == 2 and f"global batch size of {began.global_batch_size}" in refused.err


@pytest.mark.thorough
def test_a_decay_that_starts_now_allows_for_the_steps_that_are_made_meanwhile(training, monkeypatch):
    wsd = "training.schedule=wsd,training.steps=10000"
    assert training.cli("update", "x", "--set", wsd, "--skip-checks").code == 0
    report_progress(monkeypatch, step=2000, step_time_s=10)
    done = training.cli("update", "x", "--decay-now", "--skip-checks", "--json").json
    curve = installed_run(training).curve
    assert 2000 + 120 / 10 <= curve.falls < 2020 and curve.end - curve.falls == 1000
    assert (done["in_place"], done["rate_jump"]) == (True, None)


def test_a_finished_run_takes_new_data_only_with_more_steps(training):
    training.trained.run = dataclasses.replace(installed_run(training), checkpoint=training.trained.run.checkpoint)
    training.trained.save(50).begin()
    training.end()
    data = ("--set", "training.data.paths={/artifacts/b}")
    refused = training.cli("update", "x", *data, "--skip-checks")
    assert refused.code == 2 and "/artifacts/a, and is /artifacts/b" in refused.err
    again = (
        "deploy",
        "--name",
        "y",
        "--queue",
        "a4x",
        "--bucket",
        "logs",
        "--set=training.mode=train,training.steps=60",
    )
    with mock.patch("pilothouse.releases.deploy.check_cluster"):
        refused = training.cli(*again, *data)
    assert refused.code == 2 and "training.checkpoint.changeId" in refused.err
    assert training.cli("update", "x", *data, "--set=training.steps=60", "--skip-checks").code == 0


def test_update_knows_that_a_run_has_finished_without_reading_its_folder(training, monkeypatch):
    assert training.cli("rollback", "x", "--step", 10).code == 0
    monkeypatch.setattr("pilothouse.releases.earlier_run.in_folder", lambda run: None)
    training.end()
    refused = training.cli("update", "x", "--set", "training.seed=6", "--skip-checks")
    assert refused.code == 2 and "training.seed was unset, and is 6" in refused.err


def test_undo_puts_back_a_rate_that_was_derived(training, monkeypatch):
    began = installed_run(training)
    report_progress(monkeypatch, step=20)
    assert training.cli("update", "x", "--set", "training.learningRate=0.01", "--skip-checks").code == 0
    assert training.cli("update", "x", "--undo").code == 0
    assert (
        installed_run(training).learning_rate == began.learning_rate
        and "globalBatchSize" not in values(training)["training"]
    )


def test_update_learns_what_the_pods_kept_from_their_summary(training, monkeypatch, tmp_path):
    kept = {"globalBatchSize": "64", "steps": "50"}
    (tmp_path / "summary.json").write_text(json.dumps({"training": kept}))
    monkeypatch.setattr("pilothouse.releases.earlier_run.open_storage", lambda url: open_storage(tmp_path))
    monkeypatch.setattr("pilothouse.releases.earlier_run.in_folder", lambda run: None)
    report_progress(monkeypatch, step=20)
    refused = training.cli("update", "x", "--set", "workload.gpus=192", "--skip-checks")
    assert refused.code == 2 and "global batch size of 64" in refused.err


def report_progress(monkeypatch, **progress):
    """The test API server has no kubelet, and so no logs."""
    monkeypatch.setattr("pilothouse.releases.driver.read_progress", lambda *_, **__: Progress(**progress))


@pytest.mark.parametrize("progress", [{"step": 17}, {"log_problem": "no kubelet"}], ids=["17 steps", "unknown steps"])
def test_only_discard_steps_lets_update_stop_a_run_that_has_no_checkpoints(installed, monkeypatch, progress):
    installed.admit()
    installed.stages(workload="ready")
    report_progress(monkeypatch, **progress)
    change = ("update", "x", "--set=training.steps=60", "--skip-checks", "--json")
    for words in (change, (*change, "--force", "--yes")):
        refused = installed.cli(*words)
        assert refused.code == 2 and "--discard-steps" in refused.err and str(progress.get("step", "")) in refused.err
    assert installed.read(installed.workload)["spec"]["active"] is True and "training" not in values(installed)
    assert installed.cli(*change, "--discard-steps").json["updated"] and values(installed)["training"] == {"steps": 60}


def test_only_force_lets_update_install_a_run_that_does_not_fit(installed):
    too_big = ("update", "x", "--gpus", "8", "-tp", "4", "-pp", "2", "--skip-checks", "--json")
    refused = installed.cli(*too_big, "--discard-steps")
    assert refused.code == 2 and "--force" in refused.err and "workload" not in values(installed)
    assert installed.cli(*too_big, "--force").json["updated"] and values(installed)["workload"]["gpus"] == "8"


def test_undo_discards_no_steps_either_unless_asked(installed, monkeypatch):
    assert installed.cli("update", "x", "--set=training.steps=60", "--skip-checks").code == 0
    updated = FakeRun(installed.api, installed.namespace, rendered("queue=a4x"), create=False)
    updated.admit()
    updated.stages(workload="ready")
    report_progress(monkeypatch, step=17)
    refused = updated.cli("update", "x", "--undo")
    assert refused.code == 2 and "--discard-steps" in refused.err and "training" in values(updated)
    assert updated.cli("update", "x", "--undo", "--discard-steps").code == 0 and "training" not in values(updated)


def test_undo_leaves_alone_another_charts_release_that_has_taken_the_name(installed, tmp_path):
    assert installed.cli("update", "x", "--set=training.steps=60", "--skip-checks").code == 0
    helm.uninstall("x", Target(kubeconfig=installed.kubeconfig, namespace=installed.namespace))
    install_another_chart("x", installed.kubeconfig, installed.namespace, tmp_path)
    before = remains(installed)
    refused = installed.cli("update", "x", "--undo")
    assert (refused.code, remains(installed)) == (2, before) and "helm uninstall x" in refused.err


@pytest.mark.parametrize("words", [("rollback", "x", "--step", 10), ("update", "x", "--set=owner=a", "--skip-checks")])
def test_if_the_new_release_fails_to_install_one_command_puts_the_old_one_back(training, words, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(helm, "can_upgrade", lambda *_: False)
    before = values(training)
    with mock.patch.object(helm, "install", side_effect=helm.HelmError("refused")):
        failed = training.cli(*words)
    (kept,) = tmp_path.glob("state/**/*.json")
    assert (failed.code, remains(training), kept.stat().st_mode & 0o077) == (1, [], 0)
    assert "hf_secret" not in failed.err
    assert cli(*shlex.split(failed.err.split("`")[-2])[1:]).code == 0 and values(training) == before
    assert training.cli("delete", "x").code == 0 and not kept.exists()


def test_rerun_takes_a_releases_values_to_folders_of_its_own(training, monkeypatch, tmp_path):
    monkeypatch.setattr("pilothouse.releases.rerun.open_storage", lambda url: open_storage(tmp_path))
    assert training.cli("rollback", "x", "--step", 10).code == 0
    assert training.cli("rerun", "x", "--name", "y", "--skip-checks", "--json").json["artifacts"] == "gs://logs/y"
    again = helm.values_of("y", Target(kubeconfig=training.kubeconfig, namespace=training.namespace))
    assert again["workload"]["hfToken"] == "hf_secret" and not again["training"]["checkpoint"].get("step")
