"""What happened in a run, whichever kind of source it was read from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from pilothouse.logs.outcomes import FAILED as FAILED
from pilothouse.logs.outcomes import INTERRUPTED as INTERRUPTED
from pilothouse.logs.outcomes import LOST as LOST
from pilothouse.logs.outcomes import RUNNING as RUNNING
from pilothouse.logs.outcomes import SUCCEEDED as SUCCEEDED
from pilothouse.logs.outcomes import Ending as Ending
from pilothouse.report.parent import Parent
from pilothouse.report.scores import Evaluations
from pilothouse.report.trace import Steps
from pilothouse.status.diagnosis.node_swaps import Swap
from pilothouse_pod.probe.node_verdicts import Judgement
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.records.contamination import Contamination
from pilothouse_pod.records.data_order import DataOrder
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.records.set_loss import SetLoss
from pilothouse_pod.spec.flat_settings import speed_settings
from pilothouse_pod.spec.run import WEIGHTS, Run


@dataclass(frozen=True, kw_only=True)
class PodHistory:
    index: int
    name: str
    node: str
    outcome: str  # empty without an exit.json


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One start of all the training pods. A plain log has no clock, so its times are 0."""

    ending: Ending
    steps: Steps
    run: Run | None = None
    started_at: float = 0.0
    ended_at: float = 0.0  # or the last sign of life
    resumed_from: int = 0
    batch: int | None = None  # the global batch size, as logged
    batch_since: int = 0  # the first step with that size, if it changed
    saves: tuple[tuple[float, float], ...] = ()
    saved: frozenset[int] = frozenset()
    validation_loss: dict[int, float] = field(default_factory=dict)  # by step
    preference_accuracy: dict[int, float] = field(default_factory=dict)  # at the same steps, in DPO
    set_losses: tuple[SetLoss, ...] = ()
    incidents: tuple[Incident, ...] = ()
    profiled: frozenset[int] = frozenset()  # the run's own steps that a profile slowed, which count as untimed
    pods: tuple[PodHistory, ...] = ()  # read only on request, and not for every attempt of a large run
    nodes: tuple[str, ...] = ()  # as pod 0 listed them
    env: dict[str, str] = field(default_factory=dict)  # the variables that the user set
    request: str = ""  # what a user asked for before the next attempt, such as a pause
    held_gpus: bool = True  # from its end until the next attempt began

    @property
    def stopped_for(self) -> str:
        """The request, if it ended this attempt."""
        return self.request if self.ending.outcome == INTERRUPTED else ""

    @property
    def redoes_from(self) -> float:
        """The first step of earlier attempts that this one replaces, or skips."""
        first = self.steps.numbers[0] if self.steps else math.inf
        return min(first, self.resumed_from + 1) if self.steps and self.resumed_from else first


@dataclass(frozen=True, kw_only=True)
class StageHistory:
    """A stage before or after training."""

    name: str
    outcome: str  # as an attempt's, or "skipped", "turned off" or "not started"
    seconds: float | None = None
    failure: Failure | None = None
    results: tuple[str, ...] = ()  # what it made, as its log says


@dataclass(frozen=True, kw_only=True)
class History:
    location: str
    run: Run | None
    status: str
    parent: Parent | None = None
    step_offset: int = 0  # what has been added to a phase's steps, to put them on its programme's curve
    plain: bool = False  # read from plain logs, and not from a run folder
    failure: Failure | None = None
    attempts: tuple[Attempt, ...] = ()
    stages: tuple[StageHistory, ...] = ()
    stage_gpu_s: float = 0.0  # the GPU-seconds of the stages that do not train
    swaps: tuple[Swap, ...] = ()
    total_steps: int | None = None
    sequence_length: int | None = None  # these two as a plain log states them
    gpus: int | None = None
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    silent_s: float | None = None  # set if a running run has written nothing for long
    env: dict[str, str] = field(default_factory=dict)  # the variables that the user set
    versions: dict[str, str] = field(default_factory=dict)
    probe: Judgement | None = None  # the result of the probe before the newest attempt
    warnings: tuple[str, ...] = ()
    data_order: DataOrder | None = None  # if it reads a stream
    contamination: tuple[Contamination, ...] = ()
    evaluations: Evaluations = Evaluations()  # with the run's own steps

    @property
    def origin_step(self) -> int:
        """The parent's step, from which its own are counted on. 0 if they start at 1."""
        return (self.parent.step or 0) if self.parent and self.parent.inherited != WEIGHTS else 0


def by_settings(attempts: Sequence[Attempt]) -> list[list[int]]:
    """The attempts' indices, grouped by the settings that affect speed. The group used most recently comes last."""
    groups: dict[str, list[int]] = {}
    run, key = None, ""
    for index, attempt in enumerate(attempts):
        if attempt.run and attempt.run is not run:  # a plain log's attempts, which may be many, all share one
            run = attempt.run
            key = str(speed_settings(run))
        groups[key] = groups.pop(key, [])  # which moves it to the end
        groups[key].append(index)
    return list(groups.values())
