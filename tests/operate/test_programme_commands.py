"""`deploy`, `doctor`, `pause`, `resume` and `delete` of a programme, with real Helm and a real API server."""

from dataclasses import replace

import pytest
from programme_rig import FILE, Programme

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube_kinds import label
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.releases import deploy
from pilothouse.sweeps.preparation import prepare_request
from pilothouse.values.phases import texts_once
from pilothouse_pod.records import chain
from pilothouse_pod.records.checkpoint_records import Rollback
from pilothouse_pod.spec.run import Span
from support.checkpoint_folders import files_of, write


@pytest.fixture
def x(apiserver, namespace, tmp_path, monkeypatch):
    return Programme(apiserver, namespace, tmp_path, monkeypatch)


def test_a_finding_names_its_phases_unless_all_have_it():
    found = {"a": ["all", "two"], "b": ["all", "two", "two"], "c": ["one", "all"]}
    assert texts_once(found) == ("all", "phases a, b: two", "phase c: one")
    assert texts_once({"": ["single"]}) == ("single",)


def test_a_matrix_refuses_a_programme():
    with pytest.raises(InputError, match="phases"):
        prepare_request("matrix", "case", Request(name="x").with_values(FILE), local=False)


@pytest.mark.thorough
def test_the_last_phases_mistake_and_a_name_in_use_are_found_before_anything_is_installed(x):
    assert x.cli("deploy", "smoke", "--name", "x-anneal", "--skip-checks").code == 0
    x.values["phases"][2]["workload"] = {"serviceAccountName": "gone"}
    findings = x.cli("doctor", x.file, "--name", "x", "--json").json["findings"]
    errors = {each["check"]: each["message"].split(":")[0] for each in findings if each["level"] == "error"}
    assert errors == {"names": "phase anneal", "service-account": "phase long"}
    assert [each["check"] for each in findings].count("namespace") == 1
    assert x.deploy().code == 1 and list(x.uids()) == ["x-anneal"]


def test_a_programme_is_paused_resumed_and_deleted_as_a_whole(x):
    assert [each["name"] for each in x.deploy("--skip-checks", "--json").json["phases"]] == ["main", "anneal", "long"]
    x.queue_all()
    x.finish("main")
    x.start("anneal")
    pod = x.pod_of("anneal")

    def active():
        return [x.workload_of(phase)["spec"]["active"] for phase in ("anneal", "long")]

    assert x.cli("pause", "x", "--wait", "--timeout", 0).code == 1 and active() == [False, False]
    assert x.cluster.get(kinds.CONFIG_MAP, "x-anneal-pause")["data"]
    assert "pilothouse resume x`" in x.cli("resume", "x-anneal").err and active() == [True, False]
    assert x.cli("resume", "x").code == 0 and active() == [True, True]

    refused = x.cli("delete", "x-long", "--yes")
    assert refused.code == 2 and "pilothouse update x -f" in refused.err
    assert x.cli("delete", "x", "--yes", "--timeout", 0).code == 1 and x.uids()  # while it saves
    x.remove(pod)
    assert "gs://logs/x." in x.cli("delete", "x").out and not x.uids()


def test_deployed_again_it_takes_no_gpus_for_the_phases_that_have_finished(x, monkeypatch):
    monkeypatch.setattr("pilothouse.releases.deploy.check_cluster", lambda *_: None)
    runs = x.runs()
    x.train(runs["main"], 1000)
    x.train(runs["anneal"], 1100)

    for key, value in (("steps", 2000), ("seed", 7)):
        refused = x.deploy("--set", f"phases[0].training.{key}={value}")
        assert (refused.code, x.uids()) == (2, {}), refused.err

    assert x.deploy().code == 0
    jobsets = [x.jobset_of(phase) for phase in runs]
    assert [label(each, chain.QUEUE) for each in jobsets] == ["", "a4x", "a4x"]
    assert [each["spec"]["replicatedJobs"][0]["template"]["spec"]["completions"] for each in jobsets] == [0, 1, 1]


def test_a_finished_phase_is_skipped_only_on_the_very_checkpoint_of_a_parent_that_is_skipped(x):
    main, anneal, long = (x.train(run, run.steps) for run in x.runs().values())
    first, second, third = FILE["phases"]

    def skipped(*phases):
        request = Request(name="x", namespace=x.namespace).with_values(FILE | {"phases": phases})
        return deploy._after_earlier_runs(request, deploy.check_plans(request), False)[2]

    assert skipped(first, second, third) == ["main", "anneal", "long"]
    ledger = anneal.store.ledger()
    anneal.store.write(replace(ledger, rollbacks=(Rollback(suspect=Span(1100, 1101), done=True),)))
    assert skipped(first, second, third) == ["main"]
    anneal.store.write(replace(ledger, inputs={}))
    assert skipped(first, second) == ["main"]
    anneal.store.write(ledger)

    long.store.write(
        replace(long.store.ledger(), inputs=ledger.inputs | {"checkpoint.pretrained": long.run.checkpoint.pretrained})
    )
    with pytest.raises(InputError, match=r"long .*iter_0001000"):
        skipped(first, second, third)
    write(files_of(main.folder, 1000))  # the same step, trained again
    with pytest.raises(InputError, match=r"anneal .*iter_0001000"):
        skipped(first, second)
