"""Streaming the records of a file. pyarrow decompresses, and reads Parquet."""

import codecs
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pilothouse_pod.inputs.files import DataError, Piece

T = TypeVar("T")
MAX_LINE_BYTES = 64 * 2**20
LONG_TEXT_BYTES = 2**16  # a text file is one document, and past this it is cut at a blank line
_LONGEST_TEXT_BYTES = 2**20  # and past this at any line
_BLANK = codecs.BOM_UTF8 + b" \t\r\n"


class BadRecord(ValueError):
    """What is wrong with one record."""


def read(
    piece: Piece, convert: Callable[[Any], T], bad: Callable[[str, str], None], columns: Sequence[str] = ()
) -> Iterator[tuple[int, T]]:
    """Each record's number in the piece, and what `convert` makes of it. `bad` hears where and why that failed.

    A record of a text file is a string, and any other is what JSON or Parquet holds.
    """
    import pyarrow

    file = piece.file
    try:
        found = _rows(piece, columns) if file.kind == "parquet" else _lines(piece)
        for number, value in _documents(found) if file.kind == "text" else found:
            try:
                if file.kind == "text":
                    value = value.decode("utf-8-sig").replace("\r\n", "\n")
                elif file.kind == "jsonl":
                    if not value[:64].strip(_BLANK) and not value.strip(_BLANK):
                        continue
                    value = _parse(value)
                record = convert(value)
            except BadRecord as error:
                bad(where(piece, number), str(error))
            except UnicodeError:
                bad(where(piece, number), "is not UTF-8 text; save the file as UTF-8")
            else:
                yield number, record
    except (OSError, pyarrow.ArrowException) as error:
        if getattr(error, "errno", None) and not isinstance(error, PermissionError):
            raise  # the mount's fault, and not the file's
        raise DataError(f"{file.path} cannot be read as {file.codec or file.kind}: {error}; replace it") from None


def where(piece: Piece, number: int, *, exactly: bool = True) -> str:
    """To be exact about a piece from the middle of a file, all that comes before it must be read."""
    path = piece.file.path
    if piece.file.kind == "parquet":
        return f"{path}, row {number}"
    if piece.start and not exactly:
        return f"{path}, line {number} after byte {piece.start}"
    return f"{path}, line {number + _lines_before(piece)}"


def text_of(record: Any, field: str) -> str:
    text = record if isinstance(record, str) else record.get(field) if isinstance(record, dict) else None
    if not isinstance(text, str):
        if isinstance(record, dict) and field not in record:
            raise BadRecord(f"has no {field!r}, only {', '.join(record):.100}; set training.data.textField")
        raise BadRecord(f"has no text in {field!r}")
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    return text


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except RecursionError:
        raise BadRecord("is nested too deeply") from None
    except UnicodeError:
        raise
    except ValueError as error:
        raise BadRecord(f"is not one JSON value ({getattr(error, 'msg', error)}); write one record a line") from None


def _lines(piece: Piece) -> Iterator[tuple[int, bytes]]:
    import pyarrow

    file = piece.file
    with io.BufferedReader(pyarrow.input_stream(file.path, compression=file.codec), 2**20) as stream:
        head = stream.peek(64)[:64]
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head:
            raise DataError(f"{file.path} is UTF-16 or binary; save it as UTF-8, or if compressed name it .gz or .zst")
        if file.kind == "jsonl" and head.lstrip(_BLANK).startswith(b"["):
            raise DataError(f"{file.path} is a JSON array; write one record a line, as `jq -c '.[]'` does")
        position = piece.start
        if position:
            stream.seek(position - 1)
            position += len(stream.readline(MAX_LINE_BYTES + 1)) - 1
        for number in itertools.count(1):
            if not (line := stream.readline(MAX_LINE_BYTES + 1)) or (position >= piece.end and not file.codec):
                return
            if len(line) > MAX_LINE_BYTES:
                raise DataError(f"{where(piece, number)}, is longer than the limit of 64 MiB; split it")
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


@functools.lru_cache(maxsize=4)
def _lines_before(piece: Piece) -> int:
    if not piece.start:
        return 0
    with open(piece.file.path, "rb") as file:
        sizes = (min(2**24, piece.start - 1 - done) for done in range(0, piece.start - 1, 2**24))
        return 1 + sum(file.read(size).count(b"\n") for size in sizes)
