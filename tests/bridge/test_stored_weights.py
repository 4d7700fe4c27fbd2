"""Reading single weights from what torch's own writer saved. Megatron's formats are in test_what_is_exported.py."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributed import checkpoint

from pilothouse_pod.engines.bridge.saved import Saved
from pilothouse_pod.engines.bridge.stored_weights import StoredWeights, WeightError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
NUMBERS = torch.arange(24.0).view(4, 6)
WEIGHTS = {
    "plain": NUMBERS.bfloat16(),
    "wide": NUMBERS,
    "half": NUMBERS.half(),
    "transposed": NUMBERS.T.contiguous().T,
    "fc_w": NUMBERS[:2],
    "fc_v": NUMBERS[2:],
    "output_layer.weight": NUMBERS,
    "mlp.linear_fc1.weight": NUMBERS,
}


@pytest.fixture
def stored(tmp_path):
    checkpoint.save({"model": {f"module.{name}": each for name, each in WEIGHTS.items()}}, checkpoint_id=tmp_path)
    model = SimpleNamespace(config=SimpleNamespace(gated_linear_unit=True))
    return StoredWeights(Saved(tmp_path, {"model": {"tensor_model_parallel_size": 2}}), model)


@pytest.mark.parametrize("name", ["plain", "wide", "half", "transposed", "fc"])
def test_a_weight_comes_in_the_models_type_however_it_was_stored(stored, name):
    weight = stored.read(name, NUMBERS.bfloat16().to("meta"))
    assert (weight.dtype, weight.tolist()) == (torch.bfloat16, NUMBERS.tolist())


@pytest.mark.parametrize("rows", [3, 6])
def test_a_vocabulary_is_cut_or_filled_with_zeros(stored, rows):
    expected = torch.cat([NUMBERS, torch.zeros(2, 6)])[:rows]
    assert torch.equal(stored.read("output_layer.weight", expected), expected)


@pytest.mark.parametrize(("name", "rows"), [("absent", 4), ("plain", 3), ("mlp.linear_fc1.weight", 4)])
def test_a_weight_that_is_absent_or_of_another_shape_or_order_is_an_error(stored, name, rows):
    with pytest.raises(WeightError, match=name):
        stored.read(name, NUMBERS[:rows])
