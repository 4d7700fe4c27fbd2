"""Imports and exports on the real Megatron-Bridge: from any layout, under FSDP, and with faults that they must find."""

import json
import os
import shutil

import pytest
import torch
from tiny_runs import STILL, moved, run_of, write_inputs
from torch.distributed.checkpoint import FileSystemReader

from pilothouse_pod.records.proof import read_proof
from support.commands import cli
from support.small_model import TOKENS, Loaded

pytestmark = [pytest.mark.timeout(900), pytest.mark.thorough]
UNMENDED = pytest.mark.skipif("PILOTHOUSE_TEST_BRIDGE_LIB" in os.environ, reason="later releases have mended it")
EXPORT = {"export": {"enabled": True}}
# Both need Transformer Engine.
FSDP_ON_CPUS = ("model.init_model_with_meta_device=false", "model.gradient_accumulation_fusion=false")
PADS_THE_VOCABULARY = """
from megatron.bridge.training import setup
setup._validate_and_set_vocab_size = lambda model_vocab_size, **_: (model_vocab_size, True)
"""
SWAPS_GATE_AND_UP = """
import torch
from megatron.bridge.models.conversion.param_mapping import GatedMLPMapping
GatedMLPMapping.hf_to_megatron = lambda _, weights, module: torch.cat([weights["up"], weights["gate"]])
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("exported"))


def record_of(folder):
    return json.loads((folder / "pilothouse-export.json").read_text())


def patch_file(work, name, text):
    (work / name).write_text(text)
    return work / name


def assert_rejected(run, *flags):
    result = cli("export", run.out, *flags)
    assert result.code == 1, result.err
    assert cli("diagnose", run.out / "export-logs", "--json").json["cause"] == "export_rejected"
    return result.err


@pytest.mark.parametrize(
    ("model", "layout", "variants"),
    [
        ("deep", {"tp": 2}, ""),
        ("deep", {"pp": 2, "vp": 2}, ""),
        ("dense", {"tp": 2}, "fsdp"),
        ("experts", {"ep": 2}, "fsdp"),
    ],
    ids=["tp", "pp", "fsdp-tp", "fsdp-ep"],
)
def test_under_any_layout_the_weights_come_out_as_they_went_in(work, request, model, layout, variants):
    more = STILL | EXPORT | {"parallelism": layout, "fsdp": bool(variants)}
    options = {"patch": patch_file(work, "pads.py", PADS_THE_VOCABULARY), "variants": variants, "gpus": 2}
    run = run_of(work, request.node.callspec.id, model, 1, *FSDP_ON_CPUS * bool(variants), more=more, **options)
    index = FileSystemReader(run.out / "checkpoints/iter_0000001").read_metadata().state_dict_metadata
    if variants:
        assert "model.module.output_layer.weight" in index
    elif "tp" in layout:
        assert index["embedding.word_embeddings.weight"].size[0] > TOKENS + 2
    assert moved(work / model, run.out / "export") < 1e-6
    record, proof = record_of(run.out / "export"), read_proof(run.out / "checkpoints/iter_0000001")
    tokens = torch.tensor(proof.tokens)
    assert record["export_loss"] == pytest.approx(Loaded(work / model).model(tokens, labels=tokens).loss.item(), 1e-5)
    assert (record["trainer_loss"], record["agreement"]) == (
        pytest.approx(torch.tensor(proof.losses).mean().item()),
        "same",
    )
    log = "".join(path.read_text() for path in run.out.glob("pods/workload-*/*/log-*.txt"))
    assert "iter_0000000 gives back" in log


@UNMENDED
def test_gradients_saved_as_weights_are_found_and_the_earlier_export_stays(work):
    run = run_of(work, "gradients", "dense", 3, interval=2, gpus=2, variants="mxfp8 unknown-faults")
    out = work / "model"
    assert cli("export", run.out, "--step", 0, "--out", out).code == 0
    record = record_of(out)
    assert record["agreement"] == "same"
    assert "does not give back the trainer's loss" in assert_rejected(run, "--step", 2, "--out", out)
    assert (record_of(out), list(work.glob("model*"))) == (record, [out])


@UNMENDED
def test_interleaved_experts_are_found(work):
    interleaved = "model.moe_mlp_glu_interleave_size=32"
    run = run_of(work, "interleaved", "experts", 1, interleaved, more=STILL, variants="unknown-faults")
    assert "does not give back the trainer's loss" in assert_rejected(run)
    assert not (run.out / "export").exists()


def test_an_override_that_no_config_can_say_only_warns_and_a_flipped_bit_does_not(work):
    run = run_of(work, "override", "dense", 1, "model.rotary_interleaved=true", more=STILL | EXPORT)
    assert record_of(run.out / "export")["agreement"] == "doubtful"
    shutil.rmtree(run.out / "export")
    checkpoint = run.out / "checkpoints/iter_0000001"
    places = FileSystemReader(checkpoint).read_metadata().storage_data
    place = next(place for item, place in places.items() if item.fqn == "output_layer.weight")
    data = bytearray((checkpoint / place.relative_path).read_bytes())
    data[place.offset + place.length // 2] ^= 1
    (checkpoint / place.relative_path).write_bytes(data)
    assert "its checkpoint is damaged" in assert_rejected(run)


def test_an_adapter_is_checked_on_a_base_that_is_no_hugging_face_folder(work):
    base = run_of(work, "base", "dense", 2)
    (work / "pairs.jsonl").write_text(json.dumps({"prompt": "Where?", "completion": "Cork."}) + "\n")
    lora = {"task": "lora", "data": {"chat": [str(work / "pairs.jsonl")]}, "export": {"enabled": True, "merge": False}}
    lora |= {"checkpoint": {"pretrained": str(base.out / "checkpoints")}, "validation": {"interval": 0}}
    run = run_of(work, "adapter", "dense", 4, more=lora)
    record = record_of(run.out / "export")
    assert (record["agreement"], "adapter_config.json" in record["files"]) == ("same", True)
    assert not [path for path in (run.out / "export").iterdir() if path.is_dir()]


def test_a_run_does_not_start_from_an_import_that_differs_from_its_source(work):
    source = shutil.copytree(work / "tokenizer", work / "swapped-source")  # the first layers of SmolLM2
    patch = patch_file(work, "swaps.py", SWAPS_GATE_AND_UP)
    run = run_of(work, "swapped", source.name, 1, patch=patch, succeeds=False)
    assert "does not give back the loss" in run.outcome.reason
