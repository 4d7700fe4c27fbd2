"""Finds, in one pod's output, the failure that stopped it.

Every error in the output is a suspect. It is dropped once a training step follows it, or the pod has gone on for long
enough after it. The suspects that remain are ranked by `priority`, and then by their place in the log.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pilothouse_pod.records.artifact_format import FATAL, FAULT, PEER_FAILED, UNKNOWN, Failure
from pilothouse_pod.telemetry import signatures
from pilothouse_pod.telemetry.matching import (
    EXCEPTION,
    NOT_AN_ERROR,
    is_note,
    on_every_rank,
    shape,
    signature_by_place,
    signature_of,
    signature_within,
)
from pilothouse_pod.telemetry.prefixes import Prefixes, process_of
from pilothouse_pod.telemetry.signatures import WARNING, Signature
from pilothouse_pod.telemetry.steps import without_colour

# An uncaught error ends torchrun within seconds, so one that the pod outlives by a minute was handled. This matters on
# the pods that print no steps. A fault may instead show only when a collective times out, which can take half an hour.
OUTLIVED_S = 60
FAULT_OUTLIVED_S = 3600
MAX_LINE_BYTES = 4000
MAX_EVIDENCE_CHARS = 600
MAX_SUSPECTS = 200
MAX_TRACEBACK_LINES = 2000

UNRECOGNISED = "unrecognised"
_UNRECOGNISED_ADVICE = f"Read the log above this line. If only one node shows it, try {signatures.QUARANTINE}."
_RANK = re.compile(r"(?:\[rank\d+\]:(?=\[rank))?\[rank(\d{1,7})\]: ?")  # `torchrun --tee` may put its own first
_NAMED_RANK = re.compile(r"\b[Rr]ank (\d{1,7})\]")
_FRAME = re.compile(r'\s+File "([^"]*)", line \d+, in (\S{1,60})')
_SOURCE = re.compile(r"  (?!what\(\): |(?:rank|exitcode) +: )")  # the code under a frame
_ABORT = re.compile(r"\s*what\(\): ")
# The exception that these carry follows them.
_WRAPPER = re.compile(r"[\w.]*(?:RayTaskError|ProcessRaisedException|CheckpointException)|\w+: Caught \w+ in ")
_NCCL_RESULT = re.compile(r"\s*nccl[A-Z]\w+: ")
_UNRELATED_LINE = re.compile(r"\s*(?:Exception raised from|\[?[IWEF]\d{3,4} |[\w.]*(?:Error|Exception):)|.* NCCL INFO ")
_LAST_LINE = re.compile(r"(?:[\w<>]+\.)*[A-Z]\w*[a-z]\w*(?:: |:?$)")  # an exception of any name
_OTHER_ERROR = re.compile(
    r"(?:Fatal Python error: |terminate called |\S+: line \d+: .*(?:command not found|No such file|Permission denied)"
    r"|E: \w|(?:[Ee]rror|fatal)\b[: ]|\[NeMo E|\[?[EF]\d{3,4} \d\d:|.{0,80}?(?<![\w=])(?:FATAL|CRITICAL|ERROR)\b(?!$))"
)
# The line before a traceback that was only logged. Any other warning may just happen to precede a crash.
_HANDLED = re.compile(
    r"Exception ignored |--- Logging error|(?:Warning: |\bWARNING\b|^\[NeMo W ).*"
    r"(?i:fail|error|exception|unable|could not|cannot|ignor|falling|retry|skip|optional|:$)"
)
_TORCHRUN_WRAPPER = re.compile(r"ChildFailedError|CalledProcessError: .*torchrun")
_CLOSING = re.compile(r"Sending process (\d+) closing signal")
_SUMMARY_RANK = re.compile(r"\s+rank\s+: (\d{1,7}) \(local_rank")
_RANK_EXIT = re.compile(r"(?:\s+exitcode\s+: |.*failed \(exitcode: )(-?\d{1,3})\b.*\(pid: (\d+)\)")
_CRASH_CODES = (-4, -7, -8, -11)
_LAST_ERROR_LINES = 50  # how far above torchrun's report a rank's own error may be
_MESSAGE_LINES = 6
_MAX_FRAMES = 40
_LOWER_CASE = bytes(range(256)).lower()


@dataclass(frozen=True, kw_only=True)
class Suspect:
    failure: Failure
    line: int  # counted from 1
    certain: bool = False  # the process cannot have outlived it
    start_up: bool = False  # harmless if the ranks go on to form their process group
    weak: bool = False  # the line has a word such as ERROR, but is no exception and matches no signature
    exit_code: int = 0  # set if this is torchrun's report of a rank's end
    raised: bool = False  # the line is an exception's first
    logged: bool = False  # a logger quoted the error, so the program may have gone on


@dataclass
class _Traceback:
    """Where one rank is in printing an exception."""

    open: bool = False
    handled: bool = False
    frames: list[str] = field(default_factory=list)
    link: str = ""  # "cause", "context" or "within", if the exception being printed is chained to `raised`
    raised: Suspect | None = None
    raised_line: int = 0
    last_error: bool = False  # the previous line was NCCL's "Last error:", so the error itself comes next


class FailureScanner:
    """Reads a log as it grows. `time_of` gives a stored line's own time; `cluster` adds Kubernetes' messages."""

    def __init__(self, *, cluster: bool = False, time_of: Callable[[str], float | None] | None = None) -> None:
        self._cluster = cluster
        triggers = signatures.TRIGGERS + (signatures.CLUSTER_TRIGGERS if cluster else ())
        self._triggers = [word.encode() for word in triggers]
        self._time_of = time_of
        self._line = 0
        self._now = 0.0
        self.warnings: dict[str, Suspect] = {}
        self._prefixes = Prefixes()
        self.progressed()
        self._stepped = False

    def progressed(self) -> None:
        """A training step was seen, so nothing before it stopped training."""
        self._stepped = True
        self._side_effects: set[str] = set()  # causes that only follow from an error already seen
        self._suspects: list[Suspect] = []
        self._exits: dict[str, Suspect] = {}  # by process id
        self._closed: set[str] = set()  # processes that torchrun itself ended
        self._tracebacks: dict[int | str, _Traceback] = {}  # by rank, or else by prefix
        self._follow = 0  # how many more lines to read even if they hold no trigger
        self._summary_rank: int | None = None
        self._ending_at: float | None = None
        self._previous = b""

    def feed(self, chunk: bytes, at: float, first_line: int | None = None) -> None:
        """Take whole lines, printed at Unix time `at`. `first_line` numbers them, if they do not follow the last."""
        if first_line is not None:
            self._line = first_line - 1
        self._now = max(self._now, at)
        lines_after = self._line + chunk.count(b"\n")
        # A mistake here must not take down the supervisor, and with it a healthy run.
        with contextlib.suppress(Exception):
            self._scan(chunk, at)
        self._line = lines_after
        self._previous = _line_before(chunk, len(chunk))

    def suspects(self, now: float | None = None) -> list[Suspect]:
        """All that may have stopped the pod, the likeliest first. Pass `now` if it may have run on in silence."""
        end = self._ending_at if self._ending_at is not None else max(self._now, now or 0.0)
        printed = [suspect for suspect in self._suspects if not _outlived(suspect, end)]
        exits = [_with_last_error(ended, printed) for ended in self._exits.values() if not _explained(ended, printed)]
        # An error that was only logged, and that another followed, is not enough to end the run for good.
        last = max((each.line for each in printed + exits if each.raised or each.failure.kind == FAULT), default=0)
        printed = [_not_fatal(each) if each.logged and each.line < last else each for each in printed]
        return sorted(printed + exits, key=lambda suspect: (priority(suspect), suspect.line))

    def _scan(self, chunk: bytes, at: float) -> None:
        # Ordinary output is a few lines repeated with other numbers, so look at each of them only once.
        distinct = b"\n".join(set(chunk.translate(_LOWER_CASE, b"0123456789").split(b"\n")))
        present = [word for word in self._triggers if word in distinct]
        starts = iter(_lines_holding(chunk.lower(), present) if present else ())
        position = 0
        while position < len(chunk):
            start = position if self._follow else next((s for s in starts if s >= position), -1)
            if start < 0:
                return
            self._line += chunk.count(b"\n", position, start) + 1
            position = chunk.find(b"\n", start) + 1 or len(chunk)
            self._follow = max(self._follow - 1, 0)
            before = _line_before(chunk, start) if start else self._previous
            self._read(chunk[start : min(position, start + MAX_LINE_BYTES)], before, at)

    def _read(self, raw: bytes, before: bytes, at: float) -> None:
        above = _text(before)
        prefix, rank, message = self._split(_text(raw), above)
        if not message or message.startswith("[pilothouse] "):
            return
        if len(self._tracebacks) > MAX_SUSPECTS:
            self._tracebacks.clear()
        state = self._tracebacks.setdefault(process_of(prefix) if rank is None else rank, _Traceback())
        if "Traceback (most recent call last)" in message:
            if not state.link:
                # torch adds the rank only to exceptions that nobody caught.
                state.handled = rank is None and any(map(_HANDLED.search, (message, self._split(above)[2])))
            state.open, state.frames, self._follow = True, [], MAX_TRACEBACK_LINES
        elif frame := _FRAME.match(message):
            state.frames = [*state.frames[-_MAX_FRAMES:], f"{frame[1][-60:]}:{frame[2]}"]
            state.handled |= "WARN" in prefix
            self._follow = max(self._follow, _MESSAGE_LINES)
        elif message.startswith(("During handling of the above exception", "The above exception was the direct cause")):
            state.link = "context" if message.startswith("During") else "cause"
        elif not ((state.open or state.frames) and self._follow and _SOURCE.match(message)):
            if self._time_of:
                at = self._time_of(raw.decode(errors="replace")) or at
            self._read_torchrun(message, at)
            self._read_message(message, rank, state, at)

    def _split(self, line: str, above: str = "") -> tuple[str, int | None, str]:
        """A line's prefix, its rank if torch marked it, and its text."""
        end = self._prefixes.length(line, above)
        rank = None if line.startswith("[pilothouse] ", end) else _RANK.search(line, 0, end + 200)
        if not rank or NOT_AN_ERROR.search(line[end : rank.start()]):
            return line[:end], None, line[end:]
        return line[:end], int(rank[1]), line[max(end, rank.end()) :]

    def _read_torchrun(self, message: str, at: float) -> None:
        if match := _SUMMARY_RANK.match(message):
            self._summary_rank = int(match[1])
        elif match := _CLOSING.search(message):
            self._ending_at = self._ending_at or at
            if len(self._closed) < MAX_SUSPECTS:
                self._closed.add(match[1])
        elif match := _RANK_EXIT.match(message):
            self._ending_at = self._ending_at or at
            code, pid = int(match[1]), match[2]
            rank, self._summary_rank = self._summary_rank, None
            if earlier := self._exits.get(pid):
                self._exits[pid] = replace(earlier, failure=replace(earlier.failure, rank=rank))
            elif pid not in self._closed and len(self._exits) < MAX_SUSPECTS:
                self._exits[pid] = Suspect(failure=_rank_exit(code, message, at, rank), line=self._line, exit_code=code)

    def _read_message(self, message: str, rank: int | None, state: _Traceback, at: float) -> None:
        if state.raised and not state.open and self._read_nccl_detail(message, state):
            return
        aborted = bool(_ABORT.match(message))
        raised = aborted or bool(EXCEPTION.match(message) or (state.open and _LAST_LINE.match(message)))
        handled = raised and not aborted and (state.open or bool(state.frames)) and state.handled
        frames = state.frames
        if raised or not state.open:
            state.frames = []
        if raised:
            state.open = state.handled = False
            if not any(other.open for other in self._tracebacks.values()):
                self._follow = _MESSAGE_LINES  # the message may go on for a few lines
        if _TORCHRUN_WRAPPER.search(message) or _RANK_EXIT.match(message):
            return

        error_word = _OTHER_ERROR.match(message)
        is_error = raised or bool(error_word and not NOT_AN_ERROR.search(error_word[0]))
        signature = signature_of(message, self._cluster)
        if signature and signature.kind in (FATAL, FAULT) and not raised and is_note(message, signature):
            return
        quoted = False
        if not signature and (is_error or "NCCL WARN" in message):
            signature = signature_within(message, raised)
            quoted = signature is not None
        if raised and not signature and not self._stepped:
            signature = signature_by_place(message, frames)
        if not (signature or is_error):
            return
        # A rank that has printed why it ends may still abort on its way out.
        if handled or (aborted and not signature and not all(each.weak for each in self._suspects)):
            signature, raised, state.link = None, False, ""

        uncaught = raised and rank is not None
        if rank is not None:  # torch marks lines with the rank only once the process group exists
            self._suspects = [suspect for suspect in self._suspects if suspect.certain or not suspect.start_up]
        else:
            named = _NAMED_RANK.search(message)
            rank = int(named[1]) if named else None
        suspect = Suspect(
            failure=failure_of(signature, message, at, rank),
            line=self._line,
            certain=uncaught or bool(signature and signature.final and signature.matches(message)),
            start_up=bool(signature and signature.start_up),
            weak=not (signature or raised),
            raised=raised,
            logged=bool(signature and not raised and quoted),
        )
        if suspect.failure.kind == WARNING:
            self.warnings.setdefault(suspect.failure.cause, suspect)
            return
        if suspect.failure.cause in self._side_effects:
            return
        if not raised or self._best_of_chain(suspect, state, message):
            if signature:
                self._side_effects.add(signature.side_effect)
            self._add(suspect)

    def _best_of_chain(self, new: Suspect, state: _Traceback, message: str) -> bool:
        """Whether an exception explains more than those chained before it. If so, it replaces them."""
        link = state.link
        state.link = "within" if _WRAPPER.match(message) else ""
        state.raised_line, state.last_error = self._line, False
        if link and state.raised:
            if not _supersedes(new, state.raised, link):
                return False
            self._suspects = [other for other in self._suspects if other is not state.raised]
        state.raised = new
        return True

    def _read_nccl_detail(self, message: str, state: _Traceback) -> bool:
        """NCCL's error goes on below the exception's first line, and says more there. True if this is such a line."""
        is_last_error = state.last_error
        state.last_error = message.strip() == "Last error:"
        raised = state.raised
        if not raised or self._line - state.raised_line > _LAST_ERROR_LINES:
            return False
        if not (is_last_error or state.last_error or _NCCL_RESULT.match(message)):
            return False
        self._follow = max(self._follow, _MESSAGE_LINES)
        if is_last_error:
            if _UNRELATED_LINE.match(message):  # NCCL had no last error to print
                return False
            signature = signature_of(message.strip(), self._cluster)
        else:
            signature = signature_of(message, self._cluster)
            if not signature:
                return True
        failure = failure_of(signature, message, raised.failure.at, raised.failure.rank)
        if raised.failure.kind == UNKNOWN or (raised.failure.kind == PEER_FAILED and failure.kind in (FATAL, FAULT)):
            state.raised = replace(raised, failure=failure, line=self._line, raised=False)
            self._suspects = [other for other in self._suspects if other is not raised]
            self._add(state.raised)
        return True

    def _add(self, new: Suspect) -> None:
        if self._ending_at is None:
            self._suspects = [suspect for suspect in self._suspects if not _outlived(suspect, new.failure.at)]
        alike = [s for s in self._suspects if (s.failure.cause, s.weak) == (new.failure.cause, new.weak)]
        same_rank = [suspect for suspect in alike if suspect.failure.rank == new.failure.rank]
        # Keep the first, which is the one to quote, and the newest, in case the pod outlives the first.
        if len(same_rank) > 1 or len(alike) >= MAX_SUSPECTS:
            newest = (same_rank[1:] or alike)[-1]
            self._suspects = [suspect for suspect in self._suspects if suspect is not newest]
        self._suspects.append(new)


def priority(suspect: Suspect) -> int:
    """Lower is likelier to be the cause: recognised, unrecognised, caused by a peer's failure, and last a weak one."""
    if suspect.weak:
        return 3
    return {UNKNOWN: 1, PEER_FAILED: 2}.get(suspect.failure.kind, 0)


def raised_by_all(suspects: Sequence[Suspect], ranks: int) -> Failure | None:
    """For a log that has no step: a fatal failure, if that many ranks raised one error and none raised another."""
    raised = [each.failure for each in suspects if each.raised and each.failure.cause != "terminated"]
    alike = len({shape(failure.evidence) for failure in raised}) == 1
    # Before the ranks have met, torch does not mark their lines.
    count = len({failure.rank for failure in raised} - {None}) or len(raised)
    return on_every_rank(suspects[0].failure) if alike and count >= ranks and suspects[0].raised else None


def failure_of(signature: Signature | None, evidence: str, at: float = 0.0, rank: int | None = None) -> Failure:
    """The failure that a signature describes, or with None an unrecognised one."""
    if signature:
        cause, kind, summary, advice = signature.cause, signature.kind, signature.summary, signature.advice
    else:
        cause, kind = UNRECOGNISED, UNKNOWN
        summary, advice = "An unrecognised error stopped the run.", _UNRECOGNISED_ADVICE
    quoted = evidence.strip()[:MAX_EVIDENCE_CHARS]
    if signature is signatures.PLUGIN_ERROR and "] " in quoted:  # `status` and alerts show only the summary
        summary = f"The plugin failed at {quoted.partition('] ')[2].rstrip('.')}."
    return Failure(cause=cause, kind=kind, summary=summary, evidence=quoted, advice=advice, at=at, rank=rank)


def located(failure: Failure, pod: str, node: str) -> Failure:
    """The failure with its pod and node filled in. One that names a node already, as the probe's does, keeps it."""
    if failure.node:
        pod, node = failure.pod, failure.node
    return replace(failure, pod=pod, node=node, advice=failure.advice.replace("{node}", node or "NODE"))


def _not_fatal(suspect: Suspect) -> Suspect:
    if suspect.failure.kind != FATAL:
        return suspect
    return replace(suspect, failure=replace(suspect.failure, kind=UNKNOWN))


def _rank_exit(code: int, message: str, at: float, rank: int | None) -> Failure:
    if code == -9:
        return failure_of(signatures.KILLED, message, at, rank)
    if code in _CRASH_CODES:
        return failure_of(signatures.CRASHED, message, at, rank)
    if code in (-15, -2, 143):
        return failure_of(signatures.named("terminated"), message, at, rank)
    ending = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
    return replace(failure_of(None, message, at, rank), summary=f"A rank {ending}, for an unrecognised reason.")


def _explained(report: Suspect, printed: Sequence[Suspect]) -> bool:
    """Whether the rank whose exit torchrun reports had printed why it ends."""
    rank = report.failure.rank
    # Ranks often abort or crash on their way out, but never send themselves SIGKILL.
    if report.exit_code == -9:
        return False
    if report.exit_code in _CRASH_CODES:
        return any(each.certain and each.failure.rank == rank for each in printed)
    errors = [each.failure for each in printed if not each.weak]
    reasons = [failure for failure in errors if failure.cause not in ("terminated", "dns_not_resolved")]
    return any(rank is None or failure.rank in (rank, None) for failure in reasons)


def _with_last_error(report: Suspect, printed: Sequence[Suspect]) -> Suspect:
    """A rank that exits without a traceback has often logged an error just before. That is the better evidence."""
    errors = [suspect for suspect in printed if suspect.weak and 0 < report.line - suspect.line <= _LAST_ERROR_LINES]
    if not errors or report.failure.kind != UNKNOWN:
        return report
    last = errors[-1]
    return replace(report, line=last.line, failure=replace(report.failure, evidence=last.failure.evidence))


def _outlived(suspect: Suspect, now: float) -> bool:
    limit = OUTLIVED_S if suspect.failure.kind in (FATAL, UNKNOWN) else FAULT_OUTLIVED_S
    return not suspect.certain and suspect.failure.at > 0 and now - suspect.failure.at > limit


def _supersedes(new: Suspect, earlier: Suspect, link: str) -> bool:
    """Of two chained exceptions, whether the later one explains more."""
    if earlier.start_up and link == "context":  # an import that had a fallback
        return True
    if earlier.failure.kind == UNKNOWN:
        return new.failure.kind != PEER_FAILED or link != "context"
    if earlier.failure.kind == FATAL:  # a fault while it was being handled might not come again
        return new.failure.kind == FAULT and link == "context"
    return earlier.failure.kind == PEER_FAILED and priority(new) == 0


def _text(raw: bytes) -> str:
    # A progress bar leaves its last state before a carriage return.
    return without_colour(raw).decode(errors="replace").rstrip().rpartition("\r")[2]


def _line_before(chunk: bytes, start: int) -> bytes:
    floor = max(start - MAX_LINE_BYTES, 0)
    return chunk[max(chunk.rfind(b"\n", floor, max(start - 1, 0)) + 1, floor) : start]


def _lines_holding(text: bytes, words: Sequence[bytes]) -> list[int]:
    """Where the lines that hold any of the words start. bytes.find is many times faster than a regular expression."""
    starts = set()
    for word in words:
        found = text.find(word)
        while found >= 0:
            starts.add(text.rfind(b"\n", 0, found) + 1)
            end = text.find(b"\n", found)
            found = text.find(word, end) if end >= 0 else -1
    return sorted(starts)
