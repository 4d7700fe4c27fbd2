"""The user's values as a recipe that may be stored or shown: without secrets."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pilothouse_pod.records.credentials import is_secret_variable
from pilothouse_pod.records.redaction import MASK, Redactor

Tree = dict[str, Any]
VALUES_FILE, LAUNCHER_FILE = "values.yaml", "launcher.sh"
PROGRAMME_FILE = "programme.yaml"  # among a phase's records. The programme's folder has it as its VALUES_FILE
LEFT_OUT = "# Left out as secret: "
_TOKENS = ("hfToken", "wandbKey")
_VARIABLES = (("workload", "envs"), ("network", "ncclSettings"), ("site", "envs"), ("site", "ncclSettings"))
_FILES = ("workload_launcher", "workload_config", "run_script_config")


def without_secrets(
    tree: Tree, env: Mapping[str, str] | None = None, secret_names: Collection[str] = ()
) -> tuple[Tree, list[str], Redactor]:
    """The values without their secrets, the names of those, and the redactor. A secret inside a value is masked."""
    tree = json.loads(json.dumps(tree))
    workload = tree.get("workload") or {}
    secrets = {}
    for key in _TOKENS:
        if token := workload.pop(key, None):
            secrets[f"workload.{key}"] = str(token)
    left_out = list(secrets)
    lists = [(tree.get(section) or {}).get(key) or [] for section, key in _VARIABLES]
    workloads = [workload, *(phase.get("workload") or {} for phase in tree.get("phases") or ())]
    lists += [each.get("envs") or [] for each in workloads[1:]]
    words = [
        str(word) for each in workloads for key in ("defaultArguments", "arguments") for word in each.get(key) or ()
    ]
    for entries in lists:
        for entry in filter(_is_secret, entries):
            secrets[f"variable {len(secrets)}"] = str(entry["value"])
            left_out.append(entry.get("name"))
        entries[:] = [each for each in entries if not _is_secret(each)]
    redactor = Redactor({**(env or {}), **secrets}, words, {*secrets, *secret_names}, files_of(tree), _plugins_of(tree))
    return redactor.tree(tree), list(dict.fromkeys(left_out)), redactor


def files_of(tree: Tree) -> list[str]:
    """The texts of the user's launcher and config files."""
    return [str(tree.get(key) or "") for key in _FILES]


def _plugins_of(tree: Tree) -> list[str]:
    return [str((each.get("training") or {}).get("plugin") or "") for each in (tree, *(tree.get("phases") or ()))]


def _is_secret(entry: Tree | None) -> bool:
    """The chart masks the values that it has moved to the Secret."""
    if not (entry and entry.get("value")):
        return False
    return entry["value"] == MASK or is_secret_variable(str(entry.get("name")), str(entry["value"]))


def pinned(image: str, image_id: str) -> str:
    """The image with its digest added, if the kubelet's image ID holds a digest that can be pulled."""
    digest = re.search("@sha256:[0-9a-f]{64}$", image_id)
    return image + digest[0] if digest and "@" not in image else image


def yaml_lines(tree: Tree, indent: str = "") -> Iterator[str]:
    """The pod has no YAML library. Maps are written as blocks, without what is unset, and all else as JSON."""
    for key, value in tree.items():
        name = key if re.fullmatch("(?!(?i:y|n|yes|no|on|off|null|true|false)$)[a-z][a-zA-Z_]*", key) else _json(key)
        if isinstance(value, dict):
            lines = list(yaml_lines(value, indent + "  "))
            if lines:
                yield f"{indent}{name}:"
                yield from lines
        elif value is not None:
            yield f"{indent}{name}: {_json(value)}"


def _json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)
