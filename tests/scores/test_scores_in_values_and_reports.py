"""training.evaluation as values, and its stored records in a report."""

import shutil
from pathlib import Path

import pytest

from pilothouse.report.build import report_for
from pilothouse.sweeps.trial_values import trial_values
from support.commands import chart, cli, refusal
from support.made_programmes import render_phases, write_whole
from support.made_runs import two_pods, write_attempt
from support.made_scores import write_scores

RUN = {"artifacts.bucket": "logs", "training.mode": "train", "training.steps": 100_000}
RUN |= {"training.data": {"paths": ["/artifacts/c4"], "tokenizer": "org/model"}, "training.evaluation.tasks": "a,b"}


def test_every_gives_saves_on_its_multiples_and_the_tasks_are_fetched_before_the_training():
    plain = chart(values=RUN).run
    run = chart(f"training.evaluation.every={1000 * plain.step_tokens / 1e9:.4f}B", values=RUN).run
    assert (run.evaluation.tasks, run.evaluation.every) == (("a", "b"), 1000)
    assert not 1000 % run.checkpoint.interval and run.checkpoint.interval > plain.checkpoint.interval / 2
    assert chart("training.evaluation.every=7", values=RUN).run.checkpoint.interval == 7
    assert [(stage.name, stage.gpus_per_node) for stage in run.stages] == [("data", 0), ("workload", 4)]
    assert "evaluation" not in trial_values({"training": {"evaluation": {"tasks": ["a"]}}}, run, 5)["training"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"training.evaluation.every": 10, "training.checkpoint.interval": 50}, "checkpoint.interval=50"),
        ({"training.evaluation.every": "often"}, "often"),
        ({"training.evaluation.tasks": ["tasks/mine.yaml"]}, "taskFolder"),
        ({"training.evaluation.tasks": None, "training.evaluation.every": 10}, "evaluation.tasks"),
        ({"training.evaluation.reference": "old-run"}, "old-run"),
        ({"training.data.tokenizer": None}, "data.tokenizer"),
    ],
)
def test_what_cannot_be_scored_is_refused(values, named):
    assert named in refusal(values=RUN | values)


def test_stored_records_give_scores_errors_an_event_and_warnings(tmp_path):
    write_attempt(tmp_path, two_pods(), range(1, 11), saves=[4, 8])
    shutil.copytree(Path(__file__).with_name("evaluation_format_1"), tmp_path / "evaluation")
    data = cli("report", tmp_path, "--json").json
    assert data["scores"]["ending"] == pytest.approx({"4": 10903.89, "8": 725627.2})
    assert data["score_errors"]["choice"] == pytest.approx({"4": 0.1421338, "8": 0.1421338})
    assert [(each["step"], each["tasks"]) for each in data["events"] if each["kind"] == "behind_reference"] == [
        (4, ["ending"])
    ]
    assert data["reference_scores"]["ending"]["8"]["behind"] and any(data["reference"] in w for w in data["warnings"])

    (tmp_path / "evaluation/step-4.json").write_text("{")
    report = report_for(str(tmp_path))
    assert list(report.scores["ending"]) == [8] and any("step-4.json" in each for each in report.warnings)
    assert [each["step"] for each in report.events if each["kind"] == "behind_reference"] == [8]


def test_a_programmes_scores_lie_on_its_curve_and_a_side_branch_keeps_its_own(tmp_path):
    for phase, step in (("main", 20), ("trial", 28), ("anneal", 30), ("long", 12)):
        write_scores(tmp_path / "phases" / phase, step, {"a": step / 100})
    report = report_for(str(write_whole(tmp_path)))
    assert report.scores == {"a": {20: 0.2, 30: 0.3, 42: 0.12}}
    assert report.to_json()["phases"][1]["scores"] == {"a": {"28": 0.28}}


def test_each_phase_has_the_tasks_unless_it_turns_them_off():
    evaluation = {"tasks": ["a"], "every": 5}
    training = {"steps": 20, "evaluation": evaluation, "data": {"tokenizer": "org/model"}}
    off = training | {"evaluation": evaluation | {"tasks": []}}
    parts = render_phases([{"name": "one", "training": training}, {"name": "two", "training": off}])
    assert [(each.run.evaluation.tasks, each.run.evaluation.every) for each in parts] == [(("a",), 5), ((), 0)]
