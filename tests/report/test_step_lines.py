import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilothouse_pod.telemetry.steps import CheckpointEvent, MemoryPeaks, Step, read_events
from support.made_runs import bridge_line, dllogger_line, memory_line, nemo_line, step_time_line

MEGATRON_LM = (
    " [2025-03-04 05:06:07] iteration       20/     100 | consumed samples:         5120 | elapsed time per iteration"
    " (ms): 1234.5 | throughput per GPU (TFLOP/s/GPU): 410.2 | learning rate: 1.0E-04 | global batch size:   256 |"
    " lm loss: 7.250000E+00 | load_balancing_loss: 1.1E+00 | loss scale: 1.0 | grad norm: 2.0 |"
)
LINES = {
    bridge_line(5): [Step(5, 50, 62.53, 3.0, 1536)],
    MEGATRON_LM: [Step(20, 100, 1.2345, 7.25, 256)],
    step_time_line(0.58): [Step(None, None, 0.58)],
    nemo_line(5): [Step(5, 50, 62.53, 3.0, 1536)],
    "Training epoch 2, iteration 3/9 | train_step_timing in s: 1.249e+03 | global_step: 23 | reduced_train_loss: 2 |"
    " max_memory_reserved: 2000 | max_memory_allocated: 1000": [Step(24, None, 1249.0, 2.0), MemoryPeaks(1000, 2000)],
    dllogger_line(5): [Step(5, None, 62.53, 3.0)],
    "DLL 2025-02-10 17:58:51.7 - 4 reduced_train_loss : 3.0  global_step : 4.0  train_step_timing in s : 9.5": [
        Step(5, None, 9.5, 3.0)
    ],
    "saving checkpoint at iteration      10 to /c in torch_dist format": [CheckpointEvent("saving", 10)],
    "  successfully saved checkpoint from iteration      10 to /c [ t 1/4, p 1/2 ]": [CheckpointEvent("saved", 10)],
    "  successfully loaded checkpoint from /a b [ t 0/4, p 0/2 ] at iteration 10": [CheckpointEvent("loaded", 10)],
    memory_line(3, 150.5): [MemoryPeaks(150_500_000_000, 160_500_000_000)],
    "[Rank 0] (after 1 iterations) memory (MB) | allocated: 1.0 | max allocated: 2.0 | reserved: 3.0 |"
    " max reserved: 4.0": [MemoryPeaks(2 * 2**20, 4 * 2**20)],
    " loading distributed checkpoint from /c at iteration 10": [],
    " validation loss at iteration 10 | lm loss value: 7.1E+00 | lm loss PPL: 1.2E+03 |": [],
    "Validation: iteration 1/2": [],
    "Evaluating iteration 3/10 | loss: 2.0 |": [],
    'DLLL {"type": "LOG", "step": "PARAMETER", "data": {"cfg/trainer/max_steps": 50}}': [],
    "[NeMo I perf_metrics_utils:42] train_step_timing in s: [7.13, 7.12]": [],
}


def events(text):
    return list(read_events(text.encode() + b"\n"))


@pytest.mark.parametrize(
    "prefix", ["", "[pod/run-0-63-x/workload] 2026-01-02T03:04:05.123456789Z ", "[default3]:", " 63: "]
)
def test_every_format_is_read_in_order_under_any_prefix(prefix):
    for line, expected in LINES.items():
        assert events(prefix + line) == expected, line
    assert events("\n".join(prefix + line for line in LINES)) == [each for found in LINES.values() for each in found]


@pytest.mark.parametrize(
    ("line", "losses"),
    [
        (" validation loss at iteration 10 | lm loss value: 7.1E+00 | lm loss PPL: 1.2E+03 | ", [(10, 7.1)]),
        (" validation loss at iteration 9 on validation set | aux value: 1E-02 | lm loss value: 2E+00 |", [(9, 2.0)]),
        (" validation loss at iteration 10 on test set | lm loss value: 7.1E+00 |", []),
        (" validation loss at iteration 10 | lm loss PPL: 1.2E+03 |", []),
    ],
)
def test_validation_losses_are_read_on_request(line, losses):
    assert list(read_events(f"[default3]:{line}\n".encode(), validation=True)) == losses


def test_colour_codes_inside_a_line_are_ignored():
    coloured = bridge_line(5).replace("iteration", "\x1b[01;31m\x1b[Kiteration\x1b[m\x1b[K").replace(": ", ": \x1b[1m")
    assert events(coloured) == events(bridge_line(5))


def test_ranks_glued_on_one_line_keep_their_own_fields():
    glued = step_time_line(1) + bridge_line(4, loss="vanished") + bridge_line(5) + memory_line(0, 9)
    timed, vanished, whole, memory = events(glued)
    assert (timed.seconds, whole.loss, memory.allocated_bytes) == (1.0, 3.0, 9e9)
    assert math.isnan(vanished.loss)


@pytest.mark.parametrize(
    ("fields", "loss"),
    [
        ("load_balancing_loss: 1.1E+00 | grad norm: nan |", "nan"),
        ("number of skipped iterations: 1 | number of nan iterations: 1 |", "nan"),
        ("grad norm: inf | number of skipped iterations: 1 | number of nan iterations: 0 |", "None"),
        ("mtp_1 loss: 1.1E+00 | z_loss: 1.0E-02 | loss scale: 1.0 | grad norm: 0.000 |", "None"),
        ("sft loss: 2.5E+00 | loss scale: 1.0 |", "2.5"),
        ("dpo loss: 1.0E+00 | lm-loss: 2.5E+00 | other loss: 1.0E+00 |", "2.5"),
    ],
)
def test_a_missing_loss_is_nan_only_if_another_field_shows_it(fields, loss):
    assert str(events(f" iteration 7/ 9 | elapsed time per iteration (ms): 1.0 | {fields}")[0].loss) == loss


@given(st.permutations(MEGATRON_LM.split("|")[:-1]))
def test_the_order_of_the_fields_does_not_matter(fields):
    assert events("|".join(fields) + "|") == LINES[MEGATRON_LM]


@given(st.lists(st.tuples(st.integers(1, 10**7), st.integers(1, 10**7), st.integers(1, 9999)), min_size=2, max_size=9))
def test_each_line_gives_its_own_numbers_whatever_lines_came_before(rows):
    line = " iteration {:8}/ 99 | elapsed time per iteration (ms): {} | global batch size: {} | lm loss: {} |".format
    log = "\n".join(line(number, ms, batch, batch / 8) for number, ms, batch in rows)
    assert events(log) == [Step(number, 99, ms / 1000, batch / 8, batch) for number, ms, batch in rows]


def test_a_line_that_was_cut_short_gives_no_wrong_number():
    line = bridge_line(1, seconds=1234.5, loss=12.5)
    whole = events(line)[0]
    for length in range(len(line)):
        for step in events(line[:length]):
            assert all(field in (None, true) for field, true in zip(step, whole, strict=True)), line[:length]


FRAGMENTS = [word for line in LINES for word in (line, *line.split("|"))] + [
    "\n",
    "|",
    "nan",
    "-inf",
    "9" * 5000,
    "1e99",
]


@given(st.lists(st.one_of(st.sampled_from(FRAGMENTS).map(str.encode), st.binary(max_size=4)), max_size=20))
def test_any_bytes_give_only_sound_steps(pieces):
    for event in read_events(b"".join(pieces)):
        if isinstance(event, Step):
            assert event.seconds is None or 0 < event.seconds < math.inf
            assert event.number is None or 0 <= event.number < 2**63


def test_dpos_lines_give_its_whole_loss_and_the_held_out_accuracy():
    step = b" iteration 2/ 9 | dpo loss: 6.1E-01 | preference loss: 5.0E-01 | sft loss: 0.0E+00 | accuracy: 1.0E+00 |\n"
    held_out = b" validation loss at iteration 2 | dpo loss value: 6.5E-01 | dpo loss PPL: 1.9E+00 | "
    held_out += b"preference loss value: 6.0E-01 | margin value: -1.0E-01 | accuracy value: 7.5E-01 |\n"
    trained, *validated = read_events(step + held_out, validation=True)
    assert (trained.loss, validated) == (0.61, [(2, 0.65), (2, 0.75)])
