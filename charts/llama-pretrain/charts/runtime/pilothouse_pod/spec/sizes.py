"""A run's layout and batch: the user's settings over the preset's.

The chart's _sizes.tpl works out the layout and batch too, to refuse what does not divide with no Python at hand.
"""

import dataclasses
import math

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Layout, Run

# The short names that `resized` takes -> settings under `training`.
SIZE_SETTINGS = {
    **{name: f"parallelism.{name}" for name in ("tp", "pp", "cp", "vp", "ep", "etp")},
    "mbs": "microBatchSize",
    "gbs": "globalBatchSize",
    "seq": "sequenceLength",
}
FAR_ABOVE = 1.5  # times the useful batch, which is more than rounding gives


def resolve_sizes(draft: Draft) -> None:
    run, preset = draft.run, draft.run.preset
    layout, micro_batch, length = Layout(), 0, 0
    if preset:
        vp = max(preset.vp, 1) if preset.pp > 1 else 1
        layout = Layout(tp=preset.tp, pp=preset.pp, cp=preset.cp, vp=vp, ep=preset.ep, etp=preset.etp or preset.tp)
        micro_batch, length = 1 if draft.get("data.maskDocuments") else preset.mbs, preset.seq
    elif engine_of(run).synthetic and run.model:
        micro_batch, length = (1, min(256, run.model.max_positions or 256)) if run.model.config else (2, 32)
    stages = draft.given.get("parallelism.layout", default_stages(run, layout.pp * layout.vp))
    layout = dataclasses.replace(layout, stages=stages, sequence=bool(draft.get("parallelism.sequence")))
    draft.set(layout=layout, micro_batch_size=micro_batch, sequence_length=length)

    given = {name: draft.given[key] for name, key in SIZE_SETTINGS.items() if key in draft.given}
    if given.get("etp") == 0:  # an override of null
        given["etp"] = given.get("tp", layout.tp)
    micro_batch = given.get("mbs", micro_batch)
    draft.set(
        layout=_layout(draft.run, given),
        micro_batch_size=micro_batch,
        global_batch_size=given.get("gbs", _default_batch(run, run.gpus, micro_batch)),
        sequence_length=given.get("seq", length),
    )
    _notices(draft)


def _notices(draft: Draft) -> None:
    run, preset, model = draft.run, draft.run.preset, draft.run.model
    extends = run.rope.base or run.rope.yarn_factor > 1
    if model and model.config and 0 < model.max_positions < run.sequence_length and not extends:
        draft.notice(
            f"the sequence length of {run.sequence_length} is above the model's max_position_embeddings of "
            f"{model.max_positions}"
        )
    if preset and preset.vp > 1 and run.layout.pp == 1 and "parallelism.vp" not in draft.given:
        draft.notice("with pp=1 the preset's virtual pipeline stages are turned off")


def smallest_batch(run: Run) -> int:
    """That gives every stage of every pipeline a microbatch."""
    return max(run.dp, 1) * run.micro_batch_size * run.layout.pp


def batch_near_useful(run: Run, smallest: int) -> int:
    """A power of two times the smallest, so that the run can later go on with twice or half the GPUs."""
    return smallest << max(round(math.log2(run.useful_batch / run.sequence_length / smallest)), 0)


def value_key(name: str) -> str:
    return "workload.gpus" if name == "gpus" else f"training.{SIZE_SETTINGS[name]}"


def allows_cp(run: Run) -> bool:
    return run.task in engine_of(run).context_parallel_tasks


def size_of(run: Run, name: str) -> int:
    sizes = {"gpus": run.gpus, "mbs": run.micro_batch_size, "gbs": run.global_batch_size, "seq": run.sequence_length}
    return sizes[name] if name in sizes else int(getattr(run.layout, name))


def resized(run: Run, **sizes: int) -> Run:
    """The run with other sizes: `gpus`, and the keys of SIZE_SETTINGS. What the user did not set follows them."""
    gpus, micro_batch = sizes.get("gpus", run.gpus), sizes.get("mbs", run.micro_batch_size)
    batch = run.global_batch_size
    if not run.batch_is_fixed and (gpus != run.gpus or engine_of(run).synthetic):
        batch = _default_batch(run, gpus, micro_batch)
    per_node = node_size(run)
    new = dataclasses.replace(
        run,
        gpus=gpus,
        nodes=-(-gpus // per_node),
        gpus_per_node=min(gpus, per_node),
        global_batch_size=sizes.get("gbs", batch),
        micro_batch_size=micro_batch,
        sequence_length=sizes.get("seq", run.sequence_length),
        layout=_layout(run, sizes),
        problems=(),
    )
    if run.batch_is_derived and "gbs" not in sizes:
        new = dataclasses.replace(new, global_batch_size=batch_near_useful(new, smallest_batch(new)))
    if run.slice_size and not run.slice_size_given and derived_slice_size(new) != run.slice_size:
        return dataclasses.replace(new, slice_size=derived_slice_size(new))
    return new


def node_size(run: Run) -> int:
    """Ranks on a full node. Only platform local lets the user choose."""
    return run.gpus_per_node if run.nodes > 1 else max(run.gpus_per_node, run.platform.gpus_per_node)


def derived_slice_size(run: Run) -> int:
    """The largest slice that fits a rack and divides the pods, if possible without cutting a group that uses NVLink."""
    layout = run.layout
    group = layout.ep * layout.etp if layout.ep > 1 else layout.tp * layout.cp
    sizes = [size for size in range(1, run.platform.nodes_per_rack + 1) if run.nodes % size == 0]
    return max([size for size in sizes if size * run.gpus_per_node % group == 0] or sizes)


def default_stages(run: Run, count: int) -> str:
    """The layout string for this many virtual stages when the user gives none; empty for an even split."""
    model, preset = run.model, run.preset
    if not model or not preset:
        return ""
    own = preset.layout if count == preset.pp * max(preset.vp, 1) else ""
    stages = own or model.layouts.get(str(count), "")
    return stages if model.mtp_layers else stages.replace("m", "")


def _default_batch(run: Run, gpus: int, micro_batch: int) -> int:
    if run.preset:
        return max(1, run.preset.gbs * gpus // run.preset.gpus)
    if not engine_of(run).synthetic:
        return 0
    least, one_pass = 2 if run.model and run.model.config else 16, micro_batch * gpus
    return -(-least // one_pass) * one_pass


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
