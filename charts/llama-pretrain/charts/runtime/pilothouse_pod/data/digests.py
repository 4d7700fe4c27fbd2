"""Digests of the files' content. They are stored by path, size and time, so that unchanged files are read only once."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import xxhash

from pilothouse_pod.data.files import File, Piece, Source, without_copies
from pilothouse_pod.data.job import Job, cores

PIECE_BYTES = 2**30  # a digest depends on it
_PIECES = 1000  # the most that are stored together


def digest_of(*content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def with_digests(job: Job, sources: Sequence[Source]) -> list[Source]:
    """Files of the same content count once. The pods share the work through `job.folder`."""
    groups = job.own_first([group for source in sources for group in _groups(source.files)])
    job.folder.mkdir(parents=True, exist_ok=True)
    found: dict[File, dict[int, str]] = defaultdict(dict)
    with ThreadPoolExecutor(min(32, 2 * cores())) as pool:
        for group, digests in zip(groups, pool.map(lambda each: _digests(job, each), groups), strict=True):
            for piece, digest in zip(group, digests, strict=True):
                found[piece.file][piece.start] = digest

    def digested(file: File) -> File:
        return replace(file, digest=digest_of(file.kind, file.codec, sorted(found[file].items())))

    sources = [replace(source, files=tuple(map(digested, source.files))) for source in sources]
    return without_copies(sources, lambda file: file.digest)


def _groups(files: Sequence[File]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    size = 0
    for file in files:
        for start in range(0, file.size or 1, PIECE_BYTES):
            piece = Piece(file, start, min(start + PIECE_BYTES, file.size))
            size += piece.end - start
            if group and (size > PIECE_BYTES or len(group) == _PIECES):
                yield group
                group, size = [], piece.end - start
            group.append(piece)
    yield group


def _digests(job: Job, group: list[Piece]) -> list[str]:
    name = digest_of([(repr(piece.file), piece.start) for piece in group])
    try:
        return (job.folder / name).read_text().split()
    except FileNotFoundError:
        digests = [_digest(piece) for piece in group]
    job.write(name, "\n".join(digests).encode())
    return digests


def _digest(piece: Piece) -> str:
    digest = xxhash.xxh3_128()
    with piece.file.reading(), open(piece.file.path, "rb") as file:
        file.seek(piece.start)
        while block := file.read(min(2**20, piece.end - file.tell())):
            digest.update(block)
    return digest.hexdigest()
