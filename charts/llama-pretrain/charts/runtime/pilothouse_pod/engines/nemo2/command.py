"""The nemo2 engine. Every choice is made here, as a setting on a stock recipe; train.py only applies them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from pilothouse_pod.engines import schedule, stage_commands
from pilothouse_pod.engines.blend import Blend, blend_of
from pilothouse_pod.engines.command import Command, PodFacts
from pilothouse_pod.engines.nemo2.models import OVERLAP, SOURCES, model_settings, tuning_env
from pilothouse_pod.engines.nemo2.words import NemoObject, Settings, key_of, under, word
from pilothouse_pod.records.curve_points import SPOOL
from pilothouse_pod.records.prepared import PACKING, packs_file
from pilothouse_pod.spec.curve import curve_of, warmup_steps
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import Model, Run
from pilothouse_pod.spec.settings import sent_as_they_are

_CALLBACKS, _CONFIG, _STRATEGY = "trainer.callbacks", "model.config", "trainer.strategy"
_PLUGINS = {
    "fp8_ds": "bf16_with_fp8_mixed",
    "fp8_cs": "bf16_with_fp8_current_scaling_mixed",
    "fp8_mx": "bf16_with_mxfp8_mixed",
    "fp8_sc": "bf16_with_fp8_subchannel_scaling_mixed",
}
_SCHEDULERS = {
    "constant": "WarmupPolicyScheduler",
    "linear": "WarmupAnnealingScheduler",
    "wsd": "WarmupHoldAnnealScheduler",
}


def command(run: Run, overrides: Sequence[str], facts: PodFacts) -> Command:
    model = run.model
    assert model
    source = SOURCES[model.name]
    own_tokenizer = run.data.tokenizer or run.data.raw or run.finetune.source or run.task != "pretrain"
    tokenizer = stage_commands.tokenizer(run) if own_tokenizer or not source.mock_vocab else ""
    blend = blend_of(run, facts.corpora)
    held_out = bool(facts.prepared.packs("validation") if facts.prepared else run.data.held_out)
    if run.data.packs and not held_out:
        blend = dataclasses.replace(blend, validates=False)
    settings = _layout(run, model) | _precision(run) | _data(run, blend, held_out)
    settings |= _tokenizer(run, tokenizer, source.mock_vocab)
    settings |= _schedule(run, blend) | _rate(run, assignments(overrides).get("optim.config.lr"))
    settings |= {key: value for _, key, value in sent_as_they_are(run, "nemo2")}
    settings |= model_settings(run, model) | _experts(run, model) | _tuning(run, model) | _checkpoints(run, facts)
    settings |= _outputs(run, facts, source.flops)

    flags = [f"--recipe={source.recipe_for(run.task)}", f"--task={run.task}", f"--output={facts.output}"]
    flags += [f"--resume={folder}" for folder in (run.checkpoint.folder, schedule.other_checkpoint(run)) if folder]
    flags += [f"--trace-rank={rank}" for rank in run.profile.ranks if run.profile.pytorch]
    flags += [f"--seed={run.seed}"] if run.seed is not None else []
    if facts.prepared and facts.prepared.separator_id is not None:
        flags.append(f"--separator={facts.prepared.separator_id}")
    flags += ["--trust-remote-code"] if run.trust_remote_code else []
    flags += ["--dry-run"] if run.dry_run else []
    # What `resolve()` has read from an override is in the settings already, in the form that NeMo needs.
    taken = {key for key, setting in run.overridden.items() if not setting.startswith("model.")}
    words = [*(word(*item) for item in settings.items()), *(text for text in overrides if key_of(text) not in taken)]
    env = tuning_env(run, model)
    if minutes := schedule.timeout_minutes(run):
        env["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"] = str(60 * minutes)  # which NeMo takes for its collectives' timeout
    return Command(
        argv=(f"{facts.runtime}/engines/nemo2/train.py", *flags, *words),
        env=env,
        hub_repos=(tokenizer,) if tokenizer and not tokenizer.startswith("/") else (),
    )


def stage_argv(run: Run, stage: str, overrides: Sequence[str], facts: PodFacts) -> tuple[str, ...]:
    """A stage builds the very recipe that will train, so a mistyped override fails before the import and not after."""
    if stage == "export":
        return _export_argv(run, facts)
    # Runs with different seeds share one packing of SQuAD.
    script, *words = command(dataclasses.replace(run, seed=None), overrides, facts).argv
    return (script, f"--stage={stage}", f"--source={run.finetune.source}", *words)


def _export_argv(run: Run, facts: PodFacts) -> tuple[str, ...]:
    """An export needs no recipe, because a checkpoint describes its model."""
    assert run.model
    flags = [f"--checkpoint={facts.exported}", f"--output={stage_commands.export_draft(run)}"]
    flags += [f"--base={stage_commands.weights_folder(run, facts)}", f"--source={stage_commands.base_name(run, facts)}"]
    flags += ["--merge"] if run.export.merge else []
    flags += ["--trust-remote-code"] if run.trust_remote_code else []
    return (f"{facts.runtime}/engines/nemo2/export.py", *flags)


def _layout(run: Run, model: Model) -> Settings:
    layout = run.layout
    settings = under("trainer", num_nodes=run.nodes, devices=run.gpus_per_node) | under(
        _STRATEGY,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        virtual_pipeline_model_parallel_size=layout.vp if layout.vp > 1 else None,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        sequence_parallel=layout.sequence,
    )
    if layout.stages or model.layouts:  # a layout string excludes the recipe's own ways to split unevenly
        settings |= under(
            _STRATEGY,
            pipeline_model_parallel_layout=layout.stages or None,
            account_for_embedding_in_pipeline_split=False,
            account_for_loss_in_pipeline_split=False,
            num_layers_in_first_pipeline_stage=None,
            num_layers_in_last_pipeline_stage=None,
        )
    return settings


def _precision(run: Run) -> Settings:
    settings: Settings = {"trainer.plugins": NemoObject(_PLUGINS[run.precision])} if run.precision != "bf16" else {}
    settings["trainer.plugins.grad_reduce_in_fp32"] = run.tuning.safe_numerics
    if run.task != "pretrain" and (run.mode == "train" or run.data.packs):  # so that every answer token weighs the same
        settings |= {f"{_CONFIG}.calculate_per_token_loss": True, f"{_STRATEGY}.ddp.average_in_collective": False}
    if run.precision == "bf16":
        settings["optim.config.use_precision_aware_optimizer"] = True
    elif run.precision == "fp8_cs" and run.mode == "benchmark" and not run.tuning.safe_numerics:
        settings["trainer.plugins.first_last_layers_bf16"] = False
    elif run.precision == "fp8_mx":  # its gather borrows the gradient buffer, so it cannot overlap
        settings[f"{OVERLAP}.overlap_param_gather"] = False
    return settings


def _data(run: Run, blend: Blend, packs_held_out: bool) -> Settings:
    settings: Settings
    if run.data.packs:
        settings = _packs(run, packs_held_out)
    elif run.task != "pretrain":
        settings = {"tokenizer": "data", "data.dataset_root": stage_commands.data_folder(run)} | under(
            "data.packed_sequence_specs",
            packed_sequence_size=run.sequence_length,
            pad_cu_seqlens=bool(run.tuning.graphs),
        )
    elif run.data.paths:
        settings = {"data": NemoObject("PreTrainingDataModule")}
        paths, held_out = list(blend.paths), list(blend.validation_paths)
        settings |= under(
            "data",
            paths={"train": paths, "validation": held_out, "test": held_out} if held_out else paths,
            index_mapping_dir=run.data.index_folder,
            split=None if held_out else blend.split or "99990,8,2",
        )
    else:
        settings = {"data.num_train_samples": run.steps * run.global_batch_size}
    settings |= under("data", global_batch_size=run.global_batch_size, micro_batch_size=run.micro_batch_size)
    if run.seed is not None and (run.data.paths or run.task != "pretrain"):  # mock data takes none
        settings["data.seed"] = run.seed
    return settings | {"data.seq_length": run.sequence_length, "model.config.seq_length": run.sequence_length}


def _packs(run: Run, held_out: bool) -> Settings:
    folder = run.data.packs
    settings: Settings = {"tokenizer": "data", "data": NemoObject("FineTuningDataModule")}
    settings |= under("data", dataset_root=folder, dataset_kwargs={"pad_to_max_length": True})
    return (settings | {"data.packed_sequence_specs": NemoObject("PackedSequenceSpecs")}) | under(
        "data.packed_sequence_specs",
        packed_sequence_size=run.sequence_length,
        pad_cu_seqlens=bool(run.tuning.graphs),
        packed_train_data_path=packs_file(folder, "training", numpy=True),
        # NeMo insists on this file even if it never validates.
        packed_val_data_path=packs_file(folder, "validation" if held_out else "training", numpy=True),
        packed_metadata_path=f"{folder}/{PACKING}",
    )


def _tokenizer(run: Run, tokenizer: str, mock_vocab: int) -> Settings:
    if tokenizer.endswith(".model"):
        part, arguments = "get_nmt_tokenizer", {"library": "sentencepiece", "tokenizer_model": tokenizer}
    elif tokenizer:
        part, arguments = "AutoTokenizer", {"pretrained_model_name": tokenizer}
    else:
        part, arguments = "get_nmt_tokenizer", {"library": "null", "model_name": "NullTokenizer"}
    settings = {"data.tokenizer": NemoObject(part)} | under("data.tokenizer", **arguments)
    if run.trust_remote_code:
        settings["data.tokenizer.trust_remote_code"] = True
    if not tokenizer:
        settings["data.tokenizer.vocab_size"] = mock_vocab
    return settings


def _schedule(run: Run, blend: Blend) -> Settings:
    settings = under("trainer", max_steps=run.steps, val_check_interval=run.steps, limit_val_batches=0)
    if blend.validates:
        interval, batches = min(run.validation.interval, run.steps), run.validation.batches
        # Counted in steps of the run, and not of one pass over the data.
        settings |= under(
            "trainer", val_check_interval=interval, check_val_every_n_epoch=None, limit_val_batches=batches
        )
        settings["trainer.num_sanity_val_steps"] = 0
        if run.task == "pretrain" and not run.data.paths:
            settings["data.num_val_samples"] = (run.steps // interval + 1) * batches * run.global_batch_size
    return settings | {f"{_STRATEGY}.ddp.check_for_nan_in_grad": run.mode == "train"}


def _rate(run: Run, overridden_rate: str | None) -> Settings:
    """The learning-rate schedule. Every stock recipe uses cosine, so the others need another scheduler."""
    warmup = warmup_steps(run)
    settings: Settings = {}
    if run.schedule in _SCHEDULERS:
        settings["optim.lr_scheduler"] = NemoObject(_SCHEDULERS[run.schedule])
    if run.schedule == "wsd":  # it takes shares of the run, and rounds the steps down
        hold = max(int(curve_of(run).falls) - warmup, 0)
        shares = {"warmup_ratio": (warmup + 0.5) / run.steps, "hold_ratio": (hold + 0.5) / run.steps}
        settings |= under("optim.lr_scheduler", **shares)
    else:
        settings["optim.lr_scheduler.warmup_steps"] = warmup
    if run.schedule == "cosine":  # some recipes reach the floor early
        settings["optim.lr_scheduler.constant_steps"] = 0
    floor = schedule.min_learning_rate(run, overridden_rate)
    if floor is not None:
        settings["optim.lr_scheduler.min_lr"] = floor
    return settings


def _experts(run: Run, model: Model) -> Settings:
    """Benchmarks even out the experts' load: by dropping tokens, or by random routing where DeepEP cannot drop."""
    deepep, benchmark = run.tuning.dispatcher == "deepep", run.mode == "benchmark"
    settings: Settings = {}
    if deepep or model.family == "deepseek":
        settings = {f"{_CALLBACKS}.DeepEPCallback": False} | under(
            _CONFIG,
            moe_token_dispatcher_type="flex" if deepep else "alltoall",
            moe_enable_deepep=deepep,
            moe_shared_expert_overlap=not deepep,
        )
    if model.experts and run.tuning.safe_numerics:
        settings[f"{_CONFIG}.moe_router_dtype"] = "fp32"
    if deepep and benchmark and run.task == "pretrain":
        settings[f"{_CONFIG}.moe_router_force_load_balancing"] = True
    if model.experts and (deepep or not benchmark or model.family in ("deepseek", "qwen")):
        settings[f"{_CALLBACKS}.MegatronTokenDropCallback"] = benchmark and not deepep
    return settings


def _tuning(run: Run, model: Model) -> Settings:
    tuning, layout = run.tuning, run.layout
    layers, modules = tuning.recompute_layers, tuning.recompute_modules
    granularity = None
    if layers:
        granularity = "full"
    elif modules:
        granularity = "selective"
    settings = under(_STRATEGY, use_te_rng_tracker=bool(tuning.graphs)) | under(
        _CONFIG,
        cross_entropy_fusion_impl=tuning.loss_kernel,
        enable_cuda_graph=bool(tuning.graphs),
        recompute_granularity=granularity,
        recompute_method="block" if layers else None,
        recompute_num_layers=layers or None,
        recompute_modules=list(modules) or None,
    )
    settings[f"{_STRATEGY}.ddp.nccl_ub"] = tuning.user_buffers
    # NeMo warns that checkpoints may not work with this overlap, and NVIDIA pre-trains DeepSeek and Qwen without it.
    excluded = run.checkpoint.folder or tuning.full_iteration_graph or run.precision == "fp8_mx"
    excluded = excluded or (model.family in ("deepseek", "qwen") and run.task == "pretrain")
    settings[f"{OVERLAP}.overlap_param_gather_with_optimizer_step"] = run.dp > 1 and layout.vp > 1 and not excluded
    if tuning.full_iteration_graph:
        settings |= under(_CONFIG, cuda_graph_scope="full_iteration", batch_p2p_sync=False)
        settings[f"{OVERLAP}.batch_p2p_comm"] = False
    if tuning.offload_layers:
        settings |= under(_CONFIG, cpu_offloading=True, cpu_offloading_weights=False)
        settings[f"{_CONFIG}.cpu_offloading_num_layers"] = tuning.offload_layers
    if tuning.fsdp:
        settings |= under(_CONFIG, init_model_with_meta_device=True, gradient_accumulation_fusion=False)
        settings[f"{_STRATEGY}.fsdp"] = "megatron"
        settings[f"{_STRATEGY}.ddp.data_parallel_sharding_strategy"] = "optim_grads_params"
    if tuning.fsdp or layout.pp == 1:
        settings[f"{OVERLAP}.defer_embedding_wgrad_compute"] = False
    if tuning.deterministic:
        settings |= under(_CONFIG, deterministic_mode=True, cross_entropy_loss_fusion=False)
        settings |= {"trainer.deterministic": True, f"{OVERLAP}.tp_comm_overlap": False}
    return settings


def _checkpoints(run: Run, facts: PodFacts) -> Settings:
    checkpoint = run.checkpoint
    settings: Settings = {"resume": NemoObject("AutoResume"), "trainer.enable_checkpointing": bool(checkpoint.folder)}
    if weights := stage_commands.weights_folder(run, facts):
        settings["resume.restore_config"] = NemoObject("RestoreConfig")
        settings |= under("resume.restore_config", path=weights, load_artifacts=False)
    if not checkpoint.folder:
        return settings | {"log.ckpt": None}
    # Saving the optimizer in parallel makes the checkpoint reshardable.
    settings |= under(_STRATEGY, ckpt_async_save=False, ckpt_parallel_save_optim=True)
    # Pod 0 prunes. A "last" copy would double every save.
    return (settings | {"log.ckpt": NemoObject("ModelCheckpoint")}) | under(
        "log.ckpt",
        dirpath=checkpoint.folder,
        filename="{step}",
        monitor="step",
        mode="max",
        save_top_k=-1,
        save_last=False,
        every_n_train_steps=checkpoint.interval,
        save_optim_on_train_end=True,
    )


def _outputs(run: Run, facts: PodFacts, architecture: str) -> Settings:
    name, profile = schedule.experiment_name(run, facts.experiment), run.profile
    settings = under("trainer", logger=False, log_every_n_steps=1) | under(
        "log", name=name, log_dir=f"{facts.output}/nemo", log_global_rank_0_only=True, update_logger_directory=False
    )
    settings["log.tensorboard"] = NemoObject("TensorBoardLogger") if run.tensorboard else None
    if run.tensorboard:
        events = Path(facts.output).with_name(SPOOL) / facts.experiment.events
        settings |= under("log.tensorboard", save_dir=str(events), name="", version="")
    if run.wandb.project:
        settings["log.wandb"] = NemoObject("WandbLogger")
        settings |= under("log.wandb", project=run.wandb.project, name=name, entity=run.wandb.entity or None)
        settings["log.wandb.id"] = facts.experiment.id or None  # Lightning resumes it, and logs its step as a value
    if run.task == "pretrain":  # NeMo cannot count the FLOPs of packed examples or adapters
        settings[f"{_CALLBACKS}.FLOPsMeasurementCallback.model_name"] = architecture
    start, end = profile.start_step + facts.profile_delay, profile.end_step + facts.profile_delay
    window, ranks = {"start_step": start, "end_step": end}, list(profile.ranks)
    if profile.nsys:
        settings |= under(f"{_CALLBACKS}.NsysCallback", **window, ranks=ranks)
    if profile.pytorch:
        steps = profile.end_step - profile.start_step
        settings |= under(f"{_CALLBACKS}.PytorchProfilerCallback", **window, active_steps=steps, trace_dir=facts.output)
    if profile.memory:
        settings |= under(f"{_CALLBACKS}.MemoryProfileCallback", dir=f"{facts.output}/memory", ranks=ranks)
    return settings
