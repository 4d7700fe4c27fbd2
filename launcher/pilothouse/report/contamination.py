"""What a run's data stages found of the evaluation's examples. What they did not look for is "not checked"."""

import json
from collections.abc import Sequence

from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import StorageError
from pilothouse_pod.records import contamination, jsonform
from pilothouse_pod.records.artifact_format import FILES_FOLDER, StartId
from pilothouse_pod.records.contamination import FOUND, Contamination, Findings
from pilothouse_pod.spec.run import Run

MAX_BYTES = 64 * 2**20


def read_contamination(
    folder: RunFolder, run: Run | None, release: Sequence[list[StartId]], resumed: Sequence[list[StartId]]
) -> tuple[Contamination, ...]:
    """`resumed` also has the attempts of earlier releases. Their files may have differed, so only finds count."""
    entries: dict[tuple[str, str], Contamination] = {}
    current: set[str] = set()
    newest = {pods[0] for pods in release}
    for pod in (pods[0] for pods in resumed if pods[0].stage == "data"):
        for each in _entries(folder, pod):
            key = each.task, each.source
            was_found = key in entries and entries[key].status == FOUND
            if each.status == FOUND or (pod in newest and not was_found):
                entries[key] = each
            if pod in newest:
                current.add(each.task)
    missing = [task for task in contamination.tasks_of(run) if task not in current] if run else []
    if run and missing:
        problem = "the data stage has not searched the files for it"
        if not run.data.own:
            problem = "only training.data.raw and training.data.chat can be searched"
        sources = [word for word in run.data.own if word.startswith("/")] or ["the data"]
        for key in ((task, source) for task in missing for source in sources):
            entries.setdefault(key, Contamination(task=key[0], source=key[1], problem=problem))
    return tuple(entries.values())


def _entries(folder: RunFolder, pod: StartId) -> tuple[Contamination, ...]:
    file = folder.files(pod).get(f"{FILES_FOLDER}/{contamination.FILE}")
    if not file:
        return ()
    try:
        if file.size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        findings = jsonform.load(Findings, json.loads(folder.storage.read(file.path)))
        if findings.format > contamination.FORMAT:
            raise ValueError(f"it has format {findings.format}; upgrade Pilothouse")
        return findings.entries
    except (StorageError, ValueError, RecursionError) as error:
        folder.warn(f"{folder.storage.url(file.path)} is left out: {error}")
        return ()
