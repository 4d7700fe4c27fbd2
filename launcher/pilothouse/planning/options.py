"""The trainer's options that a Run does not hold: the recipe's defaults, changed by overrides in workload.arguments.

The defaults are what Megatron-Bridge v0.5.1's run_script.py builds for our presets, and what NeMo 2's performance
helpers set.
"""

import functools
import re
from dataclasses import dataclass

from pilothouse_pod.engines.bridge.speed import overlaps_tp
from pilothouse_pod.engines.bridge.tuning import gathers_after_step
from pilothouse_pod.spec.engines import engine_of, starts_from_script
from pilothouse_pod.spec.overrides import read_override
from pilothouse_pod.spec.run import Model, Run

# Both trainers use Megatron Core's names in sections of their own, so an override is known by its last word.
_SWITCHES = (
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
    "activation_func_fp8_input_store",
    "average_in_collective",
    "calculate_per_token_loss",
    "cpu_offloading",
    "cross_entropy_loss_fusion",
    "defer_embedding_wgrad_compute",
    "enable_cuda_graph",
    "first_last_layers_bf16",
    "fp4_param_gather",
    "fp8_param_gather",
    "grad_reduce_in_fp32",
    "moe_grouped_gemm",
    "moe_router_force_load_balancing",
    "overlap_grad_reduce",
    "overlap_moe_expert_parallel_comm",
    "overlap_param_gather",
    "tp_comm_overlap",
    "use_distributed_optimizer",
    "use_megatron_fsdp",
    "use_precision_aware_optimizer",
    "use_torch_fsdp2",
    "use_tp_pp_dp_mapping",
)
_COUNTS = (
    "cpu_offloading_num_layers",
    "microbatch_group_size_per_vp_stage",
    "mtp_num_layers",
    "num_distributed_optimizer_instances",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "recompute_num_layers",
    "wgrad_deferral_limit",
)
_FLOAT = "(torch\\.)?(b?float(16|32)|bf16|fp(16|32)|uint8|fp8)"
_FORMS = {
    **dict.fromkeys(_SWITCHES, ("true|false", "true or false")),
    **dict.fromkeys(_COUNTS, ("[0-9]{1,4}", "a whole number below 10000")),
    **dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype"), (_FLOAT, "a dtype such as torch.bfloat16")),
    "hidden_dropout": (r"[0-9]{0,9}\.?[0-9]{1,20}(e-?[0-9]{1,2})?", "a number such as 0.1"),
    "ckpt_format": (r"\w+", "a format such as torch_dist"),
    "cross_entropy_fusion_impl": ("te|native", "te or native"),
    "recompute_granularity": ("full|selective", "full, selective or null"),
    "recompute_method": ("block|uniform", "block, uniform or null"),
    "recompute_modules": (r"\[[\w,'\" ]*\]", "a list such as [mlp,core_attn]"),
}


@dataclass(frozen=True)
class Overrides:
    values: dict[str, str]  # by the key's last word, in lower case; a null is ""
    malformed: tuple[str, ...]  # problems
    unread: tuple[str, ...]  # warnings

    def switch(self, name: str, default: bool) -> bool:
        return self.values[name] == "true" if name in self.values else default

    def count(self, name: str, default: int | None = None) -> int | None:
        if name not in self.values:
            return default
        return int(self.values[name]) if self.values[name] else None


@dataclass(frozen=True, kw_only=True)
class Options:
    old_core: bool  # Megatron Core 0.14, under NeMo 2; otherwise 0.18
    embedding_slot: bool  # the even split counts the embedding as a layer
    loss_slot: bool
    first_stage_layers: int | None
    last_stage_layers: int | None
    mtp_layers: int
    microbatch_group: int  # microbatches that pass through one virtual stage before the next
    pipeline_before_data: bool  # the rank order is TP, CP, PP, DP and not TP, CP, DP, PP
    recompute: str  # "", "full" or "selective"
    recompute_method: str
    recompute_layers: int
    recompute_modules: tuple[str, ...]
    offload_layers: int
    graphs: str  # "", "layers" or "iteration"
    a2a_overlap: bool
    grouped_gemm: bool
    deferred_embedding_grads: int  # microbatches whose output-layer gradient waits for the pipeline's flush
    fsdp: bool
    torch_fsdp2: bool
    distributed_optimizer: bool
    optimizer_instances: int
    precision_aware: bool
    muon: bool
    moment_bytes: int
    grad_bytes: int
    quantized_params: bool  # FP8 or FP4 weights replace the BF16 ones
    plain_ends: bool = False  # the first and the last layer stay in BF16
    fp8_activation_input: bool
    dropout: bool
    in_place_loss: bool  # Transformer Engine's cross-entropy, which overwrites the logits with their gradient
    tp_overlap: bool = False  # these three: the transfer runs beside computation
    grad_overlap: bool = True
    param_overlap: bool = True
    real_routing: bool = False  # false in benchmarks, which give every expert the same number of tokens
    fused_experts: bool = False  # the CuTe DSL kernels, which come with FP8 attention unless the numerics are safe


def overrides_of(run: Run) -> Overrides:
    return _read(run.arguments, tuple(run.overridden))


@functools.lru_cache(maxsize=8)
def _read(arguments: tuple[str, ...], absorbed: tuple[str, ...]) -> Overrides:
    values, malformed, unread = {}, [], []
    for word in arguments:
        key, text, deletes = read_override(word) or ("", "", False)
        name = key.rpartition(".")[2].strip()
        text = text.strip().strip("'\"").lower()
        if name not in _FORMS or key in absorbed:
            continue
        pattern, rule = _FORMS[name]
        if text in ("null", "none") or deletes:
            values[name] = ""
        elif re.fullmatch(pattern, text):
            values[name] = text
        elif "${" in text:
            unread.append(f"the override {word!r:.120} is filled in later, so the plan leaves it out")
        else:
            malformed.append(f"the override {word!r:.120} must be {rule}")
    return Overrides(values, tuple(malformed), tuple(unread))


def options_of(run: Run, model: Model) -> Options:
    given, tuning = overrides_of(run), run.tuning
    engine = engine_of(run)
    bridge, smoke = engine.has_script, engine.synthetic
    scripted = starts_from_script(run)  # the library's defaults have none of the presets' own code
    lora = run.trains_adapter
    fsdp = tuning.fsdp or given.switch("use_megatron_fsdp", False)
    muon = model.optimizer == "muon" and not _asks_for_adam(run.arguments)
    recompute = _recompute(run, given)
    offload = given.count("cpu_offloading_num_layers", tuning.offload_layers) or 0

    if smoke or muon or lora:
        aware_by_default = False
    elif bridge:
        aware_by_default = scripted and (run.precision == "bf16" or model.family == "deepseek")
    else:
        aware_by_default = run.precision == "bf16"
    precision_aware = given.switch("use_precision_aware_optimizer", aware_by_default)

    preset_overlaps_tp = (scripted or engine.old_core) and not (model.kv_lora_rank or lora or run.precision == "nvfp4")
    tp_overlap = preset_overlaps_tp or (bridge and run.safe_start and overlaps_tp(run))
    gathers_late = bridge and gathers_after_step(run)
    gather = "fp4_param_gather" if run.precision == "nvfp4" else "fp8_param_gather"
    bf16_ends = given.switch("first_last_layers_bf16", tuning.safe_numerics or (not bridge and run.mode == "train"))
    fused_loss = given.switch("cross_entropy_loss_fusion", not (smoke or tuning.deterministic))
    loss_kernel = given.values.get("cross_entropy_fusion_impl", tuning.loss_kernel)
    # The nemo2 engine turns the recipe's way of splitting off when there is a layout string.
    slots = 0 if engine.old_core and run.layout.stages else model.extra_slots
    return Options(
        old_core=engine.old_core,
        embedding_slot=given.switch("account_for_embedding_in_pipeline_split", slots > 0),
        loss_slot=given.switch("account_for_loss_in_pipeline_split", slots > 1),
        first_stage_layers=given.count("num_layers_in_first_pipeline_stage"),
        last_stage_layers=given.count("num_layers_in_last_pipeline_stage"),
        mtp_layers=given.count("mtp_num_layers", model.mtp_layers) or 0,
        microbatch_group=given.count("microbatch_group_size_per_vp_stage") or run.layout.pp,
        pipeline_before_data=given.switch("use_tp_pp_dp_mapping", False)
        or (scripted and lora and run.layout.pp > 1 and not fsdp),
        recompute=recompute,
        recompute_method=given.values.get("recompute_method", "block" if tuning.recompute_layers else ""),
        recompute_layers=given.count("recompute_num_layers", tuning.recompute_layers) or 0,
        recompute_modules=_recomputed_modules(run, given) if recompute == "selective" else (),
        offload_layers=offload if given.switch("cpu_offloading", tuning.offload_layers > 0) else 0,
        graphs=_graphs(run, given),
        a2a_overlap=given.switch("overlap_moe_expert_parallel_comm", tuning.a2a_overlap),
        grouped_gemm=given.switch("moe_grouped_gemm", model.experts > 0),
        deferred_embedding_grads=_deferred_embedding_grads(run, model, given, fsdp),
        fsdp=fsdp,
        torch_fsdp2=given.switch("use_torch_fsdp2", False),
        distributed_optimizer=fsdp or given.switch("use_distributed_optimizer", not smoke),
        optimizer_instances=given.count("num_distributed_optimizer_instances", _optimizer_instances(run, model)) or 1,
        precision_aware=precision_aware,
        muon=muon,
        moment_bytes=_moment_bytes(run, model, given) if precision_aware else 8,
        grad_bytes=4 if given.switch("grad_reduce_in_fp32", smoke or tuning.safe_numerics) else 2,
        quantized_params=given.switch(gather, run.precision != "fp8_sc" and not muon),
        plain_ends=run.precision == "fp8_cs" and bf16_ends,
        fp8_activation_input=given.switch("activation_func_fp8_input_store", False),
        dropout=float(given.values.get("hidden_dropout") or 0) > 0,
        in_place_loss=fused_loss and loss_kernel == "te",
        tp_overlap=run.layout.sequence and given.switch("tp_comm_overlap", tp_overlap),
        grad_overlap=given.switch("overlap_grad_reduce", not smoke),
        param_overlap=given.switch("overlap_param_gather", not (smoke or gathers_late)),
        real_routing=not given.switch("moe_router_force_load_balancing", run.mode != "train"),
        fused_experts=tuning.cutedsl,
    )


def _recompute(run: Run, given: Overrides) -> str:
    if "recompute_granularity" in given.values:
        return given.values["recompute_granularity"]
    if run.tuning.recompute_layers:
        return "full"
    return "selective" if run.tuning.recompute_modules else ""


def _recomputed_modules(run: Run, given: Overrides) -> tuple[str, ...]:
    modules = run.tuning.recompute_modules
    if "recompute_modules" in given.values:
        modules = tuple(re.findall(r"\w+", given.values["recompute_modules"]))
    return modules or ("core_attn",)


def _graphs(run: Run, given: Overrides) -> str:
    if "enable_cuda_graph" in given.values:
        return "layers" if given.switch("enable_cuda_graph", False) else ""
    if run.tuning.full_iteration_graph:
        return "iteration"
    return "layers" if run.tuning.graphs else ""


def _moment_bytes(run: Run, model: Model, given: Overrides) -> int:
    """Of both of Adam's moments for one parameter, under the precision-aware optimizer."""
    small = model.family == "deepseek" and starts_from_script(run) and not run.tuning.safe_numerics
    total = 0
    for name in ("exp_avg_dtype", "exp_avg_sq_dtype"):
        dtype = given.values.get(name, "bf16" if small else "fp32")
        if "32" in dtype:
            total += 4
        elif "8" in dtype:
            total += 1
        else:
            total += 2
    return total


def _asks_for_adam(arguments: tuple[str, ...]) -> bool:
    return bool(re.search("--optimizer_type[ =]adam", " ".join(arguments)))


def _deferred_embedding_grads(run: Run, model: Model, given: Overrides, fsdp: bool) -> int:
    tuned = (model.name, run.task) == ("llama3_70b", "sft") and run.layout.pp > 1 and not fsdp
    tuned = tuned and starts_from_script(run)
    if not given.switch("defer_embedding_wgrad_compute", tuned):
        return 0
    # A limit of 0 defers every microbatch.
    return given.count("wgrad_deferral_limit", 22 if tuned else 0) or run.global_batch_size


def _optimizer_instances(run: Run, model: Model) -> int:
    """NVIDIA's FSDP preset for 405B on GB200 keeps two copies of the shards, so that each stays within a rack."""
    tuned = (model.name, run.platform.gpu) == ("llama31_405b", "gb200")
    return 2 if tuned and run.preset and run.preset.fsdp and starts_from_script(run) else 1
