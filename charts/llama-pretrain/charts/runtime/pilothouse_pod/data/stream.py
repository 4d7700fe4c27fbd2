"""The data of each step: which source each sequence comes from, and where in that source it lies."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy

from pilothouse_pod.data import token_files
from pilothouse_pod.data.shuffle import THREADS, Range, Shuffle
from pilothouse_pod.data.token_files import Numbers, Read
from pilothouse_pod.records.data_order import IDLE, DataOrder, Feed, Period


class Take(NamedTuple):
    """Sequences that follow each other in a feed."""

    feed: Feed
    position: int
    rows: Numbers  # where they go among those that were asked for


class Reading(NamedTuple):
    """What a run has read of a source."""

    name: str
    tokens: int
    epochs: float


def deal(weights: Sequence[float], first: int, count: int) -> tuple[Numbers, Numbers]:
    """How many of the first `first` turns each weight gets, and who gets each of the next `count`.

    By Sainte-Laguë's rule: a share's nth turn is due at (n + 1/2) / share. So nothing before `first` is looked at.
    """
    shares = numpy.array(weights, float) / sum(weights)
    margin = 2 * len(shares)
    done, due = (
        numpy.maximum(numpy.ceil(time * shares - 0.5), 0).astype(numpy.int64)
        for time in (first - margin, first + count + margin)
    )
    owners = numpy.repeat(numpy.arange(len(shares)), due - done)
    turns = numpy.arange(len(owners)) - (numpy.cumsum(due - done) - due)[owners]
    owners = owners[numpy.argsort((turns + 0.5) / shares[owners], kind="stable")]
    passed = first - int(done.sum())
    return done + numpy.bincount(owners[:passed], minlength=len(shares)), owners[passed : passed + count]


class Stream:
    def __init__(self, order: DataOrder, read: Read = token_files.read_file) -> None:
        self.order, self._read = order, read
        self._shuffles: dict[tuple[int, tuple[int, ...]], Shuffle] = {}

    def shuffle_of(self, feed: Feed) -> Shuffle:
        key = feed.file_set, feed.left_out
        if key not in self._shuffles:
            self._shuffles[key] = Shuffle(self.order.file_sets[feed.file_set], feed.left_out, self._read)
        return self._shuffles[key]

    def stride(self, period: Period) -> int:
        """How far a sequence moves a position."""
        return 1 if self.order.packed else period.length

    def takes(self, step: int, first: int, count: int) -> Iterator[Take]:
        """For `count` sequences of a step's batch, from its `first`."""
        period = self.order.period_of(step)
        before, sources = deal(period.weights, _dealt(period, step - 1) + first, count)
        for source in numpy.unique(sources):
            rows = numpy.flatnonzero(sources == source)
            feeds = [feed for feed in period.feeds if feed.source == source]
            done, owners = self._deal_feeds(period, feeds, int(before[source]), len(rows))
            for n in numpy.unique(owners):
                yield Take(feeds[n], feeds[n].position + int(done[n]) * self.stride(period), rows[owners == n])

    def _deal_feeds(self, period: Period, feeds: list[Feed], first: int, count: int) -> tuple[Numbers, Numbers]:
        """What has never been read comes first, mixed. From then on the feeds of a source go by their sizes."""
        if len(feeds) == 1:
            return numpy.array([first]), numpy.zeros(count, numpy.int64)
        sizes = [self.shuffle_of(feed).size for feed in feeds]
        stride = self.stride(period)
        unread = [max(0, size - feed.position) // stride for size, feed in zip(sizes, feeds, strict=True)]
        early = min(count, max(0, sum(unread) - first))
        done, owners = deal(sizes, max(0, first - sum(unread)), count - early)
        if first >= sum(unread):
            return done + unread, owners
        done, earlier = deal(unread, first, early)
        return done, numpy.concatenate([earlier, owners])

    def positions(self, step: int) -> tuple[int, ...]:
        """Of the last period's feeds, after that step."""
        period = self.order.periods[-1]
        moved: dict[Feed, int] = {}
        for source, sequences in enumerate(deal(period.weights, _dealt(period, step), 0)[0].tolist()):
            feeds = [feed for feed in period.feeds if feed.source == source]
            moved.update(zip(feeds, self._deal_feeds(period, feeds, sequences, 0)[0].tolist(), strict=True))
        return tuple(feed.position + moved.get(feed, 0) * self.stride(period) for feed in period.feeds)

    def readings(self, step: int) -> list[Reading]:
        """Of each source, up to and with that step. Epochs count in the size that the source had last."""
        tokens: dict[str, int] = {}
        sizes: dict[str, float] = {}
        periods = [period for period in self.order.periods if period.after_step < step]
        for period, last in zip(periods, [*(each.after_step for each in periods[1:]), step], strict=False):
            before, after = (deal(period.weights, _dealt(period, each), 0)[0] for each in (period.after_step, last))
            for source, name in enumerate(period.sources):
                tokens[name] = tokens.get(name, 0) + int(after[source] - before[source]) * period.length
                size = sum(self.shuffle_of(feed).size for feed in period.feeds if feed.source == source)
                sizes[name] = size * period.length / self.stride(period)
        return [Reading(name, tokens[name], tokens[name] / sizes[name]) for name in tokens]

    def load_windows(self, step: int) -> None:
        """Reads the parts of the index that the steps after this one begin with."""
        for feed, position in zip(self.order.periods[-1].feeds, self.positions(step), strict=True):
            if feed.source != IDLE:
                self.shuffle_of(feed).window_at(position)

    def packs(self, step: int, first: int, count: int) -> list[int]:
        packs = numpy.zeros(count, numpy.int64)
        for take in self.takes(step, first, count):
            ranges = self.shuffle_of(take.feed).ranges(take.position, len(take.rows))
            packs[take.rows] = [each.first_token for each in ranges]
        return list(packs.tolist())

    def sequences(self, step: int, first: int, count: int) -> Numbers:
        """Each has one more token, the label of its last."""
        period = self.order.period_of(step)
        takes, length = list(self.takes(step, first, count)), period.length
        ranges: list[list[Range]] = []
        for take in takes:
            shuffle, size = self.shuffle_of(take.feed), len(take.rows) * length
            ranges.append(list(shuffle.ranges(take.position, size + 1)))
            shuffle.read_ahead(take.position + size, 0.1 + 0.8 * first / period.batch)  # not all ranks at once
        sequences = numpy.zeros((count, length + 1), numpy.int64)
        with ThreadPoolExecutor(THREADS) as pool:
            found = pool.map(lambda each: token_files.tokens(self._read, *each), itertools.chain(*ranges))
            for take, its_ranges in zip(takes, ranges, strict=True):
                tokens = numpy.concatenate(list(itertools.islice(found, len(its_ranges))))
                sequences[take.rows, :-1] = tokens[:-1].reshape(-1, length)
                sequences[take.rows, -1] = tokens[length::length]
        return sequences


def _dealt(period: Period, step: int) -> int:
    """The sequences of the period's blend, up to and with that step."""
    return period.dealt + (step - period.after_step) * period.batch
