"""How losses are compared, and what pod 0 does with a checkpoint that fails the comparison."""

import math
import random
import types

import numpy
import pytest

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.engines.bridge.scoring import first_sequences
from pilothouse_pod.records.proof import PROOF_FILE, Agreement, Proof, compare, read_proof, write_proof
from support.checkpoint_folders import Trained

SAME, DOUBTFUL, DIFFERENT = Agreement


def losses(seed=0, noise=0.0):
    chance, rounding = random.Random(seed), random.Random(99)
    return [[chance.expovariate(0.4) + rounding.gauss(0, noise) for _ in range(256)] for _ in range(4)]


@pytest.mark.parametrize(
    ("noise", "precisions", "agreement"),
    [
        (0.03, ["bf16"], SAME),
        (0.25, ["bf16"], DOUBTFUL),
        (0.25, ["bf16", "fp8_mx"], SAME),
        (0.8, ["bf16"], DIFFERENT),
        (0.8, ["fp8_cs", "bf16"], DOUBTFUL),
        (0.8, ["nvfp4"], SAME),
    ],
)
def test_the_coarser_precision_sets_the_limits(noise, precisions, agreement):
    assert compare(losses(), losses(noise=noise), *precisions).agreement is agreement


@pytest.mark.parametrize("precision", ["bf16", "fp8_mx", "nvfp4"])
def test_another_model_differs_in_any_precision_even_with_the_same_mean(precision):
    shuffled = compare(losses(), [row[::-1] for row in losses()], precision)
    assert (shuffled.agreement, shuffled.found) == (DIFFERENT, pytest.approx(shuffled.expected))
    assert compare(losses(), [[2.5] * 256] * 4, precision).agreement is DIFFERENT


def test_a_nan_counts_against_the_checkpoint_only_if_the_trainer_had_none():
    broken = [[math.nan] * 256] * 4
    assert (compare(losses(), broken).agreement, compare(broken, broken).agreement) == (DIFFERENT, DOUBTFUL)


def test_a_shorter_sequence_is_compared_as_far_as_it_goes():
    assert compare(losses(), [row[:32] for row in losses()]).gap == 0


@pytest.mark.parametrize(("key", "count"), [("tokens", 4), ("input_ids", 0)])
def test_the_sequences_come_from_the_first_batches_which_training_still_gets(key, count):
    batches = [{key: numpy.full((3, 300), number)} for number in range(6)]
    data = types.SimpleNamespace(iterable=iter(batches))
    assert first_sequences([data]) == tuple((number,) * 257 for number in (0, 0, 0, 1))[:count]
    assert list(map(id, data.iterable)) == list(map(id, batches))
    assert first_sequences(iter(batches)) == ()


def test_a_proof_that_cannot_be_used_is_none(tmp_path):
    proof = Proof(tokens=((1, 2),), losses=((0.5,),))
    write_proof(tmp_path, proof)
    assert read_proof(tmp_path) == proof
    for text in ("", "[]", '{"format": 2, "tokens": [[1, 2]]}'):
        (tmp_path / PROOF_FILE).write_text(text)
        assert read_proof(tmp_path) is None


@pytest.mark.parametrize(("saves", "resumes_from"), [((10, 20), 10), ((20,), 0)])
def test_a_rejected_checkpoint_is_set_aside_and_that_release_blocks_for_its_saves(tmp_path, saves, resumes_from):
    trained = Trained(tmp_path)
    trained.begin()
    trained.save(*saves).tell(*[JournalEntry("rejected", 20, text="it is wrong")] * 2)
    assert len(trained.said) == 1 and trained.aside == ["step-20-rejected"]
    assert trained.begin().step == resumes_from and trained.store.ledger().blocking
    trained.begin("two")
    assert not trained.store.ledger().blocking


def test_a_run_that_has_pruned_its_beginning_does_not_start_over(tmp_path):
    trained = Trained(tmp_path).save(10, 20, 30)
    trained.tell(JournalEntry("rejected", 30), JournalEntry("rejected", 20))
    with pytest.raises(ValueError, match="no complete checkpoint"):
        trained.begin()


@pytest.mark.parametrize(
    ("told", "rows_fail", "cut"),
    [
        ("trying_rows tried_rows validating trying_rows tried_rows validating", False, 2),
        ("trying_rows validating validated", True, 0),
        ("trying_rows validating", True, 2),
    ],
)
def test_a_trial_of_validations_rows_hides_no_failure_and_its_own_is_remembered(tmp_path, told, rows_fail, cut):
    trained = Trained(tmp_path)
    trained.tell(*map(JournalEntry, told.split()))
    ledger = trained.store.ledger()
    assert (ledger.narrow_rows_fail, ledger.cut_validations) == (rows_fail, cut)


def test_scoring_is_given_up_only_after_two_failures_in_a_row(tmp_path):
    trained = Trained(tmp_path)
    trained.tell(*map(JournalEntry, ["scoring", "scoring", "scored", "scoring"]))
    assert not trained.store.ledger().scoring_fails
    trained.tell(JournalEntry("scoring"))
    assert trained.store.ledger().scoring_fails
