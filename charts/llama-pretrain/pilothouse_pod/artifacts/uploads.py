"""One round of writes to the artifact folder. It runs as an errand.

A bucket mount uploads a file only when it is closed, so each is written whole and renamed into place. The mount also
asks the bucket about every folder of every path that it is given, so the round enters the start's folder once.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pilothouse_pod.formats.whole_file import replacing


@dataclass(frozen=True)
class Upload:
    destination: Path  # absolute, or relative to the start's folder
    version: object
    blocks: Callable[[], Iterable[bytes]]


@dataclass(frozen=True)
class News:
    """Empty after each block, as a sign of life."""

    done: int | None = None  # an index into the uploads
    error: str = ""
    made_folder: bool = False  # so whatever was published before is gone


def upload(folder: Path, temporary_name: str, uploads: Sequence[Upload], tell: Callable[[News], None]) -> None:
    try:
        os.chdir(folder)
    except FileNotFoundError:
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        tell(News(made_folder=True))
    made = {Path(), *folder.parents}
    for index, each in enumerate(uploads):
        try:
            if each.destination.parent not in made:
                each.destination.parent.mkdir(parents=True, exist_ok=True)
                made.add(each.destination.parent)
            with replacing(each.destination, temporary_name) as temporary, temporary.open("wb") as file:
                for block in each.blocks():
                    file.write(block)
                    tell(News())
        except SourceGone:
            continue
        except OSError as error:  # one file must not hold back the rest
            tell(News(error=str(error)))
        else:
            tell(News(done=index))


class SourceGone(Exception):
    """The trainer has deleted a file since it was listed."""
