"""Opening a saved log, however it was saved, as a stream of plain UTF-8 lines in bounded memory."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import os
import re
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from pilothouse.clients.storage import is_bucket, open_storage
from pilothouse.errors import InputError
from pilothouse.logs import cloud
from pilothouse.logs.lines import BLOCK_BYTES, Warn, chunks_of

_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bzip2"}


def is_log_file(location: str) -> bool:
    """Whether this is standard input, or something local that is not a folder."""
    path = os.path.expanduser(location)
    return location == "-" or (os.path.exists(path) and not os.path.isdir(path))


def read_chunks(path: str | Path, warn: Warn) -> Iterator[bytes]:
    """Chunks of whole lines from a file, a gs:// object, or with "-" standard input.

    Gzip is unpacked, UTF-16 becomes UTF-8, CR and CRLF become LF, colour codes are dropped, and an export from Cloud
    Logging becomes its lines. Raises InputError if nothing can be read. If only a part can, `warn` gets the reason.
    """
    name = "standard input" if str(path) == "-" else str(path)
    try:
        with _open(str(path)) as file:
            text = _as_text(iter(lambda: file.read(BLOCK_BYTES), b""), name, warn)
            head, text = _peek(text, cloud.HEAD_BYTES)
            yield from chunks_of(cloud.as_plain_log(head, text, name, warn), name, warn)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def _open(path: str) -> Iterator[IO[bytes]]:
    if path == "-":
        yield sys.stdin.buffer
    elif is_bucket(path):
        folder, _, name = path.strip().rpartition("/")
        with tempfile.TemporaryFile() as copy:
            open_storage(folder).copy(name, copy)
            copy.seek(0)
            yield copy
    else:
        with open(os.path.expanduser(path), "rb") as file:
            if stat.S_ISCHR(os.fstat(file.fileno()).st_mode) and not file.isatty() and path != os.devnull:
                raise InputError(f"{path} is a device, which has no end; give a log file, or - for standard input")
            yield file


def _as_text(blocks: Iterator[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    """The blocks unpacked, and in UTF-8."""
    head, blocks = _peek(blocks)
    if head.startswith(b"\x1f\x8b"):
        head, blocks = _peek(_gunzip(blocks, name, warn))
    archive = _archive_kind(head)
    if archive:
        raise InputError(f"{name} is a {archive} archive; unpack it first (only gzip is read as it is)")
    if head.startswith(bytes(4)):  # a log that was truncated while it was being written begins with zero bytes
        head, blocks = _peek(_without_leading_zeros(blocks))
    texts = codecs.iterdecode(blocks, json.detect_encoding(head), errors="replace")
    head, blocks = _peek(text.encode() for text in texts)
    if _is_binary(head):
        raise InputError(f"{name} is a binary file; give a text log, plain or gzipped")
    return blocks


def _peek(blocks: Iterator[bytes], size: int = 1024) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, and an iterator that still gives all of the blocks."""
    taken, length = [], 0
    for block in blocks:
        taken.append(block)
        length += len(block)
        if length >= size:
            break
    return b"".join(taken)[:size], itertools.chain(taken, blocks)


def _archive_kind(head: bytes) -> str:
    for magic, kind in _ARCHIVES.items():
        if head.startswith(magic):
            return kind
    return "tar" if head[257:262] == b"ustar" else ""


def _is_binary(head: bytes) -> bool:
    """Whether it is full of control characters, or has hardly any ASCII, which every log has in its numbers."""
    control = len(re.findall(rb"[\x01-\x06\x0e-\x1a]", head))
    printable = len(re.findall(rb"[\n -~]", head))
    return control > max(1, len(head) // 32) or printable < len(head) // 256


def _without_leading_zeros(blocks: Iterator[bytes]) -> Iterator[bytes]:
    for block in blocks:
        text = block.lstrip(b"\0")
        if text:
            yield text
            break
    yield from blocks


class _Stream(io.RawIOBase):
    """Blocks as a file, which is what gzip reads."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._block.readinto(buffer)
        if count:
            return count
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)


def _gunzip(blocks: Iterator[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=io.BufferedReader(_Stream(blocks))) as file:
            # `read` would drop all that it had unpacked when it met the damage.
            yield from iter(lambda: file.read1(BLOCK_BYTES), b"")
    except EOFError:
        warn(f"{name} is a gzip file that was cut short; only its first part was read")
    except (gzip.BadGzipFile, zlib.error):
        warn(f"{name} is a damaged gzip file; only the part before the damage was read")
