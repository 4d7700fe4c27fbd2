"""One pod's share of the data stage."""

import os
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pilothouse_pod.data.records import too_many_bad
from pilothouse_pod.records.prepared import DataCounts
from pilothouse_pod.records.whole_file import replacing
from pilothouse_pod.spec.run import Run

T = TypeVar("T")
BAD = "left out as bad"


@dataclass(frozen=True, kw_only=True)
class Job:
    run: Run
    folder: Path
    jobset_uid: str
    index: int = 0
    pods: int = 1

    def draft(self, name: str) -> Path:
        """Named for this pod, since others may write the same file. A restart reuses it."""
        path = self.folder / name
        return path.with_name(f".{path.name}.{self.jobset_uid}.{self.index}")

    def publish(self, name: str) -> None:
        os.replace(self.draft(name), self.folder / name)

    def writing(self, name: str) -> AbstractContextManager[Path]:
        return replacing(self.folder / name, self.draft(name).name)

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as path:
            path.write_bytes(content)

    def shares(self, work: Sequence[T]) -> list[list[T]]:
        """Each pod's, with this one's first. Later rounds of dealing start at a random pod: where only one part in
        every few has work, as in JSON arrays or Parquet files of one row group, one pod would else get them all."""
        dice, shares = random.Random(0), [list[T]() for _ in range(self.pods)]
        first = 0
        for start in range(0, len(work), self.pods):
            for n, each in enumerate(work[start : start + self.pods]):
                shares[(first + n - self.index) % self.pods].append(each)
            first = dice.randrange(self.pods)
        return shares

    def own_first(self, work: Sequence[T]) -> list[T]:
        """This pod's share, and then the others', from the end. So no pod waits for another, and few do the same."""
        shares = self.shares(work)
        return [*shares[0], *(each for share in shares[1:] for each in reversed(share))]

    def count_bad_record(self, counts: DataCounts, where: str, why: str) -> None:
        allowed = self.run.data.max_bad_records
        if counts.lost.get(BAD, 0) >= allowed:
            raise too_many_bad(f"{where}, {why}", allowed)
        counts.lose(BAD, f"{where}, {why}")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1  # macOS has none
