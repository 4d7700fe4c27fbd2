"""Expanding a matrix into its cases, and choosing among them."""

import fnmatch
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError
from pilothouse.sweeps.document import MatrixFile, ProductRow
from pilothouse.sweeps.expressions import TemplateError, parse_template
from pilothouse.sweeps.keys import is_template
from pilothouse_pod.records.formatting import did_you_mean

MAX_EXPANDED_CHARACTERS = 100_000_000
MAX_NAME_CHARACTERS = 250
MAX_REFERENCE_DEPTH = 8
# Megatron-LM's runner supplies these. The folders are shell variables, so a script's text is the same everywhere.
_BUILT_IN_KEYS = {
    "assets_dir": "${PILOTHOUSE_OUTPUT_DIR}",
    "artifacts_dir": "${ARTIFACT_DIR:-$PILOTHOUSE_OUTPUT_DIR}",
    "n_repeat": 1,
}
_SCHEDULE_KEYS = ("scope", "cadence")


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    values: dict[str, Any]  # by dotted key, with the templates filled in
    row: ProductRow
    swept: tuple[str, ...]  # the keys that its row sets
    referenced: frozenset[str]  # the keys that the templates of the spec and of its row mention

    @property
    def script(self) -> str | None:
        return self.values.get("script")

    @property
    def recipe(self) -> str | None:
        return self.values.get("recipe")


@dataclass(frozen=True, kw_only=True)
class Matrix:
    document: MatrixFile
    cases: tuple[Case, ...]  # those that the filters chose
    all_names: frozenset[str]

    @property
    def path(self) -> Path:
        return self.document.path

    def error(self, case: Case, message: str) -> InputError:
        return self.document.error(case.row.place, f"case {case.name}: {message}")


def load_matrix(path: str | Path, filters: Sequence[str] = ()) -> Matrix:
    """A filter is KEY=VALUE[,VALUE...], or a name, a part of one or a glob. A case needs every value and any name."""
    document = MatrixFile(path)
    cases = list(_expand(document))
    chosen = _unique(document, _select(cases, filters))
    return Matrix(document=document, cases=tuple(chosen), all_names=frozenset(case.name for case in cases))


def _expand(document: MatrixFile) -> Iterator[Case]:
    characters_left = MAX_EXPANDED_CHARACTERS
    in_spec = set(_spec_references(document))
    for row in document.rows:
        for combination in row.combinations():
            chosen = document.settings(combination, row.place)
            filler = _TemplateFiller(document, row, chosen, characters_left)
            values = {key: filler.lookup(key) for key in filler.raw}
            characters_left = filler.characters_left
            name = values.pop("name", None) or _default_name(values, chosen, document.path)
            if not name.isprintable() or not name.strip() or len(name) > MAX_NAME_CHARACTERS:
                rule = f"a name is one line of up to {MAX_NAME_CHARACTERS} printable characters"
                raise document.error(row.place, f"the name {name!r:.80} is not allowed; {rule}")
            if bool(values.get("script")) == bool(values.get("recipe")):
                raise document.error(row.place, f"case {name} needs a script or a recipe, and not both")
            referenced = frozenset(filler.referenced | in_spec)
            yield Case(name=name, values=values, row=row, swept=tuple(chosen), referenced=referenced)


def _spec_references(document: MatrixFile) -> Iterator[str]:
    """The keys that the templates in `spec` mention. Parsing them also checks those that every row overrides."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            yield from texts(list(value.values()))
        elif isinstance(value, list):
            for item in value:
                yield from texts(item)
        elif isinstance(value, str):
            yield value

    for key, value in document.spec.items():
        if not is_template(key):
            continue
        for text in texts(value):
            try:
                yield from parse_template(text).keys
            except TemplateError as error:
                raise document.error(("spec", key), f"in {key}, {error}", error.line) from error


class _TemplateFiller:
    """Fills in one case's templates, which may mention each other in any order."""

    def __init__(self, document: MatrixFile, row: ProductRow, chosen: dict[str, Any], characters_left: int) -> None:
        self.document, self.row, self.chosen, self.characters_left = document, row, chosen, characters_left
        cleared = tuple(f"{key}." for key, value in chosen.items() if not value)  # such as `check.reshard: [null]`
        self.raw = {key: value for key, value in document.spec.items() if not key.startswith(cleared)} | chosen
        self.filled = {key: value for key, value in {**_BUILT_IN_KEYS, **self.raw}.items() if not is_template(key)}
        self.referenced: set[str] = set()
        self.pending: list[str] = []

    def lookup(self, key: str) -> Any:
        if key not in self.filled:
            raw = self.raw[key]
            if key in self.pending or len(self.pending) > MAX_REFERENCE_DEPTH:
                chain = " -> ".join([*self.pending, key])
                raise self._error(key, f"{chain} is a circle, or longer than {MAX_REFERENCE_DEPTH} keys; break it")
            is_text = key in ("name", "script", "recipe")
            if is_text and isinstance(raw, dict | list):
                raise self._error(key, "it must be text; put quotes around a value that starts with { or [")
            self.pending.append(key)
            try:
                self.filled[key] = self._fill(str(raw) if is_text and raw is not None else raw, is_text)
            except TemplateError as error:
                raise self._error(key, str(error), error.line) from error
            self.pending.pop()
        return self.filled[key]

    def _fill(self, value: Any, is_text: bool = False) -> Any:
        if isinstance(value, dict):
            value = {key: self._fill(item) for key, item in value.items()}
        elif isinstance(value, list):
            value = [self._fill(item) for item in value]
        elif isinstance(value, str) and ("{" in value or "}" in value):
            template = parse_template(value)
            self.referenced |= template.keys
            self.characters_left -= len(value)
            value = template.text(self.lookup) if is_text else template.value(self.lookup)
        self.characters_left -= 20 + len(str(value))
        if self.characters_left < 0:
            raise TemplateError(f"the cases exceed the limit of {MAX_EXPANDED_CHARACTERS:,} characters; split the file")
        return value

    def _error(self, key: str, message: str, line: int = 0) -> InputError:
        if key in self.chosen:
            return self.document.error((*self.row.place, key), f"in {key}, {message}")
        row = f" (for the row on line {self.document.line(self.row.place)})" if self.chosen else ""
        return self.document.error(("spec", key), f"in {key}{row}, {message}", line)


def _default_name(values: dict[str, Any], chosen: dict[str, Any], path: Path) -> str:
    parts = [f"{key.rsplit('.', 1)[-1]}{values[key]}" for key in chosen if key not in ("name", "recipe", "script")]
    return "_".join([Path(values.get("recipe") or path).stem, *parts])


def _unique(document: MatrixFile, cases: list[Case]) -> list[Case]:
    named: dict[str, Case] = {}
    for case in cases:
        first = named.setdefault(case.name, case)
        if first is case:
            continue
        differing = [key for key in {**first.values, **case.values} if first.values.get(key) != case.values.get(key)]
        if case.row.nested and differing and set(differing) <= set(_SCHEDULE_KEYS):
            continue  # Megatron-LM's nested files list a test once for each schedule that it runs on
        key = next((key for key in differing if key in (*case.swept, *first.swept)), None)
        advice = f"put {{{key}}} in the name, or choose one with --filter {key}=VALUE" if key else "remove one"
        other = document.line(first.row.place)
        raise document.error(case.row.place, f"the name {case.name} is a duplicate of one from line {other}; {advice}")
    return list(named.values())


def _select(cases: list[Case], filters: Sequence[str]) -> list[Case]:
    names = {case.name for case in cases}
    patterns = [text for text in filters if "=" not in text or text in names]
    chosen = cases
    if patterns:
        wanted = set().union(*(_matching(names, pattern) for pattern in patterns))
        chosen = [case for case in cases if case.name in wanted]
    for condition in filters:
        if condition in patterns:
            continue
        key, _, text = condition.partition("=")
        key = key.strip()
        keys = {known for case in cases for known in case.values}
        if key not in keys:
            raise InputError(f"no case has the key {key}; {did_you_mean(key, sorted(keys)) or 'check --filter'}")
        words = {word.strip().lower() for word in (text, *text.split(","))}
        chosen = [case for case in chosen if words & _spellings(case.values.get(key))]
    if not chosen:
        raise InputError(f"none of the {len(cases)} cases matches --filter {' --filter '.join(filters)}; loosen it")
    return chosen


def _matching(names: set[str], pattern: str) -> set[str]:
    if pattern in names:
        return {pattern}
    found = {name for name in names if pattern in name or fnmatch.fnmatchcase(name, pattern)}
    if not found:
        raise InputError(f"no case's name matches --filter {pattern}; `pilothouse matrix expand` lists the names")
    return found


def _spellings(value: Any) -> set[str]:
    """The words by which a filter can name the value."""
    if isinstance(value, list):
        return set().union(*map(_spellings, value))
    words = {str(value).lower(), json.dumps(value)}
    if value in (0, 1):
        words |= {str(int(value)), str(bool(value)).lower()}
    return words
