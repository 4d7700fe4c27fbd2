"""Copies the start of a few data files out of a bucket, in a form that can be read like the whole."""

import contextlib
import fnmatch
import itertools
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from pilothouse.clients.storage import Storage, StoredFile
from pilothouse.rehearsal.places import Unreachable
from pilothouse_pod.data.files import DataError, File

HEAD_BYTES = 2**22
_LARGEST_PARQUET_BYTES = 2**29  # its index is at its end, so it is copied whole


def copy_heads(storage: Storage, name: str, folder: Path, count: int) -> None:
    """`name` is a file, a folder or a pattern. The copies keep their paths, below `folder`."""
    readable = (each for each in _matches(storage, name) if _as_file(each).kind)
    found = list(itertools.islice(readable, count))
    if not found:
        raise DataError(f"{storage.url(name)} has no data that we read; correct the path")
    parquet = [each for each in found if _as_file(each).kind == "parquet"]
    if parquet:
        found = [min(parquet, key=lambda each: each.size)]
        if found[0].size > _LARGEST_PARQUET_BYTES:
            raise Unreachable(f"its Parquet files have {found[0].size / 1e9:.1f} GB or more, too much to download")
    for each in found:
        target, codec = folder / each.path, _as_file(each).codec
        target.parent.mkdir(parents=True, exist_ok=True)
        if parquet or each.size <= HEAD_BYTES:
            with target.open("wb") as file:
                storage.copy(each.path, file)
            continue
        head = storage.read(each.path, 0, HEAD_BYTES)
        if codec:
            target, head = target.with_suffix(""), _decompressed(head, codec)
        if b"\n" not in head:
            raise Unreachable(f"the first {HEAD_BYTES // 2**20} MiB of {storage.url(each.path)} hold no whole line")
        target.write_bytes(head[: head.rindex(b"\n") + 1])


def _as_file(stored: StoredFile) -> File:
    return File(stored.path, stored.size, 0)


def _matches(storage: Storage, name: str) -> Iterator[StoredFile]:
    """Lists one folder at a time, so that it can stop early in a bucket of millions of files."""
    patterns = [name.replace("**/", "*"), posixpath.join(name.replace("**/", "*"), "*")]
    fixed = re.split(r"[*?[]", name)[0]

    def below(folder: str) -> Iterator[StoredFile]:
        folders, files = storage.children(folder)
        for each in files:
            hidden = {"", ".", ".."} & set(each.path.split("/")) or posixpath.basename(each.path).startswith(".")
            if not hidden and any(fnmatch.fnmatchcase(each.path, pattern) for pattern in patterns):
                yield each
        for inner in folders:
            if inner.startswith(fixed) and not posixpath.basename(inner).startswith("."):
                yield from below(inner)

    return below(posixpath.dirname(fixed))


def _decompressed(head: bytes, codec: str) -> bytes:
    import pyarrow

    plain = bytearray()
    with contextlib.suppress(OSError, pyarrow.ArrowException):  # at the cut
        stream = pyarrow.CompressedInputStream(pyarrow.BufferReader(head), codec)
        while len(plain) < HEAD_BYTES and (block := stream.read(2**16)):
            plain += block
    return bytes(plain)
