"""How far the scoring of a run on a cluster is. The controller keeps it on the ConfigMap `NAME-evaluator`."""

from dataclasses import dataclass, field

NOTE = "pilothouse/backlog"  # that annotation
OBJECTS_FILE = "objects.json"  # in that ConfigMap: the `job` that scores, the `pod` that lists, and whether it `waits`
CONFIG_MAP, JOB, POD = "{}-evaluator", "{}-evaluation", "{}-backlog"  # their names, from the run's
STAGE = "evaluate"  # as `logs --stage` and `pilothouse evaluate` know it
PORT = 6010  # on which that pod answers

DEFERRED = "deferred"  # until the training has begun or, if it has no other nodes, ended
LOOKING = "looking"  # that pod has not answered, or the cluster has refused it or the Job
IDLE = "idle"
SCORING = "scoring"  # or waiting for a node, or for another phase's job
RETRYING = "retrying"
FAILED = "failed"  # until something else falls due
DONE = "done"


@dataclass(frozen=True, kw_only=True)
class Backlog:
    state: str = DEFERRED
    due: tuple[int, ...] = ()  # steps
    step: int | None = None  # the newest that has scores
    scores: dict[str, float] = field(default_factory=dict)  # of that step, by task
    problem: str = ""  # why nothing can be looked at or started, or why a task of the newest record has no score
    held_since: float = 0.0  # when it was first seen to get nowhere
    has_alerted: bool = False  # of that, since the newest score
    revision: str = ""  # of the values in force
    final_for: str = ""  # nothing more will be scored, unless the training's JobSet or the objects differ from these
