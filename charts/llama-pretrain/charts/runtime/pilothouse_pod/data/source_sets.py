"""Choosing examples among each source's held-out records. A run chooses once, and its checkpoints keep the choice."""

import bisect
import itertools
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from pilothouse_pod.data import example_sets, token_files
from pilothouse_pod.data.continuing import TokenSource
from pilothouse_pod.data.example_sets import EARLIER, NAMED, SOURCE, Example, ExampleSet
from pilothouse_pod.records import prepared
from pilothouse_pod.records.data_order import Extent
from pilothouse_pod.records.prepared import Prepared, PreparedFile
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.validation import asked_batches, source_tokens

_MOST_PLACES, _TOKENS_OF_A_PLACE = 64, 4096  # text is read from evenly spaced places
_FEWEST_GROUPS = 8  # of a Parquet file's rows, from which chat is drawn
_TOKENS_OF_A_CHARACTER = 4  # at most
_THREADS = 32


class Chooser:
    """`stored` are the sets of the checkpoint that the run goes on from. Without a `tokenizer` no bytes are counted."""

    def __init__(self, run: Run, stored: Sequence[ExampleSet], made: Prepared | None, tokenizer: Any) -> None:
        self._run, self._made, self._tokenizer = run, made, tokenizer
        self._stored = {each.name: each for each in stored}
        self._separator = made.separator_id if made else None
        self._special = example_sets.special_tokens(tokenizer) if tokenizer else set()
        self._special |= set() if self._separator is None else {self._separator}

    def of_text(self, sources: Sequence[TokenSource]) -> list[ExampleSet]:
        """`sources` have only their held-out documents."""

        def of_source(source: TokenSource) -> ExampleSet:
            kept = self._kept(source.name, {file.key for file in source.files})
            chosen = kept or self._documents(source, source_tokens(self._run, len(sources)))
            return replace(chosen, weight=source.size_or_weight)

        return _each(of_source, sources)

    def of_chat(self) -> list[ExampleSet]:
        made = self._made
        assert made
        files = prepared.files_in(made.folder)

        def of_source(n: int) -> ExampleSet:
            own = {f"{file.digest}-{made.form}": file for file in files if file.source == n}
            kept = self._kept(made.sources[n], set(own))
            return kept or self._conversations(made, made.sources[n], own, source_tokens(self._run, len(made.sources)))

        return _each(of_source, range(len(made.sources)))

    def _kept(self, name: str, keys: set[str]) -> ExampleSet | None:
        """A source keeps its examples for as long as it has any of their files."""
        old = self._stored.get(name)
        if old and keys.intersection(old.files) and asked_batches(self._run) in (0, old.batches):
            return replace(old, kind=SOURCE)
        return None

    def _set_of(self, name: str, chosen: Sequence[tuple[str, Example]], weight: float = 0.0) -> ExampleSet:
        examples, files = [each for _, each in chosen], sorted({key for key, _ in chosen})
        size = example_sets.bytes_of(examples, self._tokenizer) if self._tokenizer else 0
        about = {"files": files, "weight": weight, "batches": asked_batches(self._run)}
        return example_sets.set_of(examples, name=name, kind=SOURCE, text_bytes=size, **about)

    def _documents(self, source: TokenSource, tokens: int) -> ExampleSet:
        files = sorted(source.files, key=lambda file: file.key)
        extents = [(file.key, each) for file in files for each in file.extents if each.tokens]
        firsts = list(itertools.accumulate((each.documents for _, each in extents), initial=0))
        separator = self._separator
        if separator is None and extents:
            (last,) = _tokens(extents[0][1], extents[0][1].first_token + extents[0][1].tokens - 1, 1)
            separator = last if last in self._special else None
        is_whole = sum(file.tokens for file in files) <= tokens
        places = 1 if is_whole else max(1, min(tokens // _TOKENS_OF_A_PLACE, _MOST_PLACES, firsts[-1]))
        chosen = []
        for place in range(places):
            number, end, left = firsts[-1] * place // places, firsts[-1] * (place + 1) // places, tokens // places
            while number < end and left > _TOKENS_OF_A_CHARACTER:
                n = bisect.bisect_right(firsts, number) - 1
                count = min(end, firsts[n + 1]) - number
                found = self._read(extents[n][1], number - firsts[n], min(count, left), left)
                chosen += [
                    (extents[n][0], example_sets.document(each, separator, self._special)) for each in found if each
                ]
                number, left = number + count, left - sum(map(len, found))
        return self._set_of(source.name, chosen)

    def _read(self, extent: Extent, first: int, count: int, tokens: int) -> list[list[int]]:
        """Documents up to that many tokens. The last may be cut, but not within a character."""
        listed = min(count + 1, extent.documents - first)
        starts = token_files.starts(token_files.read_file, extent, extent.first_document + first, listed).tolist()
        edges = [each - starts[0] for each in [*starts, extent.first_token + extent.tokens][: count + 1]]
        text = _tokens(extent, starts[0], min(edges[-1], tokens))
        found = [text[begin:end] for begin, end in itertools.pairwise(edges) if begin < tokens]
        for _ in range(_TOKENS_OF_A_CHARACTER - 1 if self._tokenizer and len(text) not in edges else 0):
            if self._tokenizer.decode(found[-1][-_TOKENS_OF_A_CHARACTER:]).endswith("\ufffd"):
                found[-1].pop()
        return found

    def _conversations(self, made: Prepared, name: str, files: dict[str, PreparedFile], tokens: int) -> ExampleSet:
        import pyarrow.parquet

        groups = []
        for key in sorted(files):
            for extent in (piece.training for piece in files[key].pieces):  # each begins and ends with a group
                path = f"{made.path_of(extent.part)}.parquet"
                about = pyarrow.parquet.read_metadata(path)
                ends = itertools.accumulate(about.row_group(n).num_rows for n in range(about.num_row_groups))
                groups += [
                    (key, path, n) for n, end in enumerate(ends) if 0 < end - extent.first_document <= extent.documents
                ]
        dice, pool, size, read = random.Random(0), list[tuple[str, Example]](), 0, 0
        for key, path, group in dice.sample(groups, len(groups)):
            if size >= tokens and read >= _FEWEST_GROUPS:
                break
            table, read = pyarrow.parquet.ParquetFile(path).read_row_group(group), read + 1
            for row in table.filter(table["held_out"]).to_pylist():
                if any(row["loss_mask"]) and not (made.pairs and row["example"]):  # which is a rejected answer
                    example = example_sets.conversation(row["input_ids"], [False, *row["loss_mask"]], self._special)
                    pool.append((key, example))
                    size += len(example[0])
        answers = sum(len(marks) - marks.count(0) for _, (_, marks) in pool) * len(groups) / max(read, 1)
        dice.shuffle(pool)
        sizes = list(itertools.accumulate(len(each[0]) for _, each in pool))
        return self._set_of(name, pool[: bisect.bisect_left(sizes, tokens) + 1], answers)


def carried(
    run: Run, now: Sequence[ExampleSet], stored: Sequence[ExampleSet], *, is_own: bool
) -> tuple[list[ExampleSet], list[str]]:
    """The sets of this run and of those before it, and the names whose losses no longer compare with the earlier ones.

    A named set that the run's own values have dropped is gone.
    """
    before = {each.name: each for each in stored}
    earlier = [replace(each, kind=EARLIER) for each in stored if not (is_own and each.kind == NAMED)]
    names = {each.name for each in now}
    sets, changed = [], []
    for each in [*now, *(each for each in earlier if each.name not in names)]:
        old = before.get(each.name)
        same = old if old and old.same_as(each) else None
        context = min(same.context if same else run.sequence_length, run.sequence_length)
        sets.append(replace(each, context=context))
        if old and not (same and (context == same.context or each.sizes.max() <= context + 1)):
            changed.append(each.name)
    return sets, changed


def _tokens(extent: Extent, first: int, count: int) -> list[int]:
    return list(token_files.tokens(token_files.read_file, extent, first, count).tolist())


def _each(choose: Callable[[Any], ExampleSet], sources: Sequence[Any]) -> list[ExampleSet]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return [each for each in pool.map(choose, sources) if each.marks.any()]
