"""Diagnosing logs that any launcher wrote: one file, or a folder or gs:// prefix of them."""

import itertools
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from pilothouse.clients.log_files import Warn
from pilothouse.clients.storage import PARALLEL, Storage
from pilothouse.errors import InputError, PilothouseError
from pilothouse.logs.cloud import POD_PREFIX
from pilothouse.logs.sources import read_chunks
from pilothouse.status.diagnosis.blame import judge
from pilothouse.status.diagnosis.pod_logs import Log, LogReader
from pilothouse.status.diagnosis.result import Diagnosis, in_natural_order

MAX_LOGS = 10_000
MAX_FOLDERS = 5_000
MAX_DEPTH = 6
_NOT_A_LOG = re.compile(
    r"\.(?:py[ci]?|sh|md|ya?ml|toml|html|png|svg|pt|pth|ckpt|distcp|safetensors|bin|idx|npy|pkl|pickle|nsys-rep|sqlite|so)$"
    r"|(?:^|/)(?:\.|events\.out\.)",
    re.IGNORECASE,
)
_NO_LOGS_INSIDE = re.compile(r"(?:^|/)(?:\.[^/]*|iter_\d+|__pycache__|__MACOSX|node_modules)$")
_POD_NAME = re.compile(r"[a-z0-9][a-z0-9-]*-\d+-\d+-[a-z0-9]{5}\b")


def diagnose_file(path: str) -> Diagnosis:
    notes: list[str] = []
    logs = _read_file(path, notes.append)
    if not logs:
        raise InputError(f"{path} is empty; give a log that holds the run's output")
    return judge(logs).noting(*notes)


def diagnose_files(storage: Storage, paths: list[str]) -> Diagnosis:
    notes: list[str] = []

    def read(path: str) -> list[Log]:
        try:
            return _read_file(storage.url(path), notes.append)
        except PilothouseError as error:
            notes.append(f"left out: {error}")
            return []

    with ThreadPoolExecutor(PARALLEL if storage.remote else 1) as pool:
        logs = [log for found in pool.map(read, paths) for log in found]
    if not logs:
        reason = f" ({min(notes)})" if notes else ""
        raise InputError(
            f"{storage.location} holds no readable log{reason}; give a run folder or a folder of text logs"
        )
    return judge(logs).noting(*sorted(notes))


def find_logs(storage: Storage) -> tuple[list[str], list[str]]:
    """The files that may be logs, and the folders that may be runs of ours."""
    files, runs, pending, visited = [], [], [""], 0
    while pending:
        folder = pending.pop()
        folders, entries = storage.children(folder)
        if folder and f"{folder}/pods" in folders and _is_run(storage, folder):
            runs.append(folder)
            continue
        files += [entry.path for entry in entries if entry.size and not _NOT_A_LOG.search(entry.path)]
        inner = [name for name in folders if not _NO_LOGS_INSIDE.search(name)]
        pending += inner
        visited += len(inner)
        if len(files) > MAX_LOGS or visited > MAX_FOLDERS or any(name.count("/") >= MAX_DEPTH for name in inner):
            raise InputError(
                f"{storage.location} passes the limit of {MAX_LOGS:,} files in {MAX_FOLDERS:,} folders, "
                f"{MAX_DEPTH} deep; give the folder of one run's logs"
            )
    return sorted(files, key=in_natural_order), sorted(runs)


def _is_run(storage: Storage, folder: str) -> bool:
    return any(re.search(r"/[a-z]+-\d{4,}$", name) for name in storage.children(f"{folder}/pods")[0])


def logs_in(chunks: Iterable[bytes], path: str) -> list[Log]:
    """One log, or one for each pod that `kubectl logs --prefix` or an export names."""
    readers: dict[str, LogReader] = {}
    line = 1
    for chunk in chunks:
        for (pod, node), lines in _by_pod(chunk):
            if pod not in readers:
                if len(readers) == MAX_LOGS:
                    raise InputError(f"{path} names more pods than the limit of {MAX_LOGS:,}; keep one run's lines")
                named = _POD_NAME.findall(path) or [""]
                log = Log(source=pod or path, pod=pod or named[-1], node=node, files=[(0, path)], numbered=not node)
                readers[pod] = LogReader(log)
            readers[pod].feed(lines, line)
            line += lines.count(b"\n")
    return [log for reader in readers.values() if (log := reader.close()).last_line]


def _read_file(path: str, warn: Warn) -> list[Log]:
    return logs_in(read_chunks(path, warn), path)


def _by_pod(chunk: bytes) -> Iterator[tuple[tuple[str, str], bytes]]:
    if b"[pod/" not in chunk:
        yield ("", ""), chunk
        return
    for pod, lines in itertools.groupby(chunk.splitlines(keepends=True), _pod_of):
        yield pod, b"".join(lines)


def _pod_of(line: bytes) -> tuple[str, str]:
    """With its node, if the line has it."""
    match = POD_PREFIX.match(line)
    return (match[1].decode(), (match[2] or b"").decode()) if match else ("", "")
