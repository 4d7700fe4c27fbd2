"""Averages on the real Megatron-Bridge, against the mean of single exports."""

import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from model_configs import tiny
from safetensors.torch import load_file
from test_what_is_exported import EXPORT, FSDP_ON_CPUS, UNMENDED, assert_rejected, patch_file, record_of
from tiny_runs import STILL, run_of, write_inputs

from pilothouse_pod.records.proof import read_proof
from support.commands import cli
from support.small_model import TOKENS, Loaded, random_model

pytestmark = [pytest.mark.timeout(1500), pytest.mark.thorough]
STEP_TOKENS = 4 * 64


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("averaged"))


@pytest.fixture(scope="module")
def trunk(work):
    return run_of(work, "trunk", "deep", 4, interval=2, more=EXPORT)


def exported(run, *flags):
    result = cli("export", run.out, *flags, "--json")
    assert result.code == 0, result.err
    return run.out / result.json["folder"]


def assert_mean(average, *singles, exactly=True):
    found, *parts = (load_file(folder / "model.safetensors") for folder in (average, *singles))
    assert found.keys() == parts[-1].keys()
    found = {name: found[name] for name in parts[0]}  # a source may leave out a tied weight
    for name, weight in found.items():
        mean = (sum(part[name].float() for part in parts) / len(parts)).to(weight.dtype)
        torch.testing.assert_close(weight, mean, rtol=0 if exactly else 2**-7, atol=0 if exactly else 2**-10, msg=name)
    assert all(any(not torch.equal(found[name], part[name]) for name in found) for part in parts)
    return found


def test_steps_an_import_and_a_branch_under_another_layout_give_their_mean_and_say_so(work, trunk):
    more = EXPORT | {"checkpoint": {"loadFrom": str(trunk.out / "checkpoints/iter_0000002")}, "globalBatchSize": 8}
    branch = run_of(work, "branch", "deep", 5, more=more | {"parallelism": {"tp": 2}}, gpus=2)
    ordinary = record_of(trunk.out / "export")
    folder = exported(trunk, "--average", f"0,{branch.out},4")
    assert_mean(folder, work / "deep", branch.out / "export", trunk.out / "export")
    record = record_of(folder)
    assert record_of(trunk.out / "export") == ordinary
    assert [(each["step"], each["agreement"]) for each in record["averaged"]] == [(0, "same"), (5, "same"), (4, "same")]
    tokens = torch.tensor(read_proof(trunk.out / "checkpoints/iter_0000004").tokens)
    assert record["export_loss"] == pytest.approx(Loaded(folder).model(tokens, labels=tokens).loss.item(), 1e-5)
    assert record["trainer_loss"] == ordinary["trainer_loss"]
    assert record["total_tokens"] == 4 * STEP_TOKENS + 3 * 2 * STEP_TOKENS
    assert ModelCard.load(folder / "README.md").data.library_name == "transformers"

    # A run that starts from the average goes on with its lineage.
    child = run_of(work, "child", folder.relative_to(work), 1, more=EXPORT)
    shutil.rmtree(folder)
    assert record_of(child.out / "export")["total_tokens"] == record["total_tokens"] + STEP_TOKENS


def test_interleaved_experts_and_their_routers_bias_are_averaged_with_plain_ones(work):
    config = tiny("deepseek_v3", vocab_size=TOKENS, moe_intermediate_size=64)
    random_model(work / "biased", config, work / "tokenizer")
    plain = run_of(work, "plain", "biased", 3, more=EXPORT | {"parallelism": {"ep": 2}}, gpus=2)
    mixed = run_of(work, "mixed", "biased", 2, "model.moe_mlp_glu_interleave_size=32", more=EXPORT)
    folder = exported(plain, "--average", f"3,{mixed.out}/checkpoints/iter_0000002")
    weights = assert_mean(folder, plain.out / "export", mixed.out / "export")
    bias = weights["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert (bias.dtype, bool(bias.any()), record_of(folder)["agreement"]) == (torch.float32, True, "same")


def test_a_checkpoint_of_fsdp_is_averaged_with_one_in_fp8(work):
    sharded = run_of(work, "fsdp", "dense", 2, *FSDP_ON_CPUS, more=EXPORT | {"fsdp": True}, variants="fsdp", gpus=2)
    fp8 = run_of(work, "fp8", "dense", 3, more=EXPORT, variants="mxfp8", gpus=2)
    folder = exported(fp8, "--average", f"{sharded.out}@2,3")
    assert_mean(folder, sharded.out / "export", fp8.out / "export", exactly=False)


def test_a_model_that_computes_otherwise_is_refused(work, trunk):
    other = run_of(work, "other-rope", "deep", 1, "model.rotary_base=777")
    result = cli("export", trunk.out, "--average", f"4,{other.out}", "--out", work / "refused")
    assert (result.code, "rotary_base" in result.err, list(work.glob("refused*"))) == (1, True, [])


TAKES_THE_FIRST = """
from pilothouse_pod.engines.bridge.stored_weights import MeanWeights
MeanWeights.read = lambda self, name, like: self._checkpoints[0].read(name, like)
"""


def test_an_average_that_is_not_the_mean_is_rejected(work):
    run = run_of(work, "faulty", "dense", 4, interval=2, patch=patch_file(work, "first.py", TAKES_THE_FIRST))
    assert "is not the mean" in assert_rejected(run, "--average", "2,4")
    assert not list(run.out.glob("export-average*"))


@UNMENDED
def test_an_average_of_checkpoints_that_were_saved_wrongly_is_rejected(work):
    interleaved = "model.moe_mlp_glu_interleave_size=32"
    run = run_of(work, "wrong", "experts", 2, interleaved, interval=1, more=STILL, variants="unknown-faults")
    assert "iter_0000001 alone" in assert_rejected(run, "--average", "1,2")
