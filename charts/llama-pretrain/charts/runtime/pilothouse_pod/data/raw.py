"""Tokenising text into Megatron's .bin and .idx pairs, a part at a time."""

import array
import functools
import itertools
import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy

from pilothouse_pod.data import records
from pilothouse_pod.data.files import Piece, Source, divide
from pilothouse_pod.data.job import Job
from pilothouse_pod.records import corpus, jsonform
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.records.prepared import DataCounts

PART_BYTES = 2**28  # of input: the most that a restart loses for each worker
MAX_PARTS = 512  # in all, since each is a word of the trainer's command and a dataset of its blend
_BATCH_CHARACTERS = 2**20
_THREADS_PER_WORKER = 8  # one Python process cannot feed many more


class Part(NamedTuple):
    name: str
    source: int
    pieces: list[Piece]


def parts_of(sources: list[Source], pods: int) -> list[Part]:
    total = sum(file.size for source in sources for file in source.files)
    size = max(min(PART_BYTES, total / pods), total / MAX_PARTS, 1)
    return [
        Part(f"part-{s}-{n:05}", s, pieces)
        for s, source in enumerate(sources)
        for n, pieces in enumerate(divide(source.files, round(sum(file.size for file in source.files) / size) or 1))
    ]


def tokenise(job: Job, tokenizer: Any, separator: int, cores: int = 0) -> list[DataCounts]:
    parts = parts_of(job.sources, job.pods)
    mine = parts[job.index :: job.pods]
    if not job.index:  # which then makes whatever the others have not yet, and so need not wait for any of them
        mine += [part for n, part in enumerate(parts) if n % job.pods][::-1]
    cores = cores or _cores()
    workers = max(1, min(len(mine), cores // _THREADS_PER_WORKER))
    os.environ["RAYON_NUM_THREADS"] = str(-(-cores // workers))
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    make = functools.partial(_make, job, backend, separator)
    if workers == 1:
        return sorted(map(make, mine), key=lambda tally: tally.name)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return sorted(pool.map(make, mine), key=lambda tally: tally.name)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1  # macOS has none


def _make(job: Job, backend: Any, end: int, part: Part) -> DataCounts:
    if (record := job.folder / f"{part.name}.json").exists():
        return jsonform.load(DataCounts, json.loads(record.read_bytes()))
    tally, lengths, began = DataCounts(name=part.name, source=part.source), array.array("i"), time.monotonic()
    kind = numpy.dtype("<u2" if backend.get_vocab_size() < 2**16 else "<i4")
    with job.writing(f"{part.name}.bin") as path, path.open("wb") as tokens:
        for encodings in _encoded(backend, _batches(job, part, tally)):
            documents = [ids if ids[-1:] == [end] else [*ids, end] for ids in (each.ids for each in encodings)]
            lengths.extend(map(len, documents))
            tokens.write(numpy.fromiter(itertools.chain.from_iterable(documents), kind).data)
    job.write(f"{part.name}.idx", corpus.index_of(lengths, kind.itemsize))
    tally.records, tally.tokens = len(lengths), sum(lengths)
    job.write(record.name, jsonform.dump(tally))
    size = f"{counted(tally.records, 'record')} and {counted(tally.tokens, 'token')}"
    say(f"{part.name}: {size} in {time.monotonic() - began:.0f} s")
    return tally


def _batches(job: Job, part: Part, tally: DataCounts) -> Iterator[list[str]]:
    field, batch, size = job.run.data.text_field, list[str](), 0
    text_of, bad = functools.partial(records.text_of, field=field), functools.partial(job.bad, tally)
    most = _BATCH_CHARACTERS * int(os.environ["RAYON_NUM_THREADS"]) // 2
    for piece in part.pieces:
        for number, text in records.read(piece, text_of, bad, [field]):
            if not text or text.isspace():
                tally.lose("left out as empty", records.where(piece, number))
                continue
            batch.append(text)
            if (size := size + len(text)) > most:
                yield batch
                batch, size = [], 0
    yield batch


def _encoded(backend: Any, batches: Iterator[list[str]]) -> Iterator[list[Any]]:
    """The tokenizer's threads work on one batch while Python writes the last and reads the next."""
    with ThreadPoolExecutor(1) as thread:
        futures = (thread.submit(backend.encode_batch_fast, batch) for batch in batches)
        previous = next(futures)
        for future in futures:
            yield previous.result()
            previous = future
        yield previous.result()
