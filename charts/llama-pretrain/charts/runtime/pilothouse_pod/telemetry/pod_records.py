"""What a pod stores besides its log (start.json, values.yaml, the summary, exit.json), and reading the last ones."""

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

from pilothouse_pod.node.pod import Pod
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import EXIT_FILE, START_FILE, Exit, Failure, Start, StartId
from pilothouse_pod.records.checkpoint_records import TALLY_FILE, Counters
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.records.survey import SURVEY_PAGE
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.recipe import LAUNCHER_FILE, LEFT_OUT, VALUES_FILE, pinned, without_secrets, yaml_lines
from pilothouse_pod.telemetry.steps import Step
from pilothouse_pod.telemetry.summary import Summary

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


def image_id(pod: Pod) -> str:
    """As the kubelet gives it. Empty until the keeper has copied it to the pod's annotation."""
    with contextlib.suppress(OSError):
        return (pod.runtime.parent / "image-id").read_text(errors="replace").strip()[:500]
    return ""


def recipe_files(pod: Pod, image: str) -> dict[str, bytes]:
    run, given = pod.run, pod.runtime.parent / "values.json"
    if pod.index or not (run.stages and run.training_stage.trains and given.exists()):
        return {}
    # A fraction stays text, which the chart takes too: Python and Helm would spell it differently.
    tree, left_out, redactor = without_secrets(
        json.loads(given.read_bytes(), parse_float=str), os.environ, run.secret_env
    )
    if not run.embedded:
        tree["workload"]["image"] = pinned(run.image, image)
    lines = [f"# The values of {run.name}. `pilothouse rerun` on this folder starts it again."]
    lines += [LEFT_OUT + ", ".join(left_out)] * bool(left_out)
    files = {VALUES_FILE: "\n".join([*lines, *yaml_lines(tree), ""]).encode(errors="replace")}
    with contextlib.suppress(OSError):
        files[LAUNCHER_FILE] = redactor.data(Path(os.environ["PILOTHOUSE_LAUNCHER"]).read_bytes())
    return files


SEARCH_S = 20


def read_earlier(folder: Path, pod: Pod) -> tuple[Counters, Failure | None]:
    """Also a failure that pod 0 never heard of, as when another pod failed before it had joined."""
    tally, since = _tally(folder, pod)
    if pod.index or not is_untold(tally, pod):
        return tally, None
    failure = _failure(folder, pod, since or pod.started_at - 3600)
    return (replace(tally, code=1) if failure else tally), failure


def has_gap(before: Counters, pod: Pod) -> bool:
    """Whether an attempt has come and gone with no tally."""
    return pod.restart_attempt > before.attempt + bool(before.release)


def is_untold(before: Counters, pod: Pod) -> bool:
    return (has_gap(before, pod) or bool(before.release and not before.told)) and pod.stage == pod.run.stages[0]


def _tally(folder: Path, pod: Pod) -> tuple[Counters, float]:
    """The newest that this release has left, and when its pod started. The name of a start begins with its time."""
    starts = [start for stage in pod.run.stages for start in (folder / "pods" / f"{stage.name}-0000").glob("2*")]
    for start in sorted(starts, key=lambda path: path.name, reverse=True)[:8]:
        with contextlib.suppress(OSError, ValueError):
            tally = jsonform.load(Counters, json.loads((start / TALLY_FILE).read_bytes()))
            if tally.release == pod.jobset_uid:
                named = StartId.of(str(start.relative_to(folder)))
                return tally, named.started_at if named else 0
    return Counters(), 0


def _failure(folder: Path, pod: Pod, since: float) -> Failure | None:
    deadline = time.monotonic() + SEARCH_S
    for index in range(1, pod.run.training_stage.nodes):
        starts = sorted((folder / "pods" / f"{pod.run.training_stage.name}-{index:04}").glob("2*"))
        for start in reversed(starts[-2:]):  # the newest may be of this attempt
            with contextlib.suppress(OSError, ValueError):
                ended = jsonform.load(Exit, json.loads((start / EXIT_FILE).read_bytes()))
                if ended.failure and since < ended.finished_at < pod.started_at:
                    return ended.failure
                break
        if time.monotonic() > deadline:
            break
    return None
