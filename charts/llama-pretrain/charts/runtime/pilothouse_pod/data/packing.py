"""Packing examples into sequences, in the Parquet form that Megatron-Bridge trains from."""

import bisect
import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from pilothouse_pod.data.chat import EXAMPLE
from pilothouse_pod.data.job import Job
from pilothouse_pod.data.stream import Stream
from pilothouse_pod.records import prepared
from pilothouse_pod.records.data_order import IDLE, DataOrder
from pilothouse_pod.records.prepared import PACKED_RECORDS, PACKING, DataCounts, PreparedFile, packs_file
from pilothouse_pod.spec.engines import engine_of

SPLITS = ("training", "validation")
_WINDOW_TOKENS = 2**22  # the examples are read in windows of this size, and each is shuffled and packed on its own
_ROWS_PER_GROUP = 8  # the trainer reads a whole group for each row
_ORIGIN = ("file", "record", "example")  # the columns of PACKED_RECORDS. `file` counts the entries of files.json

Origins = set[tuple[str, int, int]]  # each a file's digest, a record and an example of it


def pack(job: Job, files: Sequence[PreparedFile], read: Origins) -> tuple[list[DataCounts], int]:
    """The counts of each split, and how many packs, at the end of training's, hold the examples in `read`."""
    digests, together = [file.digest for file in files], job.run.sequences_per_pack

    def was_read(window: Any) -> Any:
        origins = zip(*(window[name].to_pylist() for name in _ORIGIN), strict=True)
        return numpy.array([(digests[file], record, example) in read for file, record, example in origins], bool)

    with contextlib.ExitStack() as stack:
        packer = _Packer(job, stack)
        for window in _windows(_examples(job, files), together):
            held_out = window["held_out"].to_numpy()
            packer.add("training", window.filter(~(held_out | was_read(window)) if read else ~held_out))
            packer.add("validation", window.filter(held_out))
        unread = packer.counts["training"].packs
        for window in _windows(_examples(job, files), together) if read else ():
            packer.add("training", window.filter(was_read(window) & ~window["held_out"].to_numpy()))
    job.write(PACKING, json.dumps([packer.limits]).encode())
    return list(packer.counts.values()), packer.counts["training"].packs - unread


def examples_read(order: DataOrder, digests: set[str]) -> Origins:
    """Those that a checkpoint has been trained on. In a later epoch, and with no new file, those of that epoch."""
    stream, files = Stream(order), prepared.files_in(order.prepared)
    feeds = [each for each in zip(order.periods[-1].feeds, order.positions, strict=True) if each[0].source != IDLE]
    is_later_epoch = all(position >= stream.shuffle_of(feed).size for feed, position in feeds)
    only_this_epoch = is_later_epoch and digests <= {file.digest for file in files}
    packs = []
    for feed, position in feeds:
        shuffle = stream.shuffle_of(feed)
        count = position % shuffle.size if only_this_epoch else min(position, shuffle.size)
        packs += [each.first_token for each in shuffle.ranges(position - count if only_this_epoch else 0, count)]
    table = pyarrow.parquet.read_table(f"{order.prepared}/{PACKED_RECORDS}").take(pyarrow.array(packs, pyarrow.int64()))
    columns = (pyarrow.compute.list_flatten(table[name]).to_pylist() for name in _ORIGIN)
    return {(files[file].digest, record, example) for file, record, example in zip(*columns, strict=True)}


def fill(sizes: Sequence[int], order: Sequence[int], length: int) -> list[list[int]]:
    """Puts each example, longest first, into the fullest pack that has room. `order` decides between equals."""
    packs: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # each pack's free tokens and its index, sorted
    for example in sorted(order, key=lambda each: -sizes[each]):
        best = bisect.bisect_left(rooms, (sizes[example], 0))
        if best == len(rooms):
            rooms.append((length, len(packs)))
            packs.append([])
        room, index = rooms.pop(best)
        packs[index].append(example)
        bisect.insort(rooms, (room - sizes[example], index))
    return packs


def convert_for_trainer(job: Job) -> None:
    if not engine_of(job.run).packs_in_numpy:
        return
    for split in SPLITS:
        source = packs_file(str(job.folder), split, numpy=False)
        target = packs_file(str(job.folder), split, numpy=True)
        if os.path.exists(source) and not os.path.exists(target):
            with job.writing(Path(target).name) as path, path.open("wb") as file:
                numpy.save(file, pyarrow.parquet.read_table(source).to_pylist())


def _examples(job: Job, files: Sequence[PreparedFile]) -> Iterator[Any]:
    """Tables of the files' examples in order, with their origin."""
    part_of = functools.lru_cache(1)(
        lambda name: pyarrow.parquet.read_table(f"{job.folder}/{name}.parquet", schema=EXAMPLE)
    )
    for n, file in enumerate(files):
        for piece in file.pieces:
            extent = piece.training
            table = part_of(extent.part).slice(extent.first_document, extent.documents)
            numbers = pyarrow.compute.add(table["record"], extent.lines_before)
            table = table.set_column(EXAMPLE.get_field_index("record"), "record", numbers)
            yield table.append_column("file", pyarrow.array(numpy.full(len(table), n, numpy.int32)))


def _windows(tables: Iterator[Any], together: int) -> Iterator[Any]:
    """They end at the same examples however the files were divided, and never between the two of a pair."""
    window, size = [], 0
    for table in tables:
        while len(table):
            ends = size + numpy.cumsum(_lengths(table))
            count = int(numpy.searchsorted(ends, _WINDOW_TOKENS, "right")) + 1
            count += -count % together
            window.append(table.slice(0, count))
            table, size = table.slice(count), int(ends[:count][-1])
            if size > _WINDOW_TOKENS:
                yield pyarrow.concat_tables(window)
                window, size = [], 0
    if window:
        yield pyarrow.concat_tables(window)


def _lengths(examples: Any) -> Any:
    return pyarrow.compute.list_value_length(examples["input_ids"]).to_numpy()


class _Packer:
    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        self._job, self._stack, self._rng = job, stack, Random(job.run.seed or 0)
        self._writers: dict[str, Any] = {}
        self.counts = {split: DataCounts(name=split) for split in SPLITS}
        self.limits = {"max_samples_per_bin": 1, "dataset_max_seqlen": 0, "min_packed_seqlen": job.run.sequence_length}

    def add(self, split: str, examples: Any) -> None:
        if not len(examples):
            return
        sizes, order = _lengths(examples) - 1, list(range(len(examples)))  # an example's last token is only a label
        if self._job.run.task == "dpo":  # the trainer makes a sequence of each of the two
            packs = [order[first : first + 2] for first in order[::2]]
        else:
            self._rng.shuffle(order)
            packs = fill(sizes.tolist(), order, self._job.run.sequence_length)
        self._rng.shuffle(packs)
        examples = examples.take(list(itertools.chain(*packs))).combine_chunks()
        firsts = numpy.cumsum([0, *map(len, packs)])  # each pack's first example
        starts = numpy.concatenate([[0], numpy.cumsum(_lengths(examples))])  # each example's first token

        def lists(edges: Any, values: Any) -> Any:
            return pyarrow.ListArray.from_arrays(edges.astype(numpy.int32), values)

        row = {name: lists(starts[firsts], examples[name].chunk(0).flatten()) for name in ("input_ids", "loss_mask")}
        within = starts[:-1] - numpy.repeat(starts[firsts[:-1]], numpy.diff(firsts))
        row["seq_start_id"] = lists(firsts, within.astype(numpy.int32))
        self._write(Path(packs_file("", split)).name, row, _ROWS_PER_GROUP)
        if split == "training":
            self._write(PACKED_RECORDS, {name: lists(firsts, examples[name].chunk(0)) for name in _ORIGIN})

        counts, limits = self.counts[split], self.limits
        counts.packs += len(packs)
        counts.records += int((examples["example"].to_numpy() == 0).sum())
        counts.tokens += int(sizes.sum())
        counts.answer_tokens += row["loss_mask"].flatten().true_count
        limits["max_samples_per_bin"] = max(limits["max_samples_per_bin"], *map(len, packs))
        limits["dataset_max_seqlen"] = max(limits["dataset_max_seqlen"], int(sizes.max()))
        limits["min_packed_seqlen"] = min(limits["min_packed_seqlen"], int(numpy.diff(starts[firsts] - firsts).min()))

    def _write(self, name: str, columns: dict[str, Any], rows_per_group: int | None = None) -> None:
        table = pyarrow.table(columns)
        if name not in self._writers:
            path = self._stack.enter_context(self._job.writing(name))
            self._writers[name] = self._stack.enter_context(pyarrow.parquet.ParquetWriter(path, table.schema))
        self._writers[name].write_table(table, rows_per_group)
