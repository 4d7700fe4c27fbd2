"""Checkpoints of the real Megatron-Bridge hold what was trained, and those from before the repairs are not misread."""

import json
import os

import pytest
from tiny_runs import STILL, moved, run_of, steps_of, write_inputs

from support.commands import cli

pytestmark = [pytest.mark.timeout(900), pytest.mark.thorough]
INTERLEAVED = "model.moe_mlp_glu_interleave_size=32"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("saved"))


def exported(run, step):
    result = cli("export", run.out, "--step", step)
    assert result.code == 0, result.err
    return run.out / f"export-step-{step}"


@pytest.fixture(scope="module")
def plain(work):
    return run_of(work, "plain", "dense", 10, gpus=2)


def test_with_mxfp8s_buffers_the_losses_and_the_saved_weights_are_those_without_them(work, plain):
    run = run_of(work, "mxfp8", "dense", 10, gpus=2, variants="mxfp8")
    assert steps_of(run, 1) == pytest.approx(steps_of(plain, 1), rel=0.002)
    for step in (4, 10):  # a save on the way, and the one after the last step
        assert moved(exported(plain, step), exported(run, step)) < 0.01


@pytest.mark.skipif("PILOTHOUSE_TEST_BRIDGE_LIB" in os.environ, reason="from 0.6.0, no checkpoint holds gradients")
def test_a_checkpoint_that_holds_gradients_is_not_exported_or_built_on_and_a_resume_recovers_it(work, plain):
    run = run_of(work, "gradients", "dense", 4, gpus=2, variants="mxfp8 unrepaired")
    refused = cli("export", run.out)
    assert (refused.code, "holds gradients in place of weights" in refused.err) == (1, True)
    start = {"checkpoint": {"pretrained": str(run.out / "checkpoints")}}
    assert "holds gradients" in run_of(work, "on-top", "dense", 4, more=start, succeeds=False).outcome.reason
    run = run_of(work, "gradients", "dense", 10, gpus=2, variants="mxfp8")
    assert steps_of(run, 5) == pytest.approx(steps_of(plain, 5), rel=0.005)
    assert moved(exported(plain, 10), exported(run, 10)) < 0.05


@pytest.mark.parametrize("variants", ["", "unrepaired"])
def test_interleaved_experts_come_out_as_they_went_in_also_after_a_resume_on_default_settings(work, variants):
    name = f"interleaved-{variants}"
    run = run_of(work, name, "experts", 2, INTERLEAVED, more=STILL, variants=variants)
    assert moved(work / "experts", exported(run, 2)) < 1e-6
    run = run_of(work, name, "experts", 4, more=STILL)
    assert moved(work / "experts", exported(run, 4)) < 1e-6
    assert steps_of(run, 3) == pytest.approx(
        steps_of(run_of(work, f"{name}-whole", "experts", 4, INTERLEAVED, more=STILL), 3), rel=1e-4
    )


def test_a_run_with_experts_resumes_on_another_number_of_gpus(work):
    layout = {"parallelism": {"ep": 2}}
    whole = run_of(work, "whole", "experts", 6, more=layout, gpus=2)
    grown = {"checkpoint": {"loadFrom": str(whole.out / "checkpoints/iter_0000004")}}
    run = run_of(work, "grown", "experts", 6, more=layout | grown, gpus=4)
    assert steps_of(run, 5) == pytest.approx(steps_of(whole, 5), rel=0.005)


def test_a_run_that_began_with_bf16_gradients_on_one_gpu_goes_on_with_them_on_two(work, plain):
    run_of(work, "numerics", "dense", 4, more={"numerics": "preset"})
    asked = run_of(work, "numerics", "dense", 10, more={"numerics": "safe"}, gpus=2, succeeds=False)
    assert "needs mixed_precision.grad_reduce_in_fp32=false" in asked.outcome.reason
    run = run_of(work, "numerics", "dense", 10, gpus=2)
    assert steps_of(run, 1) == pytest.approx(steps_of(plain, 1), rel=0.01)


@pytest.mark.parametrize("variants", ["", "unrepaired"])
def test_a_reshardable_save_of_padded_buckets_resumes_to_the_same_losses_or_is_refused(work, variants):
    """Three replicas pad a bucket to a multiple of 384."""
    name, buckets = f"reshardable-{variants}", "comm_overlap.bucket_size=10000"
    saves = {"globalBatchSize": 3, "checkpoint": {"reshardable": True}}
    whole = run_of(work, name, "dense", 7, buckets, more=saves, gpus=3, variants=variants)
    saves["checkpoint"]["loadFrom"] = str(whole.out / "checkpoints/iter_0000004")
    run = run_of(work, f"{name}-again", "dense", 7, more=saves, succeeds=not variants)
    if variants:
        assert "lies under the wrong weights" in run.outcome.reason
    else:
        assert steps_of(run, 5) == pytest.approx(steps_of(whole, 5), rel=0.002)


def test_an_adapter_on_a_run_that_goes_on_stays_on_its_step_and_is_merged_into_that(work):
    base = run_of(work, "base", "dense", 4)
    (work / "pairs.jsonl").write_text(json.dumps({"prompt": "Where?", "completion": "Cork."}) + "\n")
    lora = STILL | {"task": "lora", "data": {"chat": [str(work / "pairs.jsonl")]}, "export": {"enabled": True}}
    lora |= {"checkpoint": {"pretrained": str(base.out / "checkpoints")}, "validation": {"interval": 0}}
    run_of(work, "adapter", "dense", 2, more=lora | {"export": {}})
    run_of(work, "base", "dense", 12)
    run = run_of(work, "adapter", "dense", 4, more=lora)
    assert steps_of(run, 3) == pytest.approx(steps_of(run, 1)[:2], rel=1e-4)
    assert moved(exported(base, 4), run.out / "export") < 1e-6
    record = json.loads((run.out / "export/pilothouse-export.json").read_text())
    assert (record["merged"], record["base"]) == (True, str(base.out / "checkpoints/iter_0000004"))
