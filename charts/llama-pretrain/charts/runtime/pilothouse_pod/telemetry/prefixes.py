"""Finds the prefix that a launcher or a log collector puts before each line, such as a time, a host or a task.

The prefix is learnt from the log. Python, torch, NCCL and Megatron begin some lines with known words, so whatever comes
before those words is a prefix. Other lines that begin in the same way, apart from their numbers, have it too.
"""

import functools
import re

MAX_PATTERNS = 16
REACH = 320  # the longest prefix
_SURE_START = re.compile(
    r'  File "[^"]{1,300}", line \d|Traceback \(most recent call last\):|\[rank\d+\]:(?: |\[[IWEF]\d|$)|\[pilothouse\] '
    r"|terminate called |  what\(\): |Fatal Python error: |\[?\b[IWEF]\d{3,4} \d\d:\d\d:"
    r"|(?<![\w.-])[A-Za-z][\w.-]*:\d+:\d+ \[\d"
    r"| (?:\[[\d: .-]{19,26}\] )?iteration +\d+/ *\d+ \||  (?:rank|exitcode) +: -?\d+ \("
)
# These usually begin a message too, but a line may also quote them.
_LIKELY_START = re.compile(
    r"(?<![\w./-])(?:[\w.]*(?:Error|Exception)(?:: |:?$)|[\w./-]+: (?:error: |invalid configuration: |line \d+: )"
    r"|\S*python[\d.]*: |(?:ERROR|FATAL|CRITICAL)\b|Last error:|Killed$|Could not (?:override|append))"
)
_TIME = r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?\]?"
_LEADING_TIME = re.compile(_TIME + r"[ \t]")
_CLOCK = re.compile(r"\d\d:\d\d:\d\d[\d.,]*|\d+\.\d+(?=\])")
# Words with a number in them, and brackets: text made only of these is a prefix, not a sentence.
_LABELS = re.compile(r"(?:\[[^][]*\]|\([^()]*\)|[\s:|>]|(?<![\w.+-])(?=[\w.+-]*\d)[\w.+-]+(?![\w.+-]))*")
_LEVEL = re.compile(r"(?i)warn|error|exception|fail|fatal|critical|debug|\[NeMo [WE]|info:")


class Prefixes:
    def __init__(self) -> None:
        self._patterns: dict[re.Pattern[str], None] = {}  # the newest last

    def length(self, line: str, before: str = "") -> int:
        """The length of the line's prefix. `before` is the line above it."""
        matches = (pattern.match(line) for pattern in self._patterns)
        known = max((match.end() for match in matches if match), default=0)
        sure = _SURE_START.search(line, 0, 2 * REACH)
        if sure:
            head = line[: sure.start()]
            # A logger puts its level before a message's first line only, and never before a stack frame.
            if '  File "' in line[sure.start() :] or not _LEVEL.search(head):
                return self._learn(head)
        if not known:
            time = _LEADING_TIME.match(line)
            known = time.end() if time else 0
        likely = _LIKELY_START.search(line, known, REACH)
        if likely and _is_prefix(line[: likely.start()], known, before if before != line else ""):
            return self._learn(line[: likely.start()])
        return known + _indent_of_quoted_error(line, known)

    def _learn(self, prefix: str) -> int:
        if prefix.strip() and len(prefix) <= REACH:
            pattern = _pattern_for(prefix)
            self._patterns.pop(pattern, None)
            self._patterns[pattern] = None
            if len(self._patterns) > MAX_PATTERNS:
                del self._patterns[next(iter(self._patterns))]
        return len(prefix)


def process_of(prefix: str) -> str:
    """The prefix without its time, which is then the same on all the lines of one process."""
    return _CLOCK.sub("", prefix).strip()


def _is_prefix(head: str, known: int, line_above: str) -> bool:
    """Whether the text before a likely start of a message is a prefix, given that its first `known` characters are."""
    rest = head[known:]
    if not rest.strip() or _LEVEL.search(rest):
        return False
    if _LABELS.fullmatch(rest):
        return True
    return bool(re.search(r"[\d\])>|]", rest) and _pattern_for(head).match(line_above))


def _indent_of_quoted_error(line: str, start: int) -> int:
    """torchrun's summary indents a whole traceback, as do people who paste one."""
    rest = line[start:]
    return len(rest) - len(rest.lstrip()) if _LIKELY_START.match(rest.lstrip()) else 0


def _pattern_for(prefix: str) -> "re.Pattern[str]":
    """Matches the prefix with any other words in place of those that have a digit."""
    return _compiled(re.sub(r" *(?<![\w.-])(?=[\w.-]*\d)[\w.-]+", "\0", prefix.replace("\0", " ")))


@functools.lru_cache(maxsize=256)
def _compiled(outline: str) -> "re.Pattern[str]":
    return re.compile(r" *(?=[\w.-]*\d)[\w.-]+(?![\w.-])".join(map(re.escape, outline.split("\0"))))
