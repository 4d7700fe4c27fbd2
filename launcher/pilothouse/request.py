"""What the user asks for: values in Helm's own forms, and the release they are for."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError
from pilothouse.textfiles import parse_yaml, read_text

# 0100 is octal, and as a variable's value 1.10 would become 1.1 and off would become false.
_CHANGED_BY_YAML = re.compile(
    r"^[- ]*(?:\w+: +(0\d+)|(?:\{name: \w+, )?value: +(\d+\.\d+0|(?i:on|off|yes|no))\}?) *(?:#.*)?$"
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """Helm merges the fields in this order, later over earlier."""

    name: str
    namespace: str | None = None  # None: the kubeconfig context's
    documents: tuple[str, ...] = ()  # the text of each values file
    sets: tuple[str, ...] = ()
    set_strings: tuple[str, ...] = ()
    set_files: tuple[tuple[str, str], ...] = ()  # key and text

    def with_values(self, values: Mapping[str, Any]) -> "Request":
        """Add one more values file, given by dotted keys. It beats earlier files, and --set beats it."""
        tree: dict[str, Any] = {}
        for key, value in values.items():
            *parents, leaf = key.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = value
        return dataclasses.replace(self, documents=(*self.documents, json.dumps(tree, ensure_ascii=False)))

    def with_set(self, *assignments: str) -> "Request":
        return dataclasses.replace(self, sets=(*self.sets, *assignments))


def read_values_file(path: str | Path) -> str:
    """The checked text of a values file. Helm gets the text and not our parse of it, so its meaning stays Helm's."""
    text = read_text(path)
    values = parse_yaml(text, str(path))
    if values is not None and not isinstance(values, dict):
        raise InputError(f"{path} holds a {type(values).__name__}; a values file is a map of `key: value` lines")
    for number, line in enumerate(text.split("\n"), 1):
        if match := _CHANGED_BY_YAML.search(line):
            word = match[1] or match[2]
            raise InputError(
                f"{path}, line {number}: YAML would not keep {word} as it is; quote it, or write it plainly"
            )
    return text


def sets(document: str, key: str) -> bool:
    """Whether a values file gives a dotted key a value."""
    node = parse_yaml(document, "values")
    for part in key.split("."):
        node = node.get(part) if isinstance(node, dict) else None
    return bool(node)


def read_set_files(argument: str) -> list[tuple[str, str]]:
    """Key and text for each KEY=PATH of a --set-file argument. As in Helm, a comma separates them unless escaped."""
    pairs = []
    for item in argument.replace("\\,", "\0").split(","):
        key, equals, path = item.replace("\0", ",").partition("=")
        if not (key and equals and path):
            raise InputError(f"--set-file {argument}: write KEY=PATH, and a comma in a path as \\,")
        pairs.append((key, read_text(path)))
        if key == "workload_launcher" and not pairs[-1][1].strip():
            raise InputError(f"the launcher {path} is empty; leave --set-file out to use the default one")
    return pairs
