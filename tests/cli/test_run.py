import signal
import subprocess
import sys

import pytest

from support.commands import cli
from support.launchers import processes_mentioning


def test_smoke_trains_through_the_chart_and_is_reported(tmp_path):
    note = 'a b "c" $(id) ${a.b} x=y'
    layout = (
        "-tp",
        "2",
        "-pp",
        "2",
        "-ms",
        "10",
        "-gb",
        "8",
        "--set-string",
        f"workload.arguments[0]=logger.note={note}",
    )
    result = cli("run", "smoke", "--platform", "local", "--out", tmp_path, *layout, "--json")
    assert result.code == 0, result.err
    assert "step 10/10" in result.err
    report = result.json
    assert (report["status"], len(report["loss"])) == ("succeeded", 10)
    assert report["loss"]["10"] < 0.8 * report["loss"]["1"]
    assert report["tokens_per_s_per_gpu"] == pytest.approx(8 * 32 / 4 / report["step_time_s"], rel=0.01)
    assert f"note: {note}\n" in next(tmp_path.glob("pods/workload-0000/*/log-*")).read_text()


def test_a_trainer_that_cannot_start_fails_the_run_without_a_restart(tmp_path):
    sets = ("--set", "training.mode=train,workload.arguments={optimizer.lr=fast}")
    result = cli("run", "smoke", "--gpus", "1", "--out", tmp_path, *sets)
    assert result.code == 1
    assert "optimizer.lr" in result.err
    assert len(list(tmp_path.glob("pods/*/*"))) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_no_process_behind(tmp_path, number):
    (tmp_path / "launcher.sh").write_text("setsid sleep 1000 &\necho ready\nsleep 1000\n")
    command = [
        sys.executable,
        "-m",
        "pilothouse",
        "run",
        "smoke",
        "--set=training.engine=custom",
        "--out",
        tmp_path / "out",
    ]
    command += ["--set=resilience.saveTimeout=1,resilience.stepTime=1,training.mode=train"]
    with subprocess.Popen(
        [*command, f"--set-file=workload_launcher={tmp_path}/launcher.sh"], stderr=subprocess.PIPE
    ) as run:
        for _ in range(2):
            next(line for line in run.stderr if b"ready" in line)
        assert processes_mentioning(str(tmp_path / "out"))
        run.send_signal(number)
        assert b"Traceback" not in run.stderr.read()
    assert run.returncode == 130
    assert processes_mentioning(str(tmp_path / "out")) == []
    assert cli("report", tmp_path / "out", "--json").json["status"] == "interrupted"


def test_the_last_lines_of_a_launcher_that_fails_are_shown(tmp_path):
    (tmp_path / "launcher.sh").write_text("echo first words; echo last words; exit 3")
    options = ("--set=workload.gpus=1,workload.max_workload_restarts=0", "--out", tmp_path / "out")
    result = cli("run", "smoke", *options, f"--set-file=workload_launcher={tmp_path}/launcher.sh")
    assert result.code == 1 and "  first words\n  last words\n" in result.err


def test_an_out_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    result = cli("run", "smoke", "--out", tmp_path / "file")
    assert (result.code, (tmp_path / "file").read_text()) == (2, "mine")
    assert "choose another --out" in result.err


def test_a_run_whose_pod_could_not_store_its_end_is_not_called_running(tmp_path):
    script = 'until compgen -G "$ARTIFACT_DIR/pods/*/*/log-*"; do sleep 0.1; done; kill -KILL $PPID'
    (tmp_path / "launcher.sh").write_text(script)
    options = [
        "--set",
        "training.engine=custom,workload.gpus=1",
        "--set-file",
        f"workload_launcher={tmp_path}/launcher.sh",
    ]
    result = cli("run", "smoke", *options, "--out", tmp_path / "out", "--json")
    assert (result.code, result.json["status"]) == (1, "failed")
