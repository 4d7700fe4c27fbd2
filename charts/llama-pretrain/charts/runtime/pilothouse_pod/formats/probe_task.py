"""What pod 0 asks of a node in one round of the probe. The answer is a `survey.Trial`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Task:
    test: str
    label: str  # differs between rounds
    nodes: tuple[str, ...] = ()  # none: this node sits the round out
    place: int = 0  # this node's among them
    host: str = ""  # where the first of them listens for the ranks
    port: int = 0
    seconds: float = 0  # of a burn-in
    allowed_s: float
