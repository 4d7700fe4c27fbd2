"""Editing a programme's stored values. Helm replaces a list whole, so its entries are matched by their names here."""

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from pilothouse.clients.kube_kinds import dig
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.values import origins
from pilothouse.values.rendering import given_values, require_schema
from pilothouse_pod.spec.recipe import Tree

Changes = dict[str, tuple[str | None, str | None]]  # key -> its value before and after

_OF_A_PHASE = ("training", "workload", "inherit", "from")
# What commands write to an entry, and the user's file therefore lacks: the layout that was chosen, and a rollback.
_CHOSEN = (
    *("workload.gpus", "training.parallelism", "training.microBatchSize", "training.globalBatchSize", "training.fsdp"),
    *("training.recompute", "training.offloadLayers", "training.cudaGraphs", "training.cudaGraphScope", "training.moe"),
)
_ROLLBACK = ("training.checkpoint.step", "training.checkpoint.rollbackId", "training.checkpoint.skipSteps")


def by_name(values: Tree) -> dict[str, Tree]:
    """What has another shape is left for the chart to refuse."""
    listed = values.get("phases")
    return (
        {str(each.get("name")): each for each in listed if isinstance(each, dict)} if isinstance(listed, list) else {}
    )


def parents(values: Tree) -> dict[str, str]:
    entries = by_name(values)
    return {name: entries[name].get("from") or before for before, name in zip(["", *entries], entries, strict=False)}


def top_level(values: Tree) -> Tree:
    return {key: value for key, value in values.items() if key != "phases"}


def with_entry(values: Tree, phase: str, changes: Mapping[str, Any]) -> Tree:
    """A copy with these dotted keys set in that phase's entry. None takes a key out of it."""
    values = copy.deepcopy(values)
    for key, value in changes.items():
        _put(by_name(values)[phase], key, value)
    return values


def _put(tree: Tree, key: str, value: Any) -> None:
    first, _, rest = key.partition(".")
    if rest:
        section = tree.get(first) or {}
        _put(section, rest, value)
        value = section or None
    if value is None:
        tree.pop(first, None)
    else:
        tree[first] = value


def take(tree: Tree, key: str) -> Any:
    """Removes a dotted key, and returns its value."""
    value = dig(tree, *key.split("."))
    if value is not None:
        _put(tree, key, None)
    return value


def edit_phase(stored: Tree, phase: str, asked: Request, programme: str) -> Tree:
    """Lays the request over one entry."""
    values = copy.deepcopy(stored)
    entry = by_name(values)[phase]
    given = given_values(asked.over(_request({key: entry[key] for key in _OF_A_PHASE if key in entry})))
    if others := sorted(given.keys() - set(_OF_A_PHASE)):
        raise InputError(
            f"{others[0]} is not set for one phase, which has only {', '.join(_OF_A_PHASE)}; "
            f"give it to `pilothouse update {programme}`"
        )
    entry.update(given)
    require_schema(_request(values))
    return values


def edit_all(stored: Tree, asked: Request, begun: Collection[str], ended: Collection[str]) -> Tree:
    """A file's list of phases replaces the stored one, and --set edits it."""
    values = copy.deepcopy(stored)
    if asked.documents:
        values = given_values(dataclasses.replace(_request(stored), documents=asked.over(_request(stored)).documents))
        require_schema(_request(values))
        old = by_name(stored)
        for name, entry in by_name(values).items():
            if name in ended and _plain(entry).items() <= _plain(old[name]).items():
                entry.update(copy.deepcopy(old[name]))
            elif name in begun:
                _carry_over(old[name], entry)
    if asked.sets or asked.set_strings or asked.set_files:
        values = given_values(dataclasses.replace(asked, documents=_request(values).documents))
        require_schema(_request(values))
    return values


def _carry_over(old: Tree, new: Tree) -> None:
    was_chosen = dig(old, "training", "parallelism") and not dig(new, "training", "parallelism")
    for key in (*_ROLLBACK, *(_CHOSEN if was_chosen else ())):
        value = dig(old, *key.split("."))
        if value is not None and dig(new, *key.split(".")) is None:
            _put(new, key, copy.deepcopy(value))


def _request(values: Tree) -> Request:
    return Request(name="given").with_values(values)


def as_stored_if_equal(stored: Tree, values: Tree) -> Tree:
    """--set keeps 0.5 as text, and the chart would take the same number from a file for a change."""
    values, old = copy.deepcopy(values), by_name(stored)
    for name, entry in by_name(values).items():
        if name in old and _plain(entry) == _plain(old[name]):
            entry.clear()
            entry.update(copy.deepcopy(old[name]))
    return values


def _plain(entry: Tree) -> dict[str, object]:
    """A null is kept, as it hides the top level's value."""

    def comparable(value: Any) -> object:
        if isinstance(value, list):
            return tuple(map(comparable, value))
        with contextlib.suppress(ValueError):
            return float(str(value))
        return str(value)

    return {key: comparable(value) for key, value in origins.leaves(entry)}


def key_in(phase: str, key: str) -> str:
    return f"phases[{phase}].{key}"


def differences(before: Tree, after: Tree) -> Changes:
    """An entry's keys are given by its name, since its place in the list may change."""
    found, old, new = origins.differences(top_level(before), top_level(after)), by_name(before), by_name(after)
    if list(old) != list(new):
        found["phases"] = ", ".join(old), ", ".join(new)
    for name, entry in new.items():
        found |= {key_in(name, key): pair for key, pair in entry_differences(old.get(name, {}), entry).items()}
    return found


def entry_differences(before: Tree, after: Tree) -> Changes:
    old, new, was, now = _plain(before), _plain(after), origins.shown(before), origins.shown(after)
    keys = (key for key in sorted(old | new) if old.get(key) != new.get(key) and key != "name")
    return {
        key: (was.get(key, "null") if key in old else None, now.get(key, "null") if key in new else None)
        for key in keys
    }
