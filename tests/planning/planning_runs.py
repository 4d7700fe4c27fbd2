"""Plans and runs for the planning tests, each rendered once."""

import functools

from pilothouse.planning.plan import plan_for
from pilothouse.values.recipes import request_for

RECIPES = {
    "405b": ("llama31-405b-fp8mx", "a4x"),  # 256 GPUs, TP4 PP16 VP8, GBS 1536
    "70b": ("llama3-70b-fp8mx", "a4x"),  # 64 GPUs, TP2 PP4 VP5, GBS 256
    "70b-fsdp": ("llama3-70b-fp8cs", "a4x"),  # 64 GPUs, FSDP, 40 layers offloaded
    "8b": ("llama3-8b-bf16", "a3ultra"),  # 8 GPUs, CP2, GBS 128
    "deepseek": ("deepseek-v3-fp8mx", "a4x"),  # 256 GPUs, PP4 VP4 EP64, HybridEP, overlap
    "qwen": ("qwen3-30b-a3b-fp8mx", "a4x"),  # 8 GPUs, EP8, HybridEP, overlap
    "oss": ("gpt-oss-120b-bf16", "a4x"),  # 64 GPUs, EP64
    "smoke": ("smoke", "local"),  # 4 ranks
}
_SHORT = {
    **{name: f"training.parallelism.{name}" for name in ("tp", "pp", "cp", "vp", "ep", "etp", "sequence", "layout")},
    "gpus": "workload.gpus",
    "gbs": "training.globalBatchSize",
    "mbs": "training.microBatchSize",
    "seq": "training.sequenceLength",
    "slice": r"tasSettings.topologyRequest.kueue\.x-k8s\.io/podset-slice-size",
}


def request(recipe, words=""):
    """`words` are KEY=VALUE: a name of _SHORT, a key under training, @ and an override, $ and a variable, or /KEY."""
    sets, arguments, envs = ["artifacts.bucket=runs"], [], []
    for word in words.split():
        key, _, value = word.partition("=")
        if word[0] == "@":
            arguments.append(word[1:])
        elif word[0] == "$":
            envs.append({"name": key[1:], "value": value})
        else:
            sets.append(word[1:] if word[0] == "/" else f"{_SHORT.get(key, f'training.{key}')}={value}")
    values = {"workload.arguments": arguments, "workload.envs": envs}
    return request_for(*RECIPES[recipe]).with_values(values).with_set(*sets)


@functools.cache
def plan(recipe, words=""):
    return plan_for(request(recipe, words))


def run(recipe, words=""):
    return plan(recipe, words).run
