"""The order of a run's next steps. Files are known by their content, so each goes on where it was, in any source."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pilothouse_pod.data.shuffle import LANES
from pilothouse_pod.data.stream import Stream
from pilothouse_pod.data.token_files import Read, read_file
from pilothouse_pod.records.data_order import IDLE, DataOrder, Feed, FileSet, Period, TokenFile

_SOURCES_WITH_ALL_LANES = 32  # with more, a batch has few sequences of each, and their windows would fill the memory


@dataclass(frozen=True, kw_only=True)
class TokenSource:
    name: str
    weight: float | None = None  # None: by its size
    files: tuple[TokenFile, ...]
    read_before: tuple[TokenFile, ...] = ()  # more files, which an earlier period has read in another form

    @property
    def size_or_weight(self) -> float:
        return self.weight or sum(file.tokens for file in (*self.files, *self.read_before))


def continued(
    earlier: DataOrder, sources: Sequence[TokenSource], *, seed: int, batch: int, length: int, read: Read = read_file
) -> DataOrder:
    """`earlier` is a checkpoint's record, or an empty one. Raises OSError if it needs an index that is gone."""
    unseen = {file.key: (n, file) for n, each in enumerate(sources) for file in (*each.files, *each.read_before)}
    now = dict(unseen)
    file_sets = [
        replace(each, files=tuple(unseen.pop(file.key, (IDLE, file))[1] for file in each.files))
        for each in earlier.file_sets
    ]
    periods = [period for period in earlier.periods if period.after_step < earlier.step]
    stream = Stream(replace(earlier, file_sets=tuple(file_sets)), read)
    feeds: list[Feed] = []
    for feed, position in zip(earlier.periods[-1].feeds if periods else (), earlier.positions, strict=True):
        feeds += _divided(stream, replace(feed, position=position), {key: n for key, (n, _) in now.items()})

    lanes = max(1, LANES // -(-len(sources) // _SOURCES_WITH_ALL_LANES))
    for n, source in enumerate(sources):
        for listed, epochs in ((source.files, 0), (source.read_before, 1)):
            if files := tuple(file for file in listed if file.key in unseen and file.tokens):
                position = epochs * sum(file.tokens for file in files)
                feeds.append(Feed(source=n, file_set=len(file_sets), position=position))
                file_sets.append(FileSet(seed=seed, lanes=lanes, files=files))

    period = Period(
        after_step=earlier.step,
        batch=batch,
        length=length,
        sources=tuple(each.name for each in sources),
        weights=tuple(each.size_or_weight for each in sources),
        feeds=tuple(feeds),
    )
    if periods and _blend_of(periods[-1]) == _blend_of(period):
        last = periods[-1]
        period = replace(period, feeds=last.feeds, dealt=last.dealt + (earlier.step - last.after_step) * last.batch)
        if (last.batch, last.sources) == (batch, period.sources):
            period = periods.pop()
    return replace(earlier, file_sets=tuple(file_sets), periods=(*periods, period), step=0, positions=())


def renumbered(order: DataOrder, step: int, new_step: int) -> DataOrder:
    """What `order` reads after `step`, as the steps after `new_step`. It forgets what the earlier steps read."""
    last = order.periods[-1]
    dealt = last.dealt + (step - last.after_step) * last.batch
    return replace(order, periods=(replace(last, after_step=new_step, dealt=dealt),))


def _divided(stream: Stream, feed: Feed, source_of: dict[str, int]) -> list[Feed]:
    """One feed for each source that now has some of its files, and an idle one for the files that none has."""
    files, left_out = stream.order.file_sets[feed.file_set].files, set(feed.left_out)
    members = defaultdict(set)
    for n, file in enumerate(files):
        if n not in left_out:
            members[source_of.get(file.key, IDLE)].add(n)
    feeds = []
    for source, its_own in members.items():
        part = replace(feed, source=source, left_out=tuple(n for n in range(len(files)) if n not in its_own))
        if len(members) > 1:
            part = replace(part, position=stream.shuffle_of(feed).position_in(stream.shuffle_of(part), feed.position))
        feeds.append(part)
    return feeds


def _blend_of(period: Period) -> object:
    return period.length, period.weights, [replace(feed, position=0) for feed in period.feeds]
