"""Whether a log's last lines tell of an error. Anywhere else in a log, these words would prove nothing."""

import re
from collections.abc import Container, Sequence

from pilothouse.logs.times import without_time
from pilothouse_pod.telemetry.failures import MAX_LINE_BYTES

_LAST_LINES = 4
_STACK = re.compile(r'frame #\d+: |File "[^"]*", line \d|\^\^\^|\b0x[0-9a-f]{8,}|NCCL INFO|Exception raised from')
_COMPLAINT = re.compile(
    r"(?i:(?<![\w/.=-])(?:error|failed|failure|fatal|aborted|aborting|exception|panic|crashed|died|core dumped|denied"
    r"|segmentation fault|assertion|unable to|could not)(?![\w/=-]|\.\w))|NCCL WARN|\w(?:Error|Exception)\b[:(]"
    r"|Traceback \(most recent call last\)|File \"[^\"]*\", line \d+, in "
)
_NO_COMPLAINT = re.compile(
    r"Warning\b|\bWARNING\b|(?<!=)\b(?:INFO|DEBUG)\b|\[NeMo [WI] |\b[WI]\d{3,4} \d"
    r"|(?i:^warn|\b(?:0|no|without) (?:error|fail)"
    r"|(?:error|failed|failure)s?['\"]? ?[:=.]+ *(?:0\b|false|none|null|\d*\.\d)|retry|falling back|ignor)|gai error"
)


class LastWords:
    """The last few lines that are no part of a stack, and the very last. Each comes after its number."""

    def __init__(self) -> None:
        self._lines: list[tuple[int, str]] = []

    def add(self, lines: Sequence[bytes], last_number: int) -> None:
        said: list[tuple[int, str]] = []
        for back, line in enumerate(reversed(lines)):
            if len(said) > _LAST_LINES:
                break
            text = without_time(line[:MAX_LINE_BYTES].decode(errors="replace")).strip()
            if text and (not said or not _STACK.search(text)):
                said.insert(0, (last_number - back, text))
        earlier = [each for each in self._lines if not (said and _STACK.search(each[1]))]
        self._lines = [*earlier, *said][-_LAST_LINES:]

    def complaint(self, harmless: Container[int]) -> tuple[int, str] | None:
        errors = (each for each in self._lines if _COMPLAINT.search(each[1]) and not _NO_COMPLAINT.search(each[1]))
        return next((each for each in errors if each[0] not in harmless), None)
