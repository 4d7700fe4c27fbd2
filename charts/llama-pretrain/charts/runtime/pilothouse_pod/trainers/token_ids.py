"""The token ids of an export: above all, those at which it stops."""

import json
from pathlib import Path
from typing import Any

from pilothouse_pod.formats.export_record import TokenIds
from pilothouse_pod.trainers.data.separator import separator_of
from pilothouse_pod.trainers.data.template import Template


def token_ids(tokenizer: Any, folder: Path, *, read: str | None, separator: str, base: Path | None) -> TokenIds:
    """`read` is what training read: chat, documents, or else plain pairs. `base` is the model under an adapter.

    The config's own ids may be another tokenizer's, so only those in this one's `folder` are trusted.
    """
    taught = [tokenizer.eos_token_id]
    if read == "chat" and tokenizer.chat_template:
        taught = tokenizer.convert_tokens_to_ids(list(Template(tokenizer).stops))
    elif read == "documents":
        taught = [separator_of(tokenizer, separator)]
    beside = _settings_in(folder)
    stops = [each for each in (*taught, tokenizer.eos_token_id, *_stops_in(beside)) if each is not None]
    return TokenIds(
        stops=tuple(dict.fromkeys(stops)),
        bos=beside.get("bos_token_id") if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
        pad=beside.get("pad_token_id") if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        base_stops=not base or taught[0] in _stops_in(_settings_in(base)),
    )


def _settings_in(folder: Path) -> dict[str, Any]:
    """Those that transformers generates with."""
    files = (folder / name for name in ("generation_config.json", "config.json"))
    return next((json.loads(file.read_text("utf-8-sig")) for file in files if file.is_file()), {})


def _stops_in(settings: dict[str, Any]) -> list[int | None]:
    stops = settings.get("eos_token_id")
    return stops if isinstance(stops, list) else [stops]
