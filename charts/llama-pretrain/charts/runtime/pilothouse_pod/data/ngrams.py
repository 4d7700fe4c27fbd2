"""Finding examples in texts by the runs of words that they share, a batch of texts at a time.

The rule is Tülu 3's (arXiv:2411.15124, 3.2): a text contains an example if 8-grams that they share cover over half of
the example's words.
"""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

N = 8
MOST_REPEATS = 10  # of an n-gram in one task; any more often, it is boilerplate
EXAMPLE_CHARACTERS = 2**16  # of a prompt and of an answer, that are compared
WINDOW = 2**19  # a longer text is searched in windows, which overlap by an example's length
_BATCH_CHARACTERS = 2**16
_LETTER, _WORD = 1, 2
_HALF = numpy.uint64(32)
_NO_SPACES = re.compile("[\u3005-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")  # Chinese and Japanese
_ALPHABETS = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")  # Thai, Lao, Burmese and Khmer

Array = Any


@functools.cache
def _characters() -> Array:
    """A random number for each, whatever its case or width, and 0 for what parts words. Two bits hold its kind."""
    numbers = numpy.random.RandomState(0).randint(2**30, size=0x32400, dtype=numpy.uint32) << 2
    codes, kinds = [], []
    for code in range(len(numbers)):
        given, kind = chr(code), 0
        if unicodedata.category(given)[0] in "LNM":
            plain = unicodedata.normalize("NFKC", given).casefold()
            code = ord(plain if len(plain) == 1 else given.lower()[0])
            # In an alphabet without spaces, a cut around every sixth letter gives pieces about as long as words.
            is_word = _NO_SPACES.match(chr(code)) or (code % 6 == 0 and _ALPHABETS.match(given))
            kind = _WORD if is_word else _LETTER
        codes.append(code)
        kinds.append(kind)
    return ((numbers[codes] + kinds) * (numpy.array(kinds) > 0)).astype(numpy.uint32)


@functools.cache
def _powers(bits: int) -> list[Array]:
    """Of an odd number and of its inverse, modulo 2**32."""
    return [numpy.full(2**bits, pow(0x9E3779B5, sign, 2**32), numpy.uint32).cumprod(dtype="u4") for sign in (1, -1)]


def _words(texts: Sequence[str], characters: Array) -> tuple[Array, Array]:
    """A hash of each word of the texts, and how many words there are up to the end of each text."""
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    codes = numpy.frombuffer(" ".join(["", *texts, ""]).encode("utf-32-le", "surrogatepass"), "<u4")
    numbers = characters.take(codes, mode="clip")
    kinds = numbers.astype(numpy.uint8) & 3
    before = numpy.flatnonzero(kinds[1:] > (kinds[:-1] == _LETTER))  # the place before each word
    powers, inverses = _powers(len(codes).bit_length())
    numbers *= powers[: len(codes)]
    sums = numbers.cumsum(dtype=numpy.uint32)
    hashes = numpy.diff(sums[before], append=sums[-1:]) * inverses[before]
    return hashes, before.searchsorted(numpy.cumsum([len(text) + 1 for text in texts]))


def _ngrams(words: Array) -> Array:
    """A hash of each word with the N - 1 after it."""
    hashes = words.astype(numpy.uint64)
    for span, factor in ((1, 0x9E3779B97F4A7C15), (2, 0xC2B2AE3D27D4EB4F), (4, 0xD6E8FEB86659FD93)):
        hashes = hashes[:-span] * numpy.uint64(factor) + hashes[span:]
    return hashes * numpy.uint64(0xFF51AFD7ED558CCD)


def _batches(texts: Iterable[tuple[int, str]]) -> Iterator[tuple[list[int], list[str]]]:
    """Small enough for a processor's cache."""
    numbers, batch, size = [], [], 0
    for number, text in texts:
        for start in range(0, max(1, len(text) - 2 * EXAMPLE_CHARACTERS), WINDOW - 2 * EXAMPLE_CHARACTERS):
            numbers.append(number)
            batch.append(text[start : start + WINDOW])
            size += len(text) + 20
            if size > _BATCH_CHARACTERS:
                yield numbers, batch
                numbers, batch, size = [], [], 0
    if batch:
        yield numbers, batch


def _covered(starts: Array, words: int) -> Array:
    """Whether each word is in one of the n-grams that are marked in `starts`."""
    return numpy.convolve(numpy.pad(starts, (0, N)), numpy.ones(N, bool))[:words]


def _of_task(examples: Sequence[tuple[str, str]]) -> tuple[Array, ...]:
    """The hashes and places of the n-grams to look for, the words that those cover, and where each text ends."""
    texts = ((0, text[:EXAMPLE_CHARACTERS]) for example in examples for text in example)
    found = [_words(batch, _characters()) for _, batch in _batches(texts)]
    ends = numpy.concatenate([numpy.diff(ends, prepend=0) for _, ends in found]).cumsum()
    hashes = _ngrams(numpy.concatenate([words for words, _ in found]))
    places = numpy.arange(len(hashes))
    is_whole = places + N <= ends[1::2].repeat(numpy.diff(ends[1::2], prepend=0))[: len(hashes)]
    _, which, counts = numpy.unique(hashes[is_whole], return_inverse=True, return_counts=True)
    is_common = is_whole.copy()
    is_common[is_whole] = counts[which] > min(MOST_REPEATS, max(2, len(examples) // 2))
    has_boilerplate = _covered(_covered(is_common, ends[-1]), ends[-1])[N - 1 :]
    is_own = is_whole & ~has_boilerplate
    return hashes[is_own], places[is_own], _covered(is_own, ends[-1]), ends


def _slots(hashes: Array, size: int) -> tuple[Array, Array]:
    """A byte of the sieve, and a bit of it."""
    bits = (hashes >> numpy.uint64(65 - size.bit_length() - 3)).view(numpy.int64)
    return bits >> 3, bits.astype(numpy.uint8) & 7


class Index(NamedTuple):
    """The examples' words are numbered through all tasks, and so are the examples."""

    characters: Array
    sieve: Array  # two bits for each hash, which spares nearly all other n-grams a search
    hashes: Array  # sorted
    places: Array  # the first word of each
    ends: Array  # a row for each example: where its prompt ends, and where its answer does
    words: Array  # likewise: how many of the prompt's words are looked for, and how many of the whole example's

    @classmethod
    def of(cls, tasks: Mapping[str, Sequence[tuple[str, str]]]) -> "Index":
        """Each example is a prompt and an answer. There must be one."""
        columns, before = [], 0
        for examples in filter(None, tasks.values()):
            hashes, places, is_own, ends = _of_task(examples)
            own = numpy.diff(numpy.append(0, is_own).cumsum()[ends], prepend=0).reshape(-1, 2).cumsum(1)
            columns.append((hashes, (places + before).astype(numpy.int32), ends.reshape(-1, 2) + before, own))
            before += ends[-1]
        hashes, places, ends, words = map(numpy.concatenate, zip(*columns, strict=True))
        order, sieve = hashes.argsort(), numpy.zeros(2 ** (len(hashes).bit_length() + 1), numpy.uint8)
        for slots, bits in (_slots(each, len(sieve)) for each in (hashes, hashes << _HALF)):
            numpy.bitwise_or.at(sieve, slots, 1 << bits)
        return cls(_characters(), sieve, hashes[order], places[order], numpy.asfortranarray(ends), words)

    def save(self, folder: str) -> None:
        for name, array in self._asdict().items():
            numpy.save(Path(folder, name), array)

    @classmethod
    def load(cls, folder: str) -> "Index":
        """All of a pod's processes share its memory."""
        return cls(*(numpy.asarray(numpy.load(Path(folder, f"{name}.npy"), "r")) for name in cls._fields))

    def search(self, texts: Iterable[tuple[int, str]]) -> Iterator[tuple[int, int]]:
        """The number of each text that contains an example, with the example's. A long text may give one twice."""
        for numbers, batch in _batches(texts):
            text, place = self._shared(batch)
            if not len(text):
                continue
            example = self.ends[:, 1].searchsorted(place, "right")
            is_first = (numpy.diff(text, prepend=-1) != 0) | (numpy.diff(example, prepend=-1) != 0)
            first = numpy.flatnonzero(is_first)
            new = numpy.where(is_first, place, numpy.maximum(place, numpy.roll(place, 1) + N))  # its first new word
            ends = numpy.minimum(self.ends[example], place[:, None] + N)
            covered = numpy.add.reduceat((ends - new[:, None]).clip(0), first)
            is_found = ((2 * covered > self.words[example[first]]) & (covered >= N)).any(1)
            for n in first[is_found]:
                yield numbers[text[n]], int(example[n])

    def _sifted(self, hashes: Array) -> Array:
        slots, bits = _slots(hashes, len(self.sieve))
        return numpy.flatnonzero((self.sieve.take(slots) >> bits & 1).view(bool))

    def _shared(self, batch: Sequence[str]) -> tuple[Array, Array]:
        """Sorted pairs of a text and the place of an example's n-gram that it has."""
        words, ends = _words(batch, self.characters)
        hashes = _ngrams(words)
        at = self._sifted(hashes)
        at = at[self._sifted(hashes[at] << _HALF)]
        at = at[hashes[at].argsort()]  # which makes the searches several times as fast
        text = ends.searchsorted(at, "right")
        low, high = (self.hashes.searchsorted(hashes[at], side) for side in ("left", "right"))
        counts = (high - low) * (at + N <= ends[text])
        entries = (low + counts - counts.cumsum()).repeat(counts) + numpy.arange(counts.sum())
        pairs = numpy.sort(text.repeat(counts) << 32 | self.places[entries])
        return pairs >> 32, pairs & 2**32 - 1
