"""`pilothouse export` as a release of its own, which holds none of the training GPUs: its values, and running it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import JOBSET
from pilothouse.clients.request import Request
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases.driver import Driver
from pilothouse.status.jobsets import is_finished
from pilothouse.status.snapshot import read_run
from pilothouse.values.rendering import render
from pilothouse_pod.records.jsonform import camel_case
from pilothouse_pod.records.redaction import MASK
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Artifacts, Run

EXPORT_LOGS = "export-logs"  # the artifact folder of `pilothouse export`, inside the run's
Follow = Callable[[Cluster, str], bool]  # waits for a release to end, and returns whether it succeeded


def start(driver: Driver, request: Request) -> None:
    """Replaces an earlier export of this name that has ended. One that is doing the same work keeps running."""
    request = dataclasses.replace(request, namespace=driver.cluster.namespace)
    earlier = read_run(driver.cluster, request.name)
    jobset = driver.cluster.get(JOBSET, request.name)
    if earlier and jobset and not earlier.training_stage.trains:
        if is_finished(jobset):
            driver.remove(request.name)
        elif earlier == render(request).run:
            return
    driver.install(request)


def require_not_exporting(driver: Driver, run: Run, folder: str) -> None:
    """Two exports to one folder would delete each other's draft."""
    state = driver.state(run.name) if folder == run.export.folder else None
    if state and (state.stage, state.phase) == ("export", "running"):
        raise InputError(
            f"the export stage of {run.name} is writing {folder} now; wait for it, or choose another --out"
        )


def finish(driver: Driver, name: str, follow: Follow) -> None:
    """Waits for the release to end, and removes it if it succeeded. A failed one stays, to be diagnosed."""
    if not follow(driver.cluster, name):
        raise PilothouseError(f"{name} did not succeed; `pilothouse diagnose {name}` says why. Then run this again")
    driver.remove(name)


def name_for(run: Run, *, average: bool = False) -> str:
    """Short enough for its pods' names. NAME-export is taken if the run has an export stage: that is its JobSet."""
    has_stage = any(stage.name == "export" for stage in run.stages)
    return f"{run.name[:36].rstrip('-')}-{'average' if average else 'exporter' if has_stage else 'export'}"


def folder_of(run: Run, suffix: str = "") -> str:
    """Where its newest checkpoint is exported to, or with a suffix any other. A phase keeps those in its own folder."""
    own = f"{run.artifacts.folder or run.checkpoint.folder}/export"
    return (own if suffix and run.phase.name else run.export.folder or own) + suffix


def located(run: Run, path: str) -> str:
    return Artifacts(folder=run.phase.folder, url=run.phase.url).locate(run.artifacts.locate(path))


def export_values(run: Run, step: int | None) -> dict[str, Any]:
    """Values to lay over the run's. They name each folder, because the defaults would follow the new name."""
    if not (engine_of(run).checkpoints and run.checkpoint.folder):
        raise InputError(f"{run.name} saves no checkpoints that Pilothouse can read, so there is nothing to export")
    folder = folder_of(run, "" if step is None else f"-step-{step}")
    return {
        "artifacts.folder": f"{run.artifacts.folder}/{EXPORT_LOGS}" if run.artifacts.folder else None,
        "training.checkpoint.folder": run.checkpoint.folder,
        "training.finetune": {"folder": run.finetune.folder or None, "train": False, "prepared": True},
        "training.export": {"enabled": True, "folder": folder, "step": step},
        "workload.max_workload_restarts": 1,
        "checks.layout": False,
    }


def stored_values(run: Run, env: Mapping[str, str]) -> dict[str, Any]:
    """The values that an export needs, rebuilt from a run's record. That has no PVC, Secret or service account."""
    model, preset = run.model, run.preset
    training = {
        "engine": run.engine,
        "mode": "train",
        "task": run.task,
        "dpo": {"lora": True} if run.dpo.lora else None,
        "precision": run.precision,
        "modelConfig": model.config if model else None,
        "model": model.name if model and not model.config else None,
        "variant": preset.variant if preset else None,
        "configSource": run.config_source if engine_of(run).has_script else None,
        "fsdp": run.tuning.fsdp,
        "weights": run.finetune.source,
        "trustRemoteCode": run.trust_remote_code,
        "steps": run.steps,
        "sequenceLength": run.sequence_length,
        "rope": {camel_case(key): value for key, value in dataclasses.asdict(run.rope).items() if value},
        "data": {"tokenizer": run.data.tokenizer or None, "allowMock": True},
        "checkpoint": {"pretrained": run.checkpoint.pretrained or None},
        "export": {"merge": run.export.merge if "export.merge" in run.asked else None},
    }
    names = [name for name in run.user_env if name in env and name != "ARTIFACT_DIR" and MASK not in env[name]]
    return {
        "platform": run.platform.name,
        "queue": run.queue or None,
        "training": {key: value for key, value in training.items() if value},
        "workload": {
            "image": run.image,
            "arguments": [word for word in run.arguments if MASK not in word],
            "envs": [{"name": name, "value": env[name].replace("$", "$$")} for name in names],
        },
    }


def bucket_mounts(run: Run, folder: str, url: str) -> list[dict[str, str]]:
    """Mounts that put its folder or its programme's (now at `url`) and the checkpoints at the paths that it used."""
    places = {folder: url}
    if run.checkpoint.url and not run.checkpoint.folder.startswith(f"{folder}/"):
        places[run.checkpoint.folder] = run.checkpoint.url
    return [{"bucketName": bucket, "mountPath": path} for path, bucket in places.items()]


def moved(run: Run, old: str, new: str) -> Run:
    """The run after its folder, or its programme's, has been moved or copied."""
    folders = [(part, "folder") for part in ("artifacts", "checkpoint", "finetune", "export", "phase")]
    for part, name in (*folders, ("checkpoint", "pretrained")):
        path = getattr(getattr(run, part), name)
        if f"{path}/".startswith(f"{old}/"):
            changed = dataclasses.replace(getattr(run, part), **{name: new + path.removeprefix(old)})
            run = dataclasses.replace(run, **{part: changed})
    return run
