"""Which files a list of paths, folders and patterns stands for, and how they divide into parts."""

import errno
import glob
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pilothouse_pod.spec.run import Run

KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".txt", ".text"), "text"),
}
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}


class DataError(ValueError):
    """Data that no restart can mend."""


@dataclass(frozen=True)
class File:
    path: str
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: str) -> "File":
        found = os.stat(path)
        return cls(path, found.st_size, found.st_mtime_ns)

    @property
    def codec(self) -> str | None:
        return CODECS.get(os.path.splitext(self.path.lower())[1])

    @property
    def kind(self) -> str | None:
        name = self.path.lower()
        kind = KINDS.get(os.path.splitext(os.path.splitext(name)[0] if self.codec else name)[1])
        return None if kind == "parquet" and self.codec else kind


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | None
    files: tuple[File, ...]
    passed_over: tuple[str, ...]  # files of other kinds


@dataclass(frozen=True)
class Piece:
    """The records that begin within these bytes of a file."""

    file: File
    start: int
    end: int


def find_sources(run: Run) -> list[Source]:
    weights: Sequence[float | None] = [float(word) for word in run.data.own if not word.startswith("/")]
    names = [word for word in run.data.own if word.startswith("/")]
    if twice := [name for name in names if names.count(name) > 1]:
        raise DataError(f"training.data.{'raw' if run.data.raw else 'chat'} names {twice[0]} twice; list it once")
    return [_source(run, name, weight) for name, weight in zip(names, weights or [None] * len(names), strict=True)]


def _source(run: Run, name: str, weight: float | None) -> Source:
    matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
    if not matches:
        raise DataError(f"there is no {name}; correct the path")
    ours = tuple(prefix for prefix in _outputs(run) if not f"{name}/".startswith(prefix))
    try:
        files = [File.at(path) for path in sorted({path for match in matches for path in _below(match, ours)})]
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.ELOOP):
            raise  # the mount's fault
        raise DataError(f"cannot read {error.filename}: {error.strerror}; mend it, or leave it out") from None
    unread = (None,) if run.data.raw else (None, "text")
    if not (read := tuple(file for file in files if file.kind not in unread)):
        endings = ".jsonl, .json or .txt" if run.data.raw else ".jsonl or .json"
        raise DataError(
            f"{name} has no data that we read; name its files {endings}, each plain or with .gz or .zst, or .parquet"
        )
    return Source(name, weight, read, tuple(file.path for file in files if file.kind in unread))


def _outputs(run: Run) -> list[str]:
    """How the paths begin that runs write. They may lie among the data, and hold JSON, text and Parquet too."""
    folders = (run.finetune.folder, run.artifacts.folder, run.checkpoint.folder, run.export.folder)
    stages = [f"{run.finetune.folder.rstrip('/')}/{kind}/{run.engine}-" for kind in ("data", "weights")]
    return [*(f"{folder.rstrip('/')}/" for folder in (*folders, run.data.index_folder) if folder), *stages]


def _below(path: str, ours: tuple[str, ...]) -> Iterator[str]:
    if f"{path}/".startswith(ours):
        return
    if not os.path.isdir(path):
        yield path
        return
    for name in os.listdir(path):
        yield from () if name.startswith(".") else _below(os.path.join(path, name), ours)


def digest(files: Iterable[File], *more: object) -> str:
    """From sizes and times, since reading terabytes at each start would cost as much as preparing them."""
    listing = [(file.path, file.size, file.modified_ns) for file in files]
    return hashlib.sha256(json.dumps([listing, *more]).encode()).hexdigest()[:12]


def folder_digest(folder: str) -> str:
    """Of the files at the top of a model's folder. Empty for a Hub name."""
    if not (folder.startswith("/") and os.path.isdir(folder)):
        return ""
    return digest(File.at(entry.path) for entry in sorted(os.scandir(folder), key=lambda e: e.name) if entry.is_file())


def divide(files: Sequence[File], count: int) -> list[list[Piece]]:
    """Into at most `count` parts of about equal size. A compressed or text file cannot be entered in the middle."""
    size = -(-sum(file.size for file in files) // count) or 1
    parts: dict[int, list[Piece]] = {}
    before = 0
    for file in files:
        whole = file.codec or file.kind == "text"
        cuts = [0, *(() if whole else range(size - before % size, file.size, size))]
        for start, end in zip(cuts, [*cuts[1:], file.size], strict=True):
            parts.setdefault(min((before + start) // size, count - 1), []).append(Piece(file, start, end))
        before += file.size
    joined: list[list[Piece]] = []
    for pieces in parts.values():
        # Megatron holds out a share of each part's documents, which a scrap of a few would decide for them all.
        if joined and sum(piece.end - piece.start for piece in pieces) < size / 4:
            joined[-1] += pieces
        else:
            joined.append(pieces)
    return joined
