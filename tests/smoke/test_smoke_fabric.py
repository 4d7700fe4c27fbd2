"""Judging the smoke run's all-reduces. NCCL's lines are written after its source, and were not captured."""

import pytest

from pilothouse_pod.engines.smoke.fabric import read_result

DONE = "\nreduced with nccl 128 MiB in 1.5 ms\n"
COMM = "NCCL INFO comm 0x1 rank 0 nRanks 8 nNodes {} localRanks 8 localRank 0 MNNVL {}"


@pytest.mark.parametrize(
    ("way", "code", "output", "outcome", "words"),
    [
        ("NVLink", 0, COMM.format(1, 1) + DONE, "proven", "128 MiB"),
        ("NVLink", 0, COMM.format(2, 0) + DONE, "unsure", "one rack"),
        ("network", 0, "NCCL INFO Using network gIB" + DONE, "proven", "through gIB"),
        ("network", 0, "NCCL INFO Using network Socket" + DONE, "failed", "NCCL used Socket"),
        ("network", 0, "NCCL INFO Using network IB" + DONE, "unsure", "NCCL used IB"),
        ("network", 0, DONE, "unsure", "did not name"),
        ("network", 0, DONE.replace("nccl", "gloo"), "unsure", "no GPUs"),
        ("network", 1, "DistBackendError: NCCL error in: x.cpp\nbye", "failed", "NCCL error in"),
        ("network", 1, "the sum is wrong", "failed", "sum"),
        ("network", 1, "Traceback\nTypeError: ours", "unsure", "TypeError: ours"),
        ("network", None, "", "unsure", "did not end"),
    ],
)
def test_only_nccls_own_word_proves_or_fails_a_way(way, code, output, outcome, words):
    proof = read_result(way, "gIB", code, output)
    assert (proof.proven, proof.failed) == (outcome == "proven", outcome == "failed") and words in proof.text
