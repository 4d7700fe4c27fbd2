"""The numbered records of each kind of file, one at a time."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pilothouse_pod.data.files import DataError, File, Piece

MAX_LINE_BYTES = 64 * 2**20
LONG_TEXT_BYTES = 2**16  # a text file is one document, and past this it is cut at a blank line
_LONGEST_TEXT_BYTES = 2**20  # and past this at any line
BLANK = codecs.BOM_UTF8 + b" \t\r\n"
_NOT_TEXT = {
    (b"\x1f\x8b",): "is compressed; end its name with .gz",
    (b"\x28\xb5\x2f\xfd",): "is compressed; end its name with .zst",
    (b"\xfd7zXZ",): "is compressed; end its name with .xz",
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): "is compressed; end its name with .bz2",
    (b"PK\x03\x04",): "is a zip file or a workbook; unpack it, or save it as CSV",
    (b"PAR1\x15",): "is Parquet; end its name with .parquet",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "is UTF-16; save it as UTF-8",
}
_SPACE = re.compile(r"[ \t\r\n]*")

Numbered = Iterator[tuple[int, Any]]


class BadRecord(ValueError):
    """What is wrong with one record."""


def unit_of(file: File) -> str:
    """What the numbers of a file's records count. It refuses a file whose first bytes contradict its name."""
    if file.kind in ("parquet", "arrow"):
        return "row"
    with file.open() as stream:
        head = stream.read(4096)
    for marks, what in _NOT_TEXT.items():
        if head.startswith(marks):
            raise DataError(f"{file.path} {what}")
    if b"\0" in head[:64]:
        raise DataError(f"{file.path} is UTF-16 or binary; save it as UTF-8")
    if file.kind == "json" and head.lstrip(BLANK).startswith(b"["):
        return "record"
    return "record" if file.kind == "csv" else "line"


def place(piece: Piece, unit: str, number: int) -> str:
    """In a piece from the middle of a file, lines count from the piece's start; see `records.by_line`."""
    offset = f" after byte {piece.start}" if piece.start and unit == "line" else ""
    return f"{piece.file.path}, {unit} {number}{offset}"


def lines(piece: Piece) -> Numbered:
    file = piece.file
    with file.open() as stream:
        position = piece.start
        if position:
            stream.seek(position - 1)
            position += len(stream.readline(MAX_LINE_BYTES + 1)) - 1
        end = None if file.codec else piece.end
        for number in itertools.count(1):
            line = stream.readline(MAX_LINE_BYTES + 1)
            if not line or (end is not None and position >= end):
                return
            if len(line) > MAX_LINE_BYTES:
                raise _too_long(place(piece, "line", number))
            position += len(line)
            yield number, line


def _too_long(where: str) -> DataError:
    return DataError(f"{where}, is longer than the limit of {MAX_LINE_BYTES / 2**20:g} MiB; split it")


def documents(piece: Piece) -> Numbered:
    """Of a text file, each with the number of its first line."""
    first, text = 1, bytearray()
    for number, line in lines(piece):
        text += line
        if len(text) > (_LONGEST_TEXT_BYTES if line.strip() else LONG_TEXT_BYTES):
            yield first, bytes(text)
            first, text = number + 1, bytearray()
    if text:
        yield first, bytes(text)


def array_items(piece: Piece) -> Numbered:
    """Of a file that is one JSON array. It cannot be cut, so its first piece gets them all."""
    if piece.start:
        return
    decode = json.JSONDecoder().raw_decode
    with io.TextIOWrapper(piece.file.open(), "utf-8-sig") as stream:
        text, at, number = stream.read(2**20).lstrip(), 1, 1
        while True:
            at = _after_space(text, at)
            if text.startswith("]", at):
                break
            try:
                value, end = decode(text, at)
                end = _after_space(text, end)
                if not text.startswith((",", "]"), end):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
            except RecursionError:
                raise DataError(f"{place(piece, 'record', number)}, is nested too deeply; fix the file") from None
            except json.JSONDecodeError as error:  # or the record goes on past what has been read
                more = stream.read(max(2**20, len(text) - at)) if len(text) - at <= MAX_LINE_BYTES else ""
                if not more and error.pos - at >= MAX_LINE_BYTES:
                    raise _too_long(place(piece, "record", number)) from None
                if not more:
                    raise DataError(
                        f"{place(piece, 'record', number)}, is not JSON ({why_not_json(error)}); fix the file"
                    ) from None
                text, at = text[at:] + more, 0
                continue
            yield number, value
            at, number = end + text.startswith(",", end), number + 1
        if rest := (text[at + 1 :] + stream.read(2**20)).strip():
            raise DataError(
                f"{piece.file.path} has {rest[:20]!r} after its array; write one array, or one object a line"
            )


def _after_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def why_not_json(error: json.JSONDecodeError, column: str = "") -> str:
    found = error.doc[error.pos : error.pos + 20].rstrip()
    return f"{error.msg.removesuffix(' at')} at {column + repr(found) if found else 'its end'}"


def csv_rows(piece: Piece, columns: Sequence[str]) -> Numbered:
    """The header names the columns, in any case, and shows what parts them: a comma, tab or semicolon."""
    csv.field_size_limit(MAX_LINE_BYTES)
    path, number = piece.file.path, 0
    with io.TextIOWrapper(piece.file.open(), "utf-8-sig") as stream:
        head = next(filter(str.strip, iter(lambda: stream.readline(2**16), "")), "")
        usual = "\t" if ".tsv" in path.lower() else ","
        delimiter = max(usual + ",\t;", key=head.count)
        try:
            padded = f"{delimiter} " in head
            rows = csv.reader(
                itertools.chain([head], stream), delimiter=delimiter, skipinitialspace=padded, strict=True
            )
            names = [name.strip() for name in next(rows, [])]
            absent = {name.lower(): name for name in columns if name not in names}
            names = [absent.get(name.lower(), name) for name in names]
            if twice := [name for name in columns if names.count(name) > 1]:
                raise DataError(f"{path} has the column {twice[0]!r} twice; keep one")
            if names and not set(names) & set(columns):
                rule = f"its first line must name the columns, such as {columns[0]!r}"
                raise DataError(f"{path} begins with {head.strip():.80}, and {rule}")
            for number, row in enumerate(rows, 1):
                if not any(map(str.strip, row)):
                    continue
                if len(row) < len(names) or any(row[len(names) :]):
                    rule = f"put a text that has {delimiter!r} or a line break in double quotes"
                    yield number, BadRecord(f"has {len(row)} fields, and the header {len(names)}; {rule}")
                else:
                    yield number, dict(zip(names, row, strict=False))
        except csv.Error as error:
            rule = 'put each text that has a " in double quotes, and double that "'
            raise DataError(f"{place(piece, 'record', number + 1)}, is not CSV ({error}); {rule}") from None


def parquet_rows(piece: Piece, columns: Sequence[str]) -> Numbered:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(piece.file.path, buffer_size=2**20, pre_buffer=False) as table:
        first, last = (edge * table.num_row_groups // piece.file.size for edge in (piece.start, piece.end))
        before = sum(table.metadata.row_group(group).num_rows for group in range(first))
        wanted = [name for name in columns if name in table.schema_arrow.names] or None
        batches = table.iter_batches(256, range(first, last), wanted, use_threads=False) if first < last else ()
        yield from enumerate((_without_nulls(row) for batch in batches for row in batch.to_pylist()), before + 1)


def arrow_rows(piece: Piece, columns: Sequence[str]) -> Numbered:
    """`datasets` saves Arrow's stream format, and pandas its file format."""
    import pyarrow.ipc

    with pyarrow.OSFile(piece.file.path) as file:
        if file.read_at(6, 0) == b"ARROW1":
            file.seek(0)
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            batches = reader = pyarrow.ipc.open_stream(file)
        wanted = [name for name in columns if name in reader.schema.names] or reader.schema.names
        yield from enumerate((_without_nulls(row) for each in batches for row in each.select(wanted).to_pylist()), 1)


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """A field that any record has is null in all the others, and a chat template would write it out."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(each) for key, each in value.items() if each is not None}
        return [cleaned(each) for each in value] if isinstance(value, list) else value

    return {column: cleaned(value) for column, value in row.items()}
