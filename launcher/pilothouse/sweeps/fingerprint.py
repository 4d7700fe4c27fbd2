"""What makes two runs the same case of a matrix.

Results are stored with a hash of this, so its form is a stored format: a change would run every finished case again.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from pilothouse.values.rendering import Rendered
from pilothouse_pod.records.jsonform import camel_case
from pilothouse_pod.spec.allocation import ALLOCATION_FILE
from pilothouse_pod.spec.run import NO_LIMIT, Run

# Fields that cannot change a result, or only repeat what others say.
_LEFT_OUT = {
    *("queue", "notices", "installNotices", "refusals", "version", "namespace", "owner", "probe", "metricsPort"),
    *("generation", "privileged", "problemRules", "sliceSizeGiven", "cost", "thins", "changeId", "url"),
    *("plugin", "tuningOverScript", "anyLayout", "sources", "usefulBatch", "revision", "jobset"),
}
# A field that has its default is left out too, so that a new one changes no hash. Only these count regardless.
_ALWAYS = {
    "": "mode task embedded arguments overridden asked problems steps logInterval globalBatchSize microBatchSize "
    "sequenceLength layout entrypoint dryRun profile tensorboard wandb secretEnv userEnv resilience data checkpoint "
    "checkMaskedFailure checkHardware checkLayout sliceSize topology",
    "layout": "tp pp cp vp ep etp sequence stages",
    "tuning": "graphs graphScope fsdp userBuffers recomputeLayers recomputeModules offloadLayers dispatcher a2aOverlap "
    "cutedsl deterministic",
    "data": "paths tokenizer indexFolder",
    "validation": "paths",
    "checkpoint": "loadFrom pretrained",
    "finetune": "source",
    "export": "merge",
    "profile": "nsys pytorch memory startStep endStep ranks",
    "wandb": "project name entity",
    "resilience": "watchdog maxAttemptsWithoutProgress",
}


def definition_of(rendered: Rendered) -> Iterator[object]:
    """All that can change a result. A queue, a token, a comment or an upgrade of our supervisor cannot."""
    for document in rendered.of_kind("ConfigMap"):
        suffix = document["metadata"]["name"].removeprefix(rendered.run.name)
        if suffix == "-run":
            yield _of_the_run(rendered.run, json.loads(document["data"][ALLOCATION_FILE]))
        elif not suffix.startswith(("-runtime", "-values", "-pause", "-chain", "-controller", "-evaluator", "-fixed")):
            yield document.get("data")
    for data in rendered.secrets.values():  # which may be a launcher, or a URL that names the data
        yield from (item for item in data.items() if item[0] not in ("HF_TOKEN", "WANDB_API_KEY", "values.values.json"))
    pod = rendered.pod["spec"]
    yield [volume for volume in pod["volumes"] if not volume.keys() & {"configMap", "projected"}]
    yield [pod.get(key) for key in ("nodeSelector", "affinity", "hostNetwork", "hostIPC")]
    for container in pod["containers"]:
        yield [container.get("volumeMounts"), container.get("resources")]
        yield [entry for entry in container["env"] if entry["name"] in rendered.run.user_env]


def _of_the_run(run: Run, allocation: dict[str, Any]) -> dict[str, Any]:
    fields, from_chart = _fields(run, ""), allocation["run"]
    for part in ("model", "preset", "capacity", "artifacts"):
        if part in from_chart:
            fields[part] = from_chart[part]
    fields["stages"] = [{key: stage[key] for key in stage.keys() - _LEFT_OUT} for stage in from_chart["stages"]]
    if run.queue and not run.embedded and run.training_stage.trains and run.stages[-1].name == "export":
        fields["stages"][-1]["waits"] = True  # results were stored when a queued export started with the training
    for part in ("platform", "network"):
        fields[part] = {key: value for key, value in from_chart[part].items() if key not in _LEFT_OUT}
    fields["resilience"] |= from_chart["resilience"]
    if run.resilience.max_restarts == NO_LIMIT:  # results were stored with train mode's earlier defaults
        fields["resilience"]["maxRestarts"] = 10
    if "onLossSpike" not in allocation["resilience"]:
        fields["resilience"].pop("maxRollbacks", None)
    if run.model and "mtpLayers" in fields["model"]:
        fields["model"]["mtpLayers"] = run.model.mtp_layers
    if run.preset:
        fields["tuning"] = _fields(run.tuning, "tuning")
        # Results were stored with null for a list that the user had emptied.
        if "recompute.modules" in run.asked or ("recompute.layers" in run.asked and run.tuning.recompute_layers):
            fields["tuning"]["recomputeModules"] = list(run.tuning.recompute_modules) or None
        if "cudaGraphScope" in run.asked and run.tuning.graphs:
            fields["tuning"]["graphScope"] = list(run.tuning.graph_scope) or None
    if run.checkpoint.folder:
        fields["checkpoint"] |= {"keep": run.checkpoint.keep, "reshardable": run.checkpoint.reshardable}
    if run.checkpoint.step:
        fields["checkpoint"]["rollbackId"] = run.checkpoint.rollback_id
    if "warmupSteps" not in run.asked and run.task == "pretrain":
        fields.pop("warmupSteps", None)
    if "checkpoint.async" not in run.asked:
        fields["checkpoint"].pop("asyncSave", None)
    return fields


def _fields(record: Any, part: str) -> dict[str, Any]:
    found = {}
    for field in dataclasses.fields(record):
        name, value = camel_case(field.name), getattr(record, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if name in _LEFT_OUT or (value == default and name not in _ALWAYS.get(part, "").split()):
            continue
        found[name] = _fields(value, name) if dataclasses.is_dataclass(value) else _plain(value)
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_fields(each, "item") if dataclasses.is_dataclass(each) else each for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
