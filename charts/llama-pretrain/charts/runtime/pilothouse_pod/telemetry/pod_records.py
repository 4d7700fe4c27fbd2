"""Writing a pod's records (start.json, values.yaml, the summary, exit.json), and reading an earlier attempt's."""

import contextlib
import dataclasses
import functools
import json
import os
import platform
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pilothouse_pod.node import changes
from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import EXIT_FILE, START_FILE, Exit, Failure, Start, StartId
from pilothouse_pod.records.checkpoint_records import COUNTERS_FILE, Counters
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.records.survey import SURVEY_PAGE
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.plugin import PLUGIN_FILE
from pilothouse_pod.spec.recipe import (
    LAUNCHER_FILE,
    LEFT_OUT,
    PROGRAMME_FILE,
    VALUES_FILE,
    Tree,
    pinned,
    without_secrets,
    yaml_lines,
)
from pilothouse_pod.telemetry.steps import Step
from pilothouse_pod.telemetry.summary import Summary

_PACKAGES = ("torch", "megatron-bridge", "megatron-core", "nemo-toolkit", "transformer-engine", "transformers")
_IMAGE_VARIABLES = ("CUDA_VERSION", "CUDNN_VERSION", "NCCL_VERSION", "NVIDIA_PYTORCH_VERSION")
_SEARCH_S = 20  # for another pod's failure, among the records of what may be thousands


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
            last_pause=pod.last_pause,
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
        # In a local run, variables inherited from the user's shell are left out, unless we changed them.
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
        probe_page = self._pod.output / SURVEY_PAGE
        if engine_of(self._pod.run).only_probes and probe_page.exists():
            summary = {"summary.md": probe_page.read_bytes()}
        known = {"pilothouse": self._start.run.version, **versions()}
        start = dataclasses.replace(
            self._start,
            versions=known,
            image_id=image_id(self._pod),
            nodes=() if self._pod.index else tuple(self._pod.nodes()),
        )
        files = {START_FILE: self._json(start), **{name: self._redactor.data(data) for name, data in summary.items()}}
        files |= self._recipe(start.image_id)
        if ended:
            files[EXIT_FILE] = self._json(ended)
        return files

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
    for package in _PACKAGES:
        if version := installed_version(package):
            found[package] = version
    for name in _IMAGE_VARIABLES:
        if name in os.environ:
            found[name.lower().removesuffix("_version")] = os.environ[name]
    driver = Path("/sys/module/nvidia/version")
    if driver.exists():
        found["driver"] = driver.read_text().strip()
    return found


def image_id(pod: Pod) -> str:
    """As the kubelet gives it. Empty until the keeper has copied it to the pod's annotation."""
    with contextlib.suppress(OSError):
        return (pod.runtime.parent / "image-id").read_text(errors="replace").strip()[:500]
    return ""


def recipe_files(pod: Pod, image: str) -> dict[str, bytes]:
    run, given = pod.run, pod.runtime.parent / "values.json"
    # Refused values must not replace those of an earlier run in the same folder.
    if pod.index or run.refusals or not (run.stages and run.training_stage.trains and given.exists()):
        return {}
    if run.revision and run.revision != changes.mounted().run.revision:  # nor must those of a change not yet taken
        return {}
    # Floats stay text, which the chart accepts too, because Python and Helm would format them differently.
    values = json.loads(given.read_bytes(), parse_float=str)
    programme = values.pop("programme", None)
    tree, left_out, redactor = without_secrets(values, os.environ, run.secret_env)
    tree["training"] |= pod.past.kept
    if not run.embedded:
        tree["workload"]["image"] = pinned(run.image, image)
    files = {VALUES_FILE: _values_file(run.name, tree, left_out)}
    if programme:
        tree, left_out, _ = without_secrets(programme, os.environ, run.secret_env)
        files[PROGRAMME_FILE] = _values_file(run.phase.programme, tree, left_out)
    with contextlib.suppress(OSError):
        files[LAUNCHER_FILE] = redactor.data(Path(os.environ["PILOTHOUSE_LAUNCHER"]).read_bytes())
        if run.plugin:
            files[PLUGIN_FILE] = redactor.data(pod.plugin.read_bytes())
    return files


def _values_file(name: str, tree: Tree, left_out: list[str]) -> bytes:
    lines = [f"# The values of {name}. `pilothouse rerun` on this folder starts it again."]
    if left_out:
        lines.append(LEFT_OUT + ", ".join(left_out))
    return "\n".join([*lines, *yaml_lines(tree), ""]).encode(errors="replace")


def read_earlier(folder: Path, pod: Pod) -> tuple[Counters, Failure | None]:
    """The counters of earlier attempts, and a failure that pod 0 never learnt of, as of a pod that had not joined."""
    counters, since = _last_counters(folder, pod)
    if pod.index != 0 or not restart_is_unreported(counters, pod):
        return counters, None
    failure = _failure_of_another_pod(folder, pod, since or pod.started_at - 3600)
    if failure:
        counters = replace(counters, code=1)
    return counters, failure


def attempt_left_no_counters(before: Counters, pod: Pod) -> bool:
    """Whether there was an attempt between the one that left `before` and this one."""
    next_attempt = before.attempt + 1 if before.release else before.attempt
    return pod.restart_attempt > next_attempt


def restart_is_unreported(before: Counters, pod: Pod) -> bool:
    """Whether this pod begins an attempt for which no restart alert was sent."""
    return attempt_left_no_counters(before, pod) or (bool(before.release) and not before.told)


def _starts(folder: Path, stage: str, index: int) -> list[Path]:
    """The folders of one pod's starts. Their names begin with the time, so they sort by age."""
    return sorted((folder / "pods" / f"{stage}-{index:04}").glob("2*"))


def _last_counters(folder: Path, pod: Pod) -> tuple[Counters, float]:
    """The newest that this release has left, and when the pod that left them started."""
    starts = [start for stage in pod.run.stages for start in _starts(folder, stage.name, 0)]
    for start in sorted(starts, key=lambda path: path.name, reverse=True)[:8]:
        with contextlib.suppress(OSError, ValueError):
            counters = jsonform.load(Counters, json.loads((start / COUNTERS_FILE).read_bytes()))
            if counters.release == pod.jobset_uid:
                start_id = StartId.of(str(start.relative_to(folder)))
                if start_id and start_id.stage != pod.stage.name:
                    counters = counters.for_next_stage()
                return counters, start_id.started_at if start_id else 0
    return Counters(), 0


def _failure_of_another_pod(folder: Path, pod: Pod, since: float) -> Failure | None:
    stage, deadline = pod.stage, time.monotonic() + _SEARCH_S
    for index in range(1, stage.nodes):
        for start in reversed(_starts(folder, stage.name, index)[-2:]):  # the newest may be of this attempt
            with contextlib.suppress(OSError, ValueError):
                ended = jsonform.load(Exit, json.loads((start / EXIT_FILE).read_bytes()))
                if ended.failure and since < ended.finished_at < pod.started_at:
                    return ended.failure
                break
        if time.monotonic() > deadline:
            break
    return None
