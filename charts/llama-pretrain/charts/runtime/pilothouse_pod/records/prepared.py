"""What the data stage made of the user's files. This is stored data.

SPEC/                    named for the run's settings (engines/stage_commands.py)
    DIGEST/              named for the content of the files and of the tokenizer
        part-S-N.bin     with .idx and .records, of raw text: part N of source S. Of chat, part-S-N.parquet
        part-S-N.json    a `PartRecord`, written after those
        training.idx.parquet, validation.idx.parquet, packing.json    of chat, as Megatron-Bridge packs examples
        training.records.parquet    the file and the record of each example in those packs
        tokenizer.json
        files.json       a `FileList`. A file that was tokenised before stays in the part of the earlier DIGEST
        prepared.json    a `Prepared`, written last
    newest.txt           the DIGEST that the last data stage found
    used-by-UID.txt      the one that this JobSet trains on, so that a restart never changes the data under it
.users/ID.json           a `User` for each run

Format 1 has only the parts' .bin, .idx and .json, the packs, and prepared.json.
"""

import contextlib
import hashlib
import json
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.data_order import Extent
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.whole_file import write_whole

FORMAT = 2
RECORD = "prepared.json"
FILES = "files.json"
TOKENIZER = "tokenizer.json"
PACKED_RECORDS = "training.records.parquet"
USERS = ".users"
NEWEST = "newest.txt"
PACKING = "packing.json"
EXAMPLES = "the examples"  # the name of chat's one source
MAX_NOTES = 20  # for each reason, so that many empty records do not hide a bad one


def packs_file(folder: str, split: str, *, numpy: bool = False) -> str:
    """`split` is training or validation. The latter is absent if nothing was held out."""
    return f"{folder}/{split}.{'npy' if numpy else 'idx.parquet'}"


def pin_file(spec: Path, jobset_uid: str) -> Path:
    return spec / f"used-by-{jobset_uid}.txt"


@dataclass(kw_only=True)
class DataCounts:
    """Of one part, or of the examples to train on, or of those held out."""

    name: str
    source: int = 0
    records: int = 0  # that were kept
    tokens: int = 0
    answer_tokens: int = 0
    packs: int = 0
    held_records: int = 0  # of raw text: those of `records` that are held out, and their tokens
    held_tokens: int = 0
    lost: dict[str, int] = field(default_factory=dict)  # how many records, by what happened to them
    notes: tuple[str, ...] = ()  # the first of those, by file and line

    def lose(self, reason: str, where: str) -> None:
        self.lost[reason] = self.lost.get(reason, 0) + 1
        if self.lost[reason] <= MAX_NOTES:
            self.notes += (f"{reason}: {where}",)

    def add_losses(self, other: "DataCounts") -> None:
        self.notes += tuple(note for note in other.notes if self.lost.get(note.partition(": ")[0], 0) < MAX_NOTES)
        for reason, count in other.lost.items():
            self.lost[reason] = self.lost.get(reason, 0) + count


@dataclass(frozen=True, kw_only=True)
class PreparedPiece:
    """A file, or a stretch of its bytes. Parts are named relative to the folder of the record that holds this."""

    counts: DataCounts
    lines: int = 0  # that it has, if the numbers of the file's next piece count from its end
    training: Extent  # of chat: the rows of all its examples
    held_out: Extent = Extent()


@dataclass(frozen=True, kw_only=True)
class PartRecord:
    pieces: tuple[PreparedPiece, ...]


@dataclass(frozen=True, kw_only=True)
class PreparedFile:
    path: str
    digest: str
    source: int
    pieces: tuple[PreparedPiece, ...]


@dataclass(frozen=True, kw_only=True)
class FileList:
    files: tuple[PreparedFile, ...] = ()


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """Each record has a draw below 2**64, which is a hash of its content."""

    share: float = 0.0
    also: int | None = None  # the lowest draw, of data so small that the share held none of it out
    of_sources: tuple[int, ...] = field(default=(), repr=False)  # likewise, of each such source

    def takes(self, draw: int) -> bool:
        return draw < self.share * 2**64 or draw == self.also or draw in self.of_sources

    def covers(self, other: "HeldOut") -> bool:
        return self.share >= other.share and all(
            each is None or self.takes(each) for each in (other.also, *other.of_sources)
        )


@dataclass(frozen=True, kw_only=True)
class User:
    """A run that needs prepared data for as long as its artifact folder exists."""

    name: str
    artifacts: str  # as gs://..., if it is in a bucket
    folders: tuple[str, ...]  # as its pods see them


@dataclass(frozen=True, kw_only=True)
class Prepared:
    format: int = 1
    folder: str = ""  # where it was read from
    sources: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()  # empty: by size
    parts: tuple[DataCounts, ...] = ()
    separator: str = ""  # the token that ends each document of raw text; empty: the tokenizer's eos_token
    separator_id: int | None = None
    form: str = ""  # a digest of all that decides a file's tokens: the tokenizer and the settings
    held_out: HeldOut = HeldOut()
    whole_parts: bool = True  # false if they also hold files that these sources lack
    left_out: tuple[str, ...] = ()  # lines about the files that were not read
    read_packs: int = 0  # the last of the training packs, whose examples the run had read before they were packed
    pairs: bool = False  # each pack is a preference pair: the chosen example, and then the rejected one

    @property
    def sequences(self) -> int:
        """In one epoch of chat."""
        return self.packs("training") * (2 if self.pairs else 1)

    @property
    def is_chat(self) -> bool:
        return any(part.name == "training" for part in self.parts)

    def packs(self, split: str) -> int:
        return sum(part.packs for part in self.parts if part.name == split)

    def scored_share(self, length: int) -> float:
        """The share of the tokens that training reads, padding included, that count towards the loss."""
        if self.pairs:  # whose loss is divided by the number of pairs, and which are hardly padded
            return self.packs("training") / self.parts[0].tokens
        answers = sum(part.answer_tokens for part in self.parts if part.name == "training")
        return answers / (self.packs("training") * length) if answers else 1.0

    def tokens_of(self, source: int) -> int:
        return sum(part.tokens - part.held_tokens for part in self.parts if part.source == source)

    def path_of(self, part: str) -> str:
        return posixpath.normpath(f"{self.folder}/{part}")

    def notes(self, reason: str = "") -> list[str]:
        """The first records that were left out or changed for this reason. With none given, for each reason."""
        all_notes = [note for part in self.parts for note in part.notes]
        found = []
        for each in [reason] if reason else self._reasons():
            found += [note for note in all_notes if note.startswith(f"{each}: ")][:MAX_NOTES]
        return found

    def lost(self, reason: str) -> int:
        return sum(part.lost.get(reason, 0) for part in self.parts)

    def _reasons(self) -> list[str]:
        return sorted({reason for part in self.parts for reason in part.lost})

    def shares(self) -> list[float]:
        weights = self.weights or [self.tokens_of(source) for source in range(len(self.sources))]
        return [weight / sum(weights) for weight in weights]

    def blend(self) -> tuple[str, ...]:
        """As Megatron reads it: each source's weight is spread over its parts by their size."""
        parts = [part for part in self.parts if part.tokens]
        if len(parts) == 1:
            return (self.path_of(parts[0].name),)
        per_token = [share / self.tokens_of(source) for source, share in enumerate(self.shares())]
        words = []
        for part in parts:
            words += [f"{part.tokens * per_token[part.source]:.9g}", self.path_of(part.name)]
        return tuple(words)

    def epochs(self, sequences: int, length: int) -> dict[str, float]:
        """How often a run of this many sequences passes over each source."""
        if self.sequences:
            return {EXAMPLES: sequences / self.sequences}
        shares = enumerate(self.shares())
        return {self.sources[n]: sequences * length * share / self.tokens_of(n) for n, share in shares}

    def describe(self, sequences: int, length: int, known_epochs: Mapping[str, float] | None = None) -> list[str]:
        lines = []
        for n, (name, estimate) in enumerate(self.epochs(sequences, length).items()):
            epochs = (known_epochs or {}).get(name, estimate)
            parts = [part for part in self.parts if part.source == n and part.name != "validation"]
            records, answers = sum(part.records for part in parts), sum(part.answer_tokens for part in parts)
            size = f"{counted(records, 'record')}, {sum(part.tokens for part in parts):,} tokens"
            if answers:
                size += f" ({answers:,} in answers) in {counted(self.sequences, 'sequence')}"
            lines.append(f"{name}: {size}; the run makes {counted(float(f'{epochs:.3g}'), 'epoch')}")
        lines += [f"{counted(part.records, 'record')} held out" for part in self.parts if part.name == "validation"]
        if held := sum(part.held_records for part in self.parts):
            lines.append(f"{counted(held, 'record')} of those held out")
        if self.separator:
            lines.append(f"each document ends with {self.separator}")
        lines += [f"{counted(self.lost(reason), 'record')} {reason}" for reason in self._reasons()]
        return [*lines, *self.left_out]


def read(folder: Path) -> Prepared | None:
    try:
        return jsonform.load(Prepared, json.loads((folder / RECORD).read_bytes()) | {"folder": str(folder)})
    except (FileNotFoundError, NotADirectoryError):
        return None


def files_in(folder: str) -> tuple[PreparedFile, ...]:
    return jsonform.load(FileList, json.loads(Path(folder, FILES).read_bytes())).files


def add_user(folder: str, name: str, artifacts: str, *, keeps_earlier: bool) -> None:
    """A run with checkpoints `keeps_earlier` data too: they say where in it the run was."""
    users = Path(folder).parent.with_name(USERS)
    file = users / f"{hashlib.sha256(f'{name} {artifacts}'.encode()).hexdigest()[:16]}.json"
    earlier = jsonform.load(User, json.loads(file.read_bytes())).folders if keeps_earlier and file.exists() else ()
    users.mkdir(exist_ok=True)
    write_whole(file, jsonform.dump(User(name=name, artifacts=artifacts, folders=tuple(sorted({*earlier, folder})))))


def users_in(data: Path) -> list[User]:
    """`data` holds the SPEC folders."""
    found = []
    for file in data.glob(f"{USERS}/*.json"):
        with contextlib.suppress(FileNotFoundError, ValueError):
            found.append(jsonform.load(User, json.loads(file.read_bytes())))
    return found


def named_in(file: Path) -> Prepared | None:
    """The data that `file` points to. It is newest.txt, or a JobSet's `pin_file`."""
    return read(file.with_name(file.read_text().strip())) if file.is_file() else None


def used_by(spec: Path, jobset_uid: str) -> Prepared | None:
    return named_in(pin_file(spec, jobset_uid)) or named_in(spec / NEWEST)
