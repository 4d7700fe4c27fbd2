"""Applies Hydra overrides to Megatron-Bridge's configuration objects, and checks whether they took effect."""

import enum
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pilothouse_pod.engines.command import Expectation

_ABSENT = object()  # there is no such setting
_OPAQUE = object()  # an object that no override could spell
UNSPELLABLE = "=..."
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# Null already means off for these. It is not replaced with false, so that a benchmark's configuration stays NVIDIA's.
_OFF_IF_NULL = (
    *("overlap_param_gather_with_optimizer_step", "overlap_moe_expert_parallel_comm"),
    *("delay_wgrad_compute", "defer_embedding_wgrad_compute"),
)
_IMPL, _SCOPE, _MODULES = (f"model.cuda_graph_{name}" for name in ("impl", "scope", "modules"))


def apply(config: Any, words: Iterable[str]) -> None:
    """Skips the settings that do not exist."""
    for word in words:
        for key, value in _parse(word):
            _set(config, key, value)


def _set(config: Any, key: str, value: object) -> None:
    *sections, name = key.split(".")
    target = config
    for section in sections:
        target = getattr(target, section, None)
    if isinstance(target, dict):
        target[name] = value
    elif hasattr(target, name):
        already_off = name in _OFF_IF_NULL and getattr(target, name) is None and value is False
        if not already_off:
            setattr(target, name, value)


def agree(one: object, other: object) -> bool:
    return _plain(one) == _plain(other)


def word_of(key: str, value: object) -> str:
    return f"{key}={_text(_plain(value))}"


def snapshot(config: Any) -> dict[str, tuple[object, object]]:
    """Each section and each of its settings, as an override would write it and as it is."""
    found = dict(vars(config))
    for name, section in vars(config).items():
        found |= {f"{name}.{key}": value for key, value in getattr(section, "__dict__", {}).items() if key[0] != "_"}
    return {key: (_plain(value), value) for key, value in found.items()}


def changes(before: dict[str, tuple[object, object]], config: Any) -> dict[str, str]:
    """Since the snapshot: an override for each key, or the key and UNSPELLABLE. A new section is one change."""
    found: dict[str, str] = {}
    for key, (plain, value) in snapshot(config).items():
        was, old = before.get(key, (_ABSENT, _ABSENT))
        if (value is old if plain is _OPAQUE else plain is was or plain == was) or key.partition(".")[0] in found:
            continue
        if isinstance(plain, str) and re.fullmatch(r"[\w ./-]*", plain):
            found[key] = f"{key}='{plain}'"
        else:
            found[key] = word_of(key, plain) if plain is None or isinstance(plain, int | float) else key + UNSPELLABLE
    return found


def change_default(kind: Any, **defaults: object) -> None:
    """Changes the defaults of a class's constructor."""
    kind.__init__ = functools.partialmethod(kind.__init__, **defaults)


class OverrideCheck:
    """Create it before Bridge finalises the configuration, and call `differences` afterwards.

    Finalising copies settings over each other, which undoes them. It also fills in nulls and turns text and lists into
    objects, which does not.
    """

    def __init__(self, config: Any, expected: Iterable[Expectation]) -> None:
        self._config = config
        self._before = [
            (key, _plain(value), _read(config, key), asked_in)
            for word, asked_in in expected
            for key, value in _parse(word)
        ]

    def differences(self) -> tuple[list[str], list[str]]:
        """The user's settings that were surely undone, and everything else that differs."""
        undone: list[str] = []
        doubts: list[str] = []
        for key, wanted, before, asked_in in self._before:
            found = _read(self._config, key)
            if found == wanted or self._same_graphs(key, wanted):
                continue
            if before == wanted and (wanted is None or isinstance(wanted, list) or found is _OPAQUE):
                continue
            what = f"{key}={_text(wanted)}" + (f" (from {asked_in})" if asked_in else "")
            if found is _OPAQUE:
                doubts.append(f"cannot tell whether {what} took effect")
                continue
            if found is _ABSENT:
                text = f"{what} was dropped: there is no such setting"
            else:
                changed_by = "Megatron-Bridge" if before == wanted else "the script"
                text = f"{what} was changed to {_text(found)} by {changed_by}{self._what_to_set(key)}"
            if asked_in:
                undone.append(text)
            else:
                doubts.append(text)
        return undone, doubts

    def _same_graphs(self, key: str, wanted: Any) -> bool:
        """Megatron Core moves the scope into cuda_graph_modules, and a scope of the whole iteration into the kind."""
        whole = _read(self._config, _IMPL) == "full_iteration"
        if key == _SCOPE:
            modules = _read(self._config, _MODULES)
            names = {wanted} if isinstance(wanted, str) else set(wanted or ())
            return isinstance(modules, list) and names - {"full", "full_iteration"} == set(modules)
        return key == _MODULES or (key == _IMPL and wanted == "local" and whole)

    def _what_to_set(self, key: str) -> str:
        """Bridge copies two sections over the others, so a setting that is also in one of them must be set there."""
        for section in ("mixed_precision", "comm_overlap"):
            other = f"{section}.{key.rpartition('.')[2]}"
            if other != key and _read(self._config, other) is not _ABSENT:
                return f": set {other} instead"
        return ""


def _parse(word: str) -> Iterator[tuple[str, Any]]:
    """The keys and values that an override sets. Skips deletions and interpolations, which only Hydra can resolve."""
    override = _parser().parse_override(word)
    if not (override.is_delete() or override.is_sweep_override() or "${" in word):
        yield from _leaves(override.key_or_group, override.value())


@functools.cache
def _parser() -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser

    return OverridesParser.create()


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
    elif "_target_" not in value:  # which builds an object
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)


def _read(node: Any, key: str) -> object:
    for name in key.split("."):
        if isinstance(node, list | tuple) and name.isdecimal():
            node = node[int(name)] if int(name) < len(node) else _ABSENT
        elif node is not _ABSENT:
            node = node.get(name, _ABSENT) if isinstance(node, dict) else getattr(node, name, _ABSENT)
    return node if node is _ABSENT else _plain(node)


def _plain(value: Any) -> object:
    """As an override would write it, with one spelling for each dtype."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return _OPAQUE if _OPAQUE in items else items
    if isinstance(value, str) or type(value).__name__ == "dtype":
        text = str(value).removeprefix("torch.")
        return _DTYPES.get(text, text)
    return value if value is None or isinstance(value, int | float) else _OPAQUE


def _text(value: object) -> str:
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)
