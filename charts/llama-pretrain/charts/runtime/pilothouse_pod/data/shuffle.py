"""The order of a file set's documents: a pure function of the seed and their lengths, which needs no index of its own.

Picture the files' tokens on one line. An epoch reads it in windows of about two million documents. If the line needs
more than one, it is cut into lanes, and a window takes one stretch of every lane. So a window's size is known without
reading anything. Within a window, neighbouring documents form blocks, which are one read each and never cut a document.
The blocks are shuffled so that any few in a row are spread evenly over the line.

Stored runs depend on every number here, and on the hash.
"""

import dataclasses
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy

from pilothouse_pod.data import token_files
from pilothouse_pod.data.token_files import Numbers, Read
from pilothouse_pod.records.data_order import Extent, FileSet

LANES = 256
LANE_DOCUMENTS = 2**13  # in one stretch, on average
BLOCK_TOKENS = 2**14
_FEWEST_BLOCKS = 2**14  # a small source has smaller blocks, down to single documents
THREADS = 16

Stretches = tuple[tuple[int, int], ...]  # on the line, from and to


class Blocks(NamedTuple):
    starts: Numbers  # on the line
    sizes: Numbers
    places: Numbers  # each one's number among the blocks that the window could hold


class Window(NamedTuple):
    epoch: int
    number: int
    starts: Numbers  # of its blocks on the line, in the order of reading
    ends: Numbers  # the tokens of the window that have been read after each


class Range(NamedTuple):
    extent: Extent
    first_token: int  # in the part
    tokens: int


class Shuffle:
    """Files that are left out lose their blocks, and the other blocks keep their order."""

    def __init__(self, file_set: FileSet, left_out: Collection[int] = (), read: Read = token_files.read_file) -> None:
        self._seed, self._read = file_set.seed, read
        self._extents: list[Extent] = []
        places: list[int] = []
        self._length = documents = 0
        unwanted = set(left_out)
        for n, file in enumerate(file_set.files):
            for extent in file.extents:
                if extent.tokens and n not in unwanted:
                    self._add(extent, places)
                self._length += extent.tokens
                documents += extent.documents
        self._places = numpy.array(places, numpy.int64)  # of the extents on the line
        self._sizes = numpy.array([extent.tokens for extent in self._extents], numpy.int64)
        self.size = int(self._sizes.sum())
        self._windows = -(-documents // (file_set.lanes * LANE_DOCUMENTS))
        self._lanes = file_set.lanes if self._windows > 1 else 1
        is_packed = not file_set.files[0].extents[0].token_bytes
        self._block = 1 if is_packed else max(1, min(BLOCK_TOKENS, self._length // _FEWEST_BLOCKS))
        self._blocks: dict[Stretches, Blocks | None] = {}  # None while a thread reads them
        self._window: Window | None = None
        self._window_ends: tuple[int, Numbers] | None = None

    def _add(self, extent: Extent, places: list[int]) -> None:
        """Files that follow each other in a part become one extent, so that many small ones cost few reads."""
        if self._extents:
            last = self._extents[-1]
            in_part = (last.part, last.first_document + last.documents) == (extent.part, extent.first_document)
            if in_part and places[-1] + last.tokens == self._length:
                sums = {"documents": last.documents + extent.documents, "tokens": last.tokens + extent.tokens}
                self._extents[-1] = dataclasses.replace(last, **sums)  # type: ignore[arg-type]
                return
        self._extents.append(extent)
        places.append(self._length)

    def ranges(self, position: int, count: int) -> Iterator[Range]:
        """Where the `count` tokens from this position on lie."""
        while count:
            window, offset = self.window_at(position)
            block = int(numpy.searchsorted(window.ends, offset, "right"))
            within = offset - (int(window.ends[block - 1]) if block else 0)
            size = min(count, int(window.ends[block]) - offset)
            place = int(window.starts[block]) + within
            n = int(numpy.searchsorted(self._places, place, "right")) - 1
            yield Range(self._extents[n], self._extents[n].first_token + place - int(self._places[n]), size)
            position, count = position + size, count - size

    def position_in(self, fewer: "Shuffle", position: int) -> int:
        """The position of a shuffle that leaves out more of the files, when this one has reached `position`."""
        epoch, offset = divmod(position, self.size)
        if not offset:
            return epoch * fewer.size
        window, offset = self.window_at(position)
        sizes = numpy.diff(numpy.minimum(window.ends, offset), prepend=0)
        within = (fewer._kept_before(window.starts + sizes) - fewer._kept_before(window.starts)).sum()
        return epoch * fewer.size + int(fewer._ends_of(epoch)[window.number] + within)

    def window_at(self, position: int) -> tuple[Window, int]:
        """The window that holds a position, and the position's offset in it."""
        epoch, number, offset = self._locate(position)
        if not self._window or self._window[:2] != (epoch, number):
            blocks = self._blocks_of(self._stretches(epoch, number))
            order = numpy.argsort(
                _spread(blocks.places, self._lanes * self._per_lane(), self._seed, epoch, number), kind="stable"
            )
            self._window = Window(epoch, number, blocks.starts[order], numpy.cumsum(blocks.sizes[order]))
        return self._window, offset

    def read_ahead(self, position: int, share: float) -> None:
        """Once this share of the window has been read, a thread fetches the next one's index."""
        window, offset = self.window_at(position)
        if offset >= share * window.ends[-1]:
            stretches = self._stretches(*self._locate(position - offset + int(window.ends[-1]))[:2])
            if stretches not in self._blocks:
                self._blocks[stretches] = None
                threading.Thread(target=self._blocks_of, args=[stretches], daemon=True).start()

    def _locate(self, position: int) -> tuple[int, int, int]:
        epoch, offset = divmod(position, self.size)
        ends = self._ends_of(epoch)
        number = int(numpy.searchsorted(ends, offset, "right")) - 1
        return epoch, number, offset - int(ends[number])

    def _ends_of(self, epoch: int) -> Numbers:
        """The tokens of an epoch before each window, and in all."""
        if not self._window_ends or self._window_ends[0] != epoch:
            turns, sizes = self._turns(epoch), numpy.zeros(self._windows, numpy.int64)
            for lane in range(self._lanes):
                start, end = self._edges(epoch, lane, turns)
                sizes += self._kept_before(end) - self._kept_before(start)
            self._window_ends = epoch, numpy.concatenate([[0], numpy.cumsum(sizes)])
        return self._window_ends[1]

    def _turns(self, epoch: int) -> Numbers:
        return numpy.argsort(_hash(numpy.arange(self._windows), self._seed, epoch, -1), kind="stable")

    def _edges(self, epoch: int, lane: Any, turn: Any) -> tuple[Numbers, Numbers]:
        """Of the stretch that a lane gives to the window with this turn. Either may be an array."""
        shift = (_hash(numpy.atleast_1d(lane), self._seed, epoch, -2) % numpy.uint64(self._windows)).astype(numpy.int64)
        number = lane * self._windows + (turn + shift) % self._windows
        size, longer = divmod(self._length, self._lanes * self._windows)
        start = number * size + numpy.minimum(number, longer)
        return start, start + size + (number < longer)

    def _stretches(self, epoch: int, number: int) -> Stretches:
        start, end = self._edges(epoch, numpy.arange(self._lanes), self._turns(epoch)[number])
        return tuple(zip(start.tolist(), end.tolist(), strict=True))

    def _per_lane(self) -> int:
        return self._length // (self._lanes * self._windows) // self._block + 1

    def _kept_before(self, places: Numbers) -> Numbers:
        """How many tokens before each of these places on the line are not left out."""
        n = numpy.maximum(numpy.searchsorted(self._places, places, "right") - 1, 0)
        before = numpy.cumsum(self._sizes) - self._sizes
        kept: Numbers = before[n] + numpy.clip(places - self._places[n], 0, self._sizes[n])
        return kept

    def _blocks_of(self, stretches: Stretches) -> Blocks:
        blocks = self._blocks.get(stretches)
        if not blocks:
            wanted = []
            for lane, (start, end) in enumerate(stretches):
                first = int(numpy.searchsorted(self._places + self._sizes, start, "right"))
                wanted += [(lane, start, end, n) for n in range(first, int(numpy.searchsorted(self._places, end)))]
            with ThreadPoolExecutor(THREADS) as pool:
                found = pool.map(lambda each: self._blocks_in(*each), wanted)
                blocks = Blocks(*map(numpy.concatenate, zip(*found, strict=True)))
            self._blocks = dict(list(self._blocks.items())[-1:]) | {stretches: blocks}
        return blocks

    def _blocks_in(self, lane: int, start: int, end: int, n: int) -> Blocks:
        """Of one extent within a stretch. A block has the documents that begin in the same `_block` tokens."""
        extent, place = self._extents[n], int(self._places[n])
        low, high, shift = max(start, place), min(end, place + extent.tokens), extent.first_token - place
        _, starts = token_files.documents_within(self._read, extent, low + shift, high + shift)
        starts = numpy.maximum(starts - shift, low)
        places = (starts - start) // self._block
        opens = numpy.diff(places, prepend=-1) > 0
        return Blocks(starts[opens], numpy.diff(starts[opens], append=high), lane * self._per_lane() + places[opens])


def _spread(places: Numbers, count: int, *seeds: int) -> Numbers:
    """When each of `count` places comes. Any 2, 4, 8 or more in a row have one from each half, quarter or eighth.

    It reverses the bits of each place, after a butterfly network whose switches are set at random.
    """
    bits = (count - 1).bit_length()
    mixed = (places * (2**bits / count)).astype(numpy.int64)
    when: Numbers = numpy.zeros_like(mixed)
    for bit in range(bits):
        mixed ^= (_hash(mixed | 1 << bit, *seeds, bit) & numpy.uint64(1)).astype(numpy.int64) << bit
        when = when << 1 | mixed >> bit & 1
    return when


def _hash(values: Numbers, *seeds: int) -> Any:
    """SplitMix64's finaliser, once for each seed. NumPy's generators may change between its releases."""
    mixed = values.astype(numpy.uint64)
    for seed in seeds:
        mixed += numpy.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            mixed = (mixed ^ mixed >> numpy.uint64(shift)) * numpy.uint64(factor)
    return mixed
