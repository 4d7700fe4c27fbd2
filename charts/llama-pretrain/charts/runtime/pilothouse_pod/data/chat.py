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
from pilothouse_pod.data.answers import Encoded, MarkedText, Masker
from pilothouse_pod.data.conversations import FIELDS, conversation_of
from pilothouse_pod.data.files import Piece
from pilothouse_pod.data.job import Job
from pilothouse_pod.engines.stage_commands import padding
from pilothouse_pod.records.prepared import PACKING, DataCounts, packs_file
from pilothouse_pod.spec.engines import engine_of

VERSION = 2  # raise it when the same records give other examples, so that they are packed again
SPLITS = ("training", "validation")
_WINDOW_TOKENS = 2**22  # the data is read in windows of this size, and each is shuffled and packed on its own
_BATCH = 256
_ROWS_PER_GROUP = 8  # the trainer reads a whole group for each row
_NUMBERS = pyarrow.list_(pyarrow.int32())
_SCHEMA = pyarrow.schema({"input_ids": _NUMBERS, "loss_mask": pyarrow.list_(pyarrow.bool_()), "seq_start_id": _NUMBERS})


class Example(NamedTuple):
    tokens: list[int]
    scored: list[bool]
    opens_record: bool = True  # false for the later examples of a record that is split by turn


def pack(job: Job, tokenizer: Any) -> list[DataCounts]:
    run = job.run
    split_counts = [DataCounts(name=split) for split in SPLITS]
    rng = Random(run.seed or 0)
    threshold = None  # an example whose draw is below this is held out
    limits = {"max_samples_per_bin": 1, "dataset_max_seqlen": 0, "min_packed_seqlen": run.sequence_length}
    with contextlib.ExitStack() as stack:

        @functools.cache
        def writer(split: str) -> Any:
            path = stack.enter_context(job.writing(Path(packs_file("", split)).name))
            return stack.enter_context(pyarrow.parquet.ParquetWriter(path, _SCHEMA))

        for window in _windows(_examples(job, tokenizer, split_counts[0])):
            if threshold is None:
                threshold = _held_out_threshold(window, run.data.held_out)
            for counts, held_out in zip(split_counts, (False, True), strict=True):
                examples = [example for draw, example in window if (draw < threshold) == held_out]
                rng.shuffle(examples)
                packs = fill(examples, run.sequence_length)
                rng.shuffle(packs)
                _count(counts, limits, packs)
                if packs:
                    table = pyarrow.Table.from_pylist([_row(each) for each in packs], _SCHEMA)
                    writer(counts.name).write_table(table, _ROWS_PER_GROUP)
    job.write(PACKING, json.dumps([limits]).encode())
    return split_counts


def fill(examples: Sequence[Example], length: int) -> list[list[Example]]:
    """Puts each example, longest first, into the fullest pack that has room. Its last token is only a label."""
    packs: list[list[Example]] = []
    rooms: list[tuple[int, int]] = []  # each pack's free tokens and its index, sorted
    for example in sorted(examples, key=lambda each: -len(each.tokens)):
        size = len(example.tokens) - 1
        best = bisect.bisect_left(rooms, (size, 0))
        if best == len(rooms):
            rooms.append((length, len(packs)))
            packs.append([])
        room, index = rooms.pop(best)
        packs[index].append(example)
        bisect.insort(rooms, (room - size, index))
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


def _examples(job: Job, tokenizer: Any, counts: DataCounts) -> Iterator[tuple[float, Example]]:
    """Each example with a draw from 0 to 1. That is a hash of its record, so duplicates land in the same split."""
    length, multiple = job.run.sequence_length, padding(job.run)
    for where, whole in _encoded(job, Masker(tokenizer), counts):
        shortened = [_turns_within(each, length) for each in whole]
        kept = [part for part in shortened if part.spans]
        if not kept:
            missing = f"answer within {length} tokens" if whole else "answer"
            counts.lose(f"left out for having no {missing}", where)
            continue
        if sum(len(part.spans) for part in kept) < sum(len(part.spans) for part in whole):
            counts.lose(f"cut to the turns within {length} tokens", where)
        if len(kept) > 1:
            counts.lose("split by turn, as the chat template rewrites earlier ones", where)
        digest = hashlib.sha256(str([part.tokens for part in kept]).encode()).digest()
        for n, (tokens, spans) in enumerate(kept):
            tokens += [tokenizer.eos_token_id] * (-(len(tokens) - 1) % multiple)
            scored = [False] * len(tokens)
            for first, end in spans:
                scored[first:end] = [True] * (end - first)
            yield int.from_bytes(digest[:6], "big") / 2**48, Example(tokens, scored, opens_record=n == 0)


def _encoded(job: Job, masker: Masker, counts: DataCounts) -> Iterator[tuple[str, list[Encoded]]]:
    """Each valid record's place in its file, and its tokenised texts."""

    def mark(record: Any) -> list[MarkedText]:
        return masker.mark(conversation_of(record))

    for file in dict.fromkeys(file for source in job.sources for file in source.files):
        piece = Piece(file, 0, file.size)
        found = records.read(piece, mark, functools.partial(job.count_bad_record, counts), FIELDS)
        while batch := list(itertools.islice(found, _BATCH)):
            encoded = iter(masker.encode([text for _, texts in batch for text in texts]))
            for number, texts in batch:
                yield records.where(piece, number), [next(encoded) for _ in texts]


def _turns_within(whole: Encoded, length: int) -> Encoded:
    """Keeps the answers that fit whole, since one that is cut off would teach the model never to stop."""
    spans = [(first, end) for first, end in whole.spans if 1 < end <= length + 1]
    return Encoded(whole.tokens[: spans[-1][1] if spans else 0], spans)


def _windows(examples: Iterator[tuple[float, Example]]) -> Iterator[list[tuple[float, Example]]]:
    window, size = [], 0
    for drawn in examples:
        window.append(drawn)
        size += len(drawn[1].tokens)
        if size > _WINDOW_TOKENS:
            yield window
            window, size = [], 0
    yield window


def _held_out_threshold(first_window: list[tuple[float, Example]], share: float) -> float:
    """Data that fits in one window holds out `share`, and at least one example. More data comes close by chance."""
    if sum(len(example.tokens) for _, example in first_window) > _WINDOW_TOKENS:
        return share
    distinct = sorted({draw for draw, _ in first_window})
    if not share or len(distinct) <= 2:
        return 0
    return distinct[max(1, round(share * len(distinct)))]


def _row(examples: list[Example]) -> dict[str, Any]:
    return {
        "input_ids": [token for example in examples for token in example.tokens],
        "loss_mask": [each for example in examples for each in (*example.scored[1:], False)],  # of each label
        "seq_start_id": [0, *itertools.accumulate(len(example.tokens) for example in examples[:-1])],
    }


def _count(counts: DataCounts, limits: dict[str, int], packs: list[list[Example]]) -> None:
    for examples in packs:
        sizes = [len(example.tokens) - 1 for example in examples]
        counts.packs += 1
        counts.records += sum(example.opens_record for example in examples)
        counts.tokens += sum(sizes)
        counts.answer_tokens += sum(sum(example.scored[1:]) for example in examples)
        limits["max_samples_per_bin"] = max(limits["max_samples_per_bin"], len(sizes))
        limits["dataset_max_seqlen"] = max(limits["dataset_max_seqlen"], *sizes)
        limits["min_packed_seqlen"] = min(limits["min_packed_seqlen"], sum(sizes))
