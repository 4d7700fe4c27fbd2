"""Which files a list of paths, folders and patterns stands for, and how they divide into parts."""

import errno
import glob
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".txt", ".text"), "text"),
}
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_WHAT_IS_READ = ".jsonl, .json or .txt, each plain or with .gz or .zst, or .parquet"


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


def find_sources(words: Sequence[str], ours: Collection[str] = ()) -> list[Source]:
    """`words` are absolute paths, each after its weight or none. Nothing is taken from the folders in `ours`."""
    weights: Sequence[float | None] = [float(word) for word in words if not word.startswith("/")]
    names = [word for word in words if word.startswith("/")]
    return [_source(name, weight, ours) for name, weight in zip(names, weights or [None] * len(names), strict=True)]


def _source(name: str, weight: float | None, ours: Collection[str]) -> Source:
    matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
    if not matches:
        raise DataError(f"there is no {name}; correct the path")
    try:
        files = [File.at(path) for path in sorted({path for match in matches for path in _below(match, ours)})]
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.ELOOP):
            raise  # the mount's fault
        raise DataError(f"cannot read {error.filename}: {error.strerror}; mend it, or leave it out") from None
    if not any(file.kind for file in files):
        raise DataError(f"{name} has no data that we read; name its files {_WHAT_IS_READ}")
    others = tuple(file.path for file in files if not file.kind)
    return Source(name, weight, tuple(file for file in files if file.kind), others)


def _below(path: str, ours: Collection[str]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif path.rstrip("/") not in ours:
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
    return list(parts.values())
