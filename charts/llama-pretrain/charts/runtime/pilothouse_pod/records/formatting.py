"""Text for people that both the pod and the command write."""

import difflib
import math
import re
from collections.abc import Iterable


def did_you_mean(word: str, known: Iterable[str], most: int = 3) -> str:
    """Suggests the dotted keys that end in the same word, or else the nearest key. Empty if none is near."""
    names = list(known)
    is_common = sum(_last_word(name) == _last_word(word) for name in names) > 1
    if "[]" not in word:
        names = [name for name in names if "[]" not in name]
    close = [name for name in names if _last_word(name) == _last_word(word)]
    sections = set(word.split(".")[:-1])
    if sections and is_common:  # a word such as `name` or `folder` means nothing outside its section
        close = [name for name in close if sections & set(name.split("."))]
    if not close:  # a long shared prefix would make any two keys look alike, so the last words must be near too
        near = difflib.get_close_matches(word, names, 5, 0.75)
        close = [name for name in near if difflib.get_close_matches(_last_word(word), [_last_word(name)], cutoff=0.7)]
        close = close[:1]
    return f"did you mean {' or '.join(close[:most])}?" if close else ""


def _last_word(key: str) -> str:
    return re.sub("[-_]", "", key.rpartition(".")[2].lower())


def duration(seconds: float, *, brief: bool = False) -> str:
    """In its two largest units. `brief` writes it as kubectl writes an age."""
    if brief:
        return _brief_duration(seconds)
    for unit, unit_s, smaller, smaller_s in (("d", 86400, "h", 3600), ("h", 3600, "min", 60), ("min", 60, "s", 1)):
        if seconds >= 2 * unit_s:
            whole, rest = divmod(round(seconds / smaller_s), unit_s // smaller_s)
            return f"{whole} {unit} {rest} {smaller}"
    return "unknown" if math.isnan(seconds) else f"{seconds:.1f} s"


def _brief_duration(seconds: float) -> str:
    if seconds >= 86400:
        days, hours = divmod(int(seconds / 3600), 24)
        return f"{days}d{hours}h"
    if seconds >= 3600:
        hours, minutes = divmod(int(seconds / 60), 60)
        return f"{hours}h{minutes:02}m"
    if seconds >= 60:
        return f"{int(seconds / 60)}m"
    return f"{max(seconds, 0):.0f}s"


def counted(number: float, noun: str, plural: str = "") -> str:
    plural = plural or f"{noun}s"
    return f"{number:,.15g} {noun if number == 1 else plural}"
