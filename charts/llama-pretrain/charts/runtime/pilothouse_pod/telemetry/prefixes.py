"""What a log puts before its lines: a time, a host, a task, an actor, or several of them. It is learnt from the log.

Python, torch, NCCL and Megatron begin some lines with known words. What stands before those is a prefix, and other
lines that begin in the same way, but for their numbers, have it too.
"""

import functools
import re

MAX_SHAPES = 16
REACH = 320  # the longest prefix
_SURE = re.compile(
    r'  File "[^"]{1,300}", line \d|Traceback \(most recent call last\):|\[rank\d+\]:(?: |\[[IWEF]\d|$)|\[pilothouse\] '
    r"|terminate called |  what\(\): |Fatal Python error: |\[?\b[IWEF]\d{3,4} \d\d:\d\d:"
    r"|(?<![\w.-])[A-Za-z][\w.-]*:\d+:\d+ \[\d"
    r"| (?:\[[\d: .-]{19,26}\] )?iteration +\d+/ *\d+ \||  (?:rank|exitcode) +: -?\d+ \("
)
# These begin a line too, unless it only quotes them.
_LIKELY = re.compile(
    r"(?<![\w./-])(?:[\w.]*(?:Error|Exception)(?:: |:?$)|[\w./-]+: (?:error: |invalid configuration: |line \d+: )"
    r"|\S*python[\d.]*: |(?:ERROR|FATAL|CRITICAL)\b|Last error:|Killed$|Could not (?:override|append))"
)
_TIME = r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?\]?"
_LEADING_TIME = re.compile(_TIME + r"[ \t]")
_CLOCK = re.compile(r"\d\d:\d\d:\d\d[\d.,]*|\d+\.\d+(?=\])")
# Words with a number in them, and brackets: nobody writes a sentence that way.
_LABELS = re.compile(r"(?:\[[^][]*\]|\([^()]*\)|[\s:|>]|(?<![\w.+-])(?=[\w.+-]*\d)[\w.+-]+(?![\w.+-]))*")
_LEVEL = re.compile(r"(?i)warn|error|exception|fail|fatal|critical|debug|\[NeMo [WE]|info:")


class Prefixes:
    def __init__(self) -> None:
        self._shapes: dict[re.Pattern[str], None] = {}  # the newest last

    def length(self, line: str, before: str = "") -> int:
        """Of the line's prefix. `before` is the line above it."""
        known = max((found.end() for shape in self._shapes if (found := shape.match(line))), default=0)
        if sure := _SURE.search(line, 0, 2 * REACH):
            head = line[: sure.start()]
            # A logger's own words stand before a message's first line only, and never before a frame.
            if '  File "' in line[sure.start() :] or not _LEVEL.search(head):
                return self._learn(head)
        if not known and (time := _LEADING_TIME.match(line)):
            known = time.end()
        if (likely := _LIKELY.search(line, known, REACH)) and not _LEVEL.search(more := line[known : likely.start()]):
            head = line[: likely.start()]
            shared = before != line and re.search(r"[\d\])>|]", more) and _shape(head).match(before)
            if more.strip() and (shared or _LABELS.fullmatch(more)):
                return self._learn(head)
        return known + _indent_of_a_paste(line, known)

    def _learn(self, prefix: str) -> int:
        if prefix.strip() and len(prefix) <= REACH:
            self._shapes.pop(shape := _shape(prefix), None)
            self._shapes[shape] = None
            if len(self._shapes) > MAX_SHAPES:
                del self._shapes[next(iter(self._shapes))]
        return len(prefix)


def speaker(prefix: str) -> str:
    """What is the same in all the lines of one process."""
    return _CLOCK.sub("", prefix).strip()


def _indent_of_a_paste(line: str, start: int) -> int:
    """torchrun's summary indents a whole traceback, as do people who paste one."""
    rest = line[start:]
    return len(rest) - len(rest.lstrip()) if _LIKELY.match(rest.lstrip()) else 0


def _shape(prefix: str) -> "re.Pattern[str]":
    return _compiled(re.sub(r" *(?<![\w.-])(?=[\w.-]*\d)[\w.-]+", "\0", prefix.replace("\0", " ")))


@functools.lru_cache(maxsize=256)
def _compiled(outline: str) -> "re.Pattern[str]":
    return re.compile(r" *(?=[\w.-]*\d)[\w.-]+(?![\w.-])".join(map(re.escape, outline.split("\0"))))
