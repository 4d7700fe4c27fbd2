"""The run that the chart would resolve after a change of sizes, worked out without Helm."""

import dataclasses

from pilothouse.planning.placement import derived_slice_size
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Layout, Run

# Our short names -> settings under `training`.
SETTINGS = {
    **{name: f"parallelism.{name}" for name in ("tp", "pp", "cp", "vp", "ep", "etp")},
    "mbs": "microBatchSize",
    "gbs": "globalBatchSize",
    "seq": "sequenceLength",
}


def value_key(name: str) -> str:
    return "workload.gpus" if name == "gpus" else f"training.{SETTINGS[name]}"


def size_of(run: Run, name: str) -> int:
    sizes = {"gpus": run.gpus, "mbs": run.micro_batch_size, "gbs": run.global_batch_size, "seq": run.sequence_length}
    return sizes[name] if name in sizes else int(getattr(run.layout, name))


def resized(run: Run, **sizes: int) -> Run:
    """Takes `gpus` and the keys of SETTINGS. What the user did not set follows, as in the chart."""
    gpus, gbs = sizes.get("gpus", run.gpus), run.global_batch_size
    mbs = sizes.get("mbs", run.micro_batch_size)
    if "globalBatchSize" not in run.asked and run.preset and gpus != run.gpus:
        gbs = max(1, run.preset.gbs * gpus // run.preset.gpus)
    elif "globalBatchSize" not in run.asked and engine_of(run).synthetic:
        gbs = -(-(2 if run.model and run.model.config else 16) // (mbs * gpus)) * mbs * gpus
    per_node = node_size(run)
    new = dataclasses.replace(
        run,
        gpus=gpus,
        nodes=-(-gpus // per_node),
        gpus_per_node=min(gpus, per_node),
        global_batch_size=sizes.get("gbs", gbs),
        micro_batch_size=mbs,
        sequence_length=sizes.get("seq", run.sequence_length),
        layout=_layout(run, sizes),
        problems=(),
    )
    if run.slice_size and not run.slice_size_given and derived_slice_size(new) != run.slice_size:
        return dataclasses.replace(new, slice_size=derived_slice_size(new))
    return new


def node_size(run: Run) -> int:
    """Ranks on a full node. Only platform local lets the user choose."""
    return run.gpus_per_node if run.nodes > 1 else max(run.gpus_per_node, run.platform.gpus_per_node)


def default_stages(run: Run, count: int) -> str:
    """The layout string for this many virtual stages when the user gives none; empty for an even split."""
    model, preset = run.model, run.preset
    if not model or not preset:
        return ""
    own = preset.layout if count == preset.pp * max(preset.vp, 1) else ""
    stages = own or model.layouts.get(str(count), "")
    return stages if model.mtp_layers else stages.replace("m", "")


def allows_cp(run: Run) -> bool:
    return run.task in engine_of(run).context_parallel_tasks


def _layout(run: Run, sizes: dict[str, int]) -> Layout:
    old, preset = run.layout, run.preset
    tp, pp = sizes.get("tp", old.tp), sizes.get("pp", old.pp)
    vp = sizes.get("vp", old.vp)
    if "vp" not in sizes and "parallelism.vp" not in run.asked and (pp > 1) != (old.pp > 1):
        vp = max(preset.vp, 1) if preset and pp > 1 else 1
    etp_is_set = "parallelism.etp" in run.asked or bool(preset and preset.etp)
    stages = old.stages
    if "parallelism.layout" not in run.asked and pp * vp != old.pp * old.vp:
        stages = default_stages(run, pp * vp)
    return Layout(
        tp=tp,
        pp=pp,
        cp=sizes.get("cp", old.cp),
        vp=vp,
        ep=sizes.get("ep", old.ep),
        etp=sizes.get("etp", old.etp if etp_is_set else tp),
        sequence=old.sequence if "parallelism.sequence" in run.asked else tp > 1,
        stages=stages,
    )
