"""The export stage: a NeMo checkpoint becomes a Hugging Face model or a PEFT adapter, by NeMo's own exporters."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pilothouse_pod.engines.nemo2.trust import remote_code
from pilothouse_pod.records.exit_codes import ConfigError, refuse


def read_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--checkpoint", required=True, type=Path)
    parser.add_argument("--output", required=True, type=Path, help="a folder that holds the tokenizer already")
    parser.add_argument("--base", default="", help="the NeMo checkpoint that training began from")
    parser.add_argument("--source", default="", help="the Hugging Face model that an adapter belongs to")
    parser.add_argument("--merge", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser.parse_args(argv)


def adapter_base(arguments: argparse.Namespace) -> str:
    """An adapter's base weights; empty for a whole model. Refuses what cannot be exported, before NeMo is loaded."""
    checkpoint = arguments.checkpoint
    if not (checkpoint / "context/io.json").is_file() or not (checkpoint / "weights").is_dir():
        raise ConfigError(f"{checkpoint} is not a NeMo checkpoint, which holds the folders context and weights")
    record = checkpoint / "weights/adapter_metadata.json"
    if not record.is_file():
        return ""
    recorded = str(json.loads(record.read_text())["model_ckpt_path"])
    found = next(filter(os.path.isdir, (recorded, arguments.base)), "")  # the run's folder may have moved since
    if arguments.merge and not found:
        raise ConfigError(f"{checkpoint} is an adapter for {recorded}, which is gone; import those weights again")
    return found or recorded


def _export(arguments: argparse.Namespace, base: str) -> None:
    from pilothouse_pod.engines.nemo2 import exporting

    output = arguments.output
    if base and not arguments.merge:
        exporting.convert(arguments.checkpoint, "hf-peft", output)
        _update_json(output / "adapter_config.json", base_model_name_or_path=arguments.source, task_type="CAUSAL_LM")
        (output / "README.md").unlink(missing_ok=True)  # a blank model card, which names the wrong base
        return
    if base:
        merged = output / "merged"  # too large for the pod's own disk
        exporting.merge(arguments.checkpoint, base, merged)
        exporting.convert(merged, "hf", output)
        shutil.rmtree(merged)
    else:
        exporting.convert(arguments.checkpoint, "hf", output)
    if arguments.base and Path(arguments.base, "context").is_dir():
        _update_json(output / "config.json", **exporting.inherit(Path(arguments.base), output))


def _update_json(file: Path, **fields: Any) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | fields, indent=2, sort_keys=True) + "\n")


def main(argv: Sequence[str]) -> int:
    arguments = read_arguments(argv)
    try:
        base = adapter_base(arguments)
        # NeMo saves a tokenizer too, which must not replace the one with the chat template that the data was made with.
        tokenizer_files = {file: file.read_bytes() for file in arguments.output.iterdir() if file.is_file()}
        with remote_code(allowed=arguments.trust_remote_code):
            _export(arguments, base)
    except ConfigError as error:
        return refuse(str(error))
    for file, content in tokenizer_files.items():
        file.write_bytes(content)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
