"""The stages before a fine-tune: `stages.py import|data OUT_DIR FLAGS`, as engines/stage_commands.py writes them."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence


def _import(arguments: argparse.Namespace) -> None:
    import torch
    from megatron.bridge import AutoBridge

    AutoBridge.import_ckpt(arguments.source, arguments.folder, torch_dtype=torch.bfloat16)


def _pack(arguments: argparse.Namespace, datasets_script: str) -> None:
    """With run_script.py's own dataset settings, so that training finds the files and packs nothing again."""
    from megatron.bridge.data.utils import get_dataset_provider
    from megatron.bridge.training.config import TokenizerConfig
    from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer

    os.makedirs(arguments.folder, exist_ok=True)
    config = runpy.run_path(datasets_script)["create_squad_dataset_config"](
        dataset_root=arguments.folder, seq_length=arguments.length, packed=True, pad_seq_to_mult=arguments.padding
    )
    config.dataset_kwargs = {"pad_to_max_length": True}
    # By default every core gets a worker, and together they overflow /dev/shm. v0.6.0 renamed the field.
    (getattr(config, "offline_packing_specs", None) or config.packed_sequence_specs).num_tokenizer_workers = 1
    tokenizer = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=arguments.tokenizer)
    get_dataset_provider(config)([0, 0, 0], config, tokenizer=build_tokenizer(tokenizer))


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=("import", "data"))
    parser.add_argument("folder")
    for flag, kind in (("source", str), ("tokenizer", str), ("length", int), ("padding", int), ("scripts", str)):
        parser.add_argument(f"--{flag}", type=kind)
    arguments = parser.parse_args(argv)
    script = f"{arguments.scripts}/utils/datasets.py"
    if arguments.stage == "import":
        _import(arguments)
    elif os.path.isfile(script):
        _pack(arguments, script)
    else:
        print(f"pilothouse: invalid configuration: there is no {script}; check workload.image and training.entrypoint")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
