"""The state machine's inputs (events) and outputs (actions). Peers' messages and observations are events too."""

from dataclasses import dataclass, field

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.supervisor.messages import PeerMessage
from pilothouse_pod.supervisor.monitors.observer import Observation, OutputErrors


@dataclass(frozen=True)
class Now:
    monotonic: float
    unix: float
    connected: bool  # to any other pod


@dataclass(frozen=True)
class Tick:
    """Every earlier event has been handled, so deadlines may be checked."""


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class Checking:
    """A check before the launch has begun."""

    name: str
    allowed_s: float


@dataclass(frozen=True)
class PreflightDone:
    failure: Failure | None = None
    finished: bool = False  # nothing is left to train
    resume_point: ResumePoint = field(default_factory=ResumePoint)


@dataclass(frozen=True)
class Changed:
    """The run's values have been changed in place."""

    refusal: str = ""  # why it cannot take them
    goes_back: bool = False  # this pod started with them, so it restarts with the earlier ones


@dataclass(frozen=True)
class Displaced:
    """A later attempt holds the checkpoint folder."""

    failure: Failure


@dataclass(frozen=True)
class NotLaunched:
    error: str


@dataclass(frozen=True)
class Ranks:
    pids: frozenset[int]


@dataclass(frozen=True)
class Exited:
    """The launcher has exited. This is repeated before each tick, until the machine answers with `End`."""

    code: int
    left: int = 0  # how many of its processes still run


@dataclass(frozen=True)
class Ended:
    output_errors: OutputErrors


@dataclass(frozen=True)
class Left:
    pass


Event = (Tick | Signalled | Checking | PreflightDone | Displaced | NotLaunched | Ranks | Exited | Ended | Left) | (
    Changed | Observation | OutputErrors | PeerMessage
)


@dataclass(frozen=True)
class Log:
    text: str


@dataclass(frozen=True)
class Send:
    message: PeerMessage


@dataclass(frozen=True)
class Journal:
    entry: JournalEntry


@dataclass(frozen=True)
class Publish:
    pass


@dataclass(frozen=True)
class Launch:
    """Answered only if it fails, by `NotLaunched`."""


@dataclass(frozen=True)
class FindRanks:
    """Answered by `Ranks`."""


@dataclass(frozen=True)
class Signal:
    number: int
    pids: frozenset[int] | None = None  # None: the launcher's process group


@dataclass(frozen=True)
class CollectErrors:
    """Answered by a `OutputErrors`. Later errors come from our killing the launcher, and are not read."""


@dataclass(frozen=True)
class End:
    """Kill what is left of the launcher and read the rest of its output. Answered by `Ended`."""

    keep_stacks: bool = False
    warning_s: float = 0  # between a SIGTERM and the kill


@dataclass(frozen=True)
class Leave:
    """Log goodbye to the peers. Answered by `Left`."""


Action = Log | Send | Journal | Publish | Launch | FindRanks | Signal | CollectErrors | End | Leave
