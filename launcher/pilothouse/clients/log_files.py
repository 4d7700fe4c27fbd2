"""Log files as people save them, read as a stream of plain UTF-8 lines in bounded memory."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from pilothouse.errors import InputError
from pilothouse_pod.telemetry.steps import without_colour

MAX_LINE_BYTES = 2**20  # the rest of a longer line is left out, with a warning
BLOCK_BYTES = 2**18
Warn = Callable[[str], object]

_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bzip2"}


def clean_chunks(blocks: Iterable[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    """`read_chunks` for bytes from anywhere, in blocks of at most MAX_LINE_BYTES. Each chunk ends with a newline."""
    return clean_lines(text_blocks(blocks, name, warn), name, warn)


def clean_lines(blocks: Iterable[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    return map(_plain, whole_lines(blocks, name, warn))


def text_blocks(blocks: Iterable[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    """Unpacked, and in UTF-8."""
    head, rest = _peek(iter(blocks))
    if head.startswith(b"\x1f\x8b"):
        head, rest = _peek(_gunzip(rest, name, warn))
    kind = next((kind for mark, kind in _ARCHIVES.items() if head.startswith(mark)), None)
    if kind or head[257:262] == b"ustar":
        raise InputError(f"{name} is a {kind or 'tar'} archive; unpack it first (only gzip is read as it is)")
    if head.startswith(bytes(4)):  # the hole that a log begins with once it has been rotated under its writer
        head, rest = _peek(_after_hole(rest))
    texts = codecs.iterdecode(rest, json.detect_encoding(head), errors="replace")
    head, rest = _peek(text.encode() for text in texts)
    if _is_binary(head):
        raise InputError(f"{name} is a binary file; give a text log, plain or gzipped")
    return rest


def whole_lines(blocks: Iterable[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    """Cut blocks again at line ends, which all become LF."""
    carry, after_cr, warned = b"", False, False
    for block in blocks:
        if not block:
            continue
        start, after_cr = after_cr and block.startswith(b"\n"), block.endswith(b"\r")
        block = block[start:]
        if b"\r" in block:  # a progress bar ends its lines with CR alone
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        first, end = block.find(b"\n"), block.rfind(b"\n") + 1
        carry += block[:first] if end else block
        if len(carry) > MAX_LINE_BYTES:
            carry = carry[:MAX_LINE_BYTES]
            if not warned:
                warn(f"{name} has a line longer than the limit of {MAX_LINE_BYTES:,} bytes; its rest is left out")
            warned = True
        if end:
            yield b"".join((carry, memoryview(block)[first:end]))
            carry = block[end:]
    if carry:
        yield carry + b"\n"


def _plain(chunk: bytes) -> bytes:
    # A log that was copied from a web page has no-break spaces.
    return without_colour(chunk.replace(b"\xc2\xa0", b" ") if b"\xc2" in chunk else chunk)


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    while len(head) < 1024 and (block := next(blocks, None)) is not None:
        head += block
    return head[:1024], chain([head], blocks)


def _is_binary(head: bytes) -> bool:
    """Full of control characters, or with hardly any ASCII, which every log has in its times and numbers."""
    control, plain = (len(re.findall(kind, head)) for kind in (rb"[\x01-\x06\x0e-\x1a]", rb"[\n -~]"))
    return control > max(1, len(head) // 32) or plain < len(head) // 256


def _after_hole(blocks: Iterator[bytes]) -> Iterator[bytes]:
    yield next(filter(None, (block.lstrip(b"\0") for block in blocks)), b"")
    yield from blocks


class _Stream(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block = filter(None, blocks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._block.readinto(buffer)):
            self._block = io.BytesIO(next(self._blocks, b""))
        return count or self._block.readinto(buffer)


def _gunzip(blocks: Iterator[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=io.BufferedReader(_Stream(blocks))) as file:
            # `read` would drop all that it had unpacked when it met the damage.
            yield from iter(lambda: file.read1(BLOCK_BYTES), b"")
    except EOFError:
        warn(f"{name} is a gzip file that was cut short; only its first part was read")
    except (gzip.BadGzipFile, zlib.error):
        warn(f"{name} is a damaged gzip file; only the part before the damage was read")
