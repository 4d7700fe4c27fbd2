"""What is fetched once for a run's benchmarks. It can be fetched again, so a later release may use other names.

evaluation/inputs/*.whl                      lm-eval
evaluation/inputs/tasks-DIGEST/fetched.json  a `Fetched`, written last
evaluation/inputs/tasks-DIGEST/cache.tar     Hugging Face's cache, with the tasks' data
evaluation/inputs/tasks-DIGEST/examples.jsonl
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.listing_digest import listing_digest
from pilothouse_pod.records.scores import FOLDER
from pilothouse_pod.spec.run import Run

FETCHED_FILE, CACHE_FILE, EXAMPLES_FILE = "fetched.json", "cache.tar", "examples.jsonl"
REHEARSAL = "PILOTHOUSE_REHEARSED_EXAMPLES"  # a variable: how many examples of each task a rehearsal scores


class Example(NamedTuple):
    task: str  # the entry of training.evaluation.tasks
    text: str
    answer: str = ""


@dataclass(frozen=True, kw_only=True)
class Fetched:
    release: str = ""
    failures: dict[str, str] = field(default_factory=dict)  # the reason, by task
    broken: tuple[str, ...] = ()  # those of them that are the user's own


def programme_folder(run: Run) -> Path:
    """Or the run's own. By the folder's name, as a phase that is scored on demand does not know that it is one."""
    own = Path(run.artifacts.folder)
    return own.parents[1] if own.parent.name == "phases" else own


def inputs_folder(run: Run) -> Path:
    return programme_folder(run) / FOLDER / "inputs"


def tasks_folder(run: Run) -> Path:
    files = []
    for folder, inside, names in os.walk(run.evaluation.task_folder):
        if "pods" in inside or folder == str(programme_folder(run)):  # a run's folder, which keeps changing
            inside.clear()
            continue
        for path in (Path(folder, name) for name in names if not name.endswith(".pyc")):
            with contextlib.suppress(OSError):
                files.append((str(path), path.stat().st_size, path.stat().st_mtime_ns))
    return inputs_folder(run) / f"tasks-{listing_digest(sorted(files), sorted(run.evaluation.tasks))}"


def fetched(run: Run) -> Fetched | None:
    with contextlib.suppress(OSError, ValueError):
        return jsonform.load(Fetched, json.loads((tasks_folder(run) / FETCHED_FILE).read_bytes()))
    return None


def examples_file(run: Run) -> Path:
    return tasks_folder(run) / EXAMPLES_FILE


def examples(run: Run) -> Iterator[Example]:
    """Those of the tasks whose data has been fetched."""
    if run.evaluation.tasks:
        with contextlib.suppress(FileNotFoundError), examples_file(run).open("rb") as lines:
            yield from (Example(**json.loads(line)) for line in lines)
