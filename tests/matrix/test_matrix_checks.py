import contextlib
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse.errors import InputError
from pilothouse.sweeps.checks import (
    EXACT,
    GOLDEN_TOLERANCE,
    RESTART_TOLERANCE,
    Baseline,
    check_golden,
    check_restart,
    check_throughput,
    parse_golden,
    read_golden,
    write_golden,
)
from pilothouse.sweeps.records import Measurement

OLDER = {"lm loss": {"start_step": 0, "end_step": 15, "step_interval": 5, "values": [9.5, 8.25, 7.0]}, "other": 0.1}
NEWER = {"lm loss": {"start_step": 1, "end_step": 10, "step_interval": 5, "values": {"1": 9.5, "5": "nan", "10": 7}}}
FULL = {1: 9.0, 2: 8.0, 3: 7.0, 4: 6.0}
HALF = {1: 9.0, 2: 8.0}


def test_both_of_upstreams_formats():
    assert parse_golden(OLDER, "f") == {1: 9.5, 6: 8.25, 11: 7.0}
    assert parse_golden(NEWER, "f") == {1: 9.5, 10: 7.0}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_golden_file_as_people_save_it(tmp_path, encoding):
    text = json.dumps(OLDER, indent="\t").replace("8.25", '"8.25"').replace(": 5,", ': "5",').replace("\n", "\r\n")
    (tmp_path / "g.json").write_bytes(text.encode(encoding))
    assert read_golden(tmp_path / "g.json") == parse_golden(OLDER, "f")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"lm loss": {"values": {"1": 9.5,}}}', "not valid JSON: .* line 1"),
        ("[9.5]", "not a golden file"),
        ('{"lm loss": 9.5}', 'no "values"'),
        ('{"lm loss": {"values": [9.5]}}', "start_step None"),
        ('{"lm loss": {"values": {"1": "9,5"}}}', "the loss '9,5' of step 1"),
        ('{"lm loss": {"values": {"1": Infinity}}}', "of step 1 is not a number"),
        ('{"lm loss": {"values": {"1": 9.5, "1": 3}}}', "repeats the key"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_golden_file_is_refused(tmp_path, text, message):
    (tmp_path / "g.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_golden(tmp_path / "g.json")


@given(st.dictionaries(st.integers(1, 10**6), st.floats(0, 20), min_size=1, max_size=5))
def test_a_recorded_file_matches_its_own_run_exactly(tmp_path_factory, losses):
    path = tmp_path_factory.getbasetemp() / "fuzzed-golden.json"
    write_golden(path, losses)
    assert check_golden(losses, read_golden(path), EXACT).passed


KEYS = st.sampled_from(["values", "start_step", "step_interval", "1", "x"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["nan", "1", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
)


@given(st.dictionaries(KEYS, VALUES) | VALUES)
def test_any_series_gives_finite_losses_or_a_message(series):
    with contextlib.suppress(InputError):
        assert all(step >= 1 and math.isfinite(loss) for step, loss in parse_golden({"lm loss": series}, "f").items())


@pytest.mark.parametrize(
    ("losses", "tolerance", "passed", "detail"),
    [
        ({**FULL, 3: 7.000004, 5: 0.0}, EXACT, True, "4 losses of steps 1 to 4 match exactly"),
        ({**FULL, 3: 7.00001}, EXACT, False, "step 3 has loss 7.00001 and the golden file 7"),
        ({**FULL, 3: 7.05}, GOLDEN_TOLERANCE, True, "within 0.05"),
        ({**FULL, 3: 6.94}, GOLDEN_TOLERANCE, False, "1 of 4 losses"),
        ({**FULL, 3: math.nan}, GOLDEN_TOLERANCE, False, "loss nan"),
        (HALF, GOLDEN_TOLERANCE, False, "no data: the run logged no loss at step 3"),
        ({}, GOLDEN_TOLERANCE, False, "no data"),
    ],
)
def test_golden(losses, tolerance, passed, detail):
    verdict = check_golden(losses, FULL, tolerance)
    assert verdict.passed == passed and detail in verdict.detail


def test_an_empty_golden_file_fails():
    assert not check_golden(FULL, {}, GOLDEN_TOLERANCE).passed


@pytest.mark.parametrize(
    ("full", "half", "later", "tolerance", "passed", "detail"),
    [
        (FULL, HALF, {3: 7.0, 4: 6.0}, EXACT, True, "2 losses of steps 3 to 4"),
        (FULL, HALF, {3: 7.000001, 4: 6.0}, EXACT, False, "step 3"),
        (FULL, HALF, {3: 7.03, 4: 6.0}, RESTART_TOLERANCE, True, "within 0.5%"),
        (FULL, HALF, {3: 7.04, 4: 6.0}, RESTART_TOLERANCE, False, "step 3"),
        (FULL, HALF, FULL, EXACT, False, "began at step 1, not 3"),
        (FULL, HALF, {4: 6.0}, EXACT, False, "began at step 4, not 3"),
        (FULL, FULL, {3: 7.0, 4: 6.0}, EXACT, False, "the first half ended at step 4"),
        (FULL, HALF, {3: 7.0}, EXACT, False, "no data"),
        (FULL, HALF, {}, EXACT, False, "no data"),
        (HALF, HALF, {3: 7.0, 4: 6.0}, EXACT, False, "no data"),
        ({**FULL, 4: math.nan}, HALF, {3: 7.0, 4: math.nan}, RESTART_TOLERANCE, False, "step 4"),
    ],
)
def test_restart(full, half, later, tolerance, passed, detail):
    verdict = check_restart("resume", full, half, later, 4, tolerance)
    assert verdict.passed == passed and detail in verdict.detail


@pytest.mark.parametrize(
    ("measured", "passed", "detail"),
    [
        (Measurement(tokens_per_s_per_gpu=950, step_time_s=9), True, "95.0% of it"),
        (Measurement(tokens_per_s_per_gpu=949, step_time_s=1), False, "94.9% of it"),
        (Measurement(step_time_s=1.0), True, "200.0%"),
        (Measurement(step_time_s=4.0), False, "50.0%"),
        (Measurement(), False, "no data"),
    ],
)
def test_throughput(measured, passed, detail):
    verdict = check_throughput(measured, Baseline("it", Measurement(tokens_per_s_per_gpu=1000, step_time_s=2)), 0.95)
    assert verdict.passed == passed and detail in verdict.detail
