"""What a pod stores about itself besides its log: start.json, the summary and exit.json."""

import contextlib
import dataclasses
import functools
import json
import os
import platform
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pilothouse_pod.artifacts.recipe import image_id, recipe_files
from pilothouse_pod.artifacts.summary import Summary
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.artifact_format import EXIT_FILE, START_FILE, Exit, Start
from pilothouse_pod.formats.redaction import Redactor
from pilothouse_pod.formats.survey import SURVEY_PAGE
from pilothouse_pod.logs.steps import Step
from pilothouse_pod.node.pod import Pod

_PACKAGES = ("torch", "megatron-bridge", "megatron-core", "nemo-toolkit", "transformer-engine", "transformers")
_IMAGE_VARIABLES = ("CUDA_VERSION", "CUDNN_VERSION", "NCCL_VERSION", "NVIDIA_PYTORCH_VERSION")


class Records:
    """The supervisor's threads add to it, and the publisher's reads it."""

    def __init__(self, pod: Pod, redactor: Redactor, started_at: float) -> None:
        self.exit: Exit | None = None
        self.has_steps = False
        self._pod, self._redactor = pod, redactor
        self._lock = threading.Lock()
        self._start = Start(
            pod=pod.name,
            node=pod.node,
            stage=pod.stage.name,
            index=pod.index,
            restart_attempt=pod.restart_attempt,
            jobset_uid=pod.jobset_uid,
            started_at=started_at,
            run=pod.run,
        )
        self._summary = Summary(self._start)
        self._recipe = functools.cache(functools.partial(recipe_files, pod))

    def describe(
        self,
        launcher: Sequence[str],
        trainer: Sequence[str],
        env: Mapping[str, str],
        checks: Mapping[str, dict[str, float]] | None = None,
    ) -> None:
        # On a workstation the shell's own variables are the user's business, and are left out unless we changed them.
        inherited = os.environ.get("PILOTHOUSE_INHERITED", "").split()
        private = {"PILOTHOUSE_INHERITED", *(name for name in inherited if env.get(name) == os.environ.get(name))}
        kept = self._redactor.env({name: value for name, value in env.items() if name not in private})
        self._start = dataclasses.replace(
            self._start, launcher=tuple(launcher), trainer=tuple(trainer), env=kept, checks=dict(checks or {})
        )

    def add(self, event: Any, at: float) -> None:
        with self._lock:
            self._summary.add(event, at)
        self.has_steps |= isinstance(event, Step)

    def files(self) -> dict[str, bytes]:
        """start.json first and exit.json last."""
        ended = self.exit
        with self._lock:
            summary = self._summary.files(ended)
        if engine_of(self._pod.run).only_probes and (page := self._pod.output / SURVEY_PAGE).exists():
            summary = {"summary.md": page.read_bytes()}
        known = {"pilothouse": self._start.run.version, **versions()}
        start = dataclasses.replace(
            self._start,
            versions=known,
            image_id=image_id(self._pod),
            nodes=() if self._pod.index else tuple(self._pod.nodes()),
        )
        files = {START_FILE: self._json(start), **{name: self._redactor.data(data) for name, data in summary.items()}}
        files |= self._recipe(start.image_id)
        return files | ({EXIT_FILE: self._json(ended)} if ended else {})

    def _json(self, record: Start | Exit) -> bytes:
        return json.dumps(self._redactor.tree(dataclasses.asdict(record)), indent=1).encode() + b"\n"


@functools.cache
def installed_version(package: str) -> str | None:
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "kernel": platform.release()}
    found |= {package: version for package in _PACKAGES if (version := installed_version(package))}
    found |= {
        name.lower().removesuffix("_version"): os.environ[name] for name in _IMAGE_VARIABLES if name in os.environ
    }
    if (driver := Path("/sys/module/nvidia/version")).exists():
        found["driver"] = driver.read_text().strip()
    return found
