"""Which files a list of paths, folders and patterns stands for."""

import errno
import glob
import io
import lzma
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Run

KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text"), "text"),
}
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}

OTHER_KIND = "unreadable"
TEMPORARY = "temporary"
SPLIT = "a test or validation split"
COPY = "reached twice"
_NOT_DATA = "no data"  # and not worth a mention
_SHARD = re.compile(r"[-._]\d+-of-\d+(?=\.|$)")
_TEMPORARY = re.compile(
    r"(?i)(^|/)(_temporary|_te?mp\b[^/]*|__MACOSX|_delta_log|[^/]*\.te?mp)/|(^|/)(~\$[^/]*|cache-\w+\.arrow)$"
)
_ABOUT_THE_DATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|_SUCCESS|(README|LICEN[CS]E)(\.md)?")
_SPLIT_WORD = re.compile(r"(?i)(?<![a-z])(test|validation|valid|val|dev|eval)(?![a-z])")
_TRAINING_WORD = re.compile(r"(?i)(?<![a-z])train(ing)?(?![a-z])")
_SPLIT_NAME = re.compile(r"(?i)(test|validation)(-\d+-of-\d+[-\w]*)?\.(?!te?xt)")


class DataError(ValueError):
    """A problem in the user's data, which no restart can fix."""


@dataclass(frozen=True)
class File:
    path: str
    size: int
    modified_ns: int
    changed_ns: int = 0  # an edit moves this even if it puts the time of modification back
    digest: str = ""  # of its content, once digests.py has read it

    @classmethod
    def at(cls, path: str) -> "File":
        found = os.stat(path)
        return cls(path, found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    @property
    def codec(self) -> str | None:
        return CODECS.get(os.path.splitext(self._name)[1])

    @property
    def kind(self) -> str | None:
        name = os.path.splitext(self._name)[0] if self.codec else self._name
        kind = KINDS.get(os.path.splitext(name)[1])
        return None if kind in ("parquet", "arrow") and self.codec else kind

    def open(self) -> io.BufferedReader:
        """Its bytes, decompressed. pyarrow has every codec but xz."""
        import pyarrow

        stream = lzma.open(self.path) if self.codec == "xz" else pyarrow.input_stream(self.path, compression=self.codec)  # noqa: SIM115
        return io.BufferedReader(stream, 2**20)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns the errors of a damaged file into a DataError."""
        import pyarrow

        try:
            yield
        except DataError:
            raise
        except (OSError, ValueError, EOFError, lzma.LZMAError, pyarrow.ArrowException) as error:
            if getattr(error, "errno", None) and not isinstance(error, PermissionError):
                raise  # a failure of the mount, which a restart may fix
            raise DataError(f"{self.path} cannot be read as {self.codec or self.kind}: {error}; replace it") from None

    @property
    def _name(self) -> str:
        return _SHARD.sub("", os.path.basename(self.path).lower())


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | None
    files: tuple[File, ...]
    left_out: tuple[tuple[File, str], ...] = ()  # each with the reason

    def without(self, reason_for: Callable[[File], str]) -> "Source":
        reasons = [(file, reason_for(file)) for file in self.files]
        kept = tuple(file for file, reason in reasons if not reason)
        return replace(self, files=kept, left_out=(*self.left_out, *(each for each in reasons if each[1])))

    def below(self, file: File) -> str:
        """The part of a file's path that the source's name does not spell out."""
        fixed = os.path.dirname(re.split(r"[*?[]", self.name)[0]) if not file.path.startswith(self.name) else self.name
        return file.path.removeprefix(fixed).lstrip("/")


@dataclass(frozen=True)
class Piece:
    """The records that begin within these bytes of a file."""

    file: File
    start: int
    end: int


def find_sources(run: Run) -> list[Source]:
    weights: Sequence[float | None] = [float(word) for word in run.data.own if not word.startswith("/")]
    names = [word for word in run.data.own if word.startswith("/")]
    if twice := [name for name in names if names.count(name) > 1]:
        raise DataError(f"training.data.{'raw' if run.data.raw else 'chat'} names {twice[0]} twice; list it once")
    sources = [_source(run, name, weight) for name, weight in zip(names, weights or [None] * len(names), strict=True)]
    return without_copies(sources, lambda file: file.path)


def without_copies(sources: Sequence[Source], identity: Callable[[File], str]) -> list[Source]:
    """A file that several sources have stays in the one with the fewest, which is the narrower where they nest."""
    owners: dict[str, tuple[str, str]] = {}
    for source in sorted(sources, key=lambda each: len(each.files)):
        for file in source.files:
            owners.setdefault(identity(file), (source.name, file.path))

    def without(source: Source) -> Source:
        kept = source.without(
            lambda file: COPY if file.size and owners[identity(file)] != (source.name, file.path) else ""
        )
        if not kept.files:
            raise DataError(f"{source.name} has the same data as {owners[identity(source.files[0])][0]}; list it once")
        return kept

    return [without(source) for source in sources]


def describe_left_out(sources: Sequence[Source]) -> list[str]:
    lines = []
    for reason in (SPLIT, COPY, TEMPORARY, OTHER_KIND):
        if files := [file for source in sources for file, why in source.left_out if why == reason]:
            size = f"{counted(len(files), 'file')} of {sum(file.size for file in files):,} bytes"
            names = ", ".join(file.path for file in files[:5]) + (" and more" if len(files) > 5 else "")
            lines.append(f"{size} left out as {reason}: {names}")
    return lines


def _source(run: Run, name: str, weight: float | None) -> Source:
    matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
    if not matches:
        raise DataError(f"there is no {name}; correct the path, or write hf://datasets/ORG/NAME for a Hub dataset")
    excluded = tuple(prefix for prefix in _output_prefixes(run) if not f"{name}/".startswith(prefix))
    try:
        paths = {path for match in matches for path in _files_below(match, excluded)}
        source = Source(name, weight, tuple(File.at(path) for path in sorted(paths)))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.ELOOP):
            raise  # a failure of the mount, which a restart may fix
        raise DataError(f"cannot read {error.filename}: {error.strerror}; fix it, or leave it out") from None
    source = source.without(lambda file: _why_unread(file, source.below(file), is_raw=bool(run.data.raw)))
    _require_mostly_read(source, is_raw=bool(run.data.raw))
    return _without_compressed_twins(_without_splits(source))


def _why_unread(file: File, below: str, *, is_raw: bool) -> str:
    if _TEMPORARY.search(below):
        return TEMPORARY
    if _ABOUT_THE_DATA.fullmatch(os.path.basename(below)) and file.size < 2**20:
        return _NOT_DATA
    return OTHER_KIND if not file.kind or (file.kind == "text" and not is_raw) else ""


def _require_mostly_read(source: Source, *, is_raw: bool) -> None:
    endings = f".jsonl, .json, .csv, .tsv{' or .txt' if is_raw else ''}"
    rule = f"name its files {endings}, each plain or with .gz, .zst, .bz2 or .xz, or .parquet or .arrow"
    if not source.files:
        raise DataError(f"{source.name} has no data that we read; {rule}")
    unread = [file for file, why in source.left_out if why == OTHER_KIND]
    lost, read = (sum(file.size for file in files) for files in (unread, source.files))
    if lost > read:
        largest = max(unread, key=lambda file: file.size)
        raise DataError(
            f"{lost:,} of the {lost + read:,} bytes of {source.name} are in files that we do not read, such as "
            f"{largest.path}; {rule}, or give a pattern that matches only the data"
        )


def _without_splits(source: Source) -> Source:
    """A name such as dev.txt or test/ counts as a split only beside one for training."""

    def places(word: re.Pattern[str], path: str) -> set[tuple[str, bool]]:
        """What comes before each such word, and whether it is in a folder's name."""
        return {(path[: match.start()], "/" in path[match.end() :]) for match in word.finditer(path)}

    training = {place for file in source.files for place in places(_TRAINING_WORD, source.below(file))}

    def reason_for(file: File) -> str:
        path = source.below(file)
        is_split = places(_SPLIT_WORD, path) & training and not _TRAINING_WORD.search(path)
        return SPLIT if is_split or _SPLIT_NAME.match(os.path.basename(path)) else ""

    kept = source.without(reason_for)
    return kept if kept.files else source  # a pattern that matches nothing else asks for them


def _without_compressed_twins(source: Source) -> Source:
    plain = {file.path: file for file in source.files if not file.codec}

    def head_of(file: File) -> bytes:
        with file.reading(), file.open() as stream:
            return stream.read(2**20)

    def reason_for(file: File) -> str:
        twin = plain.get(os.path.splitext(file.path)[0]) if file.codec else None
        return COPY if twin and head_of(twin) == head_of(file) else ""

    return source.without(reason_for)


def _output_prefixes(run: Run) -> list[str]:
    """The prefixes of the paths that runs write. They may lie among the data, and hold JSON, text and Parquet too."""
    folders = (run.finetune.folder, run.artifacts.folder, run.checkpoint.folder, run.export.folder)
    stages = [f"{run.finetune.folder.rstrip('/')}/{kind}/{run.engine}-" for kind in ("data", "weights")]
    return [*(f"{folder.rstrip('/')}/" for folder in (*folders, run.data.index_folder) if folder), *stages]


def _files_below(path: str, excluded: tuple[str, ...]) -> Iterator[str]:
    if f"{path}/".startswith(excluded):
        return
    if not os.path.isdir(path):
        yield path
        return
    for name in os.listdir(path):
        if not name.startswith("."):
            yield from _files_below(os.path.join(path, name), excluded)
