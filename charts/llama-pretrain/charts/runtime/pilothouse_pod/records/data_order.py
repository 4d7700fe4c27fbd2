"""Which data each step of a run reads, under `order: stream`. This is stored data; data/stream.py gives it its meaning.

It is in every checkpoint, and among the files of training's first pod.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from pilothouse_pod.records import jsonform

FORMAT = 1
ORDER_FILE = "pilothouse-data.json"
IDLE = -1  # the source of a feed whose files the run no longer lists


@dataclass(frozen=True, kw_only=True)
class Extent:
    """Documents that lie one after another in a part. A pack of chat counts as a document of one token."""

    part: str = ""  # the prefix of its .bin and .idx
    part_documents: int = 0
    token_bytes: int = 0
    first_document: int = 0
    documents: int = 0
    first_token: int = 0
    tokens: int = 0
    lines_before: int | None = None  # add this to the numbers in the part's .records. None: it has no such file


@dataclass(frozen=True, kw_only=True)
class TokenFile:
    """The tokens of one of the user's files."""

    key: str  # follows its content, and not its path
    path: str
    extents: tuple[Extent, ...]

    @property
    def tokens(self) -> int:
        return sum(extent.tokens for extent in self.extents)


@dataclass(frozen=True, kw_only=True)
class FileSet:
    """Files that joined a source together, and are shuffled together."""

    seed: int
    lanes: int  # the places from which a window of the shuffle draws
    files: tuple[TokenFile, ...]


@dataclass(frozen=True, kw_only=True)
class Feed:
    """What a source reads of a file set. A source has one, until files are added to it."""

    source: int
    file_set: int
    left_out: tuple[int, ...] = ()  # files of the set that belong to another feed
    position: int = 0  # the tokens that had been read when the blend began, in all epochs


@dataclass(frozen=True, kw_only=True)
class Period:
    """Steps with the same blend, batch and sequence length."""

    after_step: int
    batch: int
    length: int
    sources: tuple[str, ...]
    weights: tuple[float, ...]
    feeds: tuple[Feed, ...]
    dealt: int = 0  # sequences of this blend in earlier periods, which differed only in their batch


@dataclass(frozen=True, kw_only=True)
class DataOrder:
    format: int = FORMAT
    packed: bool = False  # it reads packs of chat, and not tokens
    prepared: str = ""  # the folder of the data stage's output that the last period reads
    file_sets: tuple[FileSet, ...] = ()
    periods: tuple[Period, ...] = ()
    step: int = 0  # of the checkpoint that holds this record
    positions: tuple[int, ...] = ()  # of the last period's feeds, after that step

    def period_of(self, step: int) -> Period:
        return next(period for period in reversed(self.periods) if period.after_step < step)

    def files_of(self, feed: Feed) -> list[TokenFile]:
        left_out = set(feed.left_out)
        return [file for n, file in enumerate(self.file_sets[feed.file_set].files) if n not in left_out]


def parse(content: bytes) -> DataOrder:
    order = jsonform.load(DataOrder, json.loads(content))
    if order.format > FORMAT:
        raise ValueError(f"it has format {order.format}; upgrade Pilothouse")
    return order


def read(checkpoint: Path) -> DataOrder | None:
    try:
        return parse((checkpoint / ORDER_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
