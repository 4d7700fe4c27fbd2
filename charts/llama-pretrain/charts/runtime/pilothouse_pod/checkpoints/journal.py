"""A queue, on pod 0's local disk, of changes to make in the checkpoint folder.

The monitors must not block on a mount, so they add entries here, and a subprocess applies them. Rank 0 adds what it
finds when it tests a checkpoint.
"""

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pilothouse_pod.checkpoints import holding, lineage, pruning, resume, rollbacks
from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.checkpoint_files import SUMS_FILE
from pilothouse_pod.records.checkpoint_records import LossHistory, Rollback, Save, Spike
from pilothouse_pod.records.whole_file import write_whole
from pilothouse_pod.spec.run import Run

# Checkpoints in a row that may be set aside because they failed to load. More suggest a fault in the loader.
MAX_UNREADABLE = 2


@dataclass(frozen=True)
class JournalEntry:
    kind: str  # `apply` lists them
    step: int = 0
    history: LossHistory = LossHistory()
    rollback: Rollback | None = None
    spike: Spike | None = None
    seconds: float = 0.0
    text: str = ""


def add(folder: Path, entry: JournalEntry) -> None:
    folder.mkdir(exist_ok=True)
    write_whole(folder / f"{time.monotonic_ns():020}", jsonform.dump(entry))


def pending(folder: Path) -> Iterator[JournalEntry]:
    """Oldest first. An entry is deleted only when the next is asked for, so one that fails to apply stays."""
    for path in sorted(folder.glob("[0-9]*")):
        yield jsonform.load(JournalEntry, json.loads(path.read_bytes()))
        path.unlink()


def apply(
    store: CheckpointStore, run: Run, entries: Iterable[JournalEntry], *, may_prune: bool = True
) -> Iterator[str]:
    """Yields lines for the log. Pruning may take minutes, so it comes last."""
    prune_wanted = False
    for entry in entries:
        ledger = before = store.ledger()
        match entry.kind:
            case "saving":
                store.write(Save(step=entry.step))
                (store.at(entry.step).path / SUMS_FILE).unlink(missing_ok=True)  # of an earlier save of that step
            case "losses":
                if save := store.save(entry.step):
                    store.write(replace(save, history=entry.history, regime=ledger.regime))
                ledger = rollbacks.without_past_trouble(ledger, run, entry.history)
            case "spike" if entry.spike and all(entry.spike.level > each.level for each in ledger.spikes):
                ledger = replace(ledger, spikes=(*ledger.spikes, entry.spike))
            case "saved":
                if flaw := pruning.seal(store, store.at(entry.step), run):
                    yield f"warning: the save of step {entry.step} is not a usable checkpoint: {flaw}"
                elif not ledger.blocking:
                    ledger = replace(ledger, cut_saves=0)
            case "prune":
                prune_wanted = may_prune
            case "loaded":
                ledger = replace(ledger, unreadable=())
            case "parent" if not any(each.sizes for each in store.saves()):
                lineage.record(store, run, ledger, 0, entry.text)
            case "unreadable" if len(ledger.unreadable) < MAX_UNREADABLE:
                ledger = replace(ledger, unreadable=(*ledger.unreadable, entry.step))
            case "cut_off":
                ledger = replace(ledger, cut_saves=ledger.cut_saves + 1)
            case "scoring":
                ledger = replace(ledger, cut_scorings=ledger.cut_scorings + 1)
            case "scored":
                ledger = replace(ledger, cut_scorings=0)
            case "validating" | "validated":
                ledger = replace(
                    ledger, cut_validations=ledger.cut_validations + 1 if entry.kind == "validating" else 0
                )
            case "trying_rows" | "tried_rows":
                begun = entry.kind == "trying_rows"
                cut = ledger.cut_validations + (1 if begun else -1)
                ledger = replace(ledger, narrow_rows_fail=begun, cut_validations=cut)
            case "reproduced":
                if save := store.save(entry.step):
                    store.write(replace(save, loss_reproduced=True))
            case "rejected":
                store.write(replace(ledger, rejected=True))  # first, as the move takes a while
                yield from resume.reject(store, entry.step, entry.text)
            case "incident":
                yield entry.text
            case "pace":
                ledger = replace(ledger, step_s=entry.seconds)
            case "suspect" if entry.rollback:
                ledger = rollbacks.with_rollback(ledger, run, entry.rollback)
        if ledger != before:
            store.write(ledger)
        if entry.kind in ("saved", "reproduced"):
            holding.settle(store, run)
    if prune_wanted:
        yield from pruning.prune(store, run)
