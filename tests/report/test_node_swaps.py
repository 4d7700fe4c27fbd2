"""`report` and `diagnose` on a run whose nodes changed."""

import dataclasses
import json

import pytest

from pilothouse_pod.records.artifact_format import Failure
from support.commands import cli
from support.made_runs import T0, run_of, two_pods, write_attempt

FAULT = Failure(cause="gpu_fault", kind="fault", summary="A GPU failed.", evidence="Xid 79", pod="p", node="node-1")


def rewrite(folder, **fields):
    path = folder / "start.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("ending", "why"),
    [
        ({"outcome": "failed", "failure": FAULT}, "after gpu_fault on node-1: A GPU failed."),
        ({"outcome": "interrupted"}, "No failure was blamed on it"),
    ],
)
def test_both_say_which_node_left_and_why(tmp_path, ending, why):
    run = two_pods()
    write_attempt(tmp_path, run, range(1, 9), saves=[4], **ending)
    rewrite(write_attempt(tmp_path, run, range(5, 11), at=T0 + 1000)[1], node="spare")
    (event,) = cli("report", tmp_path, "--json").json["events"]
    assert [event[key] for key in ("kind", "step", "left", "joined")] == ["node_swap", 8, ["node-1"], ["spare"]]
    assert "The run lost node node-1 and took node spare" in event["text"]
    assert why in cli("report", tmp_path).out
    (warning,) = cli("diagnose", tmp_path, "--json").json["warnings"]
    assert (warning["cause"], warning["node"], warning["summary"]) == ("node_left", "node-1", event["text"])


def test_the_blame_outlasts_a_restart_that_returned_to_the_node(tmp_path):
    write_attempt(tmp_path, two_pods(), [1], "failed", failure=dataclasses.replace(FAULT, at=T0 + 110))
    write_attempt(tmp_path, two_pods(), [], "interrupted", at=T0 + 200)
    rewrite(write_attempt(tmp_path, two_pods(), [1], at=T0 + 400)[1], node="spare")
    assert [(e["attempt"], e["cause"]) for e in cli("report", tmp_path, "--json").json["events"]] == [(3, "gpu_fault")]


def test_a_large_run_goes_by_pod_0s_list_and_no_node_has_left_until_that_is_whole(tmp_path):
    run, nodes = run_of(), [f"node-{index}" for index in range(64)]
    rewrite(write_attempt(tmp_path, run, [1, 2], "failed", failure=FAULT, saves=[2])[0], nodes=nodes)
    first = write_attempt(tmp_path, run, [3], at=T0 + 1000)[0]
    for joined, left in ((nodes[2:], []), (["spare", *nodes[2:]], [["node-1"]])):
        rewrite(first, nodes=["node-0", *joined])
        assert [event["left"] for event in cli("report", tmp_path, "--json").json["events"]] == left
