"""Reading a pod's log from a run folder, where it is stored as numbered segments with a time before each line."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from pilothouse.clients.run_folder import RunFolder
from pilothouse.clients.storage import StorageError, StoredFile
from pilothouse.logs.lines import BLOCK_BYTES, MAX_LINE_BYTES, leading_time
from pilothouse_pod.records.artifact_format import LOG_FILE, StartId, log_file
from pilothouse_pod.telemetry.steps import without_colour

_REMOTE_BLOCK_BYTES = 8 * 2**20
_READ_AHEAD = 4  # requests to a bucket


class _Block(NamedTuple):
    segment: StoredFile
    offset: int
    size: int

    @property
    def ends_segment(self) -> bool:
        return self.offset + self.size == self.segment.size


class StoredLog:
    """The log of one start of a pod. A part that cannot be read adds to the folder's warnings, and is left out."""

    def __init__(self, folder: RunFolder, start: StartId) -> None:
        self._folder, self._start = folder, start
        numbered = {}
        for name, entry in folder.files(start).items():
            match = LOG_FILE.fullmatch(name)
            if match:
                numbered[int(match[1])] = entry
        self.segments = [numbered[number] for number in sorted(numbered)]
        self.size = sum(segment.size for segment in self.segments)
        if self.segments and not self.segments[-1].path.endswith(log_file(len(self.segments) - 1)):
            folder.warn(f"{folder.storage.url(start.folder)} lacks some of its log segments")

    def chunks(self, tail_bytes: int | None = None) -> Iterator[bytes]:
        """The whole log, or the whole lines in its last `tail_bytes`."""
        skip = 0 if tail_bytes is None else max(0, self.size - tail_bytes)
        for index, segment in enumerate(self.segments):
            if skip < segment.size:
                return self._read(self.segments[index:], skip)
            skip -= segment.size
        return iter(())

    def segment_chunks(self, segment: StoredFile) -> Iterator[bytes]:
        return self._read([segment], 0)

    def lines(self, tail_bytes: int | None = None) -> Iterator[tuple[float, str]]:
        """The Unix time and the text of each line."""
        at = self._start.started_at
        for chunk in self.chunks(tail_bytes):
            for line in chunk.decode(errors="replace").split("\n")[:-1]:
                stamp, _, text = line.partition(" ")
                time = leading_time(stamp)
                at = time or at
                yield at, (text if time else line).rstrip("\r")

    def last_lines(self, count: int) -> list[tuple[float, str]]:
        """A log may be gigabytes, so this reads only as much of its end as holds the lines."""
        tail_bytes = 1024 * count
        while True:
            lines = deque(self.lines(tail_bytes), maxlen=count)
            if len(lines) == count or tail_bytes >= self.size:
                return list(lines)
            tail_bytes *= 8

    def _read(self, segments: Sequence[StoredFile], skip: int) -> Iterator[bytes]:
        """Leaves out the lines that begin in the first `skip` bytes of the first segment."""
        block_bytes = _REMOTE_BLOCK_BYTES if self._folder.storage.remote else BLOCK_BYTES
        # The first, partial line is dropped. Starting one byte early makes sure that it is never a whole one.
        first, in_mid_line = max(0, skip - 1), skip > 0
        blocks = []
        for segment in segments:
            offsets = range(first, segment.size, block_bytes)
            blocks += [_Block(segment, offset, min(block_bytes, segment.size - offset)) for offset in offsets]
            first = 0
        unfinished = b""
        for block, data in zip(blocks, self._read_ahead(blocks), strict=True):
            if data is None:
                unfinished, in_mid_line = b"", not block.ends_segment
                continue
            if in_mid_line:
                _, newline, data = data.partition(b"\n")
                in_mid_line = not newline
            end = data.rfind(b"\n") + 1
            if end:
                yield without_colour(b"".join((unfinished, memoryview(data)[:end])))
                unfinished = data[end:]
            else:
                unfinished = (unfinished + data)[:MAX_LINE_BYTES]
            if block.ends_segment and unfinished:
                url = self._folder.storage.url(block.segment.path)
                self._folder.warn(f"{url} is cut short; its last line is left out")
                unfinished = b""

    def _read_ahead(self, blocks: list[_Block]) -> Iterator[bytes | None]:
        if not self._folder.storage.remote or len(blocks) < 2:
            yield from map(self._read_block, blocks)
            return
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            pending: deque[Future[bytes | None]] = deque()
            for block in blocks:
                pending.append(pool.submit(self._read_block, block))
                if len(pending) == _READ_AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _read_block(self, block: _Block) -> bytes | None:
        segment, offset, size = block
        try:
            # A segment may have grown since the listing; what was listed is still its beginning.
            return self._folder.storage.read(segment.path, offset, None if size == segment.size else size)[:size]
        except StorageError as error:
            self._folder.warn(str(error))
            return None
