"""What an engine takes and gives."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pilothouse_pod.formats.corpus import Corpus
from pilothouse_pod.formats.prepared import Prepared
from pilothouse_pod.formats.run import Span


@dataclass(frozen=True, kw_only=True)
class Site:
    """What an engine must know about the place where it runs. The defaults describe a pod, for previews."""

    runtime: str = "/workload/runtime/pilothouse_pod"
    output: str = "/workload/scratch/output"  # local to the pod; the supervisor copies it to the artifacts
    model: str = "/workload/run"  # holds the config.json of training.modelConfig
    bridge_bootstraps: bool = False  # Megatron-Bridge v0.6.0 or later, which starts from bootstrap.py
    resumes: bool = True  # checkpoint.folder holds a checkpoint, or there is no other to load
    corpora: dict[str, Corpus] = field(default_factory=dict)  # the run's .bin/.idx files, by prefix
    skipped: tuple[Span, ...] = ()  # by rollbacks
    blocking: bool = False  # background saves were given up
    prepared: Prepared | None = None  # what the data stage made of the user's files
    base: str = ""  # the one checkpoint of checkpoint.pretrained that an adapter is trained on
    exported: str = ""  # the checkpoint that the export stage reads


class Expectation(NamedTuple):
    word: str  # an override, which the trainer's final configuration should agree with
    asked_in: str  # the user's value that it stands for; empty if it is only our own choice


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What trainers/bridge/entry.py does to the configuration that the script builds."""

    settings: tuple[str, ...] = ()  # overrides that the script would undo or reject
    validation_paths: tuple[str, ...] = ()
    packs: str = ""  # the user's examples, which replace SQuAD
    expected: tuple[Expectation, ...] = ()
    skipped: tuple[Span, ...] = ()
    separator: int | None = None  # the token that ends each document, if the data stage says
    scored_share: float = 1.0  # of the tokens in a sequence, those that carry loss


@dataclass(frozen=True, kw_only=True)
class Command:
    argv: tuple[str, ...]  # a Python script and its arguments
    env: dict[str, str | None] = field(default_factory=dict)  # the engine's tuning; None means "must be unset"
    hub_repos: tuple[str, ...] = ()  # Hugging Face repositories (NAME or NAME@COMMIT) whose small files each node needs
    hub_configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # config.json files that need no download
    entry: Entry | None = None  # set if the script runs inside our entry
