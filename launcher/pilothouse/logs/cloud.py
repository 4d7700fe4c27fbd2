"""Exports from Cloud Logging, turned into what `kubectl logs --prefix --timestamps` would have printed."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import yaml

from pilothouse.clients.log_files import BLOCK_BYTES, Warn
from pilothouse.errors import InputError
from pilothouse.logs.times import any_time

MAX_EXPORT_BYTES = 512 * 2**20  # entries come in any order, so all of them are held and sorted
# POD/CONTAINER, and after an @ the node, which only an export tells.
POD_PREFIX = re.compile(rb"\[pod/([a-z0-9.-]{1,253})/(?:[a-z0-9-]{0,63}@([a-z0-9.-]{1,253})\])?")
_PAYLOAD = r"(?:textPayload|jsonPayload)"
_NOTES = r"((?:.{0,200}\n){0,5}?)"  # that someone put above it
_JSON = re.compile(rf'{_NOTES}\s*(?:\[\s*)?\{{\s*"(?s:.*?)(?<="){_PAYLOAD}"\s*:')
_YAML = re.compile(rf"{_NOTES}(?:---\n)?insertId: (?s:.*?)\n{_PAYLOAD}:")
_CSV = re.compile(rf'(?i){_NOTES}(?:.*?[,;\t])?[" ]*(?:text[ _]?payload|json[ _]?payload[. _]message)[" ]*[,;\t\n]')
_BETWEEN = re.compile(r"[\s,\[\]`]*")
_HEAD_BYTES = 2**14
_MAX_YAML_NESTING = 100


class _Entry(NamedTuple):
    at: float
    prefix: str
    text: str


def as_plain_log(blocks: Iterator[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    """Blocks of text in, and out. Anything but an export passes through."""
    first, size = list[bytes](), 0
    while size < _HEAD_BYTES and (block := next(blocks, None)) is not None:
        first.append(block)
        size += len(block)
    head = re.sub("\r\n?", "\n", b"".join(first)[:_HEAD_BYTES].decode(errors="replace"))
    rest = itertools.chain(first, blocks)
    forms = ((_JSON, _json), (_YAML, _yaml), (_CSV, _csv))
    read, notes = next(((read, found[1]) for form, read in forms if (found := form.match(head))), (None, ""))
    if read is None:
        return rest
    entries: list[_Entry] = []
    try:
        entries.extend(filter(None, map(_entry, read(_whole(rest, name)[len(notes) :]))))
    except (ValueError, RecursionError, csv.Error, yaml.YAMLError) as error:
        if not entries:
            raise InputError(f"{name} is a damaged export from Cloud Logging; export it again as JSON") from error
        warn(f"{name} is an export that is cut short or damaged; only its first {len(entries):,} entries were read")
    if entries and entries[0].at > entries[-1].at:  # newest first, also among those of one moment
        entries.reverse()
    entries.sort(key=lambda entry: entry.at)
    return _blocks(entries)


def _whole(chunks: Iterable[bytes], name: str) -> str:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_EXPORT_BYTES:
            raise InputError(
                f"{name} is an export larger than the limit of {MAX_EXPORT_BYTES // 2**20} MiB; export fewer pods or "
                "hours, or the text alone: "
                "`gcloud logging read FILTER --order=asc --format='value(timestamp,textPayload)'`"
            )
    return re.sub("\r\n?", "\n", data.decode(errors="replace"))


def _json(text: str) -> Iterator[Any]:
    """An array, one entry a line, or several exports one after another."""
    decoder, at = json.JSONDecoder(), 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        entry, at = decoder.raw_decode(text, gap.end())
        yield entry


def _yaml(text: str) -> Iterator[Any]:
    """What `gcloud logging read` prints by default. Every value stays text."""
    depth = 0
    for event in yaml.parse(text, yaml.CBaseLoader):  # libyaml's loader recurses in C
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_YAML_NESTING:
            raise ValueError("nested too deeply")
    yield from yaml.load_all(text, yaml.CBaseLoader)


def _csv(text: str) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2**20))  # an entry may have 256 KiB
    rows = csv.reader(
        io.StringIO(text), delimiter=max(",;\t", key=text.partition("\n")[0].count), skipinitialspace=True
    )
    header = [*map(_column, next(rows))]
    return (dict(zip(header, row, strict=False)) for row in rows)


@functools.lru_cache(maxsize=64)
def _column(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _entry(record: Any) -> _Entry | None:
    text = _at(record, "textPayload") or _at(record, "jsonPayload", "message") or _at(record, "jsonPayload", "msg")
    container = _at(record, "resource", "labels", "container_name")
    if not text or container.startswith("gke-"):  # Google's sidecars log errors that they get over
        return None
    pod, node = (
        _at(record, "resource", "labels", "pod_name"),
        _at(record, "labels", "compute.googleapis.com/resource_name"),
    )
    prefix = f"[pod/{pod}/{container}{'@' * bool(node)}{node}] "
    stamp = _at(record, "timestamp")
    at = any_time(stamp, 0)
    return _Entry(
        at or 0.0, prefix * bool(re.fullmatch(r"\[pod/[a-z0-9.-]+/[a-z0-9.@-]*\] ", prefix)) + _iso(stamp, at), text
    )


def _iso(stamp: str, at: float | None) -> str:
    return re.sub(r"[^\d:.TZ+-]", "", stamp.strip().replace(" ", "T", 1).replace(" UTC", "Z")) + " " if at else ""


def _at(record: Any, *path: str) -> str:
    """A field of a nested entry, or of a CSV row whose columns are named by their paths."""
    if isinstance(record, dict) and isinstance(flat := record.get(_column("".join(path))), str):
        return flat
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
