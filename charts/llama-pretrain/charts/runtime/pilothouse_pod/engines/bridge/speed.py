"""What train mode takes from NVIDIA's presets, which are benchmarks and never save or resume.

It starts from the library's configuration. A setting of a preset gets in only by being on this list, with the reason
why it changes the speed and not what is learned or saved. tests/bridge holds every preset to the list, and
`make generate` writes it into the manual.
"""

from pilothouse_pod.engines.bridge.arguments import Arguments
from pilothouse_pod.spec.run import Model, Preset, Run

SPEED_SETTINGS: dict[str, tuple[str, ...]] = {
    "They divide the same sums among the GPUs.": (
        "model.tensor_model_parallel_size",
        "model.sequence_parallel",
        "model.pipeline_model_parallel_size",
        "model.virtual_pipeline_model_parallel_size",
        "model.pipeline_model_parallel_layout",
        "model.account_for_embedding_in_pipeline_split",
        "model.account_for_loss_in_pipeline_split",
        "model.context_parallel_size",
        "model.expert_model_parallel_size",
        "model.expert_tensor_parallel_size",
        "train.micro_batch_size",
    ),
    "An activation is computed again, or waits in the host's memory, and has the same value.": (
        "model.recompute_granularity",
        "model.recompute_method",
        "model.recompute_modules",
        "model.recompute_num_layers",
        "model.cpu_offloading",
        "model.cpu_offloading_num_layers",
        "model.cpu_offloading_weights",
    ),
    "A graph replays the same kernels. The checks for NaN stay outside it.": (
        "model.cuda_graph_impl",
        "model.cuda_graph_scope",
        "model.cuda_graph_modules",
        "model.use_te_rng_tracker",
        "rng.te_rng_tracker",
    ),
    "Every token reaches the same experts, by another transport.": (
        "model.moe_token_dispatcher_type",
        "model.moe_flex_dispatcher_backend",
        "model.moe_hybridep_num_sms",
    ),
    "They decide when a transfer runs, and not what it carries.": (
        "comm_overlap.tp_comm_overlap",
        "comm_overlap.tp_comm_overlap_cfg",
        "comm_overlap.overlap_moe_expert_parallel_comm",
        "comm_overlap.delay_wgrad_compute",
        "model.moe_shared_expert_overlap",
    ),
    "NCCL gets its buffers beforehand, and the sum is divided after the transfer.": (
        "ddp.nccl_ub",
        "ddp.average_in_collective",
    ),
    "One kernel computes the router's same formula.": ("model.moe_router_fusion",),
    "Other processes read the same samples in the same order.": ("dataset.num_workers",),
    "All ranks collect Python's garbage at the same step.": ("train.manual_gc", "train.manual_gc_interval"),
}
# NVIDIA's tunings of the tensor-parallel overlap, by model and whether the GPU is a Hopper.
# Source: Megatron-Bridge v0.5.1, scripts/performance/configs/llama/
_OVERLAP_TUNINGS = {
    ("llama3_70b", False): "b200_h8192_tp2",
    ("llama3_70b", True): "h100_h8192_tp4",
    ("llama31_405b", False): "b200_h16384_tp4_cp2",
    ("llama31_405b", True): "h100_h16384_tp8_cp2",
}


def overlaps_tp(run: Run) -> bool:
    """Only for the models with which NVIDIA has run it."""
    model, preset = run.model, run.preset
    if not (model and preset) or preset.borrowed_from or run.task != "pretrain" or run.precision == "nvfp4":
        return False
    tuned = (model.name, False) in _OVERLAP_TUNINGS or model.family == "qwen"
    return tuned and run.layout.sequence and not (run.tuning.deterministic or run.has_uneven_sequences)


def add_speed(arguments: Arguments, run: Run, model: Model, preset: Preset) -> None:
    """What the presets' own code sets, beyond the columns of our table."""
    if run.task == "pretrain":
        arguments.set_late({"dataset.num_workers": 1 if run.platform.name == "local" else 8})
    if overlaps_tp(run):
        arguments.set({"comm_overlap.tp_comm_overlap": True})
        if tuning := _OVERLAP_TUNINGS.get((model.name, run.platform.is_hopper)):
            precision = "bf16" if run.precision == "bf16" else "fp8"
            arguments.flag("--tp_overlap", f"userbuffers_{precision}_{tuning}_mbs1_seqlen8192")
    if model.experts and not preset.borrowed_from:
        arguments.set({"model.moe_router_fusion": True})
    if run.tuning.dispatcher == "hybridep":
        arguments.set({"model.moe_hybridep_num_sms": 32})
