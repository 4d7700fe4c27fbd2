"""Which checkpoint an attempt starts from, and clearing the steps after it, which the trainer is going to write."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pilothouse_pod.checkpoints.store import CheckpointStore, Stored
from pilothouse_pod.records import log_lines
from pilothouse_pod.records.checkpoint_files import BRIDGE_TRACKER, TRACKER, Condition, steps_it_has
from pilothouse_pod.records.log_lines import Incident


@dataclass(frozen=True)
class Choice:
    chosen: Stored | None
    later: list[Stored]
    unreadable: Collection[int] = ()


def choose(store: CheckpointStore, at_most: int | None = None, unreadable: Collection[int] = ()) -> Choice:
    """It changes nothing. Without `at_most`, it refuses to start afresh beside a checkpoint."""
    stored, tracked = store.stored(), store.tracked() if store.convention.tracked else None

    def usable(each: Stored) -> bool:
        return each.step not in unreadable and (at_most is None or each.step <= at_most) and each.sound

    named = next((each for each in stored if each.step == tracked and at_most is None), None)
    if named and (usable(named) or _is_another_trainers(store, named, stored)):
        chosen: Stored | None = named
    else:
        chosen = next(filter(usable, reversed(stored)), None)
    if not chosen and unreadable:  # with nothing to fall back on, it is worth another try
        return choose(store, at_most)
    if not chosen and at_most is None:
        _refuse_a_fresh_start(store, stored)
    return Choice(chosen, stored[stored.index(chosen) + 1 :] if chosen else stored, unreadable)


def _is_another_trainers(store: CheckpointStore, named: Stored, stored: list[Stored]) -> bool:
    """Such as Megatron-LM's, whose marks of completion we do not know."""
    if named.finding[0] is not Condition.UNFINISHED or store.save(named.step) or "run_config.yaml" in named.sizes:
        return False
    beside_ours = (store.folder / BRIDGE_TRACKER).exists() or any(
        each.finding[0] is not Condition.UNFINISHED for each in stored
    )
    if beside_ours and named.looks_whole:
        raise ValueError(f"{TRACKER} names {named.path}, which looks like another trainer's checkpoint among ours")
    return not beside_ours


def _refuse_a_fresh_start(store: CheckpointStore, stored: list[Stored]) -> None:
    trackers = [
        name for name in (TRACKER, BRIDGE_TRACKER) if store.convention.tracked and (store.folder / name).exists()
    ]
    if len(stored) == 1 and store.saves() == [save := store.save(stored[0].step)] and save and not save.sizes:
        return  # the first save, cut off, perhaps after it wrote the trackers
    for each in reversed(stored):
        save = store.save(each.step)
        if (save and not save.sizes and not trackers) or (store.convention.unfinished and each.marker.exists()):
            continue
        if each.finding[0] is Condition.DAMAGED or (save and save.sizes):
            raise ValueError(f"{each.path} is damaged ({_flaw(each)}), and there is no checkpoint before it")
        if each.looks_whole and not trackers:
            raise ValueError(
                f"{each.path} looks like another trainer's checkpoint, and there is no {TRACKER} beside it"
            )
    if trackers:
        raise ValueError(f"{store.folder / trackers[0]} names no complete checkpoint, and there is no other there")


def _flaw(stored: Stored) -> str:
    return stored.finding[1] or "the trainer could not read it"


def clear(store: CheckpointStore, choice: Choice, reason: str = "") -> Iterator[str]:
    """Yields what it did. `reason` says why sound checkpoints are passed over."""
    chosen, tracked = choice.chosen, store.tracked()
    if not chosen or chosen.sound:
        store.track(chosen)
    if chosen and store.convention.tracked and tracked != chosen.step:
        yield f"pointed {TRACKER} at step {chosen.step}"
    for each in reversed(choice.later):
        save, condition = store.save(each.step), each.finding[0]
        cut_off = bool(save and not save.sizes and condition is not Condition.SOUND)
        spoilt = (condition is Condition.DAMAGED or save) and not (cut_off or each.sound)
        if cut_off and store.discard(each):
            yield f"removed {each.path}, which was cut off while it was being saved"
        elif each.step in choice.unreadable or spoilt:
            place = store.set_aside(each, "damaged", _flaw(each))
            text = f"{each.path.name} is damaged ({_flaw(each)}), and was moved to {place}"
            yield str(Incident(log_lines.DAMAGE, each.step, text))
        else:
            why = reason if reason and each.sound else each.finding[1] or f"{TRACKER} did not name it"
            place = store.set_aside(each, "later" if each.sound else "unfinished", why)
            yield f"{'warning: ' * (why != reason)}moved {each.path.name} to {place}: {why}"
    for save in store.saves():
        if not os.path.lexists(store.at(save.step).path):
            if save.sizes and not chosen:
                yield f"warning: the checkpoint of step {save.step} is gone, and the run starts afresh"
            store.forget(save.step)
    if chosen:
        yield f"resuming from step {chosen.step} in {store.folder}"


def repair(folder: Path) -> Iterator[str]:
    """Ready a Megatron folder for a plain resume."""
    return clear(CheckpointStore(folder), choose(CheckpointStore(folder)))


def no_such_step(store: CheckpointStore, step: int, *, foreign: bool = False) -> str:
    """Empty if that step can be loaded. With `foreign`, one of another trainer's gets the benefit of the doubt."""

    def loadable(each: Stored) -> bool:
        unmarked = each.finding[0] is Condition.UNFINISHED and store.convention.tracked and not store.save(each.step)
        return each.sound or (foreign and unmarked and each.looks_whole)

    stored = store.stored()
    wanted = next((each for each in reversed(stored) if each.step == step), None)
    if wanted and loadable(wanted):
        return ""
    what = f"{wanted.path} cannot be loaded: {_flaw(wanted)}" if wanted else f"{store.folder} has no step {step}"
    return f"{what}. {steps_it_has([each.step for each in stored if loadable(each)])}"
