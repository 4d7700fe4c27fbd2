"""Lines that pods print and the command reads back: incidents, a stage's result, and nodes that attempts failed on."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from pilothouse_pod.records.artifact_format import timestamp

LOSS_SPIKE, ROLLBACK, HARDWARE_SUSPECT, DAMAGE = "loss_spike", "rollback", "hardware_suspect", "checkpoint_damaged"
STALL, SLOWDOWN, STRAGGLER, SLOW_NODE = "stall", "slowdown", "straggler", "slow_node"
_LINE = re.compile(rb"\[pilothouse\] warning: ([a-z_]{1,40}) at step (\d{1,12}): ([^\n]{0,2000})")


class Incident(NamedTuple):
    kind: str
    step: int
    text: str

    def __str__(self) -> str:
        return f"warning: {self.kind} at step {self.step}: {self.text}"


def incidents_in(chunk: bytes) -> Iterator[Incident]:
    for kind, step, text in _LINE.findall(chunk):
        yield Incident(kind.decode(), int(step), text.decode(errors="replace"))


MADE = re.compile(r"pilothouse: result: (.*)")


def say(text: str) -> None:
    print(f"pilothouse: {text}", flush=True)


def say_skipped(stage: str, folder: object) -> None:
    say(f"stage {stage} is skipped: {folder} is complete")


def say_made(text: str) -> None:
    say(f"result: {text}")


OPENING = "earlier in this run, "
_ENTRY = re.compile(r"restart (\d{1,9}) failed first on node ([\w.-]+) \((\w+)\) at (\S+)Z after (\d{1,9}) s")


class BlamedAttempt(NamedTuple):
    restart: int
    node: str
    cause: str
    at: float  # Unix time
    lasted_s: float

    def __str__(self) -> str:
        when = f"at {timestamp(self.at)} after {max(self.lasted_s, 0):.0f} s"
        return f"restart {self.restart} failed first on node {self.node} ({self.cause}) {when}"


def entries(text: str) -> Iterator[BlamedAttempt]:
    for restart, node, cause, at, lasted_s in _ENTRY.findall(text):
        with contextlib.suppress(ValueError):
            yield BlamedAttempt(
                int(restart), node, cause, datetime.fromisoformat(f"{at}+00:00").timestamp(), int(lasted_s)
            )
