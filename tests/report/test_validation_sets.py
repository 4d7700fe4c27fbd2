"""Each validation set's loss, from the line that a rank prints to the report."""

import json
import math

import pytest

from pilothouse.report.build import report_for
from pilothouse_pod.records.artifact_format import Start
from pilothouse_pod.records.set_loss import SetLoss
from pilothouse_pod.telemetry.steps import Step, read_events
from pilothouse_pod.telemetry.summary import Summary
from support.made_programmes import write_training
from support.made_runs import T0, loss_at, two_pods, write_attempt


@pytest.mark.parametrize("name", ["wiki", '/text/a "b" | c\\d/*.jsonl', "/港/loss: 3\n"])
def test_line_reads_back_between_other_output(name):
    losses = [SetLoss(7, name, 2.5, 0.75), SetLoss(7, "tokens", math.inf)]
    chunk = f"[default3]:{losses[0]}{losses[1]}other text\n".encode()
    assert list(read_events(chunk, validation=True)) == losses


def test_steps_that_were_done_again_lose_their_losses(tmp_path):
    first = {10: ["web", "code"], 20: ["web", "code"]}
    write_attempt(tmp_path, two_pods(), range(1, 26), "failed", saves=[10], validated=first, will_restart=True)
    write_attempt(tmp_path, two_pods(), range(11, 31), at=T0 + 900, validated={30: ["code"]})
    found = report_for(str(tmp_path)).to_json()
    assert found["validation_sets"] == {"web": {"10": 3.0}, "code": {"10": 4.0, "30": pytest.approx(loss_at(30) + 1)}}
    assert found["bits_per_byte"]["web"] == {"10": 1.0}


def test_a_programmes_losses_lie_on_its_curve(tmp_path):
    write_training(tmp_path, "main", range(1, 21), validated={20: ["web"]})
    write_training(tmp_path, "trial", range(21, 29), at=T0 + 400, validated={28: ["web"]})
    write_training(tmp_path, "anneal", range(21, 31), at=T0 + 400, validated={30: ["web"]})
    write_training(tmp_path, "long", range(1, 13), at=T0 + 1000, validated={10: ["web"]})
    assert report_for(str(tmp_path)).validation_sets == {
        "web": pytest.approx({20: loss_at(20) + 1, 30: loss_at(30) + 1, 40: loss_at(10) + 1})
    }


def test_summary_has_the_newest_of_each_set():
    summary = Summary(Start(stage="workload", index=0, started_at=T0, run=two_pods(), pod="p", node="n"))
    for event in (Step(1), SetLoss(1, "a", 3.0, 1.0), SetLoss(1, "b", math.nan), Step(2), SetLoss(2, "a", 2.0, 0.5)):
        summary.add(event, T0 + 1)
    files = summary.files(None)
    found = json.loads(files["summary.json"])
    assert found["validation_sets"] == {"a": {"2": 2.0}, "b": {"1": None}}
    assert found["bits_per_byte"] == {"a": {"2": 0.5}, "b": {"1": None}}
    assert b"0.5" in files["summary.md"]
