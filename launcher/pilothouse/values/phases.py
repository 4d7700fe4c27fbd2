"""The entries of `phases` in a request, and messages about them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.values.inputs import value_of
from pilothouse.values.origins import leaves
from pilothouse.values.rendering import given_values

T = TypeVar("T", bound=Hashable)
Entry = dict[str, Any]
# An entry that has one key of a group hides all of them, as _programme.tpl drops the others.
_GROUPS = (
    {"training.steps", "training.tokens", "training.epochs"},
    {"training.data.raw", "training.data.paths", "training.data.chat"},
)


def has_phases(request: Request) -> bool:
    return bool(value_of(request, "phases"))


def entries_of(request: Request) -> list[Entry]:
    """As Helm merges them. What has another shape is left for the chart to refuse."""
    given = given_values(request).get("phases") if has_phases(request) else None
    return [each if isinstance(each, dict) else {} for each in given] if isinstance(given, list) else []


def in_entry(index: int, assignment: str) -> str:
    """KEY=VALUE, as --set takes it for that entry of `phases`."""
    return f"phases[{index}].{assignment}"


def hidden_values(request: Request, typed: Mapping[str, str]) -> Iterator[str]:
    """A notice for each typed value that some phases set for themselves. `typed` has each key's flag, or --set.

    Raises InputError for a flag that reaches no phase.
    """
    entries = entries_of(request) if any(key.startswith(("training.", "workload.")) for key in typed) else []
    own = [{key for key, _ in leaves(entry)} for entry in entries]
    for key, flag in typed.items():
        group = next((each for each in _GROUPS if key in each), {key})
        hiding = [index for index, keys in enumerate(own) if keys & group]
        if not hiding:
            continue
        names = ", ".join(str(entries[index].get("name")) for index in hiding)
        what = f"--set {key}" if flag == "--set" else flag
        way_out = f"to change one, write --set '{in_entry(hiding[0], min(own[hiding[0]] & group))}=VALUE'"
        if len(hiding) == len(entries) and flag != "--set":
            raise InputError(f"{what} would change nothing, as every phase has its own; {way_out}")
        yield f"{what} does not reach the phases that have their own: {names}; {way_out}"


def each_once(by_phase: Mapping[str, Iterable[T]]) -> Iterator[tuple[str, T]]:
    """Each item, after words such as "phases a, b: " unless every phase has it."""
    phases: dict[T, dict[str, None]] = {}
    for phase, items in by_phase.items():
        for item in items:
            phases.setdefault(item, {})[phase] = None
    for item, names in phases.items():
        whose = f"{'phases' if len(names) > 1 else 'phase'} {', '.join(names)}: "
        yield whose if len(names) < len(by_phase) else "", item


def texts_once(by_phase: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    return tuple(whose + text for whose, text in each_once(by_phase))


def index_of(name: str, names: Sequence[str]) -> int:
    """Of the phase that --phase names."""
    if name not in names:
        way_out = f"use one of {', '.join(names)}" if any(names) else "these values have no phases, so leave it out"
        raise InputError(f"--phase {name:.60} names no phase; {way_out}")
    return names.index(name)
