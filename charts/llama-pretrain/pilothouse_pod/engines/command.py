"""What an engine takes and gives."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Site:
    """What an engine must know about the place where it runs. The defaults describe a pod, for previews."""

    runtime: str = "/workload/runtime/pilothouse_pod"
    output: str = "/workload/scratch/output"  # local to the pod; the supervisor copies it to the artifacts
    bridge_bootstraps: bool = False  # Megatron-Bridge v0.6.0 or later, which starts from bootstrap.py
    resumes: bool = True  # checkpoint.folder holds a checkpoint, or there is no other to load


@dataclass(frozen=True, kw_only=True)
class Command:
    argv: tuple[str, ...]  # a Python script and its arguments
    env: dict[str, str | None] = field(default_factory=dict)  # the engine's tuning; None means "must be unset"
    hub_repos: tuple[str, ...] = ()  # Hugging Face repositories whose config and tokenizer each node needs first
    hub_configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # config.json files that need no download
