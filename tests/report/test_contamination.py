"""What the report says of the evaluation's examples in the data."""

from dataclasses import replace
from pathlib import Path

import pytest

from pilothouse.report.build import report_for
from pilothouse_pod.records.contamination import CLEAN, FOUND, NOT_CHECKED
from pilothouse_pod.spec.run import Evaluation
from support.made_contamination import entry, write_data_stage
from support.made_programmes import branching_runs, write_training
from support.made_runs import T0, two_pods, write_attempt

STORED = Path(__file__).with_name("contamination_format_1.json")  # never regenerate it


def scored(*tasks, raw=("2", "/shared/web", "1", "/shared/code")):
    run = two_pods()
    return replace(run, evaluation=Evaluation(tasks=tasks), data=replace(run.data, raw=raw))


def summary(root):
    report = report_for(str(root))
    rows = [(each["task"], each["source"].removeprefix("/shared/"), each["status"]) for each in report.contamination]
    return rows, sum("/shared/web" in warning or "contamination" in warning for warning in report.warnings)


def test_findings_of_format_1_reach_the_json_with_a_warning(tmp_path):
    write_data_stage(tmp_path, scored("hellaswag")).write_bytes(STORED.read_bytes())
    write_attempt(tmp_path, scored("hellaswag"), range(1, 6))
    assert summary(tmp_path) == ([("hellaswag", "web", FOUND), ("hellaswag", "code", CLEAN)], 1)
    first = report_for(str(tmp_path)).to_json()["contamination"][0]
    assert (first["examples"], first["examples_found"], first["records"]) == (10042, 2, 4)
    assert first["places"][1] == {"file": "/shared/web/1.jsonl", "record": 10, "example": "A man is <b>rowing"}


def test_a_task_added_to_a_running_release_is_not_checked(tmp_path):
    write_data_stage(tmp_path, scored("a"), entry("a"))
    write_attempt(tmp_path, scored("a"), range(1, 6), "interrupted", saves=[5])
    assert summary(tmp_path) == ([("a", "web", CLEAN)], 0)
    write_attempt(tmp_path, scored("a", "b"), range(6, 9), at=T0 + 1000)
    assert summary(tmp_path) == ([("a", "web", CLEAN), ("b", "web", NOT_CHECKED), ("b", "code", NOT_CHECKED)], 1)


def test_of_a_release_that_was_resumed_only_what_was_found_still_counts(tmp_path):
    write_data_stage(tmp_path, scored("a"), entry("a", found=1), entry("a", "/shared/code"))
    write_attempt(tmp_path, scored("a"), range(1, 6), "interrupted", saves=[5])
    write_attempt(tmp_path, scored("a"), range(6, 9), "interrupted", at=T0 + 1000, saves=[8], release="second")
    assert summary(tmp_path) == ([("a", "web", FOUND), ("a", "code", NOT_CHECKED)], 2)
    write_data_stage(tmp_path, scored("a"), entry("a"), entry("a", "/shared/code"), at=T0 + 2000, release="third")
    write_attempt(tmp_path, scored("a"), range(9, 12), at=T0 + 3000, release="third")
    assert summary(tmp_path) == ([("a", "web", FOUND), ("a", "code", CLEAN)], 1)


@pytest.mark.parametrize("content", [b'{"entries": [', b'{"format": 2}', b'{"entries": [{"task": 1}]}'])
def test_a_damaged_record_is_not_checked(tmp_path, content):
    write_data_stage(tmp_path, scored("a")).write_bytes(content)
    write_attempt(tmp_path, scored("a"), range(1, 6))
    assert summary(tmp_path)[0] == [("a", "web", NOT_CHECKED), ("a", "code", NOT_CHECKED)]


@pytest.mark.parametrize(("tasks", "expected"), [((), ([], 0)), (("a",), ([("a", "the data", NOT_CHECKED)], 1))])
def test_data_that_was_tokenised_elsewhere_is_not_checked(tmp_path, tasks, expected):
    write_attempt(tmp_path, scored(*tasks, raw=()), range(1, 6))
    assert summary(tmp_path) == expected


def test_a_programme_has_each_phases_findings(tmp_path):
    write_training(tmp_path, "main", range(1, 21))
    for name, found in (("main", 0), ("anneal", 3)):
        write_data_stage(tmp_path / "phases" / name, branching_runs()[name], entry(found=found))
    report = report_for(str(tmp_path))
    assert [(each["phase"], each["examples_found"]) for each in report.contamination] == [("main", 0), ("anneal", 3)]
    assert sum("/shared/web" in warning for warning in report.warnings) == 1
