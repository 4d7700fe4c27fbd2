"""What pod 0 records for later attempts. This is stored data: later releases must read what an earlier one wrote.

In the checkpoint folder:

.pilothouse/run.json        a `Ledger`
.pilothouse/save-STEP.json  a `Save`, for each checkpoint that was written here
.pilothouse/accepted.json   an `Accepted` of accepted.py, which only the release that wrote it goes by
.pilothouse/lineage.json    a `Lineage` of lineage.py
.pilothouse/reading-…       a mark for each export or other run that is reading a checkpoint
.pilothouse/hold-….json     a `Hold` of holds.py, for each run that needs one for longer. pruning-STEP goes with those
.pilothouse/aside-NAME.json a `SetAside`, for each of those in set-aside/
set-aside/step-STEP-WHY/    a checkpoint that is out of use, with the reason in why-set-aside.txt

In the artifact folder, among each start's records:
tally.json                  `Counters`
"""

from dataclasses import dataclass, field, replace

from pilothouse_pod.records.curve_points import Experiment
from pilothouse_pod.spec.flat_settings import zeros_in
from pilothouse_pod.spec.run import Checkpoint, Curve, Origin, Profile, Span

FORMAT = 1
FOLDER = ".pilothouse"
LEDGER_FILE = "run.json"
COUNTERS_FILE = "tally.json"


def save_file(step: int) -> str:
    return f"save-{step}.json"


@dataclass(frozen=True)
class Reading:
    """What the trainer printed about one step."""

    step: int
    loss: float | None = None  # None: not finite
    grad_norm: float = 0.0  # 0: not known
    seconds: float = field(default=0.0, compare=False)  # 0: not known


@dataclass(frozen=True)
class Level:
    """The medians of a stretch of readings."""

    step: int  # its last
    loss: float
    grad_norm: float = 0.0
    spread: float = 0.0  # how far its higher losses lie above the median


@dataclass(frozen=True, kw_only=True)
class LossHistory:
    """What the next attempt needs, to go on watching the loss."""

    calm: tuple[Reading, ...] = ()  # the last steps without a jump
    levels: tuple[Level, ...] = ()  # of the stretches before
    normal_at: int = 0  # the last step whose loss had not risen


@dataclass(frozen=True, kw_only=True)
class Save:
    """The proof that a checkpoint is this run's. It is written when the save begins, and sealed when it ends."""

    step: int
    sizes: dict[str, int] = field(default_factory=dict)  # of its files; empty until it is sealed
    digest: str = ""  # SHA-256 of its .metadata, which differs between any two saves
    milestone: bool = False
    to_score: bool = False  # it is the first at or after a multiple of evaluation.every, or the run's last
    first: bool = False  # none came before it, so the run can go back to where it began
    history: LossHistory = LossHistory()
    regime: str = ""  # the ledger's, when it was saved
    loss_reproduced: bool = False  # a resume from it gave back the losses of its proof


@dataclass(frozen=True, kw_only=True)
class SetAside:
    """The proof that a folder of set-aside/ holds a save of this run."""

    name: str
    step: int
    at: float  # Unix time; the same for all that were set aside together
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Spike:
    """A rise of the loss from which the run has neither recovered nor gone back."""

    step: int  # its first
    level: float  # the loss before it


@dataclass(frozen=True, kw_only=True)
class Rollback:
    suspect: Span  # the steps of the spike
    skips: bool = False  # their batches are skipped, because the spike came again in a replay
    not_finite: bool = False
    node: str = ""  # on which a NaN showed first
    gives_up: bool = False  # the earlier ones did not help, so the run goes back and then stops
    done: bool = False


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """The run's own record in its checkpoint folder."""

    format: int = FORMAT
    name: str = ""
    namespace: str = ""
    owner: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    has_zeros: bool = False  # False: a rate or a warm-up that `settings` lacks may have been 0
    inputs: dict[str, str] = field(default_factory=dict)  # the base weights, and digests of what the settings only name
    origin: Origin = Origin()  # as it was when the run began
    curve: Curve | None = None  # for the runs that go on from this one
    experiment: Experiment = Experiment()  # its place in TensorBoard and W&B
    profile: Profile | None = None  # training.profile, as the last attempt had it
    profile_delay: int = 0  # steps by which it comes later, as the run passed it during an update
    regime: str = ""  # a digest of all that may rightly move the loss
    change_ids: tuple[str, ...] = ()  # each training.checkpoint.changeId that has been used
    spikes: tuple[Spike, ...] = ()
    went_back: tuple[str, ...] = ()  # each request of training.checkpoint.step that has been carried out
    skipped: tuple[Span, ...] = ()  # by rollbacks
    base: str = ""  # the checkpoint of training.checkpoint.pretrained that an adapter is trained on, by its name
    base_digest: str = ""  # as in `Save`
    imported: str = ""  # the version of the import that the run began on, as in checkpoints/import_versions.py
    release: str = ""  # the JobSet's UID. The fields below apply to that release alone
    revision: str = ""  # of its values, which `helm upgrade` may change
    kept: bool = False  # it took defaults from the record of an earlier one
    rollbacks: tuple[Rollback, ...] = ()  # those that the run has not yet left well behind
    unreadable: tuple[int, ...] = ()  # checkpoints that failed to load, since the last one that did
    cut_saves: int = 0  # attempts in a row that failed during a background save
    rejected: bool = False  # a checkpoint did not give back the losses of its proof
    cut_scorings: int = 0  # attempts in a row that ended while they scored a proof's sequences
    cut_validations: int = 0  # likewise while they validated
    narrow_rows_fail: bool = False  # an attempt ended while it tried validation's shorter rows
    step_s: float = 0.0  # the usual time of a step

    def comparable(self, stored: dict[str, str], now: dict[str, str]) -> dict[str, str]:
        """Settings that were stored with this record, with those zeros of `now` that may have been left out of them."""
        return stored if self.has_zeros or not stored else zeros_in(now) | stored

    @property
    def blocking(self) -> bool:
        """Whether training must wait for each save, because background saves keep failing, or one was wrong."""
        return self.cut_saves >= 2 or self.rejected

    @property
    def scoring_fails(self) -> bool:
        return self.cut_scorings >= 2

    def unmet_request(self, wanted: Checkpoint) -> str:
        """The request to go back to training.checkpoint.step, as `went_back` stores it. Empty if there is no new one.

        A stored request may have the steps that it skipped between the step and the rollbackId.
        """
        step, name = wanted.step, wanted.rollback_id
        is_met = any(each.split()[:1] == [str(step)] and each.endswith(name and f" {name}") for each in self.went_back)
        return f"{step} {name}".strip() if step and not is_met else ""

    def seen_by(self, release: str) -> "Ledger":
        """The ledger for that release. A new one inherits only a pending rollback and the count of failed loads."""
        if release == self.release:
            return self
        pending = tuple(replace(each, gives_up=False) for each in self.rollbacks if not each.done)
        unreadable = (-1,) * len(self.unreadable)
        afresh = replace(
            self, cut_saves=0, rejected=False, cut_scorings=0, cut_validations=0, narrow_rows_fail=False, step_s=0.0
        )
        return replace(afresh, release=release, rollbacks=pending, unreadable=unreadable)


@dataclass(frozen=True, kw_only=True)
class Counters:
    """For alerts and metrics. Each attempt adds its own to those of the attempt before."""

    release: str = ""  # the training JobSet's UID; empty before a stage's first attempt
    began_at: float = 0.0  # Unix time, like the others
    attempt: int = 0  # JobSet's count, which repeats after a preemption
    restarts: int = 0
    free_restarts: int = 0  # that JobSet has not counted towards its limit
    last_pause: float = 0.0
    paused_s: float = 0.0
    code: int | None = None  # pod 0's exit code, once it has ended
    told: bool = False  # an alert was sent about the restart that follows
    nodes: tuple[str, ...] = ()  # of the last attempt that trained
    first_step: int | None = None  # the step from which the release began
    step: int | None = None
    step_at: float = 0.0
    timed_steps: int = 0
    timed_s: float = 0.0
    saved_step: int | None = None
    saved_at: float = 0.0
    sent: dict[str, list[float]] = field(default_factory=dict)  # when the last messages of each kind went out

    def for_next_stage(self) -> "Counters":
        """Each stage's JobSet counts its own attempts, and the first is no restart."""
        return replace(self, release="", attempt=0, free_restarts=0)
