"""What a later phase takes from the one before on the real Megatron-Bridge, and what it may change."""

import json
import shutil

import pytest
from tiny_runs import RECORDER, STILL, run_of, seen, train, write_inputs

from pilothouse.data_review.documents import documents_of
from pilothouse.report.build import report_for
from pilothouse_pod.records.proof import read_proof
from support.commands import cli
from support.launchers import Finished
from support.small_model import SEEN, Loaded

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


def tokens_of(run):
    return [token for rows in seen(run).values() for row, _ in rows for token in row]


def test_text_goes_on_through_a_phase_with_its_own_config_and_one_with_another_template(work, tmp_path):
    (work / "recorder.py").write_text(RECORDER)
    (work / "chat.jsonl").write_text(SEEN)
    config = json.loads((work / "dense/config.json").read_text())
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    chatty = shutil.copytree(work / "tokenizer", work / "chatty")
    (chatty / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    text = {"raw": [str(work / "text.jsonl")], "heldOut": 0.2, "tokenizer": str(work / "tokenizer")}
    chat = {"task": "sft", "data": {"chat": [str(work / "chat.jsonl")], "tokenizer": str(chatty)}}
    phases = [
        {"name": "main", "training": {"steps": 3, "validation": {"interval": 3, "batches": 4}}},
        {"name": "long", "inherit": "weights", "training": {"sequenceLength": 128, "modelConfig": json.dumps(config)}},
        {"name": "chat", "training": chat | {"sequenceLength": 256}},
        {"name": "back", "training": {"data": {"heldOut": 0}}},
    ]
    training, options = {"weights": "random", "data": text, "steps": 2}, {"patch": work / "recorder.py"}
    run = train(tmp_path / "phased", work / "dense", training, values={"phases": phases}, **options)
    single = train(tmp_path / "single", work / "dense", training | {"steps": 9}, **options)
    main, long, _, back = (Finished(run.outcome, run.out / "phases" / each["name"], run.watcher) for each in phases)

    assert tokens_of(main) + tokens_of(long) + tokens_of(back) == tokens_of(single)
    assert len(list(tmp_path.glob("prepared/data/*/*/*.bin"))) == 1
    checkpoint = back.out / "checkpoints/iter_0000002"
    assert error_of(run.out / "export", checkpoint) < 0.01
    assert Loaded(run.out / "export").model.config.rope_parameters["factor"] == 4
    for phase in (long, back):
        assert not [event for event in report_for(str(phase.out)).events if event["kind"] != "stall"]

    moved = shutil.move(run.out, tmp_path / "moved")
    used = [cli("prepared", folder, "--json").json for folder in (tmp_path / "prepared", moved, moved / "phases/long")]
    assert used[0] == used[1] == used[2]
    for folder, step, steps in ((moved / "phases/back", 2, [9]), (moved, 3, [3]), (moved, 4, [4, 5]), (moved, 9, [9])):
        ours = {each.text for each in documents_of(str(folder), step, pytest.fail)}
        assert ours == {each.text for n in steps for each in documents_of(str(single.out), n, pytest.fail)}
    assert "assistant: " in documents_of(str(moved), 6, pytest.fail)[0].text
