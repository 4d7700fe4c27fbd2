"""Requests for one stage of a run, as a release of its own that holds none of the training GPUs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse_pod.records.redaction import MASK
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

EXPORT_LOGS = "export-logs"  # the artifact folder of `pilothouse export`, inside the run's


def name_for(run: Run, stage: str) -> str:
    """Short enough for its pods' names."""
    return f"{run.name[:36].rstrip('-')}-{stage}"


def preparation_request(request: Request, run: Run, stage: str) -> Request:
    """It writes its log to the run's artifact folder, where reports count it as the run's."""
    other = {"import": "prepareData", "data": "import"}[stage]
    request = request.with_values({"artifacts.folder": run.artifacts.folder or None})
    request = request.with_set("training.finetune.train=false", f"training.finetune.{other}=false")
    return dataclasses.replace(request, name=name_for(run, stage))


def export_values(run: Run, step: int | None) -> dict[str, Any]:
    """To follow the run's own. Its folders are spelt out, as their defaults would follow the new name."""
    if not (engine_of(run).checkpoints and run.checkpoint.folder):
        raise InputError(f"{run.name} saves no checkpoints that Pilothouse knows, so there is nothing to export")
    folder = run.export.folder or f"{run.artifacts.folder or run.checkpoint.folder}/export"
    return {
        "artifacts.folder": f"{run.artifacts.folder}/{EXPORT_LOGS}" if run.artifacts.folder else None,
        "training.checkpoint.folder": run.checkpoint.folder,
        "training.finetune": {"folder": run.finetune.folder or None, "train": False, "prepared": True},
        "training.export": {"enabled": True, "folder": folder + f"-step-{step}" * (step is not None), "step": step},
        "workload.max_workload_restarts": 1,
        "checks.layout": False,
    }


def stored_values(run: Run, env: Mapping[str, str]) -> dict[str, Any]:
    """What an export needs of a run's values, from its record. That names no claim, Secret or service account."""
    model, preset = run.model, run.preset
    training = {
        "engine": run.engine,
        "mode": "train",
        "task": run.task,
        "precision": run.precision,
        "modelConfig" if model and model.config else "model": model and (model.config or model.name),
        "variant": preset and preset.variant,
        "configSource": run.config_source if engine_of(run).has_script else None,
        "fsdp": run.tuning.fsdp,
        "weights": run.finetune.source,
        "trustRemoteCode": run.trust_remote_code,
        "steps": run.steps,
        "sequenceLength": run.sequence_length,
        "data": {"tokenizer": run.data.tokenizer or None, "allowMock": True},
        "checkpoint": {"pretrained": run.checkpoint.pretrained or None},
        "export": {"merge": run.export.merge if "export.merge" in run.asked else None},
    }
    own = {name: env[name] for name in run.user_env if name in env and name != "ARTIFACT_DIR" and MASK not in env[name]}
    return {
        "platform": run.platform.name,
        "queue": run.queue or None,
        "training": {key: value for key, value in training.items() if value},
        "workload": {
            "image": run.image,
            "arguments": [word for word in run.arguments if MASK not in word],
            "envs": [{"name": name, "value": value.replace("$", "$$")} for name, value in own.items()],
        },
    }


def bucket_mounts(run: Run, url: str) -> list[dict[str, str]]:
    """That put the artifact folder at `url`, and the checkpoints, where the run had them."""
    places = {run.artifacts.folder: url}
    if run.checkpoint.url and not run.checkpoint.folder.startswith(f"{run.artifacts.folder}/"):
        places[run.checkpoint.folder] = run.checkpoint.url
    return [{"bucketName": bucket, "mountPath": path} for path, bucket in places.items()]


def moved(run: Run, folder: str) -> Run:
    """The run, if its artifact folder has been moved or copied to `folder`."""

    def place(part: Any, *fields: str) -> Any:
        old = run.artifacts.folder
        inside = {name: path for name in fields if f"{(path := getattr(part, name))}/".startswith(f"{old}/")}
        return dataclasses.replace(part, **{name: folder + path.removeprefix(old) for name, path in inside.items()})

    parts = {name: place(getattr(run, name), "folder") for name in ("artifacts", "checkpoint", "finetune", "export")}
    return dataclasses.replace(run, **parts)
