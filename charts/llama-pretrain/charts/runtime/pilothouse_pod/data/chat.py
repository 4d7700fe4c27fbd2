"""Packing conversations into sequences, in the Parquet form that Megatron-Bridge trains from."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy
import pyarrow
import pyarrow.parquet

from pilothouse_pod.data import records
from pilothouse_pod.data.conversations import FIELDS, conversation_of
from pilothouse_pod.data.files import Piece
from pilothouse_pod.data.job import Job
from pilothouse_pod.data.masks import Encoded, Marked, Masker
from pilothouse_pod.engines.stage_commands import padding
from pilothouse_pod.records.prepared import PACKING, DataCounts, packs_file
from pilothouse_pod.spec.engines import engine_of

VERSION = 2  # raise it when the same records give other examples, so that they are packed again
SPLITS = ("training", "validation")
_WINDOW_TOKENS = 2**22  # examples are packed with others from a stretch of this size
_BATCH = 256
_ROWS_PER_GROUP = 8  # the trainer reads a whole group for each row
_NUMBERS = pyarrow.list_(pyarrow.int32())
_SCHEMA = pyarrow.schema({"input_ids": _NUMBERS, "loss_mask": pyarrow.list_(pyarrow.bool_()), "seq_start_id": _NUMBERS})


class Example(NamedTuple):
    tokens: list[int]
    scored: list[bool]
    opens_record: bool = True  # a record that is split by turn gives several


def pack(job: Job, tokenizer: Any) -> list[DataCounts]:
    run, tallies = job.run, [DataCounts(name=split) for split in SPLITS]
    order, below = Random(run.seed or 0), None
    limits = {"max_samples_per_bin": 1, "dataset_max_seqlen": 0, "min_packed_seqlen": run.sequence_length}
    with contextlib.ExitStack() as stack:

        @functools.cache
        def writer(split: str) -> Any:
            path = stack.enter_context(job.writing(Path(packs_file("", split)).name))
            return stack.enter_context(pyarrow.parquet.ParquetWriter(path, _SCHEMA))

        for window in _windows(_examples(job, tokenizer, tallies[0])):
            below = _threshold(window, run.data.held_out) if below is None else below
            for tally, held_out in zip(tallies, (False, True), strict=True):
                examples = [example for draw, example in window if (draw < below) == held_out]
                order.shuffle(examples)
                packs = fill(examples, run.sequence_length)
                order.shuffle(packs)
                _count(tally, limits, packs)
                if packs:
                    table = pyarrow.Table.from_pylist([_row(each) for each in packs], _SCHEMA)
                    writer(tally.name).write_table(table, _ROWS_PER_GROUP)
    job.write(PACKING, json.dumps([limits]).encode())
    return tallies


def fill(examples: Sequence[Example], length: int) -> list[list[Example]]:
    """Longest first, each into the fullest pack with room. An example's last token is only a label, and takes none."""
    packs: list[list[Example]] = []
    rooms: list[tuple[int, int]] = []
    for example in sorted(examples, key=lambda each: -len(each.tokens)):
        size = len(example.tokens) - 1
        if (best := bisect.bisect_left(rooms, (size, 0))) == len(rooms):
            rooms.append((length, len(packs)))
            packs.append([])
        room, index = rooms.pop(best)
        packs[index].append(example)
        bisect.insort(rooms, (room - size, index))
    return packs


def convert_for_trainer(job: Job) -> None:
    for split in SPLITS if engine_of(job.run).packs_in_numpy else ():
        source, target = (packs_file(str(job.folder), split, numpy=each) for each in (False, True))
        if os.path.exists(source) and not os.path.exists(target):
            with job.writing(Path(target).name) as path, path.open("wb") as file:
                numpy.save(file, pyarrow.parquet.read_table(source).to_pylist())


def _examples(job: Job, tokenizer: Any, tally: DataCounts) -> Iterator[tuple[float, Example]]:
    """Each with a draw from 0 to 1 that its record decides, so that copies are held out or trained on together."""
    length, multiple = job.run.sequence_length, padding(job.run)
    for where, whole in _encoded(job, Masker(tokenizer), tally):
        kept = [part for part in (_turns_within(each, length) for each in whole) if part.spans]
        if not kept:
            tally.lose(f"left out for having no {f'answer within {length} tokens' if whole else 'answer'}", where)
            continue
        if sum(len(part.spans) for part in kept) < sum(len(part.spans) for part in whole):
            tally.lose(f"cut to the turns within {length} tokens", where)
        if len(kept) > 1:
            tally.lose("split by turn, as the chat template rewrites earlier ones", where)
        digest = hashlib.sha256(str([part.tokens for part in kept]).encode()).digest()
        for n, (tokens, spans) in enumerate(kept):
            tokens += [tokenizer.eos_token_id] * (-(len(tokens) - 1) % multiple)
            scored = [False] * len(tokens)
            for first, end in spans:
                scored[first:end] = [True] * (end - first)
            yield int.from_bytes(digest[:6], "big") / 2**48, Example(tokens, scored, opens_record=n == 0)


def _encoded(job: Job, masker: Masker, tally: DataCounts) -> Iterator[tuple[str, list[Encoded]]]:
    """Each sound record's place, and its texts."""

    def mark(record: Any) -> list[Marked]:
        return masker.mark(conversation_of(record))

    for file in dict.fromkeys(file for source in job.sources for file in source.files):
        piece = Piece(file, 0, file.size)
        found = records.read(piece, mark, functools.partial(job.bad, tally), FIELDS)
        while batch := list(itertools.islice(found, _BATCH)):
            encoded = iter(masker.encode([text for _, texts in batch for text in texts]))
            for number, texts in batch:
                yield records.where(piece, number), [next(encoded) for _ in texts]


def _turns_within(whole: Encoded, length: int) -> Encoded:
    """An answer that was cut would teach the model to go on for ever. The last token is only a label."""
    spans = [(first, end) for first, end in whole.spans if 1 < end <= length + 1]
    return Encoded(whole.tokens[: spans[-1][1] if spans else 0], spans)


def _windows(examples: Iterator[tuple[float, Example]]) -> Iterator[list[tuple[float, Example]]]:
    window, size = [], 0
    for drawn in examples:
        window.append(drawn)
        if (size := size + len(drawn[1].tokens)) > _WINDOW_TOKENS:
            yield window
            window, size = [], 0
    yield window


def _threshold(first: list[tuple[float, Example]], share: float) -> float:
    """Data that fits in one window gives that very share, and at least one example. More comes close by chance."""
    if sum(len(example.tokens) for _, example in first) > _WINDOW_TOKENS:
        return share
    distinct = sorted({draw for draw, _ in first})
    return distinct[max(1, round(share * len(distinct)))] if share and len(distinct) > 2 else 0


def _row(examples: list[Example]) -> dict[str, Any]:
    return {
        "input_ids": [token for example in examples for token in example.tokens],
        "loss_mask": [each for example in examples for each in (*example.scored[1:], False)],  # by the next token
        "seq_start_id": [0, *itertools.accumulate(len(example.tokens) for example in examples[:-1])],
    }


def _count(tally: DataCounts, limits: dict[str, int], packs: list[list[Example]]) -> None:
    for examples in packs:
        sizes = [len(example.tokens) - 1 for example in examples]
        tally.packs += 1
        tally.records += sum(example.opens_record for example in examples)
        tally.tokens += sum(sizes)
        tally.answer_tokens += sum(sum(example.scored[1:]) for example in examples)
        limits["max_samples_per_bin"] = max(limits["max_samples_per_bin"], len(sizes))
        limits["dataset_max_seqlen"] = max(limits["dataset_max_seqlen"], *sizes)
        limits["min_packed_seqlen"] = min(limits["min_packed_seqlen"], sum(sizes))
