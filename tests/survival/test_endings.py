"""Ends that the launcher's exit code does not show: a rank that never exits, an early stop, and nothing left to do."""

import dataclasses

import pytest

from pilothouse.report import formatting
from pilothouse.report.build import report_for
from pilothouse.status.progress import progress_in
from pilothouse.values.recipes import request_for
from pilothouse_pod.checkpoints.resume_point import finished_step
from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.records import termination
from support.launchers import run_request, run_script

BRIDGE = {"engine": "bridge", "model": "llama3_8b", "precision": "bf16"}
RAISED = "echo '[rank1]: Traceback (most recent call last):'; echo '[rank1]: ValueError: oh no'"
# Python joins the thread before it exits. No process group is up, so torch does not mark the traceback.
STUCK_RANK = (
    "import threading, time; threading.Thread(target=time.sleep, args=[999]).start(); raise ValueError('oh no')"
)


def test_a_launcher_that_outlasts_a_ranks_error_is_ended_on_every_pod(tmp_path):
    run = run_script(f"meet; step 1; if ((JOB_COMPLETION_INDEX)); then {RAISED}; fi; sleep 999", tmp_path)
    assert (run.exit_codes, run.leftovers) == ([1, 1], [])
    assert "ValueError: oh no" in run.outcome.reason


@pytest.mark.thorough
def test_a_real_rank_that_raises_before_its_process_group_and_hangs_is_ended(tmp_path):
    (tmp_path / "rank.py").write_text(STUCK_RANK)
    request = request_for("smoke", "local").with_set("workload.gpus=1", f"training.entrypoint={tmp_path}/rank.py")
    run = run_request(request, tmp_path / "out")
    assert (run.exit_codes, run.leftovers) == ([1], [])
    assert "ValueError: oh no" in run.outcome.reason


def test_a_launcher_that_recovers_or_only_logs_an_error_is_left_alone(tmp_path):
    retried = f"{RAISED}; echo 'E api.py:1] failed (exitcode: 1) local_rank: 1 (pid: 9) of binary: python3'"
    logged_under_tee = "echo '[rank1]:Traceback (most recent call last):'; echo '[rank1]:ValueError: handled'"
    run = run_script(
        f"if ((JOB_COMPLETION_INDEX)); then {retried}; else {logged_under_tee}; fi; sleep 7; step 100", tmp_path
    )
    assert run.exit_codes == [0, 0]


@pytest.mark.parametrize(
    ("last", "line", "checks", "code"),
    [
        (4, "[exiting program at iteration 4] datetime: 2026", {}, 42),
        (4, "[exiting program after 1.05 minutes] datetime: 2026", {}, 42),
        (100, "[exiting program at iteration 100] datetime: 2026", {}, 0),
        (4, "[exiting program at iteration 4] datetime: 2026", {"checks.earlyStop": False}, 0),
    ],
)
def test_an_early_stop_is_not_a_success_and_is_not_restarted(tmp_path, last, line, checks, code):
    run = run_script(f"step {last}; echo '{line}'", tmp_path, {"training.mode": "train", **checks}, pods=1)
    assert run.exit_codes == [code]
    message = termination.parse(run.outcome.reason)
    assert (message.cause, "step 4" in message.summary) == (("stopped_early", True) if code else ("", False))


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    values = {"training.mode": "train", "training.steps": 7, "training.parallelism.pp": 2}
    request = request_for("smoke", "local").with_values(values | {"training.validation": {"interval": 3, "batches": 2}})
    return request, run_request(request, tmp_path_factory.mktemp("validated"))


def test_the_smoke_engine_validates_and_report_and_status_show_it(validated):
    _, run = validated
    report = report_for(str(run.out))
    losses = report.validation_loss
    assert list(losses) == [3, 6, 7]
    assert losses[3] > losses[6] > losses[7]
    assert report.loss[5] < losses[3] < report.loss[2]  # on the same scale, and taken after the step
    assert ("Validation loss", f"{losses[7]:.6g} at step 7") in formatting.figure_rows(report)
    assert run.record("summary.json", 1)["validation_loss"] == report.to_json()["validation_loss"]
    progress = progress_in(run.log(1).encode(), report.run)
    assert (progress.validation_step, progress.validation_loss) == (7, losses[7])


def test_every_pod_of_a_finished_run_succeeds_without_starting_its_ranks(validated):
    request, first = validated
    again = run_request(request, first.out)
    assert again.exit_codes == [0, 0]
    assert [again.record("exit.json", index)["launcher_code"] for index in (0, 1)] == [None, None]
    assert list(report_for(str(first.out)).loss) == list(range(1, 8))


def test_a_last_checkpoint_that_was_cut_off_does_not_finish_a_run(validated):
    store, run = CheckpointStore(validated[1].out / "checkpoints"), report_for(str(validated[1].out)).run
    run = dataclasses.replace(run, checkpoint=dataclasses.replace(run.checkpoint, folder=str(store.folder)))
    assert finished_step(store, store.ledger(), run) == 7
    (store.folder / "iter_0000007/train_state.pt").write_bytes(b"cut")
    assert finished_step(store, store.ledger(), run) is None


@pytest.mark.parametrize(("release", "warned"), [("0.5.1+fcbb603", False), ("0.9.0", True)])
def test_an_unknown_megatron_bridge_gets_a_warning_before_the_ranks_start(tmp_path, release, warned):
    (tmp_path / "megatron_bridge-0.dist-info").mkdir()
    (tmp_path / "megatron_bridge-0.dist-info/METADATA").write_text(f"Name: megatron-bridge\nVersion: {release}\n")
    values = {"training": BRIDGE, "workload.envs": [{"name": "PYTHONPATH", "value": str(tmp_path)}]}
    run = run_script("true", tmp_path / "out", values, pods=1)
    assert run.outcome.succeeded
    assert (f"warning: this image has megatron-bridge {release}, which Pilothouse does not know" in run.log()) == warned


@pytest.mark.parametrize(("marks", "code"), [([".metadata", "metadata.json"], 42), ([".metadata"], 0)])
def test_fsdp_starts_only_from_a_checkpoint_in_its_own_format(tmp_path, marks, code):
    for name in marks:
        (tmp_path / name).touch()
    training = BRIDGE | {"fsdp": True, "checkpoint": {"pretrained": str(tmp_path)}}
    assert run_script("true", tmp_path / "out", {"training": training}, pods=1).exit_codes == [code]
