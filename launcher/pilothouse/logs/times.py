"""Times in log lines. A time with no zone is taken as UTC, which is what containers use."""

import re
from datetime import UTC, datetime

_FULL = r"(\d{4}-\d\d-\d\d)[T _](\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?)"
_LEADING = re.compile(r"(?:\[pod/\S+\] )?\[?" + _FULL)
_ANYWHERE = re.compile(_FULL)
_YEARLESS = re.compile(r"\b[IWEF](\d\d?)(\d\d) (\d\d:\d\d:\d\d(?:\.\d{1,9})?)")  # torch's own loggers
_REACH = 200


def leading_time(line: str) -> float | None:
    """The time that a log collector put before the line."""
    match = _LEADING.match(line)
    return _parse(match[1], match[2]) if match else None


def without_time(line: str) -> str:
    match = _LEADING.match(line)
    return line[match.end() :].removeprefix("]") if match else line


def any_time(line: str, year: int) -> float | None:
    """The first time near the start of the line, whoever wrote it."""
    if match := _ANYWHERE.search(line, 0, _REACH):
        return _parse(match[1], match[2])
    match = _YEARLESS.search(line, 0, _REACH)
    return _parse(f"{year:04}-{match[1]:0>2}-{match[2]}", match[3]) if match else None


def _parse(date: str, time: str) -> float | None:
    try:
        moment = datetime.fromisoformat(f"{date}T{time}")
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
