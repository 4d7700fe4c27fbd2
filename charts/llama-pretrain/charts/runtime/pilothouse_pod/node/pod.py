"""This pod: its place in the run and its folders, as the chart's variables give them."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pilothouse_pod.checkpoints import adapter_base, data_position, store
from pilothouse_pod.checkpoints.attempts import Progress
from pilothouse_pod.checkpoints.store import CheckpointStore
from pilothouse_pod.engines.command import PodFacts
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import LAST_PAUSE, Failure
from pilothouse_pod.records.checkpoint_records import Ledger
from pilothouse_pod.records.corpus import Corpus
from pilothouse_pod.records.curve_points import Experiment
from pilothouse_pod.records.prepared import Prepared
from pilothouse_pod.spec.allocation import Allocation
from pilothouse_pod.spec.engines import starts_from_script
from pilothouse_pod.spec.plugin import PLUGIN_FILE
from pilothouse_pod.spec.run import Run, Stage, read_run


@dataclass(frozen=True, kw_only=True)
class Past:
    """What the checkpoint folder said when the supervisor started."""

    began: bool = False  # the run has a checkpoint
    kept: dict[str, str] = field(default_factory=dict)  # the values that it began with, where a new run's would differ
    progress: Progress | None = None  # None if the folder could not be read
    failure: Failure | None = None  # and why not
    hung: bool = False
    allocation: Allocation | None = None  # that is in force: the mounted one, unless the run has refused that
    tries_plugin: bool = False  # that allocation has a new plugin, and is accepted only once it has trained


@dataclass(frozen=True, kw_only=True)
class Pod:
    run: Run
    stage: Stage
    index: int
    name: str
    node: str
    uid: str
    job_uid: str
    jobset_uid: str  # of the training's JobSet, in every stage
    restart_attempt: int
    last_pause: float = 0.0
    runtime: Path
    scratch: Path
    run_folder: str = PodFacts.model
    past: Past = field(default_factory=Past)
    started_at: float = field(default_factory=time.time, compare=False)  # this process

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> "Pod":
        run = read_run(env["PILOTHOUSE_RUN_FILE"])
        runtime, last_pause = Path(env["PILOTHOUSE_RUNTIME"]), 0.0
        with contextlib.suppress(OSError, ValueError):
            last_pause = float((runtime.parent / LAST_PAUSE).read_text())
        beside = Stage(name=env["PILOTHOUSE_STAGE"], nodes=1, gpus_per_node=0)  # the evaluation is in no chain
        return cls(
            run=run,
            stage=next((stage for stage in run.stages if stage.name == beside.name), beside),
            index=int(env.get("JOB_COMPLETION_INDEX") or 0),
            name=env.get("PILOTHOUSE_POD_NAME", ""),
            node=env.get("NODE_NAME", ""),
            uid=env.get("PILOTHOUSE_POD_UID") or os.urandom(4).hex(),
            job_uid=env.get("PILOTHOUSE_JOB_UID") or "unknown",
            jobset_uid=env.get("JOB_UUID", ""),
            restart_attempt=int(env.get("PILOTHOUSE_RESTART_ATTEMPT") or 0),
            last_pause=last_pause,
            runtime=runtime,
            scratch=Path(env["PILOTHOUSE_SCRATCH_DIR"]),
            run_folder=os.path.dirname(env["PILOTHOUSE_ALLOCATION_FILE"]),
        )

    @property
    def output(self) -> Path:
        return self.scratch / "output"

    @property
    def rank_pids(self) -> Path:
        """Each rank leaves an empty file here, named for its process."""
        return self.scratch / "ranks"

    @property
    def corpora_file(self) -> Path:
        """The sizes of the run's data files, which the supervisor reads once for all its ranks."""
        return self.scratch / "corpora.json"

    @property
    def prepared_file(self) -> Path:
        """The same for what the data stage made."""
        return self.scratch / "prepared.json"

    @property
    def joined_file(self) -> Path:
        """On pod 0, a line for each other pod that has joined, with its node. It is for forked children."""
        return self.scratch / "joined"

    @property
    def journal(self) -> Path:
        return self.scratch / "journal"

    @property
    def plugin(self) -> Path:
        """A copy of the one in force, as the mounts may change under a running pod."""
        return self.scratch / PLUGIN_FILE

    def nodes(self) -> list[str]:
        """Of this pod and those."""
        return [self.node, *(self.joined_file.read_text().splitlines() if self.joined_file.exists() else ())]

    @property
    def is_last(self) -> bool:
        return self.index == self.stage.nodes - 1

    def facts(self, *, look_for_checkpoint: bool = True) -> PodFacts:
        run, bootstraps = self.run, False
        if starts_from_script(run):
            from pilothouse_pod.engines.bridge.command import bootstrap_script

            bootstraps = os.path.exists(bootstrap_script(run))
        folder, other = run.checkpoint.folder, run.checkpoint.load_from
        resumes = not other or bool(folder and look_for_checkpoint and store.has_checkpoint(Path(folder)))
        # What is taken from it was written before any rank started, so all ranks find the same.
        ledger = (
            CheckpointStore(Path(folder)).ledger().seen_by(self.jobset_uid)
            if folder and look_for_checkpoint
            else Ledger()
        )
        sizes = json.loads(self.corpora_file.read_bytes()) if self.corpora_file.exists() else {}
        made = json.loads(self.prepared_file.read_bytes()) if self.prepared_file.exists() else None
        return PodFacts(
            model=self.run_folder,
            prepared=made and jsonform.load(Prepared, made),
            runtime=str(self.runtime),
            output=str(self.output),
            bridge_bootstraps=bootstraps,
            resumes=resumes,
            order=data_position.order_of(run) if look_for_checkpoint else "",
            corpora={prefix: Corpus(**size) for prefix, size in sizes.items()},
            base=adapter_base.base_of(run, ledger),
            skipped=ledger.skipped,
            blocking=ledger.blocking,
            scoring_fails=ledger.scoring_fails,
            validation_fails=ledger.scoring_fails or ledger.cut_validations >= 2,
            narrow_rows_fail=ledger.narrow_rows_fail,
            release=self.jobset_uid,
            journal=str(self.journal),
            plugin=str(self.plugin),
            profile_delay=ledger.profile_delay,
            # Without checkpoints, each release is a run of its own.
            experiment=ledger.experiment if ledger.experiment.id else Experiment(id=self.jobset_uid[-12:]),
        )
