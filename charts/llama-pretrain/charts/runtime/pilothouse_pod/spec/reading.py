"""From the user's values and overrides to typed settings, refusing what the engine would not apply."""

import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.overrides import read_override
from pilothouse_pod.spec.settings import SETTINGS, Refused, Setting, settings_by_override

_NUMBERS = {  # kind -> what an override may be
    "count": "[1-9][0-9]{0,8}",
    "count-or-none": "[1-9][0-9]{0,8}",
    "whole": "0|[1-9][0-9]{0,8}",
    "integer": "-1|[1-9][0-9]{0,8}",
}


@dataclass(frozen=True, kw_only=True)
class ArgumentRules:
    """What an engine does with the words of workload.arguments that stand for no setting."""

    refused_keys: Mapping[str, str] = field(default_factory=dict)  # pattern -> why; the first that matches counts
    only_keys: tuple[str, ...] = ()  # all that the trainer has, where that list is short
    sections: tuple[str, ...] = ()  # of the trainer's configuration
    passed_flags: tuple[str, ...] = ()
    refused_flags: Mapping[str, str] = field(default_factory=dict)  # flag -> what to do instead


class EngineRules(Protocol):
    """The `rules` module in an engine's folder."""

    ARGUMENTS: ArgumentRules

    def check(self, draft: Draft) -> None:
        """The last step of `resolve()`. It refuses what this engine cannot do, and decides what only it has."""


def rules_of(engine: str) -> EngineRules:
    """Found by name, because a release ships only its own engine."""
    return cast(EngineRules, importlib.import_module(f"pilothouse_pod.engines.{engine}.rules"))


def read_settings(draft: Draft) -> None:
    for key, value in draft.allocation.settings.items():
        if key in SETTINGS:
            draft.given[key] = _typed(SETTINGS[key], value)
        else:
            draft.refuse(f"training.{key} is in the chart's values and not in the table of settings; unset it")
    if engine_of(draft.run).built_in and draft.run.arguments:
        _read_arguments(draft)
    draft.set(asked=tuple(sorted(draft.given)))


def refuse_unsupported(draft: Draft) -> None:
    engine = engine_of(draft.run)
    for key, value in sorted(draft.given.items()):
        column = SETTINGS[key].on(engine.name)
        is_off = (
            not value
            or (key.startswith("parallelism.") and str(value) == "1")
            or (key, value) == ("cudaGraphs", "false")
        )
        if is_off or not isinstance(column, Refused):
            continue
        if column.why:
            draft.refuse(f"the {engine.name} engine cannot apply training.{key}: {column.why}")
        elif engine.built_in:
            draft.refuse(
                f"the {engine.name} engine does not support training.{key}; unset it, or use the bridge engine"
            )
        else:
            draft.notice(
                f"training.{key} has no effect on the custom engine; pass it to your launcher in workload.arguments"
            )
    if draft.get("sharp"):
        draft.refuse(
            "SHARP does not exist on GKE: it needs InfiniBand switches, and these machines use RoCE; "
            "remove training.sharp"
        )


def _typed(setting: Setting, value: Any) -> Any:
    """The schema has checked a value's form, and `_override_value` an override's."""
    if setting.kind in _NUMBERS:
        return 1 if value.lower() == "none" else int(value)
    if setting.kind == "number":  # a whole one stays whole, as it goes into the names of stored folders
        return int(value) if value.isdecimal() else float(value)
    if setting.kind == "bool-or-text":
        return str(value).lower()
    if setting.kind == "words":  # a list, "a,b", "a b" or "[a, 'b']"
        return tuple(re.findall(r"""[^\s,;'"\[\]]+""", value if isinstance(value, str) else " ".join(value)))
    return tuple(value) if setting.kind in ("list", "lists") else value


def _read_arguments(draft: Draft) -> None:
    rules, settings = rules_of(draft.run.engine).ARGUMENTS, settings_by_override(draft.run.engine)
    after_flag = False
    for word in draft.run.arguments:
        override = read_override(word)
        if word.startswith("-") and not re.fullmatch("-[0-9.]+", word):
            _check_flag(draft, rules, word.partition("=")[0])
        elif override and override.key in settings:
            _take_override(draft, override.key, settings[override.key], override.text.strip().strip("'\""))
        elif override:
            _check_override(draft, rules, override.key, may_be_new=word.startswith("+"))
        elif not after_flag:
            draft.notice(
                f'the argument "{word}" is not key=value; it is passed on as it is, and the trainer may reject it'
            )
        after_flag = word.startswith("-")


def _check_flag(draft: Draft, rules: ArgumentRules, flag: str) -> None:
    if flag in rules.refused_flags:
        draft.refuse(f"workload.arguments has the flag {flag}: {rules.refused_flags[flag]}")
    elif flag not in rules.passed_flags and not draft.get("entrypoint"):
        draft.refuse(
            f"workload.arguments has the flag {flag}: the {draft.run.engine} engine has no such flag; "
            "write an override as key=value"
        )


def _check_override(draft: Draft, rules: ArgumentRules, key: str, *, may_be_new: bool) -> None:
    why = next((why for pattern, why in rules.refused_keys.items() if re.fullmatch(pattern, key)), "")
    if rules.only_keys and key not in rules.only_keys:
        keys = sorted({*rules.only_keys, *settings_by_override(draft.run.engine)})
        draft.refuse(f"the {draft.run.engine} engine has no setting {key}; it takes {', '.join(keys)}")
    elif why:
        draft.refuse(f"the override {key} would not take effect: {why}")
    elif rules.sections and key.partition(".")[0] not in rules.sections:
        draft.notice(
            f"the override {key} is in no section that Megatron-Bridge is known to have, so the trainer may reject it"
        )
    elif rules.sections and may_be_new and not key.startswith("env_vars."):
        draft.notice(f"with + Megatron-Bridge accepts {key} even if it is misspelt; drop the + to have it checked")


def _take_override(draft: Draft, key: str, setting: Setting, text: str) -> None:
    try:
        value = _override_value(setting, text, draft.run.engine)
    except ValueError as rule:
        draft.refuse(f"the override {key}={text} must be {rule}")
        return
    earlier = draft.given.get(setting.key, "")
    if earlier != "" and earlier != value:
        shown = ",".join(earlier) if isinstance(earlier, tuple) else earlier
        shown = str(shown).lower() if isinstance(earlier, bool) else shown
        draft.notice(f"the override {key}={text} replaces the earlier value {shown}")
    draft.given[setting.key] = value
    draft.set(overridden={**draft.run.overridden, key: setting.key})


def _override_value(setting: Setting, text: str, engine: str) -> Any:
    """Raises ValueError with what the text must be."""
    if text.lower() in ("null", "none") and setting.when_null is not None:
        if text == "None" and engine == "bridge":
            raise ValueError("null, because Hydra reads None as text")
        return setting.when_null
    if setting.kind == "bool":
        if text.lower() not in ("true", "false"):
            raise ValueError("true or false")
        return text.lower() == "true"
    if setting.kind == "path" and not text.startswith(("/", "${ARTIFACT_DIR}")):
        raise ValueError("an absolute path")
    if setting.kind in _NUMBERS and not re.fullmatch(_NUMBERS[setting.kind], text):
        raise ValueError("a plain whole number above 0, so that it can be checked before any GPU is taken")
    return _typed(setting, text)
