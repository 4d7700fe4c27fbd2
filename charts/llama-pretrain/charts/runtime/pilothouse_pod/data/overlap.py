"""Searching the user's files for the evaluation's examples. It reads the files again, so it needs no prepared data.

What it finds in a part is kept in `job.folder`, under a digest of the examples and of the part's content. So are a
JobSet's findings as a whole, since each restart runs the data stage again while the GPUs wait.
"""

import contextlib
import itertools
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy

from pilothouse_pod.data import named_sets, parts, records
from pilothouse_pod.data.conversations import FIELDS, Conversation, conversation_of
from pilothouse_pod.data.digests import digest_of, with_digests
from pilothouse_pod.data.files import DataError, Piece, Source
from pilothouse_pod.data.job import Job
from pilothouse_pod.data.ngrams import EXAMPLE_CHARACTERS, Index
from pilothouse_pod.data.pairs import pair_of
from pilothouse_pod.data.parts import Part
from pilothouse_pod.engines.stage_commands import data_folder
from pilothouse_pod.records import contamination, jsonform, prepared, task_inputs
from pilothouse_pod.records.contamination import CLEAN, FOUND, NOT_CHECKED, Contamination, Findings, Place
from pilothouse_pod.records.log_lines import say, say_made
from pilothouse_pod.records.prepared import Prepared
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.validation import files_of_sets

VERSION = 1  # raise it when the same files and examples give other findings
MOST_CHARACTERS = 2**25  # of all tasks' examples
PLACES = 5  # for each task and source
_MOST_LISTED = 20  # tasks and sources, whose places are in the log

Tasks = dict[str, list[tuple[str, str]]]  # each example's prompt and answer


def check(job: Job, find_sources: Callable[[], Sequence[Source]], done: Prepared | None) -> list[Contamination]:
    """Pod 0 has `done`, and gets an entry for each task and source. The others do their share. It never raises."""
    kept = replace(job, folder=job.folder.with_name(".overlap"))
    name = f"found-by-{job.jobset_uid}-{digest_of(data_folder(job.run), job.run.phase.name)[:8]}.json"
    with contextlib.suppress(OSError, ValueError):
        return list(jsonform.load(Findings, json.loads((kept.folder / name).read_bytes())).entries)
    entries = _check_or_say_why(job, kept, find_sources, done)
    if done:
        with contextlib.suppress(OSError):
            kept.folder.mkdir(exist_ok=True)
            kept.write(name, jsonform.dump(Findings(entries=tuple(entries))))
    return entries


def _check_or_say_why(
    job: Job, kept: Job, find_sources: Callable[[], Sequence[Source]], done: Prepared | None
) -> list[Contamination]:
    names = contamination.tasks_of(job.run)
    if not names:
        return []
    try:
        sources = with_digests(job, find_sources())
        given = {file.digest for source in sources for file in source.files}
        if done and done.form and given != {file.digest for file in prepared.files_in(done.folder)}:
            raise DataError("the files have changed since they were tokenised")
        return _check(kept, sources, names)
    except Exception as error:
        named = done.sources if done else ()
        return [Contamination(task=task, source=each, problem=_why(error)) for task in names for each in named]


def _why(error: Exception) -> str:
    return f"{str(error) if isinstance(error, DataError | OSError) else repr(error):.300}"


def _check(job: Job, sources: Sequence[Source], names: Sequence[str]) -> list[Contamination]:
    tasks, totals = _examples(job.run, names)
    if not any(tasks.values()):
        raise DataError("there are no examples to look for")
    index, every = Index.of(tasks), [example for examples in tasks.values() for example in examples]
    task_of = numpy.repeat(range(len(tasks)), [len(each) for each in tasks.values()])
    checked = numpy.bincount(task_of[index.words[:, 1] > 0], minlength=len(tasks))
    todo = parts.lasting_parts(sources)
    form = digest_of(VERSION, list(tasks.values()), job.run.data.text_field, bool(job.run.data.raw), job.run.task)
    examples: dict[int, set[int]] = {n: set() for n in range(len(sources))}
    problems: dict[int, str] = {}

    def search(part: Part, work: Callable[[Job, Part], dict[str, Any]]) -> dict[str, Any] | None:
        name = digest_of(form, [(piece.file.digest, piece.start, piece.end) for piece in part.pieces])
        try:
            found: dict[str, Any] = {}
            with contextlib.suppress(FileNotFoundError, ValueError):
                found = json.loads((job.folder / name).read_bytes())
            if not found:
                found = work(job, part)
                job.write(name, json.dumps(found).encode())
                say(f"{part.name} is searched")
        except Exception as error:
            problems[part.source] = _why(error)
            return None
        examples[part.source].update(found.pop("examples"))
        return found

    say(f"searching the data for {len(every):,} examples of {', '.join(names)}")
    job.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        index.save(scratch)
        results = parts.share_out(job, todo, _Searcher(scratch, task_of), search)
    entries = []
    for n, source in enumerate(() if job.index else sources):
        its_parts = [part for part in todo if part.source == n]
        counts, places = _joined(its_parts, results, every)
        found = numpy.bincount(task_of[list(examples[n])], minlength=len(tasks))
        for t, task in enumerate(tasks):
            problem = problems.get(n, "")
            if not checked[t]:
                problem = "all are too short or too alike" if totals[task] else "there are no examples to look for"
            entry = Contamination(
                task=task,
                source=source.name,
                status=FOUND if found[t] else NOT_CHECKED if problem else CLEAN,
                problem=problem,
                examples=totals[task],
                examples_checked=int(checked[t]),
                examples_found=int(found[t]),
                records=counts[t],
                places=tuple(places[t]),
            )
            entries.append(entry)
    return entries


def _examples(run: Run, names: Sequence[str]) -> tuple[Tasks, dict[str, int]]:
    """Each task's distinct examples, and their number. If there are too many, the largest tasks lose their last."""
    seen: dict[str, set[int]] = {name: set() for name in names}
    tasks: Tasks = {name: [] for name in names}
    sizes, full = dict.fromkeys(names, 0), set()
    for task, *texts in itertools.chain(task_inputs.examples(run), _of_validation_sets(run)):
        example = texts[0][:EXAMPLE_CHARACTERS], texts[1][:EXAMPLE_CHARACTERS]
        if hash(example) not in seen[task] and task not in full:
            tasks[task].append(example)
            sizes[task] += sum(map(len, example))
        seen[task].add(hash(example))
        while sum(sizes.values()) > MOST_CHARACTERS:
            largest = max(sizes, key=sizes.__getitem__)
            sizes[largest] -= sum(map(len, tasks[largest].pop()))
            full.add(largest)
    return tasks, {task: len(each) for task, each in seen.items()}


def _of_validation_sets(run: Run) -> Iterator[task_inputs.Example]:
    for name, entries in files_of_sets(run).items():
        for file in named_sets.files_in(run, name, entries):
            reader = records.Reader(Piece(file, 0, file.size), lambda *_: None, named_sets.columns_of(run))
            for _, content in reader.records(lambda record: named_sets.content_of(record, run.data.text_field)):
                yield task_inputs.Example(contamination.VALIDATION + name, _said(content))


def _text_of(run: Run, record: Any) -> str:
    if run.data.raw:
        return records.text_of(record, run.data.text_field)
    return "\n".join(map(_said, pair_of(record)[:2] if run.task == "dpo" else [conversation_of(record)]))


def _said(content: str | Conversation) -> str:
    if isinstance(content, str):
        return content
    fields = (field for message in content.messages for field in message.items())
    return "\n".join(value for key, value in fields if key != "role" and isinstance(value, str))


@dataclass(frozen=True)
class _Searcher:
    index_folder: str
    task_of: Any  # by example
    needs_own_process = False

    def __call__(self, job: Job, part: Part) -> dict[str, Any]:
        index, run = Index.load(self.index_folder), job.run
        counts = [0] * (self.task_of[-1] + 1)
        examples, places, lines = set(), [], []
        for n, piece in enumerate(part.pieces):
            # Bad records were reported when they were tokenised.
            reader = records.Reader(piece, lambda *_: None, [run.data.text_field] if run.data.raw else FIELDS)
            last: dict[int, int] = {}
            for number, example in index.search(reader.records(lambda record: _text_of(run, record))):
                examples.add(example)
                task = int(self.task_of[example])
                if last.get(task) != number:
                    last[task] = number
                    counts[task] += 1
                    if counts[task] <= PLACES:
                        places.append((n, number, task, example))
            lines.append(reader.lines)
        return {"examples": sorted(examples), "records": counts, "places": places, "lines": lines}


def _joined(
    todo: Sequence[Part], results: dict[str, Any], every: Sequence[tuple[str, str]]
) -> tuple[dict[int, int], dict[int, list[Place]]]:
    """By task: the number of records that contain an example, and the first, with their numbers in the whole file."""
    counts: dict[int, int] = defaultdict(int)
    places: dict[int, list[Place]] = defaultdict(list)
    lines: dict[str, int] = defaultdict(int)
    for part in todo:
        if found := results[part.name]:
            for task, count in enumerate(found["records"]):
                counts[task] += count
            for n, number, task, example in found["places"]:
                path = part.pieces[n].file.path
                if len(places[task]) < PLACES and lines[path] >= 0:
                    beginning = " ".join(" ".join(every[example]).split())[:100]
                    places[task].append(Place(file=path, record=lines[path] + number, example=beginning))
        for n, piece in enumerate(part.pieces):  # after a piece that was not read, the numbers are unknown
            lines[piece.file.path] += found["lines"][n] if found else -(2**62)
    return counts, places


def report(entries: Sequence[Contamination], folder: str) -> None:
    """In the log, and in a file for `pilothouse report`."""
    for entry in [each for each in entries if each.status == FOUND][:_MOST_LISTED]:
        for place in entry.places:
            say(f"{place.file}, record {place.record}, contains an example of {entry.task}: {place.example!r}")
    for warning in contamination.warnings_of(entries):
        say(f"warning: {warning}")
    for task in dict.fromkeys(entry.task for entry in entries):
        own = [entry for entry in entries if entry.task == task]
        if all(entry.status == CLEAN for entry in own):
            say_made(f"no source contains any of {own[0].examples_checked:,} examples of {task} that were looked for")
    if entries:
        Path(folder, contamination.FILE).write_bytes(jsonform.dump(Findings(entries=tuple(entries))))
