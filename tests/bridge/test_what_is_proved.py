"""A run on the real Megatron-Bridge tests its own checkpoints, and finds faults that nobody has told it of."""

import json
import os
import re

import pytest
import torch
from tiny_runs import STILL, logged, run_of, steps_of, write_inputs
from torch.distributed.checkpoint import FileSystemReader, load

from pilothouse.report.build import report_for
from pilothouse_pod.checkpoints.readers import is_being_read
from pilothouse_pod.records.proof import compare, read_proof
from support.commands import cli
from support.small_model import TOKENS, Loaded

pytestmark = [pytest.mark.timeout(900), pytest.mark.thorough, pytest.mark.filterwarnings("ignore:torch.distributed is")]
BACKGROUND = {"checkpoint": {"async": None}}
LONG = {"resilience.stepTime": "2h", "workload.max_workload_restarts": 3}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("proved"))


@pytest.fixture(scope="module")
def plain(work):
    return run_of(work, "plain", "dense", 12, values={"checks.checkpoints": False})


def events(run):
    return [(event["kind"], event["step"]) for event in report_for(str(run.out)).events if event["kind"] != "stall"]


def causes(run):
    failures = [json.loads(path.read_text())["failure"] for path in sorted(run.out.glob("pods/workload-*/*/exit.json"))]
    return [failure and failure["cause"] for failure in failures]


def listed(run, *flags):
    return {row["step"]: row for row in cli("checkpoints", run.out, "--json", *flags).json}


@pytest.mark.parametrize(
    ("model", "layout", "variants"),
    [("dense", {}, "mxfp8"), ("experts", {"ep": 2}, ""), ("deep", {"pp": 2, "vp": 2}, "")],
)
def test_the_losses_and_gradients_are_the_same_with_the_check_and_without(work, model, layout, variants):
    options = {"more": {"parallelism": layout}, "gpus": 2, "interval": 2, "variants": variants}
    checked, unchecked = (
        run_of(work, f"{model}-{on}", model, 7, values={"checks.checkpoints": on}, **options) for on in (True, False)
    )
    for field in ("lm loss", "grad norm"):
        assert len(logged(checked, field)) == 7 and logged(checked, field) == logged(unchecked, field)
    assert [bool(read_proof(run.out / "checkpoints/iter_0000006")) for run in (checked, unchecked)] == [True, False]


@pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 2}, {"pp": 2, "vp": 2}], ids=str)
def test_the_stored_losses_are_those_of_transformers(work, layout):
    more = STILL | {"parallelism": layout, "microBatchSize": 2}
    run = run_of(work, f"still-{next(iter(layout))}", "deep", 1, more=more, gpus=2)
    proof = read_proof(run.out / "checkpoints/iter_0000001")
    tokens = torch.tensor(proof.tokens)
    logits = Loaded(work / "deep").model(input_ids=tokens[:, :-1]).logits
    reference = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")
    assert len(set(proof.tokens)) == 4 and torch.tensor(proof.losses).shape == reference.shape
    assert compare(proof.losses, reference.tolist()).gap < 0.03


@pytest.mark.skipif("PILOTHOUSE_TEST_BRIDGE_LIB" in os.environ, reason="later releases have mended them")
@pytest.mark.parametrize(
    ("model", "overrides", "options"),
    [
        ("dense", [], {"variants": "mxfp8 unknown-faults", "gpus": 2}),
        ("experts", ["model.moe_mlp_glu_interleave_size=32"], {"variants": "unknown-faults"}),
    ],
    ids=["gradients for weights", "scrambled experts"],
)
def test_a_long_run_finds_upstreams_faults_in_its_first_steps_and_stops(work, model, overrides, options):
    run = run_of(work, f"fault-{model}", model, 20, *overrides, interval=10, values=LONG, succeeds=False, **options)
    assert causes(run) == [None, "checkpoint_wrong"]
    assert events(run) == [("resume_test", 5), ("checkpoint_rejected", 5)]
    assert [(row["step"], row["note"]) for row in listed(run, "--all").values()] == [(5, "rejected")]
    assert json.loads(cli("diagnose", run.out, "--json").out)["cause"] == "checkpoint_wrong"


def test_a_long_run_restarts_once_from_a_background_save_and_trains_as_if_it_had_not(work, plain):
    values = LONG | {"workload.max_workload_restarts": 0}
    run = run_of(work, "long", "dense", 12, interval=10, more=BACKGROUND, values=values)
    assert (causes(run), events(run)) == ([None, None], [("resume_test", 5)])
    assert steps_of(run, 1) == pytest.approx(steps_of(plain, 1), rel=1e-5)
    assert read_proof(run.out / "checkpoints/iter_0000005").background
    rows = listed(run, "--verify")
    assert {step: row["loss_reproduced"] for step, row in rows.items()} == {5: True, 10: False, 12: False}
    assert all(row["verified"] and row["damaged"] is False for row in rows.values())


def test_after_a_wrong_background_save_the_run_blocks_for_its_saves_and_tests_those(work, plain):
    options = {"interval": 10, "more": BACKGROUND, "values": LONG, "variants": "wrong-background-saves"}
    run = run_of(work, "fallback", "dense", 12, **options)
    assert causes(run) == [None, "background_save_wrong", None, None]
    assert events(run) == [("resume_test", 5), ("checkpoint_rejected", 5), ("resume_test", 5)]
    assert steps_of(run, 1) == pytest.approx(steps_of(plain, 1), rel=1e-5)


def test_scoring_that_cannot_run_is_given_up_and_the_run_is_not(work, plain):
    run = run_of(work, "unscored", "dense", 4, values=LONG, variants="broken-scoring")
    assert (causes(run), events(run)) == (["scoring_failed", "scoring_failed", None], [("checkpoint_doubtful", 0)])
    assert steps_of(run, 1) == steps_of(plain, 1)[:4]
    assert "run_out_of_memory" in next(run.out.glob("pods/*/*/files/scoring-error-0.txt")).read_text()


def test_a_flipped_bit_in_the_optimizer_or_a_small_file_sends_the_run_to_the_checkpoint_before(work, plain):
    run = run_of(work, "flipped", "dense", 10, more=BACKGROUND)
    for name in ("iter_0000010/train_state.pt", "iter_0000008/__0_0.distcp"):
        content = bytearray((run.out / "checkpoints" / name).read_bytes())
        content[len(content) // 2] ^= 1
        (run.out / "checkpoints" / name).write_bytes(content)
    assert {step: row["damaged"] for step, row in listed(run, "--verify").items()} == {4: False, 8: True, 10: True}
    run = run_of(work, "flipped", "dense", 12, more=BACKGROUND, values={"workload.max_workload_restarts": 1})
    assert [event for event in events(run) if "damaged" in event[0]] == [("checkpoint_damaged", n) for n in (10, 8)]
    assert steps_of(run, 1) == pytest.approx(steps_of(plain, 1), rel=1e-5)


def test_a_model_that_is_changed_on_purpose_only_warns(work):
    run_of(work, "changed", "dense", 4)
    run = run_of(work, "changed", "dense", 5, "model.rotary_base=2")
    assert ("checkpoint_doubtful", 4) in events(run)


def adams_state(checkpoint):
    """From a checkpoint in Megatron's reshardable format, without the vocabulary's padding."""
    index = FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    state = {key: torch.empty(each.size) for key, each in index.items() if key.startswith("optimizer.state.")}
    load(state, checkpoint_id=checkpoint, no_dist=True)
    counts = set(re.findall(r"'step': ([\d.]+)", str(torch.load(checkpoint / "common.pt", weights_only=False))))
    return {key: each[: TOKENS + 2] for key, each in state.items()}, counts


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("deep", [(3, {}), (2, {"tp": 2}), (2, {"pp": 2, "vp": 2}), (1, {})]),
        ("experts", [(2, {"ep": 2}), (2, {"tp": 2, "etp": 2}), (2, {"pp": 2}), (2, {"ep": 2})]),
    ],
    ids=["dense", "experts"],
)
def test_an_ordinary_checkpoint_carries_adams_state_bit_for_bit_through_other_layouts(work, model, layouts):
    """After the first three steps the optimizer stands still. The reference is Megatron's own format for this."""

    def run(name, steps, gpus, layout, reshardable, variants=""):
        more = {"globalBatchSize": 6, "schedule": "cosine", "parallelism": layout}
        more["checkpoint"] = {"reshardable": reshardable}
        overrides = ("scheduler.lr_decay_iters=20", "comm_overlap.bucket_size=10000")
        return run_of(
            work, f"{name}-{model}", model, steps, *overrides, interval=3, more=more, gpus=gpus, variants=variants
        )

    whole = run("whole", 6, *layouts[0], True)
    for steps, (gpus, layout) in enumerate(layouts, 3):
        moved = run("moved", steps, gpus, layout, steps == 6, "frozen" if steps > 3 else "")
    wanted, count = adams_state(whole.out / "checkpoints/iter_0000003")
    found, found_count = adams_state(moved.out / "checkpoints/iter_0000006")
    assert wanted.keys() == found.keys() and all(each.any() for each in wanted.values())
    assert [key for key in wanted if not torch.equal(wanted[key], found[key])] == []
    assert {float(each) for each in count} == {float(each) for each in found_count} == {3}
    assert logged(moved, "learning rate") == logged(whole, "learning rate")
    assert [row["loss_reproduced"] for row in listed(moved).values()] == [True, True, True, False]


def test_a_run_holds_the_checkpoint_that_it_began_from_until_it_has_saved(work, plain):
    start, source = {"checkpoint": {"loadFrom": str(plain.out / "checkpoints")}}, plain.out / "checkpoints/iter_0000012"
    run_of(work, "branch", "dense", 13, more=start, variants="broken-scoring", succeeds=False)
    (mark,) = source.parent.glob(".pilothouse/reading-*")
    assert is_being_read(source)
    mark.unlink()
    run_of(work, "branch", "dense", 13, more=start)
    assert not is_being_read(source)


def test_a_checkpoint_of_an_earlier_release_is_refused_under_another_layout(work):
    run_of(work, "earlier", "dense", 4, variants="unrepaired")
    run = run_of(work, "earlier", "dense", 6, more={"parallelism": {"pp": 2}}, gpus=2, succeeds=False)
    assert "training.parallelism.pp=1" in run.outcome.reason
