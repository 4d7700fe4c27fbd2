"""Finds and writes Hugging Face model folders. As a program, it copies a tokenizer into one and finds its token ids."""

import argparse
import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pilothouse_pod.data.files import DataError
from pilothouse_pod.data.template import ChatTemplate, separator_of
from pilothouse_pod.engines.hub_fetch import SMALL_FILES
from pilothouse_pod.engines.tensor_files import write_tensors
from pilothouse_pod.records.exit_codes import refuse
from pilothouse_pod.records.export_record import TOKEN_IDS, TokenIds
from pilothouse_pod.records.jsonform import dump

_TOKENIZER_FILES = (
    *("tokenizer*.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.*", "generation_config.json"),
)


def folder_of(source: str, *more: str) -> Path:
    """The local folder of `source`. Of a Hub repository it downloads the small files, and those that match `more`."""
    if source.startswith("/"):
        return Path(source)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(source, allow_patterns=[*SMALL_FILES, *more], ignore_patterns=["*/*"]))


def write_model(
    folder: Path, config: dict[str, Any], outline: Sequence[tuple[str, Any]], weights: Iterable[tuple[str, Any]]
) -> None:
    """`outline` has the shapes and types of the `weights`, which are written as they come."""
    write_tensors(folder, outline, weights)
    dtype = str(outline[0][1].dtype).removeprefix("torch.")
    stale = {"quantization_config", "_name_or_path"}  # the source may have been quantised, and these weights are not
    if not any(folder.glob("*.py")):  # its code was copied only if it was trusted
        stale.add("auto_map")
    written = {key: value for key, value in config.items() if key not in stale}
    written["torch_dtype"] = dtype
    if "dtype" in written:
        written["dtype"] = dtype
    write_json(folder / "config.json", written)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("source", help="a Hugging Face name or folder, or a SentencePiece file")
    parser.add_argument("draft", type=Path)
    parser.add_argument("--taught", choices=("chat", "documents"), help="what training read; otherwise plain pairs")
    parser.add_argument("--separator", default="")
    parser.add_argument("--base", help="the Hugging Face model of an adapter")
    parser.add_argument("--code", action="store_true", help="the tokenizer's own Python may run")
    arguments = parser.parse_args(argv)
    if arguments.source.endswith(".model"):
        shutil.copyfile(arguments.source, arguments.draft / "tokenizer.model")
        return 0

    from transformers import AutoTokenizer

    # Copied, because loading and saving them would give a form that older releases of transformers reject.
    folder = folder_of(arguments.source)
    patterns = (*_TOKENIZER_FILES, "*.py") if arguments.code else _TOKENIZER_FILES
    for pattern in patterns:
        for path in folder.glob(pattern):
            shutil.copyfile(path, arguments.draft / path.name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=arguments.code)
    except Exception as error:  # the tokenizers library raises a bare Exception
        why = f"{' '.join(str(error).split()):.200}"
        return refuse(f"{arguments.source} holds no tokenizer ({why}); correct training.data.tokenizer")
    base = folder_of(arguments.base) if arguments.base else None
    try:
        ids = token_ids(tokenizer, folder, trained_on=arguments.taught, separator=arguments.separator, base=base)
    except DataError as error:
        return refuse(str(error))
    (arguments.draft / TOKEN_IDS).write_bytes(dump(ids))
    return 0


def token_ids(tokenizer: Any, folder: Path, *, trained_on: str | None, separator: str, base: Path | None) -> TokenIds:
    """`trained_on` is chat, documents, or None for plain pairs. `base` is the model under an adapter.

    The config's own ids may be another tokenizer's, so only those in this one's `folder` are trusted.
    """
    learnt = [tokenizer.eos_token_id]
    if trained_on == "chat" and tokenizer.chat_template:
        learnt = tokenizer.convert_tokens_to_ids(list(ChatTemplate(tokenizer).stops))
    elif trained_on == "documents":
        learnt = [separator_of(tokenizer, separator)]
    settings = _settings_in(folder)
    stops = [each for each in (*learnt, tokenizer.eos_token_id, *_stops_in(settings)) if each is not None]
    return TokenIds(
        stops=tuple(dict.fromkeys(stops)),
        bos=settings.get("bos_token_id") if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
        pad=settings.get("pad_token_id") if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        base_stops=not base or learnt[0] in _stops_in(_settings_in(base)),
    )


def _settings_in(folder: Path) -> dict[str, Any]:
    """The settings that transformers generates with."""
    for name in ("generation_config.json", "config.json"):
        if (folder / name).is_file():
            settings: dict[str, Any] = json.loads((folder / name).read_text("utf-8-sig"))
            return settings
    return {}


def _stops_in(settings: dict[str, Any]) -> list[int | None]:
    stops = settings.get("eos_token_id")
    return stops if isinstance(stops, list) else [stops]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
