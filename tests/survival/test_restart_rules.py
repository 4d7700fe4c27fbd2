"""Restart by cause, with scripts for launchers."""

import shutil

import pytest

from pilothouse.clients.run_folder import RunFolder
from pilothouse.local.runner import JobFailure, job_failure, jobset_action
from pilothouse.report.build import report_for
from pilothouse_keeper.fit import tolerates
from pilothouse_pod.records import exit_codes, log_lines, termination
from support.commands import chart
from support.launchers import Recorder, run_script

TRAIN = {"training.mode": "train"}
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
PEER_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1234"


@pytest.mark.parametrize(
    ("code", "action"),
    [
        (exit_codes.FATAL, "FailJobSet"),
        (exit_codes.INTERRUPTED, "RestartJobSetAndIgnoreMaxRestarts"),
        (exit_codes.FAULT, "RestartJobSet"),
        (137, "RestartJobSet"),
    ],
)
def test_the_rendered_policy_acts_on_the_supervisors_codes(code, action):
    spec = chart().jobset["spec"]
    failure = job_failure(spec["replicatedJobs"][0]["template"]["spec"], "default/pod", code)
    assert jobset_action(spec["failurePolicy"], failure) == action
    assert exit_codes.restarts(code, 0, 1) == (action != "FailJobSet")
    assert exit_codes.restarts(code, 1, 1) == (action == "RestartJobSetAndIgnoreMaxRestarts")


def test_a_pod_that_lost_its_peer_waits_for_the_peers_fatal_error(tmp_path):
    script = (
        f'meet; if ((JOB_COMPLETION_INDEX == 1)); then sleep 2; echo "{OOM}"; else echo "{PEER_CLOSED}"; fi; exit 1'
    )
    run = run_script(script, tmp_path, TRAIN, pods=3)
    assert (run.outcome.succeeded, run.outcome.restarts, run.exit_codes) == (False, 0, [42, 42, 42])
    assert "CUDA out of memory" in run.outcome.reason


def test_an_unknown_fault_restarts_up_to_the_limit(tmp_path):
    run = run_script("exit 3", tmp_path, {"workload.max_workload_restarts": 2})
    assert (run.outcome.succeeded, run.outcome.restarts, len(run.attempts)) == (False, 2, 3)


def test_a_launcher_can_say_that_a_restart_cannot_help(tmp_path):
    assert run_script("exit 42", tmp_path, TRAIN, pods=1).exit_codes == [42]


def test_a_launcher_that_dies_of_its_own_sigterm_does_not_restart_for_free(tmp_path):
    assert run_script("kill -TERM $$", tmp_path, pods=1).exit_codes == [1]


def test_a_run_that_keeps_dying_with_no_new_checkpoint_stops_and_says_so(tmp_path):
    run = run_script("exit 3", tmp_path, TRAIN, pods=1)
    assert run.exit_codes == [3, 3, 3, 42]
    message = termination.parse(run.outcome.reason)
    assert message.cause == "no_progress"
    assert [each.restart for each in log_lines.blamed_attempts(message.evidence)] == [0, 1, 2]


def test_a_run_stops_even_if_each_attempt_looks_like_an_eviction(tmp_path):
    """As when another pod's container cannot start. The script makes it seem that 99 restarts came before."""
    script = """
    sed -i 's/"restart": 0/"restart": -99/' "$PILOTHOUSE_CHECKPOINT_DIR"/.attempts/*.progress
    echo "evict me"; sleep 100 & wait
    """
    run = run_script(script, tmp_path, TRAIN, pods=1, watcher=Evictor())
    assert (run.exit_codes, termination.parse(run.outcome.reason).cause) == ([143, 42], "no_progress")


def test_a_check_that_fails_before_pod_0_counts_the_attempt_stops_the_run_too(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/.attempts").touch()
    run = run_script("true", tmp_path, TRAIN | {"resilience.maxAttemptsWithoutProgress": 1}, pods=1)
    assert run.exit_codes == [1, 1, 1, 1, 42]
    assert termination.parse(run.outcome.reason).cause == "checkpoint_folder_unwritable"


def test_a_run_that_saves_between_its_failures_goes_on(tmp_path):
    script = 'touch "$PILOTHOUSE_CHECKPOINT_DIR/$PILOTHOUSE_RESTART_ATTEMPT"; ((PILOTHOUSE_RESTART_ATTEMPT == 11))'
    run = run_script(script, tmp_path, TRAIN, pods=1)
    assert (run.outcome.succeeded, run.outcome.restarts) == (True, 11)


class Evictor(Recorder):
    def output(self, pod, lines):
        super().output(pod, lines)
        if b"evict me" in lines:
            pod.terminate()


def test_an_eviction_reaches_every_launcher_and_costs_no_restart(tmp_path):
    script = """
    ((PILOTHOUSE_RESTART_ATTEMPT)) && exit 0
    # The shell dies at once, as one without `exec` does, while its child takes its time to save.
    (trap 'sleep 1; echo saved; exit 0' TERM; meet; ((JOB_COMPLETION_INDEX)) && echo "evict me"; sleep 100 & wait)
    """
    run = run_script(script, tmp_path, watcher=Evictor())
    assert (run.outcome.succeeded, run.exit_codes) == (True, [143, 143, 0, 0])
    assert all("saved" in run.log(index, attempt=0) for index in (0, 1))


def test_free_restarts_do_not_make_a_failure_read_as_the_end(tmp_path):
    script = '((PILOTHOUSE_RESTART_ATTEMPT)) && exit 3; sleep 0.5; echo "evict me"; sleep 100 & wait'
    run = run_script(script, tmp_path, {**TRAIN, "workload.max_workload_restarts": 1}, pods=1, watcher=Evictor())
    assert run.exit_codes == [143, 3, 3]
    root = run.out
    assert report_for(str(root)).to_json()["status"] == "failed"
    shutil.rmtree(root / RunFolder.open(root).starts[-1].folder)  # the folder as it was before the last restart
    assert report_for(str(root)).to_json()["status"] == "running"
    folder = RunFolder.open(root)
    assert folder.will_restart(folder.starts[-1])


def test_a_pod_does_not_sit_out_its_grace_period_for_a_dead_peer(tmp_path):
    script = "trap '' TERM; ((JOB_COMPLETION_INDEX)) && sleep 1 && exit 3; sleep 1000"
    run = run_script(script, tmp_path, {**TRAIN, "workload.max_workload_restarts": 0})
    assert run.exit_codes == [3, 3]
    assert run.leftovers == []


@pytest.mark.thorough
def test_silence_on_a_middle_pod_is_no_hang_and_silence_on_all_is(tmp_path):
    script = "((JOB_COMPLETION_INDEX == 2)) && for i in $(seq 20); do step $i; sleep 0.3; done; sleep 1000"
    run = run_script(script, tmp_path, {"resilience.watchdog": True, "resilience.stepTimeout": 3}, pods=3)
    assert termination.parse(run.outcome.reason).cause == "hang"
    assert "after step 20" in run.outcome.reason


def test_the_time_limit_ends_a_run_without_a_restart(tmp_path):
    run = run_script("sleep 1000", tmp_path, {**TRAIN, "workload.timeLimit": "2s"})
    assert (run.outcome.succeeded, run.outcome.restarts, run.leftovers) == (False, 0, [])
    assert "time limit" in run.outcome.reason


@pytest.mark.parametrize(("sets", "step_s"), [((), 62.53), (("resilience.stepTime=10m",), 600)])
def test_the_grace_period_covers_a_step_and_a_save(sets, step_s):
    rendered = chart("training.mode=train", "training.data.allowMock=true", "artifacts.bucket=logs", *sets)
    limits = rendered.run.resilience
    grace = rendered.pod["spec"]["terminationGracePeriodSeconds"]
    assert 2 * step_s + limits.save_timeout_s <= limits.shutdown_s < grace
    assert rendered.jobset["spec"]["failurePolicy"]["maxRestarts"] > 0


def test_a_grace_period_that_the_user_sets_stands_and_bounds_the_shutdown():
    rendered = chart("terminationGracePeriodSeconds=30", "training.checkpoint.interval=5", "artifacts.bucket=logs")
    assert (rendered.pod["spec"]["terminationGracePeriodSeconds"], rendered.run.resilience.shutdown_s) == (30, 15)
    assert "may cut off the save" in " ".join(rendered.run.notices)


@pytest.mark.parametrize(("load", "succeeded"), [("checkpoints", True), ("mistyped", False)])
def test_a_folder_to_load_must_hold_a_checkpoint_unless_it_is_the_runs_own(tmp_path, load, succeeded):
    arguments = [f"checkpoint.save={tmp_path}/checkpoints", f"checkpoint.load={tmp_path}/{load}"]
    run = run_script("true", tmp_path, {"training.engine": "smoke", "workload.arguments": arguments}, pods=1)
    assert (run.outcome.succeeded, "There is no checkpoint in" in run.outcome.reason) == (succeeded, not succeeded)


def test_an_error_that_a_pod_outlives_does_not_make_a_peers_fault_fatal(tmp_path):
    handled = "echo \"ModuleNotFoundError: No module named 'apex'\"; sleep 1000"
    run = run_script(f"if ((JOB_COMPLETION_INDEX)); then sleep 1; exit 3; fi; {handled}", tmp_path)
    assert run.exit_codes == [3, 3]


@pytest.mark.parametrize("crash", [f"[rank0]: {OOM}", "torchrun: error: unrecognized arguments: --bogus"])
def test_a_crash_is_no_success_even_if_the_launcher_exits_0(tmp_path, crash):
    assert not run_script(f'step 3; sleep 0.3; echo "{crash}"', tmp_path, pods=1).outcome.succeeded


def test_numbered_folders_count_as_progress_without_a_tracker(tmp_path):
    script = 'mkdir "$PILOTHOUSE_CHECKPOINT_DIR/iter_1$PILOTHOUSE_RESTART_ATTEMPT"; ((PILOTHOUSE_RESTART_ATTEMPT == 5))'
    assert run_script(script, tmp_path, TRAIN, pods=1).outcome.succeeded


@pytest.mark.parametrize("condition", ["DisruptionTarget", "TerminatedByKueue"])
def test_a_pod_that_kubernetes_or_kueue_ended_costs_no_restart(condition):
    spec = chart().jobset["spec"]
    job = spec["replicatedJobs"][0]["template"]["spec"]
    assert {"type": condition, "status": "True"} in job["podFailurePolicy"]["rules"][0]["onPodConditions"]
    message = f"Pod default/pod has condition {condition} matching FailJob rule at index 0"
    assert (
        jobset_action(spec["failurePolicy"], JobFailure("PodFailurePolicy", message))
        == "RestartJobSetAndIgnoreMaxRestarts"
    )
    maintenance = {"key": "cloud.google.com/impending-node-termination", "effect": "NoSchedule"}
    assert not tolerates(job["template"]["spec"]["tolerations"], maintenance)
