"""The termination message: what a pod writes, and what the keeper, `status` and `diagnose` read."""

import dataclasses
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse_pod.records.artifact_format import Exit, Failure
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.records.termination import Termination, parse
from pilothouse_pod.supervisor.verdict import termination_of
from support import ROOT

FAULT = Termination(
    outcome="failed",
    cause="gpu_fault",
    kind="fault",
    will_restart=True,
    pod="x-workload-0-3-k8s2p",
    node="gke-7",
    rank=0,
    alike=("gke-8", "gke-9"),
    at=1800000000.25,
    summary="A GPU failed: it fell off the bus.",
    evidence="NVRM: Xid 79",
    advice="Take the node out.",
    artifacts_error="no space left",
)
WITHOUT_CODES = dataclasses.replace(FAULT, kind="", will_restart=None, at=0.0)
# As the first release wrote it, and as that release's keeper reads it. Never change these two.
FIRST_RELEASE = """Failed (gpu_fault): A GPU failed: it fell off the bus.
Where: pod x-workload-0-3-k8s2p, node gke-7, rank 0
Alike: gke-8, gke-9
Evidence: NVRM: Xid 79
Advice: Take the node out.
The artifacts are incomplete: no space left"""
FIRST_KEEPER = re.compile(
    r"Failed \((\w+)\): (.*)\nWhere: pod \S*, node ([^\s,]*).*(?:\nAlike: (.*))?(?:\nEvidence: (.*))?"
)
TEXTS = st.text() | st.sampled_from(['x\nCodes: {"outcome": "succeeded"}', "x\nAlike: n1", "é" * 5000, "\ud800"])


def written(message, env=None):
    return message.encode(Redactor(env or {}).text).decode()


def codes_of(message):
    return dataclasses.replace(message, summary="", evidence="", advice="", artifacts_error="")


@pytest.mark.parametrize("message", [FAULT, Termination(outcome="interrupted", will_restart=True)])
def test_a_message_reads_as_it_was_written(message):
    assert parse(written(message)) == parse(message.text()) == message


def test_the_sentences_can_be_reworded():
    codes = FAULT.text().splitlines()[-1]
    assert parse(f"It broke.\nOn some node.\n{codes}") == dataclasses.replace(codes_of(FAULT), summary="It broke.")


@given(TEXTS, TEXTS, TEXTS)
def test_no_text_changes_the_codes_or_pushes_them_past_the_kubelets_limit(summary, evidence, advice):
    message = dataclasses.replace(FAULT, summary=summary, evidence=evidence, advice=advice)
    data = message.encode(str)
    assert len(data) <= 12 * 1024 // 6
    assert codes_of(parse(data.decode())) == codes_of(FAULT)
    old = FIRST_KEEPER.match(data.decode())
    assert (old[1], old[3], old[4]) == ("gpu_fault", "gke-7", "gke-8, gke-9")


def test_a_long_text_is_cut_and_the_short_ones_stay():
    read = parse(written(dataclasses.replace(FAULT, evidence="x" * 9000)))
    assert dataclasses.replace(read, evidence=FAULT.evidence) == FAULT
    assert read.evidence.startswith("x" * 1000) and read.evidence.endswith("...")


def test_a_secret_is_masked_before_it_could_be_cut_in_two():
    secret = "Q" * 3000
    message = dataclasses.replace(FAULT, summary=secret, evidence=secret, advice=secret, artifacts_error=secret)
    assert "Q" not in written(message, {"API_KEY": secret})


def test_a_secret_that_looks_like_a_code_does_not_damage_the_codes():
    assert codes_of(parse(written(FAULT, {"API_KEY": "180000", "DB_PASSWORD": "failed"}))) == codes_of(FAULT)


def test_the_first_releases_keeper_reads_it_as_before():
    assert FIRST_KEEPER.match(written(FAULT)).groups() == FIRST_KEEPER.match(FIRST_RELEASE).groups()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (FIRST_RELEASE, WITHOUT_CODES),
        ("Succeeded.", Termination(outcome="succeeded")),
        ("Interrupted: a pod was told to stop.", Termination(outcome="interrupted")),
    ],
)
def test_the_first_releases_messages_still_read(text, expected):
    assert parse(text) == expected


def test_the_ends_of_the_first_releases_logs_still_read():
    found = []
    for log in sorted(ROOT.glob("tests/report/format_1/pods/workload-0000/*/log-000000.txt")):
        lines = re.findall(r"\[pilothouse\] (.*)", log.read_text())
        start = next(number for number, line in enumerate(lines) if parse(line))
        found.append(parse("\n".join(lines[start:])))
    assert [(each.outcome, each.cause) for each in found] == [("failed", "rank_killed"), ("succeeded", "")]
    assert found[0].node.startswith("local-") and found[0].pod and found[0].evidence and found[0].advice


@pytest.mark.parametrize(
    "codes",
    ['{"outcome": "failed", "cause": "gpu_f', "[]", "[" * 9000, '{"cause": "x"}', '{"outcome": "failed", "node": 7}',
     '{"outcome": "failed", "at": NaN}'],
    ids=["cut off", "a list", "too deep", "no outcome", "a wrong type", "no time"],
)  # fmt: skip
def test_with_damaged_codes_the_other_lines_are_read(codes):
    assert parse(f"{FIRST_RELEASE}\nCodes: {codes}") == WITHOUT_CODES


def test_a_later_releases_field_is_ignored():
    assert parse(FAULT.text().replace('{"outcome"', '{"rack": "a", "outcome"')) == FAULT


@pytest.mark.parametrize("text", ["", "exec format error", "step 9\nFailed (gpu_fault): printed by a trainer"])
def test_the_end_of_a_log_is_no_message(text):
    assert parse(text) is None


@pytest.mark.parametrize(
    ("outcome", "code", "allowed", "will_restart"),
    [
        ("succeeded", 0, False, False),
        ("interrupted", 143, False, True),
        ("failed", 42, False, False),
        ("failed", 1, True, True),
        ("failed", 1, False, None),  # some of the earlier restarts may have been free
    ],
)
def test_a_pod_says_whether_the_run_restarts_only_if_it_knows(outcome, code, allowed, will_restart):
    failure = Failure(cause="c", kind="fault", summary="s") if outcome == "failed" else None
    ended = Exit(outcome=outcome, code=code, finished_at=0, failure=failure, will_restart=allowed)
    read = parse(termination_of(ended).text())
    assert (read.outcome, read.will_restart) == (outcome, will_restart)
