"""Finding and listing a run's checkpoints, in a bucket or a local folder."""

import collections
import contextlib
import json
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import xxhash

from pilothouse.clients.checkpoint_records import StoredRecords
from pilothouse.clients.programme_folder import PHASES, ProgrammeFolder, open_folder
from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import PARALLEL, NotFoundError, Storage, StoredFile, open_storage
from pilothouse.errors import InputError, PilothouseError
from pilothouse_pod.records import checkpoint_records, jsonform
from pilothouse_pod.records.artifact_format import timestamp
from pilothouse_pod.records.checkpoint_files import (
    MEGATRON,
    METADATA,
    NEMO,
    SET_ASIDE,
    SUMS_FILE,
    Condition,
    Convention,
    Item,
    examine,
    items_in,
)
from pilothouse_pod.records.checkpoint_records import Save
from pilothouse_pod.records.holds import Hold, holds_in
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class ListedCheckpoint:
    step: int
    complete: bool  # the run can load it
    bytes: int
    location: str
    saved_at: str | None
    milestone: bool = False
    recorded: bool = False  # the run has recorded that it saved this one, and so may prune it
    verified: bool = False  # it has checksums, and whatever has been read of it agrees with them
    loss_reproduced: bool = False  # a resume from it gave back the trainer's loss
    damaged: bool | None = None  # None unless its files were read
    set_aside: bool = False
    held_for: tuple[str, ...] = ()  # the runs that start from it, and for which it is not pruned
    held_until: str | None = None  # when the last of those holds lapses, unless its run renews it
    note: str = ""


def folder_of(run: Run, artifacts: Storage | None = None) -> Storage:
    """The run's checkpoint folder. `artifacts` is the run's artifact folder or a copy of it, if one is open."""
    folder, inside = run.checkpoint.folder, run.artifacts.folder.rstrip("/") + "/"
    if not folder:
        raise InputError(f"{run.name} saves no checkpoints; training.mode=train turns that on")
    if run.artifacts.folder and folder.startswith(inside) and (artifacts or run.artifacts.url):
        return (artifacts or open_storage(run.artifacts.url)).under(folder.removeprefix(inside).strip("/"))
    if run.checkpoint.url or run.embedded:
        return open_storage(run.checkpoint.url or folder)
    raise InputError(f"{run.name} saves to {folder}, which is in no bucket; name that folder where it is mounted")


def find_folder(location: str) -> Storage:
    """The checkpoint folder of the run in `location`. Any other folder is taken to be a checkpoint folder."""
    folder = RunFolder.open(location, only_first_pods=True)
    start = folder.first_start(reversed(folder.starts))
    return folder_of(start.run, folder.storage) if start else folder.storage


def find_folders(location: str) -> dict[str, Storage]:
    """For a programme, by phase. Otherwise `find_folder`'s, under the name ""."""
    storage = open_storage(location)
    found = open_folder(storage, only_first_pods=True) if storage.children(PHASES)[0] else None
    if not isinstance(found, ProgrammeFolder):
        return {"": find_folder(location)}
    return {
        name: folder_of(each.newest.run, each.folder.storage) if each.newest else each.folder.storage
        for name, each in found.phases.items()
    }


def list_checkpoints(storage: Storage, *, set_aside: bool = False, verify: bool = False) -> list[ListedCheckpoint]:
    """Oldest first. `verify` reads every byte of those in use."""
    with ThreadPoolExecutor(PARALLEL) as pool:
        found: list[ListedCheckpoint | None] = list(
            pool.map(lambda each: _in_use(storage, each, verify), _saves(storage))
        )
        if set_aside:
            found += pool.map(lambda path: _set_aside(storage, path), storage.children(SET_ASIDE)[0])
    held = holds_in(StoredRecords(storage)) if any(found) else []
    rows = [_with_holds(each, [hold for hold in held if hold.step == each.step]) for each in found if each]
    return sorted(rows, key=lambda each: (each.step, each.set_aside))


def complete_steps(storage: Storage) -> list[int]:
    """This lists every file of every checkpoint. Where one step is enough, use `complete_step`."""
    return [each.step for each in list_checkpoints(storage) if each.complete]


def complete_step(storage: Storage, step: int | None = None) -> int | None:
    """That step if it has a complete checkpoint, or with none given the newest that has. It opens no older one."""
    saves = sorted((each for each in _saves(storage) if step in (None, each.step)), key=lambda each: -each.step)
    return next((each.step for each in saves if _in_use(storage, each, verify=False).complete), None)


class _SaveFolder(NamedTuple):
    step: int
    name: str
    convention: Convention
    marked_unfinished: bool


def _saves(storage: Storage) -> Iterator[_SaveFolder]:
    folders, files = storage.children()
    names = {*folders, *(entry.path for entry in files)}
    for name in folders:
        for convention in (MEGATRON, NEMO):
            if (step := convention.step_of(name)) is not None:
                marked_unfinished = bool(convention.unfinished) and name + convention.unfinished in names
                yield _SaveFolder(step, name, convention, marked_unfinished)
                break


def _with_holds(listed: ListedCheckpoint, holds: list[Hold]) -> ListedCheckpoint:
    if not holds:
        return listed
    until = timestamp(max(hold.lapses_at for hold in holds))
    return replace(listed, held_for=tuple(sorted(hold.run for hold in holds)), held_until=until)


def newest_save(run: Run) -> int | None:
    """The step of the newest checkpoint: 0 if there is none, and None if this machine cannot tell."""
    with contextlib.suppress(PilothouseError):
        if engine_of(run).checkpoints:
            return complete_step(folder_of(run)) or 0
    return None


def _in_use(storage: Storage, folder: _SaveFolder, verify: bool) -> ListedCheckpoint:
    step, name, convention, marked_unfinished = folder
    entries = storage.walk(name)
    sizes = {entry.path.removeprefix(f"{name}/"): entry.size for entry in entries}
    save = None
    with contextlib.suppress(NotFoundError, ValueError, RecursionError):
        record = storage.read(f"{checkpoint_records.FOLDER}/{checkpoint_records.save_file(step)}")
        save = jsonform.load(Save, json.loads(record))
    recorded = bool(save and save.sizes)
    condition, note = Condition.SOUND, ""
    # If every file has its recorded size, there is no need to read the checkpoint's large index.
    if verify or not (save and recorded and save.sizes.items() <= sizes.items()):
        try:
            condition, note = examine(convention, sizes, lambda file: storage.read(f"{name}/{file}"), marked_unfinished)
            if verify and condition is Condition.SOUND:
                note = _changed_shard(storage.under(name), convention, sizes)
                condition = Condition.DAMAGED if note else condition
        except NotFoundError:
            condition, note = Condition.UNFINISHED, "it is being pruned"
    return ListedCheckpoint(
        step=step,
        complete=condition is Condition.SOUND,
        bytes=sum(sizes.values()),
        location=storage.url(name),
        saved_at=_newest(entries),
        milestone=bool(save and save.milestone),
        recorded=recorded,
        verified=condition is Condition.SOUND and SUMS_FILE in sizes,
        loss_reproduced=bool(save and save.loss_reproduced),
        damaged=condition is Condition.DAMAGED if verify else None,
        note=note,
    )


def _changed_shard(checkpoint: Storage, convention: Convention, sizes: dict[str, int]) -> str:
    """What is wrong with the first shard that has an item which differs from its checksum. Empty if none has."""
    shards: dict[str, list[Item]] = collections.defaultdict(list)
    for item in sorted(items_in(checkpoint.read(convention.inner + METADATA))):
        if item.xxh3:
            shards[convention.inner + item.shard].append(item)

    def flaw(name: str) -> str:
        reader: Any = _ShardChecker(shards[name])
        checkpoint.copy(name, reader)
        last = shards[name][-1]
        changed = reader.changed or sizes[name] != last.offset + last.length
        return f"{name} has changed since it was saved" if changed else ""

    with ThreadPoolExecutor(PARALLEL) as pool:
        return next(filter(None, pool.map(flaw, shards)), "")


class _ShardChecker:
    """Takes a shard's bytes in order, in blocks of any size, and compares each item with its checksum."""

    def __init__(self, items: list[Item]) -> None:
        self.changed = False
        self._items, self._position, self._sum = collections.deque(items), 0, xxhash.xxh3_64()

    def write(self, block: bytes) -> int:
        start, self._position = self._position, self._position + len(block)
        while self._items:
            item = self._items[0]
            end = item.offset + item.length
            self._sum.update(memoryview(block)[max(item.offset - start, 0) : end - start])
            if end > self._position:
                break
            self.changed |= self._sum.hexdigest() != item.xxh3
            self._sum.reset()
            self._items.popleft()
        return len(block)


def _set_aside(storage: Storage, path: str) -> ListedCheckpoint | None:
    match posixpath.basename(path).split("-"):
        case ["step", step, why, *_] if step.isdecimal():
            entries = storage.walk(path)
            return ListedCheckpoint(
                step=int(step),
                complete=False,
                bytes=sum(entry.size for entry in entries),
                location=storage.url(path),
                saved_at=None,
                set_aside=True,
                note=why,
            )
    return None


def _newest(entries: list[StoredFile]) -> str | None:
    return timestamp(max(entry.modified_at for entry in entries)) if entries else None
