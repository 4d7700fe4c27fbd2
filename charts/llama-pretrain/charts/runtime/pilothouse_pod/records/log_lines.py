"""Lines that pods print and programs read back. Each has fixed fields; the text around them is for people.

They are stored in logs, so every earlier form must still read. The last lines of a log are in termination.py.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from pilothouse_pod.records.artifact_format import timestamp

# Kinds of incident.
LOSS_SPIKE, ROLLBACK, HARDWARE_SUSPECT, DAMAGE = "loss_spike", "rollback", "hardware_suspect", "checkpoint_damaged"
STALL, SLOWDOWN, STRAGGLER, SLOW_NODE = "stall", "slowdown", "straggler", "slow_node"
LOSS_AFTER_CHECKPOINT, STEP_SKIPPED = "loss_after_checkpoint", "step_skipped"
REJECTED, DOUBT, RESUME_TEST = "checkpoint_rejected", "checkpoint_doubtful", "resume_test"
CHANGE, CHANGE_REFUSED = "change", "change_refused"  # of the values, by `helm upgrade`

# What the ranks print as they leave. The first four are signatures, and a text follows them.
LOSS_MISMATCH = "pilothouse: loss mismatch: "
BACKGROUND_MISMATCH = "pilothouse: loss mismatch after a background save: "
SCORING_FAILED = "pilothouse: scoring failed: "
PLUGIN_FAILED = "pilothouse: the plugin failed: "
TESTING_A_RESUME = "[pilothouse] leaving to test a resume"
SKIPPING = "[pilothouse] passing over the batch of step "  # a sign of life, as no step is printed meanwhile
SCORING_PAIRS = "[pilothouse] pairs that the reference model has scored: "  # likewise
VALIDATING = "[pilothouse] tokens left in this validation: "  # likewise
PLUGIN_FIGURES = " plugin |"  # on a step's line. Whatever the names after it, they are not the trainer's fields
HOLDING = "holding against pruning: "  # before the path of another run's checkpoint

MADE = re.compile(r"pilothouse: result: (.*)")  # what `say_made` prints
EARLIER_FAILURES = (
    "earlier in this run, these nodes failed first: "  # before a list of `BlamedAttempt`s; no program reads it
)
# The supervisor's first and last lines, as `start_line` and `exit_line` write them.
STARTED = re.compile(r"pod \d+ of \d+ in stage (\w+), on node (\S+)")
EXITING = re.compile(r"exiting with code (\d{1,3})$")

_PROFILING = re.compile(rb"\[pilothouse\] profiling \[first=(\d{1,12}) last=(\d{1,12})\]")
_INCIDENT = re.compile(rb"\[pilothouse\] warning: ([a-z_]{1,40}) at step (\d{1,12}): ([^\n]{0,2000})")
_BLAMED_ATTEMPT = re.compile(r"\[restart=(\d{1,9}) node=([\w.-]+) cause=(\w+) at=(\S+)Z lasted_s=(\d{1,9})\]")
_BLAMED_ATTEMPT_OF_FIRST_RELEASE = re.compile(
    r"restart (\d{1,9}) failed first on node ([\w.-]+) \((\w+)\) at (\S+)Z after (\d{1,9}) s"
)


class Incident(NamedTuple):
    """Something that happened during training, and did not end the attempt by itself."""

    kind: str
    step: int
    text: str

    def __str__(self) -> str:
        return f"warning: {self.kind} at step {self.step}: {self.text}"


def incidents_in(chunk: bytes) -> Iterator[Incident]:
    for kind, step, text in _INCIDENT.findall(chunk) if b"] warning: " in chunk else ():
        yield Incident(kind.decode(), int(step), text.decode(errors="replace"))


class BlamedAttempt(NamedTuple):
    """An attempt that failed first on one node. Pod 0 keeps these in the checkpoint folder, and prints them."""

    restart: int
    node: str
    cause: str
    at: float  # Unix time
    lasted_s: float

    def __str__(self) -> str:
        when = f"at={timestamp(self.at)} lasted_s={max(self.lasted_s, 0):.0f}"
        return f"[restart={self.restart} node={self.node} cause={self.cause} {when}]"


def blamed_attempts(text: str) -> Iterator[BlamedAttempt]:
    """The blamed attempts that the text lists, oldest first."""
    found = _BLAMED_ATTEMPT_OF_FIRST_RELEASE.findall(text) + _BLAMED_ATTEMPT.findall(text)
    for restart, node, cause, at, lasted_s in found:
        try:
            unix_time = datetime.fromisoformat(f"{at}+00:00").timestamp()
        except ValueError:
            continue
        yield BlamedAttempt(int(restart), node, cause, unix_time, int(lasted_s))


def profiling_line(first: int, last: int) -> str:
    """A rank prints it before those steps, and pod 0 repeats it for a rank of another pod."""
    return f"profiling [first={first} last={last}]"


def profiled_in(chunk: bytes) -> list[tuple[int, int]]:
    return [(int(first), int(last)) for first, last in _PROFILING.findall(chunk)]


def start_line(index: int, pods: int, stage: str, node: str) -> str:
    return f"pod {index + 1} of {pods} in stage {stage}, on node {node}"


def exit_line(code: int) -> str:
    return f"exiting with code {code}"


def say(text: str) -> None:
    """Prints a line of the import, data or export stage."""
    print(f"pilothouse: {text}\n", end="", flush=True)  # in one piece, since threads call this


def say_in_rank(text: str) -> None:
    print(f"[pilothouse] {text}\n", end="", flush=True)  # in one write, as the ranks share a pipe


def say_skipped(stage: str, folder: object) -> None:
    say(f"stage {stage} is skipped: {folder} is complete")


def say_made(text: str) -> None:
    """Prints what the stage has produced, for `pilothouse report` to show."""
    say(f"result: {text}")
