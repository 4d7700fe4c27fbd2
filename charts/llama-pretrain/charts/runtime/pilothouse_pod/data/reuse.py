"""What earlier runs of the data stage have made, in the same training.finetune.folder."""

import contextlib
import os
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pilothouse_pod.data import parts
from pilothouse_pod.data.files import Source
from pilothouse_pod.engines.stage_commands import data_folder, tokenizer
from pilothouse_pod.records import prepared
from pilothouse_pod.records.listing_digest import folder_digest, listing_digest
from pilothouse_pod.records.prepared import Prepared, PreparedFile, PreparedPiece
from pilothouse_pod.spec.run import Run

_READ_IN_FORMAT_1 = re.compile(r"(?i)\.((jsonl?|ndjson|te?xt)(\.gz|\.zstd?)?|parquet|pq)$")


class Earlier(NamedTuple):
    made: Prepared
    files: tuple[PreparedFile, ...]


def sharing_files(folder: Path, digests: Collection[str], form: str | None = None) -> Earlier | None:
    """The prepared data in a folder, if it has any of these files, and this form if one is given."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        made = prepared.read(folder)
        if made and made.form and form in (None, made.form):
            files = prepared.files_in(made.folder)
            return Earlier(made, files) if any(file.digest in digests for file in files) else None
    return None


def all_sharing_files(run: Run, digests: Collection[str], form: str) -> list[Earlier]:
    """What these settings made last comes first."""
    spec = Path(data_folder(run))
    newest = prepared.named_in(spec / prepared.NEWEST)
    folders = [record.parent for record in spec.parent.glob(f"*/*/{prepared.RECORD}")]
    folders.sort(key=lambda folder: (not newest or str(folder) != newest.folder, folder))
    return [found for folder in folders if (found := sharing_files(folder, digests, form))]


def known_pieces(
    earlier: Sequence[Earlier], sources: Sequence[Source], folder: Path, *, whole_parts: bool
) -> dict[str, tuple[PreparedPiece, ...]]:
    """By the digest of their file, with their parts named from `folder`. Megatron reads only `whole_parts`."""
    source_of = {file.digest: n for n, source in enumerate(sources) for file in source.files}
    known: dict[str, tuple[PreparedPiece, ...]] = {}
    for made, files in sorted(earlier, key=lambda each: -len(each.files)):  # so that a smaller one splits none
        wanted = [file for file in files if file.digest in source_of and file.digest not in known]
        if whole_parts:
            fits = made.whole_parts and len(made.parts) <= parts.MOST_FOR_MEGATRON + len(made.sources)
            wanted = _in_whole_sources(wanted, files, source_of) if fits else []
        if wanted and _are_there({made.path_of(piece.training.part) for file in wanted for piece in file.pieces}):
            known |= {file.digest: tuple(_seen_from(folder, made, each) for each in file.pieces) for file in wanted}
    return known


def _in_whole_sources(
    wanted: list[PreparedFile], files: Sequence[PreparedFile], source_of: dict[str, int]
) -> list[PreparedFile]:
    """Those of the earlier sources whose files are all wanted, by one source."""
    digests = {file.digest for file in wanted}
    goes_to: dict[int, set[int | None]] = {}
    for file in files:
        goes_to.setdefault(file.source, set()).add(source_of[file.digest] if file.digest in digests else None)
    return [file for file in wanted if len(goes_to[file.source]) == 1]


def _are_there(part_paths: Collection[str]) -> bool:
    with ThreadPoolExecutor(16) as pool:
        return all(pool.map(os.path.exists, (f"{path}.json" for path in part_paths)))


def _seen_from(folder: Path, made: Prepared, piece: PreparedPiece) -> PreparedPiece:
    name = os.path.relpath(made.path_of(piece.training.part), folder)
    training, held_out = (replace(extent, part=name) for extent in (piece.training, piece.held_out))
    return replace(piece, counts=replace(piece.counts, name=name), training=training, held_out=held_out)


def of_format_1(run: Run, sources: Sequence[Source], pods: int) -> Prepared | None:
    """Its folder was named for the paths, sizes and times of all files that it could read, and for its parts."""
    listed = []
    for source in sources:
        files = sorted((*source.files, *(file for file, _ in source.left_out)), key=lambda file: file.path)
        listed.append(replace(source, files=tuple(file for file in files if _READ_IN_FORMAT_1.search(file.path))))
    cuts = [(part.pieces[0].file.path, part.pieces[0].start) for part in parts.parts_for_megatron(listed, pods)]
    listing = [(file.path, file.size, file.modified_ns) for source in listed for file in source.files]
    return prepared.read(Path(data_folder(run), listing_digest(listing, folder_digest(tokenizer(run)), cuts)))
