"""A Megatron .bin/.idx pair: its size, and its index. The format is Megatron Core's indexed_dataset.py.

Megatron Core's builder is not used, as importing it needs Python 3.12 and, in NVIDIA's images, Transformer Engine.
"""

import array
import itertools
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

HEADER = struct.Struct("<9sQBQQ")  # the magic bytes, the version, the tokens' type, and the lengths of the tables
MAGIC = b"MMIDIDX\x00\x00"
TOKEN_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 8, 7: 4, 8: 2}


class CutShortError(ValueError):
    pass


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
    with open(f"{prefix}.idx", "rb", buffering=0) as index:
        magic, _, kind, documents, groups = HEADER.unpack(index.read(HEADER.size).ljust(HEADER.size, b"\0"))
        if magic != MAGIC or kind not in TOKEN_BYTES:
            raise ValueError(f"{prefix}.idx is not a Megatron index")
        size, width = os.path.getsize(f"{prefix}.bin"), TOKEN_BYTES[kind]
        if not (documents and size >= width):
            raise ValueError(f"{prefix}.bin holds no tokens")
        # After the header come each document's length, each one's offset, and where each group of them begins.
        offsets = HEADER.size + 4 * documents
        _check_size(f"{prefix}.idx", os.fstat(index.fileno()).st_size, offsets + 8 * (documents + groups))
        (last_length,) = struct.unpack("<i", os.pread(index.fileno(), 4, offsets - 4))
        (last_offset,) = struct.unpack("<q", os.pread(index.fileno(), 8, offsets + 8 * (documents - 1)))
    _check_size(f"{prefix}.bin", size, last_offset + last_length * width)
    return Corpus(documents, size // width, width)


def _check_size(path: str, size: int, needed: int) -> None:
    if size < needed:
        raise CutShortError(f"{path} is cut short: it has {size:,} of its {needed:,} bytes")


def index_of(lengths: "array.array[int]", token_bytes: int) -> bytes:
    """For documents of these lengths, in tokens of uint16 or int32."""
    count = len(lengths)
    offsets = itertools.accumulate((length * token_bytes for length in lengths), initial=0)
    header = HEADER.pack(MAGIC, 1, {2: 8, 4: 4}[token_bytes], count, count + 1)
    tables = (lengths, array.array("q", itertools.islice(offsets, count)), array.array("q", range(count + 1)))
    return header + b"".join(table.tobytes() for table in tables)
