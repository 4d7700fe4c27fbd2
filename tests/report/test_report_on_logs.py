import csv
import dataclasses
import gzip
import io
import subprocess
import sys

import pytest

from pilothouse.report.build import report_for
from pilothouse.report.min_ratio import accept
from support.commands import cli
from support.made_runs import (
    HEADLINE,
    bridge_line,
    dllogger_line,
    headline_log,
    loss_at,
    memory_line,
    nemo_line,
    run_of,
    step_time_line,
)


@pytest.fixture
def log(tmp_path):
    def write(text, name="my run.log"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def facts(path, run=None):
    return report_for(str(path), run or run_of()).to_json()


def test_the_headline_log_gives_the_known_figures(log):
    path = log(memory_line(0, 150.5) + "\n" + headline_log())
    data = cli("report", path, "--recipe", HEADLINE, "--json").json
    assert (data["status"], data["step_time_s"], data["peak_memory_bytes"]) == ("succeeded", 62.53, 150.5e9)
    assert (round(data["tokens_per_s_per_gpu"]), round(data["tflops_per_gpu"])) == (786, 1984)
    assert (round(data["mfu"], 3), round(data["published"]["ratio"], 3)) == (0.405, 1.004)
    assert data["loss"] == {str(step): loss_at(step) for step in range(1, 51)}
    text = cli("report", path, "--recipe", HEADLINE).out
    assert text.startswith("Succeeded at step 50 of 50: 786 tokens/s/GPU, 100.4% of NVIDIA's")
    for expected in ("40.5%", "steps 11 to 50", "container 26.06, the nearest published"):
        assert expected in text


@pytest.mark.parametrize(
    "text",
    [
        headline_log(line=nemo_line),
        headline_log(line=dllogger_line),
        headline_log(line=lambda step, seconds: nemo_line(step, 50, seconds) + "\n" + dllogger_line(step, seconds)),
        headline_log(line=lambda step, seconds: step_time_line(seconds) + bridge_line(step, 50, seconds)),
        headline_log(range(50, 0, -1)),
    ],
    ids=["nemo", "dllogger", "both loggers", "glued ranks", "newest first"],
)
def test_every_trainers_log_gives_the_same_report(log, text):
    theirs = dict.fromkeys(("grad_norm", "learning_rate", "metrics"))  # these made-up lines differ in them
    assert facts(log(text)) | theirs == facts(log(headline_log())) | theirs


def test_settings_are_words_and_no_records(log):
    settings = facts(log(headline_log()))["settings"]
    assert settings["network.plugin"] == "gIB" and not [text for text in settings.values() if "{" in text]


def test_a_gzipped_log_is_read_from_standard_input():
    argv = [sys.executable, "-m", "pilothouse", "report", "-", "--csv"]
    done = subprocess.run(argv, input=gzip.compress(headline_log().encode()), capture_output=True, check=True)
    rows = list(csv.DictReader(io.StringIO(done.stdout.decode())))
    assert (len(rows), rows[9]["step"], rows[9]["step_time_s"], rows[9]["loss"]) == (50, "10", "62.53", "2")
    assert b"--recipe" in done.stderr


def test_steps_repeated_after_a_restart_count_once(log):
    lost = "".join(bridge_line(step, seconds=99, loss=7) + "\n" for step in range(21, 46))
    data = facts(log(headline_log(range(1, 21)) + lost + headline_log(range(21, 51))))
    assert [(each["last_step"], each["repeated_steps"]) for each in data["attempts"]] == [(45, 25), (50, 0)]
    assert data["loss"] == {str(step): loss_at(step) for step in range(1, 51)}
    assert (data["steady"]["steps"], data["steady"]["max_s"]) == (30, 62.53)


def test_spread_and_outliers_are_given_and_do_not_move_the_median(log):
    path = log(headline_log(line=lambda step, seconds: bridge_line(step, 50, 300 if step == 30 else 60 + step % 3)))
    steady = facts(path)["steady"]
    assert (steady["median_s"], steady["p5_s"], steady["p95_s"], steady["outliers"]) == (61, 60, 62, {"30": 300})
    assert "step 30 (300 s)" in cli("report", path).out


def test_a_vanished_loss_is_null_and_is_pointed_out(log):
    path = log(headline_log(range(1, 50)) + bridge_line(50, loss="vanished"))
    assert facts(path)["loss"]["50"] is None
    assert "NaN or infinite in 1 step(s), first at step 50" in cli("report", path).out


def test_the_first_pods_log_gives_speed_and_says_where_the_loss_is(log):
    data = facts(log(headline_log(line=lambda _, seconds: step_time_line(seconds))))
    assert (data["step_time_s"], data["loss"], data["status"]) == (62.53, {}, "succeeded")
    assert "last pod" in data["warnings"][0]


def test_of_a_folder_of_logs_the_loss_comes_from_the_last_pod(log, tmp_path):
    log(memory_line(0, 150.5) + "\n" + headline_log(line=lambda _, seconds: step_time_line(1)), "pod-0.log")
    log(headline_log(), "pod-63.log")
    data = facts(tmp_path)
    assert (data["step_time_s"], len(data["loss"]), data["peak_memory_bytes"]) == (62.53, 50, 150.5e9)


@pytest.mark.parametrize("text", ["", "nothing of note\n", bridge_line(1)], ids=["empty", "no steps", "one step"])
def test_no_steady_steps_means_no_figures(log, text):
    data = facts(log(text))
    assert {data[key] for key in ("step_time_s", "tokens_per_s_per_gpu", "tflops_per_gpu", "mfu", "goodput")} == {None}
    assert data["published"]["ratio"] is None


@pytest.mark.parametrize(
    ("last_line", "status"),
    [
        ("[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "failed"),
        ("[exiting program after receiving SIGTERM.]", "interrupted"),
        ("", "running"),
    ],
)
def test_a_log_that_stops_early_is_judged_by_its_end(log, last_line, status):
    assert facts(log(headline_log(range(1, 31)) + last_line))["status"] == status


def test_values_describe_the_log_and_its_own_batch_size_wins(log):
    path = log(headline_log())
    result = cli("report", path, "--set", "workload.gpus=512", "--set", "training.globalBatchSize=3072", "--json")
    assert round(result.json["tokens_per_s_per_gpu"]) == 393
    assert "1536, is used in place of 3072" in result.err


def test_an_h200_run_is_told_that_its_row_is_an_h100s(log):
    text = cli("report", log(headline_log()), "--recipe", "llama31-405b-fp8cs", "--platform", "a3ultra").out
    assert "this run is on H200, and NVIDIA's nearest figure is for H100" in text


def test_a_fine_tunes_log_needs_no_storage_settings(log):
    path = log(headline_log(line=lambda step, seconds: bridge_line(step, 50, 1.2, batch=32)))
    sets = ("--set", "training.model=llama3_70b,training.task=sft,training.precision=fp8_cs")
    assert cli("report", path, *sets, "--json").json["published"]["task"] == "sft"


@pytest.mark.parametrize(("floor", "code"), [("0.95", 0), ("95%", 0), ("1.01", 1), ("95", 2), ("nan", 2), ("fast", 2)])
def test_min_ratio_sets_the_exit_status(log, floor, code):
    assert cli("report", log(headline_log()), "--recipe", HEADLINE, "--min-ratio", floor).code == code


def test_a_run_whose_last_steps_are_slow_is_not_accepted_for_its_median(log):
    text = headline_log(line=lambda step, seconds: bridge_line(step, seconds=seconds * (1.31 if step > 35 else 1)))
    result = cli("report", log(text), "--recipe", HEADLINE, "--min-ratio", "0.95", "--json")
    published = result.json["published"]
    assert result.code == 1 and "sustained" in result.err and published["ratio"] > 0.99
    assert published["sustained_ratio"] == pytest.approx(published["ratio"] * 40 / (25 + 15 * 1.31))


@pytest.mark.parametrize(
    ("text", "sets", "reason"),
    [
        ("", (), "no step"),
        (headline_log(range(1, 31)) + "torch.OutOfMemoryError: CUDA out of memory.", (), "failed"),
        (headline_log(range(1, 50)) + bridge_line(50, loss="vanished"), (), "NaN"),
        (headline_log(), ("training.precision=bf16",), "published no figure"),
        (headline_log(), ("workload.arguments[0]=model.ffn_hidden_size=1024",), "shape"),
        (headline_log(line=lambda step, seconds: bridge_line(step, 50, 5)), (), "peak"),
    ],
    ids=["no steps", "failed", "diverged", "unpublished", "smaller model", "wrong recipe"],
)
def test_a_ratio_that_cannot_be_judged_is_not_accepted(log, text, sets, reason):
    verdict = accept(report_for(str(log(text)), run_of(*sets)), 0.01)
    assert not verdict.passed
    assert reason in verdict.reason


def test_a_secret_among_a_recipes_arguments_is_masked(log):
    run = dataclasses.replace(run_of(), arguments=("--wandb_key", "not-a-real-key", "a.b=1"))
    assert facts(log(headline_log()), run)["settings"]["arguments"] == "--wandb_key [redacted] a.b=1"


def test_bad_input_is_named(log, tmp_path):
    path = log(headline_log())
    (tmp_path / "empty").mkdir()
    for argv, message in [
        ((tmp_path / "absent",), "does not exist"),
        ((tmp_path / "empty",), "pilothouse artifacts"),
        (("s3://runs/a",), "gs://"),
        (("gs://",), "names no bucket"),
        ((path, "--json", "--csv"), "keep one"),
        ((path, "--html", path), "overwrite"),
        ((path, "--html", tmp_path), "cannot write"),
    ]:
        result = cli("report", *argv)
        assert (result.code, message in result.err) == (2, True), result
    assert path.read_text() == headline_log()
