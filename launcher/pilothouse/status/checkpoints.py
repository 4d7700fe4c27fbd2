"""A run's checkpoints, seen from the workstation."""

import contextlib
import json
import posixpath
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import PARALLEL, NotFoundError, Storage, StoredFile, open_storage
from pilothouse.errors import InputError
from pilothouse_pod.records import checkpoint_records, jsonform
from pilothouse_pod.records.artifact_format import timestamp
from pilothouse_pod.records.checkpoint_files import MEGATRON, NEMO, SET_ASIDE, Condition, Convention, examine
from pilothouse_pod.records.checkpoint_records import Save
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class ListedCheckpoint:
    step: int
    complete: bool  # the run can load it
    bytes: int
    location: str
    saved_at: str | None
    milestone: bool = False
    recorded: bool = False  # as the run's own, so that it may be pruned
    set_aside: bool = False
    note: str = ""


def folder_of(run: Run, artifacts: Storage | None = None) -> Storage:
    """`artifacts` is the run's folder, which may be a copy."""
    folder, inside = run.checkpoint.folder, run.artifacts.folder.rstrip("/") + "/"
    if not folder:
        raise InputError(f"{run.name} saves no checkpoints; training.mode=train turns that on")
    if run.artifacts.folder and folder.startswith(inside) and (artifacts or run.artifacts.url):
        return (artifacts or open_storage(run.artifacts.url)).under(folder.removeprefix(inside).strip("/"))
    if run.checkpoint.url or run.embedded:
        return open_storage(run.checkpoint.url or folder)
    raise InputError(f"{run.name} saves to {folder}, which is in no bucket; name that folder where it is mounted")


def find_folder(location: str) -> Storage:
    """Of a run folder, or a checkpoint folder itself."""
    folder = RunFolder.open(location)
    start = next(filter(None, map(folder.start, reversed(folder.starts))), None)
    return folder_of(start.run, folder.storage) if start else folder.storage


def list_checkpoints(storage: Storage, *, set_aside: bool = False) -> list[ListedCheckpoint]:
    """Oldest first."""
    folders, files = storage.children()
    names = {*folders, *(entry.path for entry in files)}

    def listed(name: str) -> ListedCheckpoint | None:
        kind = next((each for each in (MEGATRON, NEMO) if each.step_of(name) is not None), None)
        return _in_use(storage, name, kind, bool(kind.unfinished) and name + kind.unfinished in names) if kind else None

    with ThreadPoolExecutor(PARALLEL) as pool:
        found = list(pool.map(listed, folders))
        found += pool.map(lambda path: _aside(storage, path), storage.children(SET_ASIDE)[0] if set_aside else ())
    return sorted(filter(None, found), key=lambda each: (each.step, each.set_aside))


def _in_use(storage: Storage, name: str, convention: Convention, marked_unfinished: bool) -> ListedCheckpoint:
    entries, step, save = storage.walk(name), convention.step_of(name) or 0, None
    sizes = {entry.path.removeprefix(f"{name}/"): entry.size for entry in entries}
    with contextlib.suppress(NotFoundError, ValueError, RecursionError):
        save = jsonform.load(
            Save, json.loads(storage.read(f"{checkpoint_records.FOLDER}/{checkpoint_records.save_file(step)}"))
        )
    sealed = bool(save and save.sizes)
    condition, note = Condition.SOUND, ""
    if not (save and sealed and save.sizes.items() <= sizes.items()):  # which saves reading a large index
        try:
            condition, note = examine(convention, sizes, lambda file: storage.read(f"{name}/{file}"), marked_unfinished)
        except NotFoundError:
            condition, note = Condition.UNFINISHED, "it is being pruned"
    return ListedCheckpoint(
        step=step,
        complete=condition is Condition.SOUND,
        bytes=sum(sizes.values()),
        location=storage.url(name),
        saved_at=_newest(entries),
        milestone=bool(save and save.milestone),
        recorded=sealed,
        note=note,
    )


def _aside(storage: Storage, path: str) -> ListedCheckpoint | None:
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
