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
from pilothouse_pod.engines.nemo2.words import ConfigError
from pilothouse_pod.records.exit_codes import refuse


def read_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--checkpoint", required=True, type=Path)
    parser.add_argument("--output", required=True, type=Path, help="a folder that holds the tokenizer already")
    parser.add_argument("--base", default="", help="the NeMo checkpoint that training began from")
    parser.add_argument("--source", default="", help="the Hugging Face model that an adapter belongs to")
    parser.add_argument("--merge", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser.parse_args(argv)


def adapted_weights(arguments: argparse.Namespace) -> str:
    """Empty unless the checkpoint is an adapter. Refuses what cannot be exported, before NeMo is loaded."""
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


def _export(arguments: argparse.Namespace, adapted: str) -> None:
    from pilothouse_pod.engines.nemo2 import exporting

    output = arguments.output
    if adapted and not arguments.merge:
        exporting.convert(arguments.checkpoint, "hf-peft", output)
        _amend(output / "adapter_config.json", base_model_name_or_path=arguments.source, task_type="CAUSAL_LM")
        (output / "README.md").unlink(missing_ok=True)  # an empty form, which names the wrong base
        return
    if adapted:
        merged = output / "merged"  # too large for the pod's own disk
        exporting.merge(arguments.checkpoint, adapted, merged)
        exporting.convert(merged, "hf", output)
        shutil.rmtree(merged)
    else:
        exporting.convert(arguments.checkpoint, "hf", output)
    if arguments.base and Path(arguments.base, "context").is_dir():
        _amend(output / "config.json", **exporting.inherit(Path(arguments.base), output))


def _amend(file: Path, **fields: Any) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | fields, indent=2, sort_keys=True) + "\n")


def main(argv: Sequence[str]) -> int:
    arguments = read_arguments(argv)
    try:
        adapted = adapted_weights(arguments)
        # NeMo saves a tokenizer too, which must not replace the one with the chat template that the data was made with.
        given = {file: file.read_bytes() for file in arguments.output.iterdir() if file.is_file()}
        with remote_code(allowed=arguments.trust_remote_code):
            _export(arguments, adapted)
    except ConfigError as error:
        return refuse(str(error))
    for file, content in given.items():
        file.write_bytes(content)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
