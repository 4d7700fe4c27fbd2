"""The bridge engine: Megatron-Bridge, from NVIDIA's scripts/performance/run_script.py or from the library alone."""

import dataclasses
import json
import posixpath
from collections.abc import Sequence

from pilothouse_pod.engines import schedule
from pilothouse_pod.engines.blend import USUAL_SURPLUS, Blend, blend_of
from pilothouse_pod.engines.bridge import rope
from pilothouse_pod.engines.bridge.arguments import Arguments
from pilothouse_pod.engines.bridge.environment import domain_env, tuning_env
from pilothouse_pod.engines.bridge.recipes import PINNED_REVISIONS, RECIPE_SETTINGS, llama_config, lora_targets
from pilothouse_pod.engines.bridge.speed import add_speed
from pilothouse_pod.engines.bridge.tuning import add_tuning, gathers_after_step, lora_rank
from pilothouse_pod.engines.command import (
    Command,
    EntryOptions,
    PodFacts,
    ProofOptions,
    StreamOptions,
    ValidationOptions,
)
from pilothouse_pod.engines.stage_commands import (
    base_name,
    data_folder,
    output_folder,
    padding,
    tokenizer,
    weights_folder,
)
from pilothouse_pod.spec.curve import warmup_steps
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import STREAM, Model, Preset, Run
from pilothouse_pod.spec.settings import sent_as_they_are

SCRIPT = "/opt/Megatron-Bridge/scripts/performance/run_script.py"
PRESET_STEPS = 50
_SCHEDULED_DECAY = ("scheduler.start_weight_decay", "scheduler.end_weight_decay")  # they overwrite the optimizer's


def bootstrap_script(run: Run) -> str:
    """Where v0.6.0 has the script that sets a preset's environment before it starts run_script.py."""
    return posixpath.join(posixpath.dirname(run.entrypoint or SCRIPT), "bootstrap.py")


def command(run: Run, overrides: Sequence[str], facts: PodFacts) -> Command:
    model, preset = run.model, run.preset
    assert model and preset
    # `resolve()` has already applied ckpt_step. If Bridge saw it, it would go back to that step at every restart.
    overrides = [word for word in overrides if "checkpoint.ckpt_step" not in assignments([word])]
    arguments, blend = Arguments(overrides, run), blend_of(run, facts.corpora)
    if arguments.scripted:
        script = run.entrypoint or SCRIPT
        _choose_preset(arguments, run, model, preset, facts)
    else:
        script = f"{facts.runtime}/engines/bridge/library.py"
        _choose_defaults(arguments, run, model, preset, facts)
    _layout(arguments, run, preset)
    add_tuning(arguments, run, model, preset, facts)
    if run.safe_start and not arguments.scripted:
        add_speed(arguments, run, model, preset)
    for setting, key, value in sent_as_they_are(run, "bridge"):
        arguments.set({key: value}, setting.key)
    arguments.set({"model.rotary_base": run.rope.base} if run.rope.base else {}, "rope.base")
    arguments.set(rope.scaling_settings(run), "rope.yarnFactor")
    _schedule(arguments, run)
    _checkpoints(arguments, run, facts)
    _data(arguments, run, preset, blend, facts)
    _validation(arguments, run, blend)
    _outputs(arguments, run, facts)

    env: dict[str, str | None] = {"TOKENIZERS_PARALLELISM": "False"}
    # bootstrap.py keeps any variable that is already set, so our v0.5 values would hide the newer preset's.
    env |= domain_env(run) if facts.bridge_bootstraps else tuning_env(run, model)
    if facts.bridge_bootstraps and script.endswith("/run_script.py"):
        script = bootstrap_script(run)

    named = run.data.tokenizer if run.task == "pretrain" else tokenizer(run)
    repos = [name for name in dict.fromkeys([named, _trusted_repo(run)]) if name and not name.startswith("/")]
    # Apart from the tokenizer, a Llama recipe reads only config.json from its gated repository, which we can write.
    writes_config = model.family == "llama" and model.hub_repo not in ("", *repos)
    if facts.bridge_bootstraps and model.hub_repo in PINNED_REVISIONS:
        repos.append(f"{model.hub_repo}@{PINNED_REVISIONS[model.hub_repo]}")
    if not writes_config:
        repos = [name for name in dict.fromkeys([model.hub_repo, *repos]) if name]
    stream = StreamOptions(prepared=facts.prepared.folder if facts.prepared else "", output=facts.output)
    validation = ValidationOptions(
        prepared=stream.prepared,
        output=facts.output,
        journal=facts.journal,
        keeps_failing=facts.validation_fails,
        narrow_rows_fail=facts.narrow_rows_fail,
    )
    return Command(
        argv=(script, *arguments.words()),
        env=env,
        hub_repos=tuple(repos),
        hub_configs={model.hub_repo: llama_config(model)} if writes_config else {},
        entry=EntryOptions(
            settings=tuple(arguments.late.values()),
            validation_paths=blend.validation_paths,
            validation=validation if run.data.own or run.data.paths or run.validation.sets else None,
            packs=run.data.packs,
            expected=arguments.expectations(),
            skipped=schedule.skipped_steps(run, facts),
            stream=stream if run.data.order == STREAM else None,
            separator=facts.prepared.separator_id if facts.prepared else None,
            scored_share=facts.prepared.scored_share(run.sequence_length) if facts.prepared else 1.0,
            journal=facts.journal,
            plugin=facts.plugin if run.plugin else "",
            output=facts.output,
            experiment=facts.experiment,
            proof=_proof_options(run, arguments, facts),
        ),
    )


def _proof_options(run: Run, arguments: Arguments, facts: PodFacts) -> ProofOptions | None:
    if run.mode != "train" or not run.check_checkpoints or facts.scoring_fails:
        return None
    # `resolve()` has read the others, such as the layout's sizes.
    keys = sorted(key for key in arguments.given if key.startswith("model.") and key not in run.overridden)
    return ProofOptions(
        release=facts.release,
        journal=facts.journal,
        output=facts.output,
        model_overrides=" ".join(f"{key}={arguments.given[key]}" for key in keys),
        fell_back=facts.blocking,
    )


def stage_argv(run: Run, stage: str, overrides: Sequence[str], facts: PodFacts) -> tuple[str, ...]:
    model, source = run.model, run.finetune.source
    assert model
    if stage == "import":
        words = [f"--source={source}", *(["--fsdp"] if run.tuning.fsdp else [])]
        if run.check_settings and source != model.hub_repo and (model.config or model.family == "llama"):
            like = json.dumps(json.loads(model.config) if model.config else llama_config(model))
            words += [f"--like={like}", f"--given={','.join([*assignments(overrides), *rope.asked_for(run)])}"]
    elif stage == "export":
        words = [
            f"--checkpoint={facts.exported}",
            f"--model={facts.model if model.config else source or model.hub_repo}",
        ]
        words += [f"--base={weights_folder(run, facts)}", f"--source={base_name(run, facts)}"]
        words += [f"--also={each}" for each in facts.averaged_with]
        words += ["--merge"] if run.export.merge else []
    else:
        words = [f"--tokenizer={tokenizer(run)}", f"--length={run.sequence_length}", f"--padding={padding(run)}"]
        if run.config_source == "script":
            words.append(f"--scripts={posixpath.dirname(run.entrypoint or SCRIPT)}")
    words += [f"--code={_trusted_repo(run)}"] if _trusted_repo(run) else []
    return (f"{facts.runtime}/engines/bridge/stages.py", stage, output_folder(run, stage, facts), *words)


def _trusted_repo(run: Run) -> str:
    """The repository whose Python the user trusts. Kimi K2's config is code, which NVIDIA's recipe runs too."""
    if run.trust_remote_code:
        return run.finetune.source or tokenizer(run)
    return run.model.hub_repo if run.model and run.model.family == "kimi" else ""


def _choose_preset(arguments: Arguments, run: Run, model: Model, preset: Preset, facts: PodFacts) -> None:
    arguments.flag("--model_family_name", model.family)
    arguments.flag("--model_recipe_name", model.name)
    arguments.flag("--task", "peft" if run.task == "lora" and facts.bridge_bootstraps else run.task)
    arguments.flag("--gpu", run.platform.gpu)
    arguments.flag("--compute_dtype", run.precision)
    if preset.variant:
        arguments.flag("--config_variant", preset.variant)
    # v0.6.0 picks the preset by this number. The real world size always comes from torchrun.
    arguments.flag("--num_gpus", preset.gpus if facts.bridge_bootstraps else run.gpus)
    arguments.flag("--gpus_per_node", run.gpus_per_node)


def _choose_defaults(arguments: Arguments, run: Run, model: Model, preset: Preset, facts: PodFacts) -> None:
    """Without run_script.py, set what the code of its presets would have set. `plan` assumes these settings."""
    arguments.flag("--model", facts.model if model.config else model.hub_repo)
    if _trusted_repo(run):
        arguments.flag("--code", _trusted_repo(run))
    if model.optimizer != "adam":
        arguments.flag("--optimizer_type", model.optimizer)
    arguments.set(RECIPE_SETTINGS.get(model.name, {}))
    arguments.flag("--task", run.task)
    arguments.flag("--compute_dtype", run.precision)
    arguments.set({"logger.log_interval": run.log_interval}, "logInterval")
    if model.extra_slots and not run.layout.stages:
        arguments.set({f"model.account_for_{part}_in_pipeline_split": True for part in ("embedding", "loss")})
    if model.experts:
        arguments.set({"model.moe_router_force_load_balancing": True})
    if run.task == "dpo":
        arguments.set({"dpo.reference_policy_kl_penalty": run.dpo.beta}, "dpo.beta")
    if run.task == "dpo" and run.dpo.lora:
        arguments.flag("--lora")
    if run.trains_adapter:
        arguments.set_late({"peft.target_modules": lora_targets(model, run.layout.tp)})
    if run.trains_adapter and not run.safe_start:
        arguments.set_late({"peft.dim": lora_rank(run)})
        if not preset.borrowed_from:
            arguments.set_late({"peft.target_modules": ["linear_qkv"]})


def _layout(arguments: Arguments, run: Run, preset: Preset) -> None:
    """Send every size, because our checks were made on this layout and the image's own preset may differ."""
    layout, tp = run.layout, "model.tensor_model_parallel_size"
    if arguments.scripted and layout.sequence == (layout.tp > 1) and "model.sequence_parallel" not in arguments.given:
        arguments.flag_for(tp, "--tensor_model_parallel_size", layout.tp, "parallelism.tp")
    else:
        arguments.set({tp: layout.tp}, "parallelism.tp")
        arguments.set({"model.sequence_parallel": layout.sequence}, "parallelism.sequence")
    for name, size in (("pipeline_model", "pp"), ("context", "cp"), ("expert_model", "ep")):
        key = f"{name}_parallel_size"
        arguments.flag_for(f"model.{key}", f"--{key}", getattr(layout, size), f"parallelism.{size}")
    key = "virtual_pipeline_model_parallel_size"
    text = arguments.given.get(f"model.{key}", str(layout.vp)).strip("'\" ")
    vp = int(text) if text.isdecimal() and int(text) > 1 else None
    arguments.flag_with({f"model.{key}": vp}, f"--{key}", vp, by="parallelism.vp")
    key = "expert_tensor_parallel_size"
    if (preset.etp or "parallelism.etp" in run.asked) and f"model.{key}" not in arguments.given:
        arguments.flag_for(f"model.{key}", f"--{key}", layout.etp, "parallelism.etp")

    # Without a string, DeepSeek and Kimi work out the same split as `layout.stages` from the PP and VP flags.
    key = "pipeline_model_parallel_layout"
    changed = (layout.pp, layout.vp) != (preset.pp, preset.vp or 1) or "parallelism.layout" in run.asked
    if layout.stages and (preset.layout or changed or not arguments.scripted):
        arguments.flag_with({f"model.{key}": layout.stages}, f"--{key}", layout.stages, by="parallelism.layout")
    elif preset.layout:
        arguments.set({f"model.{key}": None})
    if run.task == "sft" and layout.pp == 1 < preset.pp:  # the preset defers it, which needs a pipeline
        arguments.set({"comm_overlap.defer_embedding_wgrad_compute": False})
    if run.has_uneven_sequences:
        arguments.set({"model.variable_seq_lengths": layout.pp > 1})
        if run.model and not run.model.experts:  # Core checks the default, allgather, even with no experts
            arguments.set({"model.moe_token_dispatcher_type": "alltoall"})
        arguments.set_late({"comm_overlap.tp_comm_overlap": False})  # whose buffers have one length
    if run.has_uneven_sequences or (run.task != "pretrain" and (layout.cp > 1 or run.safe_start or run.data.packs)):
        # Otherwise each sequence would weigh the same, however few of its tokens are answers.
        arguments.set({"model.calculate_per_token_loss": True, "ddp.average_in_collective": False})
    arguments.flag_for("train.global_batch_size", "--global_batch_size", run.global_batch_size, "globalBatchSize")
    arguments.flag_for("train.micro_batch_size", "--micro_batch_size", run.micro_batch_size, "microBatchSize")


def _schedule(arguments: Arguments, run: Run) -> None:
    arguments.flag_for("train.train_iters", "--max_steps", run.steps, "steps")
    trains = run.mode == "train"
    by_fraction = arguments.given.get("scheduler.lr_warmup_fraction", "null") != "null"
    decay = arguments.given.get("scheduler.lr_decay_iters", "")
    length = min(int(decay), run.steps) if decay.isdecimal() else run.steps  # which the warm-up must stay below
    # --max_steps leaves the decay at the preset's 50 steps.
    as_preset = run.steps == length == PRESET_STEPS and run.warmup_steps is None and arguments.scripted
    steps = {f"scheduler.{key}": value for key, value in schedule.scheduler_steps(run).items()}
    if run.curve:
        arguments.set(steps)
    elif trains or by_fraction or not as_preset:
        arguments.set({"scheduler.lr_decay_iters": run.steps}, "steps")
        warmup = 0 if by_fraction else warmup_steps(dataclasses.replace(run, steps=length))
        arguments.set({"scheduler.lr_warmup_iters": warmup}, "warmupSteps")
    if run.schedule:
        style: dict[str, object] = {"scheduler.lr_decay_style": run.schedule.replace("wsd", "WSD")}
        if run.schedule == "wsd":
            style["scheduler.lr_wsd_decay_style"] = "linear"
            style["scheduler.lr_wsd_decay_iters"] = steps["scheduler.lr_wsd_decay_iters"]
        arguments.set(style, "schedule")
    if run.seed is not None:
        if run.task == "pretrain":
            arguments.set_late({"dataset.random_seed": run.seed})
        elif run.data.packs and run.task != "dpo":
            arguments.set_late({"dataset.seed": run.seed})
    floor = schedule.min_learning_rate(run, arguments.given.get("optimizer.lr"))
    if floor is not None:
        arguments.set({"optimizer.min_lr": floor}, "minLearningRate")
    if "optimizer.weight_decay" in arguments.given or run.weight_decay is not None:
        arguments.set_like("optimizer.weight_decay", run.weight_decay, _SCHEDULED_DECAY, "weightDecay")
    if trains or not arguments.scripted:
        checks = ("ddp.check_for_nan_in_grad", "rerun_state_machine.check_for_nan_in_loss")
        arguments.set(dict.fromkeys(checks, trains), "mode")
    if minutes := schedule.timeout_minutes(run):
        arguments.set({"dist.distributed_timeout_minutes": minutes})


def _checkpoints(arguments: Arguments, run: Run, facts: PodFacts) -> None:
    checkpoint = run.checkpoint
    if folder := checkpoint.folder:
        # Either of these two flags alone resets what the other stands for.
        arguments.flag_with({"checkpoint.save": folder}, "--save_dir", folder, by="checkpoint.folder")
        arguments.flag_for("checkpoint.save_interval", "--save_interval", checkpoint.interval, "checkpoint.interval")
        # Pod 0 prunes. Bridge would delete any iter_ folder at any depth, and before a background save is final.
        arguments.flag_with({"checkpoint.most_recent_k": -1}, "--most_recent_k", -1, by="checkpoint.keep")
        if run.mode == "train" or "checkpoint.async" in run.asked:
            arguments.set({"checkpoint.async_save": checkpoint.async_save and not facts.blocking}, "checkpoint.async")
        # Not exit_signal_handler_for_dataloader: a crashed rank would wait for ever for workers that ignore SIGTERM.
        arguments.set({"train.exit_signal_handler": True, "checkpoint.load_optim": True}, "checkpoint.folder")
        if gathers_after_step(run):
            overlaps = [f"{section}.overlap_param_gather" for section in ("comm_overlap", "ddp", "optimizer")]
            if not arguments.given.keys() & overlaps:
                arguments.set_late(dict.fromkeys(overlaps, False))
    if load := schedule.load_folder(run, facts):
        arguments.flag_with({"checkpoint.load": load}, "--load_dir", load, by="checkpoint.loadFrom")
    if pretrained := weights_folder(run, facts):
        key = "checkpoint.pretrained_checkpoint"
        arguments.flag_expecting(key, "--pretrained_checkpoint", pretrained, "checkpoint.pretrained")
    if run.mode == "train" and not run.tuning.fsdp:  # otherwise every replica reads all the weights
        arguments.set({"checkpoint.fully_parallel_load": True})
    if run.tuning.fsdp and (folder or load or pretrained):
        # By default a load silently skips the tensors that it does not find.
        arguments.set({"checkpoint.ckpt_format": "fsdp_dtensor", "checkpoint.strict_fsdp_dtensor_load": True}, "fsdp")


def _data(arguments: Arguments, run: Run, preset: Preset, blend: Blend, facts: PodFacts) -> None:
    data = run.data
    if run.task == "dpo":
        arguments.flag("--dataset_root", data.packs or data_folder(run))
    elif run.task != "pretrain":
        arguments.flag("--data", "squad_packed")
        arguments.flag("--dataset_root", data.packs or data_folder(run))
        # NVIDIA's loader reads the examples only once, which is enough for its benchmark and no more.
        longer = run.steps * run.global_batch_size > PRESET_STEPS * preset.gbs or run.sequence_length != preset.seq
        if run.mode == "train" or longer or data.packs or not arguments.scripted:
            arguments.set_late({"dataset.dataloader_type": "cyclic", "dataset.data_sharding": False})
    elif blend.paths:
        arguments.flag("--data", "rp2")
        # Another flag must follow, or the next word would be taken for one more path.
        arguments.flag("--dataset_paths", *blend.paths)
        arguments.flag("--index_mapping_dir", data.index_folder)
        if blend.surplus > USUAL_SURPLUS:
            arguments.set_late({"dataset.mid_level_dataset_surplus": blend.surplus})
    if run.task == "pretrain" and (data.paths or run.mode == "train") and data.order != STREAM:
        # Each file would keep a mask of length x length in each loader, which nothing reads.
        arguments.set_late({"dataset.create_attention_mask": False})
    if data.tokenizer:
        kind = "SentencePieceTokenizer" if data.tokenizer.endswith(".model") else "HuggingFaceTokenizer"
        for name, value in (("tokenizer_type", kind), ("tokenizer_model", data.tokenizer)):
            arguments.flag_with({f"tokenizer.{name}": value}, f"--{name}", value, by="data.tokenizer")
    if run.trust_remote_code:
        arguments.set_late({"tokenizer.trust_remote_code": True})
    if "sequenceLength" in run.asked or data.paths or not arguments.scripted:
        # --seq_length would change the data and not the model. The other datasets follow the model's length.
        arguments.set({"model.seq_length": run.sequence_length}, "sequenceLength")
    if blend.paths and arguments.scripted:
        key = "dataset.seq_length" if facts.bridge_bootstraps else "dataset.sequence_length"
        arguments.set({key: run.sequence_length}, "sequenceLength")


def _validation(arguments: Arguments, run: Run, blend: Blend) -> None:
    if blend.validates:
        arguments.set({"validation.eval_interval": run.validation.interval}, "validation.interval")
        # The presets set the deprecated key to 0, and Bridge copies it over the new one.
        batches = dict.fromkeys(("train.eval_iters", "validation.eval_iters"), run.validation.batches)
        arguments.set(batches, "validation.batches")
    elif not arguments.scripted:
        arguments.set({"validation.eval_iters": 0})
    if blend.split:
        arguments.set_late({"dataset.split": blend.split})


def _outputs(arguments: Arguments, run: Run, facts: PodFacts) -> None:
    """Bridge's own flags for these do nothing outside its Slurm launcher."""
    profile = run.profile
    arguments.flag_for("logger.save_config_filepath", "--save_config_filepath", f"{facts.output}/config.yaml")
    arguments.set({"logger.log_throughput": True})
    if run.dry_run and arguments.scripted:
        arguments.flag("--dryrun")
    if run.tensorboard or profile.pytorch:  # loggers.py knows this path, and writes to the run's one folder
        arguments.set({"logger.tensorboard_dir": f"{facts.output}/tensorboard"}, "tensorboard")
    profilers = {"use_nsys_profiler": profile.nsys, "use_pytorch_profiler": profile.pytorch}
    arguments.set(
        {f"profiling.{name}": True for name, on in profilers.items() if on},
        "profile.nsys" if profile.nsys else "profile.pytorch",
    )
    if profile.memory:
        snapshot = f"{facts.output}/memory_snapshot.pickle"
        arguments.set(
            {"profiling.record_memory_history": True, "profiling.memory_snapshot_path": snapshot}, "profile.memory"
        )
    if profile.is_on:
        start, end = profile.start_step + facts.profile_delay, profile.end_step + facts.profile_delay
        window = {"step_start": start, "step_end": end, "ranks": profile.ranks}
        arguments.set({f"profiling.profile_{name}": value for name, value in window.items()})
    if run.wandb.project:
        wandb = {
            "project": run.wandb.project,
            "exp_name": schedule.experiment_name(run, facts.experiment),
            "save_dir": f"{facts.output}/wandb",
            "entity": run.wandb.entity,
        }
        arguments.set({f"logger.wandb_{name}": value for name, value in wandb.items() if value}, "wandb.project")
