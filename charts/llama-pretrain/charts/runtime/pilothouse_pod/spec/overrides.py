"""Override words: `key=value`, as Hydra reads them."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

LAUNCHER_VARIABLES = (
    "NNODES",
    "GPUS_PER_NODE",
    "WORLD_SIZE",
    "JOB_COMPLETION_INDEX",
    "MASTER_ADDR",
    "MASTER_PORT",
    "JOB_IDENTIFIER",
    "ARTIFACT_DIR",
)
_VARIABLE = re.compile(r"\$\{(" + "|".join(LAUNCHER_VARIABLES) + r")\}")
_PLAIN = re.compile(r"[A-Za-z_/][-\w./]*", re.ASCII)


def fill_variables(words: Iterable[str], env: Mapping[str, str]) -> tuple[str, ...]:
    """Replace ${NNODES} and the other launcher variables. Everything else stays as it was written."""
    return tuple(_VARIABLE.sub(lambda match: env.get(match[1], ""), word) for word in words)


class Override(NamedTuple):
    key: str
    text: str
    deletes: bool  # written as ~key=value


def read_override(word: str) -> Override | None:
    """None for a word with no `=`. A leading + or ++ only tells Hydra that the key may be new."""
    key, equals, text = word.partition("=")
    return Override(key.strip("+~ "), text, key.startswith("~")) if equals else None


def assignments(words: Iterable[str]) -> dict[str, str]:
    """The value of each key; a later word wins."""
    found = (read_override(word) for word in words if not word.startswith("-"))
    return {override.key: override.text for override in found if override}


def hydra_word(key: str, value: object) -> str:
    return f"{key}={_hydra_value(value)}"


def _hydra_value(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_hydra_value, value))}]"
    text = str(value)
    if _PLAIN.fullmatch(text) and text.lower() not in ("true", "false", "null", "inf", "nan"):
        return text
    # Quoted for Hydra's grammar, with ${ escaped so that OmegaConf does not interpolate it.
    return "'" + re.sub(r"(\\*)('|\$\{|\Z)", _escape, text) + "'"


def _escape(match: re.Match[str]) -> str:
    """Backslashes are doubled only before a quote, before ${, and at the end of the text."""
    backslashes, special = match[1], match[2]
    return backslashes * 2 + (f"\\{special}" if special else "")
