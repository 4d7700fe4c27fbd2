"""Reading the text and YAML files that users hand us, as people really save them."""

import codecs
import sys
from pathlib import Path
from typing import Any

import yaml

from pilothouse.errors import InputError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_NODES = 100_000  # after aliases are expanded
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | Path, limit: int = MAX_FILE_BYTES) -> str:
    """The file's text with plain newlines and no byte-order mark. "-" is standard input."""
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(limit + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes; shorten it, or put it on a mount")
    encoding = next((name for mark, name in _BOMS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}, is not UTF-8 text; save the file as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path} is binary, or UTF-16 with no byte-order mark; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_yaml(text: str, source: str) -> Any:
    """One YAML document. Refuses deep nesting, alias bombs and repeated keys before it builds anything."""
    try:
        _check_shape(text, source)
        return yaml.load(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark and mark.line < len(lines)]
        for number in marks:
            indent = lines[number][: len(lines[number]) - len(lines[number].lstrip())]
            if "\t" in indent or "\xa0" in lines[number]:
                what = "is indented with a tab" if "\t" in indent else "has a non-breaking space"
                raise InputError(f"{source}, line {number + 1}, {what}; YAML needs plain spaces") from error
        where = f", line {marks[0] + 1}," if marks else ""
        raise InputError(f"{source}{where} is not valid YAML: {error.context or ''} {error.problem}") from error
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, LookupError) as error:
        # The constructors of dates and tagged scalars raise plain errors.
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error


class _Collection:
    def __init__(self, event: yaml.CollectionStartEvent, nodes_before: int) -> None:
        self.anchor = event.anchor
        self.nodes_before = nodes_before
        self.keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
        self.children = 0
        self.height = 1


def _check_shape(text: str, source: str) -> None:
    stack: list[_Collection] = []
    anchors: dict[str | None, tuple[int, int]] = {}  # name -> nodes and height
    nodes = 0
    for event in yaml.parse(text, _LOADER):
        where = f"{source}, line {event.start_mark.line + 1 if event.start_mark else 1},"
        if isinstance(event, yaml.CollectionEndEvent):
            done = stack.pop()
            anchors[done.anchor] = (nodes - done.nodes_before, done.height)
            if stack:
                stack[-1].height = max(stack[-1].height, done.height + 1)
        if not isinstance(event, yaml.NodeEvent):
            continue
        size, height = 1, 0
        if isinstance(event, yaml.AliasEvent):
            if any(parent.anchor == event.anchor for parent in stack):
                raise InputError(f"{where} has the alias *{event.anchor} inside its own anchor; remove it")
            size, height = anchors.get(event.anchor, (1, 0))
        if stack:
            parent = stack[-1]
            if parent.keys is not None and parent.children % 2 == 0 and isinstance(event, yaml.ScalarEvent):
                if event.value in parent.keys and event.value != "<<":
                    raise InputError(f"{where} repeats the key {event.value!r}, which would drop the first; merge them")
                parent.keys.add(event.value)
            parent.children += 1
            parent.height = max(parent.height, height + 1)
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Collection(event, nodes))
        nodes += size
        if len(stack) + height > MAX_DEPTH:
            raise InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels; flatten it")
        if nodes > MAX_NODES:
            raise InputError(f"{where} passes the limit of {MAX_NODES:,} items, aliases expanded; shorten it")
