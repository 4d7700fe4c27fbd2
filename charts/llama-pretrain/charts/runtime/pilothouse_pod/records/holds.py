"""How a run keeps the checkpoint that it starts from out of its parent's pruning. This is stored data.

The holder writes its hold, and then looks for the pruner's mark. The pruner writes its mark, and then looks for holds.
So if both come at once, at least one of them sees the other.
"""

import contextlib
import hashlib
import json
import posixpath
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.checkpoint_files import MEGATRON
from pilothouse_pod.records.checkpoint_records import LEDGER_FILE, save_file
from pilothouse_pod.spec.run import Run

LAPSES_S = 30 * 86400  # after its run last started a pod or saved
PRUNING = "pruning-"  # and the step


class Records(Protocol):
    """The files in a checkpoint folder's .pilothouse/, on a mount or in a bucket."""

    def names(self) -> list[str]: ...

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""

    def write(self, name: str, content: bytes) -> None: ...

    def delete(self, name: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Hold:
    step: int
    run: str
    namespace: str
    folder: str  # of that run's own checkpoints, which tells it from others of its name
    to_the_end: bool = False  # and not only until it has checkpoints of its own
    renewed_at: float = 0.0  # Unix time
    digest: str = ""  # of the save, when it was first held
    as_milestone: bool = False  # the pods of earlier releases know no holds, and spare only those

    @property
    def file(self) -> str:
        return f"hold-{self.step}-{hashlib.sha256(self.folder.encode()).hexdigest()[:12]}.json"

    @property
    def lapses_at(self) -> float:
        return self.renewed_at + LAPSES_S


def hold_for(run: Run, step: int, *, to_the_end: bool) -> Hold:
    folder = run.checkpoint.url or run.checkpoint.folder
    return Hold(step=step, run=run.name, namespace=run.namespace, folder=folder, to_the_end=to_the_end)


def for_average(run: Run) -> Iterator[tuple[str, Hold]]:
    """While its export waits in a queue. Each comes with the pods' path of its checkpoint folder."""
    for entry in run.export.average:
        folder, name = posixpath.split(entry)
        if step := int(entry) if entry.isdecimal() else MEGATRON.step_of(name):
            hold = Hold(step=step, run=run.name, namespace=run.namespace, folder=run.export.folder)
            yield folder or run.checkpoint.folder, hold


def holds_in(records: Records, run: Run | None = None) -> list[Hold]:
    """All of them, or that run's."""
    found = []
    for name in sorted(records.names()):
        if name.startswith("hold-"):
            with contextlib.suppress(ValueError):
                found.append(jsonform.load(Hold, json.loads(records.read(name))))
    return [each for each in found if not run or each.folder == (run.checkpoint.url or run.checkpoint.folder)]


def take(records: Records, hold: Hold) -> str:
    """Writes or renews it. Returns why that came too late, if so. Only afterwards check that the files are there."""
    save, ledger = _fields(records, save_file(hold.step)), _fields(records, LEDGER_FILE)
    others = [each for each in holds_in(records) if each.step == hold.step]
    marks = bool(save.get("sizes") and ledger and "curve" not in ledger and not save.get("milestone"))
    digest = next((each.digest for each in others if each.folder == hold.folder), "") or save.get("digest", "")
    hold = replace(hold, digest=digest, as_milestone=marks or any(each.as_milestone for each in others))
    renew(records, hold)
    if marks:
        records.write(save_file(hold.step), json.dumps(save | {"milestone": True}).encode())
    if f"{PRUNING}{hold.step}" in records.names():
        return "its run is deleting it just now"
    return "" if save.get("digest", digest) == digest else "its run has gone back, and has saved that step again"


def renew(records: Records, hold: Hold) -> None:
    records.write(hold.file, jsonform.dump(replace(hold, renewed_at=time.time())))


def release(records: Records, hold: Hold) -> None:
    holds = [each for each in holds_in(records) if each.step == hold.step]
    save = _fields(records, save_file(hold.step))
    if save and [(each.folder, each.as_milestone) for each in holds] == [(hold.folder, True)]:
        records.write(save_file(hold.step), json.dumps(save | {"milestone": False}).encode())
    records.delete(hold.file)


def _fields(records: Records, name: str) -> dict[str, Any]:
    """As they are stored, since an earlier release may have to read them again."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(records.read(name)))
    return {}
