"""Reading and checking the user's values files and --set-file arguments, and looking up a value in a request."""

import math
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from pilothouse.clients.request import Request, ValuesFile
from pilothouse.errors import InputError
from pilothouse.text import read_text
from pilothouse.yaml_files import parse_yaml, plain_scalars
from pilothouse_pod.spec.plugin import mistakes_in

_MISSING = object()
_TEXT_KEYS = ("value", "arguments[]", "defaultArguments[]")  # what the chart passes on as text
_SWITCH = re.compile("[yYnN]|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|True|TRUE|False|FALSE")
_WHOLE = re.compile(r"[-+]?0(x[0-9a-f]{1,16}|o[0-7]{1,21}|b[01]{1,64}|[0-7]{1,21})", re.IGNORECASE)
_DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)(e[-+]?[0-9]+)?", re.IGNORECASE)


def changed_by_helm(word: str) -> bool:
    """Whether Helm would change this word if it is not quoted. Helm reads YAML 1.1, and makes every number a float."""
    digits = word[:1] + word[1:].replace("_", "")
    if _SWITCH.fullmatch(word) or _WHOLE.fullmatch(digits) or word == "-0":
        return True
    if not _DECIMAL.fullmatch(digits):
        return False
    number = float(digits)
    if math.isinf(number):
        return False
    if number == 0 or 1e-6 <= abs(number) < 1e21:
        return word != f"{Decimal(repr(number)).normalize():f}"
    return word != repr(number).replace("e-0", "e-")


def read_values_file(path: str | Path) -> str:
    """The checked text of a values file. Helm is given the text itself, so it means what it does in plain Helm."""
    return checked_values(read_text(path), path)


def checked_values(text: str, path: str | Path) -> str:
    values = parse_yaml(text, str(path))
    if values is not None and not isinstance(values, dict):
        raise InputError(f"{path} holds a {type(values).__name__}; a values file is a map of `key: value` lines")
    for key, word, line in plain_scalars(text):
        octal = not key.endswith("[]") and re.fullmatch(r"0\d+", word)
        if octal or (key in _TEXT_KEYS and changed_by_helm(word)):
            raise InputError(
                f"{path}, line {line}: YAML would not keep {word:.60} as it is written; "
                "put it in quotes, or write a plain decimal number"
            )
    return ValuesFile.of(text, str(path))


def file_sets(document: str, key: str) -> bool:
    """Whether a values file gives a dotted key a value."""
    return bool(value_of(Request(name="", documents=(document,)), key))


def value_of(request: Request, key: str) -> Any:
    """The user's value for a dotted key, or None. A list from --set stays text, and a null in a file unsets the key."""
    value = None
    for document in request.files:
        node = parse_yaml(document, "values") or {}
        for part in key.split("."):
            if isinstance(node, dict):
                node = node.get(part, _MISSING)
            elif node:  # a null section, in contrast, unsets every key under it
                node = _MISSING
        if node is not _MISSING:
            value = node
    for item in ",".join((*request.sets, *request.set_strings)).split(","):
        name, equals, text = item.partition("=")
        if equals and name.partition("[")[0] == key:
            value = None if text == "null" and name == key else text
    return value


def read_set_files(argument: str) -> list[tuple[str, str]]:
    """Key and text for each KEY=PATH of a --set-file argument. As in Helm, a comma separates them unless escaped."""
    pairs = []
    for item in argument.replace("\\,", "\0").split(","):
        key, equals, path = item.replace("\0", ",").partition("=")
        if not (key and equals and path):
            raise InputError(f"--set-file {argument}: write KEY=PATH, and a comma in a path as \\,")
        text = read_text(path)
        pairs.append((key, text))
        if key == "workload_launcher" and not text.strip():
            raise InputError(f"the launcher {path} is empty; leave --set-file out to use the default one")
        if key.endswith("training.plugin") and (mistakes := mistakes_in(text, path)):
            raise InputError(". Also, ".join(mistakes))
    return pairs
