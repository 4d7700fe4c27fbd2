"""Writing a curve's files. They are short, as a bucket mount may upload a whole file again when it grows."""

import io
import time
from pathlib import Path
from typing import Any

SEGMENT_BYTES = 2**20


class Segments:
    """Files whose names sort by age, each with the same header."""

    def __init__(self, folder: Path, name: str, header: bytes) -> None:
        """`name` has {} for the time."""
        self._folder, self._name, self._header = folder, name, header
        self._file, self._room = folder, 0

    def write(self, record: bytes) -> None:
        if self._room <= 0:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file, self._room = self._folder / self._name.format(f"{time.time():.6f}"), SEGMENT_BYTES
            record = self._header + record
        room, self._room = self._room, 0  # after a write that fails, the file may end in half a record
        with self._file.open("ab") as file:
            self._room = room - file.write(record)


def event_record(event: Any) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    record = io.BytesIO()
    RecordWriter(record).write(event.SerializeToString())
    return record.getvalue()


def event_files(folder: Path) -> Segments:
    from tensorboard.compat.proto.event_pb2 import Event

    header = event_record(Event(wall_time=time.time(), file_version="brain.Event:2"))
    return Segments(folder, "events.out.tfevents.{}", header)


def restart_record(step: int) -> bytes:
    """TensorBoard's Python reader then forgets all from that step on. The Rust one does so for each tag unasked."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    return event_record(Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START)))
