"""Takes run_script.py's place: the library's defaults for the task, a model's Hugging Face config, and overrides."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from pilothouse_pod.trainers.bridge import squad
from pilothouse_pod.trainers.bridge.model import open_bridge, provider_of

_DEFAULTS = {"pretrain": "_pretrain_common", "sft": "_sft_common", "lora": "_peft_common"}
_PRECISIONS = {
    "bf16": "bf16_mixed",
    "fp8_cs": "bf16_with_fp8_current_scaling_mixed",
    "fp8_mx": "bf16_with_mxfp8_mixed",
    "fp8_sc": "bf16_with_fp8_subchannel_scaling_mixed",
    "nvfp4": "bf16_with_nvfp4_mixed",
}


def _starting_config(arguments: argparse.Namespace) -> Any:
    from megatron.bridge.recipes import common
    from megatron.bridge.training.comm_overlap import CommOverlapConfig
    from megatron.bridge.training.mixed_precision import get_mixed_precision_config

    config = getattr(common, _DEFAULTS[arguments.task])()
    config.model = provider_of(open_bridge(arguments.model, arguments.code))
    config.model.should_pad_vocab, config.model.cross_entropy_fusion_impl = True, "te"
    config.mixed_precision = get_mixed_precision_config(_PRECISIONS[arguments.compute_dtype])
    config.comm_overlap = CommOverlapConfig(tp_comm_overlap=False)
    config.ddp.use_distributed_optimizer = config.optimizer.use_distributed_optimizer = True
    config.checkpoint.save = config.checkpoint.load = config.logger.tensorboard_dir = None
    if arguments.task == "lora":  # DeepSeek's routers would move their biases, which no adapter holds
        config.model.moe_router_bias_update_rate = 0.0
    if arguments.task == "pretrain":  # mock data needs no tokenizer
        config.tokenizer.tokenizer_type, config.tokenizer.vocab_size = "NullTokenizer", config.model.vocab_size
    else:
        config.tokenizer.tokenizer_model = arguments.model
    return config


def _add_data(config: Any, arguments: argparse.Namespace) -> None:
    from megatron.core.datasets.utils import get_blend_from_list

    model, before = config.model, config.dataset
    if arguments.data == "squad_packed":
        cp = model.context_parallel_size
        config.dataset = squad.from_library(arguments.dataset_root, model.seq_length, 2 * cp if cp > 1 else 1)
        squad.packing(config.dataset).pad_cu_seqlens = model.cuda_graph_impl != "none"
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
    parser.add_argument("--compute_dtype", required=True, choices=_PRECISIONS)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--data", choices=("rp2", "squad_packed"))
    parser.add_argument("--dataset_paths", nargs="+")
    parser.add_argument("--index_mapping_dir")
    parser.add_argument("--dataset_root")
    arguments, overrides = parser.parse_known_args(argv)

    from megatron.bridge.recipes.utils.determinism_utils import apply_determinism_overrides
    from megatron.bridge.training.gpt_step import forward_step
    from megatron.bridge.training.pretrain import pretrain
    from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

    config = process_config_with_overrides(_starting_config(arguments), cli_overrides=overrides)
    _add_data(config, arguments)
    if arguments.deterministic:
        apply_determinism_overrides(config)
    pretrain(config=config, forward_step_func=forward_step)


if __name__ == "__main__":
    main(sys.argv[1:])
