"""Reading a file's records, and saying which are bad and where they are."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pilothouse_pod.data import formats
from pilothouse_pod.data.files import DataError, Piece
from pilothouse_pod.data.formats import BadRecord

T = TypeVar("T")
_RELATIVE_LINE = re.compile(r"(/.*?), line (\d+) after byte (\d+)")  # as `formats.place` writes it


class Reader:
    """`on_bad` gets where and why a record failed. Only `columns` are read, in a format that has columns."""

    def __init__(self, piece: Piece, on_bad: Callable[[str, str], None], columns: Sequence[str]) -> None:
        self._piece, self._on_bad, self._columns = piece, on_bad, columns
        self.lines = 0  # read so far, if the next piece of the file will count from its own start
        with piece.file.reading():
            self._unit = formats.unit_of(piece.file)

    def where(self, number: int) -> str:
        return formats.place(self._piece, self._unit, number)

    def records(self, convert: Callable[[Any], T]) -> Iterator[tuple[int, T]]:
        """Each record's number, and what `convert` makes of it. That gets a string from a text file, or else JSON."""
        found, parse = self._unparsed()
        with self._piece.file.reading():
            try:
                for number, value in found:
                    try:
                        record = convert(parse(value))
                    except BadRecord as error:
                        self._on_bad(self.where(number), str(error))
                    except RecursionError:
                        self._on_bad(self.where(number), "is nested too deeply")
                    except UnicodeDecodeError as error:
                        line = number + error.object.count(b"\n", 0, error.start)
                        self._on_bad(self.where(line), "is not UTF-8 text; save the file as UTF-8")
                    except UnicodeEncodeError as error:
                        half = f"has {error.object[error.start]!a}, which is half of a surrogate pair"
                        self._on_bad(self.where(number), half)
                    else:
                        yield number, record
            except UnicodeDecodeError as error:
                near = error.object[max(0, error.start - 20) : error.start + 20]
                raise DataError(f"{self._piece.file.path} is not UTF-8 text, near {near!r}; save it as UTF-8") from None

    def _unparsed(self) -> tuple[formats.Numbered, Callable[[Any], Any]]:
        piece, kind = self._piece, self._piece.file.kind
        if kind == "text":
            return formats.documents(piece), _decode
        if kind == "json":
            return (self._json_lines(), _parse) if self._unit == "line" else (formats.array_items(piece), _checked)
        rows = {"csv": formats.csv_rows, "parquet": formats.parquet_rows, "arrow": formats.arrow_rows}[str(kind)]
        return rows(piece, self._columns), _checked

    def _json_lines(self) -> formats.Numbered:
        for number, line in formats.lines(self._piece):
            self.lines = number
            if line.lstrip(formats.BLANK):
                yield number, line


def _decode(document: bytes) -> str:
    return document.decode().removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _checked(record: Any) -> Any:
    if isinstance(record, BadRecord):
        raise record
    return record


def from_line(text: str, lines_before: int) -> str:
    """Rewrites a place from `formats.place` as a line of the whole file."""
    return _RELATIVE_LINE.sub(lambda match: f"{match[1]}, line {int(match[2]) + lines_before}", text, 1)


def by_line(text: str) -> str:
    """Likewise, by counting the lines before its piece. The text stays as it is if the file cannot be read."""
    match = _RELATIVE_LINE.search(text)
    if match:
        with contextlib.suppress(OSError), open(match[1], "rb") as file:
            lines = 1  # the one that runs into the piece, or ends just before it
            while block := file.read(min(2**24, int(match[3]) - 1 - file.tell())):
                lines += block.count(b"\n")
            return from_line(text, lines)
    return text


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
        why = formats.why_not_json(error, f"column {error.pos + 1}, ")
    except ValueError as error:  # a number of thousands of digits
        why = f"{error!s:.60}"
    raise BadRecord(f"is not one JSON value ({why}); write one record a line")
