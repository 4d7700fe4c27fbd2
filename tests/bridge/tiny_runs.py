"""Tiny models on the real Megatron-Bridge, through the chart, and what transformers computes for the same weights."""

import itertools
import json
import re

import pyarrow.parquet
import torch
from model_configs import tiny
from real_bridge import python_path

from pilothouse.clients.request import Request
from pilothouse.report.build import report_for
from pilothouse.values.models import with_model
from support.launchers import run_request
from support.small_model import TOKENS, Loaded, random_model, write_model, write_text

STILL = {"learningRate": 1e-12, "minLearningRate": 0}  # the weights then stay as they are
# Each rank that the loss reaches writes down its batches, before context parallelism divides them.
RECORDER = """
import json, os
from megatron.bridge.training import gpt_step
from megatron.core import parallel_state as groups

forward = gpt_step._forward_step_common

def forward_and_record(state, data, model, *more, **keywords):
    def recorded():
        batch = next(data)
        if model.training and groups.is_pipeline_last_stage() and not groups.get_context_parallel_rank():
            rows = {name: batch[name].tolist() for name in ("tokens", "labels", "loss_mask")}
            note = {"step": state.train_state.step + 1, **rows}
            with open(f"{state.cfg.checkpoint.save}-{groups.get_data_parallel_rank()}.jsonl", "a") as file:
                print(json.dumps(note), file=file)
        yield batch
    return forward(state, recorded(), model, *more, **keywords)

gpt_step._forward_step_common = forward_and_record
"""


def train(out, model, training, *overrides, gpus=1, variants="", patch="", succeeds=True, values=None, watcher=None):
    """Runs beside `out` share imports and data.

    `variants` names some of those in variants/variants.py, and `patch` is a Python file that ranks and stages run.
    """
    env = {"PYTHONPATH": python_path(), "PILOTHOUSE_TEST_FIXTURES": str(out.parent), "OMP_NUM_THREADS": "1"}
    env |= {"PILOTHOUSE_TEST_VARIANTS": variants, "PILOTHOUSE_TEST_PATCH": str(patch)}
    common = {"mode": "train", "globalBatchSize": 4, "sequenceLength": 64, "validation": {"interval": 0}}
    common |= {"checkpoint": {"interval": 1000, "async": False}, "finetune": {"folder": str(out.parent / "prepared")}}
    defaults = {
        "platform": "a3ultra",
        "training": common | training | {"parallelism": {"tp": 1} | training.get("parallelism", {})},
        "workload.gpus": gpus,
        "workload.arguments": ["dataset.num_workers=0", "dataset.persistent_workers=false", *overrides],
        "workload.envs": [{"name": name, "value": value} for name, value in env.items()],
        "workload.max_workload_restarts": 0,
    }
    run = run_request(with_model(Request(name="tiny").with_values(defaults | (values or {})), str(model)), out, watcher)
    assert run.outcome.succeeded == succeeds, run.console()[-6000:]
    return run


def losses(run):
    return report_for(str(run.out)).loss


def logged(run, field):
    """By step, from the newest attempt that has it."""
    text = "".join(path.read_text() for path in sorted(run.out.glob("pods/*/*/log-*.txt")))
    return {int(step): float(value) for step, value in re.findall(rf"iteration +(\d+)/.*?\| {field}: +(\S+)", text)}


def seen(run):
    """By step, each sequence's tokens and labels, without padding."""
    steps = {}
    for path in sorted(run.out.glob("checkpoints-*.jsonl")):
        for note in map(json.loads, path.read_text().splitlines()):
            for row in zip(note["tokens"], note["labels"], note["loss_mask"], strict=True):
                rows = [list(itertools.compress(each, row[2])) for each in row[:2]]
                steps.setdefault(note["step"], []).append(rows)
    return dict(sorted(steps.items()))


def packs_of(run):
    (record,) = {path.read_text() for path in run.out.glob("pods/data-*/*/files/prepared.json")}
    folder = re.search(r'"folder": "(.*)"', record)[1]
    return pyarrow.parquet.read_table(f"{folder}/training.idx.parquet").to_pylist()


def by_transformers(folder, packs):
    """The mean loss over the scored tokens, each example on its own, and the norm of that mean's gradient."""
    model = Loaded(folder).model.requires_grad_(True)
    total, count = 0, 0
    for pack in packs:
        for start, end in itertools.pairwise([*pack["seq_start_id"], len(pack["input_ids"])]):
            tokens, scored = (
                torch.tensor(pack["input_ids"][start:end]),
                torch.tensor(pack["loss_mask"][start : end - 1]),
            )
            logits = model(input_ids=tokens[None, :-1]).logits[0]
            total += torch.nn.functional.cross_entropy(logits[scored], tokens[1:][scored], reduction="sum")
            count += int(scored.sum())
    (total / count).backward()
    return (total / count).item(), torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()


def moved(before, after):
    """The largest change of a weight between two Hugging Face folders, as a share of its size."""
    old, new = (Loaded(folder).model.state_dict() for folder in (before, after))
    return max(((old[name] - new[name]).norm() / old[name].norm()).item() for name in old)


def write_inputs(folder):
    """A tokenizer, text.jsonl, and the random models `dense`, `experts` and `deep`."""
    write_model(folder / "tokenizer")
    write_text(folder / "text.jsonl", range(2000))
    random_model(folder / "dense", tiny("llama", vocab_size=TOKENS), folder / "tokenizer")
    experts = tiny("qwen3_moe", vocab_size=TOKENS, norm_topk_prob=True, moe_intermediate_size=128)
    random_model(folder / "experts", experts, folder / "tokenizer")
    # Its vocabulary needs padding, by an amount that depends on TP.
    deep = tiny("llama", vocab_size=TOKENS + 2, num_hidden_layers=4, tie_word_embeddings=True)
    random_model(folder / "deep", deep, folder / "tokenizer")
    return folder


def run_of(work, name, model, steps, *overrides, interval=4, more=None, **options):
    """The rate is constant, so a shorter run is the beginning of a longer one."""
    training = {"steps": steps, "learningRate": 3e-3, "schedule": "constant", "warmupSteps": 0}
    training["validation"] = {"interval": 6, "batches": 1}
    training |= {"weights": str(work / model), "data": {"raw": [str(work / "text.jsonl")]}} | (more or {})
    training["checkpoint"] = {"interval": interval, "async": False, "keep": -1} | training.get("checkpoint", {})
    return train(work / name, work / model, training, *overrides, **options)


def steps_of(run, first):
    return [loss for step, loss in losses(run).items() if step >= first]
