"""Which of a run's sources contain its evaluation's examples. This is stored data: a file of the data stage's pod 0."""

from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.validation import files_of_sets

FORMAT = 1
FILE = "contamination.json"
FOUND, CLEAN, NOT_CHECKED = "found", "clean", "not checked"
VALIDATION = "validation/"  # and the name of a validation set, in place of a task
_MOST_WARNINGS = 10  # of each kind


@dataclass(frozen=True, kw_only=True)
class Place:
    file: str
    record: int  # from 1: its line, row or item
    example: str  # how the example begins


@dataclass(frozen=True, kw_only=True)
class Contamination:
    """Of one task in one source."""

    task: str
    source: str
    status: str = NOT_CHECKED
    problem: str = ""  # why the source was not checked, or not all of it
    examples: int = 0  # the task's distinct ones
    examples_checked: int = 0
    examples_found: int = 0
    records: int = 0  # of the source, that contain any
    places: tuple[Place, ...] = ()  # the first of those


@dataclass(frozen=True, kw_only=True)
class Findings:
    format: int = FORMAT
    entries: tuple[Contamination, ...] = ()


def tasks_of(run: Run) -> list[str]:
    """What the data is searched for."""
    sets = [VALIDATION + name for name in files_of_sets(run) if run.data.own]
    return list(dict.fromkeys([*run.evaluation.tasks, *sets]))


def warnings_of(entries: Sequence[Contamination]) -> list[str]:
    found, unchecked = [], dict[str, dict[str, None]]()
    for each in sorted(entries, key=lambda entry: -entry.examples_found):
        if each.status == FOUND:
            share = f"{each.examples_found:,} of {counted(each.examples, 'example')} of {each.task}"
            first = "".join(f", first {place.file}, record {place.record}" for place in each.places[:1])
            found.append(f"{each.source} contains {share}, in {counted(each.records, 'record')}{first}")
        if each.problem:
            unchecked.setdefault(each.problem, {})[each.task] = None
        elif 2 * each.examples_checked < each.examples:
            unchecked.setdefault("most examples are too short, too alike or too many", {})[each.task] = None
    if found[_MOST_WARNINGS:]:
        found[_MOST_WARNINGS:] = [f"and {len(found) - _MOST_WARNINGS} more such; `report --json` has them all"]
    gaps = [f"contamination with {', '.join(tasks)} is not checked: {why}" for why, tasks in unchecked.items()]
    return found + gaps[:_MOST_WARNINGS]
