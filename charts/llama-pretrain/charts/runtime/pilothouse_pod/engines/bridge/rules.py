"""What the bridge engine refuses, and whether it starts from NVIDIA's script or from the library."""

import math
import re

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.curve import curve_of
from pilothouse_pod.spec.model_config import class_of, config_of
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.reading import ArgumentRules
from pilothouse_pod.spec.run import STREAM, Model, Preset
from pilothouse_pod.spec.tuning import without_graphs

# The classes, less ForCausalLM, that each of NVIDIA's images adds to those that Bridge builds from a config.json.
# Source: AutoBridge.list_supported_models() of v0.5.0, v0.5.1, v0.6.0 and v0.8.0. Mixtral's bridge is ours.
CLASSES = {
    "26.06": (
        "BailingMoeV2 DeciLM DeepseekV2 DeepseekV3 DeepseekV4 Ernie4_5_Moe FalconH1 Gemma Gemma2 Gemma3 Gemma4 Glm4Moe "
        "Glm4MoeLite GlmMoeDsa GptOss KimiK2 Llama MiMo MiMoV2Flash MiniMaxM2 Mistral Mixtral Nemotron NemotronH Olmoe "
        "Qwen2 Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe SarvamMLA SarvamMoE Step3p5"
    ),
    "26.08": "Exaone4 ExaoneMoE ExaoneMoe HYV3",
    "26.12": "Beam Ernie5_5_Moe MuseSpark Qwen4Exp",
}
_DROPPED = {"26.12": ("DeciLM", "DeepseekV2", "Gemma", "Gemma2", "Nemotron")}
# What to use instead -> flags of run_script.py that would change the run behind the checks' back.
_REPLACED_FLAGS = {
    "training.model": "-m --model_family_name -mr --model_recipe_name",
    "workload.gpus": "-ng --num_gpus -gn --gpus_per_node",
    "platform": "-g --gpu",
    "training.precision": "-c --compute_dtype",
    "training.variant": "-cv --config_variant",
    "training.task": "--task",
    "training.steps": "-ms --max_steps",
    "training.globalBatchSize": "-gb --global_batch_size",
    "training.microBatchSize": "-mb --micro_batch_size",
    "training.sequenceLength": "-sl --seq_length",
    "training.dryRun": "-d --dryrun",
    "training.parallelism": (
        "-tp --tensor_model_parallel_size -pp --pipeline_model_parallel_size -cp "
        "--context_parallel_size -vp --virtual_pipeline_model_parallel_size -ep "
        "--expert_model_parallel_size -et --expert_tensor_parallel_size "
        "--pipeline_model_parallel_layout"
    ),
    "training.learningRate": "--lr",
    "training.minLearningRate": "--min_lr",
    "training.warmupSteps": "--warmup_iters",
    "training.checkpoint": "--pretrained_checkpoint --save_dir --load_dir --save_interval --most_recent_k",
    "training.data": (
        "--data --dataset_paths --index_mapping_dir --tokenizer_type --tokenizer_model --vocab_size "
        "--c4_root --c4_train_shards"
    ),
    "training.finetune": "--dataset_root",
    "training.fsdp": "--use_megatron_fsdp",
    "training.userBuffers": "--nccl_ub",
    "training.cudaGraphs": "--cuda_graph_impl",
    "training.cudaGraphScope": "--cuda_graph_scope",
    "training.recompute": "-rl --recompute_num_layers --recompute_modules",
    "training.offloadLayers": "-ol --activation_offload_layers",
    "training.deterministic": "--deterministic",
    "training.moe": "--moe_a2a_overlap --moe_flex_dispatcher_backend",
    "training.profile": (
        "-en --enable_nsys -pyp --pytorch_profiler --profiling_start_step --profiling_stop_step "
        "-mh --record_memory_history --profiling_ranks"
    ),
    "training.wandb": (
        "-wdk --wandb_key -wdp --wandb_project_name -wde --wandb_entity_name -wdj "
        "--wandb_experiment_name -wds --wandb_save_dir"
    ),
    "workload.hfTokenSecret": "-hf --hf_token",
    "workload.envs": "-E --env -ce --custom_env_vars --offline -nh --nemo_home",
    "workload.timeLimit": "-t --time_limit",
    "workload.image": "-i --container_image",
    "artifacts.bucket": "-l --log_dir",
    "the override model.num_layers=N": "--num_layers",
    "the override model.hidden_size=N": "--hidden_size",
    "the override model.num_moe_experts=N": "--num_moe_experts",
    "resilience.startupTimeout": "--distributed_timeout_minutes",
    "the override logger.save_config_filepath=PATH": "--save_config_filepath",
}
# run_script.py accepts these, and only NVIDIA's Slurm launcher reads them.
_INERT_FLAGS = (
    "--domain --use_recipes --detach --max_retries --dataset_name --packed_sequence --head_only "
    "--diffusion_dataset_path -a --account -p --partition -cm --custom_mounts -cs --custom_srun_args -cb "
    "--custom_bash_cmds --gres --additional_slurm_params --packager --enable_pct_binding --kubeflow_namespace "
    "--csp --kubeflow_workdir_pvc --kubeflow_workdir_pvc_path --kubeflow_workdir_local_path "
    "--kubeflow_image_pull_secrets --kubeflow_volumes_json --kubeflow_volume_mounts_json "
    "--kubeflow_tolerations_json --kubeflow_affinity_json --kubeflow_env_list_json "
    "--kubeflow_extra_resource_requests_json --kubeflow_extra_resource_limits_json "
    "--kubeflow_pod_spec_overrides_json --kubeflow_pod_annotations_json --kubeflow_container_kwargs_json "
    "--kubeflow_labels_json -vb --enable_vboost -lgc --lock_gpu_freq --export_nsys_sqlite --profiling_gpu_metrics "
    "--nsys_trace --nsys_extra_args --dump_env --list_config_variants --is_long_convergence_run "
    "--retry_on_testing_failure --golden_values_path --timing_threshold --skip_first_percent_time "
    "--correlation_threshold --high_loss_tolerance --medium_loss_tolerance --low_loss_tolerance "
    "--final_loss_tolerance --max_outlier_ratio --outlier_threshold --skip_first_percent_loss --memory_threshold "
    "--eval_time_start_step --eval_time_end_step --preempt_time -lmc --peak_mem_clk"
)
_NEVER_READ = "Megatron-Bridge accepts it, and never reads it; remove it"
_NEMO = "that is a NeMo 2 key"
_REFUSED_KEYS = {
    r"dataset\.(blend|blend_per_split|data_path|dataset_root|path_to_cache)": (
        "Pilothouse checks and mounts the data; use training.data or training.validation.paths"
    ),
    r"train\.(rampup_batch_size|step_batch_size_schedule)": (
        "Megatron-Bridge has no working ramp of the batch; give each of `phases` a training.globalBatchSize"
    ),
    r"(train\.train|scheduler\.lr_\w+)_samples": (
        "it counts samples, which conflicts with training.steps; divide it by the global batch size, "
        "and set training.steps, training.warmupSteps or scheduler.lr_decay_iters"
    ),
    # Of the settings in Megatron-Bridge v0.5.1 and v0.6.0, these are the others that no code reads.
    r"checkpoint\.(verify_integrity|auto_detect_ckpt_format|async_ckpt_use_cpu_shm)": _NEVER_READ,
    r"checkpoint\.ckpt_(fully_parallel_\w+|load_validate_sharding_integrity|convert_update_\w+)": _NEVER_READ,
    r"checkpoint\.(dist_ckpt_save_pre_mcore_014|save_\w+_interval|use_\w+_from_checkpoint_args)": _NEVER_READ,
    r"train\.(exit_signal_handler_for_training|gpu_sniff_test_interval)": _NEVER_READ,
    r"model\.(moe_token_dropping|mtp_enabled|use_inference_optimized_layers)": _NEVER_READ,
    r"logger\.log_(device_memory_used|memory_interval)|validation\.validation_set_names": _NEVER_READ,
    r"tokenizer\.vocab_extra_ids|mixed_precision\.autocast_enabled|ddp\.use_custom_fsdp|dist\.local_rank": _NEVER_READ,
    r"trainer\.max_steps": f"{_NEMO}; use train.train_iters or training.steps",
    r"trainer\.(num_nodes|devices)": f"{_NEMO}; use workload.gpus",
    r"trainer\.strategy\..*": f"{_NEMO}; write model. in place of trainer.strategy., or use training.parallelism",
    r"trainer\.(val_check_interval|limit_val_batches)": f"{_NEMO}; use training.validation",
    r"data\.global_batch_size": f"{_NEMO}; use train.global_batch_size or training.globalBatchSize",
    r"data\.micro_batch_size": f"{_NEMO}; use train.micro_batch_size or training.microBatchSize",
    r"data\.seq_length": f"{_NEMO}; use model.seq_length or training.sequenceLength",
    r"model\.config\..*": f"{_NEMO}; write model. in place of model.config.",
    r"(trainer|data|optim|log|resume|exp_manager)\..*": (
        f"{_NEMO}; Megatron-Bridge's sections are train, model, optimizer, scheduler, logger and checkpoint"
    ),
}
ARGUMENTS = ArgumentRules(
    refused_keys=_REFUSED_KEYS,
    sections=(
        *("checkpoint", "comm_overlap", "dataset", "ddp", "dist", "env_vars", "ft", "inprocess_restart", "logger"),
        *("mixed_precision", "model", "nvrx_straggler", "optimizer", "optimizer_config_override_provider", "peft"),
        *("profiling", "rerun_state_machine", "rng", "scheduler", "straggler", "tensor_inspect", "tokenizer"),
        *("train", "validation", "dpo"),
    ),
    passed_flags=("--use_tokendrop", "--first_k_dense_replace", "--optimizer_type"),
    refused_flags={
        **{flag: f"use {instead}" for instead, flags in _REPLACED_FLAGS.items() for flag in flags.split()},
        **dict.fromkeys(
            _INERT_FLAGS.split(),
            "run_script.py accepts it, but it does nothing outside NVIDIA's Slurm launcher; remove it",
        ),
    },
)
_OF_ANY_LOADER = ("num_workers", "persistent_workers", "pin_memory", "seq_length", "sequence_length")
_OF_THE_ORDER = ("dataloader_type", "data_sharding")


def check(draft: Draft) -> None:
    run, model, preset = draft.run, draft.run.model, draft.run.preset
    assert model and preset
    given = {key: text.strip().lower() for key, text in assignments(run.arguments).items()}
    if model.config:
        _check_class(draft, model)
        _check_family(draft, model)
    if draft.allocation.buildable:
        _choose_source(draft, model, preset, given)
    _check_warmup(draft, given)
    _check_fsdp(draft)
    _check_dpo(draft, model, given)
    if draft.get("data.tokenizer") and any(word.lstrip("+").startswith("tokenizer.") for word in run.arguments):
        draft.refuse(
            "training.data.tokenizer replaces the whole tokenizer section, so tokenizer.* overrides would not take "
            "effect; keep one of the two"
        )
    if given.get("dataset.reset_attention_mask") == "true":
        draft.refuse(
            "the override dataset.reset_attention_mask=true would not take effect: "
            "the model's attention is causal, and reads no mask; set training.data.maskDocuments=true instead"
        )
    elif run.data.order == STREAM:
        _check_stream(draft, given)


def _check_stream(draft: Draft, given: dict[str, str]) -> None:
    """Text in a stream has none of the settings of Megatron's datasets. Chat keeps Bridge's, but for its order."""
    for key in (key for key in given if key.startswith("dataset.")):
        name = key.removeprefix("dataset.")
        if name in _OF_THE_ORDER if draft.run.data.chat else name not in _OF_ANY_LOADER:
            draft.refuse(
                f"the override {key} has no effect on a stream; remove it, or set training.data.order=megatron"
            )


def _check_class(draft: Draft, model: Model) -> None:
    run, release, config = draft.run, draft.allocation.nemo_release, config_of(model)
    # Bridge goes by the class of a model's own code, if it has any.
    own_code = config.get("auto_map") if isinstance(config.get("auto_map"), dict) else None
    coded = str((own_code or {}).get("AutoModelForCausalLM")).rpartition(".")[2].removesuffix("ForCausalLM")
    name = class_of(config)
    first = next((each for each, names in CLASSES.items() if {name, coded} & set(names.split())), "")
    if name in _DROPPED.get(release, ()):
        first = ""
    if first and release in CLASSES and release >= first:
        return
    if release in CLASSES and not (draft.allocation.own_launcher or "PYTHONPATH" in run.user_env):
        way_out = (
            f"set workload.image to NeMo {first}" if first else "choose another model, or a workload.image that has it"
        )
        draft.refuse(f"Megatron-Bridge in {run.image} cannot build a {name}ForCausalLM; {way_out}")
    elif not first:
        draft.notice(
            f"the run stops at its start if the image's Megatron-Bridge lacks {name}ForCausalLM, as NVIDIA's do"
        )


def _check_family(draft: Draft, model: Model) -> None:
    """These are problems and not refusals, so that `plan` still gives its estimate."""
    run, kind = draft.run, config_of(model)["model_type"]
    packed, fault = run.task in ("sft", "lora"), ""
    if kind == "gemma2" and packed:
        draft.problem("family", f"Gemma 2's attention takes no packed examples, which {run.task} needs; use Gemma 3")
    if kind == "gemma2" and run.sequence_length > model.window > 0:
        fault = (
            f"Gemma 2 with its window of {model.window} on the wrong layers; set training.sequenceLength to that, or"
        )
    elif kind == "gemma4_text":
        fault = "Gemma 4 with experts even if it is dense, and without their norms and scales;"
    elif kind == "glm_moe_dsa" and (packed or draft.allocation.imports or draft.get("export.enabled") or model.unsized):
        fault = (
            "GLM-5 with an indexer in every layer, whose RoPE differs from that of transformers, and lets packed "
            "examples attend to each other; only pre-train from random weights with no export, or"
        )
    if fault and draft.allocation.nemo_release == "26.06":  # Bridge 0.6.0 and Core 0.19 fix each
        draft.problem("family", f"{run.image} builds {fault} set workload.image to NeMo 26.08")


def _choose_source(draft: Draft, model: Model, preset: Preset, given: dict[str, str]) -> None:
    run, asked = draft.run, draft.get("configSource")
    has_no_script = run.platform.name == "local" and not draft.allocation.own_launcher
    default = "library" if (run.safe_start or has_no_script) and not run.entrypoint else "script"
    if preset.borrowed_from and (run.entrypoint or asked == "script"):
        draft.refuse(
            f"run_script.py runs only NVIDIA's presets, and there is none for {model.name} {run.task} in "
            f"{run.precision}; unset training.configSource and training.entrypoint, and give any Python of your own "
            "in training.plugin"
        )
    elif preset.borrowed_from or (asked or default) == "library":
        _from_library(draft, model, preset)
    else:
        _from_script(draft, model, preset, given)


def _from_library(draft: Draft, model: Model, preset: Preset) -> None:
    draft.set(config_source="library")
    run = draft.run
    if run.entrypoint:
        draft.refuse(
            "training.configSource=library runs no script, and training.entrypoint names one; unset one of the two"
        )
    for word in run.arguments:
        if word.startswith("--") and not (model.optimizer != "adam" and word.startswith("--optimizer_type")):
            draft.refuse(
                f"workload.arguments has {word}, a flag of run_script.py, which this run does not start from; "
                "write overrides as key=value, or set training.configSource=script"
            )
    if not (run.safe_start or preset.borrowed_from or run.platform.name == "local"):
        draft.notice(
            "training.configSource=library keeps the preset's layout but not all of NVIDIA's tuning, "
            "so expect less than the published speed"
        )


def _from_script(draft: Draft, model: Model, preset: Preset, given: dict[str, str]) -> None:
    run, allocation = draft.run, draft.allocation
    release, gone_in = allocation.nemo_release, allocation.preset_gone_in
    runs_images_script = release and not (run.entrypoint or allocation.own_launcher)
    if runs_images_script and release < "26.06":
        draft.notice(
            f"the presets and flags are those of the 26.06 image, and run_script.py in {run.image} may reject them; "
            "use 26.06 or later, or training.engine=nemo2 for 25.09"
        )
    elif runs_images_script and gone_in and release >= gone_in:
        draft.refuse(
            f"{run.image} has no preset {preset.variant} for {model.name} in {run.precision}: NVIDIA dropped it in "
            f"{gone_in}; use the 26.06.01 image, or another training.variant or training.precision with "
            f"training.globalBatchSize={run.global_batch_size}"
        )
    if run.mode == "train":
        draft.notice(
            "from run_script.py, train mode takes all of a benchmark's model and optimizer, and nobody has checked "
            "what they learn; unset training.configSource and training.entrypoint to start from the library's"
        )

    # The script's utils/overrides.py puts these two back after it has applied the overrides.
    if run.tuning.full_iteration_graph and given.get("rerun_state_machine.check_for_nan_in_loss") == "true":
        draft.refuse(
            "the override rerun_state_machine.check_for_nan_in_loss=true would not take effect: "
            "run_script.py turns it off under a CUDA graph of the whole iteration; set training.cudaGraphs=false"
        )
    if preset.fsdp and not run.tuning.fsdp:
        message = (
            "this preset is built on FSDP, which run_script.py cannot switch off; "
            "choose another training.variant or training.precision, or training.configSource=library"
        )
        if allocation.estimating:
            draft.problem("engine", message)
        else:
            draft.refuse(message)


def _check_warmup(draft: Draft, given: dict[str, str]) -> None:
    run = draft.run
    name = "scheduler.lr_warmup_iters"
    warmup, decay = given.get(name, ""), given.get("scheduler.lr_decay_iters", "")
    if decay and not warmup:
        name, warmup = "training.warmupSteps", str(run.warmup_steps)
    decay = decay or str(math.ceil(curve_of(run).end) or "unknown")
    if re.fullmatch("[0-9]+ [0-9]+", f"{warmup} {decay}") and float(warmup) >= float(decay):
        draft.problem("warm-up", f"{name}={warmup} must be below the {decay} steps of the schedule; lower it")
    if _number(given.get("scheduler.lr_warmup_fraction", "")) and (run.warmup_steps or _number(warmup)):
        draft.refuse("scheduler.lr_warmup_fraction conflicts with a warm-up in steps; keep one of the two")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return 0


def _check_dpo(draft: Draft, model: Model, given: dict[str, str]) -> None:
    """The chart has checked the image, the precision and the sizes."""
    run = draft.run
    if run.task != "dpo":
        keys = [f"training.{key}" for key in run.asked if key.startswith("dpo.") and draft.get(key) is not False]
        for key in (*keys, *(f"the override {key}" for key in given if key.startswith("dpo."))):
            draft.refuse(f"{key} is for preference tuning; set training.task=dpo, or remove it")
        return
    if not run.dpo.beta > 0:
        draft.refuse(f"training.dpo.beta={run.dpo.beta:g} must be above 0; 0.01 to 0.5 are usual")
    if not run.data.chat and draft.get("finetune.train") and not draft.allocation.estimating:
        draft.refuse("training.task=dpo needs records of chosen and rejected; give them in training.data.chat")
    if model.mtp_layers and given.get("model.mtp_num_layers") != "null":
        draft.refuse(
            f"Megatron-Bridge's DPO cannot train the multi-token prediction of {model.name}; "
            "leave that out with the override model.mtp_num_layers=null"
        )
    for key in given:
        if key.startswith("dataset.") and key.removeprefix("dataset.") not in _OF_ANY_LOADER:
            draft.refuse(f"the override {key} has no effect on the prepared pairs; remove it")
    if run.tuning.graphs:
        without_graphs(draft, "each pair has a length of its own", "set training.cudaGraphs=false")
    unsupported = {"fsdp": run.tuning.fsdp, "moe.overlap": run.tuning.a2a_overlap}
    for key in (key for key, is_on in unsupported.items() if is_on):
        draft.refuse(f"training.task=dpo does not work with training.{key}; set it to false")


def _check_fsdp(draft: Draft) -> None:
    run = draft.run
    if run.tuning.fsdp and run.trains_adapter and not run.checkpoint.pretrained:
        way_out = "choose a preset without FSDP, with another training.precision or training.variant"
        draft.refuse(
            "Megatron-Bridge cannot load an adapter's base model under FSDP; "
            + ("unset training.fsdp" if draft.get("fsdp") else way_out)
        )
