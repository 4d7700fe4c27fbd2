"""A Hugging Face model's folder. As a program, `hf_folder.py SOURCE FOLDER [--code]` copies a tokenizer into one."""

import json
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pilothouse_pod.trainers.hub_fetch import SMALL_FILES

SHARD_BYTES = 5 * 10**9
_TOKENIZER_FILES = (
    *("tokenizer*.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.*", "generation_config.json"),
)


def folder_of(source: str, *more: str) -> Path:
    """A folder as it is, or a repository's small files and those that match `more`."""
    if source.startswith("/"):
        return Path(source)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(source, allow_patterns=[*SMALL_FILES, *more], ignore_patterns=["*/*"]))


def write_model(folder: Path, config: dict[str, Any], weights: Iterable[tuple[str, Any]]) -> None:
    """A shard at a time. The libraries' own writers take all the weights at once, which doubles a model in memory."""
    from safetensors.torch import save_file

    shards: list[list[str]] = []
    pending: dict[str, Any] = {}
    size = total = 0
    dtype = ""

    def flush() -> None:
        save_file(pending, folder / f"shard-{len(shards)}", metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in weights:
        if pending and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        pending[name] = tensor.detach().cpu().contiguous().clone()  # a view would share its storage with another
        size, total = size + tensor.nbytes, total + tensor.nbytes
        dtype = dtype or str(tensor.dtype).removeprefix("torch.")
    flush()
    count = len(shards)
    names = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    for n, name in enumerate(names):
        (folder / f"shard-{n}").rename(folder / name)
    if count > 1:
        places = {weight: name for name, shard in zip(names, shards, strict=True) for weight in shard}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})
    # The source may have been quantised, and these weights are not. Its code is here only if it was trusted.
    stale = {"quantization_config", "_name_or_path", *["auto_map"] * (not any(folder.glob("*.py")))}
    plain = {key: value for key, value in config.items() if key not in stale}
    write_json(folder / "config.json", plain | dict.fromkeys({"torch_dtype", *{"dtype"} & plain.keys()}, dtype))


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def copy_tokenizer(source: str, folder: Path, *, code: bool) -> None:
    """The files as they are. Loading and saving them would give a form that older releases of transformers reject."""
    if source.endswith(".model"):
        shutil.copyfile(source, folder / "tokenizer.model")
        return
    found = folder_of(source)
    for pattern in (*_TOKENIZER_FILES, *["*.py"] * code):
        for path in found.glob(pattern):
            shutil.copyfile(path, folder / path.name)


if __name__ == "__main__":
    copy_tokenizer(sys.argv[1], Path(sys.argv[2]), code="--code" in sys.argv)
