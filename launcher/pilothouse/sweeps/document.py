"""Reading a matrix file into its `spec` and the rows of its `products`."""

import datetime
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pilothouse.errors import InputError
from pilothouse.sweeps.keys import flatten, is_data_mounts
from pilothouse.text import at_home, read_text
from pilothouse.yaml_files import parse_yaml

MAX_CASES = 10_000
MAX_KEYS = 200
_UPSTREAM_KEYS = ("type", "format_version", "maintainers", "loggers", "launchers")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
YamlPath = tuple[str | int, ...]  # the keys and indexes that lead to a value


@dataclass(frozen=True)
class ProductRow:
    """A row of `products`, joined with the rows that it is nested in."""

    place: YamlPath
    choices: dict[str, list[Any]]

    @property
    def nested(self) -> bool:
        return len(self.place) > 2

    def combinations(self) -> Iterator[dict[str, Any]]:
        for chosen in itertools.product(*self.choices.values()):
            yield dict(zip(self.choices, chosen, strict=True))


class MatrixFile:
    def __init__(self, path: str | Path) -> None:
        self.path = at_home(path)
        self._text = read_text(path)
        self.data_mounts: set[str] = set()
        top = parse_yaml(self._text, str(path))
        if not isinstance(top, dict) or not isinstance(top.get("spec"), dict):
            raise InputError(f"{path} is not a matrix: it needs a `spec` map, and usually a `products` list")
        for key in top:
            # A key that starts with . or x- is the usual home of YAML anchors.
            if key not in ("spec", "products", *_UPSTREAM_KEYS) and not str(key).startswith((".", "x-")):
                raise self.error((key,), f"{key!r} is not a key of a matrix; put it under spec or products")
        if str(top.get("format_version", 1)) not in ("1", "1.0"):
            raise self.error(("format_version",), f"format_version is {top['format_version']!r}; only 1 is known")
        self.spec = self.settings(self._plain(top["spec"], ("spec",)), ("spec",))
        products = self._plain(top.get("products"), ("products",))
        self.rows = [ProductRow(("spec",), {})] if products is None else list(self._rows(products, ("products",), {}))
        count = sum(math.prod(map(len, row.choices.values())) for row in self.rows)
        if count > MAX_CASES:
            shown = f"{count:,}" if count < 1e15 else "too many"
            raise self.error(
                ("products",), f"products gives {shown} cases and the limit is {MAX_CASES:,}; split the file"
            )

    def settings(self, values: dict[str, Any], place: YamlPath) -> dict[str, Any]:
        """`values` by dotted keys, without Megatron-LM's data mounts."""
        flat: dict[str, Any] = {}
        if is_data_mounts("artifacts", values.get("artifacts")):
            self.data_mounts.update(values["artifacts"])
            values = {key: value for key, value in values.items() if key != "artifacts"}
        for key, value in flatten(values):
            if key in flat:
                raise self.error((*place, key), f"{key} is set twice, once nested and once dotted; keep one")
            flat[key] = value
        if len(flat) > MAX_KEYS:
            raise self.error(place, f"there are {len(flat):,} keys and the limit is {MAX_KEYS}; use fewer")
        return flat

    def _rows(self, rows: Any, place: YamlPath, outer: dict[str, list[Any]]) -> Iterator[ProductRow]:
        if not isinstance(rows, list) or not rows:
            raise self.error(place, "products must list at least one row, such as `- {tp_size: [1, 2]}`")
        for index, row in enumerate(rows):
            here = (*place, index)
            if not isinstance(row, dict):
                raise self.error(here, f"the row {row!r:.60} is not a map; write `- {{key: [value, value]}}`")
            choices = dict(outer)
            own = {key: value for key, value in row.items() if key != "products"}
            for key, value in self.settings(own, here).items():
                if value == []:
                    raise self.error((*here, key), f"{key} has no values, which would drop the row; list at least one")
                # Megatron-LM's cadence is one value that happens to be a list.
                choices[key] = value if isinstance(value, list) and key != "cadence" else [value]
            if len(choices) > MAX_KEYS:
                raise self.error(here, f"there are {len(choices):,} keys and the limit is {MAX_KEYS}; use fewer")
            if "products" in row:
                yield from self._rows(row["products"], (*here, "products"), choices)
            else:
                yield ProductRow(here, choices)

    def _plain(self, value: Any, place: YamlPath) -> Any:
        """The value in JSON's types, which is how Helm and the results get it."""
        if isinstance(value, dict):
            return {str(key): self._plain(item, (*place, str(key))) for key, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item, (*place, index)) for index, item in enumerate(value)]
        if isinstance(value, datetime.date):
            return str(value)
        if value is None or isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 1e30):
            return value
        raise self.error(place, "this value is not text, an ordinary number, a list or a map; quote it")

    def error(self, place: YamlPath, message: str, line_in_value: int = 0) -> InputError:
        return InputError(f"{self.path}, line {self.line(place, line_in_value)}: {message}")

    def line(self, place: YamlPath, line_in_value: int = 0) -> int:
        """The line of the deepest part of `place` that the file spells out."""
        node: Any = yaml.compose(self._text, _LOADER)
        line = node.start_mark.line
        for part in place:
            if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                node = node.value[part]
                line = node.start_mark.line
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if f"{part}.".startswith(f"{key.value}."):
                        node, line = value, key.start_mark.line
                        break
        if getattr(node, "style", "") == "|":  # a block's text begins on the line after its key
            line += 1 + line_in_value
        return int(line + 1)
