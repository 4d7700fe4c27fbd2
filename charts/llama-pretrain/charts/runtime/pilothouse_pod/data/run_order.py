"""A run's orders of training and validation, from its prepared data or its own .bin files."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pilothouse_pod.data import token_files
from pilothouse_pod.data.continuing import TokenSource, continued, renumbered
from pilothouse_pod.data.digests import digest_of
from pilothouse_pod.data.stream import Stream
from pilothouse_pod.engines.blend import MIN_DOCUMENTS
from pilothouse_pod.records import prepared
from pilothouse_pod.records.corpus import prefixes, read_corpus
from pilothouse_pod.records.data_order import DataOrder, Extent, TokenFile
from pilothouse_pod.records.prepared import Prepared, PreparedFile
from pilothouse_pod.spec.run import Run

DEFAULT_SEED = 1234  # Megatron's
_HEAD_BYTES = 4096  # of a .bin, by which it is recognised together with its counts

Split = tuple[TokenFile, TokenFile]  # a file's tokens for training, and those that are held out


class Orders(NamedTuple):
    training: DataOrder
    validation: DataOrder | None  # of text, for Bridge's own validation; None if nothing is held out
    held_out: Sequence[TokenSource] = ()  # all the text that may be validated on


class Epochs(NamedTuple):
    """Of a source, at the run's end."""

    own: float  # since the run's origin
    in_all: float


def orders(run: Run, made: Prepared | None, saved: DataOrder | None, step: int | None = None) -> Orders:
    """`saved` is the record in the checkpoint that the run goes on from, after `step` if it numbers its steps anew.

    Text and chat are files of one record, so either waits where it was while a phase reads the other.
    """
    packed, saved = bool(run.data.chat), saved or DataOrder()
    step = saved.step if step is None else step
    training, validation, held_out = _orders(run, made, replace(saved, packed=packed))
    if step != saved.step or packed != saved.packed:
        training = renumbered(training, saved.step, step)
    return Orders(training, validation, held_out)


def epochs(run: Run, stream: Stream, step: int) -> dict[str, Epochs]:
    """Of a run that goes on after `step`."""
    period, last = stream.order.periods[-1], max(run.steps, step + 1)
    before = {each.name: each.tokens for each in stream.readings(run.origin.step)}
    tokens = {each.name: each.tokens - before.get(each.name, 0) for each in stream.readings(last)}
    feeds = list(zip(period.feeds, stream.positions(last), strict=True))
    found = {}
    for n, name in enumerate(period.sources):
        size = sum(stream.shuffle_of(feed).size for feed, _ in feeds if feed.source == n)
        read = sum(position for feed, position in feeds if feed.source == n)
        found[name] = Epochs(tokens[name] * stream.stride(period) / period.length / size, read / size)
    return found


def _orders(run: Run, made: Prepared | None, saved: DataOrder) -> Orders:
    seed = DEFAULT_SEED if run.seed is None else run.seed
    batch = run.global_batch_size // run.sequences_per_pack
    order_from = partial(continued, seed=seed, batch=batch, length=run.sequence_length)
    if made and saved.packed:
        return Orders(replace(order_from(saved, [_packs_of(made)]), prepared=made.folder), None)
    known = {file.key: file for file_set in saved.file_sets for file in file_set.files}
    listed = (
        _of_prepared(made, run.data.held_out, known) if made else _of_paths(run.data.paths, run.data.held_out, known)
    )
    training = _sources(listed)
    if run.validation.paths:
        held_out = _of_validation_paths(run)
    else:  # each weighs what it does in training
        held_out = [
            TokenSource(name=name, weight=source.size_or_weight, files=tuple(each[1] for each in files))
            for (name, _, files), source in zip(listed, training, strict=True)
        ]
    wanted = run.validation.batches * run.global_batch_size * run.sequence_length
    held = [replace(source, files=files) for source in held_out if (files := _enough(source.files, wanted))]
    return Orders(
        replace(order_from(saved, training), prepared=made.folder if made else ""),
        order_from(DataOrder(), held) if held and run.validation.interval else None,
        held_out,
    )


def _of_validation_paths(run: Run) -> list[TokenSource]:
    return _sources(_of_paths(run.validation.paths, 0, {}, "training.validation.paths"))


def in_megatrons_order(run: Run, made: Prepared | None, share: tuple[float, float] | None) -> list[TokenSource]:
    """The text to validate on. Megatron holds out the documents between these two shares of each .bin."""
    if run.validation.paths or not share:
        return _of_validation_paths(run) if run.validation.paths else []

    def held_out(file: TokenFile) -> TokenFile:
        (whole,) = file.extents
        first, end = (round(each * whole.documents) for each in share)
        start, stop = (
            int(token_files.starts(token_files.read_file, whole, n, 1)[0]) if n < whole.documents else whole.tokens
            for n in (first, end)
        )
        extent = replace(whole, first_document=first, documents=end - first, first_token=start, tokens=stop - start)
        return replace(file, extents=(extent,))

    listed = _of_prepared(replace(made, format=1), 0, {}) if made else _of_paths(run.data.paths, 0, {})
    with ThreadPoolExecutor(32) as pool:
        return [
            replace(each, weight=each.size_or_weight, files=tuple(pool.map(held_out, each.files)))
            for each in _sources(listed)
        ]


def _enough(files: Sequence[TokenFile], tokens: int) -> tuple[TokenFile, ...]:
    """Evenly spaced extents with about this many tokens or more, so that validation reads few of 10,000 indexes."""
    extents = [(file, extent) for file in files for extent in file.extents if extent.tokens]
    stride = max(1, min(len(extents) // 100, sum(file.tokens for file in files) // max(2 * tokens, 1)))
    return tuple(
        replace(file, key=f"{file.key}-{n}", extents=(each,)) for n, (file, each) in enumerate(extents[::stride])
    )


def _packs_of(made: Prepared) -> TokenSource:
    def packs(first: int, count: int) -> tuple[TokenFile, ...]:
        extent = Extent(part=made.folder, first_document=first, documents=count, first_token=first, tokens=count)
        return (
            (TokenFile(key=f"{Path(made.folder).name}-{first}", path=made.folder, extents=(extent,)),) if count else ()
        )

    unread = made.packs("training") - made.read_packs
    return TokenSource(name=prepared.EXAMPLES, files=packs(0, unread), read_before=packs(unread, made.read_packs))


Listed = list[tuple[str, float | None, list[Split]]]  # each source's name, weight and files


def _sources(listed: Listed) -> list[TokenSource]:
    """Without what is held out."""
    return [
        TokenSource(name=name, weight=weight, files=tuple(each[0] for each in files)) for name, weight, files in listed
    ]


def _of_prepared(made: Prepared, share: float, known: Mapping[str, TokenFile]) -> Listed:
    listed: Listed = [(name, made.weights[n] if made.weights else None, []) for n, name in enumerate(made.sources)]
    if made.format == 1:  # it does not say which file a document is from
        parts = [part for part in made.parts if part.tokens]
        for part, split in zip(parts, _pairs([made.path_of(part.name) for part in parts], share, known), strict=True):
            listed[part.source][2].append(split)
        return listed
    for file in prepared.files_in(made.folder):
        listed[file.source][2].append(_split_of(made, file))
    return listed


def _split_of(made: Prepared, file: PreparedFile) -> Split:
    def tokens(extents: Sequence[Extent]) -> TokenFile:
        located = tuple(replace(extent, part=made.path_of(extent.part)) for extent in extents if extent.tokens)
        return TokenFile(key=f"{file.digest}-{sum(each.tokens for each in located)}", path=file.path, extents=located)

    return tokens([piece.training for piece in file.pieces]), tokens([piece.held_out for piece in file.pieces])


def _of_paths(
    blend: Sequence[str], share: float, known: Mapping[str, TokenFile], key: str = "training.data.paths"
) -> Listed:
    """Without weights, all the pairs are one source."""
    names = prefixes(blend)
    weights, files = [float(word) for word in blend if not word.startswith("/")], _pairs(names, share, known)
    if not weights:
        return [(names[0] if len(names) == 1 else key, None, files)]
    return [(name, weight, [file]) for name, weight, file in zip(names, weights, files, strict=True)]


def _pairs(names: Sequence[str], share: float, known: Mapping[str, TokenFile]) -> list[Split]:
    """Each holds out its last documents, since choosing by content would mean reading it all. It keeps their number."""

    def identify(prefix: str) -> tuple[str, Extent]:
        size = read_corpus(prefix)
        with open(f"{prefix}.bin", "rb", buffering=0) as file:
            key = digest_of(size.documents, size.tokens, file.read(_HEAD_BYTES).hex())
        counts = {"part_documents": size.documents, "documents": size.documents, "tokens": size.tokens}
        return key, Extent(part=prefix, token_bytes=size.token_bytes, **counts)

    def split(key: str, whole: Extent) -> Split:
        held = math.ceil(share * whole.documents) if whole.documents >= MIN_DOCUMENTS else 0
        documents = sum(each.documents for each in known[key].extents) if key in known else whole.documents - held
        tokens = whole.tokens
        if documents < whole.documents:
            tokens = int(token_files.starts(token_files.read_file, whole, documents, 1)[0])
        rest = replace(whole, first_document=documents, documents=whole.documents - documents)
        extents = (
            replace(whole, documents=documents, tokens=tokens),
            replace(rest, first_token=tokens, tokens=whole.tokens - tokens),
        )
        training, held_out = (TokenFile(key=key, path=f"{whole.part}.bin", extents=(each,)) for each in extents)
        return training, held_out

    with ThreadPoolExecutor(32) as pool:
        found, seen = list(pool.map(identify, names)), Counter[str]()
        keys = []
        for key, _ in found:  # a pair that is listed twice is read twice, as Megatron would
            seen[key] += 1
            keys.append(f"{key}-{seen[key]}")
        return list(pool.map(split, keys, (extent for _, extent in found)))
