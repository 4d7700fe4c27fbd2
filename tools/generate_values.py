"""Build what follows from the table of settings and from the comments in the chart's values.yaml.

That is the `training` section of values.yaml, the schema, the chart's override keys and patterns of credentials, and
two reference pages. With --check, write nothing and exit 1 if any of them is out of date.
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
from pilothouse_pod.records import credentials
from pilothouse_pod.spec import engines
from pilothouse_pod.spec.settings import GROUPS, SETTINGS, Applied, Derived, OnResume, Setting, settings_by_override

ROOT = Path(__file__).resolve().parents[1]
CHART = ROOT / "charts" / "llama-pretrain"
DATA = CHART / "charts" / "resolver" / "data"
Schema = dict[str, Any]
ENGINES = ("bridge", "nemo2", "smoke")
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
    "lists": (
        {
            "type": ["object", "null"],
            "additionalProperties": {"type": ["array", "string", "null"], "items": {"type": SCALAR}},
        },
        "a map of lists",
    ),
    "labels": (LABELS, "a map of text"),
    "object": ({"type": ["object", "null"]}, "a map"),
    "objects": ({"type": ["array", "null"], "items": {"type": "object"}}, "a list of maps"),
    "envs": (
        records(name={"type": ["string", "null"]}, value={"type": SCALAR}, valueFrom={"type": ["object", "null"]}),
        "a list of name with value or valueFrom",
    ),
    "phases": (
        records(
            name={"type": ["string", "null"]},
            inherit={"enum": ["schedule", "optimizer", "weights", None]},
            **{"from": {"type": ["string", "null"]}},
            **{name: {"$ref": f"#/properties/{name}"} for name in ("training", "workload")},
        ),
        "a list of name, from, inherit, training and workload",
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


def default_of(setting: Setting) -> str:
    default = setting.default
    if isinstance(default, Derived):
        return default.words
    if isinstance(default, tuple):
        return f"[{', '.join(default)}]"
    return "" if default is None else str(default).replace("True", "true").replace("False", "false")


def with_training_section(text: str) -> str:
    """Null stands for "not set", so only the values that choose a preset have their default written out."""
    lines, group = [], ""
    for setting in SETTINGS.values():
        if not setting.is_value:
            continue
        parent, _, name = setting.key.rpartition(".")
        if parent and parent != group:
            lines += [f"  # {GROUPS[parent]}", f"  {parent}:"]
        group, indent = parent, "    " if parent else "  "
        value = setting.default if setting.key in ("engine", "task") else "null"
        default = f" Default: {default_of(setting)}." if value == "null" and default_of(setting) else ""
        lines += [f"{indent}# {setting.meaning}{default}", f"{indent}{name}: {value}  # <{setting.kind}>"]
    return re.sub(r"(?m)^training:\n(  .*\n)*", lambda _: "\n".join(["training:", *lines, ""]), text)


def override_keys() -> str:
    lines = ["# Generated by `make generate` from the table of settings: each override key that counts as a setting."]
    for engine in ENGINES:
        lines += [f"{engine}:", *(f"  {key}: {each.key}" for key, each in settings_by_override(engine).items())]
    return "\n".join(lines) + "\n"


def fixed_settings() -> str:
    def keys(*rules: OnResume) -> list[str]:
        return [key for key, each in SETTINGS.items() if each.resume in rules]

    table = {"always": keys(OnResume.TENSORS, OnResume.ORIGIN)}
    table |= {each.name: keys(OnResume.SCHEDULE) for each in engines.ENGINES if each.restores_schedule}
    of_stages = [key for key in SETTINGS if key.startswith(("data.", "finetune.", "validation.sets"))]
    table["prepared"] = [key for key in of_stages if key not in ("data.maskDocuments", "data.indexFolder")]
    head = "# Generated by `make generate` from the table of settings: those that `helm upgrade` cannot change.\n"
    return head + "".join(f"{name}: [{', '.join(row)}]\n" for name, row in table.items())


def credential_patterns() -> str:
    names = ("NAME", "ORDINARY", "ALWAYS", "ASSIGNMENTS", "CODE", "KEY_HEADER", "PLACEHOLDER")
    patterns = {name.lower(): getattr(credentials, name) for name in (*names, "PYTHON_ASSIGNMENTS", "PYTHON_WORDS")}
    patterns["shapes"] = [{"words": words.split(), "pattern": shape} for words, shape in credentials.SHAPES]
    heading = "# Generated by `make generate` from pilothouse_pod/records/credentials.py, which explains them.\n"
    return heading + yaml.safe_dump(json.loads(json.dumps(patterns)), default_flow_style=None, width=1000)


def read_values(text: str) -> Iterator[Value]:
    path: list[str] = []
    comment = ""
    for line in text.splitlines():
        if not line.strip() or line.lstrip().startswith("#"):
            comment = f"{comment} {line.strip().lstrip('# ')}".strip() if line.strip() else ""
            continue
        match = LINE.fullmatch(line)
        if not match or not comment:
            raise SystemExit(f"values.yaml: {line.strip()!r} needs a comment above it and a <kind> after it")
        path[len(match["indent"]) // 2 :] = [match["key"]]
        yield Value(tuple(path), comment, match["default"], match["kind"])
        comment = ""


def section() -> Schema:
    return {"type": ["object", "null"], "additionalProperties": False, "properties": {}}


def schema(values: list[Value]) -> str:
    """Helm stores it in each release's Secret, so descriptions are only in values.yaml and the reference."""
    root = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by `make generate`.",
        **section(),
    }
    for value in values:
        parent = root
        for key in value.path[:-1]:
            parent = parent["properties"][key]
        if value.kind:
            rule, title = value.rule()
            parent["properties"][value.path[-1]] = {"title": title, **rule}
        else:
            parent["properties"][value.path[-1]] = section()
    for set_by_helm in ("global", "resolver", "runtime"):
        root["properties"][set_by_helm] = {"type": "object"}
    for name, keys in yaml.safe_load((DATA / "legacy.yaml").read_text()).items():
        for key in keys:
            (root["properties"][name] if name else root)["properties"][key] = {}
    return json.dumps(root, indent=0, separators=(",", ":")) + "\n"


def reference(values: list[Value]) -> str:
    page = [
        "# Values\n",
        "Every value that you can give with `--set` or in a values file. An unknown key is an error. A value that is",
        "`null` is not set, and takes the default shown here. The preset is NVIDIA's tuning for the run's model, task,",
        "platform and precision; `pilothouse plan` shows what it comes to.\n",
        "Under `training`, *Engines* names those that apply the value. The others refuse it, except that `custom` and",
        "`probe` say in a notice that it has no effect. *Resume* says whether",
        "[`pilothouse update`](../operate/change.md) may change it in a run that has checkpoints.\n",
        "`make generate` writes this page.",
    ]
    groups: dict[str, list[str]] = {"Top level": []}
    for value in values:
        if value.kind:
            heading = f"`{value.path[0]}`" if len(value.path) > 1 else "Top level"
            cells = (cell.replace("|", "\\|").replace("*", "\\*") for cell in reference_row(value))
            groups.setdefault(heading, []).append(f"| {' | '.join(cells)} |")
    for heading, rows in groups.items():
        columns = ["Key", "Default", "Type", "Meaning", *(["Engines", "Resume"] if heading == "`training`" else [])]
        page += [f"\n## {heading}\n", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", *rows]
    return "\n".join(page) + "\n"


def reference_row(value: Value) -> list[str]:
    meaning, _, stated = value.description.partition(" Default: ")
    default = stated.removesuffix(".") or ("false" if value.kind == "bool" else "none")
    if value.default not in ("null", "[]"):
        default = str(value.default)
    is_literal = " " not in default and default != "none"
    row = [f"`{'.'.join(value.path)}`", f"`{default}`" if is_literal else default, value.rule()[1], meaning]
    if value.path[0] == "training":
        setting = SETTINGS[".".join(value.path[1:])]
        column = setting.on("bridge")
        if isinstance(column, Applied) and column.keys:
            row[-1] += f" In Megatron-Bridge: `{column.keys[0]}`."
        row += [", ".join(filter(setting.works_on, (*ENGINES, "custom"))), setting.resume.value]
    return row


def speed_settings() -> str:
    page = [
        "# What train mode takes from a preset\n",
        "Generated by `make generate` from `engines/bridge/speed.py`. [Train mode](../train/train-mode.md) starts from",
        "Megatron-Bridge's own configuration, and these are the only settings of NVIDIA's presets that it adds.\n",
        "| Settings | Why they leave the result alone, but for rounding |",
        "|---|---|",
        *(f"| {', '.join(f'`{key}`' for key in keys)} | {reason} |" for reason, keys in SPEED_SETTINGS.items()),
    ]
    return "\n".join(page) + "\n"


def main() -> int:
    text = with_training_section((CHART / "values.yaml").read_text())
    values = list(read_values(text))
    for path, content in (
        (CHART / "values.yaml", text),
        (DATA / "override-keys.yaml", override_keys()),
        (DATA / "fixed-settings.yaml", fixed_settings()),
        (DATA / "credentials.yaml", credential_patterns()),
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
