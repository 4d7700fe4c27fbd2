"""FLOPs, MFU, the published row, and the pod's summary."""

import dataclasses
import json
import math
import tracemalloc

import pytest

from pilothouse.planning.cost.published import container_of, published_for
from pilothouse_pod.records.artifact_format import Start
from pilothouse_pod.telemetry.steps import CheckpointEvent, MemoryPeaks, Step
from pilothouse_pod.telemetry.summary import Summary
from pilothouse_pod.telemetry.throughput import Speed, flops_per_token, speed
from support.made_runs import CRASH, T0, exit_of, run_of

# Computed by Megatron-Bridge v0.5.0's own training/utils/flop_utils.py.
UPSTREAM_FLOPS = {
    "llama31-405b-fp8mx": 2.523981e12,
    "deepseek-v3-fp8mx": 2.599930e11,
    "qwen3-235b-a22b-fp8mx": 1.480348e11,
    "qwen3-30b-a3b-fp8mx": 2.300628e10,
    "gpt-oss-120b-bf16": 3.263040e10,
}


def changed(**fields):
    return dataclasses.replace(run_of(), **fields)


@pytest.mark.parametrize(("recipe", "expected"), UPSTREAM_FLOPS.items())
def test_flops_are_those_that_upstream_counts(recipe, expected):
    assert flops_per_token(run_of(recipe=recipe)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("task", "tolerance"), [("sft", 0.01), ("lora", 0.07)])
def test_fine_tuning_flops_are_near_the_published_ones(task, tolerance):
    run = dataclasses.replace(run_of(recipe="llama3-70b-fp8cs"), task=task, sequence_length=4096)
    row = published_for(run).row
    assert flops_per_token(run) == pytest.approx(row.tflops_per_gpu * 1e12 / row.tokens_per_s_per_gpu, rel=tolerance)


def test_the_headline_step_time_gives_the_known_figures():
    figures = speed(run_of(), [62.53])
    assert (round(figures.tokens_per_s_per_gpu), round(figures.tflops_per_gpu)) == (786, 1984)
    assert round(figures.mfu, 3) == 0.405


@pytest.mark.parametrize(("precision", "peak"), [("bf16", 2450), ("fp8_cs", 4900), ("nvfp4", 9800)])
def test_mfu_is_against_the_peak_for_the_precision(precision, peak):
    figures = speed(changed(precision=precision), [100])
    assert figures.mfu == pytest.approx(figures.tflops_per_gpu / peak)


def test_what_is_unknown_is_none_and_never_zero():
    assert speed(run_of(), []) == Speed()
    assert speed(changed(precision="fp32"), [1]).mfu is None
    assert speed(changed(sequence_length=0), [1]) == Speed(step_time_s=1)
    hybrid = dataclasses.replace(run_of().model, linear_attention=True)
    assert speed(changed(model=hybrid), [1]).tflops_per_gpu is None


@pytest.mark.parametrize(
    ("tag", "container", "same"),
    [
        ("26.06", "26.06", True),
        ("26.06.00", "26.06", True),
        ("26.06.01", "26.06", False),
        ("26.04.01", "26.04.01", True),
        ("25.11.01", "25.11", False),
        ("27.02", "26.06", False),
        ("latest", "26.06", False),
    ],
)
def test_the_published_row_is_of_the_same_container_or_the_nearest(tag, container, same):
    found = published_for(changed(precision="fp8_cs", image=f"nvcr.io/nvidia/nemo:{tag}"))
    assert (found.row.container, found.same_container) == (container, same)
    assert ("nearest" in found.label()) != same
    assert ("container" in [difference.setting for difference in found.differences]) != same


def test_only_an_images_tag_names_its_container():
    assert container_of("registry:5000/team/25.01/nemo:26.06.01-ours@sha256:12.34") == "26.06.01"
    assert container_of("10.11.12.13:5000/nemo") == ""


def test_of_two_rows_the_one_with_the_runs_batch_size_is_taken():
    run = run_of("workload.image=nvcr.io/nvidia/nemo:26.06", recipe="deepseek-v3-fp8mx-gbs15360", platform="a4x-max")
    assert published_for(run).row.tokens_per_s_per_gpu == 6422


def test_each_setting_that_differs_is_named():
    found = published_for(changed(gpus=512, micro_batch_size=2, image="nemo:26.06"))
    assert [*map(str, found.differences)] == ["GPUs 512 (published: 256)", "micro batch size 2 (published: 1)"]


def test_nothing_is_published_for_another_precision_or_for_a_workstation():
    assert published_for(changed(precision="fp8_sc")) is None
    assert (
        published_for(changed(platform=run_of(recipe="smoke", platform="local").platform, precision="fp8_cs")) is None
    )


def summary_of(steps):
    summary = Summary(Start(pod="p", node="n", stage="workload", index=63, started_at=T0, run=run_of()))
    for number in steps:
        summary.add(Step(number, 50, 200 if number <= 3 else 62.53, 1 / number), T0 + 300 + number)
    return summary


def test_there_is_no_summary_before_a_numbered_step():
    summary = summary_of([])
    for event in (Step(None, None, 1.0), CheckpointEvent("loaded", 5), MemoryPeaks(1, 2)):
        summary.add(event, T0)
    assert summary.files(None) == {}


def test_the_summary_gives_the_figures_and_the_cause_of_a_failure():
    summary = summary_of(range(1, 31))
    for event in (MemoryPeaks(150 * 10**9, None), CheckpointEvent("saved", 30), Step(31, 50, 62.53, math.nan)):
        summary.add(event, T0 + 400)
    assert json.loads(summary.files(None)["summary.json"])["status"] == "running"
    files = summary.files(exit_of("failed", T0 + 500, CRASH, will_restart=True))
    data, text = json.loads(files["summary.json"], parse_constant=pytest.fail), files["summary.md"].decode()
    assert (data["window"], data["time_to_first_step_s"]) == ({"first": 11, "last": 31}, 301)
    assert (data["loss"]["1"], data["loss"]["31"], data["last_checkpoint"]) == (1, None, 30)
    for expected in ("failed, and will restart", "786", "1,984", "40.5%", "150.0 GB", "Xid 79", "NaN"):
        assert expected in text


def test_a_summary_of_one_step_has_no_speed():
    assert json.loads(summary_of([1]).files(None)["summary.json"])["step_time_s"] is None


def test_the_summary_does_not_grow_with_the_run():
    run_of()
    tracemalloc.start()
    summary = summary_of(range(1, 30_001))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    data = json.loads(summary.files(None)["summary.json"])
    assert held < 600_000
    assert (data["first_step"], data["last_step"], len(data["loss"]) <= 21) == (1, 30_000, True)
