"""Checks a sample of the user's data before a run, if this machine has the files."""

import contextlib
import glob
import json
import math
import os
from dataclasses import dataclass, field
from typing import Any

from pilothouse.planning.cost.budget import own_tokens
from pilothouse_pod.data import records
from pilothouse_pod.data.conversations import FIELDS, conversation_of
from pilothouse_pod.data.files import DataError, File, Piece, Source, describe_left_out, find_sources
from pilothouse_pod.data.pairs import pair_of
from pilothouse_pod.engines.blend import repeats
from pilothouse_pod.records.corpus import prefixes, read_corpus
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Run

FILES = 8  # the most that are read of each source
RECORDS = 500  # the most that are read of each file
_CHARACTERS = 2**22  # likewise, since a record may be a whole book
_CHARACTERS_PER_TOKEN = 4  # about right for English


@dataclass
class Sample:
    lines: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sequences: int = 0  # an estimate of those in one epoch, if the run counts epochs
    sizes: dict[str, float] = field(default_factory=dict)  # each source's tokens; estimated, but for data.paths


def sample_of(run: Run) -> Sample:
    sample, names = Sample(), prefixes(run.data.own)
    if run.data.paths:
        with contextlib.suppress(OSError, ValueError):  # the pod reports these, if it meets them too
            sample.sizes = {name: read_corpus(name).tokens for name in prefixes(run.data.paths)}
    elif run.data.hub:
        sample.lines.append("not checked, as the data stage downloads it")
    elif names and not (run.embedded or all(os.path.exists(n) or glob.glob(n, recursive=True) for n in names)):
        sample.lines.append("not checked, as this machine does not have the files")
    elif names:
        try:
            sources = find_sources(run)
            tokens = [_sample_source(run, sample, source) for source in sources]
            sample.lines += describe_left_out(sources)
            sample.sizes = {source.name: size for source, size in zip(sources, tokens, strict=True) if size}
            if run.epochs and all(tokens):
                sample.sequences = math.ceil(sum(tokens) * (1 - run.data.held_out) / run.sequence_length)
        except (DataError, OSError) as error:
            sample.problems.append(str(error))
    return sample


def _sample_source(run: Run, sample: Sample, source: Source) -> float:
    """Adds what it finds to `sample`. Returns an estimate of the source's tokens, or 0 if none can be made."""
    bad: list[str] = []
    count = characters = 0
    whole = len(source.files) <= FILES

    def size_of(record: Any) -> int:
        if run.data.raw:
            return len(records.text_of(record, run.data.text_field))
        if run.task == "dpo":  # as stored, since the number of pairs is estimated from it
            pair_of(record)
            return len(json.dumps(record, default=str)) + 1
        return sum(len(message["content"]) + 20 for message in conversation_of(record).messages)

    def on_bad(where: str, why: str) -> None:
        bad.append(f"{where}, {why}")
        if len(bad) > run.data.max_bad_records:
            raise records.too_many_bad(bad[-1], run.data.max_bad_records)

    columns = [run.data.text_field] if run.data.raw else FIELDS
    stride = -(-len(source.files) // FILES)
    for file in source.files[::stride]:
        last_record, last_character = count + RECORDS, characters + _CHARACTERS
        for _, size in records.Reader(Piece(file, 0, file.size), on_bad, columns).records(size_of):
            if count == last_record or characters >= last_character:
                whole = False
                break
            count, characters = count + 1, characters + size
    files = f"{counted(len(source.files), 'file')} of {sum(file.size for file in source.files):,} bytes"
    sample.lines.append(f"{source.name}: {files}; {'all' if whole else 'a sample of'} {counted(count, 'record')} read")
    sample.warnings += [f"a bad record will be left out: {text}" for text in bad[:3]]
    if whole and not characters:
        raise DataError(f"{source.name} holds no text; check the path")
    size = characters if whole else _plain_bytes(source.files)
    if run.task == "dpo" and count:  # each side of a pair is a sequence, however short
        return size / characters * count * 2 * run.sequence_length
    return size / _CHARACTERS_PER_TOKEN


def _plain_bytes(files: tuple[File, ...]) -> int:
    return (
        0
        if any(file.codec or file.kind in ("parquet", "arrow") for file in files)
        else sum(file.size for file in files)
    )


def tokens_by_source(run: Run, sample: Sample) -> dict[str, float]:
    """How many the run reads of each. 0 where that depends on a size that is not known."""
    blend = run.data.paths or run.data.own
    names = prefixes(blend)
    weights = [float(word) for word in blend if word not in names]
    weights = weights or [sample.sizes.get(name, 0 if names[1:] else 1) for name in names]
    if not all(weights):
        return dict.fromkeys(names, 0)
    return {name: own_tokens(run) * weight / sum(weights) for name, weight in zip(names, weights, strict=True)}


def repeat_warnings(run: Run, sample: Sample) -> list[str]:
    read = tokens_by_source(run, sample)
    found = repeats(run, {name: read[name] / size for name, size in sample.sizes.items() if size})
    return found if run.data.paths else [f"by an estimate from its size, {text}" for text in found]
