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
    """A problem in the user's data, which no restart can fix."""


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
        if self.codec:
            name = os.path.splitext(name)[0]
        kind = KINDS.get(os.path.splitext(name)[1])
        return None if kind == "parquet" and self.codec else kind


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | None
    files: tuple[File, ...]
    ignored: tuple[str, ...]  # files of kinds that we do not read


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
    excluded = tuple(prefix for prefix in _output_prefixes(run) if not f"{name}/".startswith(prefix))
    try:
        paths = {path for match in matches for path in _files_below(match, excluded)}
        files = [File.at(path) for path in sorted(paths)]
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.ELOOP):
            raise  # a failure of the mount, which a restart may fix
        raise DataError(f"cannot read {error.filename}: {error.strerror}; fix it, or leave it out") from None
    unread = (None,) if run.data.raw else (None, "text")
    read = tuple(file for file in files if file.kind not in unread)
    if not read:
        endings = ".jsonl, .json or .txt" if run.data.raw else ".jsonl or .json"
        raise DataError(
            f"{name} has no data that we read; name its files {endings}, each plain or with .gz or .zst, or .parquet"
        )
    return Source(name, weight, read, tuple(file.path for file in files if file.kind in unread))


def _output_prefixes(run: Run) -> list[str]:
    """The prefixes of the paths that runs write. They may lie among the data, and hold JSON, text and Parquet too."""
    folders = (run.finetune.folder, run.artifacts.folder, run.checkpoint.folder, run.export.folder)
    stages = [f"{run.finetune.folder.rstrip('/')}/{kind}/{run.engine}-" for kind in ("data", "weights")]
    return [*(f"{folder.rstrip('/')}/" for folder in (*folders, run.data.index_folder) if folder), *stages]


def _files_below(path: str, excluded: tuple[str, ...]) -> Iterator[str]:
    if f"{path}/".startswith(excluded):
        return
    if not os.path.isdir(path):
        yield path
        return
    for name in os.listdir(path):
        if not name.startswith("."):
            yield from _files_below(os.path.join(path, name), excluded)


def digest(files: Iterable[File], *more: object) -> str:
    """Hashes sizes and times, since reading terabytes at each start would cost as much as preparing them."""
    listing = [(file.path, file.size, file.modified_ns) for file in files]
    return hashlib.sha256(json.dumps([listing, *more]).encode()).hexdigest()[:12]


def folder_digest(folder: str) -> str:
    """A digest of the files at the top of a model's folder. Empty for a Hub name."""
    if not (folder.startswith("/") and os.path.isdir(folder)):
        return ""
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    return digest(File.at(entry.path) for entry in entries if entry.is_file())


def divide(files: Sequence[File], count: int) -> list[list[Piece]]:
    """Divides the files into at most `count` parts of about equal size. A compressed or text file is never cut."""
    size = -(-sum(file.size for file in files) // count) or 1
    parts: dict[int, list[Piece]] = {}
    before = 0
    for file in files:
        cuts = [0]
        if not file.codec and file.kind != "text":
            cuts += range(size - before % size, file.size, size)
        for start, end in zip(cuts, [*cuts[1:], file.size], strict=True):
            index = min((before + start) // size, count - 1)
            parts.setdefault(index, []).append(Piece(file, start, end))
        before += file.size
    joined: list[list[Piece]] = []
    for pieces in parts.values():
        # Megatron holds out one share of every part's documents, and a tiny part would force that share up for all.
        if joined and sum(piece.end - piece.start for piece in pieces) < size / 4:
            joined[-1] += pieces
        else:
            joined.append(pieces)
    return joined
