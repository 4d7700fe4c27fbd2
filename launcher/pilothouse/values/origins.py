"""The values that a request sets, with secrets masked, and the file or flag that each came from."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pilothouse.clients.request import Request, origin_of
from pilothouse.values.rendering import Rendered, given_values
from pilothouse.yaml_files import parse_yaml
from pilothouse_pod.records.redaction import MASK
from pilothouse_pod.spec.flat_settings import settings
from pilothouse_pod.spec.recipe import Tree, without_secrets

_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Origin:
    key: str
    value: str
    origin: str


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key. A list is one value, as in Helm, but environment variables are listed by name."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        elif key in ("envs", "ncclSettings") and isinstance(value, list):
            for entry in value:
                if isinstance(entry, dict):
                    yield f"{prefix}{key}[{entry.get('name')}]", entry.get("valueFrom") or entry.get("value")
        else:
            yield f"{prefix}{key}", value


def shown(tree: Tree) -> dict[str, str]:
    """Each value that is set, as short text."""
    public = dict(leaves(without_secrets(tree)[0]))
    return {key: _short(public.get(key, MASK)) for key, value in leaves(tree) if value is not None}


def _short(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"({len(text):,} characters)" if len(text) > _SHOWN_CHARACTERS or "\n" in text else text


def differences(before: Tree, after: Tree) -> dict[str, tuple[str | None, str | None]]:
    """The old and new text of each changed key, with None for unset.

    Values are compared as text, because `--set` turns 0.5 into "0.5".
    """
    old, new = dict(leaves(before)), dict(leaves(after))
    was, now = shown(before), shown(after)
    keys = (key for key in sorted(old | new) if str(old.get(key)) != str(new.get(key)))
    return {key: (was.get(key), now.get(key)) for key in keys}


def origins(request: Request, rendered: Rendered) -> list[Origin]:
    """What the user set, and then the run's other settings."""
    run = rendered.run
    layers = [(origin_of(text) or "the command", parse_yaml(text, "values") or {}) for text in request.files]
    for field, flag in (("sets", "--set"), ("set_strings", "--set-string"), ("set_files", "--set-file")):
        if given := getattr(request, field):
            layers.append((flag, given_values(dataclasses.replace(Request(name=request.name), **{field: given}))))
    last = {key: origin for origin, tree in layers for key, _ in leaves(tree)}
    whole = given_values(request)
    entries = [each for each in whole.pop("phases", None) or () if each["name"] == run.phase.name]
    given = shown(whole)
    for entry in entries:
        own, kept = shown({key: entry.get(key) for key in ("training", "workload")}), shown(rendered.values)
        given = {key: value for key, value in given.items() if kept.get(key) == value} | own
        last |= dict.fromkeys(own, f"the phase {run.phase.name}")
    # `--set workload.envs[0].value=…` changes a variable without naming it.
    found = [Origin(key, value, last.get(key, "--set")) for key, value in given.items()]
    overrides = {setting: key for key, setting in run.overridden.items()}
    typed = {key.partition(".")[2] or key for key in given} | {"arguments"}
    default = "the preset, or the chart's default" if run.preset else "the chart's default"
    for key, value in settings(run).items():
        if key in overrides:
            found.append(Origin(key, value, f"the override {overrides[key]}"))
        elif key not in typed:
            found.append(Origin(key, value, default))
    return found
