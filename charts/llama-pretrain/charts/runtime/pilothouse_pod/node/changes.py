"""A change of settings by `helm upgrade`, which reaches running pods as a new allocation in their mount.

The run takes it only if it can go on from its checkpoints. So pod 0 keeps the allocation that it has accepted in the
checkpoint folder, and after a refused change every later attempt starts from that one.
"""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from pilothouse_pod.checkpoints import continuity, data_position, resume, resume_point
from pilothouse_pod.engines.stage_commands import data_folder, weights_folder
from pilothouse_pod.records import checkpoint_records, jsonform
from pilothouse_pod.records.accepted import ACCEPTED_FILE, Accepted
from pilothouse_pod.records.whole_file import write_whole
from pilothouse_pod.spec.allocation import Allocation, Known
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.resolve import resolve
from pilothouse_pod.spec.run import Run

POLL_S = 1.0


def mounted() -> Allocation:
    return jsonform.load(Allocation, json.loads(Path(os.environ["PILOTHOUSE_ALLOCATION_FILE"]).read_bytes()))


def in_force(asked: Allocation, release: str, *, may_change: bool) -> Allocation:
    """The allocation from which a pod that starts now resolves its run."""
    accepted = _read(asked.run, release)
    if not accepted or accepted.revision == asked.run.revision:
        return asked
    return asked if may_change and not _refusal(accepted, asked) else accepted.allocation


def accept(allocation: Allocation, release: str) -> None:
    before = _read(allocation.run, release)
    if allocation.run.revision and not (before and before.revision == allocation.run.revision):
        _write(Accepted(release=release, allocation=allocation))


def is_pending(run: Run, release: str) -> bool:
    """Whether this attempt is the first with these values, and there are earlier ones to go back to."""
    accepted = _read(run, release)
    return bool(accepted and accepted.revision != run.revision)


def tries_plugin(allocation: Allocation, release: str) -> bool:
    """Whether it has a new plugin, and nothing else that the run would record at its start and could not take back."""
    accepted = _read(allocation.run, release)
    if not accepted or allocation.plugin in ("", accepted.allocation.plugin):
        return False
    old, new = _resolved(accepted.allocation), _resolved(allocation)
    return settings(old) | {"plugin": new.plugin} == settings(new) and not continuity.is_rollback(old, new)


def refuse(run: Run, release: str, revision: str, why: str) -> None:
    if accepted := _read(run, release):
        _write(dataclasses.replace(accepted, refused=revision, refusal=why))


def watch(run: Run, release: str) -> Iterator[str]:
    """Without end: for each new revision, why it is refused, or an empty text."""
    seen = run.revision
    while True:
        with contextlib.suppress(OSError, ValueError):  # it is tried again
            asked = mounted()
            accepted = _read(run, release) if asked.run.revision != seen else None
            if accepted and asked.run.revision != run.revision:
                refusal = _refusal(accepted, asked)
                if refusal:
                    refuse(run, release, asked.run.revision, refusal)
                yield refusal
            seen = asked.run.revision
        time.sleep(POLL_S)


def _refusal(accepted: Accepted, asked: Allocation) -> str:
    if accepted.refused == asked.run.revision:
        return accepted.refusal
    before = accepted.allocation
    if fixed := sorted(key for key in before.fixed | asked.fixed if before.fixed.get(key) != asked.fixed.get(key)):
        return f"{', '.join(fixed)} cannot change in place"  # which only `helm upgrade` has checked
    old, new = _resolved(before), _resolved(asked)
    return ". Also, ".join(new.refusals or _obstacles(old, new))


def _resolved(allocation: Allocation) -> Run:
    run = resolve(allocation)
    known = Known() if run.refusals else data_position.known_of(run)
    return resolve(dataclasses.replace(allocation, known=known))


def _obstacles(old: Run, new: Run) -> Iterator[str]:
    store, wanted = resume_point.store_of(old), new.checkpoint
    reached = max((each.step for each in store.stored() if each.sound), default=0)
    if continuity.is_rollback(old, new) and store.ledger().unmet_request(wanted):
        reached = wanted.step
        yield from filter(None, [resume.no_such_step(store, wanted.step)])
    yield from continuity.obstacles_in_place(old, new, reached)
    if old.finetune.folder and any(folder(old) != folder(new) for folder in (weights_folder, data_folder)):
        yield "the weights or the data would have to be prepared again; use `pilothouse update`"


def _read(run: Run, release: str) -> Accepted | None:
    if not run.revision:
        return None
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        file = Path(run.checkpoint.folder, ACCEPTED_FILE)
        accepted = jsonform.load(Accepted, json.loads(file.read_bytes()))
        return accepted if accepted.release == release else None
    return None


def _write(accepted: Accepted) -> None:
    store = resume_point.store_of(accepted.allocation.run)
    store.own_folder(checkpoint_records.FOLDER)
    write_whole(store.folder / ACCEPTED_FILE, jsonform.dump(accepted))
