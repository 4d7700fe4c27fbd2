"""A later phase or a branch may change the tokenizer's template and special tokens, and no other token."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pilothouse_pod.data.files import DataError
from pilothouse_pod.data.lineage import is_descendant
from pilothouse_pod.engines.hf_folder import folder_of
from pilothouse_pod.engines.stage_commands import other_tokenizers, tokenizer
from pilothouse_pod.records.prepared import TOKENIZER, Prepared
from pilothouse_pod.spec.run import Run


class Vocabulary(NamedTuple):
    name: str
    tokens: dict[int, str]
    added: set[int]


def check(run: Run, own_json: str, earlier: Sequence[Prepared]) -> None:
    """Against the other phases' too, so that the first phase's data stage finds the last one's mistake."""
    phase, others = run.phase, set(other_tokenizers(run))
    if not (others or is_descendant(run)):
        return
    own = _parsed(tokenizer(run), own_json)
    for n, (name, other) in enumerate(zip(phase.names, phase.tokenizers, strict=False)):
        if other in others and (theirs := _read(f"{other}, of the phase {name},", folder_of(other))):
            _compare(*((own, theirs) if n > phase.names.index(phase.name) else (theirs, own)))
    for made in earlier[:1] if is_descendant(run) else ():
        if theirs := _read(f"the data in {made.folder}", Path(made.folder)):
            _compare(theirs, own)


def _compare(old: Vocabulary, new: Vocabulary) -> None:
    """The new one may add tokens, and rename those that were added, such as reserved ones."""
    in_new = set(new.tokens.values())
    for number in sorted(old.tokens.keys() | new.tokens.keys()):
        was, now = old.tokens.get(number), new.tokens.get(number)
        is_free = was is None or (number in old.added and was not in in_new)
        if was != now and not (is_free and (now is None or number in new.added)):
            raise DataError(
                f"{new.name} has another vocabulary than {old.name.rstrip(',')}: id {number} is {now!r:.40} and was "
                f"{was!r:.40}; give training.data.tokenizer a copy with only the template or special tokens changed"
            )


def _read(name: str, folder: Path) -> Vocabulary | None:
    """The data stage that loads a tokenizer says what is wrong with its files."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return _parsed(name, (folder / TOKENIZER).read_bytes())
    return None


def _parsed(name: str, text: str | bytes) -> Vocabulary:
    content = json.loads(text)
    listed = content["model"]["vocab"]
    ids = {token: n for n, (token, _) in enumerate(listed)} if isinstance(listed, list) else listed  # a unigram model
    added = {each["id"]: each["content"] for each in content.get("added_tokens") or ()}
    return Vocabulary(name, {number: token for token, number in ids.items()} | added, set(added))
