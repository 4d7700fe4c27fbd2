"""A little of each of the run's sources of data, in files of its own. A source out of reach is made up."""

import array
import dataclasses
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse.clients.storage import NotFoundError, Storage
from pilothouse.rehearsal import made_up
from pilothouse.rehearsal.bucket_heads import copy_heads
from pilothouse.rehearsal.places import Places, Unreachable
from pilothouse.rehearsal.results import Findings
from pilothouse_pod.data import records
from pilothouse_pod.data.conversations import FIELDS, conversation_of
from pilothouse_pod.data.files import DataError, Piece, find_sources
from pilothouse_pod.data.pairs import pair_of
from pilothouse_pod.engines.blend import MIN_DOCUMENTS
from pilothouse_pod.records import corpus
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.inputs import hub_folder
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.validation import files_of_sets

FILES, RECORDS = 4, 100  # the most that are read of each source, and of each file
_RECORDS_OF_A_SET = 4
_CHARACTERS = 8000  # of each document
_TOKENS = 2**20  # of each tokenised source
TEXT_LENGTH = 128
_CHAT_LENGTHS = (256, 512, 1024, 2048)
_MOST_LOGITS = 1.6e8  # in one sequence. A step's time and memory go with them
_TEMPLATE_TOKENS = 100


@dataclass(frozen=True, kw_only=True)
class Sample:
    values: dict[str, list[str]]  # that name its files, by key under `training`
    sequence_length: int
    validates: bool
    summary: str


class Sampler:
    """`reads_bytes` says that the tokenizer is the stand-in, and `templated` that it has a chat template."""

    def __init__(
        self, run: Run, places: Places, folder: Path, findings: Findings, *, reads_bytes: bool, templated: bool
    ) -> None:
        self._run, self._places, self._folder, self._findings = run, places, folder, findings
        self._bytes_per_token, self._templated = 1 if reads_bytes else 3, templated
        self._vocabulary = run.model.vocab if run.model else 1
        self._read: list[str] = []
        self._bad = 0
        self._fewest_documents = MIN_DOCUMENTS

    def sample(self, length: int = TEXT_LENGTH) -> Sample:
        """`length` is for text. Raises DataError for what would end the real run too."""
        run = self._run
        self._folder.mkdir(parents=True, exist_ok=True)
        if not (run.data.own or run.data.paths):
            real = "mock data" if run.task == "pretrain" else "SQuAD"
            self._findings.changes.append(f"the run trains on {real}, and the copy on made-up text")
        if run.task != "pretrain":
            path, length = self._chat()
            values = {"data.chat": [path]}
        elif run.data.paths:
            values = {"data.paths": self._each(run.data.paths, self._tokenised)}
        else:
            values = {"data.raw": self._each(run.data.raw, self._text) or [self._made_up_text("")]}
        if run.validation.paths:
            values["validation.paths"] = self._each(run.validation.paths, self._tokenised)
        for name, entries in files_of_sets(run).items():
            values[f"validation.sets.{name}"] = [self._validation_set(entry) for entry in entries]
        validates = bool(run.validation.interval)
        if validates and self._fewest_documents < MIN_DOCUMENTS and not (run.validation.paths or run.validation.sets):
            validates = False
            self._findings.not_tried.append("validation, as the sample has too few documents to hold any out")
        length, summary = min(length, run.sequence_length), "; ".join(self._read) or "all of it is made up"
        return Sample(values=values, sequence_length=length, validates=validates, summary=summary)

    def _each(self, blend: Sequence[str], sample: Callable[[str], str]) -> list[str]:
        """The blend, with its weights."""
        return [sample(word) if word.startswith("/") else word for word in blend]

    def _stand_in(self, name: str, why: Unreachable) -> None:
        self._findings.warnings.append(f"{name} was not read, as {why}; made-up data stands in")

    def _text(self, name: str) -> str:
        try:
            texts = self._records_of(name)
        except Unreachable as why:
            self._stand_in(name, why)
            return self._made_up_text(name)
        texts = [text for text in texts if text.strip()]
        self._fewest_documents = min(self._fewest_documents, len(texts))
        return self._write(name, [{self._run.data.text_field: text[:_CHARACTERS]} for text in texts])

    def _validation_set(self, name: str) -> str:
        try:
            return self._write(name, self._records_of(name, self._records_of_a_set))
        except Unreachable as why:
            self._stand_in(name, why)
            return self._write(name, [{"text": text} for text in made_up.documents(name)][:_RECORDS_OF_A_SET])

    def _records_of_a_set(self, name: str) -> Iterator[Any]:
        from pilothouse_pod.data import named_sets  # which imports pyarrow

        def checked(record: Any) -> Any:
            content = named_sets.content_of(record, self._run.data.text_field)
            if isinstance(content, str):
                return {"text": content[:_CHARACTERS]}
            return {field: record[field] for field in FIELDS if field in record}

        file = named_sets.files_in(self._run, name, [name])[0]
        found = records.Reader(Piece(file, 0, file.size), self._on_bad, named_sets.columns_of(self._run))
        return (record for _, record in itertools.islice(found.records(checked), _RECORDS_OF_A_SET))

    def _on_bad(self, where: str, why: str) -> None:
        self._bad += 1
        if self._bad > self._run.data.max_bad_records:
            raise records.too_many_bad(f"{where}, {why}", self._run.data.max_bad_records)

    def _made_up_text(self, name: str) -> str:
        return self._write(name, [{self._run.data.text_field: text} for text in made_up.documents(name)])

    def _chat(self) -> tuple[str, int]:
        """The file, and a length of sequence that holds the shorter quarter of its records."""
        found = []
        for name in self._run.data.chat:
            try:
                found += self._records_of(name)
            except Unreachable as why:
                self._stand_in(name, why)
        invented = made_up.pairs() if self._run.task == "dpo" else made_up.conversations(templated=self._templated)
        found = found or list(invented)
        sizes = sorted(len(json.dumps(each, ensure_ascii=False, default=str).encode()) for each in found)
        tokens = sizes[len(sizes) // 4] // self._bytes_per_token + _TEMPLATE_TOKENS
        length = next((each for each in _CHAT_LENGTHS if tokens <= each <= _MOST_LOGITS / self._vocabulary), 0)
        if not length:
            length = _CHAT_LENGTHS[0]
            found += invented
            self._findings.warnings.append(
                "the examples are too long for a CPU, so they are tokenised, and the copy trains on made-up ones"
            )
        return self._write("", found), length

    def _write(self, source: str, found: Sequence[Any]) -> str:
        text = "".join(json.dumps(record, default=str) + "\n" for record in found)
        path = f"{self._target(source + text)}.jsonl"
        Path(path).write_text(text)
        return path

    def _target(self, identity: str) -> str:
        """Phases that share a source share its sample, and so read on in it as the real ones do."""
        return f"{self._folder}/sample-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]}"

    def _records_of(self, name: str, read: Callable[[str], Iterator[Any]] | None = None) -> list[Any]:
        read = read or self._local_records
        if any(name == hub_folder(self._run, entry) for entry in self._run.data.hub):
            raise Unreachable("only the data stage downloads it")
        location, copies = self._places.locate(name), self._folder / "copies"
        if location.startswith("gs://"):
            try:
                with self._places.reading(location) as (storage, path):
                    copy_heads(storage, path, copies, FILES)
                found = list(read(str(copies)))
            except DataError as error:
                raise DataError(str(error).replace(str(copies), storage.location)) from None
            finally:
                shutil.rmtree(copies, ignore_errors=True)
        else:
            found = list(read(location))
        if not found:
            raise DataError(f"{name} holds no records; check the path")
        self._read.append(f"{counted(len(found), 'record')} of {name}")
        return found

    def _local_records(self, name: str) -> Iterator[Any]:
        run, data = self._run, self._run.data
        alone = dataclasses.replace(data, raw=(name,)) if data.raw else dataclasses.replace(data, chat=(name,))
        (source,) = find_sources(dataclasses.replace(run, data=alone))

        def checked(record: Any) -> Any:
            if data.raw:
                return records.text_of(record, data.text_field)
            (pair_of if run.task == "dpo" else conversation_of)(record)
            return {field: record[field] for field in FIELDS if field in record}

        for file in source.files[:: -(-len(source.files) // FILES)]:
            found = records.Reader(Piece(file, 0, file.size), self._on_bad, [data.text_field] if data.raw else FIELDS)
            yield from (record for _, record in itertools.islice(found.records(checked), RECORDS))

    def _tokenised(self, prefix: str) -> str:
        import numpy

        try:
            with self._places.reading(self._places.locate(prefix)) as (storage, path):
                lengths, tokens = _first_documents(storage, path)
            self._read.append(f"{counted(len(lengths), 'document')} of {prefix}")
        except Unreachable as why:
            self._stand_in(prefix, why)
            texts = [text.encode() for text in made_up.documents(prefix)]
            lengths, tokens = [len(text) for text in texts], numpy.frombuffer(b"".join(texts), "u1")
        if tokens.max() >= self._vocabulary:
            raise DataError(
                f"{prefix}.bin has the token {tokens.max()}, and the model only {self._vocabulary:,} tokens; "
                "tokenise it with the model's own tokenizer"
            )
        self._fewest_documents = min(self._fewest_documents, len(lengths))
        target = self._target(prefix)
        Path(f"{target}.bin").write_bytes(tokens.astype("<i4").tobytes())
        Path(f"{target}.idx").write_bytes(corpus.index_of(array.array("i", lengths), 4))
        return target


def _first_documents(storage: Storage, prefix: str) -> tuple[list[int], Any]:
    """The lengths of the first documents of a .bin and .idx pair, and their tokens."""
    import numpy

    size, where = corpus.HEADER.size, storage.url(prefix)
    try:
        index = storage.read(f"{prefix}.idx", 0, size + 4 * FILES * RECORDS)
        magic, _, kind, documents, _ = corpus.HEADER.unpack(index[:size].ljust(size, b"\0"))
        if magic != corpus.MAGIC or kind not in corpus.TOKEN_BYTES:
            raise DataError(f"{where}.idx is not a Megatron index; give text in training.data.raw")
        lengths = numpy.frombuffer(index, "<i4", min(documents, (len(index) - size) // 4), size).tolist()
        ends = sorted({min(end, _TOKENS) for end in itertools.accumulate(lengths, initial=0)})
        width = corpus.TOKEN_BYTES[kind]
        content = storage.read(f"{prefix}.bin", 0, ends[-1] * width)
    except NotFoundError as error:
        raise DataError(f"{error}; correct the prefix") from None
    if not content or len(content) < ends[-1] * width:
        raise DataError(f"{where}.bin is empty or cut short; copy it again")
    return [end - start for start, end in itertools.pairwise(ends)], numpy.frombuffer(content, f"<u{width}")
