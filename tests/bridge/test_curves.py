"""The rates of runs and their branches, by Megatron's own scheduler, set up as the ranks set it up."""

import itertools
import json
import math
import random
import runpy
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from real_bridge import installed

from pilothouse_pod.engines.bridge import resuming
from pilothouse_pod.engines.schedule import min_learning_rate, scheduler_steps
from pilothouse_pod.records import jsonform
from pilothouse_pod.spec.allocation import ALLOCATION_FILE, Allocation, Known
from pilothouse_pod.spec.curve import curve_of, rate_at
from pilothouse_pod.spec.origin import known_after, origin_in
from pilothouse_pod.spec.resolve import resolve
from support.commands import chart

LENGTH = 8192


@pytest.fixture(scope="module")
def scheduler_class():
    """Its file alone, as importing Megatron takes many seconds."""
    with mock.patch.dict(sys.modules, {"megatron.core.utils": mock.Mock()}):
        file = installed("bridge") / "megatron/core/optimizer_param_scheduler.py"
        return runpy.run_path(str(file))["OptimizerParamScheduler"]


@pytest.fixture(scope="module")
def allocation():
    sets = "training.mode=train,training.data.allowMock=true,artifacts.bucket=logs,training.globalBatchSize=16"
    maps = chart(sets, "workload.gpus=8,training.microBatchSize=1", recipe="llama3-8b-bf16").of_kind("ConfigMap")
    (text,) = (each["data"][ALLOCATION_FILE] for each in maps if each["metadata"]["name"].endswith("-run"))
    return jsonform.load(Allocation, json.loads(text))


def run_of(allocation, settings, parent=None, step=0, arguments=()):
    settings = {key: value if value is True else str(value) for key, value in settings.items()}
    run, known = replace(allocation.run, arguments=arguments), Known()
    if parent:
        settings["checkpoint.loadFrom"] = f"/parent/iter_{step:07}"
        run = replace(run, checkpoint=replace(run.checkpoint, load_from=settings["checkpoint.loadFrom"]))
        known = known_after(parent, step)
    return resolve(replace(allocation, run=run, settings=allocation.settings | settings, known=known))


def by_megatron(scheduler_class, run):
    """The rate after each number of steps, from its start on."""
    batch, steps, group = run.global_batch_size, scheduler_steps(run), {}
    scheduler = scheduler_class(
        SimpleNamespace(param_groups=[group]),
        *(0.0, run.learning_rate, min_learning_rate(run, None)),
        *(steps["lr_warmup_iters"] * batch, steps["lr_decay_iters"] * batch, curve_of(run).shape.replace("wsd", "WSD")),
        *(0.1, 0.1, 1, "constant"),
        wsd_decay_steps=steps.get("lr_wsd_decay_iters", 0) * batch,
        lr_wsd_decay_style="linear",
    )
    scheduler.num_steps = 12345 if run.curve else 0  # as a checkpoint of another batch or curve might bring
    with mock.patch.object(resuming, "from_rank_0", lambda read: read()):
        resuming.place_schedule(scheduler, run, run.origin.step, ())
    rates = {}
    for done in range(run.origin.step, run.steps + 1):
        rates[done] = float(group["lr"])
        scheduler.step(batch)
    return rates


def draw_branch(draw, parent, step):
    batch = draw.choice([parent.global_batch_size] * 2 + [8, 24, 64])
    steps = draw.choice([draw.randint(5, 30), draw.randint(30, 300)])
    decay = draw.choice([None, 1, 1, 0.5, draw.randint(2, steps) * batch * LENGTH])
    if decay and draw.random() < 0.3:  # plain loadFrom, whose steps count from 0 and whose rate is the user's
        rates = {"learningRate": parent.learning_rate, "minLearningRate": curve_of(parent).floor}
        return rates | {"globalBatchSize": parent.global_batch_size, "steps": step + steps, "decay": min(decay, 1)}
    return {"checkpoint.branch": True, "globalBatchSize": batch, "steps": steps} | ({"decay": decay} if decay else {})


def test_a_branch_goes_on_without_a_jump_and_its_decay_ends_at_the_floor(allocation, scheduler_class):
    draw, seen = random.Random(38), Counter()
    for _ in range(100):
        settings = {"schedule": draw.choice(["wsd", "cosine", "constant"]), "steps": draw.randint(100, 300)}
        settings |= {"warmupSteps": draw.choice([0, 10, 95]), "learningRate": 1e-3, "minLearningRate": 1e-6}
        parent = run_of(allocation, settings | ({"decay": 0.5} if settings["schedule"] == "wsd" else {}))
        for _ in range(2):  # a branch, and a branch of that
            before, curve = by_megatron(scheduler_class, parent), curve_of(parent)
            step = draw.randint(parent.origin.step + 1, parent.steps - 1)
            asked = draw_branch(draw, parent, step)
            run, case = run_of(allocation, asked, parent, step), (settings, curve, step, asked)
            assert not run.refusals, case
            rates, growth = by_megatron(scheduler_class, run), math.sqrt(run.step_tokens / parent.step_tokens)
            assert rates == pytest.approx({done: rate_at(run, done + 1) for done in rates}, rel=5e-3, abs=1e-6), case
            assert rates[step] == pytest.approx(before[step] * growth, rel=5e-3), case
            if "decay" in asked:
                assert rates[run.steps] == pytest.approx(curve.floor * growth), case
                count = asked["decay"] * run.own_steps if asked["decay"] <= 1 else asked["decay"] / run.step_tokens
                falls = [a - b for a, b in itertools.pairwise(rates.values()) if a > b * (1 + 1e-9)]
                assert len(falls) == pytest.approx(count, abs=0.5) and max(falls) == pytest.approx(min(falls)), case
            where = "warm-up" if step < curve.warm else "decay" if before[step] < curve.peak else "plateau"
            seen[curve.shape, where, "decay" in asked] += 1
            parent = run
    assert len(seen) == 14, seen  # each shape from each part of its curve, with a decay and without


@pytest.mark.parametrize("shape", ["wsd", "cosine", "constant"])
@pytest.mark.parametrize("step", [5, 50, 95])
def test_a_branch_to_its_parents_end_has_the_very_same_rates(allocation, scheduler_class, shape, step):
    parent = run_of(allocation, {"schedule": shape, "steps": 100, "warmupSteps": 10, "learningRate": 1e-3})
    run = run_of(allocation, {"checkpoint.branch": True, "steps": 100 - step}, parent, step)
    assert by_megatron(scheduler_class, run).items() <= by_megatron(scheduler_class, parent).items()


def test_a_rate_that_was_given_as_an_override_is_followed_too(allocation):
    parent = run_of(allocation, {"steps": 100, "warmupSteps": 0}, arguments=("optimizer.lr=0.002",))
    anneal = {"checkpoint.branch": True, "steps": 10, "decay": 1}
    assert rate_at(run_of(allocation, anneal, parent, 50), 51) == pytest.approx(0.0011)
    assert run_of(allocation, anneal, parent, 50, parent.arguments).refusals


def test_the_record_of_an_earlier_release_is_completed_from_the_checkpoint(allocation):
    theirs = {"mode": "train", "steps": "1000", "globalBatchSize": "16", "sequenceLength": "8192"}
    config = b"optimizer:\n  lr: 3.0e-05\n  min_lr: 0.0\nscheduler:\n  lr_warmup_init: 0.0\n  lr_warmup_iters: 0\n"
    curve = origin_in(theirs, None, run_of(allocation, {}), 500, config).curve
    assert (curve.shape, curve.peak, curve.floor, curve.warm, curve.end) == ("cosine", 3e-5, 0, 0, 1000)
