"""The inputs and outputs of an engine, and what all trainers share: network variables, NUMA binding and nsys."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, cast

from pilothouse_pod.records.corpus import Corpus
from pilothouse_pod.records.curve_points import Experiment
from pilothouse_pod.records.prepared import Prepared
from pilothouse_pod.spec.run import Run, Span


@dataclass(frozen=True, kw_only=True)
class PodFacts:
    """What an engine must know about the place where it runs. The defaults describe a pod, for previews."""

    runtime: str = "/workload/runtime/pilothouse_pod"
    output: str = "/workload/scratch/output"  # local to the pod; the supervisor copies it to the artifacts
    model: str = "/workload/run"  # holds the config.json of training.modelConfig
    bridge_bootstraps: bool = False  # Megatron-Bridge v0.6.0 or later, which starts from bootstrap.py
    resumes: bool = True  # checkpoint.folder holds a checkpoint, or there is no other to load
    corpora: dict[str, Corpus] = field(default_factory=dict)  # the run's .bin/.idx files, by prefix
    skipped: tuple[Span, ...] = ()  # the steps whose batches a rollback skips
    blocking: bool = False  # background saves were turned off, so each save blocks training
    prepared: Prepared | None = None  # what the data stage made of the user's files
    order: str = ""  # of the data, as the checkpoints have it. Empty: as the values have it
    scoring_fails: bool = False  # attempts keep failing while they score the sequences of a checkpoint's proof
    validation_fails: bool = False  # likewise, or while they validate, which is the same forward pass
    narrow_rows_fail: bool = False  # an attempt ended while it tried validation's shorter rows
    release: str = ""  # the JobSet's UID
    journal: str = "/workload/scratch/journal"
    plugin: str = "/workload/scratch/plugin.py"
    experiment: Experiment = Experiment()
    profile_delay: int = 0  # in steps
    base: str = ""  # the import, or the one checkpoint of checkpoint.pretrained, that the run is pinned to
    exported: str = ""  # the checkpoint that the export stage reads
    averaged_with: tuple[str, ...] = ()  # the others, if it writes their mean


class Expectation(NamedTuple):
    word: str  # an override, which the trainer's final configuration should agree with
    asked_in: str  # the user's value that it stands for; empty if it is only our own choice


@dataclass(frozen=True, kw_only=True)
class ProofOptions:
    """What engines/bridge/proving.py needs to know beside the run."""

    release: str
    journal: str
    output: str
    model_overrides: str  # the user's, which may change what the weights compute
    fell_back: bool  # to blocking saves


@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    """What engines/bridge/streaming.py needs to know beside the run."""

    prepared: str  # the folder; empty for training.data.paths
    output: str


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """What engines/bridge/validating.py needs to know beside the run."""

    prepared: str
    output: str
    journal: str
    keeps_failing: bool
    narrow_rows_fail: bool


@dataclass(frozen=True, kw_only=True)
class EntryOptions:
    """What engines/bridge/entry.py does to the configuration that the script builds."""

    settings: tuple[str, ...] = ()  # overrides that the script would undo or reject
    validation_paths: tuple[str, ...] = ()
    validation: ValidationOptions | None = None  # set if the run has data of its own
    packs: str = ""  # the user's examples, which replace SQuAD
    expected: tuple[Expectation, ...] = ()
    skipped: tuple[Span, ...] = ()
    stream: StreamOptions | None = None
    separator: int | None = None  # the token that ends each document, if the data stage says
    scored_share: float = 1.0  # of the tokens in a sequence, those that carry loss
    journal: str = ""
    plugin: str = ""  # its file, if the run has one
    output: str = ""
    experiment: Experiment = Experiment()
    proof: ProofOptions | None = None  # set if the run tests its checkpoints


@dataclass(frozen=True, kw_only=True)
class Command:
    argv: tuple[str, ...]  # a Python script and its arguments
    env: dict[str, str | None] = field(default_factory=dict)  # the engine's tuning; None means "must be unset"
    hub_repos: tuple[str, ...] = ()  # Hugging Face repositories (NAME or NAME@COMMIT) whose small files each node needs
    hub_configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # config.json files that need no download
    entry: EntryOptions | None = None  # set if the script runs inside our entry


class Commands(Protocol):
    """The `command` module in an engine's folder. `overrides` are the launcher's arguments."""

    def command(self, run: Run, overrides: Sequence[str], facts: PodFacts) -> Command: ...

    def stage_argv(self, run: Run, stage: str, overrides: Sequence[str], facts: PodFacts) -> tuple[str, ...]: ...


def commands_of(run: Run) -> Commands:
    return cast(Commands, importlib.import_module(f"{__package__}.{run.engine}.command"))


TUNER = "NCCL_TUNER_CONFIG_PATH"
# For a pod with neither the NICs nor an IMEX channel. NCCL would look for both, and the node may offer it a plugin.
_NO_NETWORK = {"NCCL_NET_PLUGIN": "none", "NCCL_MNNVL_ENABLE": "0"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}


def platform_env(run: Run) -> dict[str, str]:
    interface = run.network.socket_interface
    tuner = {TUNER: run.network.tuner_config} if run.network.tuner_config else {}
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, **tuner}


def network_env(run: Run, *, trains: bool = True) -> dict[str, str]:
    """The network plugin's script may override these, but not those of `platform_env`."""
    if run.embedded:
        return {}
    return run.network.plugin.settings if trains and run.network.mode != "none" else _NO_NETWORK


def numa_binding(run: Run, local_rank: int) -> list[str]:
    if not run.platform.ranks_per_numa_node:
        return []
    node = local_rank // run.platform.ranks_per_numa_node
    return ["numactl", f"--cpunodebind={node}", f"--membind={node}"]


def profiler(run: Run, rank: int, output: str) -> list[str]:
    if not (run.profile.nsys and rank in run.profile.ranks):
        return []
    return [
        "nsys",
        "profile",
        "--sample=none",
        "--trace=nvtx,cuda",
        "--capture-range=cudaProfilerApi",
        "--capture-range-end=stop",
        "--discard-environment=true",  # or the report would hold the tokens
        "--force-overwrite=true",
        f"--output={output}/nsys-rank-{rank}",
    ]
