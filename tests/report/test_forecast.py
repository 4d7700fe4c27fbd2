"""Forecasts against runs whose whole course is made up first, and then cut short."""

import dataclasses
import itertools
import json
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import replay_logs

from pilothouse import api
from pilothouse.errors import InputError
from pilothouse.planning.cost.likely import Likely
from pilothouse.planning.time_left import Faults, Measurement, time_left
from pilothouse.planning.timing import StepLines, measure, measured_at
from pilothouse.report.build import report_for
from pilothouse.report.forecast import measurement_of
from pilothouse.status.programme import PhaseState, time_to_end
from pilothouse.status.progress import Progress, progress_in
from pilothouse_pod.records.artifact_format import log_file, timestamp
from pilothouse_pod.records.log_lines import RESUME_TEST, STEP_SKIPPED, Incident
from pilothouse_pod.spec.run import Validation
from support import made_programmes
from support.commands import cli
from support.made_runs import CRASH, T0, bridge_line, run_of, two_pods, write_attempt

DAY_S = 86400


def long_run(*sets):
    return two_pods("training.steps=1000", *sets)


def forecast_of(folder, price=None):
    return dataclasses.replace(report_for(str(folder)), price=price).forecast


def left_s(folder):
    return forecast_of(folder).days_left.value * DAY_S


def timed_log(until, total=10_000, save_every=50, validate_every=20):
    """Steps of 2 s. Saves of 60 s and validations of 30 s are not in the trainer's own timer."""
    lines, at = [], T0
    for step in range(1, until + 1):
        at += 2 + (400 if step == 150 else 0)  # a stall that does not come again
        lines.append(f"{timestamp(at)} {bridge_line(step, total, 2.0).partition(']')[2]}")
        if step % validate_every == 0:
            at += 30
            lines.append(f" validation loss at iteration {step} | lm loss value: 2.6E+00 |")
        if step % save_every == 0:
            at += 60
            lines.append(f"  successfully saved checkpoint from iteration {step:7d} to /c")
    return "".join(f"{line}\n" for line in lines), at


@pytest.mark.parametrize("intervals", [(50, 20), (20, 100), (100, 20), (50, 50)])
def test_a_plain_logs_first_steps_give_its_end_with_its_saves_and_validations(tmp_path, intervals):
    (tmp_path / "a.log").write_text(timed_log(201, 10_000, *intervals)[0])
    forecast, end = forecast_of(tmp_path / "a.log"), timed_log(10_000, 10_000, *intervals)[1]
    assert forecast.finish_at.value == pytest.approx(end, abs=1)
    assert forecast.days.value * DAY_S == pytest.approx(end - T0, abs=1)
    assert forecast.finish_at.low < end < forecast.finish_at.high and forecast.basis == "measured"
    assert f"{datetime.fromtimestamp(end, UTC):%H:%M}" in cli("report", tmp_path / "a.log").out


def test_a_profile_and_a_clock_that_was_put_back_do_not_change_the_time_of_a_step():
    gaps = [100.0 if 760 <= step < 765 else -3590.0 if step == 770 else 10.0 for step in range(1, 801)]
    ended_at = list(itertools.accumulate(gaps, initial=T0))[1:]
    lines = StepLines(numbers=range(1, 801), seconds=[10.0] * 800, ended_at=ended_at, profiled=range(760, 765))
    assert measure([lines], None).step_s == 10


def test_status_comes_to_the_same_end_from_the_last_pods_log():
    run = long_run("training.steps=10000")
    checkpoint = dataclasses.replace(run.checkpoint, interval=50)
    validation = dataclasses.replace(run.validation, interval=20)
    run = dataclasses.replace(run, embedded=True, checkpoint=checkpoint, validation=validation)
    log, now = timed_log(201)
    calm, faulty = (progress_in(log.encode(), run, faults=faults).time_to_end_s.value for faults in (0, 5))
    assert calm == pytest.approx(timed_log(10_000)[1] - now) and faulty > 1.01 * calm


def test_status_adds_a_later_phase_at_the_speed_of_the_one_that_trains():
    runs = made_programmes.branching_runs()
    runs = {name: dataclasses.replace(runs[name], validation=Validation()) for name in ("main", "trial")}
    alike = {"run": "", "status": "", "sentence": "", "step_offset": 0}
    rows = [
        PhaseState(name="main", first_step=1, step=10, last_step=20, time_to_end_s=Likely(1e6, 9e5, 11e5), **alike),
        PhaseState(name="trial", parent="main", first_step=21, last_step=28, **alike),
    ]
    programme = SimpleNamespace(snapshots={name: SimpleNamespace(run=run) for name, run in runs.items()})
    looks = {"main": (None, Progress(step_time_s=1e4)), "trial": (None, Progress())}
    later_s = time_to_end(SimpleNamespace(phases=rows), programme, looks).value - 1e6
    assert later_s == pytest.approx(8 * 1e4, rel=0.01)
    rows[1] = dataclasses.replace(rows[1], last_step=None)
    assert time_to_end(SimpleNamespace(phases=rows), programme, looks) is None


@pytest.mark.parametrize(("saved", "every"), [({5}, 295), ({5, 205}, 200), ({100, 137, 200, 300}, 100)])
def test_a_save_out_of_turn_is_not_taken_for_the_interval(saved, every):
    lines = StepLines(numbers=range(1, 301), seconds=[1.0] * 300, ended_at=[0.0] * 300, saved=saved)
    assert measure([lines], None).save_every == every


def test_a_running_run_has_dollars_to_come_and_the_plans_own_figures(tmp_path):
    write_attempt(tmp_path, long_run(), range(1, 51), None, saves=(20, 40), at=time.time() - 700)
    report = dataclasses.replace(report_for(str(tmp_path)), price=10)
    forecast, whole_s = report.forecast, 100 + 1000 * 10 + 50 * 20
    assert forecast.days.value * DAY_S == pytest.approx(whole_s, rel=0.002)
    assert forecast.cost_usd.value == pytest.approx(report.cost_usd + forecast.cost_left_usd.value)
    assert forecast.cost_usd.value == pytest.approx(8 * 10 * whole_s / 3600, rel=0.002)
    plan = api.plan("llama3-8b-bf16", {"workload.gpus": 8, "training.steps": 1000}, price=10).json["estimate"]
    planned = dataclasses.astuple(forecast.planned_days)
    assert planned == pytest.approx((plan["days"], plan["days_low"], plan["days_high"]), abs=1e-4)
    assert forecast.planned_tokens == 1000 * report.run.step_tokens
    assert json.loads(json.dumps(report.to_json()))["forecast"]["finish_at"]["value"].endswith("Z")


def test_dollars_count_the_plans_idle_spares_while_the_run_holds_its_nodes(tmp_path):
    """It has 16 nodes of a rack's 18, is paused for a week, and goes on with 8 nodes, which leave no spare."""
    values = {"workload.gpus": 64, "training.steps": 1000, "training.globalBatchSize": 128}
    large = two_pods(*(f"{key}={value}" for key, value in values.items()))
    small = two_pods("workload.gpus=32", "training.steps=1000", "training.globalBatchSize=128")
    write_attempt(tmp_path, large, range(1, 31), "interrupted")
    write_attempt(tmp_path, small, range(31, 61), None, at=T0 + 7 * DAY_S, release="second")
    found = cli("report", tmp_path, "--price", 36, "--json").json
    forecast = found["forecast"]
    assert (found["cost_usd"], found["spare_gpu_hours"]) == pytest.approx(((64 * 405 + 32 * 400) / 100, 8 * 405 / 3600))
    left_gpu_s = 32 * forecast["days_left"]["value"] * DAY_S
    assert forecast["cost_usd"]["value"] == pytest.approx((72 * 405 + 32 * 400 + left_gpu_s) / 100)
    plan = api.plan("llama3-8b-bf16", values, price=36).json["estimate"]
    assert (plan["spare_gpus"], plan["cost_usd"]) == (8, pytest.approx(forecast["planned_cost_usd"]["value"], abs=0.01))
    assert forecast["finish_at"] is None  # it has long been silent


def test_the_plan_is_that_of_the_first_settings_that_trained(tmp_path):
    write_attempt(tmp_path / "mended", long_run("workload.gpus=16"), [], "failed", failure=CRASH)
    for name in ("mended", "right"):
        write_attempt(tmp_path / name, long_run(), range(1, 31), None, at=T0 + 500)
    assert forecast_of(tmp_path / "mended", 1).planned_cost_usd == forecast_of(tmp_path / "right", 1).planned_cost_usd


def test_the_steps_since_the_last_save_are_still_to_come_after_a_fault(tmp_path):
    for name, ending in {"failed": {"failure": CRASH}, "interrupted": {}}.items():
        write_attempt(tmp_path / name, long_run(), range(1, 51), name, saves=[30], **ending)
    assert left_s(tmp_path / "failed") - left_s(tmp_path / "interrupted") == pytest.approx(20 * 10, abs=1)


def test_a_run_that_ended_early_keeps_its_plan(tmp_path):
    write_attempt(tmp_path, long_run(), range(1, 31))
    forecast = forecast_of(tmp_path)
    assert (forecast.basis, forecast.planned_tokens) == ("ended", 1000 * long_run().step_tokens)


def test_a_finished_run_has_nothing_left(tmp_path):
    write_attempt(tmp_path, two_pods("training.steps=30"), range(1, 31))
    forecast = forecast_of(tmp_path)
    assert (forecast.basis, forecast.finish_at, forecast.days_left.high) == ("ended", None, 0)


@pytest.mark.parametrize("outcome", ["interrupted", "failed"])
def test_a_week_in_the_queue_or_waiting_for_the_user_adds_nothing_to_what_is_left(tmp_path, outcome):
    ending = {"failure": CRASH} if outcome == "failed" else {}
    for name, wait_s in (("soon", 0), ("late", 7 * DAY_S)):
        write_attempt(tmp_path / name, long_run(), range(1, 31), outcome, saves=[30], **ending)
        write_attempt(tmp_path / name, long_run(), range(31, 61), None, at=T0 + 500 + wait_s)
    assert left_s(tmp_path / "late") == pytest.approx(left_s(tmp_path / "soon"))


def test_a_fault_counts_and_a_stop_that_the_user_asked_for_does_not(tmp_path):
    write_attempt(tmp_path / "fault", long_run(), range(1, 51), "failed", saves=[30], failure=CRASH, will_restart=True)
    write_attempt(tmp_path / "fault", long_run(), range(31, 61), None, at=T0 + 3000)
    write_attempt(tmp_path / "asked", long_run(), range(1, 31), "interrupted", saves=[30])
    write_attempt(tmp_path / "asked", long_run(), range(31, 61), None, at=T0 + 3000, release="second")
    write_attempt(tmp_path / "calm", long_run(), range(1, 61), None, saves=[30])
    assert left_s(tmp_path / "asked") == pytest.approx(left_s(tmp_path / "calm"), rel=0.07)
    assert left_s(tmp_path / "fault") > left_s(tmp_path / "asked") + 100


@pytest.mark.parametrize(("kind", "faults"), [(RESUME_TEST, 0), (STEP_SKIPPED, 1)])
def test_the_restart_that_tests_a_resume_is_no_fault(tmp_path, kind, faults):
    first, _ = write_attempt(tmp_path, long_run(), range(1, 7), "failed", saves=[5], failure=CRASH, will_restart=True)
    with (first / log_file(0)).open("a") as log:
        log.write(f"{timestamp(T0 + 180)} [pilothouse] {Incident(kind, 5, 'why')}\n")
    write_attempt(tmp_path, long_run(), range(7, 31), None, at=T0 + 300)
    assert measurement_of(report_for(str(tmp_path))).faults.count == faults


def test_a_save_that_is_only_estimated_widens_the_range():
    run = long_run()
    cost = dataclasses.replace(run.checkpoint.cost, stall_s=100.0)
    run = dataclasses.replace(run, checkpoint=dataclasses.replace(run.checkpoint, interval=10, cost=cost))
    timing = measured_at(run, 10.0)
    guessed, known = (time_left(dataclasses.replace(timing, save_s=each), 0, 1000, Faults()) for each in (None, 100.0))
    assert guessed.value == known.value and guessed.low < 0.8 * known.low and guessed.high > 1.5 * known.high


@pytest.mark.parametrize(("nodes", "faults_a_day"), [(1, 1), (512, 0), (64, 4)])
def test_the_published_rate_of_faults_gives_way_to_the_runs_own(nodes, faults_a_day):
    timing = measured_at(dataclasses.replace(long_run(), nodes=nodes), 100.0)
    record = Faults(trained_s=40 * DAY_S, count=40 * faults_a_day, lost_s=40 * faults_a_day * 1800.0)
    lost_s = time_left(timing, 0, 8640, record).value - 10 * DAY_S
    by_prior_s = time_left(timing, 0, 8640, Faults()).value - 10 * DAY_S
    by_record_s = 10 * faults_a_day * 1800
    assert abs(lost_s - by_record_s) < 0.06 * abs(by_prior_s - by_record_s)


def test_a_new_size_goes_by_the_old_speed_until_it_has_its_own(tmp_path):
    batch = f"training.globalBatchSize={long_run().global_batch_size}"
    write_attempt(tmp_path, long_run(batch), range(1, 31), "interrupted")
    larger = long_run(batch, "workload.gpus=16")
    write_attempt(tmp_path, larger, [31], "interrupted", at=T0 + 1000, seconds=90.0, release="second")
    carried = forecast_of(tmp_path).days_left
    assert carried.value * DAY_S == pytest.approx(969 * 5, rel=0.05)
    write_attempt(tmp_path, larger, range(32, 62), None, at=T0 + 2000, seconds=7.0, release="second")
    own = forecast_of(tmp_path).days_left
    assert own.value * DAY_S == pytest.approx(939 * 7, rel=0.01) and own.high / own.low < carried.high / carried.low


def test_a_programmes_later_phases_come_from_its_values_at_the_measured_speed(tmp_path):
    made_programmes.write_training(tmp_path, "main", range(1, 16), None)
    assert forecast_of(tmp_path).uncounted == ("trial", "anneal", "long")
    main, *later = made_programmes.WITH_A_BRANCH
    later = [each | {"training": each["training"] | {"validation": {"interval": 0}}} for each in later]
    values = made_programmes.VALUES | {"phases": [main, *later], "platform": "a4x"}
    (tmp_path / "values.yaml").write_text(json.dumps(nested(values)))
    forecast = forecast_of(tmp_path, price=1)
    assert forecast.planned_tokens == (20 + 8 + 2 * 10 + 4 * 12) * made_programmes.STEP_TOKENS
    assert not forecast.uncounted
    # The anneal has twice the batch, and the last phase four times the length on half the GPUs.
    steps_s = 5 * 10 + 10 * 20 + 12 * 80
    assert steps_s < forecast.days_left.value * DAY_S < 2 * steps_s
    plan = api.plan(tmp_path / "values.yaml", price=1).json
    assert forecast.planned_days.high == pytest.approx(plan["days_high"], abs=1e-4)
    assert plan["cost_usd_low"] < plan["cost_usd"] == pytest.approx(forecast.planned_cost_usd.value, abs=0.01)


def nested(values):
    tree = {}
    for key, value in values.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = dict(value) if isinstance(value, dict) else value
    return tree


def test_a_plan_goes_by_a_measured_run_of_its_model_and_refuses_another(tmp_path):
    write_attempt(tmp_path, long_run(), range(1, 31), None)
    values = {"workload.gpus": 8}
    modelled, measured = (
        api.plan("llama3-8b-bf16", values, tokens="10B", measured=each).json["estimate"] for each in (None, tmp_path)
    )
    assert (measured["basis"], measured["step_time_s"]) == ("measured", 10)
    assert measured["days_high"] / measured["days_low"] < 1.2 < modelled["days_high"] / modelled["days_low"]
    with pytest.raises(InputError, match="llama31_405b"):
        api.plan("llama31-405b-fp8mx", measured=tmp_path)


@pytest.mark.parametrize("is_measured", [False, True])
def test_a_plan_for_other_tokens_does_not_save_and_validate_as_often_as_a_short_run(tmp_path, is_measured):
    write_attempt(tmp_path, long_run(), range(1, 31), None)
    values = made_programmes.VALUES | {"training.mode": "train"}
    short, whole = (
        api.plan(
            "llama3-8b-bf16",
            values | {"training.steps": steps},
            tokens=10**6 * made_programmes.STEP_TOKENS,
            measured=tmp_path if is_measured else None,
        ).json["estimate"]["days"]
        for steps in (50, 10**6)
    )
    assert short == pytest.approx(whole, rel=0.005)


def test_a_benchmarks_even_routing_is_not_taken_for_that_of_real_training():
    benchmark = run_of(recipe="qwen3-30b-a3b-fp8mx")
    real = dataclasses.replace(benchmark, mode="train")
    same, other = map(Measurement([measured_at(benchmark, 10.0)]).timing_for, (benchmark, real))
    assert same.step_s == 10 < other.step_s and other.high > 1.2 * same.high


def test_the_replay_shows_a_run_that_slowed_down_later():
    steady = replay_logs.Log({step: T0 + 2 * step for step in range(1, 5001)})
    slowed = replay_logs.Log({step: T0 + 2 * step + 4 * max(step - 2500, 0) for step in range(1, 5001)})
    assert [replay_logs.replay(log, 0.02).value for log in (steady, slowed)] == pytest.approx([1, 0.5], rel=0.03)
