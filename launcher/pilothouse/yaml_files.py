"""Parses the user's YAML, with limits on its size and depth, and errors that name the line."""

from collections.abc import Iterator
from typing import Any

import yaml

from pilothouse.errors import InputError

MAX_DEPTH = 32
MAX_NODES = 100_000  # after aliases are expanded
MAX_CHARACTERS = 4 * 2**20  # likewise
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def parse_yaml(text: str, source: str) -> Any:
    """One YAML document. Refuses deep nesting, alias bombs and repeated keys before it builds anything."""
    text = str(text)  # libyaml takes no subclass
    try:
        _check_shape(text, source)
        return yaml.load(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, text, source)) from error
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, LookupError) as error:
        # The constructors of dates and tagged scalars raise plain errors.
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error


def _explain(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    lines = text.split("\n")
    marked = [mark.line for mark in (error.problem_mark, error.context_mark) if mark and mark.line < len(lines)]
    # A non-breaking space after a key's colon is reported only on the next line.
    previous = [number - 1 for number in marked if number > 0]
    for number in marked + previous:
        line = lines[number]
        indent = line[: len(line) - len(line.lstrip())]
        if "\t" in indent or "\xa0" in line:
            what = "is indented with a tab" if "\t" in indent else "has a non-breaking space"
            return f"{source}, line {number + 1}, {what}; YAML needs plain spaces"
    where = f", line {marked[0] + 1}," if marked else ""
    return f"{source}{where} is not valid YAML: {error.context or ''} {error.problem}"


class _Collection:
    def __init__(self, event: yaml.CollectionStartEvent, nodes_before: int, characters_before: int) -> None:
        self.anchor = event.anchor
        self.nodes_before, self.characters_before = nodes_before, characters_before
        self.keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
        self.children = 0
        self.height = 1


def _check_shape(text: str, source: str) -> None:
    stack: list[_Collection] = []
    anchors: dict[str | None, tuple[int, int, int]] = {}  # name -> nodes, height and characters
    nodes = characters = 0
    for event in yaml.parse(text, _LOADER):
        where = f"{source}, line {event.start_mark.line + 1 if event.start_mark else 1},"
        if isinstance(event, yaml.CollectionEndEvent):
            done = stack.pop()
            anchors[done.anchor] = (nodes - done.nodes_before, done.height, characters - done.characters_before)
            if stack:
                stack[-1].height = max(stack[-1].height, done.height + 1)
        if not isinstance(event, yaml.NodeEvent):
            continue
        size, height, length = 1, 0, 0
        if isinstance(event, yaml.ScalarEvent):
            length = len(event.value)
            anchors[event.anchor] = (size, height, length)
        elif isinstance(event, yaml.AliasEvent):
            if any(parent.anchor == event.anchor for parent in stack):
                raise InputError(f"{where} has the alias *{event.anchor} inside its own anchor; remove it")
            size, height, length = anchors.get(event.anchor, (1, 0, 0))
        if stack:
            parent = stack[-1]
            if parent.keys is not None and parent.children % 2 == 0 and isinstance(event, yaml.ScalarEvent):
                if event.value in parent.keys and event.value != "<<":
                    raise InputError(f"{where} repeats the key {event.value!r}, which would drop the first; merge them")
                parent.keys.add(event.value)
            parent.children += 1
            parent.height = max(parent.height, height + 1)
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Collection(event, nodes, characters))
        nodes, characters = nodes + size, characters + length
        if len(stack) + height > MAX_DEPTH:
            raise InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels; flatten it")
        if nodes > MAX_NODES:
            raise InputError(f"{where} passes the limit of {MAX_NODES:,} items, aliases expanded; shorten it")
        if characters > MAX_CHARACTERS:
            raise InputError(f"{where} passes the limit of {MAX_CHARACTERS:,} characters, aliases expanded; shorten it")


def plain_scalars(text: str) -> Iterator[tuple[str, str, int]]:
    """The nearest key, the text and the line of each unquoted scalar. `parse_yaml` must have accepted the document."""

    class Marking(_LOADER):  # type: ignore[misc, valid-type]
        def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
            return "plain" if kind is yaml.ScalarNode and implicit[0] else "other"

    def walk(node: yaml.Node | None, key: str) -> Iterator[tuple[str, str, int]]:
        if isinstance(node, yaml.MappingNode):
            for name, child in node.value:
                yield from walk(child, str(name.value))
        elif isinstance(node, yaml.SequenceNode):
            for child in node.value:
                yield from walk(child, f"{key}[]")
        elif node and node.tag == "plain":
            yield key, node.value, node.start_mark.line + 1

    return walk(yaml.compose(str(text), Marking), "")
