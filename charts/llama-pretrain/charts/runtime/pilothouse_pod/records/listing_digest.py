"""Digests of files' paths, sizes and times, for what is too large to read. Stored data holds them."""

import hashlib
import json
import os
from collections.abc import Iterable


def listing_digest(files: Iterable[tuple[str, int, int]], *more: object) -> str:
    return hashlib.sha256(json.dumps([list(files), *more]).encode()).hexdigest()[:12]


def folder_digest(folder: str) -> str:
    """Of the files at the top of a model's folder. Empty for a Hub name."""
    if not (folder.startswith("/") and os.path.isdir(folder)):
        return ""
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    return listing_digest(
        (each.path, each.stat().st_size, each.stat().st_mtime_ns) for each in entries if each.is_file()
    )
