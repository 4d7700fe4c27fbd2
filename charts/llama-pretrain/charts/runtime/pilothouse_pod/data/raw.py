"""Tokenising text into Megatron's .bin and .idx pairs, a part at a time.

A part has its files' documents in their order, and after them those that are held out. Its .records file has each
document's number in its piece.
"""

import array
import functools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy
import xxhash

from pilothouse_pod.data import fast_tokenizer, parts, records
from pilothouse_pod.data.files import Piece
from pilothouse_pod.data.job import Job
from pilothouse_pod.data.parts import Drafted, Part
from pilothouse_pod.records import corpus
from pilothouse_pod.records.data_order import Extent
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.records.prepared import DataCounts, HeldOut, PreparedPiece

VERSION = 2  # raise it when the same records give other documents, so that they are tokenised again
_BATCH_CHARACTERS = 2**19  # for each of the tokenizer's threads
_SAMPLE_CHARACTERS = 2000
_AWKWARD = (
    " a  b\t\n\n c \r\n",
    "It's 1234567.89; I'LL pay",
    "naïve e\u0301 ﬁ Ⅳ\u00a0\u2028",
    "港の灯 مرحبا 👩\u200d💻",
)

Batch = list[tuple[int, str]]  # each record's number and text


class OtherIds(Exception):
    """The fast tokenizer does not do as the model's own."""


def draw_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def tokenise(
    job: Job, todo: Sequence[Part], tokenizer: Any, separator: int, held_out: HeldOut
) -> dict[str, tuple[PreparedPiece, ...]]:
    backend = tokenizer.backend_tokenizer
    writer = PartWriter(
        tokenizer=backend.to_str(),
        separator=separator,
        held_out=held_out,
        token_bytes=2 if backend.get_vocab_size() < 2**16 else 4,
    )

    def compare(drafted: Drafted) -> None:
        for text, ids in drafted.samples:
            if backend.encode(text).ids != ids:
                raise OtherIds(f"it gives other ids for {text[:60]!r}")

    with tempfile.TemporaryDirectory() as scratch:
        is_large = sum(part.size for part in todo) >= fast_tokenizer.WORTH_IT_BYTES
        if library := is_large and fast_tokenizer.unpack(job.run, scratch):
            say(f"tokenising with tokenizers {fast_tokenizer.VERSION}")
            try:
                return parts.make(job, todo, replace(writer, library=library), check=compare)
            except (OtherIds, BrokenProcessPool) as error:
                say(f"warning: the model's own, slower tokenizer takes over from the fast one: {error}")
    return parts.make(job, todo, writer)


@functools.lru_cache(1)
def _encoder(tokenizer: str, library: str) -> Any:
    """A function from texts to an array of ids for each."""
    if not library:
        from tokenizers import Tokenizer

        slow = Tokenizer.from_str(tokenizer)
        return lambda texts: [numpy.array(each.ids, numpy.int64) for each in slow.encode_batch_fast(texts)]
    sys.path.insert(0, library)

    @functools.cache
    def compiled() -> Any:
        import tokenizers

        tokenizers.set_max_threads(int(os.environ["RAYON_NUM_THREADS"]))
        return tokenizers.Tokenizer.from_str(tokenizer).compile()

    def encode(texts: list[str]) -> list[Any]:
        try:
            return [numpy.from_dlpack(each.ids_dlpack) for each in compiled().encode_batch(texts)]
        except BaseException as error:  # a panic of its Rust is no Exception
            raise OtherIds(f"it failed ({error!s:.200})") from None

    return encode


@dataclass(frozen=True, kw_only=True)
class PartWriter:
    tokenizer: str  # its JSON
    separator: int
    held_out: HeldOut
    token_bytes: int
    library: str = ""  # the folder of the fast tokenizer

    @property
    def needs_own_process(self) -> bool:
        return bool(self.library)

    def __call__(self, job: Job, part: Part) -> Drafted:
        encode = _encoder(self.tokenizer, self.library)
        pieces, held = [], []
        with job.draft(f"{part.name}.bin").open("wb") as file:
            tokens = _TokenFile(self, file, encode, part.name)
            for piece in part.pieces:
                counts, its_held = DataCounts(name=part.name), Batch()
                reader = _reader(job, piece, counts)
                training = tokens.write(_in_batches(self._for_training(job, reader, counts, its_held)))
                pieces.append(PreparedPiece(counts=counts, lines=reader.lines, training=training))
                held.append(its_held)
            pieces = [
                replace(each, held_out=tokens.write(_in_batches(texts)))
                for each, texts in zip(pieces, held, strict=True)
            ]
        job.draft(f"{part.name}.idx").write_bytes(corpus.index_of(tokens.lengths, self.token_bytes))
        job.draft(f"{part.name}.records").write_bytes(tokens.numbers.tobytes())
        texts = [*_AWKWARD, *tokens.samples] if self.library else []
        samples = tuple((text, ids.tolist()) for text, ids in zip(texts, encode(texts), strict=True))
        return Drafted([_counted(each, len(tokens.lengths)) for each in pieces], (".bin", ".idx", ".records"), samples)

    def _for_training(
        self, job: Job, reader: records.Reader, counts: DataCounts, held: Batch
    ) -> Iterator[tuple[int, str]]:
        holds_out = self.held_out != HeldOut()
        for number, text in reader.records(functools.partial(records.text_of, field=job.run.data.text_field)):
            if not text or text.isspace():
                counts.lose("left out as empty", reader.where(number))
            elif holds_out and self.held_out.takes(draw_of(text)):
                held.append((number, text))
            else:
                yield number, text


def _reader(job: Job, piece: Piece, counts: DataCounts) -> records.Reader:
    return records.Reader(piece, functools.partial(job.count_bad_record, counts), [job.run.data.text_field])


def _counted(piece: PreparedPiece, part_documents: int) -> PreparedPiece:
    training, held_out = (replace(each, part_documents=part_documents) for each in (piece.training, piece.held_out))
    counts = replace(piece.counts, held_records=held_out.documents, held_tokens=held_out.tokens)
    counts.records, counts.tokens = training.documents + held_out.documents, training.tokens + held_out.tokens
    return replace(piece, counts=counts, training=training, held_out=held_out)


def _in_batches(texts: Iterable[tuple[int, str]]) -> Iterator[Batch]:
    most = _BATCH_CHARACTERS * int(os.environ["RAYON_NUM_THREADS"])
    batch, size = Batch(), 0
    for each in texts:
        batch.append(each)
        size += len(each[1]) + 100
        if size > most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _TokenFile:
    """A .bin that is being written."""

    def __init__(self, writer: PartWriter, file: IO[bytes], encode: Any, name: str) -> None:
        self._writer, self._file, self._encode, self._name = writer, file, encode, name
        self.lengths, self.numbers = array.array("i"), array.array("q")
        self.samples: list[str] = []
        self._tokens = self._batches = 0

    def write(self, batches: Iterator[Batch]) -> Extent:
        """The tokenizer's threads work on one batch while Python writes the last and reads the next."""
        first_document, first_token = len(self.lengths), self._tokens
        with ThreadPoolExecutor(1) as thread:
            previous = None
            for batch in batches:
                encoding = thread.submit(self._encode, self._texts_of(batch))
                if previous:
                    self._append(previous.result())
                previous = encoding
            if previous:
                self._append(previous.result())
        return Extent(
            part=self._name,
            token_bytes=self._writer.token_bytes,
            first_document=first_document,
            documents=len(self.lengths) - first_document,
            first_token=first_token,
            tokens=self._tokens - first_token,
        )

    def _texts_of(self, batch: Batch) -> list[str]:
        self.numbers.extend(number for number, _ in batch)
        texts = [text for _, text in batch]
        self._batches += 1
        if self._batches.bit_count() == 1:  # the first, second, fourth and so on
            self.samples.append(next((text for text in texts if not text.isascii()), texts[0])[:_SAMPLE_CHARACTERS])
        return texts

    def _append(self, documents: list[Any]) -> None:
        """Each document ends with the separator, once."""
        separator = self._writer.separator
        lengths = numpy.fromiter(map(len, documents), numpy.int64, len(documents))
        ids = numpy.concatenate([[separator], *documents], dtype=f"<u{self._writer.token_bytes}", casting="unsafe")
        ends = numpy.cumsum(lengths)
        lacks_end = (ids[ends] != separator) | (lengths == 0)
        ids = numpy.insert(ids[1:], ends[lacks_end], separator)
        self._file.write(ids.data)
        self.lengths.extend((lengths + lacks_end).tolist())
        self._tokens += len(ids)
