"""The stream's promises, on parts whose every token says which document it is of, and where in it."""

import array
import dataclasses
import itertools
import json
from collections import Counter
from pathlib import Path
from random import Random

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pilothouse_pod.data import shuffle, token_files
from pilothouse_pod.data.continuing import TokenSource, continued
from pilothouse_pod.data.stream import Stream, deal
from pilothouse_pod.records import corpus, data_order, jsonform
from pilothouse_pod.records.data_order import DataOrder, Extent, TokenFile

PLACES = 2**10  # a token is its document's number times this, plus its place
SEEDS = st.integers(0, 2**32)


class Disk:
    """Parts in memory."""

    def __init__(self):
        self.content, self.lengths, self.reads = {}, [], []

    def read(self, path, start, size):
        self.reads.append(path)
        return self.content[path][start : start + size]

    def documents(self, lengths):
        self.lengths += lengths
        return list(range(len(self.lengths) - len(lengths), len(self.lengths)))

    def tokens(self, documents):
        return [document * PLACES + place for document in documents for place in range(self.lengths[document])]

    def file(self, documents, cuts=()):
        """In one more part than there are cuts."""
        extents = []
        for first, end in itertools.pairwise(sorted({0, *cuts, len(documents)})):
            part, own = f"/{len(self.content)}", documents[first:end]
            lengths = array.array("i", [self.lengths[each] for each in own])
            self.content[f"{part}.bin"] = numpy.array(self.tokens(own), "<i4").tobytes()
            self.content[f"{part}.idx"] = corpus.index_of(lengths, 4)
            sizes = {"part_documents": len(own), "documents": len(own), "tokens": sum(lengths)}
            extents.append(Extent(part=part, token_bytes=4, **sizes))
        return TokenFile(key=f"{documents[0]}", path=f"file-{documents[0]}", extents=tuple(extents))

    def random_file(self, draw, most=120, parts=1):
        documents = self.documents([draw.choice((1, 3, 8, 20, 90)) for _ in range(draw.randint(12, most))])
        return self.file(documents, draw.sample(range(len(documents)), parts - 1)), self.tokens(documents)


class Run:
    """Each attempt begins from the record that a checkpoint would hold."""

    def __init__(self, disk, seed=1):
        self.disk, self.seed, self.saved = disk, seed, DataOrder()

    def start(self, *sources, batch=4, length=16):
        sources = [each if isinstance(each, TokenSource) else source(*each) for each in sources]
        order = continued(self.saved, sources, seed=self.seed, batch=batch, length=length, read=self.disk.read)
        self.stream, self.batch = Stream(order, self.disk.read), batch
        return self

    def train(self, steps, ranks=1):
        """The sequences, each with its label."""
        rows, share = [], self.batch // ranks
        for step in range(self.saved.step + 1, self.saved.step + steps + 1):
            for rank in range(ranks):
                rows += self.stream.sequences(step, rank * share, share).tolist()
        step = self.saved.step + steps
        record = dataclasses.replace(self.stream.order, step=step, positions=self.stream.positions(step))
        self.saved = data_order.parse(jsonform.dump(record))
        return rows


def source(*files, name="a", weight=None):
    return TokenSource(name=name, weight=weight, files=files)


def inputs(rows):
    return [token for row in rows for token in row[:-1]]


def among(tokens, wanted):
    wanted = set(wanted)
    return [token for token in tokens if token in wanted]


@pytest.fixture(params=["one window", "many windows"])
def scale(request, monkeypatch):
    """With the second, a hundred documents are read as billions are."""
    if request.param == "many windows":
        monkeypatch.setattr("pilothouse_pod.data.continuing.LANES", 3)
        monkeypatch.setattr(shuffle, "LANE_DOCUMENTS", 3)
        monkeypatch.setattr(shuffle, "_FEWEST_BLOCKS", 64)
        monkeypatch.setattr(token_files, "_MARGIN", 1)
    return request.param


def seeded(test):
    return settings(max_examples=8, suppress_health_check=["function_scoped_fixture"])(given(seed=SEEDS)(test))


@seeded
def test_each_epoch_reads_every_token_once_and_in_another_order(scale, seed):
    file, tokens = (disk := Disk()).random_file(Random(seed), parts=3)
    rows = Run(disk, seed).start([file]).train(-(-3 * len(tokens) // 64))
    epochs = [inputs(rows)[n * len(tokens) : (n + 1) * len(tokens)] for n in range(3)]
    assert [sorted(each) for each in epochs] == [tokens] * 3
    assert tokens != epochs[0] != epochs[1]
    assert [row[-1] for row in rows[:-1]] == [row[0] for row in rows[1:]]
    torn = sum(token % PLACES > 0 and before != token - 1 for before, token in itertools.pairwise([-1, *epochs[0]]))
    assert torn <= (0 if scale == "one window" else len(disk.lengths) // 3 + 3)  # at most once for each stretch


@seeded
def test_the_order_depends_on_the_seed_and_not_on_parts_ranks_batch_or_restarts(scale, seed):
    disk, draw = Disk(), Random(seed)
    documents = [disk.documents([draw.randint(1, 40) for _ in range(60)]) for _ in "ab"]

    def blend(parts):
        files = [disk.file(each, draw.sample(range(60), parts - 1)) for each in documents]
        return source(files[0], weight=0.7), source(files[1], name="b", weight=0.3)

    whole = Run(disk, seed).start(*blend(1), batch=6).train(40)
    run, rows = Run(disk, seed), []
    for parts, batch, ranks, steps in ((9, 4, 2, 7), (2, 4, 4, 5), (30, 8, 1, 3), (1, 12, 3, 14)):
        rows += run.start(*blend(parts), batch=batch).train(steps, ranks)
    assert rows == whole
    assert len(run.saved.periods) == 3
    assert Run(disk, seed + 1).start(*blend(1), batch=6).train(40) != whole


@seeded
def test_under_other_blends_and_lengths_each_source_goes_on_where_it_was(scale, seed):
    disk, draw = Disk(), Random(seed)
    files = [disk.random_file(draw) for _ in range(3)]
    run, read = Run(disk, seed), []
    for phase in ((0, 1), (1, 2), (2,), (0, 2, 1)):
        sources = [source(files[n][0], name=str(n), weight=draw.randint(1, 4)) for n in phase]
        read += inputs(run.start(*sources, length=draw.choice((5, 16, 33))).train(draw.randint(3, 9)))
    readings = {each.name: each for each in run.stream.readings(run.saved.step)}
    for n, (file, tokens) in enumerate(files):
        own = among(read, tokens)
        assert own == inputs(Run(disk, seed).start([file], batch=1, length=len(own)).train(1))
        assert readings[str(n)][1:] == (len(own), pytest.approx(len(own) / len(tokens)))


@seeded
def test_added_files_are_mixed_in_and_nothing_repeats_until_all_is_read(scale, seed):
    disk, draw = Disk(), Random(seed)
    (old, old_tokens), (new, new_tokens) = (disk.random_file(draw) for _ in "ab")
    run = Run(disk, seed)
    read = inputs(run.start([old], batch=8, length=4).train(len(old_tokens) // 64))
    later = inputs(run.start([new, old], batch=64, length=4).train((len(old_tokens) + len(new_tokens)) // 128 + 1))
    everything = len(old_tokens) + len(new_tokens)
    once = (read + later)[: everything - 8]  # less than a sequence of each may wait for the next epoch
    assert len(set(once)) == len(once)
    half = later[: (everything - len(read)) // 2]
    assert len(among(half, new_tokens)) == pytest.approx(len(new_tokens) / 2, abs=8)
    counts = Counter((read + later)[: 2 * everything])
    assert len(counts) == everything and sum(count != 2 for count in counts.values()) <= 24


@seeded
def test_a_file_that_is_added_in_a_later_epoch_is_read_before_anything_repeats(seed):
    disk, draw = Disk(), Random(seed)
    (old, old_tokens), (new, new_tokens) = (disk.random_file(draw) for _ in "ab")
    run = Run(disk, seed)
    run.start([old], batch=len(old_tokens) // 10).train(1)
    later = inputs(run.start([old, new], batch=len(new_tokens) // 16).train(1))
    assert later == among(later, new_tokens) and len(set(later)) == len(later)


@seeded
def test_files_that_leave_move_or_come_back_neither_repeat_nor_lose_a_token(scale, seed):
    disk, draw = Disk(), Random(seed)
    (a, b, c), tokens = zip(*(disk.random_file(draw, parts=2) for _ in range(3)), strict=True)
    total = sum(map(len, tokens))
    plain = inputs(Run(disk, seed).start([a, b, c], batch=1, length=total).train(2))
    run = Run(disk, seed)
    read = inputs(run.start([a, b, c], batch=draw.randint(1, total // 8), length=7).train(1))
    without_b = inputs(run.start([a, c], batch=1, length=7).train(3))
    assert not among(without_b, tokens[1])
    read += without_b
    apart = [source(file, name=file.path, weight=1) for file in (c, b, a)]
    read += inputs(run.start(*apart, batch=3, length=7).train(2))
    for own in tokens:
        assert among(read, own) == among(plain, own)[: len(among(read, own))]


@given(st.lists(st.floats(-3, 0).map(lambda power: 10**power), min_size=1, max_size=40), st.integers(0, 4 * 10**9))
@settings(max_examples=30)
def test_weights_hold_over_any_100_000_sequences(weights, first):
    before, owners = deal(weights, first, 100_000)
    for count, weight in zip(numpy.bincount(owners, minlength=len(weights)), weights, strict=True):
        wanted = 100_000 * weight / sum(weights)
        assert abs(count - wanted) <= max(0.01 * wanted, 1.01)  # one sequence is the least that a count can miss by
    middle, rest = deal(weights, first + 777, 1000)
    assert rest.tolist() == owners[777:1777].tolist()
    assert middle.tolist() == (before + numpy.bincount(owners[:777], minlength=len(weights))).tolist()


def sparse_source(folder, documents, parts):
    """Documents of 1,000 tokens on average, with an index and no tokens."""
    lengths = numpy.random.default_rng(0).lognormal(6.4, 1, documents // parts).astype("<i4") + 1
    content = corpus.index_of(array.array("i", lengths.tobytes()), 4)
    sizes = {"part_documents": len(lengths), "documents": len(lengths), "tokens": int(lengths.sum())}
    extents = tuple(Extent(part=f"{folder}/{n}", token_bytes=4, **sizes) for n in range(parts))
    return (
        TokenFile(key="k", path="", extents=extents),
        lengths,
        lambda path, start, size: content[start : start + size],
    )


@pytest.mark.parametrize(("documents", "topics"), [(10**5, 10), (10**5, 50), (10**7, 10), (10**9, 50)])
def test_a_batch_of_a_corpus_sorted_by_topic_is_mixed_as_well_as_by_a_full_shuffle(documents, topics):
    """4M tokens a batch. The measure is how far the topics' shares of it are from those of the corpus."""
    file, lengths, read = sparse_source("", documents, documents // 10**5 if documents > 10**5 else 1)
    stream = Stream(continued(DataOrder(), [source(file)], seed=3, batch=512, length=8192), read)
    (feed,), draw = stream.order.periods[0].feeds, numpy.random.default_rng(1)

    def distance(places, sizes):
        shares = numpy.bincount(numpy.array(places) * topics // file.tokens, sizes, topics) / sum(sizes)
        return abs(shares - 1 / topics).sum() / 2

    ours, shuffled = [], []
    for step in range(20):
        ranges = list(stream.shuffle_of(feed).ranges(step * 2**22, 2**22))
        places = [int(each.extent.part[1:]) * each.extent.tokens + each.first_token for each in ranges]
        ours.append(distance(places, [each.tokens for each in ranges]))
        sizes = draw.choice(lengths, 2**22 // int(lengths.mean()))
        shuffled.append(distance(draw.integers(file.tokens, size=len(sizes)), sizes))
    print(numpy.mean(ours), numpy.mean(shuffled))
    assert numpy.mean(ours) < 1.5 * numpy.mean(shuffled)


def test_small_batches_of_a_small_sorted_corpus_are_mixed_as_well_as_by_a_full_shuffle():
    documents = (disk := Disk()).documents([16] * 2000)
    rows = Run(disk).start([disk.file(documents)], batch=8, length=32).train(100)
    ours = [token // PLACES // 100 for token in inputs(rows)[::16]]
    shuffled = [document // 100 for document in Random(0).sample(documents, 1600)]
    topics = [sum(len(set(each[n : n + 16])) for n in range(0, 1600, 16)) for each in (ours, shuffled)]
    assert topics[0] >= topics[1]


def test_a_step_of_15_trillion_tokens_reads_a_little_of_the_index_and_few_ranges():
    file, _, read = sparse_source("", 15 * 10**9, 10_000)
    asked = []

    def counting(path, start, size):
        asked.append(size)
        return read(path, start, size)

    stream = Stream(continued(DataOrder(), [source(file)], seed=3, batch=2048, length=8192), counting)
    (take,) = stream.takes(800_000, 0, 2048)
    ranges = list(stream.shuffle_of(take.feed).ranges(take.position, 2048 * 8192))
    assert len(asked) < 3 * shuffle.LANES and sum(asked) < 2**26
    assert len(ranges) < 0.6 * 2048


@given(seed=SEEDS, is_sorted=st.booleans())
def test_the_documents_of_any_tokens_are_found(seed, is_sorted):
    disk, draw = Disk(), Random(seed)
    lengths = [draw.choice((0, 1, 2, 5, 700)) for _ in range(200)] + [1]
    (extent,) = disk.file(disk.documents(sorted(lengths) if is_sorted else lengths)).extents
    starts = [0, *itertools.accumulate(disk.lengths)]
    start, end = sorted(draw.sample(range(extent.tokens + 1), 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_files, "_MARGIN", 1)
        first, found = token_files.documents_within(disk.read, extent, start, end)
    assert starts[first] <= start < starts[first + 1]
    assert found.tolist() == [each for each in starts[first:-1] if each < end]


def test_a_part_that_is_cut_short_is_an_error_and_not_fewer_tokens():
    file, tokens = (disk := Disk()).random_file(Random(0))
    disk.content["/0.bin"] = disk.content["/0.bin"][:-4]
    with pytest.raises(OSError, match="cut short"):
        Run(disk).start([file], batch=1, length=len(tokens)).train(1)


def test_a_stored_order_gives_the_ranges_that_it_gave_when_it_was_written():
    """order_format_1/ is never written again: a change of the shuffle would make resumed runs repeat their data."""
    folder = Path(__file__).with_name("order_format_1")
    order, wanted = data_order.read(folder), json.loads((folder / "ranges.json").read_text())

    def read(path, start, size):
        """Document n of a part begins at token 1,000 n, and some way after that which n decides."""
        table = corpus.HEADER.size + 4 * parts[path.removesuffix(".idx")]
        numbers = numpy.arange((start - table) // 8, (start - table + size) // 8)
        return (4 * (1000 * numbers + numbers**2 % 997)).astype("<i8").tobytes()

    files = [file for each in order.file_sets for file in each.files]
    parts = {extent.part: extent.part_documents for file in files for extent in file.extents}
    stream, found = Stream(order, read), {}
    for step in map(int, wanted):
        period = order.period_of(step)
        found[str(step)] = [
            [each.extent.part, each.first_token, each.tokens]
            for take in stream.takes(step, 0, period.batch)
            for each in stream.shuffle_of(take.feed).ranges(take.position, len(take.rows) * period.length)
        ]
    assert found == wanted
    assert stream.positions(order.step) == order.positions
