"""Reading the tables of models, platforms, presets and published results."""

import csv
import functools
import re
from typing import Any

from pilothouse.errors import InputError
from pilothouse.paths import DATA, LAUNCHER_DATA
from pilothouse.yaml_files import parse_yaml


@functools.cache
def yaml_table(name: str) -> dict[str, Any]:
    return dict(parse_yaml((DATA / name).read_text(), name))


@functools.cache
def csv_table(name: str) -> tuple[dict[str, str], ...]:
    folder = LAUNCHER_DATA if name == "published.csv" else DATA
    with (folder / name).open(newline="") as file:
        return tuple(csv.DictReader(file))


def link_speeds(platform: str) -> tuple[float, float]:
    """Bytes a second for one GPU in one direction, over NVLink and over RDMA."""
    links = yaml_table("platforms.yaml")[platform]["linkGbPerS"]
    return links["nvlink"] * 1e9, links["rdma"] * 1e9


def platform_name(text: str) -> str:
    """The table's name for a platform as the user typed it: A4X, gb200, a4x_max."""
    wanted = re.sub("[^a-z0-9]", "", text.lower()).removeprefix("nvidia")
    platforms = yaml_table("platforms.yaml")
    for name, row in platforms.items():
        if wanted in (name.replace("-", ""), *row["aliases"]):
            return name
    raise InputError(f"platform {text!r} is not supported; use one of {', '.join(platforms)}")
