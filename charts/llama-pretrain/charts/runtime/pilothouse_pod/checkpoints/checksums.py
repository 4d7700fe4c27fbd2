"""Checksums of a checkpoint's tensors, taken as torch's distributed checkpoints write them and checked as they load.

Each item's xxh3 is one more attribute of its entry in .metadata, which any other reader ignores. The hashing runs in
a thread beside the writing or loading, on bytes that are in memory anyway.
"""

import collections
import dataclasses
import functools
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

_TAG = "xxh3:"
_WORTH_A_THREAD = 2**20  # bytes
_READ_AHEAD = 2**28  # bytes, or one item if that is more


class ChecksumError(RuntimeError):
    """The supervisor knows it by this name."""


def check(info: Any, data: bytes | memoryview, path: object) -> None:
    """`info` is the item's entry in .metadata, and `path` its file. An item from before there were checksums passes."""
    import xxhash

    if hasattr(info, "xxh3") and xxhash.xxh3_64_hexdigest(data) != info.xxh3:
        raise ChecksumError(f"the {info.length:,} bytes at {info.offset:,} of {path} are not those that were saved")


@functools.cache
def install() -> bool:
    """Changes every writer and reader of this process. False if xxhash is missing, or torch is older than 2.7."""
    from torch.distributed.checkpoint import filesystem

    try:
        import xxhash  # noqa: F401
    except ImportError:
        return False
    if not hasattr(filesystem, "_StorageWriterTransforms"):
        return False
    _sum_writes(filesystem._FileSystemWriter)
    _check_reads(filesystem.FileSystemReader)
    return True


def _sum_writes(writer_class: Any) -> None:
    """A background save writes in another process, which gets the writer's `transforms` and returns their names."""
    create = writer_class.__init__

    def create_with_sums(writer: Any, *arguments: Any, **keywords: Any) -> None:
        create(writer, *arguments, **keywords)
        if not writer.transforms.extensions:  # such as compression, which no trainer of ours uses
            writer.transforms = _Summing()
            _finish_with_sums(writer.__class__)

    writer_class.__init__ = create_with_sums


@functools.cache
def _finish_with_sums(writer_class: Any) -> None:
    """For each subclass, since Megatron's and NVRx's do not always call torch's own method."""
    finish = writer_class.finish

    def move_sums_and_finish(writer: Any, metadata: Any, results: list[list[Any]]) -> Any:
        for result in itertools.chain.from_iterable(results):
            info = result.storage_data
            (name, *_) = info.transform_descriptors or [""]
            if name.startswith(_TAG):  # left there, it would name a transform that no reader has
                info.xxh3, info.transform_descriptors = name.removeprefix(_TAG), None
        return finish(writer, metadata, results)

    writer_class.finish = move_sums_and_finish


class _Summing:
    def transform_save_stream(self, item: Any, file: IO[bytes]) -> tuple["_SummingFile", list[str]]:
        stream = _SummingFile(file)
        return stream, stream.names


class _SummingFile:
    """Passes one item's bytes on to the file."""

    def __init__(self, file: IO[bytes]) -> None:
        import xxhash

        self._file, self._sum = file, xxhash.xxh3_64()
        self.names: list[str] = []  # torch reads it once the item is written

    def write(self, data: Any) -> int:
        if len(data) < _WORTH_A_THREAD:
            self._sum.update(data)
            return self._file.write(data)
        summed = _hashing_threads(os.getpid()).submit(self._sum.update, data)
        try:
            return self._file.write(data)
        finally:
            summed.result()  # the caller may free the bytes

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self.names.append(_TAG + self._sum.hexdigest())


@functools.cache
def _hashing_threads(process: int) -> ThreadPoolExecutor:
    """By process, because a forked writer inherits no threads."""
    return ThreadPoolExecutor(4)


def _check_reads(reader_class: Any) -> None:
    read_data = reader_class.read_data

    def read_checked(reader: Any, plan: Any, planner: Any) -> Any:
        def info_of(request: Any) -> Any:
            return reader.storage_data[request.storage_index]

        if not any(hasattr(info_of(request), "xxh3") for request in plan.items):
            return read_data(reader, plan, planner)
        # torch keeps this order, which also suits a bucket.
        requests = sorted(plan.items, key=lambda request: (info_of(request).relative_path, info_of(request).offset))
        items = _read_ahead(reader, [info_of(request) for request in requests])

        def next_item(_file: object, wanted: Any) -> io.BytesIO:
            info, data = next(items)
            assert info is wanted, "torch reads the items in another order than it was given"
            return io.BytesIO(data)

        reader._slice_file = next_item
        try:
            return read_data(reader, dataclasses.replace(plan, items=requests), planner)
        finally:
            del reader._slice_file

    reader_class.read_data = read_checked


def _read_ahead(reader: Any, infos: Sequence[Any]) -> Iterator[tuple[Any, bytes]]:
    def in_turn() -> Iterator[tuple[Any, bytes]]:
        for name, in_file in itertools.groupby(infos, lambda info: info.relative_path):
            path = reader.fs.concat_path(reader.path, name)
            with reader.fs.create_stream(path, "rb") as file:
                for info in in_file:
                    file.seek(info.offset)
                    data = file.read(info.length)
                    check(info, data, path)
                    yield info, data

    source, ahead = in_turn(), 0
    pending: collections.deque[Future[tuple[Any, bytes]]] = collections.deque()
    with ThreadPoolExecutor(1) as thread:
        for info in infos:
            pending.append(thread.submit(next, source))
            ahead += info.length
            while len(pending) > 1 and ahead > _READ_AHEAD:
                item = pending.popleft().result()
                ahead -= item[0].length
                yield item
        while pending:
            yield pending.popleft().result()
