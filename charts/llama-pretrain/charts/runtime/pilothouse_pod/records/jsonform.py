"""Dataclasses to and from JSON.

Reading is lenient, because the JSON is stored data: keys may be camelCase, unknown ones are ignored, and a missing one
takes the field's default. A new field therefore needs a default.
"""

import dataclasses
import functools
import json
import re
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def load(cls: type[T], data: Any) -> T:
    """Build `cls` from parsed JSON. Raises ValueError if the data has another shape."""
    if not isinstance(data, dict):
        raise ValueError(f"expected an object for {cls.__name__}, found {type(data).__name__}")
    given = {_snake_case(key): value for key, value in data.items()}
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    try:
        return cls(**{f.name: _convert(f.type, given[f.name]) for f in fields if given.get(f.name) is not None})
    except TypeError as error:
        raise ValueError(f"{cls.__name__}: {error}") from error


def _convert(kind: Any, value: Any) -> Any:
    origin = typing.get_origin(kind)
    if origin in (types.UnionType, typing.Union):
        return _convert(typing.get_args(kind)[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return load(kind, value)
    expected = {tuple: (list, tuple), float: (int, float)}.get(origin or kind, origin or kind)
    if not issubclass(type(value), expected):
        raise TypeError(f"{value!r:.60} is not {kind}")
    if origin is tuple:
        return tuple(_convert(typing.get_args(kind)[0], item) for item in value)
    return value


@functools.lru_cache(1024)
def _snake_case(name: str) -> str:
    return re.sub("(?=[A-Z])", "_", name).lower()


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))


def dump(record: Any) -> bytes:
    return json.dumps(dataclasses.asdict(record), indent=1).encode() + b"\n"
