"""The folder of a made-up programme that has trained for a month on 256 GPUs. No figure in it was measured.

It has four phases and a side branch, seven faults, a rollback, 20 sources, 10 tasks and a reference.
"""

import dataclasses
import functools
import itertools
import math
import random

import yaml

from pilothouse.planning.time_left import planned_timing
from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render_all
from pilothouse_pod.records import data_order, jsonform, scores
from pilothouse_pod.records.artifact_format import FILES_FOLDER
from pilothouse_pod.records.log_lines import LOSS_SPIKE, ROLLBACK, Incident
from pilothouse_pod.records.set_loss import SetLoss
from pilothouse_pod.spec.curve import curve_of, rate_on
from support.made_contamination import entry, write_data_stage
from support.made_runs import CRASH, exit_of, write_pod
from support.made_scores import write_scores

BEGAN = 1_780_300_800.0  # 1 June 2026, 08:00 UTC
_LANGUAGES = ("de", "es", "fr", "it", "ja", "ko", "pt", "zh")
_SUBJECTS = ("web", "web-edu", "code", "math", "books", "papers", "wiki", "forums", "news", "law", "patents", "manuals")
SOURCES = [f"/text/{name}" for name in (*_SUBJECTS, *(f"web-{each}" for each in _LANGUAGES))]
WEIGHTS = [round(1 / rank, 3) for rank in range(1, len(SOURCES) + 1)]
TASKS = {  # from chance to where it would end, and the standard error
    "hellaswag": (0.25, 0.86, 0.004),
    "arc_easy": (0.25, 0.88, 0.007),
    "arc_challenge": (0.25, 0.66, 0.014),
    "piqa": (0.5, 0.84, 0.009),
    "winogrande": (0.5, 0.80, 0.012),
    "mmlu": (0.25, 0.74, 0.004),
    "boolq": (0.5, 0.87, 0.006),
    "triviaqa": (0.0, 0.72, 0.003),
    "gsm8k": (0.0, 0.62, 0.013),
    "our_support_questions": (0.25, 0.70, 0.02),
}
BEHIND = "triviaqa"
VALUES = {
    "training": {"model": "qwen3_235b_a22b", "precision": "bf16", "mode": "train", "schedule": "wsd"},
    "training.globalBatchSize": 12_288,
    "training.data": {"raw": [*itertools.chain(*zip(WEIGHTS, SOURCES, strict=True))], "tokenizer": "/text/tokenizer"},
    "workload.gpus": 256,
    "volumes.mounts": ["gs://text:/text"],
    "artifacts.bucket": "runs",
    "queue": "a4x",
    "phases": [
        {"name": "main", "training": {"steps": 30_000}},
        {"name": "cooldown", "training": {"steps": 1000, "decay": 1}},
        {"name": "quality", "from": "main", "training": {"steps": 14_000}},
        {"name": "anneal", "training": {"steps": 12_000, "decay": 1}},
        {"name": "long", "inherit": "weights", "training": {"steps": 2000}},
    ],
}
SAVE_EVERY, VALIDATE_EVERY, SCORE_EVERY = 200, 500, 2000
SPIKE = 21_300  # the step from which the loss diverges, until it is rolled back
# The step at which each attempt of a phase ends. All but a phase's last end in a fault, or in the rollback.
ENDS = {
    "main": (3130, 9470, 14_890, SPIKE + 60, 26_540, 30_000),
    "cooldown": (31_000,),
    "quality": (33_350, 40_190, 44_000),
    "anneal": (45_770, 48_400),
}
_SLOWER = 1.04  # than the plan


@functools.cache
def _runs():
    request = dataclasses.replace(request_for(None, "a4x"), name="atlas").with_values(VALUES)
    return {part.run.phase.name: part.run for part in render_all(request)}


def write_month(root, *, log_every=1, seed=0):
    """Returns the time of its last line. `log_every` must divide 10."""
    noise, now, ended = random.Random(seed), BEGAN, {}
    for phase, ends in ENDS.items():
        run, folder = _runs()[phase], root / "phases" / phase
        now, first = ended.get(run.phase.parent, now), run.origin.step
        leaks = (entry("gsm8k", "/text/math", found=212), entry("mmlu", "/text/forums", found=31), entry("piqa"))
        write_data_stage(folder, run, *leaks, at=BEGAN - 100)
        for end in ends:
            is_last = end == ends[-1]
            outcome = "failed" if not is_last else "succeeded" if end == run.steps else None
            now = _write_attempt(folder, run, range(first + log_every, end + 1, log_every), outcome, now, noise)
            first = (SPIKE - SAVE_EVERY if end == SPIKE + 60 else end) // SAVE_EVERY * SAVE_EVERY
            now += noise.uniform(300, 5400) if outcome == "failed" else 0
        ended[phase] = now + 60
        if outcome and run.stages[-1].name == "export":
            write_pod(folder, run, 0, now + 60, [], exit_of(outcome, now + 900), job="export", stage="export")
        _write_scores(folder, run, ends[-1], noise)
    write_data_stage(root / "phases/long", _runs()["long"], at=BEGAN - 100)
    (root / "values.yaml").write_text(yaml.safe_dump({"phases": VALUES["phases"]}))
    return now


def _loss(run, step):
    """A power law, less what the decay of the rate gives back."""
    curve = curve_of(run)
    return 1.52 + 10.3 * (1 + step / 12) ** -0.42 + 0.09 * rate_on(curve, step) / curve.peak


def _write_attempt(folder, run, steps, outcome, at, noise):
    usual_s, curve = planned_timing(run).step_s * _SLOWER, curve_of(run)
    first, last, now = [(at, "[pilothouse] starting")], [], at + 420
    diverges = steps[-1] == SPIKE + 60
    if before := steps[0] - steps.step:
        first.append((now, f"  successfully loaded checkpoint from /c [ t 0/1 ] at iteration {before}"))
    for step in steps:
        seconds, loss = usual_s * (1 + abs(noise.gauss(0, 0.01))), _loss(run, step)
        now += seconds * steps.step
        excess = max(step - SPIKE, 0) / 30 if diverges else 0
        fields = {
            "elapsed time per iteration (ms)": f"{seconds * 1000:.1f}",
            "learning rate": f"{rate_on(curve, step):.6E}",
            "global batch size": run.global_batch_size,
            "lm loss": f"{loss + noise.gauss(0, 0.012) + excess:.6E}",
            "load_balancing_loss": f"{1.002 + 0.6 * (1 + step / 80) ** -0.7 + noise.gauss(0, 0.002):.6E}",
            "z_loss": f"{2e-3 * (1 + step / 9000) ** 0.3 * noise.gauss(1, 0.02):.6E}",
            "loss scale": 1.0,
            "grad norm": f"{(0.12 + 1.5 * (1 + step / 60) ** -0.6) * noise.lognormvariate(0, 0.12) + excess:.3f}",
            "number of skipped iterations": 0,
            "number of nan iterations": 0,
        }
        last.append((now, f" iteration {step}/{run.steps} |" + "".join(f" {k}: {v} |" for k, v in fields.items())))
        if not step % VALIDATE_EVERY:
            now += 45
            last += [(now, line) for line in _validation_lines(step, loss, noise)]
        if not step % SAVE_EVERY:
            first.append((now, f"saving checkpoint at iteration {step} to /c in torch_dist format"))
            now += 25
            first.append((now, f"  successfully saved checkpoint from iteration {step} to /c"))
    failure = CRASH if outcome == "failed" else None
    if diverges:
        failure = dataclasses.replace(CRASH, cause="loss_spike", summary="The loss diverged.", pod="", node="")
        incidents = (LOSS_SPIKE, SPIKE, "the loss rose from 2.06 to 4.06"), (ROLLBACK, SPIKE, "back to step 21000")
        first += [(now, f"[pilothouse] {Incident(*each)}") for each in incidents]
    ended = outcome and exit_of(outcome, now + 5, failure, will_restart=bool(failure))
    logs = [first, *[first[:1]] * (run.nodes - 2), last]
    pods = [write_pod(folder, run, n, at + n / 100, lines, ended, job=f"j{at:.0f}") for n, lines in enumerate(logs)]
    (pods[0] / FILES_FOLDER).mkdir()
    (pods[0] / FILES_FOLDER / data_order.ORDER_FILE).write_bytes(jsonform.dump(_order(run)))
    return now + 5


def _validation_lines(step, loss, noise):
    for index, name in enumerate([*SOURCES, "our-documents"]):
        own = loss * (0.55 + 0.07 * (index * 7 % 11)) + noise.gauss(0, 0.001)
        yield str(SetLoss(step, name, own, own / math.log(2) / (3.4 + index % 5 / 3)))
    yield f" validation loss at iteration {step} | lm loss value: {loss + 0.01:.6E} | "


def _order(run):
    def file_set(name, weight):
        extent = data_order.Extent(documents=10**8, tokens=int(6e11 * weight**1.3))
        file = data_order.TokenFile(key=name, path=name, extents=(extent,))
        return data_order.FileSet(seed=0, lanes=1, files=(file,))

    feeds = tuple(data_order.Feed(source=n, file_set=n) for n in range(len(SOURCES)))
    sizes = {"batch": run.global_batch_size, "length": run.sequence_length}
    period = data_order.Period(after_step=0, sources=(*SOURCES,), weights=(*WEIGHTS,), feeds=feeds, **sizes)
    return data_order.DataOrder(file_sets=tuple(map(file_set, SOURCES, WEIGHTS)), periods=(period,))


def _write_scores(folder, run, last, noise):
    comparisons = []
    for step in range(run.origin.step + 1, last + 1):
        if step % SCORE_EVERY and step != run.steps:
            continue
        learnt, values = max(0.0, 1 - (_loss(run, step) - 1.7) / 1.15), {}
        for task, (chance, best, error) in TASKS.items():
            usual = chance + (best - chance) * learnt
            values[task] = max(usual + noise.gauss(0, error / 2), 0)
            expected = usual + (0.06 * learnt**4 if task == BEHIND else -0.015 * learnt)
            gap = (expected - values[task]) / error / math.sqrt(2)
            same = {"step": step, "checkpoint": f"save-{step}", "task": task, "value": values[task]}
            comparisons.append(
                scores.Comparison(expected=expected, expected_error=error, gap=gap, behind=gap > 5, **same)
            )
        write_scores(folder, step, values, error={task: each[2] for task, each in TASKS.items()})
    standing = scores.Standing(reference="gs://runs/last-year", comparisons=tuple(comparisons))
    (folder / scores.FOLDER / scores.STANDING_FILE).write_bytes(jsonform.dump(standing))
