"""The named numbers in a trainer's line, whatever their order, spelling or unit."""

import functools
import re

# Digits are bounded, so that int() and float() cannot fail on what a pattern took.
NUMBER = rb"([-+]?(?:\d{1,20}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,2})?(?![\d.eE])|(?i:nan|inf)(?![a-z])))"
# `name: 1`, `name=1`, `"name": 1` and `name : 1 ms`
FIELD = re.compile(rb'([A-Za-z][\w ()/-]{0,60})\\?"? ?[:=]\s{0,16}' + NUMBER + rb"(?: ?(ms|s)\b(?! ?[:=]))?")
SECONDS, LOSS, BATCH, SAMPLES, RATE, NORM = "seconds", "loss", "batch", "samples", "learning rate", "grad norm"
INDEX, SKIPPED, NANS, VALIDATED = "index", "skipped", "nans", "validation loss"
_EXPONENTS = {"ms": -3, "msec": -3, "s": 0, "sec": 0, "secs": 0, "seconds": 0}
_UNIT = re.compile(rf" (?:in )?({'|'.join(_EXPONENTS)})$")
# The end of a name -> its meaning. Of two fields with one meaning, the earlier row's counts. None: not that, after all.
_NAMES = (
    (VALIDATED, r"val(?:id|idation)? loss"),
    (None, r"(?:val|valid|validation|eval|test|data|avg|average|max|min|total|ckpt) (?:step|iter\w*) tim\w+"),
    (SECONDS, r"time per (?:iteration|iter|step)|train step tim(?:e|ing)"),
    (SECONDS, r"(?:step|iter|iteration) time|time (?:iter|step)"),
    (LOSS, r"lm loss|reduced train loss"),
    (None, r"(?:balanc\w+|aux\w*|z|mtp(?: \d+)?|moe|router|indexer|kl|sop|eval|test)(?: \w+)? loss"),
    (LOSS, r"^(?:(?:train|training|total|.* -) )?loss"),
    (LOSS, r"loss"),
    (BATCH, r"global batch(?: size)?|gbs"),
    (SAMPLES, r"consumed (?:train )?samples|samples consumed"),
    (None, r"decoupled learning rate"),
    (RATE, r"learning rate|lr"),
    (NORM, r"grad(?:ient)? norm"),
    (INDEX, r"global step"),
    (SKIPPED, r"skipped(?: iterations)?"),
    (NANS, r"nan(?: iterations)?"),
)


@functools.lru_cache(maxsize=512)
def meaning_of(name: bytes) -> tuple[str, int, int] | None:
    """Its meaning, its row, and the power of ten of its unit."""
    words = " ".join(re.sub(r"[_/()]|(?<=\w)-", " ", name.decode().lower()).split())
    unit = _UNIT.search(words)
    words = words[: unit.start()] if unit else words
    for row, (meaning, pattern) in enumerate(_NAMES):
        if re.search(rf"(?:^| )(?:{pattern})$", words):
            return (meaning, row, _EXPONENTS[unit[1]] if unit else 0) if meaning else None
    return None


def fields_in(text: bytes) -> dict[str, float]:
    """By meaning, with times in seconds."""
    values: dict[str, float] = {}
    rows: dict[str, int] = {}
    for name, number, unit in FIELD.findall(text):
        if (found := meaning_of(name)) and found[1] <= rows.get(found[0], found[1]):
            meaning, rows[found[0]], exponent = found
            values[meaning] = scaled(number, _EXPONENTS[unit.decode()] if unit else exponent)
    return values


def scaled(number: bytes, exponent: int) -> float:
    """1234.5 ms is 1.2345 s, which a division would miss in the last digit."""
    if exponent and number[-1:].isdigit() and b"e" not in number.lower():
        return float(b"%be%d" % (number, exponent))
    return float(number) * 10.0**exponent
