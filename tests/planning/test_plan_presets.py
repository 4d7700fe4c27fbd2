import pytest

from pilothouse.planning.cost.memory import DOES_NOT_FIT, GIB, MARGIN, RESERVED_BYTES
from pilothouse.planning.plan import make_plan
from pilothouse_pod.spec.sizes import derived_slice_size
from support.presets import preset_runs, presets_of

H100_BYTES = 80 * GIB


@pytest.mark.parametrize(
    ("engine", "key"), [(engine, key) for engine in ("bridge", "nemo2") for key in presets_of(engine)]
)
def test_every_preset_is_valid_and_fits_its_own_hardware(engine, key):
    plan = make_plan(preset_runs(engine)[key])
    assert plan.problems == ()
    assert plan.run.problems == ()
    if plan.run.platform.nodes_per_rack > 1:
        assert derived_slice_size(plan.run) == plan.run.slice_size
    assert plan.memory.verdict != DOES_NOT_FIT
    if plan.run.platform.gpu == "h100":  # a3ultra has H200s, but these were tuned for less
        assert plan.memory.peak_bytes <= (1 + MARGIN) * (H100_BYTES - RESERVED_BYTES)
