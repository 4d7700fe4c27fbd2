"""Configurations in which Megatron-Bridge silently trains a wrong model, and for which we have no workaround.

`plan` and its search avoid them in train mode, and the pods refuse one that was installed with plain Helm. The comment
on each names the release of Bridge or Core that fixes it. Delete the check once every supported image has that release.
"""

import re
from collections.abc import Iterator

from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.model_config import has_own_yarn
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import Model, Run

_ON_ATTENTION = re.compile(r"linear_(qkv|proj|q_proj|(q|kv)_(up|down)_proj)")


def known_faults(run: Run) -> Iterator[str]:
    if run.mode == "train" and engine_of(run).has_script and run.model:
        given = {key: text.strip().lower() for key, text in assignments(run.arguments).items()}
        yield from _layout_faults(run, run.model)
        yield from _tuning_faults(run, run.model, given)
        if run.trains_adapter:
            yield from _adapter_faults(run, run.model, given)


def _layout_faults(run: Run, model: Model) -> Iterator[str]:
    layout = run.layout
    if model.experts and layout.ep == 1 and layout.etp != layout.tp:  # Core 0.19
        yield (
            f"with ep=1, tp={layout.tp} and etp={layout.etp}, the copies of each expert would drift apart; "
            f"raise training.parallelism.ep, or set training.parallelism.etp={layout.tp}"
        )
    if "m" in layout.stages.rpartition("|")[0] and layout.pp > 1:  # Bridge 0.6.0
        yield (
            f"the pipeline layout {layout.stages:.60} has a prediction layer before the last stage, whose embedding "
            "would never be filled; move every m to the last stage, the one with L"
        )
    if run.tuning.fsdp and layout.pp > 1 and (model.tied_embeddings or model.mtp_layers):  # Core 0.21
        yield f"with FSDP and pp={layout.pp}, the two copies of the embedding would differ; set training.fsdp=false"
    if run.task != "pretrain" and layout.cp > 1 and re.search(r"/nvidia/nemo:26\.06(\.00)?$", run.image):  # 0.5.1
        yield f"{run.image} divides packed examples wrongly for cp={layout.cp}; use a newer workload.image, or cp=1"


def _tuning_faults(run: Run, model: Model, given: dict[str, str]) -> Iterator[str]:
    tuning = run.tuning
    own_yarn = run.rope.yarn_factor > 1 if run.rope.yarn_factor else has_own_yarn(model)
    yarn = given.get("model.position_embedding_type", "yarn" if own_yarn else "") == "yarn" and not model.kv_lora_rank
    if yarn and tuning.graphs and (not tuning.graph_scope or "attn" in tuning.graph_scope):  # still so in Core 0.21
        yield (
            "a CUDA graph of attention would train without YaRN's positions; "
            "take attn out of training.cudaGraphScope, or set training.cudaGraphs=false"
        )
    if tuning.a2a_overlap and run.precision == "nvfp4":  # Core 0.19.2
        yield "with training.moe.overlap the layers would not train in nvfp4; set it to false"
    if tuning.a2a_overlap and run.task != "pretrain":  # its schedule is given no boundaries
        yield "with training.moe.overlap packed examples would attend to each other; set it to false"
    if given.get("optimizer.optimizer_cpu_offload") == "true":  # Bridge 0.8.0
        yield (
            "optimizer.optimizer_cpu_offload=true would replace loaded weights by random or rounded ones; "
            "remove the override, and use more GPUs"
        )


def _adapter_faults(run: Run, model: Model, given: dict[str, str]) -> Iterator[str]:
    """Bridge 0.8.0 fixes most of these."""
    if given.get("model.use_transformer_engine_op_fuser") == "true":
        yield "with model.use_transformer_engine_op_fuser the replicas would not share an adapter's updates; remove it"
    if "peft.target_modules" not in given:
        return
    targets = re.findall(r"[^\[\],'\" ]+", given["peft.target_modules"])
    if model.experts and not (targets and all(_ON_ATTENTION.fullmatch(name.rpartition(".")[2]) for name in targets)):
        yield "adapters on experts would be trained and saved wrongly; keep peft.target_modules to attention's layers"
    if run.layout.tp > 1 and any(name.endswith("_down_proj") for name in targets):
        yield "with tp above 1, an adapter on a down projection would mix tokens; take it out of peft.target_modules"
