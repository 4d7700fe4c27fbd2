"""The records in a checkpoint folder, local or in a bucket."""

import contextlib
import json
import posixpath
from dataclasses import dataclass

from pilothouse.clients.storage import NotFoundError, Storage, open_storage
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.checkpoint_records import FOLDER, LEDGER_FILE, Ledger


@dataclass(frozen=True)
class StoredRecords:
    """As `holds.Records` asks for."""

    checkpoints: Storage

    @classmethod
    def writable(cls, location: str) -> "StoredRecords":
        return cls(open_storage(location, "read_write"))

    def names(self) -> list[str]:
        return [posixpath.basename(file.path) for file in self.checkpoints.children(FOLDER)[1]]

    def read(self, name: str) -> bytes:
        with contextlib.suppress(NotFoundError):
            return self.checkpoints.read(f"{FOLDER}/{name}")
        return b""

    def write(self, name: str, content: bytes) -> None:
        self.checkpoints.write(f"{FOLDER}/{name}", content)

    def delete(self, name: str) -> None:
        self.checkpoints.delete(f"{FOLDER}/{name}")

    def ledger(self) -> Ledger:
        """An empty one if it is missing or garbled."""
        with contextlib.suppress(ValueError):
            return jsonform.load(Ledger, json.loads(self.read(LEDGER_FILE)))
        return Ledger()
