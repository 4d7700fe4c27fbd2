"""What the report of a training run opens with, and how runs are compared by their tokens."""

import base64
import csv
import dataclasses
import io
import json
import re
import time
from array import array
from datetime import UTC, datetime

import pytest

from pilothouse import api
from pilothouse.report import curves, quality
from pilothouse.report.build import report_for, summarise
from pilothouse.report.headlines import headlines
from pilothouse.report.lines import lines_of
from pilothouse.report.page import report_page
from pilothouse.report.trace import Steps
from pilothouse_pod.records import jsonform, scores
from support.commands import cli
from support.made_contamination import entry, write_data_stage
from support.made_programmes import STEP_TOKENS, write_whole
from support.made_runs import loss_at, two_pods, write_attempt
from support.made_scores import write_scores

NAME = '=1+1<img src=x>[bold]{{7*7}}</script>"\x1b]0;x\x07'
LENGTH = 8192


def training(batch=128, steps=1000, *sets):
    train = ("training.mode=train", "training.data.allowMock=true", "artifacts.bucket=runs")
    return two_pods(*train, f"training.steps={steps}", f"training.globalBatchSize={batch}", *sets)


def by_title(folder, price=None):
    return {each.title: each for each in headlines(dataclasses.replace(report_for(str(folder)), price=price))}


def chart_data(page):
    return json.loads(re.search(r'id="charts">(.*?)</script>', page)[1])


def test_an_edited_task_counts_once_in_the_mean_score(tmp_path):
    write_attempt(tmp_path, training(), range(1, 11))
    write_scores(tmp_path, 4, {"a": 0.9, "b": 0.1})
    write_scores(tmp_path, 8, {"a@3fa9c1": 0.4, "b": 0.2})
    assert float(by_title(tmp_path)["Mean score"].value) == 0.3


def test_it_opens_with_tokens_the_finish_and_the_spending_against_the_plan(tmp_path):
    began = time.time() - 100 - 250 * 900
    write_attempt(tmp_path, training(), range(1, 251), None, at=began, seconds=900.0, validated={250: ["web"]})
    write_scores(tmp_path, 200, {"a": 0.4, "b": 0.6}, error={"a": 0.006, "b": 0.008})
    found, forecast = by_title(tmp_path, price=2), cli("report", tmp_path, "--price", 2, "--json").json["forecast"]
    tokens, finish, spent, loss, score = found.values()
    assert (tokens.value, tokens.share) == ("262M of 1.05B", 0.25)
    finishes = datetime.strptime(finish.value, "%d %b %Y").replace(tzinfo=UTC).timestamp()
    assert abs(finishes + 43_200 - (began + 1000 * 900)) < 86_400 and "estimated" in finish.title
    assert finish.details[0].startswith("likely")
    dollars = 8 * 2 * (100 + 250 * 900) / 3600
    assert (spent.value, spent.share) == (
        f"${dollars:,.0f}",
        pytest.approx(dollars / forecast["planned_cost_usd"]["value"]),
    )
    assert (float(loss.value), score.value) == (loss_at(250) + 1, "0.5000")
    assert score.details[0].startswith("± 0.0050")

    unpriced = by_title(tmp_path)["GPU-hours spent"]
    assert (unpriced.value, unpriced.share) == (f"{dollars / 2:,.0f}", pytest.approx(spent.share))
    result = cli("report", tmp_path, "--price", 2, "--html", tmp_path / "page.html")
    for text in (result.out, (tmp_path / "page.html").read_text()):
        places = [text.index(each) for each in (*found, "0.6000 ± 0.0080", "Tokens/s/GPU")]
        assert places == sorted(places) and "tokens/s" not in text[: places[0]]


def test_the_spending_has_the_spares_that_the_plan_has(tmp_path):
    write_attempt(tmp_path, training(128, 40, "workload.gpus=64"), range(1, 11), None)  # on 16 nodes of a rack's 18
    assert by_title(tmp_path, price=36)["Spent"].value == f"${(64 + 8) * 200 * 36 // 3600}"


@pytest.mark.parametrize(
    ("last", "outcome", "title"),
    [(40, "succeeded", "Training ended"), *((20, each, "Time left (estimated)") for each in ("failed", None))],
)
def test_only_a_run_that_is_going_has_a_finish_date(tmp_path, last, outcome, title):
    write_attempt(tmp_path, training(128, 40), range(1, last + 1), outcome)  # long ago, so with no outcome it is silent
    assert list(by_title(tmp_path))[1] == title


def test_a_benchmark_opens_with_its_speed_and_a_run_with_no_step_has_a_page(tmp_path):
    write_attempt(tmp_path / "benchmark", two_pods(), range(1, 21))
    write_attempt(tmp_path / "new", training(), [], None, at=time.time())
    assert not by_title(tmp_path / "benchmark") and by_title(tmp_path / "new")["Tokens trained"].share == 0
    assert cli("report", tmp_path / "new", "--html", tmp_path / "page.html").code == 0
    assert cli("compare", tmp_path, "--html", tmp_path / "page.html").code == 0


def test_scores_stand_beside_the_reference_and_the_contamination(tmp_path):
    unchecked = [dataclasses.replace(entry(task, "/b"), status="not checked", problem="why") for task in "ab"]
    write_data_stage(tmp_path, training(), entry("a", "/a", found=3), entry("b", "/a"), *unchecked)
    write_attempt(tmp_path, training(), range(1, 21))
    write_scores(tmp_path, 10, {"a": 0.3, "b": 0.5})
    write_scores(tmp_path, 20, {"a": 0.4, "b": 0.45})
    behind = scores.Comparison(step=20, checkpoint="save-20", task="b", value=0.45, expected=0.6, behind=True)
    standing = scores.Standing(reference="gs://runs/old", comparisons=(behind,))
    (tmp_path / scores.FOLDER / scores.STANDING_FILE).write_bytes(jsonform.dump(standing))
    report = report_for(str(tmp_path))
    first, second = quality.score_table(report)[1]
    assert (first[:4], second[:4]) == (
        ("a", "0.4000 ± 0.0050", "+0.1000", ""),
        ("b", "0.4500 ± 0.0050", "-0.0500", "0.6000"),
    )
    assert (quality.contaminated_tasks(report), quality.tasks_behind(report)) == (["a"], ["b"])
    rows = quality.contamination_table(report)[1]
    assert [row[:3] for row in rows] == [("a", "/a", "3 of 10,042"), ("2 tasks", "/b", "not known")]
    assert "/a/0.jsonl, record 3" in cli("report", tmp_path).out and '<header class="warn">' in report_page(report)


def test_a_side_branch_has_a_column_beside_the_curves_scores(tmp_path):
    phases = write_whole(tmp_path) / "phases"
    write_scores(phases / "trial", 28, {"a": 0.6, "b": 0.2})
    assert [row[1] for row in quality.score_table(report_for(str(tmp_path)))[1]] == [
        "0.6000 ± 0.0050",
        "0.2000 ± 0.0050",
    ]
    write_scores(phases / "main", 20, {"a": 0.5})
    header, rows = quality.score_table(report_for(str(tmp_path)))
    assert header[-1].startswith("trial") and "28" in header[-1]
    assert [(row[0], row[1][:6], row[-1][:6]) for row in rows] == [("a", "0.5000", "0.6000"), ("b", "", "0.2000")]


def test_the_names_of_sets_tasks_and_metrics_stay_text_and_reach_the_csv(tmp_path):
    for name in "ab":
        write_data_stage(tmp_path / name, training(), entry(NAME, NAME, found=1))
        metrics = lambda step: {"z<b>loss": step / 10} if step > 1 else {}  # noqa: E731
        write_attempt(tmp_path / name, training(), range(1, 5), validated={2: [NAME]}, metrics=metrics)
        write_scores(tmp_path / name, 4, {NAME: 0.25})
    shown = NAME.replace("\x1b", " ").replace("\x07", " ")
    for command, place in (("report", tmp_path / "a"), ("compare", tmp_path)):
        out = cli(command, place, "--html", tmp_path / "page.html").out
        page = (tmp_path / "page.html").read_text().partition("<script>")[0]
        assert shown.strip() in out and "\x1b" not in out + page
        assert ("<img" in page, "<b>" in page, page.count("</script>"), "{{7*7}}" in page) == (False, False, 1, True)
    rows = list(csv.DictReader(io.StringIO(cli("report", tmp_path / "a", "--csv").out)))
    assert [row[f"validation:{shown}"] for row in rows] == ["", f"{loss_at(2) + 1:g}", "", ""]
    assert [(row[f"score:{shown}"], row[f"score_error:{shown}"]) for row in rows[2:]] == [("", ""), ("0.25", "0.005")]
    assert [row["metric:z<b>loss"] for row in rows] == ["", "0.2", "0.3", "0.4"]
    first, _ = csv.DictReader(io.StringIO(cli("compare", tmp_path, "--csv", "--price", 36).out))
    assert (first[f"score:{shown}"], first[f"score_error:{shown}"]) == ("0.25", "0.005")
    assert float(first["cost_usd"]) == pytest.approx(36 * float(first["gpu_hours"]))


def test_runs_of_other_batches_and_lengths_are_compared_at_equal_tokens(tmp_path):
    write_attempt(tmp_path / "a", training(128), range(1, 31), validated={10: ["web"], 30: ["web"]})
    write_attempt(tmp_path / "b", training(256), range(1, 41), validated={10: ["web"], 20: ["web"], 40: ["web"]})
    write_scores(tmp_path / "a", 30, {"task": 0.5, "only here": 0.1})
    for step, value in ((10, 0.3), (30, 0.7)):
        write_scores(tmp_path / "b", step, {"task": value})
    found, tokens = api.compare([tmp_path]).json["at_equal_tokens"], 30 * 128 * LENGTH  # which is step 15 of b
    halfway = (loss_at(10) + loss_at(20)) / 2 + 1
    assert found == {
        "loss": {"tokens": tokens, "values": pytest.approx([loss_at(30), loss_at(15)])},
        "validation_loss": {"tokens": tokens, "values": pytest.approx([loss_at(30) + 1, halfway])},
        "validation:web": {"tokens": tokens, "values": pytest.approx([loss_at(30) + 1, halfway])},
        "bits_per_byte:web": {"tokens": tokens, "values": pytest.approx([(loss_at(30) + 1) / 3, halfway / 3], 1e-5)},
        "score:task": {"tokens": tokens, "values": pytest.approx([0.5, 0.4])},
    }
    assert "0.4000" in cli("compare", tmp_path).out


def test_a_branch_begins_at_its_parents_tokens_whether_or_not_that_is_compared(tmp_path):
    phases = write_whole(tmp_path) / "phases"

    def spans(*names):
        reports = [report_for(str(phases / name)) for name in names]
        tokens = [own[0].corners[1] for own in lines_of(reports, names)]
        return [(each[0] / STEP_TOKENS, each[-1] / STEP_TOKENS) for each in tokens]

    # The anneal has twice the batch, and the long phase inherits only the weights.
    assert spans("main", "trial", "anneal", "long") == [(0, 20), (20, 28), (20, 40), (40, 88)]
    assert spans("trial", "anneal") == [(20, 28), (20, 40)]
    assert spans("trial", "long") == [(20, 28), (0, 48)]
    found = api.compare([tmp_path]).json["at_equal_tokens"]["loss"]
    assert found == {"tokens": 28 * STEP_TOKENS, "values": [None, loss_at(28), loss_at(24), None]}


def test_a_hundred_logged_figures_add_little_to_a_months_page_and_keep_their_spikes(tmp_path):
    write_attempt(tmp_path, training(), [1])
    history, steps = report_for(str(tmp_path)).history, Steps()
    for step in range(1, 40_001):
        steps.append(step, 60, 2.0, history.attempts[0].started_at + 60 * step)
    attempts = (dataclasses.replace(history.attempts[0], steps=steps),)
    report = summarise(dataclasses.replace(history, attempts=attempts))
    plain = report_page(report)
    noise = array("d", (step * 7919 % 1000 for step in range(40_000)))
    for index in range(100):
        steps.metrics[f"figure {index}"] = noise[index:] + array("d", [5000.0] + [0.0] * index)[:index]
    page = report_page(report)
    assert len(page) - len(plain) < 1.2e6
    data = chart_data(page)
    (menu,) = (plots for plots in data["charts"] if len(plots) == 100)
    values = array("f", base64.b64decode(data["columns"][menu[50]["curves"][0]["values"]][1]))
    assert max(values) == 5000 and len(values) <= curves.OUTLINE_POINTS


def test_a_fetched_copy_has_the_scores_and_not_the_tasks_data(tmp_path):
    write_attempt(tmp_path / "run", training(), range(1, 3), metrics=lambda step: {"z_loss": step})
    write_scores(tmp_path / "run", 2, {"a": 0.3})
    (tmp_path / "run/evaluation/inputs").mkdir()
    (tmp_path / "run/evaluation/inputs/data.arrow").write_text("x")
    assert cli("artifacts", tmp_path / "run", "--fetch", tmp_path / "copy").code == 0
    report = api.report(tmp_path / "copy")
    assert (report.scores, report.score_errors) == ({"a": {2: 0.3}}, {"a": {2: 0.005}})
    assert report.metrics["z_loss"] == {1: 1, 2: 2} and not (tmp_path / "copy/evaluation/inputs").exists()
