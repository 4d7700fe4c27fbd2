"""A look at the start of the user's data, where this machine has it."""

import contextlib
import glob
import os
from dataclasses import dataclass, field
from typing import Any

from pilothouse_pod.data import records
from pilothouse_pod.data.conversations import FIELDS, conversation_of
from pilothouse_pod.data.files import DataError, File, Piece, Source, find_sources
from pilothouse_pod.engines.blend import epochs_of, repeats
from pilothouse_pod.records.corpus import prefixes, read_corpus
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Run

FILES, RECORDS = 8, 500  # of each source, and of each of those files
_CHARACTERS = 2**22  # and of those records, which may be whole books
_CHARACTERS_PER_TOKEN = 4  # about right for English


@dataclass
class Sample:
    lines: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def sample_of(run: Run) -> Sample:
    sample, names = Sample(), prefixes(run.data.own)
    if run.data.paths:
        with contextlib.suppress(OSError, ValueError):  # which the pod reports, if it finds the same
            corpora = {name: read_corpus(name) for name in prefixes(run.data.paths)}
            sample.warnings += repeats(run, epochs_of(run, corpora))
    elif names and not (run.embedded or all(os.path.exists(n) or glob.glob(n, recursive=True) for n in names)):
        sample.lines.append("not checked, as this machine does not have the files")
    elif names:
        try:
            sources = find_sources(run)
            _warn_of_repeats(run, sample, sources, [_look_at(run, sample, source) for source in sources])
        except (DataError, OSError) as error:
            sample.problems.append(str(error))
    return sample


def _look_at(run: Run, sample: Sample, source: Source) -> float:
    """Returns an estimate of its tokens, or 0 if there is none."""
    bad: list[str] = []
    count = characters = 0
    whole = len(source.files) <= FILES

    def size_of(record: Any) -> int:
        if run.data.raw:
            return len(records.text_of(record, run.data.text_field))
        return sum(len(message["content"]) + 20 for message in conversation_of(record).messages)

    def note(where: str, why: str) -> None:
        bad.append(f"{where}, {why}")
        if len(bad) > run.data.max_bad_records:
            raise records.too_many_bad(bad[-1], run.data.max_bad_records)

    for file in source.files[:: -(-len(source.files) // FILES)]:
        columns, most = [run.data.text_field] if run.data.raw else FIELDS, (count + RECORDS, characters + _CHARACTERS)
        for _, size in records.read(Piece(file, 0, file.size), size_of, note, columns):
            if count == most[0] or characters >= most[1]:
                whole = False
                break
            count, characters = count + 1, characters + size
    files = f"{counted(len(source.files), 'file')} of {sum(file.size for file in source.files):,} bytes"
    sample.lines.append(f"{source.name}: {files}; {'all' if whole else 'a sample of'} {counted(count, 'record')} read")
    sample.warnings += [f"a bad record will be left out: {text}" for text in bad[:3]]
    if whole and not characters:
        raise DataError(f"{source.name} holds no text; check the path")
    return (characters if whole else _plain_bytes(source.files)) / _CHARACTERS_PER_TOKEN


def _plain_bytes(files: tuple[File, ...]) -> int:
    return 0 if any(file.codec or file.kind == "parquet" for file in files) else sum(file.size for file in files)


def _warn_of_repeats(run: Run, sample: Sample, sources: list[Source], tokens: list[float]) -> None:
    if all(tokens):
        weights = [source.weight or size for source, size in zip(sources, tokens, strict=True)]
        wanted = run.steps * run.global_batch_size * run.sequence_length / sum(weights)
        epochs = {
            each.name: wanted * weight / size for each, weight, size in zip(sources, weights, tokens, strict=True)
        }
        sample.warnings += [f"by an estimate from its size, {text}" for text in repeats(run, epochs)]
