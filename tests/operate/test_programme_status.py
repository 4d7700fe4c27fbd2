"""`status`, `list`, `logs` and `diagnose` on a release with phases."""

import functools

import pytest
from operate_rig import FakeRun, script, step_line

from pilothouse import api
from pilothouse.status import next_stage
from pilothouse_pod.records import chain
from pilothouse_pod.spec.run import BESIDE_TRAINING
from support.checkpoint_folders import files_of, write
from support.loopback_bucket import LoopbackBucket
from support.made_programmes import STEP_TOKENS, render_phases, write_whole
from support.proxy import Proxy

PHASES = [
    {"name": "main", "training": {"steps": 100}},
    {"name": "anneal", "training": {"tokens": 20 * STEP_TOKENS, "data": {"raw": ["/text/best"]}}},
    {"name": "chat", "workload": {"gpus": 4}, "training": {"task": "sft", "data": {"chat": ["/text/chat"]}}},
]


@functools.cache
def rendered_phases():
    return render_phases(PHASES)


class FakeProgramme:
    """The release `x`, with a FakeRun for each phase."""

    def __init__(self, api, namespace, proxy):
        self.proxy, self.phases, parts = proxy, {}, rendered_phases()
        maps = {each["metadata"]["name"]: each for part in parts for each in part.of_kind("ConfigMap")}
        wanted = [each for name, each in maps.items() if name.endswith(("-run", "-programme"))]
        for each in (*wanted, *(jobset for part in parts for jobset in part.jobsets)):
            api.create({**each, "metadata": {**each["metadata"], "namespace": namespace}})
        for part in parts:
            self.phases[part.run.phase.name] = FakeRun(api, namespace, part, create=False)
            self.phases[part.run.phase.name].kubeconfig = proxy.kubeconfig
        self.main, self.anneal, self.chat = self.phases.values()
        self.cli, self.status = self.main.cli, self.main.status
        template = parts[0].of_kind("Deployment")[0]["spec"]["template"]
        metadata = {**template["metadata"], "name": "x-controller-5d8-abcde"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        self.controller = self.main.create(pod, {"phase": "Running"})

    def work(self, phase, stage, *lines):
        run = self.phases[phase]
        run.begin(stage)
        run.stages(**{stage: "ready"})
        pod = run.pod(run.jobs[stage]["spec"]["parallelism"] - 1, stage=stage)
        self.proxy.write(pod["metadata"]["name"], *lines)

    def train(self, phase, step, total):
        stage = next(name for name in self.phases[phase].jobsets if name not in BESIDE_TRAINING)
        self.work(phase, stage, *(step_line(each, seconds=10, total=total) for each in range(step - 5, step + 1)))

    def finish(self, phase, last_step):
        self.train(phase, last_step, last_step)
        self.phases[phase].end()

    def fail_data(self, phase):
        self.phases[phase].begin("data")
        self.phases[phase].end("Failed", "FailJobSetFailurePolicyAction")


@pytest.fixture
def programme(apiserver, namespace, tmp_path, monkeypatch):
    with Proxy(apiserver) as proxy, LoopbackBucket(tmp_path) as bucket:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url)
        yield FakeProgramme(apiserver, namespace, proxy)


def column(state, key):
    return [phase[key] for phase in state["phases"]]


def warned(state):
    return [warning["cause"] for warning in state["warnings"]]


def test_every_phase_is_shown_and_one_that_waits_for_long_is_not_held_up(programme, monkeypatch):
    monkeypatch.setattr(next_stage, "OVERDUE_S", -1)
    programme.train("main", 40, 100)
    programme.work("anneal", "data")
    state = programme.status()
    assert (state["name"], state["phase"], state["current_phase"], state["warnings"]) == ("x", "running", "main", [])
    assert column(state, "status") == ["training", "preparing", "waiting"]
    assert (column(state, "parent"), column(state, "waits_for")) == ([None, "main", "anneal"], ["", "", "anneal"])
    assert (column(state, "first_step"), column(state, "last_step")) == ([1, 101, 121], [100, 120, None])
    assert (state["step"], state["total_steps"], state["tokens_trained"]) == (40, None, 40 * STEP_TOKENS)
    assert (state["time_left_s"], state["phases"][0]["time_left_s"]) == (None, 600)
    assert state["artifacts"] == "gs://runs/x"
    text = programme.cli("status", "x").out
    assert all(words in text for words in ("training, 40%", "preparing data", "waiting for anneal"))

    programme.anneal.end()
    alone = programme.cli("status", "x-anneal", "--json").json
    assert (alone["phase"], alone["waits_for"], alone["waiting_helps"], alone["cause"]) == ("queued", "main", True, "")
    assert (alone["programme"], alone["origin_step"], alone["total_steps"], alone["warnings"]) == ("x", 100, 120, [])


def test_a_phase_whose_steps_begin_again_is_placed_after_its_parent(programme):
    programme.finish("main", 100)
    programme.finish("anneal", 120)
    programme.train("chat", 10, 30)
    state = programme.status()
    assert (column(state, "status"), column(state, "step_offset")) == (["done", "done", "training"], [0, 0, 120])
    assert (state["step"], state["total_steps"], state["gpus"], state["time_left_s"]) == (130, 150, 4, 200)
    assert state["time_to_end_s"] == state["phases"][2]["time_to_end_s"] and state["time_to_end_s"]["value"] >= 200
    assert (state["tokens_trained"], state["total_tokens"]) == (130 * STEP_TOKENS, 150 * STEP_TOKENS)
    assert programme.cli("status", "x-chat", "--json").json["step"] == 10


def test_the_list_shows_a_programme_once_whichever_phase_is_selected(programme):
    programme.finish("main", 100)
    programme.train("anneal", 110, 120)
    for flags in ((), ("-l", f"{chain.PHASE}=chat")):
        (listed,) = programme.cli("list", "--json", *flags).json
        assert (listed["name"], listed["phase"], listed["current_phase"]) == ("x", "running", "anneal")
        assert column(listed, "status") == ["done", "training", "queued"]


def test_a_later_phases_failed_data_shows_at_once_and_ends_the_programme_when_its_turn_comes(programme):
    programme.train("main", 40, 100)
    programme.fail_data("anneal")
    result = programme.cli("status", "x", "--json")
    assert (result.code, result.json["phase"], warned(result.json)) == (0, "running", ["phase_failed"])
    assert column(result.json, "status") == ["training", "failed", "blocked"]
    assert "anneal" in programme.cli("list").out
    programme.main.end()
    result = programme.cli("status", "x", "--json")
    assert (result.code, result.json["phase"], result.json["current_phase"]) == (1, "failed", "anneal")


def test_a_failed_phase_ends_the_programme_though_later_data_is_still_prepared(programme):
    programme.train("main", 40, 100)
    programme.work("anneal", "data")
    programme.main.end("Failed", "ReachedMaxRestarts")
    state = programme.status()
    assert (state["phase"], state["finished"], state["current_phase"]) == ("failed", True, "main")


def test_the_controller_is_the_programmes_and_its_absence_is_told_once(programme, monkeypatch):
    monkeypatch.setattr(next_stage, "NEW_POD_S", -1)
    programme.train("main", 40, 100)
    programme.work("anneal", "data")
    assert warned(programme.status()) == []
    programme.main.remove(programme.controller)
    (warning,) = programme.status()["warnings"]
    assert warning["cause"] == "controller_down" and "deployment x-controller " in warning["advice"]


def test_a_programme_with_a_deleted_phase_has_not_succeeded(programme):
    programme.finish("main", 100)
    programme.finish("anneal", 120)
    for jobset in programme.chat.jobsets.values():
        programme.chat.remove(jobset)
    state = programme.status()
    assert (state["phase"], state["cause"], state["current_phase"]) == ("blocked", "stage_deleted", "chat")


def test_a_watch_goes_through_the_phases_and_ends_with_the_last_export(programme):
    programme.train("main", 40, 100)
    left = script(
        programme.proxy,
        programme.main.end,
        lambda: programme.finish("anneal", 120),
        lambda: programme.finish("chat", 30),
        lambda: programme.chat.begin("export") or programme.chat.end(),
    )
    result = programme.cli("status", "x", "--watch", "--json")
    assert (result.code, left, result.json["succeeded"], result.json["step"]) == (0, [], True, 150)
    assert api.status("x", namespace=programme.main.namespace, kubeconfig=programme.proxy.kubeconfig).succeeded


def test_logs_and_diagnose_choose_a_phase_and_say_which(programme):
    programme.train("main", 40, 100)
    programme.work("anneal", "data", "no such file")
    programme.anneal.end("Failed", "FailJobSetFailurePolicyAction")
    current = programme.cli("logs", "x")
    assert step_line(40, seconds=10, total=100) in current.out and "phase main" in current.err
    assert (
        programme.cli("logs", "x", "--phase", "anneal").out == programme.cli("logs", "x-anneal").out == "no such file\n"
    )
    assert programme.cli("logs", "x", "--phase", "other").code == 2
    found = programme.cli("diagnose", "x", "--json").json
    assert (found["status"], found["phase"], found["stage"]) == ("failed", "anneal", "data")
    assert programme.cli("diagnose", "x", "--phase", "main", "--json").json["status"] == "unfinished"


def test_following_the_log_goes_on_with_the_next_phase(programme):
    programme.train("main", 100, 100)
    script(
        programme.proxy,
        lambda: (programme.main.end(), programme.train("anneal", 120, 120)),
        lambda: programme.anneal.end("Failed"),
    )
    lines = programme.cli("logs", "x", "-f").out.splitlines()
    assert [int(line.split()[3].rstrip("/")) for line in lines] == [*range(95, 101), *range(115, 121)]


def test_its_name_stands_for_its_folder(programme, tmp_path):
    write(files_of(write_whole(tmp_path / "x") / "phases/anneal/checkpoints", 30))
    assert programme.cli("report", "x", "--json").json["location"] == "gs://runs/x"
    assert programme.cli("report", "x-main", "--json").json["location"] == "gs://runs/x/phases/main"
    (listed,) = programme.cli("checkpoints", "x", "--json").json
    assert (listed["phase"], listed["step"]) == ("anneal", 30)


def test_a_viewer_without_config_maps_sees_the_phases_in_order(programme):
    programme.train("main", 40, 100)
    programme.main.as_viewer(("jobset.x-k8s.io", "jobsets"))
    assert column(programme.status(), "name") == ["main", "anneal", "chat"]
