"""The bridge engine: Megatron-Bridge's scripts/performance/run_script.py, v0.5.0 and v0.6.0."""

import posixpath
from collections.abc import Sequence
from typing import Any

from pilothouse_pod.engines import schedule
from pilothouse_pod.engines.bridge_arguments import Arguments
from pilothouse_pod.engines.bridge_env import tuning_env
from pilothouse_pod.engines.command import Command, Site
from pilothouse_pod.engines.stage_commands import data_folder, weights_folder
from pilothouse_pod.run import Model, Preset, Run

SCRIPT = "/opt/Megatron-Bridge/scripts/performance/run_script.py"
PRESET_STEPS = 50


def bootstrap_script(run: Run) -> str:
    """Where v0.6.0 has the script that sets a preset's environment before it starts run_script.py."""
    return posixpath.join(posixpath.dirname(run.entrypoint or SCRIPT), "bootstrap.py")


def command(run: Run, overrides: Sequence[str], site: Site) -> Command:
    model, preset = run.model, run.preset
    assert model and preset
    arguments = Arguments(overrides)
    _choose_preset(arguments, run, model, preset, site)
    _layout(arguments, run, preset)
    _tuning(arguments, run, preset)
    _recompute(arguments, run, preset)
    _schedule(arguments, run, model)
    _checkpoints(arguments, run, site)
    _data(arguments, run)
    _outputs(arguments, run, site)

    script = run.entrypoint or SCRIPT
    env: dict[str, str | None] = {"TOKENIZERS_PARALLELISM": "False"}
    if not site.bridge_bootstraps:
        env |= tuning_env(run, model)
    elif script.endswith("/run_script.py"):
        # bootstrap.py keeps any variable that is already set, so our v0.5.0 values would hide the newer preset's.
        script = bootstrap_script(run)

    tokenizer = run.data.tokenizer
    repos = [tokenizer] if tokenizer and not tokenizer.startswith("/") else []
    # A Llama pre-training recipe reads only config.json from its gated repository, and we know what that holds.
    known = model.family == "llama" and run.task == "pretrain" and model.hub_repo not in repos
    return Command(
        argv=(script, *arguments.words()),
        env=env,
        hub_repos=tuple(repos if known else dict.fromkeys([model.hub_repo, *repos])),
        hub_configs={model.hub_repo: _llama_config(model)} if known else {},
    )


def _choose_preset(arguments: Arguments, run: Run, model: Model, preset: Preset, site: Site) -> None:
    arguments.flag("--model_family_name", model.family)
    arguments.flag("--model_recipe_name", model.name)
    arguments.flag("--task", "peft" if run.task == "lora" and site.bridge_bootstraps else run.task)
    arguments.flag("--gpu", run.platform.gpu)
    arguments.flag("--compute_dtype", run.precision)
    if preset.variant:
        arguments.flag("--config_variant", preset.variant)
    # v0.6.0 picks the preset by this number. The real world size always comes from torchrun.
    arguments.flag("--num_gpus", preset.gpus if site.bridge_bootstraps else run.gpus)
    arguments.flag("--gpus_per_node", run.gpus_per_node)


def _layout(arguments: Arguments, run: Run, preset: Preset) -> None:
    """Always in full: the checks were made on this layout, whatever the image's own preset holds."""
    layout = run.layout
    tp = {"model.tensor_model_parallel_size": layout.tp, "model.sequence_parallel": layout.sequence}
    if layout.sequence == (layout.tp > 1) and "model.sequence_parallel" not in arguments.given:
        arguments.flag_for("model.tensor_model_parallel_size", "--tensor_model_parallel_size", layout.tp)
    else:
        arguments.set(tp)
    for name, size in (("pipeline_model", layout.pp), ("context", layout.cp), ("expert_model", layout.ep)):
        arguments.flag_for(f"model.{name}_parallel_size", f"--{name}_parallel_size", size)
    vp = arguments.given.get("model.virtual_pipeline_model_parallel_size", str(layout.vp))
    arguments.flag("--virtual_pipeline_model_parallel_size", "None" if vp.lower() in ("1", "null") else vp)
    if (preset.etp or "parallelism.etp" in run.asked) and "model.expert_tensor_parallel_size" not in arguments.given:
        arguments.flag("--expert_tensor_parallel_size", layout.etp)

    # Without a string, DeepSeek and Kimi work out the same split as `layout.stages` from the PP and VP flags.
    changed = (layout.pp, layout.vp) != (preset.pp, preset.vp or 1) or "parallelism.layout" in run.asked
    if layout.stages and (preset.layout or changed):
        arguments.flag("--pipeline_model_parallel_layout", layout.stages)
    elif preset.layout:
        arguments.set({"model.pipeline_model_parallel_layout": None})
    if run.task == "sft" and layout.pp == 1 < preset.pp:  # the preset defers it, which needs a pipeline
        arguments.set({"comm_overlap.defer_embedding_wgrad_compute": False})
    if run.task != "pretrain" and layout.cp > 1:
        arguments.set({"model.calculate_per_token_loss": True, "ddp.average_in_collective": False})
    arguments.flag_for("train.global_batch_size", "--global_batch_size", run.global_batch_size)
    arguments.flag_for("train.micro_batch_size", "--micro_batch_size", run.micro_batch_size)


def _tuning(arguments: Arguments, run: Run, preset: Preset) -> None:
    tuning, asked = run.tuning, run.asked
    arguments.set({"train.manual_gc": True, "train.manual_gc_interval": 100})
    if tuning.graphs != preset.graphs.replace("none", "") or {"cudaGraphs", "cudaGraphScope"} & set(asked):
        if tuning.graphs == "full_iteration":  # which the flag does not accept
            trackers = {"rng.te_rng_tracker": True, "model.use_te_rng_tracker": True}
            arguments.set({"model.cuda_graph_impl": tuning.graphs, **trackers})
        else:
            arguments.flag("--cuda_graph_impl", tuning.graphs or "none")
        if tuning.graph_scope:
            arguments.flag("--cuda_graph_scope", ",".join(tuning.graph_scope))
        elif tuning.graphs:
            arguments.set({"model.cuda_graph_scope": []})
        if run.model and run.model.name == "gpt_oss_20b":  # its presets use this newer name for the scope
            arguments.set({"model.cuda_graph_modules": []})
        if (
            run.model
            and run.model.experts
            and "full_iteration" in (preset.graphs, *preset.graph_scope)
            and not tuning.full_iteration_graph
        ):
            # These give the experts the fixed shapes that the graph needs. Real routing would overflow them.
            arguments.set({"model.moe_expert_rank_capacity_factor": None, "model.moe_paged_stash": False})
    if tuning.fsdp and not preset.fsdp:
        effects = {
            "ddp.data_parallel_sharding_strategy": "optim_grads_params",
            "ddp.keep_fp8_transpose_cache": False,
            "ddp.average_in_collective": False,
            "model.init_model_with_meta_device": True,
            "model.gradient_accumulation_fusion": True,
            "optimizer.use_precision_aware_optimizer": False,
            "comm_overlap.defer_embedding_wgrad_compute": False,
            "checkpoint.load": None,
        }
        arguments.set({"ddp.use_megatron_fsdp": True})
        arguments.flag_or_set("--use_megatron_fsdp", "true", effects)
    if tuning.user_buffers and "userBuffers" in asked:
        arguments.set({"ddp.nccl_ub": True})
        arguments.flag_or_set("--nccl_ub", "true", {"ddp.average_in_collective": False})
    elif preset.user_buffers and not tuning.user_buffers:
        arguments.set({"ddp.nccl_ub": False, "ddp.fsdp_manual_registration": False})
    if "moe.dispatcher" in asked:
        arguments.flag("--moe_flex_dispatcher_backend", tuning.dispatcher or "None")
    if tuning.a2a_overlap and "moe.overlap" in asked:
        effects = {"comm_overlap.delay_wgrad_compute": True, "model.moe_shared_expert_overlap": False}
        arguments.flag_or_set("--moe_a2a_overlap", "true", effects)
        if (
            "comm_overlap.delay_wgrad_compute" in arguments.given
            or "model.moe_shared_expert_overlap" in arguments.given
        ):
            arguments.set({"comm_overlap.overlap_moe_expert_parallel_comm": True})
    elif preset.a2a_overlap and not tuning.a2a_overlap:
        arguments.set(
            {"comm_overlap.overlap_moe_expert_parallel_comm": False, "comm_overlap.delay_wgrad_compute": False}
        )
    if tuning.deterministic:
        arguments.flag("--deterministic")


def _recompute(arguments: Arguments, run: Run, preset: Preset) -> None:
    """The flags can turn recomputation and offload on but not off, and leave the preset's other kind in place."""
    tuning = run.tuning
    layers, modules = tuning.recompute_layers, tuning.recompute_modules
    if {"recompute.layers", "recompute.modules"} & set(run.asked):
        if not layers:
            arguments.set({"model.recompute_method": None, "model.recompute_num_layers": None})
        if not modules:
            arguments.set({"model.recompute_modules": []})
        granularity: dict[str, object] = {
            "model.recompute_granularity": "full" if layers else "selective" if modules else None
        }
        if layers:
            effects = {**granularity, "model.recompute_method": "block", "model.recompute_num_layers": layers}
            arguments.flag_or_set("--recompute_num_layers", layers, effects)
        elif modules:
            effects = {**granularity, "model.recompute_modules": modules}
            arguments.flag_or_set("--recompute_modules", ",".join(modules), effects)
        else:
            arguments.set(granularity)
    if "offloadLayers" in run.asked:
        offload = {
            "model.cpu_offloading": tuning.offload_layers > 0,
            "model.cpu_offloading_num_layers": tuning.offload_layers,
        }
        if tuning.offload_layers:
            effects = {**offload, "model.cpu_offloading_weights": False}
            arguments.flag_or_set("--activation_offload_layers", tuning.offload_layers, effects)
        elif preset.offload_layers:
            arguments.set(offload)


def _schedule(arguments: Arguments, run: Run, model: Model) -> None:
    arguments.flag_for("train.train_iters", "--max_steps", run.steps)
    # --max_steps leaves the decay at the preset's 50 steps.
    if run.steps != PRESET_STEPS or run.mode == "train" or run.warmup_steps is not None:
        arguments.set({"scheduler.lr_decay_iters": run.steps, "scheduler.lr_warmup_iters": schedule.warmup_steps(run)})
    rates = {"optimizer.lr": run.learning_rate, "optimizer.min_lr": run.min_learning_rate}
    arguments.set({key: rate for key, rate in rates.items() if rate is not None})
    if run.mode == "train":
        arguments.set({"ddp.check_for_nan_in_grad": True, "rerun_state_machine.check_for_nan_in_loss": True})
        if model.experts:
            arguments.set({"model.moe_router_force_load_balancing": False})


def _checkpoints(arguments: Arguments, run: Run, site: Site) -> None:
    checkpoint = run.checkpoint
    if checkpoint.folder:
        # Either of these two flags alone resets what the other stands for.
        arguments.flag("--save_dir", checkpoint.folder)
        arguments.flag_for("checkpoint.save_interval", "--save_interval", checkpoint.interval)
        arguments.flag_for("checkpoint.most_recent_k", "--most_recent_k", checkpoint.keep)
        # torchrun signals each rank's whole process group, and a data loader that dies of it would abort the save.
        arguments.set({"train.exit_signal_handler": True, "train.exit_signal_handler_for_dataloader": True})
    if load := schedule.load_folder(run, site):
        arguments.flag("--load_dir", load)
    if pretrained := checkpoint.pretrained if run.task == "pretrain" else weights_folder(run):
        arguments.flag("--pretrained_checkpoint", pretrained)
    if run.tuning.fsdp and (checkpoint.folder or load or pretrained):
        arguments.set({"checkpoint.ckpt_format": "fsdp_dtensor"})
    if checkpoint.reshardable:
        arguments.set({"checkpoint.dist_ckpt_optim_fully_reshardable": True})


def _data(arguments: Arguments, run: Run) -> None:
    data = run.data
    if run.task != "pretrain":
        arguments.flag("--data", "squad_packed")
        arguments.flag("--dataset_root", data_folder(run))
    elif data.paths:
        arguments.flag("--data", "rp2")
        # Another flag must follow, or the next word would be taken for one more path.
        arguments.flag("--dataset_paths", *data.paths)
        arguments.flag("--index_mapping_dir", data.index_folder)
    if data.tokenizer:
        kind = "SentencePieceTokenizer" if data.tokenizer.endswith(".model") else "HuggingFaceTokenizer"
        arguments.flag("--tokenizer_type", kind)
        arguments.flag("--tokenizer_model", data.tokenizer)
    if "sequenceLength" in run.asked:
        # --seq_length would change the data and not the model. The other datasets follow the model's length.
        arguments.set({"model.seq_length": run.sequence_length})
        if data.paths:
            arguments.set({"dataset.sequence_length": run.sequence_length})


def _outputs(arguments: Arguments, run: Run, site: Site) -> None:
    """Bridge's own flags for these do nothing outside its Slurm launcher."""
    profile = run.profile
    arguments.flag_for("logger.save_config_filepath", "--save_config_filepath", f"{site.output}/config.yaml")
    arguments.set({"logger.log_throughput": True})
    if run.dry_run:
        arguments.flag("--dryrun")
    if run.tensorboard or profile.pytorch:  # traces go to torch_profile, beside this folder
        arguments.set({"logger.tensorboard_dir": f"{site.output}/tensorboard"})
    profilers = {"use_nsys_profiler": profile.nsys, "use_pytorch_profiler": profile.pytorch}
    arguments.set({f"profiling.{name}": True for name, on in profilers.items() if on})
    if profile.memory:
        snapshot = f"{site.output}/memory_snapshot.pickle"
        arguments.set({"profiling.record_memory_history": True, "profiling.memory_snapshot_path": snapshot})
    if profile.nsys or profile.pytorch or profile.memory:
        window = {"step_start": profile.start_step, "step_end": profile.end_step, "ranks": profile.ranks}
        arguments.set({f"profiling.profile_{name}": value for name, value in window.items()})
    if run.wandb.project:
        wandb = {
            "project": run.wandb.project,
            "exp_name": schedule.experiment_name(run),
            "save_dir": f"{site.output}/wandb",
            "entity": run.wandb.entity,
        }
        arguments.set({f"logger.wandb_{name}": value for name, value in wandb.items() if value})


def _llama_config(model: Model) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_groups,
        "vocab_size": model.vocab,
        "max_position_embeddings": model.max_positions,
        "tie_word_embeddings": model.tied_embeddings,
        # The same for every Llama 3 and 3.1 model.
        "hidden_act": "silu",
        "initializer_range": 0.02,
        "rms_norm_eps": 1e-05,
        "rope_theta": 500000.0,
        "torch_dtype": "bfloat16",
    }
    if model.rope_scaling:
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": float(model.rope_scaling),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return config
