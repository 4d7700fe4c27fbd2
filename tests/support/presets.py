"""NVIDIA's presets, and the run of each from one call of Helm."""

import functools

from pilothouse.clients.request import Request
from pilothouse.values.rank_preview import preview_of
from pilothouse.values.rendering import resolve_many
from pilothouse.values.tables import csv_table, yaml_table
from pilothouse_pod.spec.overrides import LAUNCHER_VARIABLES

PLATFORMS = {row["gpu"]: name for name, row in yaml_table("platforms.yaml").items() if name != "local"}


def presets_of(engine):
    keys = ("model", "task", "gpu", "precision", "variant")
    return {"|".join(row[key] for key in keys): row for row in csv_table(f"presets-{engine}.csv")}


PRESETS = presets_of("bridge")


@functools.cache
def preset_runs(engine):
    def values(row):
        chosen = {f"training.{name}": row[name] or None for name in ("model", "task", "precision", "variant")}
        chosen |= {"training.precision": "fp8_cs"} if row["precision"] == "fp8" else {}
        chosen |= {"platform": PLATFORMS[row["gpu"]], "training.engine": engine, "artifacts.bucket": "logs"}
        return Request(name="run").with_values(chosen).documents[0]

    rows = presets_of(engine)
    return dict(zip(rows, resolve_many([values(row) for row in rows.values()]), strict=True))


def preset_preview(key):
    return preview_of(preset_runs("bridge")[key], dict.fromkeys(LAUNCHER_VARIABLES, "0"))
