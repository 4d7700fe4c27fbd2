"""Where an attempt begins: at the step that the user asked for, before a spike, or at the newest checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pilothouse_pod.checkpoints import adapter_base, continuity, lineage, pruning, resume, rollbacks, scored
from pilothouse_pod.checkpoints.experiment import experiment_for
from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.engines.schedule import load_folder
from pilothouse_pod.records import log_lines
from pilothouse_pod.records.checkpoint_records import Ledger, LossHistory, Rollback
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.spec import identity
from pilothouse_pod.spec.curve import curve_of
from pilothouse_pod.spec.engines import convention_of, engine_of
from pilothouse_pod.spec.flat_settings import settings, zeros_in
from pilothouse_pod.spec.run import KEPT, Run


class NoSuchStepError(ValueError):
    pass


class PassedProfileError(ValueError):
    pass


class DivergedError(ValueError):
    """Rollbacks have not helped. The folder has been taken back to before the spike."""


# Settings that change how a step is computed or what is kept of it, and not its loss.
_SAME_LOSS = (
    *("steps", "epochs", "decay", "gpus", "sliceSize", "platform", "microBatchSize", "profile"),
    *("checkpoint.", "validation.", "parallelism.", "network.", "tuning."),
)


@dataclass(frozen=True)
class ResumePoint:
    step: int = 0  # of the checkpoint in the run's own folder
    history: LossHistory = LossHistory()
    replay: Rollback | None = None  # the last rollback, if its steps lie ahead and are not skipped
    step_s: float = 0.0  # the usual time of a step in earlier attempts


def store_of(run: Run, folder: str = "") -> CheckpointStore:
    return CheckpointStore(Path(folder or run.checkpoint.folder), convention_of(run))


def finished_step(store: CheckpointStore, ledger: Ledger, run: Run) -> int | None:
    """The step of the checkpoint that completes the run, or None if steps are left. It reads few files.

    The answer is the same before and after `begin`, which pod 0 may be running at the same time.
    """
    goes_back = ledger.unmet_request(run.checkpoint) or rollbacks.pending(ledger, run) or not _loads_own_folder(run)
    if goes_back or not any(each.step >= run.steps for each in store.stored()):
        return None
    chosen = resume.choose(store, unreadable=ledger.unreadable).chosen
    return chosen.step if chosen and chosen.sound and chosen.step >= run.steps else None


def begin(
    store: CheckpointStore, run: Run, release: str, say: Callable[[str], None], inputs: Mapping[str, str] | None = None
) -> ResumePoint:
    """Readies the folder for this attempt, and records whose it is. If it is interrupted, it can be run again."""
    ledger = store.ledger()
    is_new_release = ledger.release != release
    if ledger.revision != run.revision:  # new values start afresh, as a new release does: a step may take longer now
        ledger = replace(ledger, release="", revision=run.revision)
    ledger = adapter_base.pinned(store, ledger.seen_by(release), run)
    current = settings(run)
    changes, rollback = _changes(ledger.comparable(ledger.settings, current), current), rollbacks.pending(ledger, run)
    changes |= identity.changed_inputs(ledger.inputs, inputs or {})
    ledger = replace(ledger, inputs=_with_inputs(store, ledger, inputs or {}))
    same_loss = (*_SAME_LOSS, *zeros_in(current))  # stored digests were made without the zeros
    moving = {key: value for key, value in current.items() if not key.startswith(same_loss)} | ledger.inputs
    regime = identity.digest(moving)
    if store.ledger_is_garbled():
        say(f"warning: the run's record in {store.folder} is garbled, so training.checkpoint.step is ignored")
        ledger = replace(ledger, went_back=(ledger.unmet_request(run.checkpoint),))
    step, save = 0, None
    if engine_of(run).checkpoints:
        store.finish_moves()
        choice, reason, ledger = _choose(store, ledger, run, say)
        step = choice.chosen.step if choice.chosen else 0
        ledger = _with_profile(ledger, run, step, say)
        for line in resume.apply(store, choice, reason):
            say(line)
        if choice.chosen:  # the attempt that saved it may have had no time left for this
            pruning.seal(store, choice.chosen, run)
        scored.withdraw_after(run, step)
        save = store.save(step)
        ledger = replace(ledger, spikes=tuple(spike for spike in ledger.spikes if spike.step <= step))
    if rollback and rollback.gives_up:
        store.write(replace(ledger, skipped=tuple(span for span in ledger.skipped if span.first <= step)))
        raise DivergedError(
            f"The loss diverged in {rollback.suspect.words}, and {len(ledger.rollbacks) - 1} rollbacks did not help. "
            + (
                f"The run has stopped at its last good checkpoint, of step {step}."
                if step
                else "No checkpoint is good."
            )
        )
    if changes and (step or not engine_of(run).checkpoints):
        say(f"warning: the settings have changed since this folder was last used: {'; '.join(changes.values())}")
    skipped = sorted(span for span in {*run.checkpoint.skip_steps, *ledger.skipped} if span.last > step)
    if skipped:
        say(f"skipping {', '.join(span.words for span in skipped)}")
    if ledger.rejected:
        say("warning: a checkpoint did not give back the trainer's loss, so training now waits for each save")
    elif ledger.blocking:
        say("warning: two attempts in a row failed during a background save, so training now waits for each save")
    if ledger.scoring_fails:
        text = "two attempts in a row failed while they tested a checkpoint, so the run no longer tests any"
        say(str(Incident(log_lines.DOUBT, step, text)))
    if run.checkpoint.change_id not in ("", *ledger.change_ids):
        ledger = replace(ledger, change_ids=(*ledger.change_ids, run.checkpoint.change_id))
    if engine_of(run).checkpoints:
        lineage.record(store, run, ledger, step)
    ledger = replace(ledger, name=run.name, namespace=run.namespace, owner=run.owner)
    ledger = replace(ledger, experiment=experiment_for(run, ledger.experiment, step, is_new_release=is_new_release))
    ledger = replace(ledger, origin=run.origin, curve=curve_of(run), has_zeros=True)
    store.write(replace(ledger, settings=current, regime=regime, kept=KEPT in run.sources.values()))
    last = ledger.rollbacks[-1] if ledger.rollbacks else None
    return ResumePoint(
        step=step,
        # After a change of the data or the rate, the earlier losses would show a spike that is none.
        history=save.history if save and save.regime == regime else LossHistory(),
        replay=last if last and not last.skips and step < last.suspect.first else None,
        step_s=ledger.step_s,
    )


def _with_profile(ledger: Ledger, run: Run, step: int, say: Callable[[str], None]) -> Ledger:
    """Only new values are refused, so that a window that has passed never stops a restart."""
    if ledger.profile == run.profile:
        return ledger
    problem = ledger.profile and continuity.passed_profile(ledger.profile, run, step)
    if problem and run.checkpoint.change_id in ("", *ledger.change_ids):
        raise PassedProfileError(problem)
    delay = step - run.profile.start_step if problem else 0
    if delay:  # `update` has found it ahead
        say(f"warning: the run passed training.profile.startStep while it stopped, so it profiles after step {step}")
    return replace(ledger, profile=run.profile, profile_delay=delay)


def _with_inputs(store: CheckpointStore, ledger: Ledger, inputs: Mapping[str, str]) -> dict[str, str]:
    """A run that has saved stays on the weights that it began on, whatever has become of their files."""
    base = ledger.inputs.get(identity.WEIGHT_FILES)
    return {**ledger.inputs, **inputs, **({identity.WEIGHT_FILES: base} if base and store.stored() else {})}


def _choose(
    store: CheckpointStore, ledger: Ledger, run: Run, say: Callable[[str], None]
) -> tuple[resume.Choice, str, Ledger]:
    """The choice, the reason for setting later checkpoints aside, and the ledger to write once they are."""
    wanted = run.checkpoint
    all_done = tuple(replace(each, done=True) for each in ledger.rollbacks)
    if request := ledger.unmet_request(run.checkpoint):
        ledger = replace(ledger, went_back=(*ledger.went_back, request), rollbacks=all_done, unreadable=())
        if wanted.load_from in ("", wanted.folder) or any(each.looks_whole for each in store.stored()):
            if problem := resume.no_such_step(store, wanted.step):
                raise NoSuchStepError(problem)
            say(str(Incident(log_lines.ROLLBACK, wanted.step, f"went back to step {wanted.step}, as requested")))
            return resume.choose(store, wanted.step), f"the run went back to step {wanted.step}", ledger
    elif wanted.step:
        say(
            f"training.checkpoint.step={wanted.step} has been applied already, so the run resumes as usual; to go "
            "back again, set training.checkpoint.rollbackId to something new, or use `pilothouse rollback`"
        )
    if not _loads_own_folder(run):
        if store.stored() and ledger.settings.get("mode") == "train":
            raise ValueError(
                f"Loading is turned off, so this run would write over the checkpoints of {ledger.name} "
                f"in {store.folder}"
            )
        return resume.choose(store, -1), "loading is turned off, so the run starts from scratch", ledger
    rollback = rollbacks.pending(ledger, run)
    if not rollback:
        return resume.choose(store, unreadable=ledger.unreadable), "", ledger
    choice, suspect = _choose_before_spike(store, rollback, run), rollback.suspect
    where = f"step {choice.chosen.step}" if choice.chosen else "where the run began"
    plan = f"skip {suspect.words}, as the spike came again" if rollback.skips else f"replay {suspect.words}"
    count = f"rollback {len(ledger.rollbacks)} of at most {run.resilience.max_rollbacks}"
    if not rollback.gives_up:
        say(str(Incident(log_lines.ROLLBACK, suspect.first, f"went back to {where}, to {plan} ({count})")))
    return choice, f"it may be affected by the loss spike of {suspect.words}", replace(ledger, rollbacks=all_done)


def _choose_before_spike(store: CheckpointStore, rollback: Rollback, run: Run) -> resume.Choice:
    """If no checkpoint is from before the spike, the oldest one is chosen.

    But a run that still has its first checkpoint is young, and starts from scratch. A run that began from another
    folder never does, because that folder may have changed.
    """
    choice = resume.choose(store, rollbacks.latest_clean_step(rollback))
    branched = run.checkpoint.load_from not in ("", run.checkpoint.folder)
    if choice.chosen or (not branched and any(save.first for save in store.saves())):
        return choice
    oldest = next((each.step for each in choice.later if each.sound), None)
    return resume.choose(store, oldest)


def _loads_own_folder(run: Run) -> bool:
    return load_folder(run, PodFacts()) == run.checkpoint.folder


def _changes(before: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """A description of each setting that differs."""
    if not before:
        return {}
    # The plugin follows from the platform, and some stored ledgers hold its whole record in place of its name.
    keys = [key for key in now | before if before.get(key) != now.get(key) and key != "network.plugin"]
    return {key: f"{key} was {before.get(key, 'unset')}, and is {now.get(key, 'unset')}" for key in keys}
