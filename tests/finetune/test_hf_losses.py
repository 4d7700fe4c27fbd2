"""Scoring a folder a layer at a time, against transformers with the whole model. tests/models has every family."""

import json

import pytest
import torch
from model_configs import tiny
from safetensors.torch import load_file, save_file

from pilothouse_pod.engines.hf_losses import score, scores_of
from support.small_model import TOKENS, Loaded, random_model, write_model

pytestmark = pytest.mark.thorough
SEQUENCES = ((5, 99, 7, 300, 12, 8, 41), (9, 9, 1000))


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("losses") / "smol")


@pytest.fixture
def experts(tmp_path, smol):
    return random_model(tmp_path / "experts", tiny("qwen3_moe", vocab_size=TOKENS), smol)


def assert_as_whole(scores, folder):
    model = Loaded(folder).model
    assert scores.tokens, scores
    for tokens, losses in zip(map(torch.tensor, scores.tokens), scores.losses, strict=True):
        logits = model(input_ids=tokens[None, :-1]).logits[0]
        expected = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
        assert losses == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_source_is_scored_on_text_through_its_own_tokenizer(smol):
    scores = scores_of(smol, None, None)
    assert_as_whole(scores, smol)
    assert Loaded(smol).tokenizer.decode(scores.tokens[0]).startswith("The tide")


def test_the_program_scores_a_proofs_sequences_of_any_length(experts):
    scores = score(experts, tokens=SEQUENCES)
    assert scores.tokens == SEQUENCES
    assert_as_whole(scores, experts)


def test_an_adapter_is_scored_on_its_base(smol, tmp_path):
    from peft import LoraConfig, get_peft_model

    settings = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    base = Loaded(smol)
    get_peft_model(base.model, settings).save_pretrained(tmp_path)
    base.tokenizer.save_pretrained(tmp_path)
    scores = scores_of(smol, tmp_path, SEQUENCES)
    assert_as_whole(scores, tmp_path)
    assert scores.losses[0] != pytest.approx(scores_of(smol, None, SEQUENCES).losses[0], abs=0.01)


@pytest.mark.parametrize(
    ("dropped", "missing"),
    [
        ("lm_head.weight", "lm_head.weight"),
        ("model.layers.1.mlp.experts.2.down_proj.weight", "model.layers.1.mlp.experts.down_proj"),
    ],
)
def test_a_missing_weight_is_named(experts, dropped, missing):
    weights = load_file(experts / "model.safetensors")
    save_file({name: each.clone() for name, each in weights.items() if name != dropped}, experts / "other.safetensors")
    (experts / "model.safetensors").unlink()
    assert scores_of(experts, None, SEQUENCES).missing == (missing,)


@pytest.mark.parametrize(
    "claims", [{"model_type": "own"}, {"architectures": ["OwnLM"]}, {"quantization_config": {"quant_method": "awq"}}]
)
def test_a_model_that_transformers_might_compute_otherwise_is_not_scored(experts, claims):
    (experts / "config.json").write_text(json.dumps(json.loads((experts / "config.json").read_text()) | claims))
    with pytest.raises(ValueError, match=r"own|OwnLM|awq"):
        scores_of(experts, None, SEQUENCES)
