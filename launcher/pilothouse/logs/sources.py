"""A log by its name: a file, a gs:// object or standard input."""

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pilothouse.clients.log_files import BLOCK_BYTES, Warn, clean_lines, text_blocks
from pilothouse.clients.storage import is_bucket, open_storage
from pilothouse.errors import InputError
from pilothouse.logs.cloud import as_plain_log


def read_chunks(path: str | Path, warn: Warn) -> Iterator[bytes]:
    """Runs of whole lines from a file, a gs:// object, or with "-" standard input.

    Gzip is unpacked, UTF-16 becomes UTF-8, CR and CRLF become LF, colour codes are dropped, and an export from Cloud
    Logging becomes its lines. Raises InputError if nothing can be read. If only a part can, `warn` is told why.
    """
    name = "standard input" if str(path) == "-" else str(path)
    try:
        with _open(str(path)) as file:
            text = text_blocks(iter(lambda: file.read(BLOCK_BYTES), b""), name, warn)
            yield from clean_lines(as_plain_log(text, name, warn), name, warn)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def read_lines(path: str | Path, warn: Warn) -> Iterator[str]:
    for chunk in read_chunks(path, warn):
        yield from chunk.decode(errors="replace").split("\n")[:-1]


@contextlib.contextmanager
def _open(path: str) -> Iterator[IO[bytes]]:
    if path == "-":
        yield sys.stdin.buffer
    elif is_bucket(path):
        folder, _, name = path.strip().rpartition("/")
        with tempfile.TemporaryFile() as copy:
            open_storage(folder).copy(name, copy)
            copy.seek(0)
            yield copy
    else:
        with open(os.path.expanduser(path), "rb") as file:
            if stat.S_ISCHR(os.fstat(file.fileno()).st_mode) and not file.isatty() and path != os.devnull:
                raise InputError(f"{path} is a device, which has no end; give a log file, or - for standard input")
            yield file
