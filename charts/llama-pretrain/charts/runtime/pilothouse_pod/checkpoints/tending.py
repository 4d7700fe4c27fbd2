"""Acting on the journal: the records of this attempt's saves, and what the next attempt must do."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pilothouse_pod.checkpoints import pruning, rollbacks
from pilothouse_pod.checkpoints.journal import Entry
from pilothouse_pod.checkpoints.shelf import Shelf
from pilothouse_pod.formats.ledger import Save
from pilothouse_pod.formats.run import Run

MAX_UNREADABLE = 2  # in a row. More points at the reader, and not at the checkpoints


def catch_up(shelf: Shelf, run: Run, entries: Iterable[Entry], *, may_prune: bool = True) -> Iterator[str]:
    """Yields lines for the log. Pruning may take minutes, so it comes last."""
    prunes = False
    for entry in entries:
        ledger = before = shelf.ledger()
        match entry.kind:
            case "saving":
                shelf.write(Save(step=entry.step))
            case "calm" if save := shelf.save(entry.step):
                shelf.write(replace(save, calm=entry.calm))
            case "saved":
                if flaw := pruning.seal(shelf, shelf.at(entry.step), run):
                    yield f"warning: the save of step {entry.step} does not count, as {flaw}"
                elif not ledger.blocking:
                    ledger = replace(ledger, cut_saves=0)
            case "prune":
                prunes = may_prune
            case "loaded":
                ledger = replace(ledger, unreadable=())
            case "unreadable" if len(ledger.unreadable) < MAX_UNREADABLE:
                ledger = replace(ledger, unreadable=(*ledger.unreadable, entry.step))
            case "cut_off":
                ledger = replace(ledger, cut_saves=ledger.cut_saves + 1)
            case "pace":
                ledger = replace(ledger, step_s=entry.seconds)
            case "suspect" if entry.suspect:
                ledger = rollbacks.ordered(ledger, run, entry.suspect, entry.node)
        if ledger != before:
            shelf.write(ledger)
    if prunes:
        yield from pruning.prune(shelf, run)
