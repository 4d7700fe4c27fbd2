"""Megatron's rules for which features go together."""

from collections.abc import Iterator, Mapping

from pilothouse.planning.options import Options, options_of, overrides_of
from pilothouse_pod.engines.bridge.faults import known_faults
from pilothouse_pod.engines.bridge.tuning import is_always_selective
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Model, Run

_NO_GRAPHS = "set training.cudaGraphs=false"


def feature_problems(run: Run, env: Mapping[str, str]) -> Iterator[str]:
    """`env` holds the variables that the user set."""
    if not engine_of(run).megatron or not run.model:
        return
    options = options_of(run, run.model)
    yield from overrides_of(run).malformed
    for rules in (_parallelism, _finetuning, _recompute, _offload, _graphs, _moe, _fsdp, _bridge_recipes):
        yield from rules(run, run.model, options)
    yield from known_faults(run)
    yield from _environment(run, options, env)


def _no_recompute(run: Run, options: Options) -> str:
    if "recompute_granularity" in overrides_of(run).values:
        return "remove the recompute_granularity override"
    return "set training.recompute.layers=0" if options.recompute == "full" else "set 'training.recompute.modules=[]'"


def _parallelism(run: Run, model: Model, options: Options) -> Iterator[str]:
    layout = run.layout
    if layout.sequence and layout.tp == 1:
        yield "sequence parallelism needs tp above 1; set training.parallelism.sequence=false, or raise tp"
    if model.experts and layout.tp > 1 and not layout.sequence:
        yield f"a MoE model with tp={layout.tp} needs sequence parallelism; set training.parallelism.sequence=true"
    if options.deferred_embedding_grads and layout.pp == 1:
        yield "deferred embedding gradients need pp above 1; set defer_embedding_wgrad_compute=false, or raise pp"
    splits = {
        "a pipeline layout": bool(layout.stages),
        "num_layers_in_first_pipeline_stage": options.first_stage_layers is not None,
        "num_layers_in_last_pipeline_stage": options.last_stage_layers is not None,
    }
    slots = {"embedding": options.embedding_slot, "loss": options.loss_slot}
    used = [name for name, on in splits.items() if on]
    if used and any(slots.values()):
        section = "trainer.strategy" if options.old_core else "model"
        off = " and ".join(f"{section}.account_for_{name}_in_pipeline_split=false" for name, on in slots.items() if on)
        yield f"{used[0]} cannot be used while the split counts the embedding or the loss as a layer; add {off}"
    if layout.stages and len(used) > 1:
        yield f"a pipeline layout excludes {used[1]}; remove that override, and put the sizes in the layout"


def _finetuning(run: Run, model: Model, options: Options) -> Iterator[str]:
    if run.task == "dpo" and (run.micro_batch_size % 2 or run.layout.cp > 1):
        yield "dpo needs whole pairs in a pass; use an even training.microBatchSize, and training.parallelism.cp=1"
    if run.task in ("pretrain", "dpo"):
        return
    if run.micro_batch_size > 1:
        yield (
            f"fine-tuning packs its sequences, which needs a micro batch of 1 and not {run.micro_batch_size}; set "
            "training.microBatchSize=1, and raise training.sequenceLength for more tokens in a pass"
        )
    given = overrides_of(run)
    if run.layout.cp > 1 and not given.switch("calculate_per_token_loss", True):
        yield f"fine-tuning with cp={run.layout.cp} needs per-token loss; set calculate_per_token_loss=true"
    if run.layout.cp > 1 and given.switch("average_in_collective", False):
        yield f"fine-tuning with cp={run.layout.cp} cannot average in the collective; set average_in_collective=false"


def _recompute(run: Run, model: Model, options: Options) -> Iterator[str]:
    modules = options.recompute_modules
    if options.recompute == "full" and not (options.recompute_layers and options.recompute_method):
        yield "full recomputation needs a number of layers and a method; set training.recompute.layers to 1 or more"
    if options.recompute == "selective" and options.recompute_layers:
        yield (
            f"selective recomputation takes no layer count, and {options.recompute_layers} is given; set "
            "training.recompute.layers=0, or remove the recompute_granularity override"
        )
    if "moe_act" in modules and not options.grouped_gemm:
        way = "set moe_grouped_gemm=true" if model.experts else f"{model.name} has no experts, so recompute mlp instead"
        yield f"recomputing moe_act needs grouped GEMM; {way}"
    if "mla_up_proj" in modules and not model.kv_lora_rank:
        yield (
            f"recomputing mla_up_proj needs latent attention (MLA), which {model.name} does not have; take it out of "
            "training.recompute.modules"
        )
    if run.precision == "fp8_ds" and {"moe_act", "layernorm"} & set(modules):
        yield "FP8 delayed scaling cannot recompute moe_act or layernorm; set training.precision=fp8_cs"


def _offload(run: Run, model: Model, options: Options) -> Iterator[str]:
    layers = options.offload_layers
    if not layers:
        if overrides_of(run).switch("cpu_offloading", False):
            yield "cpu_offloading=true needs a number of layers; remove it, and set training.offloadLayers"
        return
    off = "training.offloadLayers=0"
    if model.layer_pattern:
        yield f"a model with Mamba layers offloads nothing; set {off}"
    if run.layout.pp > 1:
        yield f"offloading activations needs pp=1 and not {run.layout.pp}; set {off}, or training.parallelism.pp=1"
    if layers >= model.layers:
        yield (
            f"{layers} layers are offloaded, which must be fewer than the {model.layers} of {model.name}; set "
            f"training.offloadLayers to {model.layers - 1} or less"
        )
    if options.recompute:
        yield f"offloading activations excludes recomputation; {_no_recompute(run, options)}, or {off}"


def _graphs(run: Run, model: Model, options: Options) -> Iterator[str]:
    if not options.graphs:
        return
    if options.old_core or options.graphs != "iteration":
        which = "no CUDA graphs in Megatron Core 0.14" if options.old_core else "only CUDA graphs of the full iteration"
        if options.offload_layers:
            yield f"offloading activations allows {which}; {_NO_GRAPHS}"
        if options.recompute == "full" or (options.recompute and options.old_core):
            yield f"{options.recompute} recomputation allows {which}; {_NO_GRAPHS}"
    problem = "" if options.old_core else next(_scope_problems(run, model, options), "")
    if problem:
        yield f"{problem}; change training.cudaGraphScope, or {_NO_GRAPHS}"


def _scope_problems(run: Run, model: Model, options: Options) -> Iterator[str]:
    scope = set(run.tuning.graph_scope)
    te_graphs = run.tuning.graphs == "transformer_engine"
    if options.graphs == "iteration" and scope - {"full_iteration"}:
        yield "a CUDA graph of the full iteration takes no other scope"
    if te_graphs and "full_iteration" in scope:
        yield "transformer_engine graphs cannot capture the full iteration"
    if not model.experts and scope & {"moe", "moe_router", "moe_preprocess"}:
        yield f"{model.name} has no MoE layer for a CUDA graph to capture"
    if "mlp" in scope and (
        model.moe_layers >= model.layers or (model.layer_pattern and "-" not in model.layer_pattern)
    ):
        yield f"{model.name} has no dense mlp for a CUDA graph to capture"
    if "mamba" in scope and not model.layer_pattern:
        yield f"{model.name} has no Mamba layer for a CUDA graph to capture"
    if "moe" in scope and scope & {"moe_router", "moe_preprocess"}:
        yield "a CUDA graph takes the scope moe or moe_router, not both"
    if "moe" in scope and not any(word.startswith("--use_tokendrop") for word in run.arguments):
        yield "the CUDA graph scope moe needs dropped and padded tokens"
    if te_graphs and "moe_preprocess" in scope and "moe_router" not in scope:
        yield "the CUDA graph scope moe_preprocess needs moe_router"
    if te_graphs and "moe_router" in scope and "moe" in options.recompute_modules:
        yield "recomputing moe excludes the CUDA graph scope moe_router"
    if te_graphs and options.a2a_overlap and scope & {"moe", "mlp"}:
        yield "overlapping the all-to-all excludes the CUDA graph scopes moe and mlp"
    if options.a2a_overlap and "attn" in scope and model.linear_biases:
        yield "overlapping the all-to-all excludes the CUDA graph scope attn where attention has biases"


def _moe(run: Run, model: Model, options: Options) -> Iterator[str]:
    if run.tuning.dispatcher == "deepep" and run.platform.nodes_per_rack > 1:
        yield f"Megatron-Bridge has no DeepEP for {run.platform.gpu_name}; set training.moe.dispatcher=hybridep"
    if model.family == "gemma4" and model.experts and (options.graphs or "layernorm" in options.recompute_modules):
        yield (
            f"Gemma 4's MoE layers allow neither CUDA graphs nor recomputing layernorm; {_NO_GRAPHS}, and take "
            "layernorm out of training.recompute.modules"
        )
    if not options.a2a_overlap:
        return
    needs, off = "overlapping the experts' all-to-all needs", "or training.moe.overlap=false"
    if model.layer_pattern:
        yield f"{needs} a model without Mamba layers; set training.moe.overlap=false"
    if run.layout.ep == 1:
        yield f"{needs} ep above 1; set training.parallelism.ep, {off}"
    if run.layout.pp > 1 and run.layout.vp == 1:
        yield f"{needs} vp above 1 when pp={run.layout.pp}; set training.parallelism.vp, {off}"
    if options.recompute == "full" or "moe" in options.recompute_modules:
        yield f"{needs} the MoE layers not to be recomputed; {_no_recompute(run, options)}, {off}"
    if options.mtp_layers > 1:
        yield f"{needs} at most one MTP layer and not {options.mtp_layers}; set mtp_num_layers=1, {off}"


def _fsdp(run: Run, model: Model, options: Options) -> Iterator[str]:
    layout, checkpoint = run.layout, run.checkpoint
    saved_as = overrides_of(run).values.get("ckpt_format")
    if saved_as and (checkpoint.folder or checkpoint.load_from or not options.fsdp):
        if options.fsdp and saved_as != "fsdp_dtensor":
            yield f"Megatron FSDP needs fsdp_dtensor checkpoints and not {saved_as}; remove the ckpt_format override"
        elif not options.fsdp and saved_as == "fsdp_dtensor":
            yield "fsdp_dtensor checkpoints need Megatron FSDP; remove the ckpt_format override"
    if options.fsdp and options.pipeline_before_data:
        yield "Megatron FSDP needs the default rank order; remove the use_tp_pp_dp_mapping override"
    if options.torch_fsdp2 and options.fsdp:
        yield "Torch FSDP2 excludes Megatron FSDP; remove the use_torch_fsdp2 override"
    elif options.torch_fsdp2 and (layout.pp > 1 or layout.ep > 1):
        yield f"Torch FSDP2 needs pp=1 and ep=1, not pp={layout.pp} and ep={layout.ep}; set both to 1, or remove it"


def _bridge_recipes(run: Run, model: Model, options: Options) -> Iterator[str]:
    """What Megatron-Bridge v0.5.0 builds into some presets beyond the columns of our table."""
    preset = run.preset
    if not engine_of(run).has_script or not preset:
        return
    oss_on_gb200 = (model.name, run.platform.gpu) == ("gpt_oss_120b", "gb200")
    turned_off = any(name.startswith("recompute.") for name in run.asked)
    if options.offload_layers and is_always_selective(run) and not (options.recompute or turned_off):
        yield "offloading activations excludes the preset's recomputation; add training.recompute.layers=0"
    if options.offload_layers and model.experts and preset.graphs == "full_iteration" and options.graphs == "iteration":
        yield f"offloading activations excludes the paged stash of this preset's CUDA graph; {_NO_GRAPHS}"
    given = overrides_of(run)
    has_limit = (model.name, run.task) == ("llama3_70b", "sft") or given.count("wgrad_deferral_limit") is not None
    if options.deferred_embedding_grads and run.layout.pp > 1 and not has_limit:
        yield "deferred embedding gradients need a limit; add comm_overlap.wgrad_deferral_limit=N, or 0 for none"
    no_section = (model.name, run.task) == ("llama3_8b", "sft") or (
        model.family == "gpt_oss" and not (oss_on_gb200 or preset.a2a_overlap)
    )
    words = [word for word in run.arguments if word.startswith("comm_overlap.")]
    if no_section and run.config_source == "script" and words:
        yield f"this preset has no comm_overlap section, so Hydra rejects {words[0]!r:.120}; remove the override"


def _environment(run: Run, options: Options, env: Mapping[str, str]) -> Iterator[str]:
    if options.fsdp and env.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1":
        yield "Megatron FSDP does not work with CUDA_DEVICE_MAX_CONNECTIONS=1; take it out of workload.envs"
    # The NeMo 2 image has an older PyTorch; the Megatron-Bridge image has a newer one.
    allocator = env.get("PYTORCH_CUDA_ALLOC_CONF", "").replace(" ", "")
    if options.old_core and run.tuning.user_buffers and "expandable_segments:True" in allocator:
        yield (
            "NCCL user buffers exclude expandable_segments before PyTorch 2.11; take PYTORCH_CUDA_ALLOC_CONF out of "
            "workload.envs, or set training.userBuffers=false"
        )
