"""What the data stage made of the user's files. This is stored data.

SPEC/                    named for the run's settings (engines/stage_commands.py)
    DIGEST/              named for the files' paths, sizes and times
        part-S-N.bin     with .idx, of raw text: part N of source S. Its .json, written last, is a `DataCounts`
        training.idx.parquet, validation.idx.parquet, packing.json    of chat, as Megatron-Bridge packs examples
        prepared.json    a `Prepared`, written last
    newest.txt           the DIGEST that the last data stage found
    used-by-UID.txt      the one that this JobSet trains on, so that a restart never changes the data under it
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

from pilothouse_pod.records import jsonform
from pilothouse_pod.records.formatting import counted

RECORD = "prepared.json"
NEWEST = "newest.txt"
PACKING = "packing.json"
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
    lost: dict[str, int] = field(default_factory=dict)  # how many records, by what happened to them
    notes: tuple[str, ...] = ()  # the first of those, by file and line

    def lose(self, reason: str, where: str) -> None:
        self.lost[reason] = self.lost.get(reason, 0) + 1
        if self.lost[reason] <= MAX_NOTES:
            self.notes += (f"{reason}: {where}",)


@dataclass(frozen=True, kw_only=True)
class Prepared:
    format: int = 1
    folder: str = ""  # where it was read from
    sources: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()  # empty: by size
    parts: tuple[DataCounts, ...] = ()
    separator: str = ""  # the token that ends each document of raw text; empty: the tokenizer's eos_token
    separator_id: int | None = None

    def packs(self, split: str) -> int:
        return sum(part.packs for part in self.parts if part.name == split)

    def scored_share(self, length: int) -> float:
        """The share of the tokens that training reads, padding included, that count towards the loss."""
        answers = sum(part.answer_tokens for part in self.parts if part.name == "training")
        return answers / (self.packs("training") * length) if answers else 1.0

    def tokens_of(self, source: int) -> int:
        return sum(part.tokens for part in self.parts if part.source == source)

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
            return (f"{self.folder}/{parts[0].name}",)
        per_token = [share / self.tokens_of(source) for source, share in enumerate(self.shares())]
        words = []
        for part in parts:
            words += [f"{part.tokens * per_token[part.source]:.9g}", f"{self.folder}/{part.name}"]
        return tuple(words)

    def epochs(self, sequences: int, length: int) -> dict[str, float]:
        """How often a run of this many sequences passes over each source."""
        if packs := self.packs("training"):
            return {"the examples": sequences / packs}
        shares = enumerate(self.shares())
        return {self.sources[n]: sequences * length * share / self.tokens_of(n) for n, share in shares}

    def describe(self, sequences: int, length: int) -> list[str]:
        lines = []
        for n, (name, epochs) in enumerate(self.epochs(sequences, length).items()):
            parts = [part for part in self.parts if part.source == n and part.name != "validation"]
            records, answers = sum(part.records for part in parts), sum(part.answer_tokens for part in parts)
            size = f"{counted(records, 'record')}, {sum(part.tokens for part in parts):,} tokens"
            if answers:
                size += f" ({answers:,} in answers) in {counted(self.packs('training'), 'sequence')}"
            lines.append(f"{name}: {size}; the run makes {counted(float(f'{epochs:.3g}'), 'epoch')}")
        lines += [f"{counted(part.records, 'record')} held out" for part in self.parts if part.name == "validation"]
        if self.separator:
            lines.append(f"each document ends with {self.separator}")
        return lines + [f"{counted(self.lost(reason), 'record')} {reason}" for reason in self._reasons()]


def read(folder: Path) -> Prepared | None:
    try:
        return jsonform.load(Prepared, json.loads((folder / RECORD).read_bytes()) | {"folder": str(folder)})
    except (FileNotFoundError, NotADirectoryError):
        return None


def named_in(file: Path) -> Prepared | None:
    """The data that `file` points to. It is newest.txt, or a JobSet's `pin_file`."""
    return read(file.with_name(file.read_text().strip())) if file.is_file() else None
