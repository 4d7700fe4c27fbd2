"""What `task: dpo` defaults to, and what it refuses before anything is queued."""

import json

import pytest

from pilothouse.planning.cost import throughput
from pilothouse.planning.cost.budget import budget_of
from support.commands import chart, refusal

DPO = {
    "artifacts.bucket": "logs",
    "queue": "q",
    "workload.gpus": 8,
    "training.mode": "train",
    "training.model": "llama3_8b",
    "training.task": "dpo",
    "training.parallelism.tp": 1,
    "training.data.chat": ["/artifacts/pairs.jsonl"],
    "known": json.dumps({"sequences": 64_000}),
}


def test_the_defaults_follow_those_of_a_fine_tune_and_the_image_has_dpo():
    run, sft = chart(values=DPO).run, chart("training.task=sft", values=DPO).run
    assert run.learning_rate == pytest.approx(sft.learning_rate / 10)
    assert (run.epochs, run.dpo.beta, run.micro_batch_size, run.precision) == (1, 0.1, 2, "bf16")
    assert run.steps * run.global_batch_size == 64_000 and run.warmup_steps == run.steps // 10
    assert run.image.endswith(":26.12") and sft.image.endswith(":26.06.01")
    assert not run.trains_adapter


def test_an_adapter_has_a_tenth_of_loras_rate():
    run = chart("training.dpo.lora=true", "training.export.merge=true", values=DPO).run
    assert run.trains_adapter and run.export.merge and run.learning_rate == 1e-5


@pytest.mark.parametrize(
    "word",
    [
        "workload.image=nvcr.io/nvidia/nemo:26.06.01",
        "workload.image=mirror.example/nvidia/nemo:26.10",
        "training.engine=nemo2",
        "training.precision=fp8_cs",
        "training.microBatchSize=1",
        "training.parallelism.cp=2",
        "training.dpo.beta=0",
        "training.data.chat=null",
        "training.fsdp=true",
        "training.cudaGraphs=true",
    ],
)
def test_what_dpo_cannot_do_is_refused_by_its_name(word):
    assert word.partition("=")[0].rpartition(".")[2] in refusal(word, values=DPO)


def test_an_image_that_the_chart_does_not_know_is_left_to_the_pod():
    assert chart("workload.image=registry.example/ours:1", values=DPO).run.image == "registry.example/ours:1"


def test_dpos_settings_are_refused_for_another_task():
    assert "training.dpo.beta" in refusal("training.task=sft", "training.dpo.beta=0.2", values=DPO)


def test_a_budget_has_one_forward_pass_of_the_reference_for_each_pair():
    def share_added(epochs):
        run = chart(f"training.epochs={epochs}", "training.validation.interval=0", values=DPO).run
        estimate = throughput.estimate(run)
        budget = budget_of(run, estimate, None, price=1)
        return budget.wall_s * budget.goodput / (run.steps * estimate.step_time_s) - 1

    once = share_added(1)
    assert 0.28 < once < 0.38 and share_added(2) == pytest.approx(once / 2)
