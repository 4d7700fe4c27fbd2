import contextlib
import dataclasses
import itertools

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from planning_runs import run

from pilothouse.errors import InputError
from pilothouse.planning import pipeline
from pilothouse.planning.arithmetic import divisors, nearest_multiples
from pilothouse.planning.cost.throughput import MAX_TOKENS, parse_tokens
from pilothouse.planning.options import options_of
from pilothouse.planning.placement import crosses
from pilothouse.planning.plan import make_plan
from pilothouse_pod.spec.run import Layout
from pilothouse_pod.spec.sizes import resized

small = st.integers(1, 8)


@given(st.integers(1, 5000))
def test_divisors_are_all_that_divide(number):
    assert divisors(number) == tuple(d for d in range(1, number + 1) if number % d == 0)


@given(st.integers(1, 10**6), st.integers(2, 500))
def test_nearest_multiples_are_positive_and_adjacent(value, step):
    assume(value % step)
    found = nearest_multiples(value, step)
    assert found == [n for n in range(max(1, value - step), value + step) if n % step == 0]


@given(small, small, small, st.integers(1, 72))
def test_crossing_matches_listing_every_group(size, stride, outer, block):
    starts = (base * size * stride + offset for base in range(outer) for offset in range(stride))
    listed = any(start // block != (start + (size - 1) * stride) // block for start in starts)
    assert crosses(size, stride, block, size * stride * outer) == listed


@given(st.integers(2, 8), st.lists(st.integers(0, 50), min_size=2, max_size=6), small, st.booleans(), st.data())
def test_interleaved_peak_matches_playing_the_whole_schedule(pp, sizes, groups, overlap, data):
    rank, vp = data.draw(st.integers(0, pp - 1)), len(sizes)
    forward = [step // pp % vp for step in range(groups * pp * vp)]
    warm_up = 2 * (pp - rank - 1) + (vp - 1) * pp + overlap
    held = peak = 0
    for step, chunk in enumerate(forward):
        held += sizes[chunk]
        peak = max(peak, held)
        if step >= warm_up:
            held -= sizes[vp - 1 - forward[step - warm_up]]
    schedule = pipeline.Schedule(pp=pp, vp=vp, microbatches=groups * pp, group=pp, a2a_overlap=overlap)
    assert schedule.peak(rank, sizes) == peak


def test_a_plain_pipeline_holds_one_microbatch_for_each_stage_still_to_come():
    schedule = pipeline.Schedule(pp=4, vp=1, microbatches=3, group=4)
    assert [schedule.peak(rank, [10]) for rank in range(4)] == [30, 30, 20, 10]


def split(text, pp, vp=1, layers=61, mtp=1):
    base = run("deepseek")
    model = dataclasses.replace(base.model, layers=layers, mtp_layers=mtp)
    return pipeline.split(model, Layout(pp=pp, vp=vp, stages=text), options_of(base, model))


@given(st.integers(1, 130), st.integers(0, 2), small, small)
def test_a_written_layout_keeps_the_rules_and_is_even(layers, mtp, pp, vp):
    stages = split(pipeline.write_layout(layers, mtp, pp * vp), pp, vp, layers, mtp)
    counts = [stage.count("t") for stage in stages]
    assert sum(counts) == layers
    assert max(counts) - min(counts) == bool(layers % (pp * vp))


def test_layout_strings_repeat_and_ignore_commas():
    assert pipeline.parse_layout("Et*3|(tt|)*2,m|L") == ("Ettt", "tt", "tt", "m", "L")


@pytest.mark.parametrize(
    ("text", "pp", "vp", "words"),
    [
        ("t*30|Et*31mL", 2, 1, "one E, at the start"),
        ("Et*30L|t*31m", 2, 1, "one L, at the end"),
        ("Et*30|t*30mL", 2, 1, "60 decoder layers"),
        ("Et*30|mt*31L", 2, 1, "after the decoder layers"),
        ("Et*30|t*31m||L", 2, 2, "last virtual stage"),
        ("Et*30|x*31mL", 2, 1, "has 'x'"),
        ("E(t*9999)*9999L", 1, 1, "longer than 10000"),
        ("Et*99999999999999L", 1, 1, "longer than 10000"),
    ],
)
def test_a_faulty_layout_string_is_named(text, pp, vp, words):
    with pytest.raises(pipeline.SplitError, match=words):
        split(text, pp, vp)


@given(st.text("EtmL|()*,0123456789 x\n", max_size=40))
def test_any_layout_string_is_read_or_refused(text):
    with contextlib.suppress(pipeline.SplitError):
        assert set("".join(pipeline.parse_layout(text))) <= set("EtmL")


@given(st.sampled_from(["70b", "deepseek", "oss", "smoke"]), st.integers(1, 600), small, small, small, small, small)
def test_any_sizes_give_a_plan_whose_problems_have_a_way_out(recipe, gpus, tp, pp, cp, vp, ep):
    found = make_plan(resized(run(recipe), gpus=gpus, tp=tp, pp=pp, cp=cp, vp=vp, ep=ep))
    assert all("; " in problem for problem in found.problems)
    assert gpus % (tp * pp * cp) == 0 or not found.valid


def test_sizes_are_valid_exactly_when_they_divide():
    """Llama 3 70B has 80 layers and 8 key-value groups. The batch is 256."""
    verdicts = []
    for tp, pp, vp, dp in itertools.product((2, 3, 4), (2, 3, 4, 8), (1, 2, 5), (4, 6, 8)):
        changed = resized(run("70b"), gpus=tp * pp * dp, tp=tp, pp=pp, vp=vp, gbs=256)
        divides = 8 % tp == 0 and 80 % (pp * vp) == 0 and 256 % (dp * (pp if vp > 1 else 1)) == 0
        assert (not make_plan(changed).layout_problems) == divides, (tp, pp, vp, dp)
        verdicts.append(divides)
    assert verdicts.count(True) > 25


NAMES = ["mtp_num_layers", "num_layers_in_last_pipeline_stage", "hidden_dropout", "recompute_method", "exp_avg_dtype"]
NAMES += ["microbatch_group_size_per_vp_stage", "num_distributed_optimizer_instances", "recompute_granularity"]
VALUES = st.one_of(st.sampled_from(["0", "3", "9999", "null", "full", "uniform", "-1", "٣"]), st.text(max_size=6))


@given(st.lists(st.tuples(st.sampled_from(NAMES), VALUES), max_size=3))
def test_any_override_gives_a_plan_with_memory_or_a_problem(pairs):
    found = make_plan(dataclasses.replace(run("70b"), arguments=tuple(itertools.starmap("model.{}={}".format, pairs))))
    assert found.layout_problems or found.memory.peak_bytes > 0


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("15T", 15e12), ("1e12", 1e12), ("500B", 5e11), ("1.5 t", 1.5e12), ("2,000,000", 2e6), ("1E+9", 1e9), ("7", 7)],
)
def test_token_counts_as_people_write_them(text, tokens):
    assert parse_tokens(text) == tokens


@pytest.mark.parametrize("text", ["", "0", "-5B", "1,5T", "nan", "inf", "1e99", "15TB", "0.5", "9" * 5000])
def test_a_bad_token_count_is_refused(text):
    with pytest.raises(InputError, match="write 15T"):
        parse_tokens(text)


@given(st.text("0123456789.,_eE+-kMBT ", max_size=12))
def test_any_token_text_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        assert 1 <= parse_tokens(text) <= MAX_TOKENS
