"""The examples that a run validates on, and how they are cut into rows. This is stored data.

Each document or conversation is scored on its own, so its loss depends on no batch, layout or neighbour.
"""

import io
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy

FORMAT = 1
EXAMPLES_FILE = "pilothouse-validation.npz"  # in every checkpoint
UNSCORED, CONTROL, TEXT = 0, 1, 2  # a token's mark. One that ends a document or an answer has a loss, and no bytes
NAMED, SOURCE, EARLIER = "named", "source", "earlier"  # the last: of a run or a blend before this one
_ARRAYS = {"tokens": numpy.int32, "marks": numpy.uint8, "sizes": numpy.int64}
_NARROWEST = 128  # cuDNN's attention in FP8 takes only multiples of it

Example = tuple[list[int], list[int]]  # tokens, and the mark of each


@dataclass(frozen=True, kw_only=True, eq=False)
class ExampleSet:
    name: str
    kind: str
    tokens: Any
    marks: Any
    sizes: Any  # of each example
    text_bytes: int  # of the tokens marked TEXT; 0 if the tokenizer is not known
    context: int = 0  # the length at which longer examples are cut; 0 until a run has scored them
    weight: float = 0.0  # of a source, in the overall loss
    files: Sequence[str] = ()  # the keys of those that a source's examples are from
    batches: int = 0  # training.validation.batches, if it was set when they were chosen

    def same_as(self, other: "ExampleSet") -> bool:
        return all(numpy.array_equal(getattr(self, name), getattr(other, name)) for name in _ARRAYS)


def set_of(examples: Sequence[Example], **about: Any) -> ExampleSet:
    tokens, marks = ([value for each in examples for value in each[n]] for n in (0, 1))
    columns = zip(_ARRAYS.items(), (tokens, marks, [len(each[0]) for each in examples]), strict=True)
    arrays: dict[str, Any] = {name: numpy.array(values, dtype) for (name, dtype), values in columns}
    return ExampleSet(**arrays, **about)


def document(tokens: list[int], separator: int | None, special: Collection[int]) -> Example:
    """Its first word follows its own start token, or else the separator, as in training."""
    if tokens[0] not in special and separator is not None:
        tokens = [separator, *tokens]
    marks = [UNSCORED] + [TEXT] * (len(tokens) - 1)
    for n in range(len(tokens) - 1, 0, -1)[:2]:  # the separator, and before it perhaps the tokenizer's own end
        if tokens[n] not in special:
            break
        marks[n] = CONTROL
    return tokens, marks


def conversation(tokens: list[int], answers: Sequence[bool], special: Collection[int]) -> Example:
    """`answers` says of each token whether it is in one, and there must be one. What follows the last is left out."""
    end = len(answers) - list(answers)[::-1].index(True)
    marks = [(CONTROL if each in special else TEXT) if answers[n] else UNSCORED for n, each in enumerate(tokens[:end])]
    return tokens[:end], [UNSCORED, *marks[1:]]


def special_tokens(tokenizer: Any) -> set[int]:
    """`tokenizer` is one of the `tokenizers` library's, here and below."""
    return {number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def bytes_of(examples: Sequence[Example], tokenizer: Any) -> int:
    texts = [[token for token, mark in zip(*each, strict=True) if mark == TEXT] for each in examples]
    return sum(len(text.encode()) for text in tokenizer.decode_batch(texts, skip_special_tokens=False))


def dump(sets: Sequence[ExampleSet]) -> bytes:
    names = [field.name for field in fields(ExampleSet) if field.name not in _ARRAYS]
    about = {"format": FORMAT, "sets": [{name: getattr(each, name) for name in names} for each in sets]}
    arrays = {f"{name}-{n}": getattr(each, name) for n, each in enumerate(sets) for name in _ARRAYS}
    content = io.BytesIO()  # a zip file is written out of order, which is slow on a bucket
    numpy.savez(content, about=json.dumps(about), **arrays)
    return content.getvalue()


def read(file: Path) -> list[ExampleSet]:
    """Empty if there is no such file. Raises ValueError if it is damaged."""
    if not file.is_file():
        return []
    content = io.BytesIO(file.read_bytes())
    try:
        stored = numpy.load(content)
        about = json.loads(str(stored["about"]))
        if about["format"] > FORMAT:
            raise ValueError(f"it has format {about['format']}; upgrade Pilothouse")
        return [
            ExampleSet(**each, **{name: stored[f"{name}-{n}"] for name in _ARRAYS})
            for n, each in enumerate(about["sets"])
        ]
    except Exception as error:  # zipfile and NumPy have many
        raise ValueError(f"{file} cannot be read ({error})") from None


class Window(NamedTuple):
    """Tokens that the model reads in one row. The labels are those one further on."""

    length: int
    of_set: int
    first: int


def windows_of(sets: Sequence[ExampleSet]) -> list[Window]:
    """The longest first. Each marked token is the label of exactly one."""
    found = []
    for n, each in enumerate(sets):
        ends = numpy.cumsum(each.sizes).tolist()
        for start, end in zip([0, *ends], ends, strict=False):
            for first in range(start, end - 1, each.context):
                length = min(each.context, end - 1 - first)
                if each.marks[first + 1 : first + 1 + length].any():
                    found.append(Window(length, n, first))
    return sorted(found, reverse=True)


class Pass(NamedTuple):
    """Windows that go through the pipeline together."""

    width: int
    first: int
    rows: int  # the last pass may have more rows than there are windows left


def width_multiple(length: int, cp: int, tp: int) -> int:
    """What a row's width must be a multiple of. Context parallelism attends to two parts of it on each rank."""
    return math.lcm(2 * cp * tp, _NARROWEST * (2 * cp if cp > 1 else 1) if length > _NARROWEST else 1)


def passes_of(windows: Sequence[Window], *, length: int, multiple: int, rows: int, most: int) -> list[Pass]:
    """Short windows go in narrower rows, and in as many more of them, so a micro batch always has training's tokens.

    The buffers of TP overlap and of the experts' dispatchers, and FP8's blocks, depend only on that number.
    At training's `length`, a pass has a multiple of `rows`, and at `most` that many times those.
    """
    passes: list[Pass] = []
    first = 0
    while first < len(windows):
        width = length
        while width % (2 * multiple) == 0 and width // 2 >= max(windows[first].length, min(_NARROWEST, length // 4)):
            width //= 2
        count = rows * (length // width)
        if passes and passes[-1].width == width and passes[-1].rows < most * count:
            passes[-1] = passes[-1]._replace(rows=passes[-1].rows + count)
        else:
            passes.append(Pass(width, first, count))
        first += count
    return passes


def rows_of(sets: Sequence[ExampleSet], windows: Sequence[Window], numbers: range, width: int) -> tuple[Any, Any]:
    """Tokens, with one more than `width`, and the marks of their labels.

    Padding repeats real text, since many copies of one token would all go to the same experts.
    """
    tokens, marks = numpy.zeros((len(numbers), width + 1), numpy.int64), numpy.zeros((len(numbers), width), numpy.uint8)
    for row, number in enumerate(numbers):
        length, n, first = windows[number % len(windows)]
        tokens[row] = numpy.resize(sets[n].tokens[first : first + length + 1], width + 1)
        if number < len(windows):
            marks[row, :length] = sets[n].marks[first + 1 : first + 1 + length]
    return tokens, marks
