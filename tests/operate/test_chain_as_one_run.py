"""`status`, `list`, `logs` and `diagnose` on a release with a JobSet for each stage, and after a change in place."""

import time

import pytest
from operate_rig import FakeRun, conditions, rendered, script, step_line

from pilothouse.clients import kube
from pilothouse.clients.request import Target
from pilothouse.logs.stacks import running_pods
from pilothouse.status import next_stage
from pilothouse_keeper.objects import stamp
from pilothouse_pod.records import chain
from pilothouse_pod.records.artifact_format import Exit, Failure
from pilothouse_pod.records.log_lines import CHANGE, CHANGE_REFUSED, Incident
from pilothouse_pod.supervisor import verdict
from support.proxy import Proxy

STAGES = ["import", "data", "workload", "export"]
IN_USE = "couldn't assign flavors to pod set x: insufficient unused quota for nvidia.com/gpu in flavor a, 1 more needed"
RUNNING = {"running": {"startedAt": "2026-01-01T00:00:00Z"}}


@pytest.fixture
def proxy(apiserver):
    with Proxy(apiserver) as server:
        yield server


@pytest.fixture
def manifests():
    return rendered("queue=a4x", "workload.gpus=8", recipe="own-continue")


@pytest.fixture
def run(apiserver, namespace, proxy, manifests):
    made = FakeRun(apiserver, namespace, manifests)
    made.kubeconfig = proxy.kubeconfig
    return made


@pytest.fixture
def controller(run, manifests):
    def create(phase="Running", state=RUNNING, container=None, **status):
        template = manifests.of_kind("Deployment")[0]["spec"]["template"]
        metadata = {**template["metadata"], "name": "x-controller-5d8-abcde"}
        if state:
            entry = {"name": "controller", "image": "python", "imageID": "", "ready": False, "restartCount": 0}
            status["containerStatuses"] = [entry | {"state": state} | (container or {})]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        return run.create(pod, status | {"phase": phase})

    return create


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(next_stage, "NEW_POD_S", -1)
    monkeypatch.setattr(next_stage, "OVERDUE_S", -1)


def work(run, stage):
    run.begin(stage)
    run.stages(**{stage: "ready"})
    return run.pod(1 if stage == "workload" else 0, stage=stage)


def outcome(state):
    return state["phase"], state["cause"], state["waiting_helps"]


def warned(state):
    return [warning["cause"] for warning in state["warnings"]]


def test_every_stage_shows_the_same_run_and_only_the_last_ends_it(run, controller):
    controller()
    for stage in STAGES:
        work(run, stage)
        state, (listed,) = run.status(), run.cli("list", "--json").json
        assert (state["name"], state["phase"], state["stage"], state["stages"]) == ("x", "running", stage, STAGES)
        assert (state["gpus"], state["nodes"], state["queue"], state["warnings"]) == (8, 2, "a4x", [])
        assert state["jobsets"] == ["x-import", "x-data", "x", "x-export"]
        assert state["training_succeeded"] == (stage == "export")
        assert listed.items() <= state.items()
        run.end()
        assert run.status()["succeeded"] == (stage == "export")


def test_restarts_add_up_and_the_allowance_is_that_of_the_stage_or_of_training(run):
    counts = []
    for stage, restarts in (("data", 1), ("workload", 4), ("export", 2)):
        run.begin(stage)
        run.patch(run.jobset, status={"restarts": restarts, "restartsCountTowardsMax": restarts})
        state = run.status()
        counts.append((state["restarts"], state["restarts_counted"]))
    assert counts == [(1, 1), (5, 4), (7, 4)]


def test_a_chain_takes_two_more_requests_than_one_jobset(run, proxy, controller):
    controller()
    work(run, "workload")
    proxy.requests.clear()
    assert run.status()["phase"] == "running" and len(proxy.requests) <= 11


def test_a_label_of_only_some_stages_selects_the_whole_run(run):
    work(run, "data")
    (listed,) = run.cli("list", "-l", f"{chain.QUEUE}=a4x", "--json").json
    assert (listed["stage"], listed["stages"], listed["phase"]) == ("data", STAGES, "running")
    assert run.cli("list", "-l", f"{chain.QUEUE}=other", "--json").json == []


def test_a_stages_jobset_is_no_run(run):
    result = run.cli("status", "x-data")
    assert result.code == 2 and "a stage of the run x" in result.err


def test_a_gate_is_a_wait_and_not_a_pause(run):
    run.turn_to("import")
    assert outcome(run.status()) == ("queued", "", True)  # even before the controller has a pod
    run.complete_before("data")
    assert outcome(run.status()) == ("queued", "", True)
    run.patch(run.jobset, metadata={"annotations": {chain.PAUSED: "true"}})
    assert outcome(run.status()) == ("paused", "", False)


CRASHED = {"restartCount": 2, "lastState": {"terminated": {"exitCode": 1, "message": "Traceback\nSyntaxError: no"}}}
NO_ROOM = conditions(PodScheduled=[False, "Unschedulable", "0/3 nodes are available"])


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("pod", "evidence", "way_out"),
    [
        (None, "no pod", "kubectl describe deployment x-controller"),
        ({"phase": "Pending", "state": None, "conditions": NO_ROOM}, "0/3 nodes", "one small pod"),
        ({"phase": "Pending", "state": {"waiting": {"reason": "ErrImagePull"}}}, "python", "controller.image"),
        ({"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "container": CRASHED}, "SyntaxError", "kubectl logs"),
        ({}, "has not done so", "kubectl logs x-controller-5d8-abcde"),
    ],
)
def test_a_controller_that_does_not_open_the_gate_blocks_the_run(run, controller, pod, evidence, way_out):
    if pod is not None:
        controller(**pod)
    run.complete_before("workload")
    state = run.status()
    assert outcome(state) == ("blocked", "controller_down", False) and state["warnings"] == []
    assert evidence in state["sentence"] and way_out in state["advice"]
    assert outcome(run.cli("list", "--json").json[0]) == outcome(state)
    diagnosis = run.cli("diagnose", "x", "--json").json
    assert (diagnosis["status"], diagnosis["cause"], diagnosis["stage"]) == ("waiting", "controller_down", "workload")


@pytest.mark.usefixtures("impatient")
def test_the_reason_why_the_controller_has_no_pod_is_quoted(run):
    metadata = {"name": "x-controller-5d8", "namespace": run.namespace, "uid": "u"}
    run.warn({"kind": "ReplicaSet", "metadata": metadata}, "FailedCreate", "exceeded quota: pods")
    assert "exceeded quota: pods" in run.status()["sentence"]


@pytest.mark.usefixtures("impatient")
def test_a_lost_controller_is_a_warning_for_as_long_as_a_stage_needs_it(run):
    work(run, "workload")
    state = run.status()
    assert (state["phase"], warned(state)) == ("running", ["controller_down"])
    assert state["warnings"][0]["summary"] in run.cli("status", "x").out
    assert warned(run.cli("diagnose", "x", "--json").json) == ["controller_down"]
    work(run, "export")
    assert warned(run.status()) == []


@pytest.mark.parametrize(
    ("deleted", "stage", "started", "phase", "warnings"),
    [
        ("import", "data", False, "blocked", []),
        ("data", "data", False, "blocked", []),
        ("workload", "data", False, "blocked", []),
        ("export", "export", False, "blocked", []),
        ("import", "workload", False, "queued", []),
        ("import", "workload", True, "running", []),
        ("export", "workload", True, "running", ["stage_deleted"]),
    ],
)
def test_a_deleted_jobset_blocks_the_run_once_it_is_needed(run, deleted, stage, started, phase, warnings):
    run.complete_before(stage)
    if started:
        work(run, stage)
    run.remove(run.jobsets[deleted])
    state = run.status()
    assert (state["name"], state["phase"], warned(state)) == ("x", phase, warnings)
    if phase == "blocked":
        assert outcome(state) == ("blocked", "stage_deleted", False)
        assert ("pilothouse export x" in state["advice"]) == (deleted == "export")


def test_a_later_stage_that_kueue_admitted_in_spite_of_its_gate_is_a_hang(run):
    run.admit()
    run.turn_to("import")
    run.open_gate()
    run.queue(QuotaReserved=[False, "Pending", IN_USE])
    state = run.status()
    assert outcome(state) == ("stuck", "gate_ignored", False) and "patch workload jobset-x-1a2b3" in state["advice"]
    work(run, "import")
    state = run.status()
    assert (state["phase"], warned(state)) == ("running", ["gate_ignored"])


def test_quota_that_others_hold_is_no_hang(run):
    run.queue(QuotaReserved=[False, "AdmissionGated", "gated"])
    run.begin("import")
    run.queue(QuotaReserved=[False, "Pending", IN_USE])
    assert outcome(run.status()) == ("queued", "", True)


@pytest.mark.parametrize("stage", ["data", "workload", "export"])
def test_a_failed_stage_fails_the_run_and_a_failed_export_spares_the_training(run, stage):
    failure = Failure(cause="storage_full", kind="fault", summary="The disk is full.", advice="Free some space.")
    message = verdict.termination_of(Exit(outcome="failed", code=1, finished_at=0, failure=failure)).text()
    run.begin(stage)
    run.pod(0, "Failed", stage=stage, state={"terminated": {"exitCode": 1, "message": message}})
    run.end("Failed", "ReachedMaxRestarts")
    for result, text in ((run.status(), "sentence"), (run.cli("diagnose", "x", "--json").json, "summary")):
        assert (result.get("phase") or result["status"], result["stage"]) == ("failed", stage)
        assert result["cause"] == "storage_full" and "The disk is full" in result[text]
        assert ("training succeeded" in result[text]) == (stage == "export")
        assert (f"pilothouse export x -n {run.namespace}" in result["advice"]) == (stage == "export")


def test_watch_goes_through_the_stages_and_ends_with_the_last(run, proxy, controller):
    controller()
    work(run, "import")
    left = script(proxy, *(lambda stage=stage: work(run, stage) for stage in STAGES[1:]), run.end)
    result = run.cli("status", "x", "--watch")
    assert (result.code, left) == (0, [])
    assert [line.split("stage ")[1].split()[0] for line in result.out.splitlines() if "stage " in line] == STAGES


def print_name(run, proxy, stage):
    proxy.write(work(run, stage)["metadata"]["name"], stage)


def test_follow_misses_no_stage_even_if_it_began_and_ended_between_two_looks(run, proxy):
    def two_stages():
        print_name(run, proxy, "data")
        print_name(run, proxy, "workload")

    print_name(run, proxy, "import")
    left = script(proxy, two_stages, run.end, lambda: print_name(run, proxy, "export"), run.end)
    result = run.cli("logs", "x", "-f")
    assert (result.code, result.out.split(), left) == (0, STAGES, [])


def test_logs_of_any_stage_and_between_two(run, proxy):
    assert "no logs yet" in run.cli("logs", "x").err
    print_name(run, proxy, "import")
    print_name(run, proxy, "data")
    run.complete_before("workload")
    assert run.cli("logs", "x").out == "data\n"
    for words in (("--stage", "import"), ("--stage", "import", "-f"), ("--pod", "x-import-import-0-0-r0")):
        assert run.cli("logs", "x", *words).out == "import\n"
    early = run.cli("logs", "x", "--stage", "export")
    assert (early.code, early.out) == (1, "") and "has not started" in early.err
    print_name(run, proxy, "workload")
    print_name(run, proxy, "export")
    assert [run.cli("logs", "x", *words).out for words in ((), ("--node", 1))] == ["export\n", "workload\n"]


def test_shell_and_stacks_find_the_pods_of_the_current_stage(run):
    cluster = kube.connect(Target(kubeconfig=run.kubeconfig, namespace=run.namespace))
    for stage in ("data", "workload"):
        name = work(run, stage)["metadata"]["name"]
        assert [pod["metadata"]["name"] for pod in running_pods(cluster, "x")] == [name]


def test_pod_0s_answer_to_the_newest_change_is_shown(run, proxy, controller):
    def answer(kind, after_s):
        line = f"{stamp(time.time() + after_s)} [pilothouse] {Incident(kind, 7, 'the seed differs')}"
        proxy.logs["x-workload-0-0-r0", "workload"] = [line]
        return run.status()

    controller()
    work(run, "workload")
    run.pod(0, stage="workload")
    proxy.write("x-workload-0-1-r0", step_line(7, total=50))
    assert answer(CHANGE_REFUSED, 5)["warnings"] == []  # the values are as they were installed
    (settings,) = run.api.items("v1", "ConfigMap", run.namespace)
    time.sleep(1)  # the API server's times are whole seconds
    run.api.call("PATCH", run.path(settings | {"apiVersion": "v1", "kind": "ConfigMap"}), {"data": {"new": "1"}})
    assert answer(CHANGE_REFUSED, -60)["warnings"] == []  # that was about an earlier change

    state = answer(CHANGE_REFUSED, 5)
    assert (state["phase"], warned(state), state["total_steps"]) == ("running", [CHANGE_REFUSED], 50)
    assert "the seed differs" in state["warnings"][0]["summary"]
    assert warned(run.cli("diagnose", "x", "--json").json) == [CHANGE_REFUSED]
    assert outcome(answer(CHANGE, 5)) == ("restarting", "", True)
