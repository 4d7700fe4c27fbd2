"""What pod 0 hands on to the next attempt's, for messages and metrics that span a release."""

from dataclasses import dataclass, field

TALLY_FILE = "tally.json"


@dataclass(frozen=True, kw_only=True)
class Tally:
    release: str = ""  # the JobSet's UID; empty before the first attempt
    began_at: float = 0.0  # Unix time, like the others
    attempt: int = 0  # JobSet's count, which repeats after a preemption
    restarts: int = 0
    free_restarts: int = 0  # that JobSet has not counted towards its limit
    code: int | None = None  # pod 0's, once it has ended
    told: bool = False  # of the restart that follows
    nodes: tuple[str, ...] = ()  # of the last attempt that trained
    first_step: int | None = None  # the one before the release's first
    step: int | None = None
    step_at: float = 0.0
    timed_steps: int = 0
    timed_s: float = 0.0
    saved_step: int | None = None
    saved_at: float = 0.0
    sent: dict[str, list[float]] = field(default_factory=dict)  # when the last messages of each kind went out
