"""Build values.schema.json and docs/reference/values.md from the comments in the chart's values.yaml.

With --check, write nothing and exit 1 if either file is out of date.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pilothouse_pod.engines.bridge.speed import SPEED_SETTINGS

ROOT = Path(__file__).resolve().parents[1]
CHART = ROOT / "charts" / "llama-pretrain"
Schema = dict[str, Any]
SCALAR = ["string", "number", "boolean", "null"]


def text(pattern: str) -> Schema:
    return {"type": ["string", "null"], "pattern": pattern}


def whole(minimum: int, pattern: str, maximum: int = 10**9) -> Schema:
    """A whole number, also in quotes. Leading zeros are out because templates would read them as octal."""
    return {"type": ["integer", "string", "null"], "minimum": minimum, "maximum": maximum, "pattern": pattern}


def records(**fields: Schema) -> Schema:
    item = {"type": ["object", "null"], "additionalProperties": False, "properties": fields}
    return {"type": ["array", "null"], "items": item}


BOOL: Schema = {"type": ["boolean", "null"]}
PATH = text("^(/.*)?$")
DNS_NAME = text("^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$")
LABELS: Schema = {"type": ["object", "null"], "additionalProperties": {"type": SCALAR}}
# Kind -> (its schema, what an error message or the reference calls it).
KINDS: dict[str, tuple[Schema, str]] = {
    "text": ({"type": ["string", "number", "null"]}, "text"),
    "bool": (BOOL, "true or false"),
    "bool-or-text": ({"type": ["boolean", "string", "null"]}, "true, false or a name"),
    "count": (whole(1, "^[1-9][0-9]{0,8}$"), "a whole number from 1"),
    "count-or-none": (whole(1, "^([1-9][0-9]{0,8}|[Nn]one)$"), "a whole number from 1, or None"),
    "whole": (whole(0, "^(0|[1-9][0-9]{0,8})$"), "a whole number from 0"),
    "integer": (whole(-1, "^(-1|[1-9][0-9]{0,8})$"), "a whole number, or -1"),
    "port": (whole(1024, "^[1-9][0-9]{3,4}$", 65534), "a port from 1024 to 65534"),
    "number": (
        {
            "type": ["number", "string", "null"],
            "minimum": 0,
            "pattern": r"^([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$",
        },
        "a number from 0",
    ),
    "duration": ({"type": ["integer", "string", "null"]}, "a duration"),
    "quantity": (text(r"^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])?$"), "a size such as 250Gi"),
    "path": (PATH, "an absolute path"),
    "file-name": (text("^([-_a-zA-Z0-9][-._a-zA-Z0-9]*)?$"), "a file name with no folder"),
    "dns-name": (DNS_NAME, "a Kubernetes name (lower-case letters, digits, - and .)"),
    "secret": (text("^([a-z0-9]([-a-z0-9.]*[a-z0-9])?(/[-._a-zA-Z0-9]+)?)?$"), "a Secret's NAME or NAME/KEY"),
    "words": (
        {"type": ["array", "string", "integer", "null"], "items": {"type": SCALAR}},
        "a list, or comma-separated text",
    ),
    "list": ({"type": ["array", "null"], "items": {"type": SCALAR}}, "a list of words"),
    "labels": (LABELS, "a map of text"),
    "object": ({"type": ["object", "null"]}, "a map"),
    "objects": ({"type": ["array", "null"], "items": {"type": "object"}}, "a list of maps"),
    "envs": (
        records(name={"type": ["string", "null"]}, value={"type": SCALAR}, valueFrom={"type": ["object", "null"]}),
        "a list of name with value or valueFrom",
    ),
    "gcs-mounts": (
        records(
            bucketName={"type": ["string", "integer", "null"]},
            mountPath=PATH,
            mountOptions={"type": ["string", "null"]},
            readOnly=BOOL,
            volumeAttributes=LABELS,
        ),
        "a list of bucketName with an absolute mountPath",
    ),
    "pvc-mounts": (
        records(claimName=DNS_NAME, mountPath=PATH, readOnly=BOOL),
        "a list of claimName with an absolute mountPath",
    ),
}
LINE = re.compile(r"(?P<indent> *)(?P<key>\w+):(?: (?P<default>.*?)  # <(?P<kind>.+)>)?")


@dataclass(frozen=True)
class Value:
    path: tuple[str, ...]
    description: str
    default: str | None  # None for a section
    kind: str | None

    def rule(self) -> tuple[Schema, str]:
        assert self.kind
        if "|" in self.kind:
            choices = self.kind.split("|")
            return {"enum": [*choices, None]}, "one of " + ", ".join(choices)
        return KINDS[self.kind]


def read_values() -> Iterator[Value]:
    path: list[str] = []
    comment = ""
    for line in (CHART / "values.yaml").read_text().splitlines():
        if not line.strip() or line.lstrip().startswith("#"):
            comment = line.strip().lstrip("# ")
            continue
        match = LINE.fullmatch(line)
        if not match or not comment:
            raise SystemExit(f"values.yaml: {line.strip()!r} needs a comment above it and a <kind> after it")
        path[len(match["indent"]) // 2 :] = [match["key"]]
        yield Value(tuple(path), comment, match["default"], match["kind"])
        comment = ""


def section(description: str) -> Schema:
    return {"description": description, "type": ["object", "null"], "additionalProperties": False, "properties": {}}


def schema(values: list[Value]) -> str:
    root = {"$schema": "http://json-schema.org/draft-07/schema#", **section("Generated by `make generate`.")}
    for value in values:
        parent = root
        for key in value.path[:-1]:
            parent = parent["properties"][key]
        if value.kind:
            rule, title = value.rule()
            parent["properties"][value.path[-1]] = {"title": title, "description": value.description, **rule}
        else:
            parent["properties"][value.path[-1]] = section(value.description)
    root["properties"]["global"] = {"description": "Set by Helm when this is a subchart.", "type": "object"}
    for subchart in ("resolver", "runtime"):
        root["properties"][subchart] = {"description": "Set by Helm for the subchart.", "type": "object"}
    for name, keys in yaml.safe_load((CHART / "data" / "legacy.yaml").read_text()).items():
        for key, advice in keys.items():
            (root["properties"][name] if name else root)["properties"][key] = {"description": f"No effect: {advice}."}
    return json.dumps(root, indent=0, separators=(",", ":")) + "\n"  # Helm stores it in each release's Secret


def reference(values: list[Value]) -> str:
    groups: dict[str, list[str]] = {"Top level": []}
    for value in values:
        if value.kind:
            heading = f"`{value.path[0]}`" if len(value.path) > 1 else "Top level"
            description = value.description.replace("|", "\\|").replace("*", "\\*")
            row = f"| `{'.'.join(value.path)}` | `{value.default}` | {value.rule()[1]} | {description} |"
            groups.setdefault(heading, []).append(row)
    page = [
        "# Values\n",
        "Generated by `make generate` from the chart's `values.yaml`. An unknown key is an error.",
        "Under `training`, a null takes the value of NVIDIA's preset unless the description says otherwise.",
    ]
    for heading, rows in groups.items():
        page += [f"\n## {heading}\n", "| Key | Default | Type | Meaning |", "|---|---|---|---|", *rows]
    return "\n".join(page) + "\n"


def speed_settings() -> str:
    page = [
        "# What train mode takes from a preset\n",
        "Generated by `make generate` from `engines/bridge_speed.py`. [Train mode](../train/train-mode.md) starts from",
        "Megatron-Bridge's own configuration, and these are the only settings of NVIDIA's presets that it adds.\n",
        "| Settings | Why they leave the result alone, but for rounding |",
        "|---|---|",
        *(f"| {', '.join(f'`{key}`' for key in keys)} | {reason} |" for reason, keys in SPEED_SETTINGS.items()),
    ]
    return "\n".join(page) + "\n"


def main() -> int:
    values = list(read_values())
    for path, content in (
        (CHART / "values.schema.json", schema(values)),
        (ROOT / "docs/reference/values.md", reference(values)),
        (ROOT / "docs/reference/speed-settings.md", speed_settings()),
    ):
        if "--check" not in sys.argv:
            path.write_text(content)
        elif path.read_text() != content:
            print(f"{path.relative_to(ROOT)} is out of date; run `make generate`", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
