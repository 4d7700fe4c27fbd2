"""Log files as people save them, read as a stream of plain UTF-8 lines in bounded memory."""

import codecs
import contextlib
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from pilothouse.errors import InputError
from pilothouse_pod.logs.steps import without_colour

MAX_LINE_BYTES = 2**20  # the rest of a longer line is left out, with a warning
BLOCK_BYTES = 2**18
Warn = Callable[[str], object]

_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bzip2"}


def clean_chunks(blocks: Iterable[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    """`read_chunks` for bytes from anywhere, in blocks of at most MAX_LINE_BYTES. Each chunk ends with a newline."""
    head, rest = _peek(iter(blocks))
    if head.startswith(b"\x1f\x8b"):
        head, rest = _peek(_gunzip(rest, name, warn))
    return map(_plain, whole_lines(_as_utf8(head, rest, name), name, warn))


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


def _gunzip(blocks: Iterator[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    # The gzip module drops what it has unpacked in a read that meets the damage, and needs a file.
    unpacker = zlib.decompressobj(wbits=31)
    for block in blocks:
        while block:
            if unpacker.eof:  # `cat a.gz b.gz` is a valid file too
                unpacker = zlib.decompressobj(wbits=31)
            before = unpacker.copy()
            try:
                yield unpacker.decompress(block, BLOCK_BYTES)
            except zlib.error:
                with contextlib.suppress(zlib.error):
                    yield from (before.decompress(block[at : at + 1]) for at in range(len(block)))
                warn(f"{name} is a damaged gzip file; only the part before the damage was read")
                return
            block = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
    with contextlib.suppress(zlib.error):
        yield unpacker.flush()
    if not unpacker.eof:
        warn(f"{name} is a gzip file that was cut short; only its first part was read")


def _as_utf8(head: bytes, blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    kind = next((kind for mark, kind in _ARCHIVES.items() if head.startswith(mark)), None)
    if kind or head[257:262] == b"ustar":
        raise InputError(f"{name} is a {kind or 'tar'} archive; unpack it first (only gzip is read as it is)")
    if encoding := _wide_encoding(head):
        return (text.encode() for text in codecs.iterdecode(blocks, encoding, errors="replace"))
    # A log that was rotated under its writer starts with NULs, so those alone do not make a file binary.
    if len(re.findall(rb"[\x01-\x06\x0e-\x1a]", head)) > max(1, len(head) // 32):
        raise InputError(f"{name} is a binary file; give a text log, plain or gzipped")
    return chain([next(blocks).removeprefix(codecs.BOM_UTF8)], blocks)


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 3 and min(even, odd) <= len(head) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
