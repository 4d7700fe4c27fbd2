"""Stalls, slowdowns and stragglers during a run."""

import math
import random

import pytest

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.spec.run import Validation
from pilothouse_pod.supervisor.monitors.observer import Observer
from pilothouse_pod.supervisor.monitors.slowness import PaceMonitor
from pilothouse_pod.telemetry.pod_records import Records
from support.commands import cli
from support.launchers import run_script
from support.pods import pod_of


def watched(gaps, beginning=None, **fields):
    """A gap is a number of seconds, or a note of another kind with its step."""
    monitor, now, step = PaceMonitor(pod_of(**fields), 0), 0.0, 0
    found = list(monitor.on_event(beginning or ResumePoint()))
    for gap in gaps:
        if isinstance(gap, tuple):
            monitor.note(now, *gap, None)
        else:
            now, step = now + gap, step + 1
            monitor.note(now, "step", step, None)
            monitor.note(now, "step", None, None)  # rank 0's own line
        found += monitor.findings(now, True)
    return found


def incidents(*arguments, **fields):
    return [(each.kind, each.step) for each in watched(*arguments, **fields) if isinstance(each, Incident)]


HEALTHY = {
    "2% of noise": lambda step, rng: 60 * rng.gauss(1, 0.02),
    "25% of noise": lambda step, rng: 2 * rng.lognormvariate(0, 0.25),
    "a collection every tenth step": lambda step, rng: (1 if step % 10 else 2.5) * rng.gauss(1, 0.03),
    "a slow start": lambda step, rng: (1 + 30 * math.exp(-step) + math.exp(-step / 300)) * rng.gauss(1, 0.03),
    "a daily swing of 3%": lambda step, rng: 10 * (1 + 0.03 * math.sin(step / 1000)) * rng.gauss(1, 0.01),
}


@pytest.mark.parametrize("shape", HEALTHY)
def test_a_healthy_noisy_run_raises_nothing(shape):
    for seed, steps in enumerate([20_000, *[300] * 10]):
        rng = random.Random(seed)
        assert incidents(HEALTHY[shape](step, rng) for step in range(steps)) == []


@pytest.mark.parametrize("before", [20, 3000])
@pytest.mark.parametrize("factor", [1.2, 1.31, 2.5])
def test_a_lasting_slowdown_is_told_once_and_again_after_a_recovery(before, factor):
    rng = random.Random(0)
    gaps = [60 * rng.gauss(1, 0.02) * each for each in [1] * before + ([factor] * 200 + [1] * 50) * 2]
    assert incidents(gaps) == [("slowdown", before + 10), ("slowdown", before + 260)]


def test_a_creep_is_a_slowdown():
    assert [kind for kind, _ in incidents(1 + step / 10_000 for step in range(3000))] == ["slowdown"]


def test_a_later_attempt_is_held_to_the_pace_of_an_earlier_one():
    assert [each for each in watched([2.0] * 400) if isinstance(each, JournalEntry)] == [
        JournalEntry("pace", seconds=2.0)
    ]
    assert (incidents([2.6] * 30), incidents([2.6] * 30, ResumePoint(step_s=2.0))) == ([], [("slowdown", 16)])


@pytest.mark.parametrize(
    ("usual", "gap", "stalls"), [(0.2, 36, True), (0.2, 3, False), (60, 150, False), (60, 200, True)]
)
def test_a_stall_is_far_beyond_the_usual_gap_and_long_too(usual, gap, stalls):
    assert incidents([usual] * 30 + [gap] + [usual] * 30) == [("stall", 31)] * stalls


@pytest.mark.parametrize(
    ("gaps", "fields"),
    [
        ([("saving", 30), ("saved", 30), 500], {}),
        ([("saving", 30), ("scheduled", 30), 20, *[1.5] * 50, ("saved", 30)], {}),
        ([("validated", 30), 500], {}),
        ([500], {"validation": Validation(interval=30, batches=5)}),
    ],
)
def test_saves_and_validation_are_left_aside(gaps, fields):
    assert incidents([1] * 30 + gaps + [1] * 20, **fields) == []
    assert incidents([1] * 30 + [gap for gap in gaps if not isinstance(gap, tuple)] + [1] * 20)


def test_a_freeze_during_a_background_save_is_still_a_stall():
    assert incidents([1] * 30 + [("scheduled", 30), 1, 1, 60]) == [("stall", 33)]


def test_nvrx_names_ranks_once_for_as_long_as_they_stay_the_same():
    """The line is what Megatron-Bridge 0.5.1 printed for NVRx 0.6.0's own report of made-up scores."""
    line = (
        b"WARNING:megatron.bridge.NVRxStragglerDetection:STRAGGLER DETECTION WARNING: Some GPUs have worse relative "
        b"performance. Affected ranks: {StragglerId(rank=2, node='gke-b'), StragglerId(rank=1, node='gke-a')}\n"
    )
    monitor, observer = PaceMonitor(pod := pod_of(), 0), Observer(Records(pod, Redactor({}), 0))
    (told,) = [each for news in observer.examine(line * 2).news for each in monitor.on_event(news)]
    assert told.kind == "straggler" and "rank 1 (pod 1, host gke-a), rank 2 (pod 2, host gke-b)" in told.text


def test_a_real_freeze_on_the_last_pod_reaches_the_report(tmp_path):
    script = """meet
for n in $(seq 14); do
  sleep 0.05; (( n != 13 )) || sleep 5.5
  (( JOB_COMPLETION_INDEX == 0 )) || step $n
done
sleep 1"""
    assert run_script(script, tmp_path).outcome.succeeded
    assert [(each["kind"], each["step"]) for each in cli("report", tmp_path, "--json").json["events"]] == [
        ("stall", 13)
    ]
