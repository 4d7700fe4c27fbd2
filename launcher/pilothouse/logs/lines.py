"""Cutting a log into chunks of whole lines, finding a line in a chunk, and reading its time.

A time with no zone is taken as UTC, which is what containers use.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from pilothouse_pod.records.artifact_format import LINE_TIME
from pilothouse_pod.telemetry import failures
from pilothouse_pod.telemetry.steps import without_colour

MAX_LINE_BYTES = 2**20  # the rest of a longer line is left out
BLOCK_BYTES = 2**18
Warn = Callable[[str], object]


_FULL = r"(\d{4}-\d\d-\d\d[T _]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?)"
_LEADING = re.compile(r"(?:\[pod/\S+\] )?\[?" + _FULL)
_ANYWHERE = re.compile(_FULL)
_YEARLESS = re.compile(r"\b[IWEF](\d\d?)(\d\d) (\d\d:\d\d:\d\d(?:\.\d{1,9})?)")  # torch's own loggers
_REACH = 200
_STAMP = re.compile(rf'.{{0,{_REACH}}}?(?:{_FULL}|"time_ms": (\d{{13}})\b)'.encode())
_EPOCH = datetime(1970, 1, 1)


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


def leading_time(line: str) -> float | None:
    """The time that a log collector put before the line."""
    match = _LEADING.match(line)
    return _parse(match[1]) if match else None


def stored_time(chunk: bytes, offset: int) -> float | None:
    """The `leading_time` of the line at an offset. It is quick for a pod's stored log, where every step needs it."""
    stamp = LINE_TIME.match(chunk, chunk.rfind(b"\n", 0, offset) + 1)
    if not stamp:
        return leading_time(line_at(chunk, offset))
    try:
        return datetime.fromisoformat(stamp[0][:-1].decode()).timestamp()
    except ValueError:
        return None


def line_time(chunk: bytes, offset: int) -> float:
    """The full date and time near the start of the line at an offset, or MLPerf's. 0 if it has neither."""
    found = _STAMP.match(chunk, chunk.rfind(b"\n", 0, offset) + 1)
    if not found:
        return 0.0
    return (_parse(found[1].decode()) or 0.0) if found[1] else int(found[2]) / 1000


def without_time(line: str) -> str:
    match = _LEADING.match(line)
    return line[match.end() :].removeprefix("]") if match else line


def any_time(line: str, year: int) -> float | None:
    """The first time near the start of the line, whoever wrote it."""
    if match := _ANYWHERE.search(line, 0, _REACH):
        return _parse(match[1])
    match = _YEARLESS.search(line, 0, _REACH)
    return _parse(f"{year:04}-{match[1]:0>2}-{match[2]}T{match[3]}") if match else None


def _parse(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text)
        return moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()
    except (ValueError, OverflowError):
        return None
