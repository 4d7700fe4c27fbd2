"""Replaces run_script.py: trains with the library's defaults for a task, a Hugging Face config, and overrides."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from pilothouse_pod.engines.bridge import examples
from pilothouse_pod.engines.bridge.model import open_bridge, provider_of

_DEFAULTS = {"pretrain": "_pretrain_common", "sft": "_sft_common", "lora": "_peft_common", "dpo": "_dpo_common"}
_PRECISIONS = {
    "bf16": "bf16_mixed",
    "fp8_cs": "bf16_with_fp8_current_scaling_mixed",
    "fp8_mx": "bf16_with_mxfp8_mixed",
    "fp8_sc": "bf16_with_fp8_subchannel_scaling_mixed",
    "nvfp4": "bf16_with_nvfp4_mixed",
}
_LATENT = ("deepseek_v3", "kimi_k2")  # the model types with latent attention
# The presets of these model types run with fused kernels, which some of their bridges leave off.
_FUSED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "gpt_oss", *_LATENT)


def _starting_config(arguments: argparse.Namespace) -> Any:
    from megatron.bridge.recipes import common
    from megatron.bridge.training.comm_overlap import CommOverlapConfig
    from megatron.bridge.training.mixed_precision import get_mixed_precision_config

    config = getattr(common, _DEFAULTS[arguments.task])()
    bridge = open_bridge(arguments.model, arguments.code)
    config.model = provider_of(bridge)
    config.model.should_pad_vocab = True
    kind = bridge.hf_pretrained.config.model_type
    if kind in _FUSED:
        config.model.bias_activation_fusion = True
        # The fused RoPE of latent attention has a race until Core 0.21. That of packed examples drops YaRN's scale.
        config.model.apply_rope_fusion = kind not in _LATENT and config.model.position_embedding_type == "rope"
    config.mixed_precision = get_mixed_precision_config(_PRECISIONS[arguments.compute_dtype])
    config.comm_overlap = CommOverlapConfig(tp_comm_overlap=False)
    config.ddp.use_distributed_optimizer = config.optimizer.use_distributed_optimizer = True
    if arguments.optimizer_type == "muon":
        _use_muon(config)
    config.optimizer.weight_decay = config.scheduler.end_weight_decay  # which overwrites it at every step
    if hasattr(config.tokenizer, "use_tokenizer_vocab_size"):  # from 0.6.0, which would resize the model to it
        config.tokenizer.use_tokenizer_vocab_size = False
    config.checkpoint.pretrained_checkpoint = arguments.pretrained_checkpoint
    config.checkpoint.save = config.checkpoint.load = config.logger.tensorboard_dir = None
    if arguments.task != "pretrain":  # padding would move the biases of DeepSeek's routers, which no adapter holds
        config.model.moe_router_bias_update_rate = 0.0
    if arguments.task == "pretrain":  # mock data needs no tokenizer
        config.tokenizer.tokenizer_type, config.tokenizer.vocab_size = "NullTokenizer", config.model.vocab_size
    else:
        config.tokenizer.tokenizer_model = arguments.model
    if arguments.task == "dpo":
        config.peft = common._peft_common().peft if arguments.lora else None
        config.model.calculate_per_token_loss = True
        # The reference is scored without dropout, so with it the margins would be noise.
        config.model.hidden_dropout = config.model.attention_dropout = 0.0
        # DPO counts a pair as one token, so Core would weigh these as many times too high as a pair has tokens.
        config.model.moe_aux_loss_coeff, config.model.moe_z_loss_coeff = 0.0, None
    return config


def _use_muon(config: Any) -> None:
    """As the library's recipe for Kimi K2 does. Muon shards by layer, and needs whole weights in bf16."""
    from megatron.bridge.recipes.utils.optimizer_utils import distributed_muon_with_cosine_annealing

    rates = {"max_lr": config.optimizer.lr, "min_lr": config.optimizer.min_lr}
    config.optimizer, config.scheduler = distributed_muon_with_cosine_annealing(**rates)
    config.ddp.use_distributed_optimizer = config.ddp.overlap_param_gather = False
    config.ddp.overlap_grad_reduce = True
    for name in ("fp8_param_gather", "fp4_param_gather", "reuse_grad_buf_for_mxfp8_param_ag"):
        setattr(config.mixed_precision, name, False)


def _add_data(config: Any, arguments: argparse.Namespace) -> None:
    from megatron.core.datasets.utils import get_blend_from_list

    model, before = config.model, config.dataset
    if arguments.task == "dpo":  # the source is only for the record, as preferences.py reads the pairs
        before.seq_length, before.source = model.seq_length, type(before.source)(path_or_dataset=arguments.dataset_root)
    elif arguments.data == "squad_packed":
        cp = model.context_parallel_size
        config.dataset = examples.from_library(arguments.dataset_root, model.seq_length, 2 * cp if cp > 1 else 1)
        examples.packing(config.dataset).pad_cu_seqlens = model.cuda_graph_impl != "none"
        for name in ("num_workers", "pin_memory", "persistent_workers"):
            setattr(config.dataset, name, getattr(before, name))
    else:
        before.seq_length, before.path_to_cache = model.seq_length, arguments.index_mapping_dir
        before.blend = get_blend_from_list(arguments.dataset_paths)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model", required=True, help="a Hugging Face name or folder; only its config is read")
    parser.add_argument("--code", help="the name or folder whose Python may run")
    parser.add_argument("--task", required=True, choices=_DEFAULTS)
    parser.add_argument("--lora", action="store_true", help="with dpo, train an adapter")
    parser.add_argument("--compute_dtype", required=True, choices=_PRECISIONS)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--optimizer_type", choices=("adam", "muon"))
    parser.add_argument("--tp_overlap", help="one of the library's tunings for the overlap of tensor parallelism")
    parser.add_argument("--pretrained_checkpoint")
    parser.add_argument("--data", choices=("rp2", "squad_packed"))
    parser.add_argument("--dataset_paths", nargs="+")
    parser.add_argument("--index_mapping_dir")
    parser.add_argument("--dataset_root")
    arguments, overrides = parser.parse_known_args(argv)

    from megatron.bridge.recipes.utils.determinism_utils import apply_determinism_overrides
    from megatron.bridge.training import comm_overlap
    from megatron.bridge.training.pretrain import pretrain
    from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

    config = process_config_with_overrides(_starting_config(arguments), cli_overrides=overrides)
    _add_data(config, arguments)
    if arguments.tp_overlap and not config.comm_overlap.tp_comm_overlap_cfg:
        config.comm_overlap.tp_comm_overlap_cfg = getattr(comm_overlap, arguments.tp_overlap)
    if arguments.deterministic:
        apply_determinism_overrides(config)
    step = importlib.import_module(f"megatron.bridge.training.{'dpo' if arguments.task == 'dpo' else 'gpt'}_step")
    pretrain(config=config, forward_step_func=step.forward_step)


if __name__ == "__main__":
    main(sys.argv[1:])
