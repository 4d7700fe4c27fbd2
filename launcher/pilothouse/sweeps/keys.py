"""What the keys of a case mean: a value of the chart, a check, or a variable for the templates."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from pilothouse.paths import CHART
from pilothouse.yaml_files import parse_yaml

CHECK = "check"
RESHARD_SIZES = ("tp", "pp", "cp", "vp", "ep", "etp", "gpus")
SIZE_KEYS = ("nodes", "gpus", "time_limit")
# Megatron-LM selects cases by these, so they are allowed even if no template uses them.
LABELS = ("scope", "cadence", "environment", "platforms", "test_case", "tags")
_CHECK_GROUPS = {
    CHECK: {
        **dict.fromkeys(("golden", "resume", "throughput", "floor", "tolerance")),
        "reshard": dict.fromkeys(RESHARD_SIZES),
    }
}


@functools.cache
def _groups() -> dict[str, Any]:
    """The chart's defaults, in which a map is a group of values and anything else is one value."""
    return {**parse_yaml((CHART / "values.yaml").read_text(), "values.yaml"), **_CHECK_GROUPS}


def is_check(key: str) -> bool:
    return key.split(".")[0] == CHECK


def is_setting(key: str) -> bool:
    """Whether the key is for the chart or a check. Any dotted key counts, so that the chart refuses a misspelt one."""
    return "." in key or key in _groups()


def is_template(key: str) -> bool:
    """Whether `{...}` is filled in. As in Megatron-LM, not in variables, which often hold shell or JSON braces."""
    return key in ("name", "script", "recipe", *SIZE_KEYS) or is_setting(key)


def is_data_mounts(key: str, value: Any) -> bool:
    """In Megatron-LM, `artifacts` maps mount paths to NVIDIA's data sets. In our chart it is a group of values."""
    return key == "artifacts" and isinstance(value, dict) and all(str(path).startswith("/") for path in value)


def flatten(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Dotted keys for nested groups, so that `training: {steps: 5}` and `training.steps: 5` are one key."""
    for key, value in values.items():
        group: Any = _groups()
        for part in key.split("."):
            group = group.get(part) if isinstance(group, dict) else None
        if isinstance(group, dict) and isinstance(value, dict):
            yield from flatten({f"{key}.{child}": item for child, item in value.items()})
        else:
            yield key, value


@functools.cache
def setting_names() -> tuple[str, ...]:
    return tuple(key for key, _ in flatten(_groups()))
