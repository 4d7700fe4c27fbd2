"""A checkpoint folder: what is in it, and the only three ways in which a checkpoint leaves."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pilothouse_pod.records import checkpoint_records, jsonform
from pilothouse_pod.records.checkpoint_files import (
    BRIDGE_TRACKER,
    MEGATRON,
    METADATA,
    SET_ASIDE,
    TRACKER,
    WHY_ASIDE,
    Condition,
    Convention,
    examine,
)
from pilothouse_pod.records.checkpoint_records import Ledger, Save
from pilothouse_pod.records.whole_file import write_whole

T = TypeVar("T")
_MOVING = f"{WHY_ASIDE}.part"
# What torch and Megatron write before .metadata. Without that file, none of it can be loaded.
_SCRAP = re.compile(r"(?:.*/)?(?:\w*__\d+_\d+\.distcp|common\.pt|\.metadata\.tmp)")


@dataclass(frozen=True)
class Stored:
    """What stands under a checkpoint's name. It is looked at once."""

    step: int
    path: Path
    convention: Convention

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        found = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for folder, _, names in os.walk(self.path, onerror=_raise):
                for path in (Path(folder, name) for name in names):
                    with contextlib.suppress(FileNotFoundError):
                        found[str(path.relative_to(self.path))] = path.stat().st_size
        return found

    @functools.cached_property
    def finding(self) -> tuple[Condition, str]:
        marked = bool(self.convention.unfinished) and self.marker.exists()
        return examine(self.convention, self.sizes, lambda name: (self.path / name).read_bytes(), marked)

    @property
    def sound(self) -> bool:
        return self.finding[0] is Condition.SOUND

    @property
    def marker(self) -> Path:
        return self.path.with_name(self.path.name + self.convention.unfinished)

    @property
    def looks_whole(self) -> bool:
        """Some trainer might load it."""
        return self.convention.inner + METADATA in self.sizes or any(name.startswith("mp_rank_") for name in self.sizes)

    def digest(self) -> str:
        digest = hashlib.sha256()
        with (self.path / self.convention.inner / METADATA).open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        return digest.hexdigest()


def _raise(error: OSError) -> None:
    raise error


@dataclass(frozen=True)
class CheckpointStore:
    """Its methods raise OSError, and ValueError for what a person must mend."""

    folder: Path
    convention: Convention = MEGATRON

    def stored(self) -> list[Stored]:
        """Oldest first."""
        named = ((self.convention.step_of(name), name) for name in _names(self.folder))
        steps = sorted((step, name) for step, name in named if step is not None)
        return [Stored(step, self.folder / name, self.convention) for step, name in steps]

    def at(self, step: int) -> Stored:
        return Stored(step, self.folder / self.convention.name_of(step), self.convention)

    # The trackers.

    def tracked(self) -> int | None:
        try:
            return int((self.folder / TRACKER).read_text())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def track(self, chosen: Stored | None) -> None:
        """The trainer would write through a tracker that is a link, so such a one is replaced too."""
        for name in (BRIDGE_TRACKER, TRACKER) if self.convention.tracked else ():
            path = self.folder / name
            if not chosen:
                path.unlink(missing_ok=True)
            elif name == TRACKER or os.path.lexists(path):
                state = chosen.path / self.convention.last_file
                content = str(chosen.step).encode() if name == TRACKER else state.read_bytes()
                if path.is_symlink() or not path.exists() or path.read_bytes() != content:
                    write_whole(path, content)

    # The records.

    def ledger(self) -> Ledger:
        found = self._read(Ledger, checkpoint_records.LEDGER_FILE) or Ledger()
        if found.format > checkpoint_records.FORMAT:
            raise ValueError(f"{self.folder} has records of format {found.format}; upgrade Pilothouse")
        return found

    def ledger_is_garbled(self) -> bool:
        return checkpoint_records.LEDGER_FILE in _names(self.folder / checkpoint_records.FOLDER) and not self._read(
            Ledger, checkpoint_records.LEDGER_FILE
        )

    def write(self, record: Ledger | Save) -> None:
        name = checkpoint_records.save_file(record.step) if isinstance(record, Save) else checkpoint_records.LEDGER_FILE
        write_whole(self.own_folder(checkpoint_records.FOLDER) / name, jsonform.dump(record))

    def save(self, step: int) -> Save | None:
        return self._read(Save, checkpoint_records.save_file(step))

    def saves(self) -> list[Save]:
        """Oldest first."""
        steps = (
            re.fullmatch(r"save-(\d{1,12})\.json", name) for name in _names(self.folder / checkpoint_records.FOLDER)
        )
        return list(filter(None, map(self.save, sorted(int(match[1]) for match in steps if match))))

    def forget(self, step: int) -> None:
        (self.own_folder(checkpoint_records.FOLDER) / checkpoint_records.save_file(step)).unlink(missing_ok=True)

    def own_folder(self, name: str) -> Path:
        if (path := self.folder / name).is_symlink():
            raise ValueError(f"{path} is a link, and nothing is written through one; remove it")
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _read(self, kind: type[T], name: str) -> T | None:
        try:
            return jsonform.load(kind, json.loads((self.folder / checkpoint_records.FOLDER / name).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    # The ways out. Each can be cut short at any point, and done again.

    def delete(self, save: Save) -> bool:
        """The files that were sealed, and no others. False, and nothing, if another checkpoint has taken its place."""
        stored = self.at(save.step)
        index = self.convention.inner + METADATA
        theirs = stored.path.is_symlink() or (index in stored.sizes and stored.digest() != save.digest)
        if ours := index in stored.sizes and not theirs:
            same = (name for name, size in stored.sizes.items() if save.sizes.get(name) == size)
            # First the mark of completion, and last the proof.
            _unlink(stored, sorted(same, key=lambda name: (name == index, name != self.convention.last_file)))
        if not theirs:
            _remove_empty(stored.path)
        self.forget(save.step)
        return ours

    def discard(self, stored: Stored) -> bool:
        """Deletes a save of ours that was cut off, unless it holds anything else."""
        if stored.path.is_symlink() or not stored.path.is_dir() or not all(map(_SCRAP.fullmatch, stored.sizes)):
            return False
        _unlink(stored, stored.sizes)
        _remove_empty(stored.path)
        self._vacated(stored)
        return not stored.path.exists()

    def set_aside(self, stored: Stored, label: str, why: str) -> Path:
        """Its name there is not iter_…, as Megatron's own pruning takes those from any depth."""
        first = self.own_folder(SET_ASIDE) / f"step-{stored.step}-{label}"
        places = itertools.chain([first], (first.with_name(f"{first.name}-{n}") for n in itertools.count(2)))
        place = next(path for path in places if not (path.is_symlink() or (path / WHY_ASIDE).exists()))
        place.mkdir(exist_ok=True)
        (place / _MOVING).write_text(f"This was {stored.path}: {why}.\n")
        self._move_to(place, stored)
        return place

    def finish_moves(self) -> None:
        """Or the rest of a checkpoint would be taken for a damaged one, and go elsewhere."""
        for name in _names(self.folder / SET_ASIDE):
            step, place = re.match(r"step-(\d{1,12})-", name), self.folder / SET_ASIDE / name
            if step and (place / _MOVING).exists() and not place.is_symlink():
                self._move_to(self.own_folder(SET_ASIDE) / name, self.at(int(step[1])))

    def _move_to(self, place: Path, stored: Stored) -> None:
        if os.path.lexists(stored.path):
            whole = stored.path.is_symlink() or not stored.path.is_dir()
            _move(stored.path, place / stored.path.name if whole else place)
        self._vacated(stored)
        (place / _MOVING).rename(place / WHY_ASIDE)

    def _vacated(self, stored: Stored) -> None:
        if self.convention.unfinished:
            stored.marker.unlink(missing_ok=True)
        if self.save(stored.step):
            self.forget(stored.step)


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _unlink(stored: Stored, names: Iterable[str]) -> None:
    for name in names:
        (stored.path / name).unlink(missing_ok=True)


def _remove_empty(path: Path) -> None:
    for folder, _, _ in os.walk(path, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _move(source: Path, target: Path) -> None:
    """File by file, since a bucket without a hierarchical namespace cannot rename a folder. It replaces none."""
    if source.is_symlink() or not source.is_dir():
        while os.path.lexists(target):
            target = target.with_name(target.name + "~")
        source.rename(target)
        return
    target.mkdir(exist_ok=True)
    for name in sorted(os.listdir(source)):
        _move(source / name, target / name)
    with contextlib.suppress(FileNotFoundError):  # a bucket's folder may go with its last file
        source.rmdir()
