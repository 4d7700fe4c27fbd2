"""The tunings that a search tries on a layout, and the values that ask for one."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from pilothouse.planning.cost.links import machine_of
from pilothouse.planning.search.sizes import pinned
from pilothouse_pod.spec.engines import engine_of, starts_from_script
from pilothouse_pod.spec.run import Model, Run, Tuning

Graphs = tuple[str, tuple[str, ...]]  # the kind, and its scopes
_NO_GRAPHS: Graphs = ("", ())
_ROUTER = ("moe_router", "moe_preprocess")
_SAVING = ("recompute.layers", "recompute.modules", "offloadLayers")


class Tunings:
    """A `cautious` search turns on nothing that only a GPU can check: graphs, dispatchers, overlap, FSDP, offload."""

    def __init__(self, run: Run, model: Model, *, cautious: bool) -> None:
        self._run, self._model, self._own = run, model, run.tuning
        own, old_core = self._own, engine_of(run).old_core
        self._tunable = engine_of(run).megatron
        self._tries_new = self._tunable and not cautious  # features that the run does not already use
        self.may_save_memory = self._tunable and not any(pinned(run, setting) for setting in _SAVING)
        self._graphs, self._dispatchers = self._graph_choices(), self._dispatcher_choices()
        may_overlap = own.a2a_overlap or (self._tries_new and model.experts and not old_core)
        self._overlaps = self._choices("moe.overlap", own.a2a_overlap, [True, False] if may_overlap else [False])
        may_change_fsdp = self._tries_new and not _fsdp_is_fixed(run)
        self.sharding = self._choices("fsdp", own.fsdp, [False, True] if may_change_fsdp else [own.fsdp])

    def _choices(self, setting: str, own: Any, choices: list[Any]) -> list[Any]:
        return [own] if pinned(self._run, setting) or not self._tunable else list(dict.fromkeys(choices))

    def _graph_choices(self) -> list[Graphs]:
        run, own = self._run, (self._own.graphs, self._own.graph_scope)
        choices = [own]
        if self._tries_new and not engine_of(run).old_core:
            # Packed sequences differ from batch to batch, so a fine-tune's attention is left out.
            rest = _ROUTER if self._model.experts else ("mlp",)
            scopes = [("attn", *rest), rest] if run.task == "pretrain" else [rest]
            first: list[Graphs] = []
            if self._own.full_iteration_graph:
                first = [own]
            elif (run.mode, run.task) == ("benchmark", "pretrain") and not self._model.experts:
                first = [("full_iteration", ())]
            choices = [*first, *(("transformer_engine", scope) for scope in scopes), own]
        return self._choices("cudaGraphScope", own, self._choices("cudaGraphs", own, [*choices, _NO_GRAPHS]))

    def _dispatcher_choices(self) -> list[str]:
        own = first = self._own.dispatcher
        if not own and self._tries_new and self._model.experts and not engine_of(self._run).old_core:
            first = "hybridep"
        return self._choices("moe.dispatcher", own, [first, ""])

    def fastest_first(self, sized: Run, fsdp: bool) -> Iterator[Tuning]:
        """The tunings to try, before any recomputation or offload. The caller checks them against the rules."""
        own, layout = self._own, sized.layout
        plain = own
        if self.may_save_memory:
            plain = dataclasses.replace(own, recompute_layers=0, recompute_modules=(), offload_layers=0)
        # DeepEP and HybridEP need RDMA between nodes, which A3 Mega's network does not have.
        reaches = layout.ep > 1 and (
            layout.ep * layout.etp <= sized.gpus_per_node or machine_of(sized)["plugin"] == "gib"
        )
        dispatchers = [name for name in self._dispatchers if reaches or name in ("", own.dispatcher)]
        overlaps = [on for on in self._overlaps if not on or (layout.ep > 1 and (layout.pp == 1 or layout.vp > 1))]
        for dispatcher, overlap, (graphs, scope) in itertools.product(dispatchers, overlaps, self._graphs):
            tuning = dataclasses.replace(
                plain, fsdp=fsdp, dispatcher=dispatcher, a2a_overlap=overlap, graphs=graphs, graph_scope=scope
            )
            # Only the preset's own dispatcher gives experts the fixed shapes that a whole iteration's graph needs.
            unshaped = tuning.full_iteration_graph and dispatcher != own.dispatcher
            if not (graphs and fsdp) and not unshaped:
                yield tuning

    def modules(self) -> list[tuple[str, ...]]:
        """What to recompute, from the cheapest."""
        model = self._model
        scores = ("core_attn",) if model.unfused_attention else ()
        if not model.experts:
            return [modules for modules in (scores, (*scores, "mlp")) if modules]
        up = (*scores, "mla_up_proj") if model.kv_lora_rank else ()
        return [modules for modules in (up, (*up, "layernorm", "moe_act")) if modules]

    def offloads(self, sized: Run) -> bool:
        return sized.layout.pp == 1 and bool(self._own.offload_layers or (self._tries_new and not self._model.experts))


def _fsdp_is_fixed(run: Run) -> bool:
    """FSDP has a checkpoint format of its own, and run_script.py cannot turn it off."""
    if run.checkpoint.load_from or run.checkpoint.pretrained or run.finetune.source or run.export.folder:
        return True
    if (run.mode, run.task) != ("benchmark", "pretrain") or engine_of(run).old_core:
        return True
    return bool(run.preset and run.preset.fsdp and starts_from_script(run))


def values_for(tuning: Tuning) -> dict[str, Any]:
    """The values that ask for this tuning, by their keys under `training`."""
    return {
        "fsdp": tuning.fsdp,
        "offloadLayers": tuning.offload_layers,
        "recompute.layers": tuning.recompute_layers,
        "recompute.modules": list(tuning.recompute_modules),
        "cudaGraphs": tuning.graphs or False,
        "cudaGraphScope": list(tuning.graph_scope) if tuning.graphs else None,
        "moe.dispatcher": tuning.dispatcher or "alltoall",
        "moe.overlap": tuning.a2a_overlap,
    }


def changed_values(run: Run, tuning: Tuning) -> dict[str, Any]:
    """The values that give the run this tuning. Settings that depend on each other are given together."""
    old, new = values_for(run.tuning), values_for(tuning)
    changed = {key for key in new if new[key] != old[key]}
    for together in ({"recompute.layers", "recompute.modules"}, {"cudaGraphs", "cudaGraphScope"}):
        if changed & together:
            changed |= together
    if changed and not tuning.graphs and run.preset and run.preset.graphs not in ("", "none"):
        # `resolve()` turns a preset's graphs off for FSDP or recomputation. Without those they would come back.
        changed.add("cudaGraphs")
    return {key: value for key, value in new.items() if key in changed and (value is not None or key in run.asked)}
