"""What a later phase takes from the one before on the real Megatron-Bridge, and what it may change."""

import json

import pytest
from tiny_runs import STILL, run_of, write_inputs

from pilothouse.report.build import report_for
from pilothouse_pod.records.proof import read_proof
from support.small_model import Loaded

pytestmark = [pytest.mark.timeout(900), pytest.mark.thorough]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("carried"))


def error_of(folder, checkpoint):
    """The mean distance between transformers' loss at each token and the trainer's."""
    import torch

    proof = read_proof(checkpoint)
    tokens = torch.tensor(proof.tokens)
    logits = Loaded(folder).model(input_ids=tokens[:, :-1]).logits
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")
    return (losses - torch.tensor(proof.losses)).abs().mean().item()


def test_weights_go_on_under_another_rope_and_the_export_gives_the_trainers_loss(work):
    rope = {"base": 50, "yarnFactor": 4, "originalLength": 16}
    run = run_of(work, "longer", "dense", 2, more=STILL | {"rope": rope, "export": {"enabled": True}})
    checkpoint, config = run.out / "checkpoints/iter_0000002", json.loads((run.out / "export/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["max_position_embeddings"]) == (50, 4, 64)
    assert 5 * error_of(run.out / "export", checkpoint) < error_of(work / "dense", checkpoint)
    assert not [event for event in report_for(str(run.out)).events if event["kind"] != "stall"]
