"""A Megatron .bin/.idx pair: its size, and its index. The format is Megatron Core's indexed_dataset.py.

Its own builder is not used, as importing Megatron Core needs Python 3.12 and, in NVIDIA's images, Transformer Engine.
"""

import array
import itertools
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

_HEADER = struct.Struct("<9sQBQ")  # a mark, the version, the tokens' type and the number of documents
_MARK = b"MMIDIDX\x00\x00"
_TOKEN_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 8, 7: 4, 8: 2}


@dataclass(frozen=True)
class Corpus:
    documents: int
    tokens: int
    token_bytes: int = field(default=0, compare=False)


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
    return Corpus(documents, tokens, _TOKEN_BYTES[kind])


def index_of(lengths: "array.array[int]", token_bytes: int) -> bytes:
    """For documents of these lengths, in tokens of uint16 or int32."""
    count = len(lengths)
    offsets = itertools.accumulate((length * token_bytes for length in lengths), initial=0)
    header = _HEADER.pack(_MARK, 1, {2: 8, 4: 4}[token_bytes], count) + struct.pack("<Q", count + 1)
    tables = (lengths, array.array("q", itertools.islice(offsets, count)), array.array("q", range(count + 1)))
    return header + b"".join(table.tobytes() for table in tables)
