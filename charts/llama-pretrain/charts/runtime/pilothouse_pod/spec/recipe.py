"""The user's values as a recipe that may be stored or shown: without secrets."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pilothouse_pod.records.redaction import Redactor, is_secret_name

Tree = dict[str, Any]
VALUES_FILE, LAUNCHER_FILE = "values.yaml", "launcher.sh"
LEFT_OUT = "# Left out as secret: "
_TOKENS = ("hfToken", "wandbKey")
_VARIABLES = (("workload", "envs"), ("network", "ncclSettings"), ("site", "envs"), ("site", "ncclSettings"))
_FILES = ("workload_launcher", "workload_config", "run_script_config")
# A name and its literal value in a script or a config file. `$TOKEN` and a function call do not match.
_LITERAL = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})["']?(:-| ?[=:] ?| )"""
    r"""(?='([^'\n]{6,500})'|"([^"$`\n]{6,500})"|([^\s"'$`,;(){}<>|\[\]\\]{6,500})(?![^\s"',;)}]))"""
)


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
    words = [str(word) for key in ("defaultArguments", "arguments") for word in workload.get(key) or ()]
    for entries in lists:
        words += [f"{each.get('name')}={each['value']}" for each in entries if _is_secret(each)]
    for key in _FILES:
        words += _secret_literals(str(tree.get(key) or ""))
    redactor = Redactor({**(env or {}), **secrets}, words, {*secrets, *secret_names})
    for entries in lists:
        left_out += [each.get("name") for each in entries if _is_secret(each)]
        entries[:] = [each for each in entries if not _is_secret(each)]
    return redactor.tree(tree), list(dict.fromkeys(left_out)), redactor


def _is_secret(entry: Tree | None) -> bool:
    given = {str(entry.get("name")): str(entry["value"])} if entry and entry.get("value") else {}
    return Redactor({}).env(given) != given


def _secret_literals(text: str) -> Iterator[str]:
    """NAME=VALUE for each secret in a file's text, except values that look like code, a path or a field's name."""
    for name, sign, single, double, bare in _LITERAL.findall(text):
        value, flag = single or double or bare, name.startswith("--")
        code = bare and not (name.isupper() or flag or re.search(r"\d", value))
        path = value.startswith(("/", "./", "~/")) and not re.search("(?i)secret|pass", name)
        field = re.fullmatch("[a-z_]+", value) and re.search("(?i)(?<!api.)(?<!api)(?<!secret.)(?<!access.)key$", name)
        if name == "Bearer" and bare and not code:
            yield f"token={value}"
        elif is_secret_name(name) and not (code or path or field) and (sign != " " or flag):
            yield f"{name}={value}"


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
