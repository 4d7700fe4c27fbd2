"""`update` and `rollback` of a programme, with real Helm and a real API server. tests/e2e has Kueue and the pods."""

import pytest
from programme_rig import Programme

from pilothouse.clients import helm, kube
from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import label, name_of
from pilothouse.errors import InputError
from pilothouse.releases import handover, in_place, spare_workloads
from pilothouse.status.snapshot import JOB_UID, read_run
from pilothouse_pod.records import chain


@pytest.fixture
def x(apiserver, namespace, tmp_path, monkeypatch):
    """Its first phase trains, and has saved step 300."""
    monkeypatch.setattr(handover, "_KUEUE_S", 0)
    x = Programme(apiserver, namespace, tmp_path, monkeypatch)
    assert x.deploy("--skip-checks").code == 0
    x.queue_all()
    x.start("main")
    x.planned = x.runs()
    x.main = x.train(x.planned["main"], 300)
    return x


def update(x, *words):
    """Returns what became of each phase."""
    result = x.cli("update", *words, "--skip-checks", "--json")
    assert result.code == 0, result.err
    x.last = result.json
    return {each["name"]: each["change"] for each in x.last["phases"]}


def refusal(x, *words):
    before = x.uids(), helm.values_of("x", x.target)
    result = x.cli(*words)
    assert (result.code, (x.uids(), helm.values_of("x", x.target))) == (2, before), result.err
    return result.err


def run_of(x, phase):
    return read_run(x.cluster, f"x-{phase}")


def to_the_anneal(x):
    x.main.save(1000)
    x.finish("main")
    x.start("anneal")
    return x.train(x.planned["anneal"], 1050, 1100)


def test_later_phases_are_changed_replaced_and_added_while_the_first_trains_on(x):
    uids, revision = x.uids(), run_of(x, "main").revision
    x.values["phases"][1]["training"]["steps"] = 400
    x.values["phases"][2]["workload"] = {"gpus": 8}
    x.values["phases"].append({"name": "more", "inherit": "optimizer", "training": {"steps": 20}})
    assert update(x, "x", "-f", x.file) == {"anneal": "in_place", "long": "anew", "more": "added"}
    assert (run_of(x, "main").revision, run_of(x, "anneal").own_steps, run_of(x, "long").gpus) == (revision, 400, 8)
    same = {name for name, uid in x.uids().items() if uids.get(name) == uid}
    assert (same, x.uids().keys() - same) == ({"x-main", "x-anneal"}, {"x-long", "x-more", "x-more-export"})
    assert x.last["keeps_nodes"] is True and x.workload_of("main")["spec"]["active"]


@pytest.mark.thorough
def test_a_replaced_phase_gets_a_workload_as_old_as_the_programme_or_is_said_to_lose_its_place(x, monkeypatch):
    upgrade, patch = helm.upgrade, kube.Cluster.patch

    def adopt(cluster, kind, name, change):
        """As Kueue does with a prebuilt Workload."""
        patched = patch(cluster, kind, name, change)
        if spare := label(patched, handover.PREBUILT):
            patch(cluster, kinds.WORKLOAD, spare, {"metadata": {"labels": {JOB_UID: patched["metadata"]["uid"]}}})
        return patched

    monkeypatch.setattr(helm, "upgrade", lambda *arguments: (upgrade(*arguments), x.queue_all()))
    monkeypatch.setattr(kube.Cluster, "patch", adopt)
    spares = list(map(name_of, spare_workloads.spares_of(x.cluster, x.planned["long"])))
    update(x, "x-anneal", "--gpus", 8)
    workload = x.workload_of("anneal")
    assert name_of(workload) in spares and workload["spec"]["active"] and chain.is_gated(workload)
    assert x.last["phases"][0]["keeps_place"] and not label(x.jobset_of("anneal"), handover.PREBUILT)

    for spare in spare_workloads.spares_of(x.cluster, x.planned["long"]):
        x.cluster.delete(kinds.WORKLOAD, name_of(spare))
    update(x, "x-long", "--gpus", 8, "--dry-run")
    assert x.last["phases"][0]["keeps_place"] is False


@pytest.mark.thorough
def test_one_phase_is_changed_by_its_name_or_its_index_and_that_is_undone(x):
    assert update(x, "x-main", "--set", "training.steps=2000") == {"main": "in_place"}
    main = run_of(x, "main")
    assert update(x, "x", "--set", "phases[2].training.steps=60") == {"long": "in_place"}
    assert (run_of(x, "main"), main.steps, run_of(x, "long").steps) == (main, 2000, 60)
    assert update(x, "x-long", "--gpus", 8) == {"long": "anew"}
    assert x.cli("update", "x", "--undo").code == 0
    assert (run_of(x, "main"), run_of(x, "long").gpus, run_of(x, "long").steps) == (main, 4, 60)


@pytest.mark.thorough
def test_what_cannot_take_effect_is_refused_with_nothing_changed(x):
    assert "has reached 300" in refusal(x, "update", "x-main", "--set", "training.steps=200")
    assert "pilothouse update x`" in refusal(x, "update", "x-main", "--queue", "other")
    to_the_anneal(x)
    assert "update x-anneal --set" in refusal(x, "update", "x", "--set", "training.learningRate=0.01")
    assert "training.steps=1000" in refusal(x, "update", "x-main", "--set", "training.steps=2000")
    assert "pilothouse branch x-main" in refusal(x, "rollback", "x-main", "--step", 300)
    x.values["phases"].insert(1, {"name": "between", "training": {"steps": 5}})
    assert "from: main" in refusal(x, "update", "x", "-f", x.file)
    del x.values["phases"][1:3]
    assert "anneal has begun" in refusal(x, "update", "x", "-f", x.file)


@pytest.mark.thorough
def test_a_longer_decay_shows_the_jump_in_the_rate(x):
    to_the_anneal(x)
    assert update(x, "x-anneal", "--set", "training.steps=400") == {"anneal": "in_place"}
    assert x.last["rate_jump"] == pytest.approx({"step": 1101, "before": 0.001 * 100 / 200, "after": 0.001 * 300 / 400})


@pytest.mark.thorough
def test_the_decay_starts_now_by_ending_the_phase_before_it(x):
    assert x.cli("pause", "x").code == 0
    assert update(x, "x", "--decay-now") == {"main": "in_place"}
    assert (run_of(x, "main").steps, x.last["rate_jump"]) == (300, None)
    assert all(x.workload_of(phase)["spec"]["active"] for phase in x.planned)


@pytest.mark.thorough
def test_a_rollback_takes_the_current_phase_and_outlasts_the_users_file(x):
    to_the_anneal(x)
    assert x.cli("rollback", "x", "--step", 1050, "--skip", "1060-1070").code == 0
    anneal = run_of(x, "anneal")
    assert (anneal.checkpoint.step, len(anneal.checkpoint.skip_steps)) == (1050, 1)
    assert update(x, "x", "-f", x.file) == {} and run_of(x, "anneal") == anneal


@pytest.mark.thorough
def test_a_failed_phase_is_mended_and_a_finished_programme_gets_another_phase(x):
    to_the_anneal(x).save(1200)
    x.finish("anneal")
    x.finish("long", "Failed")
    assert update(x, "x-long", "--set", "training.learningRate=1e-5") == {"long": "anew"}
    assert "status" not in x.jobset_of("long")
    x.finish("long")
    uids = x.uids()
    assert "every phase has ended" in refusal(x, "update", "x", "--set", "priority=high")
    assert update(x, "x", "--set", "phases[3].name=more,phases[3].inherit=weights,phases[3].training.steps=9") == {
        "more": "added"
    }
    assert x.uids().items() > uids.items() and run_of(x, "more").phase.parent == "long"


@pytest.mark.thorough
def test_if_the_pods_refuse_their_part_the_replaced_phases_are_put_back_too(x, monkeypatch):
    def refuse(_):
        raise InputError("its pods refused the change")

    monkeypatch.setattr(in_place.Answer, "wait", refuse)
    before = helm.values_of("x", x.target), run_of(x, "main"), run_of(x, "long")
    result = x.cli("update", "x", "--set", "phases[0].training.steps=2000,phases[2].workload.gpus=8", "--skip-checks")
    assert result.code == 2, result.err
    assert (helm.values_of("x", x.target) | {"ofPhases": {}}, run_of(x, "main"), run_of(x, "long")) == (
        before[0] | {"ofPhases": {}},
        *before[1:],
    )


@pytest.mark.thorough
def test_undo_brings_back_a_phase_that_an_interrupted_update_had_removed(x, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(helm, "upgrade", interrupt)
        assert "--undo" in x.cli("update", "x-long", "--gpus", 8, "--skip-checks").err
    assert not x.cluster.get(kinds.JOBSET, "x-long")
    assert x.cli("update", "x-long", "--undo").code == 0 and run_of(x, "long").gpus == 4


@pytest.mark.thorough
def test_another_copy_of_pilothouse_replaces_the_code_and_every_phase_that_is_left(x, request):
    to_the_anneal(x)
    request.getfixturevalue("whole_chart")
    assert update(x, "x-long", "--set", "training.steps=60") == {"anneal": "anew", "long": "anew"}
    assert x.jobset_of("main")["status"]["terminalState"] == "Completed"


@pytest.mark.thorough
def test_on_the_bridge_engine_a_later_data_stage_is_mended_and_the_first_phase_keeps_its_data(
    apiserver, namespace, tmp_path, monkeypatch
):
    monkeypatch.setattr(handover, "_KUEUE_S", 0)
    x = Programme(apiserver, namespace, tmp_path, monkeypatch)
    x.values["training"] = {"model": "llama3_8b", "precision": "bf16", "schedule": "wsd", "sequenceLength": 4096}
    x.values["workload"] = {"gpus": 64}
    x.values["phases"] = [
        {"name": "main", "training": {"tokens": "100B", "data": {"raw": ["/artifacts/web"]}}},
        {"name": "anneal", "training": {"tokens": "10B", "decay": 1, "data": {"raw": ["/artifacts/wrong"]}}},
        {"name": "long", "inherit": "weights", "training": {"tokens": "1B", "sequenceLength": 65536}},
    ]
    assert x.deploy("--skip-checks").code == 0
    x.queue_all()
    x.finish("main-data")
    x.finish("anneal-data", "Failed")
    x.start("main")
    x.train(main := run_of(x, "main"), 5000)
    assert "parallelism" in helm.values_of("x", x.target)["phases"][2]["training"]

    x.values["phases"][1]["training"] |= {"tokens": "20B", "data": {"raw": ["/artifacts/best"]}}
    assert update(x, "x", "-f", x.file) == {"anneal": "anew", "long": "anew"}  # whose data is its parent's
    assert "status" not in x.jobset_of("anneal-data") and run_of(x, "main").revision == main.revision
    assert x.last["changes"].keys() == {"phases[anneal].training.tokens", "phases[anneal].training.data.raw"}

    assert update(x, "x-main", "--set", "training.tokens=200B") == {"main": "in_place"}
    assert update(x, "x-main", "--gpus", 32) == {"main": "anew"}
    smaller = run_of(x, "main")
    assert (smaller.global_batch_size, smaller.learning_rate) == (main.global_batch_size, main.learning_rate)
    assert not x.jobset_of("main-data")


@pytest.mark.thorough
def test_removing_a_failed_last_phase_says_how_to_export_the_one_before(x):
    to_the_anneal(x).save(1200)
    x.finish("anneal")
    x.finish("long", "Failed")
    assert "from" in refusal(x, "update", "x", "--set", "phases[2].from={main}")
    del x.values["phases"][2]
    result = x.cli("update", "x", "-f", x.file, "--skip-checks")
    assert (result.code, "pilothouse export x-anneal" in result.out + result.err) == (0, True), result.err
    assert run_of(x, "anneal").phase.names_now == ("main", "anneal")
