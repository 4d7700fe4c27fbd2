"""What NVIDIA's script for each model sets beyond the common options. Source: NeMo 2.5.3, scripts/performance/llm/."""

from typing import NamedTuple

from pilothouse_pod.engines.nemo2.words import NemoObject, Settings, under
from pilothouse_pod.spec.run import Model, Run

OVERLAP = "trainer.callbacks.MegatronCommOverlapCallback"


class ModelRecipe(NamedTuple):
    recipe: str  # a module of nemo.collections.llm.recipes
    flops: str  # FLOPsMeasurementCallback's name for the architecture
    mock_vocab: int  # 0: the recipe keeps the model's own tokenizer
    tuning_recipe: str = ""  # if `recipe` only pre-trains

    def recipe_for(self, task: str) -> str:
        return self.recipe if task == "pretrain" else self.tuning_recipe or self.recipe


SOURCES = {
    "deepseek_v3": ModelRecipe("deepseek_v3", "deepseekv3", 129280),
    "gpt3_175b": ModelRecipe("gpt3_175b", "gpt3", 51200),
    "llama31_405b": ModelRecipe("llama31_405b", "llama3", 128256),
    "llama3_70b": ModelRecipe("llama3_70b", "llama3", 128256),
    "llama3_8b": ModelRecipe("llama3_8b", "llama3", 128256),
    "llama4_maverick_e128": ModelRecipe("llama4_e128", "llama4", 200000),
    "llama4_scout_e16": ModelRecipe("llama4_e16", "llama4", 200000),
    "mixtral_8x22b": ModelRecipe("mixtral_8x22b_64k", "mixtral", 32000, "mixtral_8x22b"),
    "mixtral_8x7b": ModelRecipe("mixtral_8x7b", "mixtral", 32000),
    "nemotron4_340b": ModelRecipe("nemotron4_340b", "nemotron4", 256000),
    "qwen3_235b_a22b": ModelRecipe("qwen3_235b_a22b", "qwen3", 0),
    "qwen3_30b_a3b": ModelRecipe("qwen3_30b_a3b", "qwen3", 0),
}
_FUSIONS = {
    "deepseek": "apply_rope moe_permute",
    "llama4": "apply_rope moe_permute cross_entropy_loss",
    "qwen": "apply_rope moe_permute cross_entropy_loss bias_dropout bias_activation",
}
_PRETRAINING_OVERLAPS = {  # on Hopper, and on Blackwell
    "gpt3_175b": ("h100_h12288_tp4_mbs1_seqlen2048", "b200_h12288_tp4_mbs1_seqlen2048"),
    "llama31_405b": ("h100_h16384_tp8_cp2_mbs1_seqlen8192", "b200_h16384_tp4_cp2_mbs1_seqlen8192"),
    "llama3_70b": ("h100_h8192_tp4_mbs1_seqlen8192", "b200_h8192_tp2_mbs1_seqlen8192"),
    "nemotron4_340b": ("", "b200_h18432_tp8_mbs1_seqlen4096"),
}
_FP8_LORA_OVERLAPS = {  # by model and TP
    ("llama31_405b", 4): "h100_h16384_tp4_mbs1_seqlen2048_lora",
    ("llama3_70b", 2): "h100_h8192_tp2_mbs1_seqlen4096_lora",
}


def model_settings(run: Run, model: Model) -> Settings:
    settings: Settings = {f"model.config.{name}_fusion": True for name in _FUSIONS.get(model.family, "").split()}
    if model.family == "qwen" and run.task == "pretrain":
        settings[f"{OVERLAP}.tp_comm_overlap"] = True
    elif model.family == "deepseek":
        settings["trainer.callbacks.MegatronEnableExperimentalCallback"] = True
    elif model.family == "gpt3":
        settings["model.config.tp_only_amax_red"] = True
    return settings | (_pretraining(run, model) if run.task == "pretrain" else _finetuning(run, model))


def _pretraining(run: Run, model: Model) -> Settings:
    settings: Settings = {}
    hopper, kind = run.platform.is_hopper, "bf16" if run.precision == "bf16" else "fp8"
    on_hopper, on_blackwell = _PRETRAINING_OVERLAPS.get(model.name, ("", ""))
    overlap = on_hopper if hopper else on_blackwell
    if overlap:
        settings[f"{OVERLAP}.tp_comm_overlap_cfg"] = NemoObject(f"userbuffers_{kind}_{overlap}")
    if model.name == "llama31_405b" and hopper:
        for gemm in ("qkv_fprop", "proj_dgrad", "fc1_fprop", "fc2_dgrad"):
            settings[f"{OVERLAP}.tp_comm_overlap_cfg.{gemm}.aggregate"] = False
    if run.tuning.fsdp and (model.name, run.platform.gpu, run.gpus % 64) == ("llama31_405b", "gb200", 0):
        settings["trainer.strategy.num_distributed_optimizer_instances"] = run.gpus // 64  # shards stay in a rack
    if run.tuning.fsdp and (model.name, hopper, kind) == ("llama3_8b", True, "fp8"):
        settings["trainer.strategy.ddp.keep_fp8_transpose_cache"] = True
    return settings


def _finetuning(run: Run, model: Model) -> Settings:
    if model.family == "llama4" and run.task == "lora":
        # This recipe has no distributed optimizer, and Megatron Core allows these two only with one.
        return {"optim.config.use_precision_aware_optimizer": False, "trainer.plugins.fp8_param_gather": False}
    if model.family != "llama":
        return {}
    settings: Settings = {
        "optim.config.use_distributed_optimizer": True,
        "model.config.disable_parameter_transpose_cache": True,
    }
    overlap = _FP8_LORA_OVERLAPS.get((model.name, run.layout.tp))
    if overlap and run.task == "lora" and run.precision != "bf16":
        settings |= under(OVERLAP, tp_comm_overlap=True, tp_comm_overlap_cfg=NemoObject(f"userbuffers_fp8_{overlap}"))
        settings |= under(
            "model.config", tp_comm_overlap_disable_qkv=True, tp_comm_bulk_dgrad=False, tp_comm_overlap_rs_dgrad=True
        )
    return settings


def tuning_env(run: Run, model: Model) -> dict[str, str | None]:
    """From executors.py and PerfEnvPlugin, without their NCCL_NET_GDR_* values, which are for InfiniBand."""
    layout, tuning, gpu = run.layout, run.tuning, run.platform.gpu
    env: dict[str, str | None] = {
        "NCCL_NVLS_ENABLE": "1" if tuning.user_buffers else "0",
        "NEMO_LOG_MEMORY_USAGE": "1",
        "NVTE_BWD_LAYERNORM_SM_MARGIN": "16",
        "NVTE_FLASH_ATTN": "1",
        "NVTE_FUSED_ATTN": "1",
        "NVTE_FWD_LAYERNORM_SM_MARGIN": "16",
        "TOKENIZERS_PARALLELISM": "False",
        "TORCH_NCCL_AVOID_RECORD_STREAMS": "1",
        "TORCH_NCCL_HIGH_PRIORITY": "1",
    }
    fixed_segments = (gpu == "b200" and model.name != "llama4_scout_e16") or (model.family, gpu) == ("qwen", "gb200")
    expandable = not (fixed_segments or tuning.graphs or tuning.user_buffers)
    env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True" if expandable else None
    if layout.tp > 1 or layout.cp > 1:
        env["CUDA_DEVICE_MAX_CONNECTIONS"] = "1" if run.platform.is_hopper and not tuning.fsdp else "32"
    if layout.pp > 1:
        env["NCCL_P2P_NET_CHUNKSIZE"] = "2097152"
    if tuning.user_buffers:
        env["NCCL_CTA_POLICY"] = "1"
    if model.family == "nemotron" or (model.name == "llama31_405b" and tuning.fsdp):
        env |= {"NVTE_NORM_BWD_USE_CUDNN": "1", "NVTE_NORM_FWD_USE_CUDNN": "1"}
    if tuning.deterministic:
        env |= {"NCCL_ALGO": "Ring", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    return env
