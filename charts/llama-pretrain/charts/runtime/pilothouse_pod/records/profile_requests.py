"""How `pilothouse profile` reaches a rank: through files in the pod's scratch folder, of which a rank looks for one.

profile/RANK/           made by the rank once it trains
profile/RANK/request    a `Trace` with what is asked for. It stays until that is over, and so keeps out a second
profile/RANK/ID.json    the same `Trace`, as it is now
"""

import contextlib
import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.whole_file import write_whole

REQUEST = "request"
PROFILES = "profiles"  # in the artifact folder
WAITING, TRACING, WRITTEN, BUSY, FAILED = "waiting", "tracing", "written", "busy", "failed"


@dataclass(frozen=True, kw_only=True)
class Trace:
    id: str = ""
    rank: int = 0
    steps: int = 0
    state: str = WAITING
    first_step: int | None = None  # as the log numbers them
    last_step: int | None = None
    location: str = ""
    reason: str = ""  # why it is BUSY or has FAILED

    @property
    def is_over(self) -> bool:
        return self.state not in (WAITING, TRACING)


def folder_for(scratch: Path, rank: int) -> Path:
    return scratch / "profile" / str(rank)


def read(file: Path) -> Trace:
    return jsonform.load(Trace, json.loads(file.read_bytes()))


def store(folder: Path, trace: Trace) -> None:
    write_whole(folder / f"{trace.id}.json", jsonform.dump(trace))


def ask(scratch: Path, known: Trace, within_s: float) -> Trace:
    """Makes the request if it is new, and waits for news."""
    folder = folder_for(scratch, known.rank)
    file = folder / f"{known.id}.json"
    if not folder.exists():
        return replace(known, state=FAILED, reason="it has not begun to train; ask again once it has made a step")
    if not file.exists():
        store(folder, known)
        try:
            os.link(file, folder / REQUEST)
        except FileExistsError:
            return replace(known, state=BUSY, reason="another profile is under way; ask again when it is written")
    deadline = time.monotonic() + within_s
    while read(file) == known and time.monotonic() < deadline:
        time.sleep(0.1)
    return read(file)


def end(folder: Path, trace: Trace) -> None:
    with contextlib.suppress(FileNotFoundError):
        (folder / REQUEST).unlink()
    store(folder, trace)
