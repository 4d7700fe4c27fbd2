"""The values with which a run is scored on demand."""

import dataclasses

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.releases import export_release
from pilothouse.releases.export_average import kept_step
from pilothouse.releases.export_source import ExportSource
from pilothouse_pod.spec.settings import SETTINGS


def on_demand_request(source: ExportSource, request: Request, step: int | None) -> Request:
    """The values of an export, with the run's own folder and benchmarks, and `request` on top."""
    run = source.run
    if not SETTINGS["evaluation.tasks"].works_on(run.engine):
        raise InputError(
            f"{run.name} has the {run.engine} engine, and only the bridge engine's runs are scored; "
            "run lm-eval on what `pilothouse export` writes"
        )
    base = source.values.with_values(export_release.export_values(run, None))
    kept_step(run, step)
    evaluation = run.evaluation
    own = {
        "artifacts.folder": run.artifacts.folder,
        "training.evaluation.tasks": list(evaluation.tasks) or None,
        "training.evaluation.taskFolder": evaluation.task_folder or None,
        "training.evaluation.reference": evaluation.reference or None,
        "training.evaluation.every": evaluation.every or None,
        "training.checkpoint.keepEvery": run.checkpoint.keep_every or None,
        "training.tensorboard": run.tensorboard,
        "training.wandb": {key: value or None for key, value in dataclasses.asdict(run.wandb).items()},
    }
    return dataclasses.replace(request.over(base.with_values(own)), name=run.name)


def arguments(step: int | None) -> list[str]:
    """Of the pod's entry point."""
    return ["--on-demand", *([] if step is None else [f"--step={step}"])]
