"""One pod's share of the data stage."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from pilothouse_pod.data.files import Source
from pilothouse_pod.data.records import too_many_bad
from pilothouse_pod.records.prepared import DataCounts
from pilothouse_pod.records.whole_file import replacing
from pilothouse_pod.spec.run import Run

BAD = "left out as bad"


@dataclass(frozen=True, kw_only=True)
class Job:
    run: Run
    folder: Path
    sources: list[Source]
    index: int = 0
    pods: int = 1

    def writing(self, name: str) -> AbstractContextManager[Path]:
        """A draft to write, named for this pod since others may write the same file. A restart reuses the draft."""
        path = self.folder / name
        return replacing(path, f".{path.name}.{self.run.namespace}.{self.run.name}.{self.index}")

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as path:
            path.write_bytes(content)

    def count_bad_record(self, counts: DataCounts, where: str, why: str) -> None:
        allowed = self.run.data.max_bad_records
        if counts.lost.get(BAD, 0) >= allowed:
            raise too_many_bad(f"{where}, {why}", allowed)
        counts.lose(BAD, f"{where}, {why}")
