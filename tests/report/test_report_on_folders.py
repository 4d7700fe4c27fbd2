import dataclasses
import json
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import Folder
from pilothouse.logs.segments import StoredLog
from pilothouse.report import from_folder
from pilothouse.report.build import report_for
from pilothouse.report.goodput import PARTS, goodput_of
from pilothouse.report.history import Attempt, Ending
from pilothouse.report.trace import Steps
from pilothouse_pod.records import jsonform
from pilothouse_pod.spec.run import Checkpoint, Stage
from support.commands import cli
from support.made_programmes import write_stage, write_training
from support.made_runs import CRASH, ECHO, T0, bridge_line, exit_of, loss_at, run_of, two_pods, write_attempt, write_pod


def facts(root):
    return report_for(str(root)).to_json()


def saving(**fields):
    return dataclasses.replace(two_pods(), checkpoint=Checkpoint(folder="/c", load_from="/c", interval=20), **fields)


def four_pods():
    return run_of("workload.gpus=16", recipe="llama3-8b-bf16")


def test_a_finished_run_is_reported_from_its_first_and_last_pods(tmp_path):
    write_attempt(tmp_path, run_of(), range(1, 51), seconds=62.53)
    result = cli("report", tmp_path, "--json", "--min-ratio", "0.95")
    data = result.json
    assert (result.code, data["status"], data["acceptance"]["passed"], data["warnings"]) == (0, "succeeded", True, [])
    assert (round(data["tokens_per_s_per_gpu"]), data["peak_memory_bytes"]) == (786, 150.5e9)
    assert (data["loss"]["50"], data["time_to_first_step_s"]) == (loss_at(50), pytest.approx(162.53))


def test_goodput_splits_the_wall_time(tmp_path):
    write_attempt(tmp_path, saving(), range(1, 28), "failed", saves=[20], failure=CRASH, will_restart=True)
    write_attempt(tmp_path, saving(), [], "interrupted", at=T0 + 500)
    write_attempt(tmp_path, saving(), range(21, 51), at=T0 + 1000, saves=[40, 50])
    data = facts(tmp_path)
    parts = {"useful_s": 500, "startup_s": 305, "saving_s": 60, "repeated_s": 70, "downtime_s": 510}
    assert data["goodput"] == pytest.approx({**parts, "wall_s": 1445, "fraction": 500 / 1445})
    assert [(each["outcome"], each["resumed_from"], each["repeated_steps"]) for each in data["attempts"]] == [
        ("failed", None, 7),
        ("interrupted", None, 0),
        ("succeeded", 20, 0),
    ]
    assert (data["status"], data["failure"], len(data["loss"])) == ("succeeded", None, 50)
    text = cli("report", tmp_path).out
    assert "failed: gpu_fault, pod p-7, node node-7" in text
    assert "34.6%" in text


def test_a_save_in_the_background_costs_only_the_time_until_the_next_step(tmp_path):
    first, _ = write_attempt(tmp_path, saving(), range(1, 51), saves=[20])
    lines = (first / "log-000000.txt").read_text().splitlines(keepends=True)
    saved = next(line for line in lines if "successfully saved" in line)
    lines.remove(saved)
    (first / "log-000000.txt").write_text("".join(lines) + lines[-1][:25] + saved[25:])
    assert facts(tmp_path)["goodput"]["saving_s"] == pytest.approx(20)


MOMENTS = st.floats(0, 100)


@given(
    st.lists(
        st.tuples(MOMENTS, st.integers(1, 9), st.lists(MOMENTS, max_size=5), MOMENTS, MOMENTS), min_size=1, max_size=4
    )
)
def test_the_parts_add_up_to_the_wall_time_whatever_the_clocks_say(drawn):
    attempts = []
    for started, first, times, save, ended in sorted(drawn):
        steps = Steps()
        for number, at in enumerate(times, first):
            steps.append(number, 3, 1, T0 + at)
        times = {"started_at": T0 + started, "ended_at": T0 + ended, "saves": ((T0 + save, T0 + save + 5),)}
        attempts.append(Attempt(ending=Ending(outcome="lost"), steps=steps, **times))
    if goodput := goodput_of(attempts):
        assert all(goodput.seconds(part) >= 0 for part in PARTS)
        assert sum(map(goodput.seconds, PARTS)) == pytest.approx(goodput.wall_s)


def test_a_failed_run_is_reported_with_exit_status_0_and_is_never_accepted(tmp_path):
    write_attempt(tmp_path, run_of(), range(1, 31), "failed", seconds=62.53, failure=CRASH)
    result = cli("report", tmp_path)
    assert (result.code, result.out.startswith("Failed at step 30 of 50"), "Xid 79" in result.out) == (0, True, True)
    assert cli("report", tmp_path, "--min-ratio", "0.5").code == 1


def test_one_failed_pod_among_others_that_exit_0_is_a_failure(tmp_path):
    pods = write_attempt(tmp_path, four_pods(), range(1, 51))
    (pods[2] / "exit.json").write_bytes(jsonform.dump(exit_of("failed", T0 + 700, CRASH)))
    assert facts(tmp_path)["status"] == "failed"


def test_a_cause_beats_its_echoes(tmp_path):
    pods = write_attempt(tmp_path, four_pods(), range(1, 5), "failed", failure=ECHO)
    (pods[1] / "exit.json").write_bytes(jsonform.dump(exit_of("failed", T0 + 700, CRASH)))
    assert facts(tmp_path)["failure"]["cause"] == "gpu_fault"


def test_a_pod_without_an_exit_record_prevents_success(tmp_path):
    pods = write_attempt(tmp_path, four_pods(), range(1, 51))
    (pods[1] / "exit.json").unlink()
    assert facts(tmp_path)["status"] == "running"


def test_a_running_run_is_told_from_one_that_has_long_been_silent(tmp_path):
    write_attempt(tmp_path / "live", two_pods(), range(1, 21), None, at=time.time() - 310)
    write_attempt(tmp_path / "gone", two_pods(), range(1, 21), None, at=time.time() - 3 * 3600 - 300)
    live = facts(tmp_path / "live")
    assert (live["status"], live["silent_s"], live["step_time_s"]) == ("running", None, 10)
    assert "Nothing has been written for 3 h 0 min" in cli("report", tmp_path / "gone").out


def test_a_failure_is_not_the_end_while_its_restart_is_due(tmp_path):
    for name, at in (("now", time.time() - 200), ("long ago", T0)):
        write_attempt(tmp_path / name, saving(), range(1, 5), "failed", at=at, failure=CRASH, will_restart=True)
    assert [facts(tmp_path / name)["status"] for name in ("now", "long ago")] == ["running", "failed"]


def test_steps_that_a_killed_last_pod_never_published_are_taken_from_the_first(tmp_path):
    _, last = write_attempt(tmp_path, saving(), range(1, 28), None, saves=[20])
    log = last / "log-000000.txt"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-10]))
    write_attempt(tmp_path, saving(), range(21, 51), at=T0 + 1000)
    data = facts(tmp_path)
    assert [(each["outcome"], each["last_step"]) for each in data["attempts"]] == [("lost", 27), ("succeeded", 50)]
    assert (data["goodput"]["repeated_s"], "19" in data["loss"]) == (pytest.approx(70), False)


def test_a_release_that_resumes_continues_the_run(tmp_path):
    write_attempt(tmp_path, saving(), range(1, 21), "interrupted", saves=[20])
    write_attempt(tmp_path, saving(), [], "failed", at=T0 + 500, release="second", failure=CRASH)
    assert len(facts(tmp_path)["attempts"]) == 2
    write_attempt(tmp_path, saving(), range(21, 51), at=T0 + 1000, release="third")
    data = facts(tmp_path)
    assert (len(data["attempts"]), len(data["loss"]), data["warnings"]) == (3, 50, [])


@pytest.mark.parametrize("steps", [range(1, 31), []], ids=["with steps", "before its first step"])
def test_a_fresh_rerun_is_not_mixed_with_the_old_figures(tmp_path, steps):
    write_attempt(tmp_path, two_pods(), range(1, 51), seconds=5)
    write_attempt(tmp_path, two_pods(), steps, "interrupted", at=T0 + 1000, release="second")
    data = facts(tmp_path)
    assert (len(data["attempts"]), len(data["loss"]), data["step_time_s"]) == (1, len(steps), 10 if steps else None)
    assert "1 earlier run" in data["warnings"][0]


def test_a_run_from_another_runs_checkpoint_is_not_a_continuation(tmp_path):
    write_attempt(tmp_path, saving(), range(1, 51), saves=[20])
    elsewhere = dataclasses.replace(two_pods(), checkpoint=Checkpoint(load_from="/elsewhere"))
    write_attempt(tmp_path, elsewhere, range(31, 51), at=T0 + 1000, release="second")
    assert len(facts(tmp_path)["attempts"]) == 1


def test_a_run_resumed_on_other_gpus_is_measured_on_those(tmp_path):
    write_attempt(tmp_path, saving(), range(1, 41), "interrupted", saves=[40])
    write_attempt(tmp_path, saving(gpus=16), range(41, 51), at=T0 + 1000, seconds=6, release="second")
    data, run = facts(tmp_path), two_pods()
    assert data["tokens_per_s_per_gpu"] == pytest.approx(run.global_batch_size * run.sequence_length / 6 / 16)
    assert "those of attempt 2" in data["warnings"][0]


def staged(tmp_path, *endings):
    stages = (Stage(name="import", nodes=1, gpus_per_node=0), Stage(name="data", nodes=1, gpus_per_node=0))
    train = Stage(name="train", nodes=2, gpus_per_node=4, trains=True)
    run = dataclasses.replace(two_pods(), task="sft", stages=(*stages, train))
    for number, (stage, (outcome, line)) in enumerate(zip(stages, endings, strict=False)):
        at = T0 - 1000 + 400 * number
        ended = exit_of(outcome, at + 300, CRASH if outcome == "failed" else None)
        write_pod(tmp_path, run, 0, at, [(at, line)], ended, job=stage.name, stage=stage.name)
    return run


def test_figures_come_from_the_training_stage_and_a_skipped_stage_is_shown(tmp_path):
    run = staged(tmp_path, ("succeeded", "pilothouse: stage import is skipped: /w is complete"), ("succeeded", "done"))
    assert facts(tmp_path)["status"] == "running"
    write_attempt(tmp_path, run, range(1, 51))
    data = facts(tmp_path)
    assert [(stage["name"], stage["outcome"]) for stage in data["stages"]] == [
        ("import", "skipped"),
        ("data", "succeeded"),
    ]
    assert (data["status"], len(data["attempts"]), data["time_to_first_step_s"]) == ("succeeded", 1, 110)


def test_a_failed_import_is_the_runs_verdict(tmp_path):
    staged(tmp_path, ("failed", "no"))
    assert [stage["outcome"] for stage in facts(tmp_path)["stages"]] == ["failed", "not started"]
    assert cli("report", tmp_path).out.startswith("Failed in stage import.")


def test_a_stage_that_a_value_turned_off_is_shown(tmp_path):
    write_attempt(tmp_path, dataclasses.replace(two_pods(), task="lora"), range(1, 51))
    assert [stage["outcome"] for stage in facts(tmp_path)["stages"]] == ["turned off", "turned off"]


@pytest.mark.parametrize("name", ["start.json", "exit.json", "log-000000.txt"])
def test_a_truncated_file_is_named_and_the_rest_is_reported(tmp_path, name):
    for pod in write_attempt(tmp_path, two_pods(), range(1, 51)):
        with (pod / "log-000000.txt").open("a") as log:
            log.write("2025-06-15T15:16:45.000Z [pilothouse] exiting with code 0\n")
        (pod / name).write_bytes((pod / name).read_bytes()[:-20])
    result = cli("report", tmp_path, "--json")
    assert (result.code, result.json["status"], result.json["step_time_s"]) == (0, "succeeded", 10)
    assert f"{name} is cut short" in result.err


@pytest.mark.parametrize("value", [1e300, -1e300, 10**400, "soon"], ids=["huge", "negative", "no float", "text"])
def test_an_impossible_time_in_a_record_makes_it_damaged(tmp_path, value):
    first, _ = write_attempt(tmp_path, two_pods(), range(1, 51))
    (first / "exit.json").write_text(json.dumps({"outcome": "succeeded", "code": 0, "finished_at": value}))
    result = cli("report", tmp_path, "--html", tmp_path / "page.html")
    assert (result.code, "damaged" in result.err) == (0, True)


def test_a_newer_format_is_refused_and_an_unknown_field_is_not(tmp_path):
    first, _ = write_attempt(tmp_path, two_pods(), range(1, 51))
    start = json.loads((first / "start.json").read_text())
    (first / "start.json").write_text(json.dumps(start | {"new": 1}))
    assert facts(tmp_path)["warnings"] == []
    (first / "start.json").write_text(json.dumps({"format": 2}))
    result = cli("report", tmp_path)
    assert (result.code, "format 2" in result.err, "upgrade" in result.err) == (2, True, True)


def test_a_log_is_read_across_segments_and_from_any_point_of_its_tail(tmp_path):
    pod = write_pod(tmp_path, two_pods(), 0, T0, [(T0 + n, f"line {n}") for n in range(6)], None, job="j")
    lines = (pod / "log-000000.txt").read_text().splitlines(keepends=True)
    for number in range(3):
        (pod / f"log-00000{number}.txt").write_text("".join(lines[2 * number : 2 * number + 2]))
    folder = RunFolder.open(tmp_path)
    expected = [(T0 + n, f"line {n}") for n in range(6)]
    for size in range(7 * len(lines[0])):
        assert list(StoredLog(folder, folder.starts[0]).lines(size)) == expected[max(0, 6 - size // len(lines[0])) :]
    assert folder.warnings == []
    (pod / "log-000001.txt").unlink()
    folder = RunFolder.open(tmp_path)
    assert list(StoredLog(folder, folder.starts[0]).lines()) == expected[:2] + expected[4:]
    assert "lacks some of its log segments" in folder.warnings[0]


def test_a_background_save_costs_its_stall_and_the_wait_for_the_last(tmp_path):
    run = run_of("workload.gpus=4", "artifacts.bucket=logs", "training.checkpoint.interval=2", recipe="llama3-8b-bf16")
    lines, now = [], T0
    for step in range(1, 7):
        lines.append((now := now + 10, bridge_line(step, 6, 10, batch=run.global_batch_size)))
        if step % 2 == 0:
            lines.append((now, f"saving checkpoint at iteration {step} to /c in torch_dist format"))
            lines.append((now := now + 2, f"  scheduled an async checkpoint save at iteration {step} to /c"))
            lines.append((now + 15, f"  successfully saved checkpoint from iteration {step} to /c"))
    write_pod(tmp_path, run, 0, T0, sorted(lines, key=lambda line: line[0]), exit_of("succeeded", now + 15), job="j")
    report = report_for(str(tmp_path)).to_json()
    assert (report["goodput"]["saving_s"], report["goodput"]["useful_s"]) == (3 * 2 + 15, 60)
    best = round((2 * 2 * 86400 / 0.0038) ** 0.5 / 10)
    assert report["saving"] == {"saves": 3, "stall_s": 2, "interval": 2, "best_interval": best}


@pytest.mark.parametrize("outcome", ["failed", "interrupted", None])
def test_the_page_of_a_long_run_reads_every_pod_of_its_newest_attempt_alone(tmp_path, monkeypatch, outcome):
    run, earlier = run_of(), from_folder.MAX_PODS_LISTED // run_of().nodes + 1
    ending = {"failure": CRASH} if outcome == "failed" else {}
    for number in range(earlier):
        write_attempt(tmp_path, run, [number + 1], outcome, at=T0 + 1000 * number, **ending)
    write_attempt(tmp_path, run, [earlier + 1], at=T0 + 1000 * earlier)
    read, names = Folder.read, []
    monkeypatch.setattr(Folder, "read", lambda *given: names.append(given[1].rpartition("/")[2]) or read(*given))
    assert cli("report", tmp_path, "--html", tmp_path / "page.html").code == 0
    assert Counter(names) == Counter(
        {
            "start.json": earlier + run.nodes,
            "exit.json": (2 * earlier if outcome else 0) + run.nodes,
            "log-000000.txt": 2 * (earlier + 1),
        }
    )
    assert (tmp_path / "page.html").read_text().count("workload-63") == 1


def test_an_export_is_no_attempt_and_no_stage_before_training(tmp_path):
    write_training(tmp_path, "long", range(1, 13))
    write_stage(tmp_path, "long", "export", T0 + 600)
    folder = tmp_path / "phases/long"
    (listed,), report = cli("artifacts", folder, "--json").json, cli("report", folder, "--json").json
    assert (listed["attempts"], len(report["attempts"]), report["stages"][-1]["name"]) == (1, 1, "export")
    assert cli("report", folder, "--html", tmp_path / "page.html").code == 0
    assert "<h2>Stages</h2>" in (tmp_path / "page.html").read_text()
