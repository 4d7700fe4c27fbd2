"""Words for people that the pod and the workstation both need."""

import difflib
import re
from collections.abc import Iterable


def did_you_mean(word: str, known: Iterable[str], most: int = 3) -> str:
    """A question that names the same last word elsewhere among dotted keys, or else the nearest. Empty if none is."""

    def leaf(key: str) -> str:
        return re.sub("[-_]", "", key.rpartition(".")[2].lower())

    names, sections = list(known), set(word.split(".")[:-1])
    common = sum(leaf(name) == leaf(word) for name in names) > 1
    names = [name for name in names if "[]" in word or "[]" not in name]
    close = [name for name in names if leaf(name) == leaf(word)]
    if sections and common:  # a word such as `name` or `folder` means nothing outside its section
        close = [name for name in close if sections & set(name.split("."))]
    if not close:  # a long shared prefix would make any two keys look alike, so the last words must be near too
        near = difflib.get_close_matches(word, names, 5, 0.75)
        close = [name for name in near if difflib.get_close_matches(leaf(word), [leaf(name)], cutoff=0.7)][:1]
    return f"did you mean {' or '.join(close[:most])}?" if close else ""


def duration(seconds: float, *, brief: bool = False) -> str:
    """In its two largest units. `brief` writes it as kubectl writes an age."""
    for unit, size, smaller, its_size in (("d", 86400, "h", 3600), ("h", 3600, "min", 60), ("min", 60, "s", 1)):
        if seconds >= (size if brief else 2 * size):
            whole, rest = divmod((int if brief else round)(seconds / its_size), size // its_size)
            if not brief:
                return f"{whole} {unit} {rest} {smaller}"
            return f"{whole}{unit[0]}" + {"d": f"{rest}h", "h": f"{rest:02}m"}.get(unit, "")
    return f"{max(seconds, 0):.0f}s" if brief else f"{seconds:.1f} s" if seconds < 120 else "unknown"


def counted(number: float, noun: str) -> str:
    return f"{number:,.15g} {noun}{'' if number == 1 else 's'}"
