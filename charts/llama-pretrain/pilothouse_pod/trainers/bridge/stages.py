"""The stages before a fine-tune: `stages.py import|data OUT_DIR FLAGS`, as engines/stage_commands.py writes them."""

import argparse
import os
import runpy
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pilothouse_pod.formats.exit_codes import refuse
from pilothouse_pod.trainers.bridge import architecture, squad


def _import(arguments: argparse.Namespace) -> int:
    import torch
    from megatron.bridge import AutoBridge

    def fields(source: str) -> dict[str, Any]:
        model = AutoBridge.from_hf_pretrained(source).to_megatron_provider(load_weights=False)
        return architecture.fields_of(model, "vocab_size")

    if arguments.like:  # before the weights are downloaded
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(arguments.like)
            ours = fields(folder)
        source, given = f"training.finetune.source={arguments.source}", arguments.given.split(",")
        for difference in architecture.differences(source, fields(arguments.source), ours, given):
            return refuse(difference)
    AutoBridge.import_ckpt(arguments.source, arguments.folder, torch_dtype=torch.bfloat16)
    return 0


def _pack(arguments: argparse.Namespace) -> int:
    """With the dataset settings that training will have, so that it finds the files and packs nothing again."""
    script = f"{arguments.scripts}/utils/datasets.py"
    if arguments.scripts and not os.path.isfile(script):
        return refuse(f"there is no {script}; check workload.image and training.entrypoint")

    from megatron.bridge.data.utils import get_dataset_provider
    from megatron.bridge.training.config import TokenizerConfig
    from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer

    os.makedirs(arguments.folder, exist_ok=True)
    if arguments.scripts:
        config = runpy.run_path(script)["create_squad_dataset_config"](
            dataset_root=arguments.folder, seq_length=arguments.length, packed=True, pad_seq_to_mult=arguments.padding
        )
        config.dataset_kwargs = {"pad_to_max_length": True}
    else:
        config = squad.from_library(arguments.folder, arguments.length, arguments.padding)
    squad.hold_out(config)
    tokenizer = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=arguments.tokenizer)
    get_dataset_provider(config)([0, 0, 0], config, tokenizer=build_tokenizer(tokenizer))
    return 0


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=("import", "data"))
    parser.add_argument("folder")
    parser.add_argument("--like", help="the config.json of the model that will train")
    parser.add_argument("--given", default="", help="the keys that the user overrides")
    for flag, kind in (("source", str), ("tokenizer", str), ("length", int), ("padding", int), ("scripts", str)):
        parser.add_argument(f"--{flag}", type=kind)
    arguments = parser.parse_args(argv)
    return _import(arguments) if arguments.stage == "import" else _pack(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
