"""Reading the JSON files of a matrix, and writing files so that an interruption never leaves half of one."""

import json
import os
from pathlib import Path
from typing import Any

from pilothouse.errors import InputError, PilothouseError
from pilothouse.files.text import read_text
from pilothouse_pod.formats.whole_file import replacing

MAX_JSON_BYTES = 16 * 2**20  # upstream's largest golden file has 3 MB


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> Any:
    """The file's value. An empty file reads as an empty object."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise InputError(f"{path} repeats the key {key!r:.40}, which would drop the first; keep one")
            found[key] = value
        return found

    try:
        return json.loads(read_text(path, limit).strip() or "{}", object_pairs_hook=unique)
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be read; check that it is the right file") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise PilothouseError(f"cannot write {path}: {error.strerror}") from error
