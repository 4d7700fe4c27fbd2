"""Dividing files into parts, and making the parts on all of a pod's cores."""

import json
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from pilothouse_pod.data.files import File, Piece, Source
from pilothouse_pod.data.job import Job, T, cores
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.records.prepared import PartRecord, PreparedPiece

PART_BYTES = 2**28  # of input: the most that a restart loses for each worker, up to 2 TiB in all
SMALLEST_BYTES = 2**22
_FEWEST_PARTS, _MOST_PARTS = 64, 8192  # of a source, where those two sizes allow
MOST_FOR_MEGATRON = 512  # in all, since each is an argument of the trainer's command and a dataset of its blend
WORKERS_FROM_BYTES = 2**21  # less is done before they have started


class Part(NamedTuple):
    name: str
    source: int
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return sum(piece.end - piece.start for piece in self.pieces)


class Drafted(NamedTuple):
    """A part whose files are written, and not yet in their place."""

    pieces: list[PreparedPiece]
    endings: tuple[str, ...]
    samples: tuple[tuple[str, list[int]], ...] = ()  # texts and their ids


class Writer(Protocol):
    """It is pickled for each worker process."""

    @property
    def needs_own_process(self) -> bool: ...

    def __call__(self, job: Job, part: Part) -> Any: ...


def parts_of(sources: Sequence[Source], *, smallest: int = 0) -> list[Part]:
    """They depend on the files' sizes alone."""
    return [part for index, source in enumerate(sources) for part in _named(index, source, _size_in(source, smallest))]


def lasting_parts(sources: Sequence[Source]) -> list[Part]:
    """A file that comes or goes leaves the other parts as they were, unless its source's size passes a power of two.

    So a small file's digest decides whether a part ends with it.
    """
    parts = []
    for index, source in enumerate(sources):
        size = 2 ** int(math.log2(_size_in(source)))
        groups: list[list[Piece]] = [[]]
        for file in source.files:
            if file.size >= size:
                groups += [*divide([file], round(file.size / size)), []]
            else:
                groups[-1].append(Piece(file, 0, file.size))
                groups += [[]] if int(file.digest, 16) % size < file.size else []
        parts += [Part(f"part-{index}-{n:05}", index, pieces) for n, pieces in enumerate(filter(None, groups))]
    return parts


def _size_in(source: Source, smallest: int = 0) -> float:
    total = sum(file.size for file in source.files)
    return max(smallest or SMALLEST_BYTES, min(PART_BYTES, total / _FEWEST_PARTS), total / _MOST_PARTS)


def parts_for_megatron(sources: Sequence[Source], pods: int) -> list[Part]:
    """Its order depends on the parts, so these must stay as they are."""
    total = sum(file.size for source in sources for file in source.files)
    size = max(min(PART_BYTES, total / pods), total / MOST_FOR_MEGATRON, 1)
    return [part for index, source in enumerate(sources) for part in _named(index, source, size)]


def _named(index: int, source: Source, size: float) -> list[Part]:
    count = round(sum(file.size for file in source.files) / size) or 1
    return [Part(f"part-{index}-{n:05}", index, pieces) for n, pieces in enumerate(divide(source.files, count))]


def divide(files: Sequence[File], count: int) -> list[list[Piece]]:
    """Divides the files into at most `count` parts of about equal size. Only plain JSON and Parquet are cut."""
    size = -(-sum(file.size for file in files) // count) or 1
    parts: dict[int, list[Piece]] = {}
    before = 0
    for file in files:
        cuts = [0]
        if not file.codec and file.kind in ("json", "parquet"):
            cuts += range(size - before % size, file.size, size)
        for start, end in zip(cuts, [*cuts[1:], file.size], strict=True):
            index = min((before + start) // size, count - 1)
            parts.setdefault(index, []).append(Piece(file, start, end))
        before += file.size
    joined: list[list[Piece]] = []
    for pieces in parts.values():
        # Megatron holds out one share of every part's documents, and a tiny part would force that share up for all.
        if joined and sum(piece.end - piece.start for piece in pieces) < size / 4:
            joined[-1] += pieces
        else:
            joined.append(pieces)
    return joined


def make(
    job: Job, parts: Sequence[Part], writer: Writer, *, check: Callable[[Drafted], None] = lambda _: None
) -> dict[str, tuple[PreparedPiece, ...]]:
    """The pieces of each part that this pod made or found."""

    def made(part: Part, write: Callable[[Job, Part], Drafted]) -> tuple[PreparedPiece, ...]:
        record, began = job.folder / f"{part.name}.json", time.monotonic()
        if record.exists():
            return jsonform.load(PartRecord, json.loads(record.read_bytes())).pieces
        drafted = write(job, part)
        check(drafted)
        for ending in drafted.endings:
            job.publish(part.name + ending)
        job.write(record.name, jsonform.dump(PartRecord(pieces=tuple(drafted.pieces))))
        records = counted(sum(piece.counts.records for piece in drafted.pieces), "record")
        tokens = counted(sum(piece.counts.tokens for piece in drafted.pieces), "token")
        say(f"{part.name}: {records} and {tokens} in {time.monotonic() - began:.0f} s")
        return tuple(drafted.pieces)

    return share_out(job, parts, writer, made)


def share_out(job: Job, parts: Sequence[Part], writer: Writer, do: Callable[[Part, Any], T]) -> dict[str, T]:
    """Calls `do` with each of this pod's parts, and a function that runs `writer` in a worker.

    Pod 0 goes on to the other pods' parts, so `do` must first look whether one is finished.
    """
    mine = job.own_first(parts) if job.index == 0 else job.shares(parts)[0]
    is_large = sum(part.size for part in mine) >= WORKERS_FROM_BYTES
    count = max(1, min(len(mine), cores())) if is_large else 1
    # The tokenizers library reads this when it starts its threads.
    os.environ["RAYON_NUM_THREADS"] = str(-(-cores() // count))
    with _workers(writer, count) as write, ThreadPoolExecutor(count) as threads:
        found = (threads.map if count > 1 else map)(do, mine, [write] * len(mine))
        return dict(zip((part.name for part in mine), found, strict=True))


_writer: Any = None  # in a worker


def _keep(writer: Writer) -> None:
    global _writer
    _writer = writer


def _write(job: Job, part: Part) -> Any:
    return _writer(job, part)


@contextmanager
def _workers(writer: Writer, count: int) -> Iterator[Callable[[Job, Part], Any]]:
    if count == 1 and not writer.needs_own_process:
        yield writer
        return
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _keep, (writer,)) as pool:
        yield lambda job, part: pool.submit(_write, job, part).result()
