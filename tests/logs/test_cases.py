"""Small logs, each of a kind that was once read wrongly."""

from pathlib import Path

import pytest

from support.commands import cli

CASES = Path(__file__).with_name("cases")
# Log -> status, cause, kind, and words of the evidence or the advice
DIAGNOSED = {
    "slurm-oom-kill": ("failed", "host_out_of_memory", "fault", "node-07: task 3"),
    "slurm-time-limit": ("interrupted", "time_limit", "echo", "DUE TO TIME LIMIT"),
    "cpp-abort-cuda-error": ("failed", "cuda_kernel_error", "fault", "what():  CUDA error"),
    "prefix-pdsh-host": ("failed", "dataset_index_missing", "fatal", "FileNotFoundError"),
    "dataset-index-not-shared": ("failed", "dataset_index_missing", "fatal", "training.data.indexFolder"),
    "checkpoint-shape-mismatch": ("failed", "checkpoint_mismatch", "fatal", "Global shape mismatch"),
    "checkpoint-write-failed": ("failed", "storage_full", "fault", "PytorchStreamWriter"),
    "logged-io-error": ("failed", "storage_error", "fault", "[Errno 5]"),
    "deepep-cpu-timeout": ("failed", "expert_exchange_timeout", "echo", "dispatch CPU"),
    "nvls-bind-failed": ("failed", "nvls_failed", "fault", "Failed to bind"),
    "cuda-init-802": ("failed", "cuda_unavailable", "fault", "fabric manager"),
    "config-assertion": ("failed", "bad_configuration", "fatal", "EP A2A overlap"),
    "sigbus-shared-memory": ("failed", "rank_crashed", "fault", "volumes.sharedMemorySize"),
    "ib-local-protection-error": ("failed", "rdma_fault", "fault", "quarantine node-02"),
    "advice-placeholder": ("failed", "cuda_launch_failure", "fault", "quarantine NODE"),
    "gib-warning-off-gke": ("unfinished", None, None, ""),
    "bridge-rank0-finished": ("succeeded", None, None, ""),
    "mlperf-mllog": ("succeeded", None, None, ""),
}
REPORTED = {
    "loss-under-another-name": {"final_loss": 8.7},
    "skipped-step-is-not-nan": {"loss": {"3": 8.85, "4": 8.8, "5": 8.75, "6": 8.7}},
    "step-time-in-seconds": {"step_time_s": 100.5},
    "mlperf-mllog": {"step_time_s": 50, "last_step": 6, "final_loss": 6},
}


@pytest.mark.parametrize("name", DIAGNOSED)
def test_diagnose_and_report_give_the_same_right_answer(name):
    *expected, words = DIAGNOSED[name]
    found, report = (cli(command, CASES / f"{name}.log", "--json").json for command in ("diagnose", "report"))
    assert ([found["status"], found["cause"], found["kind"]], found["warnings"]) == (expected, [])
    assert words in f"{found['evidence']} {found['advice']}"
    assert report["status"] == found["status"].replace("unfinished", "running")
    if found["status"] == "failed":
        assert [report["failure"][key] for key in ("cause", "advice")] == [found["cause"], found["advice"]]


@pytest.mark.parametrize("name", REPORTED)
def test_figures(name):
    report = cli("report", CASES / f"{name}.log", "--json").json
    assert {key: report[key] for key in REPORTED[name]} == REPORTED[name]


def test_the_rise_in_consumed_samples_wins_over_the_recipes_batch():
    recipe = ("--recipe", "llama3-70b-fp8cs", "--platform", "a4", "--set", "workload.gpus=256")
    result = cli("report", CASES / "batch-from-consumed-samples.log", *recipe, "--json")
    assert result.json["tokens_per_s_per_gpu"] == pytest.approx(2048 * 8192 / 20 / 256)
    assert "2048, is used in place of 1024" in result.err
