"""Plain `helm upgrade`: what the chart refuses on a real API server, and what the pods make of the rest."""

import json
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from pilothouse.clients import helm
from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render
from pilothouse_pod.node import changes
from pilothouse_pod.node.pod import Past
from pilothouse_pod.records import chain, jsonform
from pilothouse_pod.records.log_lines import CHANGE, CHANGE_REFUSED, incidents_in
from pilothouse_pod.spec.allocation import ALLOCATION_FILE, Allocation
from pilothouse_pod.spec.resolve import resolve
from pilothouse_pod.supervisor.checks.resume import steps_left
from support.checkpoint_folders import Trained
from support.commands import chart
from support.launchers import Recorder, run_script
from support.pods import pod_of

JOBSETS = ("jobset.x-k8s.io/v1alpha2", "JobSet")
TRAINS = "training.engine=smoke,training.mode=train,training.steps=100,artifacts.bucket=logs,queue=q"


class Release:
    def __init__(self, api, namespace, values, program="helm"):
        self.api, self.namespace = api, namespace
        self.helm = [program, "--kubeconfig", api.kubeconfig, "-n", namespace]
        subprocess.run([*self.helm, "install", "x", helm.CHART, "--set", values], check=True, capture_output=True)

    def upgrade(self, values="queue=q"):
        """Returns Helm's error."""
        command = [*self.helm, "upgrade", "x", helm.CHART, "--reuse-values", "--set", values]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stderr if done.returncode else ""

    def revisions(self):
        return sum(each["type"] == "helm.sh/release.v1" for each in self.api.items("v1", "Secret", self.namespace))

    def run(self):
        found = self.api.call("GET", self.api.path("v1", "ConfigMap", self.namespace) + "/x-run")
        return json.loads(found["data"][ALLOCATION_FILE])["run"]

    def change(self, name, patch, part=""):
        return self.api.call("PATCH", f"{self.api.path(*JOBSETS, self.namespace)}/{name}{part}", patch)

    def jobsets(self):
        found = self.api.items(*JOBSETS, self.namespace)
        return {each["metadata"]["name"]: (each["spec"], chain.is_gated(each)) for each in found}


@pytest.mark.parametrize("program", ["helm", "helm3"])
def test_an_upgrade_changes_the_run_and_leaves_the_jobsets_as_others_have_made_them(apiserver, namespace, program):
    release = Release(apiserver, namespace, f"{TRAINS},training.task=sft,training.export.enabled=true", program)
    for name, suspend in (("x-import", False), ("x-data", True)):  # the second is paused
        release.change(name, {"metadata": {"annotations": {chain.GATE: None}}, "spec": {"suspend": suspend}})
    jobs = release.jobsets()["x"][0]["replicatedJobs"]
    jobs[0]["template"]["spec"]["template"]["spec"]["tolerations"].append({"key": "of-the-flavor"})  # as Kueue does
    release.change("x", {"spec": {"replicatedJobs": jobs}})
    jobsets, before = release.jobsets(), release.run()

    assert not release.upgrade("training.learningRate=1e-4,training.steps=100000")

    assert release.jobsets() == jobsets
    assert release.run()["revision"] != before["revision"]
    assert release.run()["resilience"]["graceS"] == before["resilience"]["graceS"]


def test_what_cannot_change_in_place_is_refused_before_a_revision_is_stored(apiserver, namespace):
    release = Release(apiserver, namespace, f"{TRAINS},training.task=sft")
    for values, named in (
        ("workload.image=other:1", "workload.image"),
        ("workload.gpus=4", "workload.gpus"),
        ("training.task=lora", "training.task"),
        ("training.sequenceLength=64", "training.sequenceLength"),
        ("training.checkpoint.folder=/artifacts/other", "training.checkpoint.folder"),
        ("workload_launcher=exit 0", "workload_launcher"),
        ("resilience.saveTimeout=16m", "the pods"),
    ):
        refusal = release.upgrade(values)
        assert named in refusal
        assert "[needs-replace]" in refusal
    release.change("x", {"status": {"terminalState": "Completed"}}, "/status")
    assert "[needs-replace]" in release.upgrade("training.steps=200")
    assert release.revisions() == 1
    assert not release.upgrade()


def test_a_benchmark_is_one_jobset_and_takes_only_an_upgrade_that_changes_nothing(apiserver, namespace):
    assert {each["kind"] for each in chart("queue=q").objects} == {"ConfigMap", "ComputeDomain", "JobSet"}
    release = Release(apiserver, namespace, "training.engine=smoke,queue=q,workload.hfToken=abcdefgh12345678")
    assert not release.upgrade()
    assert "[needs-replace]" in release.upgrade("training.steps=7")


def test_a_token_can_be_renewed_but_no_other_credential_and_neither_is_in_a_digest(apiserver, namespace):
    def secrets(token, password):
        return f"workload.hfToken={token},workload.envs[0].name=DB_PASSWORD,workload.envs[0].value={password}"

    one, other = (chart(TRAINS, secrets(each, each)) for each in ("abcd1234", "efgh5678"))
    assert one.of_kind("ConfigMap") == other.of_kind("ConfigMap")
    release = Release(apiserver, namespace, f"{TRAINS},{secrets('abcd1234', 'abcd1234')}")
    assert not release.upgrade(secrets("efgh5678", "abcd1234"))
    assert "[needs-replace]" in release.upgrade(secrets("efgh5678", "efgh5678"))


def test_a_derived_length_of_the_prepared_data_is_fixed_too():
    def fixed(*sets):
        return chart(*sets, recipe="own-finetune").source("configmap-fixed.yaml")

    assert fixed() == fixed("training.learningRate=1e-6") != fixed("training.precision=fp8_cs")


@cache
def allocation_text(*sets):
    rendered = render(request_for(None).with_set(TRAINS, *sets), may_be_refused=True)
    return yaml.safe_load(rendered.source("configmap-run.yaml"))["data"][ALLOCATION_FILE]


@pytest.fixture
def allocation(tmp_path):
    """Of a run that has saved steps 10 and 20, and has accepted its values."""

    def build(*sets):
        loaded = jsonform.load(Allocation, json.loads(allocation_text(*sets)))
        checkpoint = replace(loaded.run.checkpoint, folder=str(tmp_path))
        return replace(loaded, run=replace(loaded.run, checkpoint=checkpoint))

    trained = Trained(tmp_path)
    trained.begin()
    trained.save(10, 20)
    changes.accept(build(), "uid")
    return build


@pytest.mark.parametrize(
    ("change", "is_taken"),
    [
        ("training.learningRate=1e-4", True),
        ("training.steps=20", True),
        ("training.steps=19", False),
        ("training.warmupSteps=500", False),
        ("training.checkpoint.step=10", False),
        ("training.checkpoint.step=10,training.checkpoint.rollbackId=a", True),
        ("training.checkpoint.step=15,training.checkpoint.rollbackId=a", False),
        ("workload.gpus=4", False),  # as `kubectl apply` could bring it
    ],
)
def test_a_pod_starts_from_changed_values_only_if_the_checkpoints_allow_them(allocation, change, is_taken):
    asked = allocation(change)
    assert changes.in_force(asked, "uid", may_change=True) == (asked if is_taken else allocation())
    assert changes.in_force(asked, "uid", may_change=False) == allocation()
    assert changes.in_force(asked, "another release", may_change=True) == asked


def test_a_refused_rollback_does_not_happen_later_when_its_step_has_been_saved(allocation, tmp_path, monkeypatch):
    asked = allocation("training.checkpoint.step=30,training.checkpoint.rollbackId=a")
    monkeypatch.setattr(changes, "mounted", lambda: asked)
    assert "30" in next(changes.watch(allocation().run, "uid"))
    Trained(tmp_path).save(30)
    assert changes.in_force(asked, "uid", may_change=True) == allocation()


class Upgrader(Recorder):
    """Changes the ConfigMap and the pods' mounts as Helm and the kubelet would."""

    def __init__(self, first_change):
        super().__init__()
        self.first_change = first_change

    def rendered(self, rendered):
        self.data = next(each["data"] for each in rendered.objects if ALLOCATION_FILE in each.get("data", ()))
        self.revise("first")

    def revise(self, revision, fixed=None, **settings):
        def revised(text):
            content = json.loads(text)
            content["run"]["revision"] = revision
            return json.dumps(content | {"fixed": fixed or {}, "settings": content["settings"] | settings})

        self.data[ALLOCATION_FILE] = revised(self.data[ALLOCATION_FILE])
        for pod in self.pods[:2]:
            file = Path(pod.container.env["PILOTHOUSE_ALLOCATION_FILE"])
            file.with_suffix(".new").write_text(revised(file.read_text()))
            file.with_suffix(".new").replace(file)

    def output(self, pod, lines):
        super().output(pod, lines)
        if b"training in attempt 0" in lines and pod.index == 0:
            self.revise(**self.first_change)
        if "fixed" in self.first_change and any(each.kind == CHANGE_REFUSED for each in incidents_in(lines)):
            self.revise("second")


SAVES_ON_SIGTERM = """meet; [[ $PILOTHOUSE_RESTART_ATTEMPT == 0 ]] || {{ step 100; exit 0; }}
trap 'echo saved; exit 0' TERM; step {step}; echo training in attempt 0; while :; do sleep 0.1; done"""


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 100], ids=["early", "after the last step"])
def test_running_pods_save_and_restart_uncounted_for_a_change_that_they_accept(tmp_path, step):
    values = {"training.checkpoint.folder": str(tmp_path / "checkpoints"), "workload.max_workload_restarts": 0}
    upgrader = Upgrader({"revision": "refused", "fixed": {"queue": "another"}})

    run = run_script(SAVES_ON_SIGTERM.format(step=step), tmp_path, values | {"training.steps": 100}, upgrader)

    assert (run.outcome.succeeded, run.exit_codes[0], run.exit_codes[2:]) == (True, 143, [0, 0])
    assert [each.kind for each in incidents_in(run.log(0, 0).encode())] == [CHANGE_REFUSED, CHANGE]
    assert all("saved" in run.log(index, 0) for index in (0, 1))
    assert [run.record("start.json", 1, attempt)["run"]["revision"] for attempt in (0, 1)] == ["first", "second"]


@pytest.mark.slow
def test_new_values_that_fail_the_checks_before_the_launch_give_way_to_the_old_ones(tmp_path):
    values = {"training.engine": "smoke", "training.mode": "train", "training.steps": 100, "checks.earlyStop": False}
    upgrader = Upgrader({"revision": "mistyped", "data.paths": [str(tmp_path / "missing")]})

    run = run_script(SAVES_ON_SIGTERM.format(step=1), tmp_path, values, upgrader)

    assert (run.outcome.succeeded, run.exit_codes) == (True, [143, 143, 143, 143, 0, 0])
    revisions = [run.record("start.json", 0, attempt)["run"]["revision"] for attempt in range(3)]
    assert revisions == ["first", "mistyped", "first"]
    assert [each.kind for each in incidents_in(run.log(0, 1).encode())] == [CHANGE_REFUSED]


def test_a_run_that_is_cut_to_its_last_checkpoint_is_exported_at_that_length(allocation):
    asked = allocation("training.steps=20")
    pod = replace(pod_of(past=Past(allocation=asked)), run=resolve(asked), jobset_uid="uid")
    attempt = SimpleNamespace(pod=pod, say=lambda line: None, finished=False)
    steps_left(attempt)
    assert attempt.finished
    assert changes.in_force(asked, "uid", may_change=False) == asked


def test_new_values_do_not_inherit_the_time_of_a_step(tmp_path):
    trained = Trained(tmp_path)
    trained.begin()
    trained.store.write(replace(trained.store.ledger(), step_s=2.0))
    assert trained.begin().step_s == 2.0
    trained.run = replace(trained.run, revision="a larger batch")
    assert trained.begin().step_s == 0


def test_a_programmes_later_phase_changes_alone_and_what_has_begun_or_ended_stays(apiserver, namespace):
    def phases(**steps):
        return ",".join(
            f"phases[{n}].name={name},phases[{n}].training.steps={count}"
            for n, (name, count) in enumerate(steps.items())
        )

    def revisions():
        found = {each["metadata"]["name"]: each for each in apiserver.items("v1", "ConfigMap", namespace)}
        runs = {
            name: json.loads(each["data"][ALLOCATION_FILE])["run"]
            for name, each in found.items()
            if name.endswith("-run")
        }
        return {run["phase"]["name"]: run["revision"] for run in runs.values()}

    release = Release(apiserver, namespace, f"{TRAINS},training.data.allowMock=true,{phases(a=10, b=10)}")
    release.change("x-a", {"status": {"terminalState": "Completed"}}, "/status")
    release.change("x-b", {"metadata": {"annotations": {chain.GATE: None}}})
    before = revisions()

    assert not release.upgrade(f"training.checkpoint.keep=5,{phases(a=10, b=20, c=5)}")
    assert set(release.jobsets()) == {"x-a", "x-b", "x-c", "x-c-export"}
    assert (revisions()["a"] == before["a"], revisions()["b"] == before["b"]) == (True, False)
    assert "the phase a has ended" in release.upgrade(phases(a=30, b=20, c=5))
    assert "the phase b has begun" in release.upgrade(phases(a=10, c=5))
    assert "the phase b has begun" in release.upgrade(phases(a=10, new=5, b=20, c=5))
    assert "x-c cannot be upgraded in place" in release.upgrade(phases(a=10, b=20, c=5) + ",phases[2].workload.gpus=4")
    single = [*release.helm, "upgrade", "x", helm.CHART, "--set", f"{TRAINS},training.data.allowMock=true"]
    assert b"a programme a single run" in subprocess.run(single, capture_output=True).stderr
    assert release.revisions() == 2
