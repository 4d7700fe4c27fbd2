"""The size of a Megatron .bin/.idx pair, from the index's header. The format is Megatron Core's indexed_dataset.py."""

import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass

_HEADER = struct.Struct("<9sQBQ")  # a mark, the version, the tokens' type and the number of documents
_MARK = b"MMIDIDX\x00\x00"
_TOKEN_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 8, 7: 4, 8: 2}


@dataclass(frozen=True)
class Corpus:
    documents: int
    tokens: int


def prefixes(blend: Iterable[str]) -> list[str]:
    """A blend's paths, without its weights."""
    return [word for word in blend if word.startswith("/")]


def read_corpus(prefix: str) -> Corpus:
    """Raises OSError, or ValueError if the files hold no Megatron data."""
    with open(f"{prefix}.idx", "rb") as index:
        mark, _, kind, documents = _HEADER.unpack(index.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if mark != _MARK or kind not in _TOKEN_BYTES:
        raise ValueError(f"{prefix}.idx is not a Megatron index")
    tokens = os.path.getsize(f"{prefix}.bin") // _TOKEN_BYTES[kind]
    if not (documents and tokens):
        raise ValueError(f"{prefix}.bin holds no tokens")
    return Corpus(documents, tokens)
