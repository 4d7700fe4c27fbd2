"""The data stage's work on training.validation.sets: from files of text or chat to their examples."""

import copy
import functools
import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pilothouse_pod.data import chat, example_sets, raw, records
from pilothouse_pod.data.answers import MarkedText, Masker
from pilothouse_pod.data.conversations import FIELDS, Conversation, conversation_of
from pilothouse_pod.data.example_sets import NAMED, ExampleSet
from pilothouse_pod.data.files import SPLIT, DataError, File, Piece, Source, find_sources
from pilothouse_pod.data.formats import BadRecord
from pilothouse_pod.data.job import Job
from pilothouse_pod.data.template import separator_of
from pilothouse_pod.engines.stage_commands import other_tokenizers, sets_file
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.log_lines import say, say_made
from pilothouse_pod.records.prepared import DataCounts
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.validation import SET_BYTES, files_of_sets

MOST_FILE_BYTES = 2**31
_PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt else '' }}"
)

Record = str | list[MarkedText]  # a document, or a conversation


def prepare(job: Job, tokenizer: Any, load_tokenizer: Callable[[Run], Any], trained_on: Sequence[Source] = ()) -> None:
    if job.index or not job.run.validation.sets:
        return
    maker, sets = _Maker(job, tokenizer, load_tokenizer), []
    training = {file.path for source in trained_on for file in source.files}
    for name, entries in files_of_sets(job.run).items():
        files = files_in(job.run, name, entries)
        if both := sorted(training & {file.path for file in files}):
            say(f"warning: the run trains on {both[0]}, so the loss of the validation set {name} will be too low")
        sets.append(maker.make(name, files))
    target = Path(sets_file(job.run))
    target.parent.mkdir(parents=True, exist_ok=True)
    replace(job, folder=target.parent).write(target.name, example_sets.dump(sets))


def files_in(run: Run, name: str, entries: Sequence[str]) -> list[File]:
    """Unlike training, it also reads files that are named as a test or validation split."""
    found: dict[str, File] = {}
    for entry in entries:
        (source,) = find_sources(replace(run, data=replace(run.data, raw=(entry,))))
        found |= {file.path: file for file in (*source.files, *(file for file, why in source.left_out if why == SPLIT))}
    size = sum(file.size for file in found.values())
    if size > MOST_FILE_BYTES:
        raise DataError(
            f"the validation set {name} has {size:,} bytes of files, and at most {MOST_FILE_BYTES:,} are read; "
            f"name fewer, as only {SET_BYTES:,} bytes of text are scored"
        )
    return list(found.values())


def columns_of(run: Run) -> list[str]:
    return list(dict.fromkeys([run.data.text_field, "text", *FIELDS]))


def content_of(record: Any, field: str) -> str | Conversation:
    """A record is chat if it can be read so. Its text may be in `text` though training's is in another `field`."""
    try:
        return conversation_of(record)
    except BadRecord as error:
        if isinstance(record, dict) and record.get(field) is None:
            if record.get("text") is None:
                raise BadRecord(f"has no text in {field!r}, and as chat it {error}") from None
            field = "text"
    return records.text_of(record, field)


class _Maker:
    def __init__(self, job: Job, tokenizer: Any, load_tokenizer: Callable[[Run], Any]) -> None:
        self._job, self._tokenizer, self._load_tokenizer = job, tokenizer, load_tokenizer
        self._separator = separator_of(tokenizer, job.run.data.separator)

    @functools.cached_property
    def _chat_tokenizer(self) -> Any:
        """A base model's may have no template. With that of a later phase, the loss can be followed into it."""
        run = self._job.run
        for name in () if self._tokenizer.chat_template else other_tokenizers(run):
            other = self._load_tokenizer(replace(run, data=replace(run.data, tokenizer=name)))
            if other.chat_template:
                return other
        return self._tokenizer

    @functools.cached_property
    def _masker(self) -> Masker:
        return Masker(self._chat_tokenizer)

    @functools.cached_property
    def _plain_masker(self) -> Masker:
        say("the tokenizer has no chat template, so each message of a validation set is written as `role: content`")
        plain = copy.copy(self._tokenizer)
        adds_start = plain("a").input_ids[:1] == [plain.bos_token_id]
        plain.chat_template = ("{{ bos_token }}" if adds_start else "") + _PLAIN_TEMPLATE
        return Masker(plain)

    def make(self, name: str, files: Sequence[File]) -> ExampleSet:
        chosen, count = self._choose(files)
        texts = [each for each in chosen if isinstance(each, str)]
        backend, separator = self._tokenizer.backend_tokenizer, self._separator
        special = example_sets.special_tokens(backend) | {separator}
        documents = [
            example_sets.document(
                [*each.ids, *([] if each.ids[-1:] == [separator] else [separator])], separator, special
            )
            for each in backend.encode_batch(texts)
        ]
        text_bytes, conversations = sum(len(text.encode()) for text in texts), []
        if marked := [text for each in chosen if not isinstance(each, str) for text in each]:
            backend = self._chat_tokenizer.backend_tokenizer
            special = example_sets.special_tokens(backend)
            for tokens, spans in self._masker.encode(marked):
                answers = [any(first <= n < end for first, end in spans) for n in range(len(tokens))]
                conversations += [example_sets.conversation(tokens, answers, special)] if any(answers) else []
            text_bytes += example_sets.bytes_of(conversations, backend)
        made = example_sets.set_of(documents + conversations, name=name, kind=NAMED, text_bytes=text_bytes)
        if not made.marks.any():
            raise DataError(f"the validation set {name} has no text and no answer to score; check {files[0].path}")
        of = f" of its {count:,}" if count > len(chosen) else ""
        scored = counted(int((made.marks > 0).sum()), "token")
        say_made(f"validation set {name}: {counted(len(chosen), 'record')}{of}, {scored} to score")
        return made

    def _choose(self, files: Sequence[File]) -> tuple[list[Record], int]:
        """Those with the lowest hash, and how many there are. So their order and the files' names decide nothing."""
        kept: list[tuple[int, int, int, Record]] = []  # a heap, with the highest hash on top
        limit, size, count = 2**64, 0, 0
        ending = self._tokenizer.convert_ids_to_tokens(self._separator)

        def convert(record: Any) -> tuple[int, Record] | None:
            found = content_of(record, self._job.run.data.text_field)
            if isinstance(found, str):
                found = found[: SET_BYTES // 4].removesuffix(ending)
                return (raw.draw_of(found), found) if found.strip() else None
            draw = chat.draw_of(found.messages)
            return (draw, self._marked(found) if draw < limit else []) if found.answers else None

        on_bad = functools.partial(self._job.count_bad_record, DataCounts(name=""))
        columns = columns_of(self._job.run)
        for file in files:
            for _, found in records.Reader(Piece(file, 0, file.size), on_bad, columns).records(convert):
                count += bool(found)
                if found and found[0] < limit:
                    draw, record = found
                    texts = [record] if isinstance(record, str) else [each.text for each in record]
                    its_size = sum(len(text.encode()) for text in texts)
                    heapq.heappush(kept, (-draw, count, its_size, record))
                    size += its_size
                while size > SET_BYTES and len(kept) > 1:
                    highest, _, its_size, _ = heapq.heappop(kept)
                    limit, size = -highest, size - its_size
        return [each[-1] for each in sorted(kept, reverse=True)], count

    def _marked(self, conversation: Conversation) -> list[MarkedText]:
        has_form = self._chat_tokenizer.chat_template or conversation.plain
        return (self._masker if has_form else self._plain_masker).mark(conversation)
