"""The warnings of NVRx's straggler detection, as Megatron-Bridge's training/nvrx_straggler.py prints them on rank 0."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_WARNING = re.compile(rb"STRAGGLER DETECTION WARNING: Some GPUs (have worse relative )?performance[^\n]*")
_RANK = re.compile(rb"StragglerId\(rank=(\d{1,9}), node='([\w.-]{1,253})'\)")


class Stragglers(NamedTuple):
    against: str
    ranks: tuple[tuple[int, str], ...]  # each with its host


def stragglers_in(chunk: bytes) -> Iterator[Stragglers]:
    for warning in _WARNING.finditer(chunk):
        if ranks := sorted((int(rank), host.decode()) for rank, host in _RANK.findall(warning[0])):
            yield Stragglers("the fastest" if warning[1] else "they were", tuple(ranks))
