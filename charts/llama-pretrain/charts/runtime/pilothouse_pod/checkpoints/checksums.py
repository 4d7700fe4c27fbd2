"""Checksums of a checkpoint's tensors, taken as torch's distributed checkpoints write them and checked as they load.

Each item's xxh3 is one more attribute of its entry in .metadata, which any other reader ignores. The hashing runs in
a thread beside the writing or loading, on bytes that are in memory anyway.
"""

import functools
import io
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

_TAG = "xxh3:"
_BLOCK = 2**21  # bytes that are worth handing to a thread


class ChecksumError(RuntimeError):
    """The supervisor knows it by this name."""


def check(info: Any, parts: Sequence[bytes | memoryview], path: object) -> None:
    """`info` is the item's entry in .metadata, and `path` its file. An item from before there were checksums passes."""
    if not hasattr(info, "xxh3"):
        return
    import xxhash

    found = xxhash.xxh3_64()
    for part in parts:
        found.update(part)
    if found.hexdigest() != info.xxh3:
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
    os.environ.setdefault("NVRX_FAST_METADATA_PICKLE", "0")  # NVRx 0.7's own pickler knows no checksum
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
    method = "_finish" if hasattr(writer_class, "_finish") else "finish"  # NVRx 0.7 calls the first directly
    finish = getattr(writer_class, method)

    def move_sums_and_finish(writer: Any, metadata: Any, results: list[list[Any]], **keywords: Any) -> Any:
        for result in itertools.chain.from_iterable(results):
            info = result.storage_data
            (name, *_) = info.transform_descriptors or [""]
            if name.startswith(_TAG):  # left there, it would name a transform that no reader has
                info.xxh3, info.transform_descriptors = name.removeprefix(_TAG), None
        return finish(writer, metadata, results, **keywords)

    setattr(writer_class, method, move_sums_and_finish)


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
        if len(data) < _BLOCK:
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
        slice_file = reader._slice_file
        large: list[_SummingView] = []

        def path_of(info: Any) -> Any:
            return reader.fs.concat_path(reader.path, info.relative_path)

        def open_item(file: IO[bytes], info: Any) -> Any:
            view = slice_file(file, info)
            if not hasattr(info, "xxh3"):
                return view
            if info.length < _BLOCK:
                file.seek(info.offset)
                data = file.read(info.length)
                check(info, [data], path_of(info))
                return io.BytesIO(data)
            large.append(_SummingView(view, info))
            return large[-1]

        reader._slice_file = open_item
        try:
            return read_data(reader, plan, planner)
        finally:  # also after an error, which damage may have caused
            del reader._slice_file
            for each in large:
                if each.digest != each.info.xxh3:  # it has none if torch did not read it in one piece
                    with reader.fs.create_stream(path_of(each.info), "rb") as file:
                        file.seek(each.info.offset)
                        check(each.info, [file.read(each.info.length)], path_of(each.info))
                    if each.digest:
                        raise ChecksumError(f"the bytes of {path_of(each.info)} changed on their way into memory")

    reader_class.read_data = read_checked


class _SummingView(io.RawIOBase):
    """A large item as torch.load reads it: a header and an index in small pieces, and the numbers in one."""

    def __init__(self, view: Any, info: Any) -> None:
        self.info, self.digest, self._view = info, "", view
        vars(self).update(seek=view.seek, tell=view.tell, seekable=view.seekable, readable=view.readable)

    def readinto(self, buffer: Any) -> int:
        import xxhash

        view, target = self._view, memoryview(buffer).cast("B")
        if 2 * len(target) < self.info.length:
            return int(view.readinto(target))
        position, count = view.tell(), 0
        view.seek(0)
        total = xxhash.xxh3_64(view.read(position))
        summed: Future[None] | None = None
        for start in range(0, len(target), _BLOCK):
            read = view.readinto(target[start : start + _BLOCK])
            if summed:
                summed.result()
            summed = _hashing_threads(os.getpid()).submit(total.update, target[start : start + read])
            count += read
        if summed:
            summed.result()
        total.update(view.read(self.info.length - position - count))
        view.seek(position + count)
        self.digest = total.hexdigest()
        return count
