"""NVIDIA's Megatron-Bridge presets, and a render of each."""

import functools

from pilothouse.values.tables import csv_table, yaml_table
from support.commands import chart

PLATFORMS = {row["gpu"]: name for name, row in yaml_table("platforms.yaml").items() if name != "local"}
PRESETS = {
    "|".join(row[key] for key in ("model", "task", "gpu", "precision", "variant")): row
    for row in csv_table("presets-bridge.csv")
}


@functools.cache
def rendered_preset(key):
    row = PRESETS[key]
    values = {f"training.{name}": row[name] or None for name in ("model", "task", "precision", "variant")}
    return chart(platform=PLATFORMS[row["gpu"]], values=values | {"artifacts.bucket": "logs"})
