"""Exports from Cloud Logging, turned into what `kubectl logs --prefix --timestamps` would have printed."""

import csv
import functools
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import yaml

from pilothouse.errors import InputError
from pilothouse.logs.lines import BLOCK_BYTES, Warn, any_time

MAX_EXPORT_BYTES = 512 * 2**20  # entries come in any order, so all of them are held and sorted
HEAD_BYTES = 2**14  # enough to recognise an export
# POD/CONTAINER, as kubectl prints it. An export also knows the node, which follows an @.
POD_PREFIX = re.compile(rb"\[pod/([a-z0-9.-]{1,253})/(?:[a-z0-9-]{0,63}@([a-z0-9.-]{1,253})\])?")
_PAYLOAD = r"(?:textPayload|jsonPayload)"
_NOTES = r"((?:.{0,200}\n){0,5}?)"  # a few lines that someone may have put above the export
_JSON = re.compile(rf'{_NOTES}\s*(?:\[\s*)?\{{\s*"(?s:.*?)(?<="){_PAYLOAD}"\s*:')
_YAML = re.compile(rf"{_NOTES}(?:---\n)?insertId: (?s:.*?)\n{_PAYLOAD}:")
_CSV = re.compile(rf'(?i){_NOTES}(?:.*?[,;\t])?[" ]*(?:text[ _]?payload|json[ _]?payload[. _]message)[" ]*[,;\t\n]')
_NEXT_ENTRY = re.compile(r"[^\s,\[\]`]")
_MAX_YAML_NESTING = 100


class _Entry(NamedTuple):
    at: float
    prefix: str
    text: str


def as_plain_log(head: bytes, blocks: Iterator[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    """Converts the blocks if `head`, their first bytes, is that of an export. Any other text passes through."""
    start = _decoded(head)
    for form, parse in ((_JSON, _json), (_YAML, _yaml), (_CSV, _csv)):
        match = form.match(start)
        if match:
            without_notes = _read_all(blocks, name)[len(match[1]) :]
            return _blocks(_sorted_entries(parse(without_notes), name, warn))
    return blocks


def _sorted_entries(records: Iterator[Any], name: str, warn: Warn) -> list[_Entry]:
    entries = []
    try:
        for record in records:
            entry = _entry(record)
            if entry:
                entries.append(entry)
    except (ValueError, RecursionError, csv.Error, yaml.YAMLError) as error:
        if not entries:
            raise InputError(f"{name} is a damaged export from Cloud Logging; export it again as JSON") from error
        warn(f"{name} is an export that is cut short or damaged; only its first {len(entries):,} entries were read")
    if entries and entries[0].at > entries[-1].at:  # newest first, and so are entries that have the same time
        entries.reverse()
    entries.sort(key=lambda entry: entry.at)
    return entries


def _read_all(chunks: Iterable[bytes], name: str) -> str:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_EXPORT_BYTES:
            raise InputError(
                f"{name} is an export larger than the limit of {MAX_EXPORT_BYTES // 2**20} MiB; export fewer pods or "
                "hours, or the text alone: "
                "`gcloud logging read FILTER --order=asc --format='value(timestamp,textPayload)'`"
            )
    return _decoded(data)


def _decoded(data: bytes | bytearray) -> str:
    return re.sub("\r\n?", "\n", data.decode(errors="replace"))


def _json(text: str) -> Iterator[Any]:
    """An array, one entry a line, or several exports one after another."""
    decoder, at = json.JSONDecoder(), 0
    while start := _NEXT_ENTRY.search(text, at):
        entry, at = decoder.raw_decode(text, start.start())
        yield entry


def _yaml(text: str) -> Iterator[Any]:
    """What `gcloud logging read` prints by default. Every value stays text."""
    depth = 0
    for event in yaml.parse(text, yaml.CBaseLoader):  # libyaml's loader recurses in C
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > _MAX_YAML_NESTING:
            raise ValueError("nested too deeply")
    yield from yaml.load_all(text, yaml.CBaseLoader)


def _csv(text: str) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2**20))  # an entry may have 256 KiB
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header = [_column(name) for name in next(rows)]
    for row in rows:
        yield dict(zip(header, row, strict=False))


@functools.lru_cache(maxsize=64)
def _column(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _entry(record: Any) -> _Entry | None:
    text = (
        _field(record, "textPayload")
        or _field(record, "jsonPayload", "message")
        or _field(record, "jsonPayload", "msg")
    )
    container = _field(record, "resource", "labels", "container_name")
    if not text or container.startswith("gke-"):  # Google's sidecars log errors that they recover from
        return None
    pod = _field(record, "resource", "labels", "pod_name")
    node = _field(record, "labels", "compute.googleapis.com/resource_name")
    prefix = f"[pod/{pod}/{container}@{node}] " if node else f"[pod/{pod}/{container}] "
    if not re.fullmatch(r"\[pod/[a-z0-9.-]+/[a-z0-9.@-]*\] ", prefix):
        prefix = ""
    stamp = _field(record, "timestamp")
    at = any_time(stamp, 0)
    if at:
        prefix += _iso(stamp) + " "
    return _Entry(at or 0.0, prefix, text)


def _iso(stamp: str) -> str:
    return re.sub(r"[^\d:.TZ+-]", "", stamp.strip().replace(" ", "T", 1).replace(" UTC", "Z"))


def _field(record: Any, *path: str) -> str:
    """A field of a nested entry, or of a CSV row whose columns are named by their paths."""
    cell = record.get(_column("".join(path))) if isinstance(record, dict) else None
    if isinstance(cell, str):
        return cell
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record if isinstance(record, str) else ""


def _blocks(entries: Iterable[_Entry]) -> Iterator[bytes]:
    block = bytearray()
    for _, prefix, text in entries:
        for line in re.split(r"\r\n?|\n", text.rstrip("\r\n")):
            block += f"{prefix}{line}\n".encode(errors="replace")
        if len(block) > BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)
