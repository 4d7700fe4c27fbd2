"""The nemo2 presets and options as rendered runs, shared by the tests that check them in different ways."""

import csv
from functools import cache

from pilothouse.paths import DATA
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.engines.nemo2.words import parse
from support.commands import chart

PLATFORMS = {"h100": "a3ultra", "b200": "a4", "gb200": "a4x", "gb300": "a4x-max"}
SHARED = ("volumes.mounts={shared:/shared}", "artifacts.folder=/shared/run")
PRESETS = {
    "-".join(row[key] for key in ("model", "task", "gpu", "precision", "gpus")): row
    for row in csv.DictReader((DATA / "presets-nemo2.csv").read_text().splitlines())
}

DENSE = "model=llama3_70b fsdp=false parallelism.tp=2 parallelism.pp=4 parallelism.vp=5 recompute.layers=0"
LAYOUT = "parallelism.tp=2 parallelism.pp=2"
OPTIONS = {  # settings under `training`, on a4x unless they begin with another platform
    "train": f"{DENSE} mode=train steps=1000 data.paths={{0.7,/shared/a,0.3,/shared/b}} data.tokenizer=/shared/t.model "
    "learningRate=1e-5 checkpoint.interval=100 checkpoint.keep=4 checkpoint.pretrained=/shared/base",
    "validation": f"{DENSE} data.paths={{/shared/a}} validation.paths={{/shared/v}} validation.interval=10 "
    "numerics=safe",
    "train-moe": "model=llama4_scout_e16 mode=train data.allowMock=true precision=fp8_cs",
    "train-lora": "model=llama4_maverick_e128 task=lora mode=train precision=fp8_ds",
    "mxfp8": "model=llama3_8b precision=fp8_mx",
    "current-scaling": "model=llama3_8b precision=fp8_cs",
    "blockwise": "a3ultra model=llama3_70b precision=fp8_sc",
    "fsdp": "model=llama3_8b fsdp=true userBuffers=true",
    "modules": "model=llama3_8b recompute.modules={mlp,core_attn}",
    "layers": "model=llama3_8b recompute.layers=4",
    "offload": "model=llama3_8b offloadLayers=8",
    "whole-iteration": "model=gpt3_175b cudaGraphs=full_iteration",
    "deepep": "a3ultra model=qwen3_30b_a3b moe.dispatcher=deepep",
    "deterministic": "model=gpt3_175b deterministic=true",
    "outputs": "model=llama3_8b tensorboard=true wandb.project=123 wandb.entity=team profile.nsys=true "
    "profile.memory=true profile.ranks={0,3} profile.startStep=7",
    "chat": "model=llama3_8b task=sft mode=train steps=100 data.chat={/shared/c.jsonl} schedule=wsd seed=7 "
    "trustRemoteCode=true validation.interval=10 validation.batches=1",
    "raw": f"{DENSE} mode=train weights=org/model data.raw={{/shared/r.jsonl}} schedule=linear",
    "constant": "model=llama3_8b schedule=constant seed=7",
    "trace": "model=llama3_8b profile.pytorch=true profile.endStep=8",
}


def sets(settings):
    words = settings.split()
    platform = words.pop(0) if words[0] in PLATFORMS.values() else "a4x"
    return (f"platform={platform}", "training.engine=nemo2", *SHARED, *(f"training.{word}" for word in words))


@cache
def nemo2_run(settings, *arguments):
    values = {"workload.arguments": list(arguments), "workload.wandbKeySecret": "wandb"}
    return chart(*sets(settings), values=values).run


def preset_run(name):
    row = PRESETS[name]
    precision = row["precision"].replace("fp8", "fp8_ds")
    variant = f" variant={row['variant']}" if row["variant"] else ""
    return nemo2_run(f"{PLATFORMS[row['gpu']]} model={row['model']} task={row['task']} precision={precision}{variant}")


def command_of(run, site=None):
    return trainer_command(run, run.arguments, site or PodFacts())


def settings_of(run):
    return dict(parse(word) for word in command_of(run).argv[1:] if not word.startswith("--"))


def nvidia_rows(upstream):
    """NVIDIA's valid rows for the models that we know, by our name for each."""
    models = {row["model"] for row in csv.DictReader(upstream("data/models.csv").read_text().splitlines())}
    renamed = {"llama4_e16": "llama4_scout_e16", "llama4_e128": "llama4_maverick_e128"}
    rows = {}
    for row in csv.DictReader(upstream("data/nemo_recommended.csv").read_text().splitlines()):
        model = f"{row['model']}_{row['size']}"
        model, task = renamed.get(model, model), row["task"].replace("_", "")
        if model in models and not row["problem"]:
            rows.setdefault(f"{model}-{task}-{row['system']}-{row['dtype']}-{row['num_gpus']}", row)
    return rows
