"""Writing a file so that a reader finds the old one or the new one, and never a part."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, temporary_name: str = "") -> Iterator[Path]:
    """A file beside `path` to write, which takes its place unless the block raises."""
    temporary = path.with_name(temporary_name or f".{path.name}.part")
    try:
        yield temporary
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)
