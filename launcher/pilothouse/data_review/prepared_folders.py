"""The prepared data in a training.finetune.folder: which runs use each, and removing the rest."""

import json
import posixpath
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pilothouse.clients.programme_folder import ProgrammeFolder, open_folder
from pilothouse.clients.storage import PARALLEL, Storage, StorageError, StoredFile, is_bucket, open_storage
from pilothouse.data_review.pod_paths import PodPaths
from pilothouse.errors import InputError
from pilothouse_pod.records import jsonform, prepared
from pilothouse_pod.records.prepared import FileList, User

_WRITING_S = 86400  # an unfinished folder is taken for abandoned after this long


@dataclass(frozen=True, kw_only=True)
class PreparedFolder:
    folder: str  # SPEC/DIGEST
    bytes: int
    modified_at: float
    used_by: tuple[str, ...]  # runs, or why it is taken to be in use


def open_data(location: str, *, to_remove: bool = False) -> Storage:
    """`location` is a training.finetune.folder, or a run's folder. A phase or a branch shares that of another."""
    scope = "read_write" if to_remove else "read_only"
    storage = open_storage(location, scope)
    for name in ("data", "prepared/data", "finetune/data"):
        if any(map(_is_spec, storage.children(name)[0])):
            return storage.under(name)
    found = open_folder(storage, only_first_pods=True)
    for folder in [each.folder for each in found.phases.values()] if isinstance(found, ProgrammeFolder) else [found]:
        start = folder.first_start(reversed(folder.starts))
        if start and start.run.data.own:
            shared, name = PodPaths(start.run, folder.storage).locate(f"{start.run.finetune.folder}/data")
            return open_storage(shared.url(name), scope)
    raise InputError(f"{storage.location} holds no prepared data; give a run's folder, or its training.finetune.folder")


def _is_spec(path: str) -> bool:
    return any(kind in posixpath.basename(path) for kind in ("-raw-", "-chat-seq"))


def list_prepared(data: Storage, now: float) -> list[PreparedFolder]:
    everything = data.walk()
    folders: dict[str, list[StoredFile]] = defaultdict(list)
    for file in everything:
        spec, *rest = file.path.split("/")
        if _is_spec(spec) and len(rest) > 1:
            folders[f"{spec}/{rest[0]}"].append(file)
    paths = {file.path for file in everything}
    newest = {name: max(file.modified_at for file in files) for name, files in folders.items()}
    users: dict[str, set[str]] = defaultdict(set)
    for path in (each for each in paths if each.startswith(f"{prepared.USERS}/") and each.endswith(".json")):
        user = _load(User, data, path)
        for folder in user.folders if _may_exist(user, data) else ():
            users["/".join(folder.split("/")[-2:])].add(user.name)
    complete = {name for name in folders if f"{name}/{prepared.RECORD}" in paths}
    writing = [name for name in folders if name not in complete and now - newest[name] < _WRITING_S]
    for name in folders:
        if name in complete and f"{name}/{prepared.FILES}" not in paths:
            users[name].add("unknown, as an earlier release prepared it")
        elif writing and not users[name]:  # which may be taking over parts of any other
            users[name].add(f"perhaps the stage that is writing {writing[0]}")
    for name in [each for each in folders if users[each] and f"{each}/{prepared.FILES}" in paths]:
        files = _load(FileList, data, f"{name}/{prepared.FILES}").files
        for part in {piece.training.part for file in files for piece in file.pieces}:
            users[posixpath.dirname(posixpath.normpath(f"{name}/{part}"))] |= users[name]
    return [
        PreparedFolder(
            folder=name,
            bytes=sum(each.size for each in files),
            modified_at=newest[name],
            used_by=tuple(sorted(users[name])),
        )
        for name, files in sorted(folders.items())
    ]


def _load(kind: type[jsonform.T], data: Storage, path: str) -> jsonform.T:
    try:
        return jsonform.load(kind, json.loads(data.read(path)))
    except ValueError as error:
        raise StorageError(f"{data.url(path)} is damaged ({error}), so what is in use is unclear; remove it") from None


def _may_exist(user: User, data: Storage) -> bool:
    """Whether the run's artifact folder is still there, or cannot be looked for from here."""
    if is_bucket(user.artifacts):
        try:
            return not data.remote or any(open_storage(user.artifacts).children())
        except (StorageError, InputError):
            return True
    sees_as_the_pods = not data.remote and all(posixpath.isdir(posixpath.dirname(each)) for each in user.folders)
    return not (user.artifacts and sees_as_the_pods) or posixpath.isdir(user.artifacts)


def remove(data: Storage, folders: list[PreparedFolder]) -> None:
    """Their records go first, so that no stage takes what is left of one for whole."""
    files = [file.path for each in folders for file in data.walk(each.folder)]
    records = {path for path in files if path.endswith(".json")}
    with ThreadPoolExecutor(PARALLEL) as pool:
        for paths in (records, set(files) - records):
            list(pool.map(data.delete, paths))
