"""`pilothouse plan` looks at the data that this machine has."""

import array
import dataclasses

import pytest
from data_samples import run_of, sentences, turns, write

from pilothouse.planning.data_sample import repeat_warnings, sample_of
from pilothouse_pod.records.corpus import index_of
from support.commands import cli

TEXTS = ["x" * 400] * 10  # about 1,000 tokens


def plan(recipe, values):
    common = "artifacts.folder=/artifacts,training.data.tokenizer=org/name"
    return cli("plan", recipe, "--platform", "local", "--set", f"{common},{values}")


def test_plan_shows_the_sample_and_warns_that_the_data_repeats(tmp_path):
    path = write(tmp_path / "a.jsonl", TEXTS)
    result = plan("smoke", f"training.data.raw={{{path}}},training.steps=10")
    assert result.code == 0, result.err
    assert f"{path}: 1 file of 4,130 bytes; all 10 records read" in result.out
    assert f"the data repeats: the run passes over {path} 5.12 times" in result.out


def test_a_bad_record_makes_the_plan_invalid(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": turns("a", "b")}, {"question": "a"}])
    result = plan("smoke-finetune", f"training.data.chat={{{path}}}")
    assert result.code == 1
    assert f"problem: {path}, line 2, needs messages" in result.out


@pytest.mark.parametrize(
    ("name", "content", "read"),
    [
        ("a.jsonl", sentences(500), "all 500 records"),
        ("a.jsonl.zst", [*sentences(501), b"{"], "a sample of 500 records"),
        ("a.parquet", sentences(600), "a sample of 500 records"),
        ("a.txt", (b"x" * 2**20 + b"\n") * 6, "a sample of 4 records"),
    ],
    ids=["whole", "zstd", "parquet", "text"],
)
def test_only_the_start_of_a_file_is_read(tmp_path, name, content, read):
    sample = sample_of(run_of("/out", raw=[write(tmp_path / name, content)]))
    assert sample.lines[0].endswith(f"; {read} read")
    assert (sample.problems, sample.warnings) == ([], [])


def test_only_some_of_many_files_are_read(tmp_path):
    for n in range(40):
        write(tmp_path / f"{n}.jsonl", TEXTS)
    assert sample_of(run_of("/out", raw=[tmp_path])).lines == [
        f"{tmp_path}: 40 files of 165,200 bytes; a sample of 80 records read"
    ]


@pytest.mark.parametrize(("weights", "times"), [((), None), ((1, 1), None), ((9, 1), "1.15")])
def test_weights_decide_which_source_repeats(tmp_path, weights, times):
    small, large = write(tmp_path / "a.jsonl", TEXTS), write(tmp_path / "b.jsonl", TEXTS * 5)
    raw = [weights[0], small, weights[1], large] if weights else [small, large]
    run = run_of("/out", raw=raw, steps=20)
    warnings = repeat_warnings(run, sample_of(run))
    assert [f"passes over {small} {times} times" in text for text in warnings] == [True] * bool(times)


def test_tokenised_data_that_repeats_is_measured_and_not_estimated(tmp_path):
    write(tmp_path / "a.bin", bytes(640))
    write(tmp_path / "a.idx", index_of(array.array("i", [320]), 2))
    run = run_of("/out", paths=(f"{tmp_path}/a",))
    (warning,) = repeat_warnings(run, sample_of(run))
    assert warning.startswith(f"the data repeats: the run passes over {tmp_path}/a 2.00 times")


def test_an_allowed_bad_record_is_a_warning(tmp_path):
    path = write(tmp_path / "a.jsonl", [*TEXTS, b"{"])
    sample = sample_of(run_of("/out", raw=[path], max_bad_records=1))
    assert sample.problems == []
    assert sample.warnings[0].startswith(f"a bad record will be left out: {path}, line 11, ")


def test_an_empty_source_is_a_problem(tmp_path):
    path = write(tmp_path / "a.jsonl", b"\n")
    assert sample_of(run_of("/out", raw=[path])).problems == [f"{path} holds no text; check the path"]


def test_absent_files_are_a_problem_only_for_a_run_on_this_machine(tmp_path):
    run = run_of("/out", raw=[tmp_path / "gone"])
    assert sample_of(run).lines == ["not checked, as this machine does not have the files"]
    assert sample_of(run).problems == []
    local = sample_of(dataclasses.replace(run, embedded=True))
    assert local.problems == [
        f"there is no {tmp_path}/gone; correct the path, or write hf://datasets/ORG/NAME for a Hub dataset"
    ]
