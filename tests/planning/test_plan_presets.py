import pytest

from pilothouse.clients.request import Request
from pilothouse.planning.cost.memory import DOES_NOT_FIT, GIB, MARGIN, RESERVED_BYTES
from pilothouse.planning.placement import derived_slice_size
from pilothouse.planning.plan import plan_for
from pilothouse.values.tables import csv_table

H100_BYTES = 80 * GIB


def distinct_presets():
    """Variants that differ only in name are planned once."""
    rows = {}
    for engine in ("bridge", "nemo2"):
        for row in csv_table(f"presets-{engine}.csv"):
            name = "-".join([engine, *list(row.values())[:5]])
            rows[engine, *{**row, "variant": ""}.values()] = pytest.param(engine, row, id=name)
    return list(rows.values())


@pytest.mark.parametrize(("engine", "row"), distinct_presets())
def test_every_preset_is_valid_and_fits_its_own_hardware(engine, row):
    values = {
        "platform": row["gpu"],
        "training.engine": engine,
        "training.model": row["model"],
        "training.task": row["task"],
        "training.precision": "fp8_cs" if row["precision"] == "fp8" else row["precision"],
        "training.variant": row["variant"] or None,
        "artifacts.bucket": "runs",
    }
    plan = plan_for(Request(name="preset").with_values(values))
    assert plan.problems == ()
    assert plan.run.problems == ()
    if plan.run.platform.nodes_per_rack > 1:
        assert derived_slice_size(plan.run) == plan.run.slice_size
    if plan.run.model.linear_attention:
        return
    assert plan.memory.verdict != DOES_NOT_FIT
    if row["gpu"] == "h100":  # a3ultra has H200s, but these were tuned for less
        assert plan.memory.peak_bytes <= (1 + MARGIN) * (H100_BYTES - RESERVED_BYTES)
