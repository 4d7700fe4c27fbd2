"""Reading a part's .bin and .idx in a few large requests. Memory maps would ask a bucket for each page."""

import errno
import functools
import os
from collections.abc import Callable

import numpy
from numpy.typing import NDArray

from pilothouse_pod.records import corpus
from pilothouse_pod.records.data_order import Extent

Numbers = NDArray[numpy.int64]
Read = Callable[[str, int, int], bytes]  # a file, the first byte, and how many
OPEN_FILES = 512  # a window of a source reads from up to 256
_OPEN_FOLDERS = 32
_MARGIN = 1024  # documents that are read on either side of a guess


class _OpenFile:
    """Closed once the cache and every thread have let go of it."""

    descriptor = -1

    def __init__(self, path: str, folder: "_OpenFile | None" = None) -> None:
        try:
            name, inside = (os.path.basename(path), folder.descriptor) if folder else (path, None)
            self.descriptor = os.open(name, os.O_RDONLY, dir_fd=inside)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


_open_folder = functools.lru_cache(_OPEN_FOLDERS)(_OpenFile)


def _open(path: str) -> _OpenFile:
    """On a bucket's mount with no cache of metadata, each name in a path costs three requests."""
    return _OpenFile(path, _open_folder(os.path.dirname(path)))


_open_tokens = functools.lru_cache(OPEN_FILES)(_open)


def read_file(path: str, start: int, size: int) -> bytes:
    file = _open_tokens(path) if path.endswith(".bin") else _open(path)
    return os.pread(file.descriptor, size, start)


def numbers(read: Read, path: str, dtype: str, offset: int, count: int) -> Numbers:
    size = count * numpy.dtype(dtype).itemsize
    content = read(path, offset, size)
    if len(content) < size:
        raise OSError(errno.EIO, f"it is cut short before byte {offset + size:,}", path)
    return numpy.frombuffer(content, dtype).astype(numpy.int64)


def tokens(read: Read, extent: Extent, first: int, count: int) -> Numbers:
    """`first` counts from the start of the part, like every token's and document's number here."""
    width = extent.token_bytes
    return numbers(read, f"{extent.part}.bin", f"<u{width}", first * width, count)


def starts(read: Read, extent: Extent, first: int, count: int) -> Numbers:
    """The first token of each of these documents."""
    if not extent.token_bytes:
        return numpy.arange(first, first + count, dtype=numpy.int64)
    table = corpus.HEADER.size + 4 * extent.part_documents
    return numbers(read, f"{extent.part}.idx", "<i8", table + 8 * first, count) // extent.token_bytes


def documents_within(read: Read, extent: Extent, start: int, end: int) -> tuple[int, Numbers]:
    """The first document that has a token from `start` to before `end`, and where it and each later such one begins."""
    last = extent.first_document + extent.documents
    count = (end - start) * extent.documents // extent.tokens + 2 * _MARGIN
    low, low_token, high, high_token = extent.first_document, extent.first_token, last, _end_of(extent)
    halving = False  # every other try, since guesses alone would crawl through a part that is sorted by length
    while True:
        share = 0.5 if halving else (start - low_token) / (high_token - low_token)
        first = max(low, low + int(share * (high - low)) - _MARGIN)
        found = starts(read, extent, first, min(count, last - first))
        if found[0] > start:
            high, high_token = first, int(found[0])
        elif found[-1] <= start and first + len(found) < last:
            low, low_token = first + len(found) - 1, int(found[-1])
        else:
            break
        halving = not halving
    while found[-1] < end and first + len(found) < last:
        more = starts(read, extent, first + len(found), min(len(found), last - first - len(found)))
        found = numpy.concatenate([found, more])
    skipped = int(numpy.searchsorted(found, start, "right")) - 1
    return first + skipped, found[skipped : numpy.searchsorted(found, end)]


def _end_of(extent: Extent) -> int:
    return extent.first_token + extent.tokens
