"""The files that a user gives values in."""

import re
from pathlib import Path

from pilothouse.errors import InputError
from pilothouse.files.text import read_text
from pilothouse.files.yaml_files import parse_yaml

# 0100 is octal, and as a variable's value 1.10 would become 1.1 and off would become false.
_CHANGED_BY_YAML = re.compile(
    r"^[- ]*(?:\w+: +(0\d+)|(?:\{name: \w+, )?value: +(\d+\.\d+0|(?i:on|off|yes|no))\}?) *(?:#.*)?$"
)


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
