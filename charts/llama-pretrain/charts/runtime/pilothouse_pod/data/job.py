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
        """Two pods or runs may write the same file at once. A restart reuses the name of what it left half-written."""
        path = self.folder / name
        return replacing(path, f".{path.name}.{self.run.namespace}.{self.run.name}.{self.index}")

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as path:
            path.write_bytes(content)

    def bad(self, tally: DataCounts, where: str, why: str) -> None:
        if tally.lost.get(BAD, 0) >= (allowed := self.run.data.max_bad_records):
            raise too_many_bad(f"{where}, {why}", allowed)
        tally.lose(BAD, f"{where}, {why}")
