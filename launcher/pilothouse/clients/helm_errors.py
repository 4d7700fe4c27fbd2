"""Helm's refusals, reworded to name the value, the rule and a way out."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from pilothouse.paths import CHART
from pilothouse_pod.formats.wording import did_you_mean

# Helm 4 writes "- at '/a/b': PROBLEM" and Helm 3.15 "- a.b: PROBLEM".
_SCHEMA_LINE = re.compile(r"^- (?:at '(?P<pointer>[^']*)'|(?P<dotted>\S+)): (?P<problem>.*)$", re.MULTILINE)
_UNKNOWN = re.compile(r"[Aa]dditional propert(?:y|ies) (.*?) (?:is )?not allowed")


def explain_refusal(stderr: str) -> str:
    text = stderr.split("\nUse --debug flag")[0].strip()
    if "execution error at" in text and "\n- " in text:
        problems = text.split("\n- ")[1:]
    elif "specifications of the schema" in text:
        problems = [problem for match in _SCHEMA_LINE.finditer(text) for problem in _schema_problems(match)]
    else:
        problems = []
    if not problems:
        return " ".join(text.split("Error: ", 1)[-1].split())
    return problems[0] if len(problems) == 1 else f"{len(problems)} problems:\n- " + "\n- ".join(problems)


def _schema_problems(match: re.Match[str]) -> Iterator[str]:
    dotted = match["dotted"] or match["pointer"].strip("/").replace("/", ".")
    path = re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", dotted.replace("(root)", ""))
    if unknown := _UNKNOWN.search(match["problem"]):
        for name in unknown[1].split(", "):
            key = ".".join(filter(None, (path, name.strip("'"))))
            yield no_such_value(key)
    else:
        owner = path.split("[")[0]
        title = _titles().get(owner)
        yield f"{path}: {match['problem']}" + (f"; {owner} takes {title}" if title else "")


def no_such_value(key: str, also: tuple[str, ...] = ()) -> str:
    hidden = () if key.startswith("site.") else ("site", "resolver", "runtime", "global")
    offered = [name for name in (*_titles(), *also) if not name.startswith(hidden)]
    hint = did_you_mean(re.sub(r"\[\d+\]", "[]", key), offered) or "docs/reference/values.md lists them"
    return f"{key} is not a value of this chart; {hint}"


def unknown_keys(values: dict[Any, Any], schema: dict[str, Any] | None = None, prefix: str = "") -> Iterator[str]:
    known = (schema or _schema())["properties"]
    for key, value in values.items():
        if key not in known:
            yield f"{prefix}{key}"
        elif isinstance(value, dict) and "properties" in known[key]:
            yield from unknown_keys(value, known[key], f"{prefix}{key}.")


@functools.cache
def _schema() -> dict[str, Any]:
    return dict(json.loads((CHART / "values.schema.json").read_text()))


@functools.cache
def _titles() -> dict[str, str]:
    """Every key of the schema, and what it takes."""

    def walk(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        for name, child in node.get("properties", {}).items():
            if "type" in child or "enum" in child:
                yield prefix + name, child.get("title", "a map" if "properties" in child else "")
                yield from walk(child, f"{prefix}{name}.")
                yield from walk(child.get("items", {}), f"{prefix}{name}[].")

    return dict(walk(_schema(), ""))
