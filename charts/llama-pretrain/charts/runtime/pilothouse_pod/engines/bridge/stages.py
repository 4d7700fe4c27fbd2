"""The stages around training: `stages.py import|data|export OUT_DIR FLAGS`, as command.py writes them."""

import argparse
import os
import runpy
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pilothouse_pod.engines.bridge import examples, saved
from pilothouse_pod.engines.bridge.importing import import_weights
from pilothouse_pod.engines.bridge.model import open_bridge, provider_of
from pilothouse_pod.records.exit_codes import refuse
from pilothouse_pod.spec.model_config import multimodal_weights


def _import(arguments: argparse.Namespace) -> int:
    def fields(source: str) -> dict[str, Any]:
        bridge = open_bridge(source, arguments.code)
        if getattr(bridge.hf_pretrained.config, "text_config", None):
            sys.exit(refuse(multimodal_weights(f"{source} is a multimodal model")))
        return saved.fields_of(provider_of(bridge), "vocab_size")

    theirs = fields(arguments.source)
    if arguments.like:  # before the weights are downloaded
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(arguments.like)
            ours = fields(folder)
        source, given = arguments.source, arguments.given.split(",")
        for difference in saved.differences(source, theirs, ours, given):
            return refuse(difference)
    import_weights(arguments.source, arguments.folder, arguments.code, fsdp=arguments.fsdp)
    return 0


def _export(arguments: argparse.Namespace) -> int:
    from pilothouse_pod.engines.bridge.export import export

    given = {name: getattr(arguments, name) for name in ("model", "base", "merge", "code")}
    export([arguments.checkpoint, *arguments.also], Path(arguments.folder), name=arguments.source, **given)
    return 0


def _pack(arguments: argparse.Namespace) -> int:
    """Packs SQuAD with the dataset settings that training will have, so that training does not pack it again."""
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
        config = examples.from_library(arguments.folder, arguments.length, arguments.padding)
    examples.hold_out(config)
    tokenizer = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=arguments.tokenizer)
    tokenizer.trust_remote_code = arguments.code is not None
    get_dataset_provider(config)([0, 0, 0], config, tokenizer=build_tokenizer(tokenizer))
    return 0


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=("import", "data", "export"))
    parser.add_argument("folder")
    parser.add_argument("--like", help="the config.json of the model that will train")
    parser.add_argument("--given", default="", help="the keys that the user overrides")
    parser.add_argument("--code", help="the name or folder whose Python may run")
    parser.add_argument("--also", action="append", default=[], help="a checkpoint to average with")
    parser.add_argument("--merge", action="store_true")
    parser.add_argument("--fsdp", action="store_true", help="import in the format that FSDP loads")
    parser.add_argument("--length", type=int)
    parser.add_argument("--padding", type=int)
    for flag in ("--source", "--tokenizer", "--scripts", "--checkpoint", "--model", "--base"):
        parser.add_argument(flag)
    arguments = parser.parse_args(argv)
    return {"import": _import, "data": _pack, "export": _export}[arguments.stage](arguments)


if __name__ == "__main__":
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # each weight gets new memory, and small pages are slow to fill
    sys.exit(main(sys.argv[1:]))
