"""What the state machine is told, and what it asks the loop to do. It also takes peers' messages and observations."""

from dataclasses import dataclass, field

from pilothouse_pod.checkpoints.journal import JournalEntry
from pilothouse_pod.checkpoints.resume_point import ResumePoint
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.supervisor.messages import PeerMessage
from pilothouse_pod.supervisor.monitors.observer import Observation, Testimony


@dataclass(frozen=True)
class Now:
    monotonic: float
    unix: float
    connected: bool  # to any other pod


@dataclass(frozen=True)
class Tick:
    """All that has happened so far has been told, so deadlines may be judged."""


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class Checking:
    name: str
    allowed_s: float


@dataclass(frozen=True)
class PreflightDone:
    failure: Failure | None = None
    finished: bool = False  # nothing is left to train
    beginning: ResumePoint = field(default_factory=ResumePoint)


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
    """Told again before each tick, until the launcher is ended."""

    code: int
    left: int = 0  # its processes that live on


@dataclass(frozen=True)
class Ended:
    testimony: Testimony


@dataclass(frozen=True)
class Left:
    pass


Event = (Tick | Signalled | Checking | PreflightDone | Displaced | NotLaunched | Ranks | Exited | Ended | Left) | (
    Observation | Testimony | PeerMessage
)


@dataclass(frozen=True)
class Say:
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
class Testify:
    """Answered by a `Testimony`. Errors that are printed later are our own doing, and are not read."""


@dataclass(frozen=True)
class End:
    """Kill what is left of the launcher and read the rest of its output. Answered by `Ended`."""

    keep_stacks: bool = False
    warning_s: float = 0  # between a SIGTERM and the kill


@dataclass(frozen=True)
class Leave:
    """Say goodbye to the peers. Answered by `Left`."""


Action = Say | Send | Journal | Publish | Launch | FindRanks | Signal | Testify | End | Leave
