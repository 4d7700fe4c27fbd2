"""A data stage's findings, for a made-up run folder."""

from pilothouse_pod.records import contamination, jsonform
from pilothouse_pod.records.contamination import CLEAN, FOUND, Contamination, Findings, Place
from support.made_runs import T0, exit_of, write_pod


def entry(task="hellaswag", source="/shared/web", found=0):
    places = [Place(file=f"{source}/{n}.jsonl", record=7 * n + 3, example="A man is <b>rowing") for n in range(found)]
    counts = {"examples": 10042, "examples_checked": 10040, "examples_found": found, "records": 2 * found}
    return Contamination(task=task, source=source, status=FOUND if found else CLEAN, places=(*places[:5],), **counts)


def write_data_stage(root, run, *entries, at=T0 - 100, release="first"):
    """Returns the file."""
    ended = exit_of("succeeded", at + 50)
    folder = write_pod(root, run, 0, at, [(at, "x")], ended, job=f"data{at:.0f}", stage="data", release=release)
    file = folder / "files" / contamination.FILE
    file.parent.mkdir()
    file.write_bytes(jsonform.dump(Findings(entries=entries)))
    return file
