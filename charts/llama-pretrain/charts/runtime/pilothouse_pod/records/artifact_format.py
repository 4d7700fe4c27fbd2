"""The artifact folder. This is stored data: later releases must read whatever an earlier one wrote.

    summary.md, summary.json          a copy of the newest summary, for people; no tool reads it
    values.yaml, launcher.sh          copies of the newest of pod 0's
    pods/STAGE-INDEX/START/           one folder per start of a pod, written by that start alone
        start.json                    a `Start`
        log-000000.txt, ...           its output, each line after a UTC time and a space
        exit.json                     an `Exit`; absent while it runs, or if it was killed outright
        summary.md, summary.json      on the pod that sees the steps
        values.yaml, launcher.sh      on pod 0: the run as a recipe, without secrets
        tally.json                    on pod 0, with a webhook or metrics: counters for the next attempt
        files/                        what the trainer left in $PILOTHOUSE_OUTPUT_DIR, and stack dumps

A log segment is replaced by a longer version of itself until the next one begins, and always ends on a whole line.
START is TIME-JOB-POD: the start time and the first characters of the Job's and the pod's UID. It lets a reader group
starts into attempts from a listing alone. JobSet's own restart count would not do, as it repeats after a preemption.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone

from pilothouse_pod.spec.run import Run

FORMAT = 1
START_FILE = "start.json"
EXIT_FILE = "exit.json"
FILES_FOLDER = "files"
LAST_PAUSE = "last-pause"  # the key, in the ConfigMap NAME-pause, from which `Start.last_pause` comes
LOG_SPOOL = "log"  # in a pod's scratch folder, until they are published
LOG_FILE = re.compile(r"log-(\d{6,})\.txt")
LINE_TIME = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z ")
_START_FOLDER = re.compile(r"pods/([a-z]+)-(\d+)/(\d{8}T\d{6}\.\d{3})Z-(\w+)-(\w+)(?:/|$)")

# Kinds of failure, in the order in which they are preferred as the cause.
FATAL = "fatal"  # a restart cannot help
FAULT = "fault"  # a recognised node, network or storage fault, or a hang
UNKNOWN = "unknown"  # an error that no signature knows
PEER_FAILED = "echo"  # the pod failed only because a peer did
KINDS = (FATAL, FAULT, UNKNOWN, PEER_FAILED)


@dataclass(frozen=True, kw_only=True)
class Failure:
    cause: str  # a short name, such as "gpu_out_of_memory"
    kind: str
    summary: str  # one sentence
    evidence: str = ""  # the log line
    advice: str = ""
    at: float = 0.0  # Unix time
    rank: int | None = None
    pod: str = ""
    node: str = ""


@dataclass(frozen=True, kw_only=True)
class Start:
    format: int = FORMAT
    pod: str
    node: str
    stage: str
    index: int
    restart_attempt: int = 0
    jobset_uid: str = ""  # differs between releases that share a folder
    last_pause: float = 0.0  # when this release was last paused before this start; Unix time
    started_at: float  # Unix time
    run: Run
    launcher: tuple[str, ...] = ()
    trainer: tuple[str, ...] = ()  # script and arguments; empty on the custom engine
    env: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    checks: dict[str, dict[str, float]] = field(default_factory=dict)  # what each check before the launch measured
    nodes: tuple[str, ...] = ()  # on pod 0: the node of each pod that has joined it, and its own
    image_id: str = ""  # on pod 0, where a keeper runs


@dataclass(frozen=True, kw_only=True)
class Exit:
    outcome: str  # succeeded, failed, or interrupted (by an eviction, a preemption, a deletion or Ctrl-C)
    code: int  # the container's
    launcher_code: int | None = None
    finished_at: float
    failure: Failure | None = None  # all pods of an attempt store the same; its `pod` may be another one
    alike: tuple[str, ...] = ()  # up to three other nodes that failed for the same cause
    will_restart: bool = False  # whether the failure policy allows another attempt, as far as the pod can tell


@dataclass(frozen=True, order=True)
class StartId:
    """What the name of a start's folder says."""

    started_at: float
    stage: str
    index: int
    job: str
    pod: str

    @property
    def folder(self) -> str:
        stamp = timestamp(self.started_at).replace("-", "").replace(":", "")
        return f"pods/{self.stage}-{self.index:04}/{stamp}-{self.job}-{self.pod}"

    @classmethod
    def of(cls, path: str) -> "StartId | None":
        """The start that a path, relative to the artifact folder, belongs to."""
        match = _START_FOLDER.match(path)
        if not match:
            return None
        at = match[3]
        try:  # strptime is too slow for a month of starts
            started = datetime.fromisoformat(f"{at[:4]}-{at[4:6]}-{at[6:11]}:{at[11:13]}:{at[13:]}+00:00")
        except ValueError:
            return None
        return cls(started.timestamp(), match[1], int(match[2]), match[4], match[5])


def attempts(starts: Iterable[StartId]) -> list[list[StartId]]:
    """Group one stage's starts, oldest attempt first. A restart brings a new Job; a preemption repeats an index."""
    groups: list[dict[int, StartId]] = []
    newest: dict[str, dict[int, StartId]] = {}
    for start in sorted(dict.fromkeys(starts)):
        if start.job not in newest or start.index in newest[start.job]:
            newest[start.job] = {}
            groups.append(newest[start.job])
        newest[start.job][start.index] = start
    return [[group[index] for index in sorted(group)] for group in groups]


def log_file(number: int) -> str:
    return f"log-{number:06}.txt"


def timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
