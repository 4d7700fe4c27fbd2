"""The performance options of a run with a preset: the user's over the preset's."""

from collections.abc import Iterable

from pilothouse_pod.spec.allocation import Draft
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Model, Preset, Tuning

_MODULES = ("core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts")
_GRAPHS = ("true", "false", "transformer_engine", "local", "full_iteration")
_SCOPES = ("attn", "mamba", "mlp", "moe", "moe_router", "moe_preprocess", "full_iteration")


def resolve_tuning(draft: Draft) -> None:
    run, given = draft.run, draft.given
    preset, model = run.preset, run.model
    if not (preset and model):
        return
    # The two kinds of recomputation exclude each other, so asking for one drops the preset's other.
    layers, modules = given.get("recompute.layers", 0), given.get("recompute.modules", ())
    tuning = Tuning(
        fsdp=given.get("fsdp", preset.fsdp),
        user_buffers=given.get("userBuffers", preset.user_buffers),
        recompute_layers=given.get("recompute.layers", 0 if modules else preset.recompute_layers),
        recompute_modules=given.get("recompute.modules", () if layers else preset.recompute_modules),
        offload_layers=given.get("offloadLayers", preset.offload_layers),
        dispatcher=given.get("moe.dispatcher", preset.dispatcher).replace("alltoall", ""),
        a2a_overlap=given.get("moe.overlap", preset.a2a_overlap),
        cutedsl=preset.cutedsl and not run.safe_start,
        deterministic=draft.get("deterministic"),
        safe_numerics=given["numerics"] == "safe" if "numerics" in given else run.safe_start,
    )
    draft.set(tuning=tuning)
    if (tuning.dispatcher or tuning.a2a_overlap) and not model.experts:
        draft.refuse(f"training.moe is set, but {model.name} has no experts; unset it")
    if layers and modules:
        draft.refuse(
            f"training.recompute takes layers ({layers}) or modules ({','.join(modules)}), not both; unset one"
        )
    _check_choices(draft, "recompute.modules", modules, _MODULES)
    if tuning.dispatcher and not draft.allocation.has_rdma and run.layout.ep > run.platform.gpus_per_node:
        draft.notice(
            f"the {tuning.dispatcher} dispatcher needs RDMA between the nodes of EP{run.layout.ep}, and "
            f"{run.platform.name} has none; set training.moe.dispatcher=alltoall"
        )
    _choose_graphs(draft, preset, model)
    _turn_off_graphs_that_cannot_work(draft)


def _choose_graphs(draft: Draft, preset: Preset, model: Model) -> None:
    old_core = engine_of(draft.run).old_core
    of_preset = preset.graphs.replace("none", "")
    graphs = draft.given.get("cudaGraphs", of_preset)
    if graphs == "true":
        graphs = of_preset or ("local" if old_core else "transformer_engine")
    elif graphs in ("false", "none"):
        graphs = ""
    elif graphs:
        _check_choices(draft, "cudaGraphs", [graphs], _GRAPHS)

    scope: tuple[str, ...] = ()
    if "cudaGraphScope" in draft.given:
        scope = draft.given["cudaGraphScope"]
        _check_choices(draft, "cudaGraphScope", scope, _SCOPES)
        if scope and not graphs:
            draft.refuse("training.cudaGraphScope is set but CUDA graphs are off; set training.cudaGraphs=true")
    elif graphs == of_preset:
        scope = preset.graph_scope
    elif graphs == "transformer_engine":
        scope = ("attn", "moe_router", "moe_preprocess") if model.experts else ("attn", "mlp")
    elif graphs == "local" and not old_core:
        scope = ("full_iteration",)
    draft.set_in("tuning", graphs=graphs, graph_scope=scope if graphs else ())


def _turn_off_graphs_that_cannot_work(draft: Draft) -> None:
    tuning, asked = draft.run.tuning, draft.get("cudaGraphs")
    if tuning.graphs and tuning.fsdp and (draft.get("fsdp") or asked):
        draft.notice("FSDP does not work with CUDA graphs, so CUDA graphs are turned off")
        draft.set_in("tuning", graphs="", graph_scope=())
    elif tuning.graphs and draft.run.data.mask_documents:
        without_graphs(draft, "masked documents give each sequence another shape", "set training.cudaGraphs=false")
    elif tuning.graphs and draft.run.rope.yarn_factor > 1 and "attn" in (tuning.graph_scope or ["attn"]):
        without_graphs(draft, "a CUDA graph of attention would lose YaRN's positions", "set training.cudaGraphs=false")
    elif tuning.full_iteration_graph and draft.run.mode == "train":
        why = "a CUDA graph of the whole iteration cannot hold train mode's NaN checks"
        without_graphs(draft, why, "use training.cudaGraphs=transformer_engine or false")


def without_graphs(draft: Draft, why: str, way_out: str) -> None:
    """The preset's graphs are turned off. Graphs that the user asked for are refused."""
    if draft.get("cudaGraphs"):
        draft.refuse(f"{why}; {way_out}")
    else:
        draft.notice(f"{why}, so the preset's CUDA graphs are turned off")
    draft.set_in("tuning", graphs="", graph_scope=())


def _check_choices(draft: Draft, key: str, words: Iterable[str], choices: tuple[str, ...]) -> None:
    for word in words:
        if word not in choices:
            draft.refuse(f'training.{key} has "{word}"; the choices are {", ".join(choices)}')
