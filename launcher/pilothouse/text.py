"""Reading a user's text file in any UTF encoding, and making text safe to print."""

import json
import os
import re
import sys
from pathlib import Path

from pilothouse.errors import InputError

MAX_FILE_BYTES = 2**20
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def at_home(path: str | Path) -> Path:
    """The path with `~` expanded. An unknown `~user` stays as it is, as in a shell; `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))


def read_text(path: str | Path, limit: int = MAX_FILE_BYTES) -> str:
    """The file's text with plain newlines and no byte-order mark. "-" is standard input."""
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with at_home(path).open("rb") as file:
                data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return decoded(data, path, limit)


def decoded(data: bytes, path: str | Path, limit: int = MAX_FILE_BYTES) -> str:
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes; shorten it, or put it on a mount")
    try:
        text = data.decode(json.detect_encoding(data))  # one of the UTF family, by its first bytes
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}, is not UTF-8 text; save the file as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path} is binary; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Replaces control characters with spaces, so that text from a log or an artifact cannot control the terminal."""
    return _CONTROL.sub(" ", text)


def short_count(count: float) -> str:
    """As training.tokens takes it: 4.45T, 400B or 512."""
    rounded = float(f"{count:.3g}")
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:g}"
