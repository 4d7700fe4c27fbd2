"""The bridge engine's performance options and numerics.

The tuning is always sent in full: the checks were made on our table, and a preset differs from release to release.
"""

from pilothouse_pod.engines.bridge.arguments import Arguments
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.spec.run import Model, Preset, Run

_GATHER_IN_STEP = [f"{section}.overlap_param_gather_with_optimizer_step" for section in ("optimizer", "comm_overlap")]


def add_tuning(arguments: Arguments, run: Run, model: Model, preset: Preset, facts: PodFacts) -> None:
    arguments.set({"train.manual_gc": True, "train.manual_gc_interval": 100})
    _graphs(arguments, run, model, preset, facts)
    _sharding(arguments, run, preset)
    if model.experts:
        _experts(arguments, run, model, preset)
    _recompute(arguments, run, preset)
    _numerics(arguments, run, model)
    if run.tuning.deterministic:
        arguments.flag("--deterministic")


def gathers_after_step(run: Run) -> bool:
    """Whether to gather parameters after the step, without overlap, in a run that saves.

    MXFP8's overlapped gather reuses the gradient buffer. Our workaround for that has not run on a GPU, and gathering
    after the step does not need it.
    """
    return run.precision == "fp8_mx" and bool(run.checkpoint.folder)


def lora_rank(run: Run) -> int:
    """The library's default rank is 32, and NVIDIA's benchmarks use 16."""
    return 32 if run.safe_start else 16


def is_always_selective(run: Run) -> bool:
    """These presets turn recomputation off by naming no module, and not by its switch."""
    name = run.model.name if run.model and run.config_source == "script" else ""
    return name == "deepseek_v3" or (name, run.platform.gpu) == ("gpt_oss_120b", "gb200")


def _graphs(arguments: Arguments, run: Run, model: Model, preset: Preset, facts: PodFacts) -> None:
    tuning = run.tuning
    # GPT-OSS 20B's recipe code names the scope in another field, and gives each preset a capacity factor of its own.
    own_way = model.name == "gpt_oss_20b" and arguments.scripted
    as_in_the_preset = (tuning.graphs, tuning.graph_scope) == (preset.graphs, preset.graph_scope)
    if own_way and tuning.full_iteration_graph and as_in_the_preset:
        return
    impl = {"model.cuda_graph_impl": tuning.graphs or "none"}
    trackers = dict.fromkeys(("rng.te_rng_tracker", "model.use_te_rng_tracker"), bool(tuning.graphs))
    if tuning.graphs == "full_iteration":  # which the flag does not accept
        arguments.set(impl | trackers, "cudaGraphs")
    else:
        arguments.flag_with(impl | trackers, "--cuda_graph_impl", tuning.graphs or "none", by="cudaGraphs")
    scope = {"model.cuda_graph_scope": tuning.graph_scope}
    if tuning.graph_scope:
        arguments.flag_with(scope, "--cuda_graph_scope", ",".join(tuning.graph_scope), by="cudaGraphScope")
    elif tuning.graphs:
        arguments.set(scope, "cudaGraphScope")
    if facts.bridge_bootstraps or not arguments.scripted or (own_way and preset.graphs == "local"):
        arguments.set({"model.cuda_graph_modules": []})
    if model.experts:
        # These give the experts the fixed shapes that the graph needs. Real routing would overflow them.
        # Megatron Core allows them only with fused experts and HybridEP.
        fixed = tuning.full_iteration_graph and tuning.cutedsl and tuning.dispatcher == "hybridep"
        shapes = {"model.moe_expert_rank_capacity_factor": 1.5 if fixed else None, "model.moe_paged_stash": fixed}
        arguments.set(shapes, "mode" if run.mode == "train" else "")
        if fixed:  # the stash cannot take the null that Qwen's recipes leave here
            arguments.set({"model.offload_modules": []})


def _sharding(arguments: Arguments, run: Run, preset: Preset) -> None:
    tuning = run.tuning
    if tuning.fsdp:
        effects = {
            "ddp.use_megatron_fsdp": True,
            "ddp.data_parallel_sharding_strategy": "optim_grads_params",
            "ddp.keep_fp8_transpose_cache": False,
            "ddp.average_in_collective": False,
            "model.init_model_with_meta_device": True,
            "checkpoint.load": None,
        }
        if preset.fsdp and arguments.scripted:  # the flag would undo the preset's finer tuning
            arguments.set(effects, "fsdp")
        else:
            effects |= {
                "model.gradient_accumulation_fusion": True,
                "optimizer.use_precision_aware_optimizer": False,
            }
            arguments.flag_or_set("--use_megatron_fsdp", "true", effects, "fsdp")
            arguments.set_late({"comm_overlap.defer_embedding_wgrad_compute": False})
    if tuning.user_buffers:
        effects = {"ddp.nccl_ub": True, "ddp.average_in_collective": False}
        arguments.flag_or_set("--nccl_ub", "true", effects, "userBuffers")
    elif preset.user_buffers:
        arguments.set({"ddp.nccl_ub": False, "ddp.fsdp_manual_registration": False}, "userBuffers")

    # The script forces this overlap on. It crashes without virtual stages, and Megatron-LM refuses to save with it.
    if asked := [arguments.given[key] for key in _GATHER_IN_STEP if key in arguments.given]:
        arguments.set_late(dict.fromkeys(_GATHER_IN_STEP, asked[0].strip().lower() == "true"))
    elif run.checkpoint.folder or run.layout.vp == 1:
        arguments.set_late(dict.fromkeys(_GATHER_IN_STEP, False))


def _experts(arguments: Arguments, run: Run, model: Model, preset: Preset) -> None:
    tuning = run.tuning
    effects: dict[str, object] = {"model.moe_token_dispatcher_type": "flex" if tuning.dispatcher else "alltoall"}
    if tuning.dispatcher:
        effects |= {"model.moe_flex_dispatcher_backend": tuning.dispatcher, "model.moe_shared_expert_overlap": False}
    arguments.flag_with(effects, "--moe_flex_dispatcher_backend", tuning.dispatcher or "None", by="moe.dispatcher")

    overlap = dict.fromkeys(
        ("comm_overlap.overlap_moe_expert_parallel_comm", "comm_overlap.delay_wgrad_compute"), tuning.a2a_overlap
    )
    if tuning.a2a_overlap:
        arguments.flag_or_set(
            "--moe_a2a_overlap", "true", overlap | {"model.moe_shared_expert_overlap": False}, "moe.overlap"
        )
    elif preset.a2a_overlap:
        arguments.set(overlap, "moe.overlap")
    else:
        arguments.set_late(overlap)
    if model.name != "gpt_oss_20b" or not arguments.scripted:  # whose recipe code decides it
        fused = tuning.cutedsl
        arguments.set(
            {"model.use_transformer_engine_op_fuser": fused, "model.moe_mlp_glu_interleave_size": 32 if fused else None}
        )

    if run.mode == "train":
        routing: dict[str, object] = {"model.moe_router_force_load_balancing": False}
        # It otherwise has no balancing at all. The weight is that of the 120B presets.
        if model.family == "gpt_oss" and run.task != "dpo":
            routing |= {"model.moe_router_load_balancing_type": "aux_loss", "model.moe_aux_loss_coeff": 0.001}
        arguments.set(routing, "mode")


def _recompute(arguments: Arguments, run: Run, preset: Preset) -> None:
    """The flags can turn recomputation and offload on but not off, and leave the preset's other kind in place."""
    layers, modules, offloaded = run.tuning.recompute_layers, run.tuning.recompute_modules, run.tuning.offload_layers
    granularity = "model.recompute_granularity"
    if layers:
        effects = {"model.recompute_num_layers": layers, granularity: "full", "model.recompute_method": "block"}
        arguments.flag_or_set("--recompute_num_layers", layers, effects, "recompute.layers")
    else:
        arguments.set({"model.recompute_method": None, "model.recompute_num_layers": None}, "recompute.layers")
    untouched = not (preset.recompute_modules or any(key.startswith("recompute.") for key in run.asked))
    stays_selective = is_always_selective(run) and untouched
    if modules:
        effects = {"model.recompute_modules": modules, granularity: "selective"}
        arguments.flag_or_set("--recompute_modules", ",".join(modules), effects, "recompute.modules")
    elif preset.recompute_modules or stays_selective:
        arguments.set({"model.recompute_modules": []}, "recompute.modules")
    if not (layers or modules or stays_selective):
        arguments.set({granularity: None})

    offload = {"model.cpu_offloading_num_layers": offloaded, "model.cpu_offloading": offloaded > 0}
    if offloaded:
        effects = {**offload, "model.cpu_offloading_weights": False}
        arguments.flag_or_set("--activation_offload_layers", offloaded, effects, "offloadLayers")
    else:
        arguments.set(offload if preset.offload_layers else {"model.cpu_offloading": False}, "offloadLayers")


def _numerics(arguments: Arguments, run: Run, model: Model) -> None:
    """The library's defaults are safe and the presets' are fast. The value decides, whichever way we start."""
    safe, aware = run.tuning.safe_numerics, "optimizer.use_precision_aware_optimizer"
    fp32 = {f"optimizer.{name}_dtype": "torch.float32" for name in ("main_grads", "exp_avg", "exp_avg_sq")}
    if arguments.given.get(aware, "").strip().lower() == "false":  # the script turns it on again in BF16
        arguments.set(fp32)
        arguments.set_late({aware: False})
    if arguments.scripted and not safe:
        return
    settings: dict[str, object] = {"mixed_precision.grad_reduce_in_fp32": safe, "ddp.grad_reduce_in_fp32": safe}
    if run.precision == "fp8_cs":
        settings["mixed_precision.first_last_layers_bf16"] = safe
    if safe and run.precision != "bf16":
        settings |= {"mixed_precision.fp8_dot_product_attention": False, "model.fp8_output_proj": False}
    if safe and model.family == "deepseek":
        settings |= fp32
    if safe and model.experts:
        settings["model.moe_router_dtype"] = "fp32"
    settings["model.cross_entropy_fusion_impl"] = run.tuning.loss_kernel
    if safe and model.kv_lora_rank:  # it has a race until Core 0.21
        settings["model.apply_rope_fusion"] = False
    arguments.set(settings, "numerics")
