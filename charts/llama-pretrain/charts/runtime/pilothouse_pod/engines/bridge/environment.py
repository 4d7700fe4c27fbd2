"""The environment that NVIDIA's Slurm launcher gives Megatron-Bridge v0.5, derived from the effective run.

Source: scripts/performance/utils/executors.py and perf_plugins.py. Its two NCCL_NET_GDR_* values are tuning for
InfiniBand clusters, and are left to the network plugin.
"""

from dataclasses import replace

from pilothouse_pod.spec.run import Model, Run


def tuning_env(run: Run, model: Model) -> dict[str, str | None]:
    """None marks a variable that must be unset, even if the image sets it."""
    layout, tuning = run.layout, run.tuning
    if model.name == "gpt_oss_20b" and run.config_source == "script":
        # Its recipe code sets these two, where NVIDIA's launcher does not look.
        tuning = tuning if "moe.dispatcher" in run.asked else replace(tuning, dispatcher="")
        tuning = tuning if "cudaGraphs" in run.asked else replace(tuning, graphs="", graph_scope=())
    flex = bool(tuning.dispatcher)
    margin = "20" if flex else "16"
    cudnn_norm = "1" if _uses_cudnn_norm(run, model) else None
    env: dict[str, str | None] = {
        "CUDA_DEVICE_MAX_CONNECTIONS": str(_max_connections(run)),
        "NCCL_GRAPH_REGISTER": "0",
        "NCCL_NVLS_ENABLE": "0",
        "NVTE_BWD_LAYERNORM_SM_MARGIN": margin,
        "NVTE_FWD_LAYERNORM_SM_MARGIN": margin,
        "NVTE_NORM_BWD_USE_CUDNN": cudnn_norm,
        "NVTE_NORM_FWD_USE_CUDNN": cudnn_norm,
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "TORCH_NCCL_AVOID_RECORD_STREAMS": "1",
        "TORCH_NCCL_HIGH_PRIORITY": "1",
    }
    large_llama = model.name in ("llama3_70b", "llama31_405b") and run.task == "pretrain"
    if layout.pp > 1 and (large_llama or (model.family == "llama" and run.task == "sft")):
        env["NCCL_P2P_NET_CHUNKSIZE"] = "2097152"
    if tuning.dispatcher == "hybridep":
        env |= domain_env(run) | {"NUM_OF_TOKENS_PER_CHUNK_COMBINE_API": "128"}
    if tuning.full_iteration_graph:
        env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True,graph_capture_record_stream_reuse:True"
        env["TORCH_NCCL_AVOID_RECORD_STREAMS"] = "0"
    if tuning.user_buffers or (tuning.fsdp and model.family == "llama"):
        env["PYTORCH_CUDA_ALLOC_CONF"] = env["NCCL_GRAPH_REGISTER"] = None
    if tuning.cutedsl:
        env["NVTE_CUTEDSL_FUSED_GROUPED_MLP"] = "1"
        if tuning.a2a_overlap:
            env["CUDNNFE_CLUSTER_OVERLAP_MARGIN"] = "8"
    if run.precision == "nvfp4" and not tuning.safe_numerics:
        env["NVTE_USE_FAST_MATH"] = "1"
    if model.family == "deepseek" or tuning.deterministic:
        env["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    if _is_hopper_8b_fp8(run, model):
        env["NCCL_CTA_POLICY"] = "1"
    if tuning.deterministic:
        env |= {"NCCL_ALGO": "Ring", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    return env


def domain_env(run: Run) -> dict[str, str | None]:
    """What HybridEP must know about NVLink. v0.6.0 sets it only where its own preset uses that dispatcher."""
    if run.tuning.dispatcher != "hybridep":
        return {}
    domain = max(run.platform.nodes_per_rack * run.platform.gpus_per_node, 8)
    return {
        "NVLINK_DOMAIN_SIZE": str(domain),
        "USE_MNNVL": "1" if domain > 8 else "0",
        "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": str(min(run.layout.ep, domain)),
    }


def _max_connections(run: Run) -> int:
    if not run.platform.is_hopper:
        return 32
    # One connection keeps kernels in program order, which TP and CP overlap need on Hopper. FSDP rejects it.
    if (run.layout.tp > 1 or run.layout.cp > 1) and not (run.tuning.a2a_overlap or run.tuning.fsdp):
        return 1
    return 32 if run.tuning.dispatcher else 8


def _is_hopper_8b_fp8(run: Run, model: Model) -> bool:
    return run.platform.is_hopper and (model.name, run.task, run.precision) == ("llama3_8b", "pretrain", "fp8_cs")


def _uses_cudnn_norm(run: Run, model: Model) -> bool:
    if (model.family == "llama" and run.task == "sft") or _is_hopper_8b_fp8(run, model):
        return True
    precisions = {
        "llama3_70b": ("bf16", "fp8_cs"),
        "llama31_405b": ("fp8_cs",),
        "deepseek_v3": ("fp8_mx",),
        "kimi_k2": ("fp8_mx",),
        "gpt_oss_20b": (run.precision,),
    }
    rack_scale = run.platform.nodes_per_rack > 1
    return rack_scale and run.task == "pretrain" and run.precision in precisions.get(model.name, ())
