import gzip

import pytest
from diagnosis_logs import (
    GLOO,
    HARMLESS,
    NO_MODULE,
    OOM,
    pod_name,
    stamped,
    step,
    torchrun_failed,
    traceback,
    watchdog,
    write_logs,
)
from hypothesis import given
from hypothesis import strategies as st

from pilothouse.status.diagnosis import diagnose
from pilothouse.status.diagnosis.blame import judge
from pilothouse.status.diagnosis.pod_logs import ScannedLog, read_log
from support.commands import cli

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


def diagnosed(path):
    result = cli("diagnose", path, "--json")
    assert result.code == 0, result.err
    return result.json


def sixty_four(own, timed=True):
    """Pod 37 prints `own` and the others time out ten minutes later. Only the last prints steps."""
    stamp = stamped if timed else lambda text, _: text
    logs = []
    for index in range(64):
        start = stamp(HARMLESS.replace("gke-a4x-7", f"gke-a4x-{index}"), 0) + stamp(step(1) + step(2), 200) * (
            index == 63
        )
        echo = stamp(watchdog(4 * index) + torchrun_failed(4 * index, -6, clock="20:50:01"), 900)
        logs.append(start + (stamp(own, 300) if index == 37 else echo))
    return logs


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize(
    ("last_line", "cause"), [(OOM, "gpu_out_of_memory"), (ECC, "gpu_fault"), ("KeyError: 'shard'", "unrecognised")]
)
def test_one_real_failure_among_63_echoes(tmp_path, timed, last_line, cause):
    logs = sixty_four(traceback(last_line, 149) + torchrun_failed(149, 1), timed)
    result = diagnosed(write_logs(tmp_path, logs))
    assert (result["status"], result["cause"], result["evidence"]) == ("failed", cause, last_line)
    assert (result["pod"], result["node"], result["rank"]) == (pod_name(37), "gke-a4x-37", 149)
    assert result["source"] == str(tmp_path / f"{pod_name(37)}.log")
    assert logs[37].splitlines()[result["line"] - 1].endswith(last_line)
    assert (result["logs"], result["echoes"], result["alike"]) == (64, 63, 0)


def test_the_text_names_the_place_and_the_value_that_excludes_the_node(tmp_path):
    out = cli("diagnose", write_logs(tmp_path, sixty_four(traceback(ECC, 149)))).out
    assert out.startswith("Failed (gpu_fault): A GPU failed.\n")
    assert f"pod {pod_name(37)}, node gke-a4x-37, rank 149" in out
    assert "63 of 64 logs" in out
    assert "`pilothouse nodes quarantine gke-a4x-37`" in out


@pytest.mark.parametrize("timed", [True, False])
def test_the_one_pod_that_says_nothing_is_blamed(tmp_path, timed):
    (write_logs(tmp_path, sixty_four("", timed)) / "notes.txt").write_text("second try\n")
    result = diagnosed(tmp_path)
    assert (result["cause"], result["pod"], result["node"]) == ("silent_pod", pod_name(37), "gke-a4x-37")


def test_a_plain_complaint_on_one_pod_beats_the_echoes_of_the_others(tmp_path):
    result = diagnosed(write_logs(tmp_path, sixty_four("ERROR: the licence server is down\n")))
    assert (result["cause"], result["evidence"]) == ("unrecognised", "ERROR: the licence server is down")


def test_when_every_pod_echoes_the_first_is_quoted_as_an_echo(tmp_path):
    result = diagnosed(
        write_logs(tmp_path, [stamped(watchdog(0), 9), stamped(watchdog(4), 3), stamped(watchdog(8), 5)])
    )
    assert (result["cause"], result["kind"], result["rank"]) == ("collective_timeout", "echo", 4)


def test_the_earliest_error_wins_even_if_it_is_unrecognised(tmp_path):
    logs = [stamped(traceback(ECC, 0), 40), stamped(traceback("KeyError: 'x'", 4), 10)]
    assert diagnosed(write_logs(tmp_path, logs))["evidence"] == "KeyError: 'x'"


def test_torchruns_own_clock_orders_tracebacks_that_have_none(tmp_path):
    logs = [traceback(OOM, n) + torchrun_failed(n, 1, clock=clock) for n, clock in ((0, "20:41:00"), (4, "20:40:00"))]
    result = diagnosed(write_logs(tmp_path, logs))
    assert (result["rank"], result["alike"]) == (4, 1)


def test_a_killed_rank_is_blamed_although_torchrun_reports_it_late(tmp_path):
    logs = [stamped(traceback("RuntimeError: odd echo", 0), 10), stamped(torchrun_failed(5, -9), 40)]
    assert diagnosed(write_logs(tmp_path, logs))["cause"] == "rank_killed"


def test_without_times_the_rare_error_wins(tmp_path):
    logs = [traceback("KeyError: 'x'" if n == 2 else f"RuntimeError: lost rank {n}", n) for n in range(4)]
    assert diagnosed(write_logs(tmp_path, logs))["rank"] == 2


@pytest.mark.parametrize(("last", "status"), [(50, "succeeded"), (20, "unfinished")])
def test_a_healthy_run_has_no_cause(tmp_path, last, status):
    start = traceback(NO_MODULE) + "ERROR: pip's resolver does not know every package\n" + HARMLESS
    result = diagnosed(write_logs(tmp_path, [start, start, start + step(1) + step(last)]))
    assert (result["status"], result["cause"], result["evidence"], result["warnings"]) == (status, None, None, [])
    assert f"{last} of 50" in result["summary"]


def test_an_error_on_a_pod_without_steps_is_outlived_by_later_steps_elsewhere(tmp_path):
    logs = [stamped("OSError: [Errno 5] Input/output error\n", 0), stamped(step(9), 500)]
    assert diagnosed(write_logs(tmp_path, logs))["cause"] is None


def test_a_run_that_works_over_sockets_is_flagged(tmp_path):
    logs = [HARMLESS, HARMLESS.replace("network gIB", "network Socket"), HARMLESS + step(50)]
    result = diagnosed(write_logs(tmp_path, logs))
    (warning,) = result["warnings"]
    assert (result["cause"], warning["cause"], warning["pod"]) == (None, "socket_fallback", pod_name(1))
    assert "1 of 3 logs" in warning["summary"]
    assert "Warning (socket_fallback)" in cli("diagnose", tmp_path).out


def test_a_launcher_that_hides_the_failure_is_flagged(tmp_path):
    result = diagnosed(write_logs(tmp_path, [traceback(OOM, 0) + torchrun_failed(0, 1) + "Training completed\n"]))
    assert (result["cause"], result["warnings"][0]["cause"]) == ("gpu_out_of_memory", "failure_masked")


def test_one_straggling_step_does_not_hide_a_crash_but_a_restart_does(tmp_path):
    crash = step(1) + traceback(OOM, 2)
    assert diagnosed(write_logs(tmp_path, [crash + step(2) + torchrun_failed(2, 1)]))["cause"] == "gpu_out_of_memory"
    result = diagnosed(write_logs(tmp_path, [crash + torchrun_failed(2, 1) + "".join(map(step, range(1, 9)))]))
    assert (result["cause"], [failure["cause"] for failure in result["earlier"]]) == (None, ["gpu_out_of_memory"])


def test_one_file_of_kubectl_logs_prefix_is_split_by_pod(tmp_path):
    logs = sixty_four(traceback(OOM, 149))
    lines = [f"[pod/{pod_name(n)}/workload] {line}\n" for n, log in enumerate(logs) for line in log.splitlines()]
    (tmp_path / "all.log").write_text("".join(lines))
    result = diagnosed(tmp_path / "all.log")
    assert (result["pod"], result["echoes"]) == (pod_name(37), 63)
    assert OOM in lines[result["line"] - 1]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("starting", "caf\xe9").rstrip().encode("latin-1"),
        lambda text: "".join(f"2026-05-28T20:26:40.123456789Z\t{line}\n" for line in text.splitlines()).encode(),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, save):
    (tmp_path / "my run.log").write_bytes(save("starting\n" + traceback(OOM, 3)))
    result = diagnosed(tmp_path / "my run.log")
    assert (result["evidence"], result["rank"], result["line"]) == (OOM, 3, 5)


def test_line_numbers_hold_across_a_long_log(tmp_path):
    (tmp_path / "a.log").write_text("".join(step(n, 99999) for n in range(9000)) + traceback(OOM, 3))
    assert diagnosed(tmp_path)["line"] == 9004


def test_evidence_carries_no_token_and_no_terminal_code(tmp_path):
    token = "hf_" + "a" * 34
    out = cli("diagnose", write_logs(tmp_path, [traceback(f"KeyError: {token} \x1b]0;title\x07 [bold]", 0)])).out
    assert "KeyError: [redacted]  ]0;title  [bold]" in out


def test_other_files_in_the_folder_are_left_out(tmp_path):
    write_logs(tmp_path / "logs", [traceback(GLOO, 0)])
    (tmp_path / "core").write_bytes(bytes(range(256)))
    (tmp_path / "README.md").write_text(OOM)
    result = diagnosed(tmp_path)
    assert (result["cause"], result["logs"]) == ("peer_connection_lost", 1)
    assert "core is a binary file" in result["notes"][0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent/folder"], "does not exist"),
        (["absent"], "absent is no file or folder here, and a release cannot be looked up"),
        ([""], "PATH is empty"),
        (["nothing"], "holds no readable log"),
        (["empty.log"], "is empty"),
        (["s3://bucket/x"], "gs://BUCKET/FOLDER"),
        (["logs", "--attempt", "1"], "--attempt needs a run folder"),
        (["."], "limit of 3 files"),
    ],
)
def test_bad_input_is_refused_with_a_way_out(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diagnose, "MAX_FILES", 3)
    write_logs(tmp_path / "logs", ["a\n"] * 3)
    (tmp_path / "nothing").mkdir()
    (tmp_path / "empty.log").touch()
    (tmp_path / "note.txt").write_text("a")
    result = cli("diagnose", *words, "--json")
    assert (result.code, result.out) == (2, "")
    assert message in result.err


SAMPLE = HARMLESS + step(50) + stamped(traceback(OOM, 1), 5) + torchrun_failed(1, -9) + watchdog(3)
ODD = ["[pilothouse] Failed (x): y", "[pilothouse] exiting with code 42", "9999-99-99T99:99:99Z KeyError", ""]


@given(st.lists(st.lists(st.sampled_from(SAMPLE.splitlines() + ODD) | st.text(max_size=20)), max_size=4))
def test_any_logs_give_a_consistent_diagnosis(texts):
    logs = [read_log(ScannedLog(source=f"p{n}"), ["\n".join([*lines, ""]).encode()]) for n, lines in enumerate(texts)]
    result = judge(logs).to_json()
    assert (result["cause"] is None) == (result["status"] in ("succeeded", "unfinished"))
    assert result["summary"]


BAD_KEY = "KeyError: 'rope_theta'"


@pytest.mark.parametrize(
    ("logs", "cause"),
    [
        ([traceback(BAD_KEY, 0) + traceback(BAD_KEY, 1)], "start_up_error"),
        ([traceback(BAD_KEY) * 4 + torchrun_failed(0, 1)], "start_up_error"),
        ([traceback(BAD_KEY, 0), traceback(BAD_KEY, 4), "starting\n"], "start_up_error"),
        ([traceback(BAD_KEY, 0)], "unrecognised"),
        ([traceback(BAD_KEY, 0) + traceback(BAD_KEY, 1) + traceback(GLOO, 2)], "unrecognised"),
        ([traceback(BAD_KEY, 0) + traceback(BAD_KEY, 1), traceback(GLOO, 4)], "unrecognised"),
        ([traceback(BAD_KEY, 0), traceback(BAD_KEY, 4), traceback(GLOO, 8)], "unrecognised"),
        ([step(1) + traceback(BAD_KEY, 0) + traceback(BAD_KEY, 1)], "unrecognised"),
        ([traceback("OSError: the server is busy", 0) + traceback("OSError: the server is busy", 1)], "unrecognised"),
    ],
)
def test_the_same_exception_on_every_rank_before_the_first_step_is_fatal(tmp_path, logs, cause):
    result = cli("diagnose", write_logs(tmp_path, logs), "--json").json
    assert (result["cause"], result["kind"] == "fatal") == (cause, cause == "start_up_error")
    assert ("quarantine" in result["advice"]) == (cause == "unrecognised")
