"""The run's checkpoint folder: whose it is, whether anything is left to train, and whether another attempt can help."""

import contextlib
import time
from pathlib import Path

from pilothouse_pod.checkpoints import adapter_base, attempts, holding, resume_point
from pilothouse_pod.checkpoints.store import has_checkpoint
from pilothouse_pod.node import changes
from pilothouse_pod.node.check import CheckContext, CheckResult
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import log_lines
from pilothouse_pod.records.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.supervisor.checks import folder_lock
from pilothouse_pod.supervisor.verdict import most_restarts_without_progress


def owner(attempt: CheckContext) -> CheckResult | None:
    """Every pod checks this, or one might take another owner's finished run for its own success."""
    run = attempt.pod.run
    if not run.checkpoint.folder or run.checkpoint.take_over or run.dry_run:
        return None
    with contextlib.suppress(OSError, ValueError):  # pod 0 reports these, in `checkpoint_folder`
        store = resume_point.store_of(run)
        ledger = store.ledger()
        same = ledger.owner == run.owner if ledger.owner else ledger.namespace in ("", run.namespace)
        if not same and attempts.trainer_files(store.folder):
            whose = f"owner {ledger.owner}" if ledger.owner else f"namespace {ledger.namespace}"
            summary = f"{store.folder} holds the checkpoints of the run {ledger.name}, of {whose}."
            advice = (
                "Give this run another name or folder; training.checkpoint.loadFrom can start it from them. "
                "To continue in that folder, and prune it, set training.checkpoint.takeOver=true."
            )
            return CheckResult(Failure(cause="another_owner", kind=FATAL, summary=summary, advice=advice))
    return None


def parent_phase(attempt: CheckContext) -> CheckResult | None:
    """The controller starts a phase only after its parent's end, but anyone can take a JobSet's gate away."""
    run = attempt.pod.run
    if not run.phase.parent or attempt.pod.index or has_checkpoint(Path(run.checkpoint.folder)):
        return None
    with contextlib.suppress(OSError, ValueError):  # the check of the weights reports these
        store = resume_point.store_of(run, run.phase.parent_folder)
        step, last = store.tracked() or 0, int(store.ledger().settings.get("steps", 0))
        if run.check_early_stop and step < max(last, 1):
            summary = f"The phase {run.phase.parent} has not finished: its newest checkpoint is of step {step}."
            advice = f"Deploy the programme again, which goes on in {store.folder}."
            return CheckResult(Failure(cause="missing_input", kind=FATAL, summary=summary, advice=advice))
    return CheckResult()


def hold(attempt: CheckContext) -> CheckResult | None:
    """The first stage is in no queue, so this happens at once, however long the training has to wait."""
    pod, run = attempt.pod, attempt.pod.run
    has_work = run.task != "pretrain" or run.data.own or run.evaluation.tasks or run.validation.sets
    if pod.stage.name == "data" and not has_work:  # the chart added it only for this
        attempt.finished = True
    applies = run.checkpoint.folder and engine_of(run).checkpoints and not run.dry_run
    if pod.index or not applies or pod.stage.name == "export":
        return None
    with contextlib.suppress(OSError, ValueError):  # later checks report these
        if problem := holding.take(resume_point.store_of(run), run, attempt.say, trains=pod.stage.trains):
            advice = "Start from another checkpoint; `pilothouse checkpoints --all` lists them."
            return CheckResult(Failure(cause="missing_input", kind=FATAL, summary=problem, advice=advice))
    return None


def steps_left(attempt: CheckContext) -> CheckResult | None:
    """With no steps left, Megatron would load the model only to find no samples, and fail."""
    run, step = attempt.pod.run, None
    folder = run.checkpoint.folder
    if not folder or not engine_of(run).checkpoints or run.dry_run:
        return None
    with contextlib.suppress(OSError, ValueError):  # as above
        store = resume_point.store_of(run)
        step = resume_point.finished_step(store, store.ledger().seen_by(attempt.pod.jobset_uid), run)
    if step is not None:
        attempt.finished = True
        if attempt.pod.index == 0 and attempt.pod.past.allocation:  # the export goes by those
            changes.accept(attempt.pod.past.allocation, attempt.pod.jobset_uid)
        attempt.say(f"all {run.steps} steps are done: found a finished checkpoint from {folder} at iteration {step}")
        attempt.say("to train further, raise training.steps; to start over, choose another training.checkpoint.folder")
    return CheckResult()


def checkpoint_folder(attempt: CheckContext) -> CheckResult | None:
    """Pod 0 alone does this. No rank starts before it is done, because torchrun waits for every node."""
    pod, run = attempt.pod, attempt.pod.run
    if pod.index or not run.checkpoint.folder or run.dry_run:
        return None
    folder, limit = Path(run.checkpoint.folder), run.resilience.max_attempts_without_progress
    giving_up = None
    try:
        if displaced := folder_lock.take_over(attempt):
            return CheckResult(displaced)
        attempt.resume_point = resume_point.begin(
            resume_point.store_of(run), run, pod.jobset_uid, attempt.say, attempt.inputs
        )
        if pod.past.allocation and not pod.past.tries_plugin:
            changes.accept(pod.past.allocation, pod.jobset_uid)
        attempts.note_progress(folder, pod.jobset_uid, pod.restart_attempt)
        earlier, attempt.attempt_mark = attempts.count_attempt(folder, pod.jobset_uid, pod.uid)
        attempts.record_nodes(attempt.attempt_mark, [pod.node])
        folder_lock.write_lock(pod)
        failures = "; ".join(attempts.failures(folder, pod.jobset_uid))
        if failures:
            attempt.say(log_lines.EARLIER_FAILURES + failures)
        if run.mode == "train" and earlier >= limit:
            if earlier < most_restarts_without_progress(run):
                earlier = _attempts_on_these_nodes(pod, attempts.earlier_nodes(attempt.attempt_mark))
            if earlier >= limit:
                giving_up = _no_progress(earlier, failures, attempts.last_cause(attempt.attempt_mark))
    except resume_point.NoSuchStepError as error:
        advice = "Choose another training.checkpoint.step. Nothing was changed."
        return CheckResult(Failure(cause="missing_input", kind=FATAL, summary=str(error), advice=advice))
    except resume_point.PassedProfileError as error:
        return CheckResult(Failure(cause="bad_configuration", kind=FATAL, summary=f"The values are refused: {error}."))
    except resume_point.DivergedError as error:
        advice = (
            "Lower training.learningRate, with `pilothouse update` or by deploying again, and it goes on from there. "
            "`pilothouse report` shows the spikes. resilience.onLossSpike=alert trains on regardless."
        )
        return CheckResult(Failure(cause="diverged", kind=FATAL, summary=str(error), advice=advice))
    except adapter_base.OtherBaseError as error:
        return CheckResult(Failure(cause="missing_input", kind=FATAL, summary=f"{error}."))
    except ValueError as error:
        advice = "Restore the checkpoint or its tracker file, or start over with another training.checkpoint.folder."
        return CheckResult(Failure(cause="checkpoint_damaged", kind=FATAL, summary=f"{error}.", advice=advice))
    except OSError as error:
        return CheckResult(_unwritable(folder, error))
    measured: dict[str, float] = {"steps_done": attempt.resume_point.step, "attempts_without_progress": earlier}
    return CheckResult(giving_up, measured)


def _attempts_on_these_nodes(pod: Pod, earlier: list[set[str]]) -> int:
    """How many earlier attempts used only nodes that this one has. It waits for pods to join while that is unclear."""
    limits = pod.run.resilience
    deadline = time.monotonic() + limits.startup_timeout_s / 2  # a spare may have to pull the image
    while True:
        joined = pod.nodes()
        count = sum(nodes.issubset(joined) for nodes in earlier)
        certain = count >= limits.max_attempts_without_progress or len(joined) >= pod.stage.nodes
        if certain or time.monotonic() > deadline:
            return count
        time.sleep(0.1)


def _unwritable(folder: Path, error: OSError) -> Failure:
    return Failure(
        cause="checkpoint_folder_unwritable",
        kind=FAULT,
        summary=f"The checkpoint folder {folder} cannot be written.",
        evidence=str(error),
        advice="Free space, or give the pods roles/storage.objectUser on the bucket, as `pilothouse doctor` prints it.",
    )


def _no_progress(count: int, failures: str, cause: str) -> Failure:
    last_cause = f" The last known cause is {cause}." if cause else ""
    return Failure(
        cause="no_progress",
        kind=FATAL,
        summary=f"Giving up: {count} attempts in a row failed with no new checkpoint.{last_cause}",
        evidence=log_lines.EARLIER_FAILURES + failures if failures else "",
        advice="Fix the cause, which those attempts' logs show, and deploy again with the same folder; "
        "or raise resilience.maxAttemptsWithoutProgress.",
    )
