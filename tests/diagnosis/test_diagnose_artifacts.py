import dataclasses
from pathlib import Path

import pytest
from diagnosis_folders import emulated_bucket, failed, write_start
from diagnosis_logs import GLOO, HARMLESS, OOM, T0, pod_name, scanned, step, traceback, watchdog, write_logs

from pilothouse_pod.records.artifact_format import Exit
from pilothouse_pod.spec.run import Stage
from pilothouse_pod.supervisor.monitors.watchdog import hang
from pilothouse_pod.telemetry.failures import located
from support.commands import chart, cli

SUCCEEDED = Exit(outcome="succeeded", code=0, finished_at=T0)
ECC = traceback("RuntimeError: CUDA error: uncorrectable ECC error encountered", 5)


@pytest.fixture(scope="module")
def run():
    return chart(recipe="smoke", platform="local").run


def blaming(index, text):
    return failed(located(scanned(text).verdict(), pod_name(index), f"node-{index}"))


def diagnosed(*words):
    result = cli("diagnose", *words, "--json")
    assert result.code == 0, result.err
    return result.json


def quoted_line(result):
    return Path(result["file"]).read_text().splitlines()[result["line"] - 1]


@pytest.mark.parametrize("with_verdicts", [True, False])
def test_one_failure_among_64_pods_is_traced_to_its_segment(tmp_path, run, with_verdicts):
    ended = blaming(37, traceback(OOM, 149)) if with_verdicts else None
    for index in range(64):
        last = traceback(OOM, 149) if index == 37 else watchdog(4 * index)
        write_start(tmp_path, run, index, [HARMLESS, "a\n", "b\n", "c\n", "d\n" + last], ended)
    result = diagnosed(tmp_path)
    assert (result["cause"], result["source"], result["node"]) == ("gpu_out_of_memory", pod_name(37), "node-37")
    assert (result["rank"], result["echoes"], result["attempt"]) == (149, 63, 1)
    assert result["file"].endswith("log-000004.txt")
    assert quoted_line(result).endswith(OOM)


def test_a_recovered_run_has_no_cause_but_lists_its_failures_and_a_bad_node(tmp_path, run):
    for attempt in (1, 2):
        write_start(tmp_path, run, 0, [traceback(GLOO, 0)], blaming(1, ECC), attempt=attempt)
        write_start(tmp_path, run, 1, [ECC], blaming(1, ECC), attempt=attempt)
    for index in (0, 1):
        write_start(tmp_path, run, index, [traceback("KeyError: at exit")], SUCCEEDED, attempt=3)
    result = diagnosed(tmp_path)
    assert (result["status"], result["cause"]) == ("succeeded", None)
    assert [(old["attempt"], old["cause"]) for old in result["earlier"]] == [(1, "gpu_fault"), (2, "gpu_fault")]
    assert "nodes quarantine node-1`" in result["warnings"][0]["advice"]
    assert "gpu_fault: attempt 2, pod" in cli("diagnose", tmp_path).out
    second = diagnosed(tmp_path, "--attempt", 2)
    assert (second["cause"], second["attempt"], len(second["earlier"])) == ("gpu_fault", 2, 1)
    refused = cli("diagnose", tmp_path, "--attempt", 4)
    assert refused.code == 2
    assert "attempts 1 to 3" in refused.err


@pytest.mark.parametrize(("printed", "cause"), [("", "hang"), (traceback("KeyError: 'x'", 3), "unrecognised")])
def test_a_hang_stands_unless_a_rank_had_crashed(tmp_path, run, printed, cause):
    ended = failed(located(hang("no step for 300 s"), pod_name(0), "node-0"))
    write_start(tmp_path, run, 0, [HARMLESS], ended)
    write_start(tmp_path, run, 1, [step(1) + printed], ended)
    assert diagnosed(tmp_path)["cause"] == cause


def test_a_pod_that_never_started_is_the_cause_of_a_rendezvous_timeout(tmp_path, run):
    text = traceback("torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients.")
    write_start(tmp_path, run, 0, [text], blaming(0, text))
    result = diagnosed(tmp_path)
    assert result["cause"] == "pod_never_started"
    assert "index 1" in result["summary"]


def test_a_preemption_is_no_failure(tmp_path, run):
    stopped = Exit(outcome="interrupted", code=143, finished_at=T0)
    write_start(tmp_path, run, 0, [traceback(GLOO, 0)], stopped)
    write_start(tmp_path, run, 1, [step(1)])
    result = diagnosed(tmp_path)
    assert (result["status"], result["cause"]) == ("interrupted", "interrupted")


def test_a_long_running_run_is_flagged_for_sockets(tmp_path, run):
    write_start(tmp_path, run, 0, ["n:1:1 [0] NCCL INFO Using network Socket\n", *map(step, range(1, 6))])
    result = diagnosed(tmp_path)
    assert (result["status"], result["cause"]) == ("unfinished", None)
    assert "Using network Socket" in quoted_line(result["warnings"][0])


def test_the_failed_stage_is_named(tmp_path, run):
    stages = tuple(Stage(name=name, nodes=1, gpus_per_node=1) for name in ("import", "data", "train"))
    run = dataclasses.replace(run, stages=stages)
    write_start(tmp_path, run, 0, ["imported\n"], SUCCEEDED, stage="import")
    assert diagnosed(tmp_path)["status"] == "unfinished"
    write_start(tmp_path, run, 0, [ECC], blaming(0, ECC), stage="data", attempt=2)
    assert (diagnosed(tmp_path)["stage"], diagnosed(tmp_path)["attempt"]) == ("data", 1)
    assert cli("diagnose", tmp_path).out.startswith("Failed in stage data (gpu_fault)")


def test_damaged_records_are_noted_and_the_logs_still_read(tmp_path, run):
    folder = write_start(tmp_path, run, 0, [ECC])
    for name in ("start.json", "exit.json"):
        (folder / name).write_text('{"outc')
    result = diagnosed(tmp_path)
    assert (result["cause"], result["source"], len(result["notes"])) == ("gpu_fault", "workload-0", 2)


def test_the_parent_of_one_run_is_that_run_and_of_two_is_refused(tmp_path, run):
    write_start(tmp_path / "first", run, 0, [ECC])
    assert diagnosed(tmp_path)["node"] == "node-0"
    write_start(tmp_path / "second", run, 0, [ECC])
    result = cli("diagnose", tmp_path)
    assert result.code == 2
    assert f"holds 2 runs; name one, such as {tmp_path}/first" in result.err


def test_a_bucket_may_hold_a_run_or_plain_logs(tmp_path, run, monkeypatch):
    write_start(tmp_path / "ours", run, 0, [ECC], blaming(0, ECC))
    write_logs(tmp_path / "plain", [watchdog(0), traceback(OOM, 4)])
    with emulated_bucket(monkeypatch) as upload:
        upload(tmp_path, "x")
        assert diagnosed("gs://runs/x/ours/")["file"].startswith("gs://runs/x/ours/pods/workload-0000/")
        log = f"gs://runs/x/plain/{pod_name(1)}.log"
        assert diagnosed("gs://runs/x/plain")["source"] == diagnosed(log)["source"] == log
        absent = cli("diagnose", "gs://runs/x/typo")
    assert absent.code == 2
    assert "no log at or under gs://runs/x/typo" in absent.err
