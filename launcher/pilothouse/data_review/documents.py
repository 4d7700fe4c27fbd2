"""The documents of a step, found as the trainer finds them, and decoded from the tokens that it reads."""

import bisect
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy

from pilothouse.clients.programme_folder import ProgrammeFolder, open_folder
from pilothouse.clients.run_folder import RunFolder, attempts_of, read_data_order
from pilothouse.clients.storage import PARALLEL, NotFoundError, StorageError, open_storage
from pilothouse.data_review.pod_paths import PodPaths
from pilothouse.errors import InputError
from pilothouse.report.programme import ancestry
from pilothouse_pod.data import token_files
from pilothouse_pod.data.shuffle import Range
from pilothouse_pod.data.stream import Stream
from pilothouse_pod.records import jsonform, prepared
from pilothouse_pod.records.artifact_format import StartId
from pilothouse_pod.records.data_order import DataOrder, Extent
from pilothouse_pod.records.prepared import FileList, Prepared
from pilothouse_pod.spec.run import BESIDE_TRAINING, STREAM, WEIGHTS, Run

Decode = Callable[[list[int]], str]


@dataclass(frozen=True, kw_only=True)
class Document:
    source: str
    file: str
    record: int  # from 1: the line of a JSON Lines or text file, or else the row
    tokens: int  # of it, that this step read
    text: str  # all of it


def documents_of(location: str, step: int, warn: Callable[[str], None]) -> list[Document]:
    """In a programme's folder, `step` is one of its whole curve."""
    folder = open_folder(open_storage(location), only_first_pods=True)
    if isinstance(folder, ProgrammeFolder):
        folder, step = _in_programme(folder, step, warn)
    run = _trained_run(folder)
    if not run:
        raise InputError(f"{folder.location} holds no run that has begun to train; give a run's name or its folder")
    order = read_data_order(folder, _training_attempts(folder)) if run.data.order == STREAM else None
    if not order:
        why = "only a run with training.data.order=stream stores one, once its trainer has started"
        raise InputError(f"{folder.location} has no record of its data's order: {next(iter(folder.warnings), why)}")
    first = order.periods[0].after_step + 1
    if not first <= step <= run.steps:
        raise InputError(f"--step {step} is not a step of this run's stream; give one from {first} to {run.steps}")
    paths = PodPaths(run, folder.storage)
    try:
        if order.packed:
            return list(_examples(order, step, paths))
        return _documents(order, step, paths, _decoder(order, run, paths, warn))
    except OSError as error:
        raise StorageError(f"cannot read {error.filename}: {error.strerror}") from None


def _training_attempts(folder: RunFolder) -> list[list[StartId]]:
    return [pods for pods in attempts_of(folder) if pods[0].stage not in BESIDE_TRAINING]


def _trained_run(folder: RunFolder) -> Run | None:
    start = next(filter(None, map(folder.first_start, reversed(_training_attempts(folder)))), None)
    return start.run if start else None


def _in_programme(programme: ProgrammeFolder, step: int, warn: Callable[[str], None]) -> tuple[RunFolder, int]:
    """The phase that has this step, and the number that it has there. One on the curve comes before a side branch."""
    begun = {name: run for name, phase in programme.phases.items() if (run := _trained_run(phase.folder))}
    if not begun:
        raise InputError(f"no phase of {programme.name} has begun to train; try again once the first has")

    def offset(run: Run) -> int:
        if run.phase.parent not in begun:
            return 0
        parent = begun[run.phase.parent]
        return offset(parent) + (parent.steps if run.checkpoint.inherit == WEIGHTS else 0)

    having = [name for name, run in begun.items() if run.origin.step < step - offset(run) <= run.steps]
    if not having:
        first = min(offset(run) + run.origin.step + 1 for run in begun.values())
        last = max(offset(run) + run.steps for run in begun.values())
        raise InputError(f"--step {step} is in no phase that has begun to train; give one from {first} to {last}")
    curve = ancestry(programme.phases, list(programme.phases)[-1])
    *others, name = sorted(having, key=lambda each: each in curve)
    if others:
        warn(f"this is the phase {name}; for the same step of {', '.join(others)}, give that phase's folder or name")
    return programme.phases[name].folder, step - offset(begun[name])


def _documents(order: DataOrder, step: int, paths: PodPaths, decode: Decode) -> list[Document]:
    stream, period = Stream(order, paths.read), order.period_of(step)
    files: dict[str, list[tuple[int, int, str, Extent]]] = defaultdict(list)  # by part
    for file in (file for file_set in order.file_sets for file in file_set.files):
        for extent in file.extents:
            files[extent.part].append((extent.first_document, extent.documents, file.path, extent))
    for listed in files.values():
        listed.sort(key=lambda each: each[:2])

    def read(source: str, piece: Range) -> list[Document]:
        extent, end = piece.extent, piece.first_token + piece.tokens
        first, starts = token_files.documents_within(paths.read, extent, piece.first_token, end)
        after, last = first + len(starts), extent.first_token + extent.tokens
        if after < extent.first_document + extent.documents:
            last = int(token_files.starts(paths.read, extent, after, 1)[0])
        tokens = token_files.tokens(paths.read, extent, int(starts[0]), last - int(starts[0]))
        numbers = numpy.arange(first, after) + 1
        if extent.lines_before is not None:
            numbers = token_files.numbers(paths.read, f"{extent.part}.records", "<i8", 8 * first, len(starts))
        found = []
        for n, (low, high) in enumerate(itertools.pairwise([*starts.tolist(), last])):
            listed = files[extent.part]
            *_, path, own = listed[bisect.bisect_right(listed, first + n, key=lambda each: each[0]) - 1]
            text = decode(tokens[low - starts[0] : high - starts[0]].tolist())
            record, count = int(numbers[n]) + (own.lines_before or 0), min(high, end) - max(low, piece.first_token)
            found.append(Document(source=source, file=path, record=record, tokens=count, text=text))
        return found

    wanted = [
        (period.sources[take.feed.source], piece)
        for take in stream.takes(step, 0, period.batch)
        for piece in stream.shuffle_of(take.feed).ranges(take.position, len(take.rows) * period.length)
    ]
    with ThreadPoolExecutor(PARALLEL) as pool:
        return [each for found in pool.map(lambda each: read(*each), wanted) for each in found if each.tokens]


def _examples(order: DataOrder, step: int, paths: PodPaths) -> Iterator[Document]:
    import pyarrow.parquet

    period = order.period_of(step)
    packs = Stream(order).packs(step, 0, period.batch)
    folder = next(order.files_of(feed)[0].path for feed in period.feeds if feed.source == 0)
    made = jsonform.load(Prepared, json.loads(paths.read(f"{folder}/{prepared.RECORD}")))
    files = jsonform.load(FileList, json.loads(paths.read(f"{folder}/{prepared.FILES}"))).files
    tokenizer = _tokenizer_from(paths.read(f"{folder}/{prepared.TOKENIZER}"))

    def rows_of(path: str) -> Iterator[dict[str, list[int]]]:
        file = pyarrow.parquet.ParquetFile(paths.open(path), pre_buffer=False)
        ends = numpy.cumsum([file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)])
        for pack in packs:
            group = int(numpy.searchsorted(ends, pack, "right"))
            table = file.read_row_group(group, use_threads=False)
            yield table.slice(pack - ends[group] + len(table), 1).to_pylist()[0]

    rows = rows_of(prepared.packs_file(folder, "training")), rows_of(f"{folder}/{prepared.PACKED_RECORDS}")
    for row, origins in zip(*rows, strict=True):
        edges = itertools.pairwise([*row["seq_start_id"], len(row["input_ids"])])
        for (start, end), n, record in zip(edges, origins["file"], origins["record"], strict=True):
            text, file = tokenizer(row["input_ids"][start:end]), files[n]
            yield Document(
                source=made.sources[file.source], file=file.path, record=record, tokens=end - start - 1, text=text
            )


def _tokenizer_from(content: bytes, *, without_special: bool = False) -> Decode:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(content.decode())
    return lambda ids: str(tokenizer.decode(ids, skip_special_tokens=without_special))


def _decoder(order: DataOrder, run: Run, paths: PodPaths, warn: Callable[[str], None]) -> Decode:
    """Of the data stage's tokenizer, or else the run's."""
    folders = [each for each in (order.prepared, run.data.tokenizer) if each.startswith("/")]
    for folder in folders:
        try:
            return _tokenizer_from(paths.read(os.path.join(folder, prepared.TOKENIZER)), without_special=True)
        except (NotFoundError, InputError):
            continue
    name = run.data.tokenizer or (run.model.hub_repo if run.model else "")
    if name and name not in folders:
        from huggingface_hub import hf_hub_download

        try:
            with open(hf_hub_download(name, prepared.TOKENIZER), "rb") as file:
                return _tokenizer_from(file.read(), without_special=True)
        except Exception as error:  # the client's errors differ between its releases
            name += f" ({type(error).__name__})"
    warn(f"the tokenizer.json of {name or 'the run'} cannot be read here, so each text is its tokens' ids")
    return lambda ids: " ".join(map(str, ids))
