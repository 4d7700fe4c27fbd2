"""`matrix run --local` on script cases, which take the real supervisor and no torch."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matrix_files import by_name, golden_text, refused, step_line, write_matrix

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.sweeps.cases import load_matrix
from pilothouse.sweeps.preparation import prepare_cases
from pilothouse.sweeps.records import RecordFolder, open_records
from pilothouse.sweeps.references import References
from support.commands import cli

FORMAT_1 = Path(__file__).parent / "results_format_1"
LOSSES = {1: 9.5, 2: 8.25, 3: 7.125, 4: 6.0625}


def trainer(tmp_path, ms=100.0, losses=LOSSES):
    """A script that notes its start in `started` and prints steps."""
    lines = "\n".join(step_line(step, loss, ms) for step, loss in losses.items())
    return f"echo {{name}} >> '{tmp_path}/started'\ncat <<END\n{lines}\nEND"


def started(tmp_path):
    return (tmp_path / "started").read_text().split() if (tmp_path / "started").exists() else []


def run(path, *options):
    return cli("matrix", "run", path, "--local", "--out", path.parent / "out", "--json", *options)


def test_a_script_gets_its_nodes_gpus_time_limit_and_assets_folder(tmp_path):
    rows = [
        {"name": "sized", "nodes": "2", "gpus": 3, "script": 'echo $NNODES $GPUS_PER_NODE > "{assets_dir}/seen"'},
        {"name": "slow", "time_limit": 1, "script": "sleep 600"},
    ]
    result = run(write_matrix(tmp_path, {"nodes": 1, "gpus": 1, "time_limit": "04:00:00"}, rows))
    cases = by_name(result)
    seen = Path(cases["sized"]["runs"][0]["artifacts"]).glob("pods/*/*/files/seen")
    assert [path.read_text() for path in seen] == ["2 3\n"] * 2
    assert (result.code, cases["sized"]["status"], cases["slow"]["status"]) == (1, "passed", "failed")
    assert "time limit" in cases["slow"]["reason"]


def test_results_are_ranked_and_written_in_every_form(tmp_path):
    odd = "<script>alert(1)</script> [red]&"
    rows = [
        {"name": "slow", "script": trainer(tmp_path, 300)},
        {"name": odd, "script": "printf 'RuntimeError: \\a<b>no\\n'; exit 3"},
        {"name": "fast", "script": trainer(tmp_path, 100)},
        {"name": "fastest-but-wrong", "script": trainer(tmp_path, 50), "check.golden": "g.json"},
        {"name": "invalid", "recipe": "smoke", "training.parallelism.pp": 3},
    ]
    (tmp_path / "g.json").write_text(golden_text({1: 1.0}))
    out = tmp_path / "out"
    result = cli("matrix", "run", write_matrix(tmp_path, {}, rows), "--local", "--out", out)
    assert result.code == 1 and "2 passed, 2 failed, 1 skipped" in result.err
    table = [line.split()[:3] for line in result.out.splitlines()[1:3]]
    assert table == [["1", "fast", "passed"], ["2", "slow", "passed"]] and odd in result.out

    stored = json.loads((out / "results.json").read_text())
    assert (stored["format"], stored["passed"]) == (1, False)
    order = [(case["name"], case["rank"]) for case in stored["cases"]]
    assert order == [("fast", 1), ("slow", 2), ("fastest-but-wrong", None), (odd, None), ("invalid", None)]

    suite = ElementTree.parse(out / "junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["5", "2", "0", "1"]
    tags = {case.get("name"): [child.tag for child in case if child.tag != "system-out"] for case in suite}
    assert (tags["fast"], tags[odd], tags["invalid"]) == ([], ["failure"], ["skipped"])

    page = (out / "index.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script>alert" not in page
    assert 'aria-label="Loss"' in page and "pp=3" in page and "step 1 has loss 9.5" in page


def test_a_sweep_of_the_learning_rate_is_ranked_by_loss(tmp_path):
    last = {"0.1": (50, float("nan")), "0.01": (100, 7.0), "0.001": (200, 5.0)}
    rows = [
        {"name": lr, "lr": lr, "script": "echo {lr}\n" + trainer(tmp_path, ms, LOSSES | {4: loss})}
        for lr, (ms, loss) in last.items()
    ]
    path = write_matrix(tmp_path, {}, rows)
    assert [(case["name"], case["rank"]) for case in run(path).json] == [("0.001", 1), ("0.01", 2), ("0.1", None)]
    assert json.loads((tmp_path / "out/results.json").read_text())["ranked_by"] == "loss"
    assert "Final loss" in (tmp_path / "out/index.html").read_text()
    assert [case["name"] for case in run(path, "--rank-by", "speed").json] == list(last)
    assert "speed or loss" in run(path, "--rank-by", "mfu").err


def test_golden_files_are_recorded_on_request_and_checked_again_without_a_run(tmp_path):
    spec = {"name": "a", "script": trainer(tmp_path), "check.golden": True}
    path, golden = write_matrix(tmp_path, spec), tmp_path / "golden/a.json"
    missing = run(path)
    assert missing.code == 1 and "no data" in missing.json[0]["reason"] and started(tmp_path) == []
    assert run(path, "--record").code == 0
    assert json.loads(golden.read_text())["lm loss"]["values"] == {str(step): loss for step, loss in LOSSES.items()}
    assert run(path).code == 0

    golden.write_text(golden_text({**LOSSES, 3: 7.135}))
    assert "do not match exactly" in run(path).json[0]["reason"]
    assert run(write_matrix(tmp_path, {**spec, "allow_nondeterministic": 1})).code == 0
    assert run(write_matrix(tmp_path, {**spec, "check.tolerance": "0.1%"})).code == 1
    assert started(tmp_path) == ["a"]


def test_recording_keeps_a_good_file_from_a_bad_run_and_cases_that_share_a_file_must_agree(tmp_path):
    (tmp_path / "kept.json").write_text(before := golden_text(LOSSES))
    rows = [
        {"name": "silent", "script": "true", "check.golden": "kept.json"},
        {"name": "crashed", "script": trainer(tmp_path, losses={1: 1.0}) + "\nexit 1", "check.golden": "kept.json"},
        {"name": "first", "script": trainer(tmp_path), "check.golden": "both.json"},
        {"name": "second", "script": trainer(tmp_path, losses={**LOSSES, 2: 1.0}), "check.golden": "both.json"},
    ]
    cases = by_name(run(write_matrix(tmp_path, {}, rows), "--record"))
    assert [name for name, case in cases.items() if case["status"] == "passed"] == ["first"]
    assert (tmp_path / "kept.json").read_text() == before and "step 2 has loss 1 " in cases["second"]["reason"]


def test_a_check_with_no_data_fails(tmp_path):
    (tmp_path / "empty.json").write_text("")
    (tmp_path / "g.json").write_text(golden_text(LOSSES))
    (tmp_path / "report.json").write_text('{"step_time_s": 1}')
    rows = [
        {"name": "empty", "check.golden": "empty.json"},
        {"name": "short", "check.golden": "g.json", "training.steps": 2},
        {"name": "unpublished", "check.throughput": "published"},
        {"name": "no-baseline", "check.throughput": "gone.json"},
        {"name": "not-in-baseline", "check.throughput": str(FORMAT_1)},
        {"name": "silent", "check.golden": "g.json", "check.throughput": "report.json"},
    ]
    result = run(write_matrix(tmp_path, {"script": "true"}, rows))
    checks = [check for case in result.json for check in case["checks"]]
    assert result.code == 1 and len(checks) == 7
    assert all(not check["passed"] and check["detail"].startswith("no data") for check in checks)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"check.golden": "other.json"}, ["--record"], "not a golden file"),
        ({"check.golden": "m.yaml"}, [], "not valid JSON"),
        ({"check.throughput": "other.json"}, [], "is not a baseline"),
        ({"time_limit": "soon"}, [], "not a duration"),
        ({"gpus": "eight"}, [], "gpus='eight' is not a whole number"),
        ({"training.engine": "bridge"}, [], "a script is the launcher"),
        ({}, ["-j", "2"], "one case at a time"),
    ],
)
def test_a_mistake_in_the_last_case_stops_the_first_from_running(tmp_path, values, options, message):
    (tmp_path / "other.json").write_text('{"cases": 3}')
    path = write_matrix(tmp_path, {"script": trainer(tmp_path)}, [{"name": "good"}, {"name": "bad", **values}])
    assert message in refused("run", path, "--local", "--out", tmp_path / "out", *options)
    assert started(tmp_path) == []


def test_a_matrix_with_nothing_to_run_fails(tmp_path):
    result = run(write_matrix(tmp_path, {"script": "true", "nodes": 1, "gpus": 8, "platform": "a4x"}))
    assert result.code == 1 and "8 GPUs in 1 node, and a4x would use 2" in result.json[0]["reason"]


@pytest.mark.thorough
def test_only_a_case_whose_definition_changed_runs_again(tmp_path):
    spec = {"script": trainer(tmp_path) + "\nexit {code}"}
    path = write_matrix(tmp_path, spec, [{"name": "a", "code": 0}, {"name": "b", "code": 1}])
    assert (run(path).code, run(path, "--queue", "other").code, started(tmp_path)) == (1, 1, ["a", "b"])
    assert (run(path, "--retry-failed").code, started(tmp_path)[2:]) == (1, ["b"])
    path = write_matrix(tmp_path, spec, [{"name": "a", "code": 0}, {"name": "b", "code": 0}])
    assert (run(path).code, started(tmp_path)[3:]) == (0, ["b"])
    run(path, "-k", "a", "--set", "workload.envs[0].name=X,workload.envs[0].value=1")
    run(path, "-k", "b", "--fresh")
    assert started(tmp_path)[4:] == ["a", "b"]
    assert (run(path).code, started(tmp_path)[6:]) == (0, [])  # the first run of a counts again

    own = write_matrix(tmp_path, {**spec, "name": "a", "code": 0, "check.throughput": "out"})
    assert "could never fail" in refused("run", own, "--local", "--out", tmp_path / "out")
    other = write_matrix(tmp_path, {"script": "true"}, name="other.yaml")
    assert "results of the matrix m" in refused("run", other, "--local", "--out", tmp_path / "out")


@pytest.mark.thorough
def test_a_run_on_a_terminal_shows_a_table_and_continues_after_sigterm(tmp_path):
    script = trainer(tmp_path) + f"\nif [ {{name}} = second -a ! -e '{tmp_path}/go' ]; then sleep 600; fi"
    path = write_matrix(tmp_path, {"script": script}, [{"name": ["first", "second", "third"]}])
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "pilothouse", "matrix", "run", path, "--local", "--out", tmp_path / "out"]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "LINES": "24"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        try:
            while not re.search(rb"second +active +step 4 of 4", shown):
                shown += os.read(screen, 4096)
        finally:
            process.send_signal(signal.SIGTERM)
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 130 and re.search(rb"third +waiting", shown) and b"Interrupted" in shown
    assert ElementTree.parse(tmp_path / "out/junit.xml").getroot().get("errors") == "2"
    (tmp_path / "go").touch()
    assert (run(path).code, started(tmp_path)) == (0, ["first", "second", "second", "third"])


def test_two_commands_cannot_share_a_folder(tmp_path):
    path = write_matrix(tmp_path, {"script": "true"})
    with open_records(tmp_path / "out", "m"):
        assert "is using" in refused("run", path, "--local", "--out", tmp_path / "out")


def test_format_1_is_still_read(tmp_path):
    record = RecordFolder(FORMAT_1, "stored").records["a"]
    assert record.run("full").state == "succeeded" and record.run("full").measurement.losses == LOSSES
    baseline = References(tmp_path, record=False).baseline(str(FORMAT_1), "a", None)
    assert (baseline.figures.tokens_per_s_per_gpu, baseline.figures.step_time_s) == (320, 0.1)


@pytest.mark.parametrize(
    ("recipe", "at_6b8234c"), [("llama31-405b-fp8mx", "64dd142fb37af5fb"), ("smoke", "a510197a934411e5")]
)
def test_a_case_that_an_earlier_release_finished_is_not_run_again(tmp_path, recipe, at_6b8234c):
    matrix = load_matrix(write_matrix(tmp_path, {"name": "a", "recipe": recipe}))
    (case,) = prepare_cases(matrix, Request(name="m"), local=False)
    assert case.fingerprint[:16] == at_6b8234c


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"format": 1', '"format": 2', "upgrade Pilothouse"), ("9.5", '"x"', "is damaged")]
)
def test_a_newer_or_damaged_record_is_refused(tmp_path, old, new, message):
    (record,) = Path(shutil.copytree(FORMAT_1, tmp_path / "out"), "cases").glob("*.json")
    record.write_text(record.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        RecordFolder(tmp_path / "out", "stored")
