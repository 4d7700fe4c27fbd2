"""Tokenising conversations or preference pairs into examples, a part at a time. packing.py makes sequences of them."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet
import xxhash

from pilothouse_pod.data import records
from pilothouse_pod.data.answers import Encoded, MarkedText, Masker
from pilothouse_pod.data.conversations import FIELDS, conversation_of, fields_of
from pilothouse_pod.data.job import Job
from pilothouse_pod.data.pairs import pair_of
from pilothouse_pod.data.parts import Drafted, Part
from pilothouse_pod.engines.stage_commands import padding
from pilothouse_pod.records.data_order import Extent
from pilothouse_pod.records.prepared import DataCounts, HeldOut, PreparedPiece

VERSION = 4  # raise it when the same records give other examples, so that they are tokenised again
SMALLEST_PART_BYTES = 2**20
_BATCH = 256
EXAMPLE = pyarrow.schema(
    {
        "input_ids": pyarrow.list_(pyarrow.int32()),
        "loss_mask": pyarrow.list_(pyarrow.bool_()),  # of each token's label
        "record": pyarrow.int64(),  # its number in its piece
        "example": pyarrow.int32(),  # above 0 for the later examples of a record that is split by turn, or rejected
        "held_out": pyarrow.bool_(),
    }
)


def draw_of(messages: list[dict[str, Any]]) -> int:
    """Of what is said, so that copies in another form or with other fields have the same."""
    said = [(each["role"], each["content"].strip()) for each in messages]
    return xxhash.xxh3_64_intdigest(json.dumps(said).encode())


class _Marked(NamedTuple):
    draw: int
    texts: list[MarkedText]
    note: str  # what is left out of the record, or why all of it is


@dataclass(frozen=True)
class PartWriter:
    tokenizer: Any
    held_out: HeldOut
    needs_own_process = False

    @functools.cached_property
    def _masker(self) -> Masker:
        return Masker(self.tokenizer)

    def __call__(self, job: Job, part: Part) -> Drafted:
        pieces, rows = [], 0
        with pyarrow.parquet.ParquetWriter(job.draft(f"{part.name}.parquet"), EXAMPLE) as file:
            for piece in part.pieces:
                counts, first = DataCounts(name=part.name), rows
                reader = records.Reader(piece, functools.partial(job.count_bad_record, counts), FIELDS)
                examples = self._examples(job, reader, counts)
                while batch := list(itertools.islice(examples, 4 * _BATCH)):
                    file.write_table(pyarrow.Table.from_pylist(batch, EXAMPLE))
                    rows += len(batch)
                extent = Extent(part=part.name, first_document=first, documents=rows - first)
                pieces.append(PreparedPiece(counts=counts, lines=reader.lines, training=extent))
        return Drafted(pieces, (".parquet",))

    def _examples(self, job: Job, reader: records.Reader, counts: DataCounts) -> Iterator[dict[str, Any]]:
        length, multiple = job.run.sequence_length, padding(job.run)
        mark, fit = (self._mark_pair, _whole_pair) if job.run.task == "dpo" else (self._mark, _turns_that_fit)
        for number, (draw, _, note), whole in self._encoded(reader, mark):
            kept, notes = fit(whole, length) if whole or not note else ([], [])
            for reason in filter(None, (note, *notes)):
                counts.lose(reason, reader.where(number))
            counts.records += bool(kept)
            for n, (tokens, spans) in enumerate(kept):
                tokens += [self.tokenizer.eos_token_id] * (-(len(tokens) - 1) % multiple)
                scored = [False] * (len(tokens) + 1)
                for first, end in spans:
                    scored[first:end] = [True] * (end - first)
                counts.tokens += len(tokens) - 1
                origin = {"record": number, "example": n, "held_out": self.held_out.takes(draw)}
                yield {"input_ids": tokens, "loss_mask": scored[1:]} | origin

    def _mark(self, record: Any) -> _Marked:
        conversation = conversation_of(record)
        is_pair = conversation.answers and {"chosen", "rejected"} <= fields_of(record).keys()
        note = "read without the rejected answer, which only training.task=dpo learns from" if is_pair else ""
        return _Marked(draw_of(conversation.messages), self._masker.mark(conversation), note)

    def _mark_pair(self, record: Any) -> _Marked:
        """Pairs are held out by their prompt, which often has several."""
        pair = pair_of(record)
        sides, note = [self._masker.mark(side) for side in (pair.chosen, pair.rejected)], ""
        if not all(sides):
            note = "left out for having no answer"
        elif sides[0] == sides[1]:
            note = "left out as chosen and rejected are the same"
        elif max(map(len, sides)) > 1:
            note = "left out as the answers have several turns, and the chat template rewrites earlier ones"
        return _Marked(draw_of(pair.prompt), [] if note else sides[0] + sides[1], note)

    def _encoded(
        self, reader: records.Reader, mark: Callable[[Any], _Marked]
    ) -> Iterator[tuple[int, _Marked, list[Encoded]]]:
        """Each valid record with its number, and its texts as tokens."""
        found = reader.records(mark)
        while batch := list(itertools.islice(found, _BATCH)):
            encoded = iter(self._masker.encode([text for _, marked in batch for text in marked.texts]))
            for number, marked in batch:
                yield number, marked, [next(encoded) for _ in marked.texts]


def _turns_that_fit(whole: list[Encoded], length: int) -> tuple[list[Encoded], list[str]]:
    """The examples of a conversation, and what it has lost."""
    shortened = [_turns_within(each, length) for each in whole]
    kept, notes = [part for part in shortened if part.spans], []
    if not kept:
        return [], [f"left out for having no {f'answer within {length} tokens' if whole else 'answer'}"]
    if sum(len(part.spans) for part in kept) < sum(len(part.spans) for part in whole):
        notes.append(f"cut to the turns within {length} tokens")
    if len(kept) > 1:
        notes.append("split by turn, as the chat template rewrites earlier ones")
    return kept, notes


def _whole_pair(sides: list[Encoded], length: int) -> tuple[list[Encoded], list[str]]:
    """The preference was between whole answers, so neither is cut."""
    if any(_turns_within(side, length).spans != side.spans for side in sides):
        return [], [f"left out as an answer does not end within {length} tokens"]
    return sides, []


def _turns_within(whole: Encoded, length: int) -> Encoded:
    """Keeps the answers that fit whole, since one that is cut off would teach the model never to stop."""
    spans = [(first, end) for first, end in whole.spans if 1 < end <= length + 1]
    return Encoded(whole.tokens[: spans[-1][1] if spans else 0], spans)
