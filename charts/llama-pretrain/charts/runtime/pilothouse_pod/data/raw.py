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
MAX_PARTS = 512  # in all, since each is an argument of the trainer's command and a dataset of its blend
_BATCH_CHARACTERS = 2**20
_THREADS_PER_WORKER = 8  # one Python process cannot feed many more


class Part(NamedTuple):
    name: str
    source: int
    pieces: list[Piece]


def parts_of(sources: list[Source], pods: int) -> list[Part]:
    total = sum(file.size for source in sources for file in source.files)
    size = max(min(PART_BYTES, total / pods), total / MAX_PARTS, 1)
    parts = []
    for index, source in enumerate(sources):
        count = round(sum(file.size for file in source.files) / size) or 1
        for n, pieces in enumerate(divide(source.files, count)):
            parts.append(Part(f"part-{index}-{n:05}", index, pieces))
    return parts


def tokenise(job: Job, tokenizer: Any, separator: int, cores: int = 0) -> list[DataCounts]:
    parts = parts_of(job.sources, job.pods)
    mine = parts[job.index :: job.pods]
    if job.index == 0:  # it goes on to any part that the others have not finished, so it never waits for them
        mine += [part for n, part in enumerate(parts) if n % job.pods][::-1]
    cores = cores or _cores()
    workers = max(1, min(len(mine), cores // _THREADS_PER_WORKER))
    os.environ["RAYON_NUM_THREADS"] = str(-(-cores // workers))
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    write_part = functools.partial(_write_part, job, backend, separator)
    if workers == 1:
        return sorted(map(write_part, mine), key=lambda counts: counts.name)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return sorted(pool.map(write_part, mine), key=lambda counts: counts.name)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1  # macOS has none


def _write_part(job: Job, backend: Any, separator: int, part: Part) -> DataCounts:
    """Writes a part's .bin, .idx and, last, its counts. `separator` ends each document."""
    record = job.folder / f"{part.name}.json"
    if record.exists():
        return jsonform.load(DataCounts, json.loads(record.read_bytes()))
    counts = DataCounts(name=part.name, source=part.source)
    lengths = array.array("i")
    began = time.monotonic()
    dtype = numpy.dtype("<u2" if backend.get_vocab_size() < 2**16 else "<i4")
    with job.writing(f"{part.name}.bin") as path, path.open("wb") as tokens:
        for encodings in _encoded(backend, _batches(job, part, counts)):
            documents = [encoding.ids for encoding in encodings]
            for ids in documents:
                if ids[-1:] != [separator]:
                    ids.append(separator)
            lengths.extend(map(len, documents))
            tokens.write(numpy.fromiter(itertools.chain.from_iterable(documents), dtype).data)
    job.write(f"{part.name}.idx", corpus.index_of(lengths, dtype.itemsize))
    counts.records, counts.tokens = len(lengths), sum(lengths)
    job.write(record.name, jsonform.dump(counts))
    size = f"{counted(counts.records, 'record')} and {counted(counts.tokens, 'token')}"
    say(f"{part.name}: {size} in {time.monotonic() - began:.0f} s")
    return counts


def _batches(job: Job, part: Part, counts: DataCounts) -> Iterator[list[str]]:
    field = job.run.data.text_field
    text_of = functools.partial(records.text_of, field=field)
    bad = functools.partial(job.count_bad_record, counts)
    most = _BATCH_CHARACTERS * int(os.environ["RAYON_NUM_THREADS"]) // 2
    batch: list[str] = []
    size = 0
    for piece in part.pieces:
        for number, text in records.read(piece, text_of, bad, [field]):
            if not text or text.isspace():
                counts.lose("left out as empty", records.where(piece, number))
                continue
            batch.append(text)
            size += len(text)
            if size > most:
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
