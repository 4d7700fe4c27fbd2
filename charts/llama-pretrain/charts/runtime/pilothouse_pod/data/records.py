"""Streaming the records of a file. pyarrow decompresses, and reads Parquet."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from pilothouse_pod.data.files import DataError, Piece

T = TypeVar("T")
MAX_LINE_BYTES = 64 * 2**20
LONG_TEXT_BYTES = 2**16  # a text file is one document, and past this it is cut at a blank line
_LONGEST_TEXT_BYTES = 2**20  # and past this at any line
_BLANK = codecs.BOM_UTF8 + b" \t\r\n"
_NOT_TEXT = {
    (b"\x1f\x8b",): "is compressed; end its name with .gz",
    (b"\x28\xb5\x2f\xfd",): "is compressed; end its name with .zst",
    (b"PAR1\x15",): "is Parquet; end its name with .parquet",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "is UTF-16; save it as UTF-8",
}
_RELATIVE_LINE = re.compile(r"(/.*?), line (\d+) after byte (\d+)")  # as `where` writes it


class BadRecord(ValueError):
    """What is wrong with one record."""


def read(
    piece: Piece, convert: Callable[[Any], T], on_bad: Callable[[str, str], None], columns: Sequence[str] = ()
) -> Iterator[tuple[int, T]]:
    """Each record's number in the piece, and what `convert` makes of it. `on_bad` gets where and why one failed.

    A record of a text file is a string, and any other is what JSON or Parquet holds.
    """
    import pyarrow

    file = piece.file
    try:
        found: Iterator[tuple[int, Any]] = _rows(piece, columns) if file.kind == "parquet" else _lines(piece)
        if file.kind == "text":
            found = _documents(found)
        for number, value in found:
            try:
                if file.kind == "text":
                    value = value.decode().removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
                elif file.kind == "jsonl":
                    if not value.lstrip(_BLANK):
                        continue
                    value = _parse(value)
                else:
                    value = {column: _without_nulls(each) for column, each in value.items()}
                record = convert(value)
            except BadRecord as error:
                on_bad(where(piece, number), str(error))
            except RecursionError:
                on_bad(where(piece, number), "is nested too deeply")
            except UnicodeDecodeError as error:
                line = number + error.object.count(b"\n", 0, error.start)
                on_bad(where(piece, line), "is not UTF-8 text; save the file as UTF-8")
            except UnicodeEncodeError as error:
                on_bad(where(piece, number), f"has {error.object[error.start]!a}, which is half of a surrogate pair")
            else:
                yield number, record
    except DataError:
        raise
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        if getattr(error, "errno", None) and not isinstance(error, PermissionError):
            raise  # a failure of the mount, which a restart may fix
        raise DataError(f"{file.path} cannot be read as {file.codec or file.kind}: {error}; replace it") from None


def where(piece: Piece, number: int) -> str:
    """A record's place. In a piece from the middle of a file, lines count from the piece's start; see `by_line`."""
    if piece.file.kind == "parquet":
        return f"{piece.file.path}, row {number}"
    offset = f" after byte {piece.start}" if piece.start else ""
    return f"{piece.file.path}, line {number}{offset}"


def by_line(texts: Iterable[str]) -> list[str]:
    """Rewrites each place from `where` as a line of the whole file. This reads the files again, so call it once."""
    found = [(text, _RELATIVE_LINE.search(text)) for text in texts]
    lines_before = _lines_before({(match[1], int(match[3])) for _, match in found if match})
    rewritten = []
    for text, match in found:
        if match:
            path, line, start = match[1], int(match[2]), int(match[3])
            if (path, start) in lines_before:
                text = text.replace(match[0], f"{path}, line {line + lines_before[path, start]}", 1)
        rewritten.append(text)
    return rewritten


def _lines_before(starts: set[tuple[str, int]]) -> dict[tuple[str, int], int]:
    """For each path and byte offset, how many lines begin before it. Leaves out a file that cannot be read."""
    counts = {}
    for path, places in itertools.groupby(sorted(starts), lambda place: place[0]):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            lines = 1  # the one that runs into the piece, or ends just before it
            for _, start in places:
                while block := file.read(min(2**24, start - 1 - file.tell())):
                    lines += block.count(b"\n")
                counts[path, start] = lines
    return counts


def too_many_bad(which: str, allowed: int) -> DataError:
    return DataError(f"{which}. Fix it, or leave it out by raising training.data.maxBadRecords, which is {allowed}")


def text_of(record: Any, field: str) -> str:
    text = record.get(field) if isinstance(record, dict) else record
    if not isinstance(text, str):
        if isinstance(record, dict) and field not in record:
            raise BadRecord(f"has no {field!r}, only {', '.join(record):.100}; set training.data.textField")
        raise BadRecord(f"has no text in {field!r}")
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    return text


def _parse(line: bytes) -> Any:
    text = line.decode().removeprefix("\ufeff")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and text[: error.pos].endswith("\r"):
            raise BadRecord("ends in CR alone; save the file with LF or CRLF line endings") from None
        found = text[error.pos : error.pos + 20].rstrip()
        place = f"column {error.pos + 1}, {found!r}" if found else "its end"
        why = f"{error.msg.removesuffix(' at')} at {place}"
    except ValueError as error:  # a number of thousands of digits
        why = f"{error!s:.60}"
    raise BadRecord(f"is not one JSON value ({why}); write one record a line")


def _lines(piece: Piece) -> Iterator[tuple[int, bytes]]:
    import pyarrow

    file = piece.file
    with io.BufferedReader(pyarrow.input_stream(file.path, compression=file.codec), 2**20) as stream:
        head = stream.peek(64)[:64]
        for marks, what in _NOT_TEXT.items():
            if head.startswith(marks):
                raise DataError(f"{file.path} {what}")
        if b"\0" in head:
            raise DataError(f"{file.path} is UTF-16 or binary; save it as UTF-8")
        if file.kind == "jsonl" and head.lstrip(_BLANK).startswith(b"["):
            raise DataError(f"{file.path} is a JSON array; write one record a line, as `jq -c '.[]'` does")
        position = piece.start
        if position:
            stream.seek(position - 1)
            position += len(stream.readline(MAX_LINE_BYTES + 1)) - 1
        for number in itertools.count(1):
            line = stream.readline(MAX_LINE_BYTES + 1)
            if not line or (position >= piece.end and not file.codec):
                return
            if len(line) > MAX_LINE_BYTES:
                raise DataError(
                    f"{where(piece, number)}, is longer than the limit of {MAX_LINE_BYTES / 2**20:g} MiB; split it"
                )
            position += len(line)
            yield number, line


def _documents(lines: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    first, text = 1, bytearray()
    for number, line in lines:
        text += line
        if len(text) > (_LONGEST_TEXT_BYTES if line.strip() else LONG_TEXT_BYTES):
            yield first, bytes(text)
            first, text = number + 1, bytearray()
    if text:
        yield first, bytes(text)


def _rows(piece: Piece, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(piece.file.path, buffer_size=2**20, pre_buffer=False) as table:
        first, last = (edge * table.num_row_groups // piece.file.size for edge in (piece.start, piece.end))
        before = sum(table.metadata.row_group(group).num_rows for group in range(first))
        wanted = [name for name in columns if name in table.schema_arrow.names] or None
        batches = table.iter_batches(256, range(first, last), wanted) if first < last else ()
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), before + 1)


def _without_nulls(value: Any) -> Any:
    """In Parquet, a field that any record has is null in all the others, and a chat template would write it out."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
