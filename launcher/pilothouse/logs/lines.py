"""Cutting a log into chunks of whole lines, and finding a line in a chunk."""

from collections.abc import Callable, Iterable, Iterator

from pilothouse_pod.telemetry import failures
from pilothouse_pod.telemetry.steps import without_colour

MAX_LINE_BYTES = 2**20  # the rest of a longer line is left out
BLOCK_BYTES = 2**18
Warn = Callable[[str], object]


def chunks_of(blocks: Iterable[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    """Cuts blocks of UTF-8 text again at line ends, which all become LF. Colour codes are dropped."""
    unfinished = b""
    after_cr = warned = False
    for block in filter(None, blocks):
        splits_crlf = after_cr and block.startswith(b"\n")
        after_cr = block.endswith(b"\r")
        if splits_crlf:
            block = block[1:]
        if b"\r" in block:  # a progress bar ends its lines with CR alone
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        first_end, last_end = block.find(b"\n"), block.rfind(b"\n") + 1
        unfinished += block[:first_end] if last_end else block
        if len(unfinished) > MAX_LINE_BYTES:
            unfinished = unfinished[:MAX_LINE_BYTES]
            if not warned:
                warn(f"{name} has a line longer than the limit of {MAX_LINE_BYTES:,} bytes; its rest is left out")
            warned = True
        if last_end:
            yield _plain(b"".join((unfinished, memoryview(block)[first_end:last_end])))
            unfinished = block[last_end:]
    if unfinished:
        yield _plain(unfinished + b"\n")


def line_start(chunk: bytes, offset: int) -> int:
    return chunk.rfind(b"\n", 0, offset) + 1


def rest_of_line(chunk: bytes, offset: int) -> str:
    """The text from an offset to the end of its line, but no more than the failure scanner would read."""
    limit = offset + failures.MAX_LINE_BYTES
    end = chunk.find(b"\n", offset, limit)
    return chunk[offset : end if end >= 0 else limit].decode(errors="replace")


def line_at(chunk: bytes, offset: int) -> str:
    return rest_of_line(chunk, line_start(chunk, offset))


def _plain(chunk: bytes) -> bytes:
    if b"\xc2" in chunk:  # a log that was copied from a web page has no-break spaces
        chunk = chunk.replace(b"\xc2\xa0", b" ")
    return without_colour(chunk)
