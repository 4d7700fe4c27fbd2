import base64
import csv
import dataclasses
import io
import math
from array import array
from html.parser import HTMLParser

import numpy as np

from pilothouse.report import plots
from pilothouse.report.plots import thin
from support.commands import cli
from support.made_runs import CRASH, HEADLINE, T0, headline_log, run_of, two_pods, write_attempt

MARKUP = "<script>alert(1)</script><img src=x> [bold]{{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text().partition("</head>")[2])

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []


def test_the_page_has_the_verdict_first_then_plots_attempts_settings_and_nodes(tmp_path):
    write_attempt(tmp_path, run_of(), range(1, 28), "failed", seconds=62.53, saves=[20], failure=CRASH)
    write_attempt(tmp_path, run_of(), range(21, 51), at=T0 + 3000, seconds=62.53)
    assert cli("report", tmp_path, "--html", tmp_path / "new/page.html").code == 0
    page = Page(tmp_path / "new/page.html")
    assert page.texts[0].startswith("Succeeded at step 50 of 50, in 2 attempts: 786 tokens/s/GPU")
    order = ["published, 783", "Loss", "Attempt 2", "parallelism.pp", "node-63"]
    assert [text for text in dict.fromkeys(page.texts) if text in order] == order
    assert {"useful", "startup", "saving", "stalled", "repeated", "downtime"} <= {value for _, value in page.attributes}
    assert not {"src", "href"} & {name for name, _ in page.attributes}


def test_text_from_a_log_stays_text_on_the_page_and_in_the_terminal(tmp_path):
    failure = dataclasses.replace(CRASH, evidence=MARKUP + "\x1b]0;title\x07", node=MARKUP)
    write_attempt(tmp_path, dataclasses.replace(two_pods(), name=MARKUP), [], "failed", failure=failure)
    result = cli("report", tmp_path, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not {"script", "img"} & set(page.tags)
    assert "<script" not in (tmp_path / "page.html").read_text()
    assert any(text.startswith(MARKUP) for text in page.texts)
    assert (MARKUP in result.out, "\x1b" in result.out) == (True, False)


def test_a_long_series_is_thinned_without_losing_a_spike_or_a_gap():
    kept = thin(np.array([{777: 9.0, 5000: math.nan}.get(step, 1.0) for step in range(50_001)]), 800)
    assert len(kept) <= 800 + 3
    assert {0, 777, 5000, 50_000} <= set(kept)


def test_compare_shows_the_figures_and_only_the_settings_that_differ(tmp_path):
    write_attempt(tmp_path / "base", two_pods(), range(1, 51))
    write_attempt(tmp_path / "tp2", two_pods("training.parallelism.tp=2"), range(1, 51), seconds=8)
    paths = (tmp_path / "base", tmp_path / "tp2")
    data = cli("compare", *paths, "--json").json
    assert data["differences"] == {"parallelism.tp": ["1", "2"], "parallelism.sequence": [None, "true"]}
    assert [run["ratio_to_first"] for run in data["runs"]] == [1, 1.25]
    text = cli("compare", *paths).out
    assert text.split()[:2] == ["base", "tp2"]
    assert ("parallelism.tp" in text, "parallelism.pp" in text) == (True, False)
    assert cli("compare", paths[0]).code == 2


def test_compare_finds_the_runs_under_a_sweeps_folder(tmp_path):
    for name in ("lr-10", "lr-2", "more/lr-3"):
        write_attempt(tmp_path / name, two_pods(), range(1, 9))
    runs = cli("compare", tmp_path, "--json").json["runs"]
    assert [run["location"] for run in runs] == [str(tmp_path / name) for name in ("lr-2", "lr-10", "more/lr-3")]
    assert "two or more runs" in cli("compare", tmp_path / "more").err


def test_a_curve_past_the_pages_limit_keeps_its_spike(monkeypatch):
    monkeypatch.setattr(plots, "MAX_POINTS", 100)
    curve = plots.Curve("a", range(5000), [9.0 if step == 777 else 1.0 for step in range(5000)])
    data = plots.plot_data([[plots.Plot("t", [curve])]], [plots.Ruler(seconds=(range(5000), range(5000)))], (), ())
    ruler, steps, values = (array("f", base64.b64decode(data["columns"][index][1])) for index in (2, 0, 1))
    assert (dict(zip(steps, values, strict=True))[777], len(steps) <= 100, ruler[-1]) == (9, True, 4999)


def test_compare_applies_a_recipe_to_logs_only_and_its_csv_holds_no_formula(tmp_path):
    write_attempt(tmp_path / "=1+1", two_pods(), range(1, 51))
    (tmp_path / "slurm.out").write_text(headline_log())
    result = cli("compare", tmp_path / "=1+1", tmp_path / "slurm.out", "--recipe", HEADLINE, "--csv")
    rows = [(row["run"], row["model"], row["step_time_s"]) for row in csv.DictReader(io.StringIO(result.out))]
    assert rows == [("'=1+1", "llama3_8b", "10"), ("slurm.out", "llama31_405b", "62.53")]
