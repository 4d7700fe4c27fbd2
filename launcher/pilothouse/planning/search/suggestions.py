"""Searching for the layouts of a run that are valid and fit, best first."""

import bisect
import dataclasses
import heapq
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pilothouse.planning import pipeline
from pilothouse.planning.arithmetic import divisors, nearest_multiples
from pilothouse.planning.cost.memory import Memory, peak_memory
from pilothouse.planning.cost.step_cost import step_cost
from pilothouse.planning.options import options_of
from pilothouse.planning.placement import experts_need_nvlink
from pilothouse.planning.resizing import SETTINGS, allows_cp, default_stages, node_size, resized, size_of, value_key
from pilothouse.planning.rules.feature_rules import feature_problems
from pilothouse.planning.rules.size_rules import breaches
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.run import Model, Run

_MAX_TP = 8
_MAX_PP = 64
_MAX_VP = 32
_MICRO_BATCHES = (1, 2, 4, 8)
_MIN_TOKENS_PER_CP_RANK = 2048
_MAX_BATCH_CHANGE = 1.25
MAX_SHARE = 0.95  # of the usable memory; the rest is for fragmentation
# Settings that follow from the sizes unless the user gives them.
_FOLLOWERS = ("parallelism.etp", "parallelism.layout", "parallelism.sequence")


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    run: Run
    memory: Memory | None  # None where it is not modelled
    rate: float  # of the step-cost model; good only for comparing suggestions
    sets: tuple[str, ...]  # KEY=VALUE, to follow the user's own


def suggest(run: Run, env: Mapping[str, str], limit: int, share: float = MAX_SHARE) -> list[Suggestion]:
    """Of layouts that differ only in VP and micro batch, the best is listed. They use up to `share` of the memory."""
    model = run.model
    if not engine_of(run).built_in or not model or model.unsized:
        return []
    # Memory costs the most to work out, so it is checked only as layouts come to the front.
    order = itertools.count()
    queue = [(-step_cost(option, model).rate, next(order), option) for option in _valid_layouts(run, model, env)]
    heapq.heapify(queue)
    found: dict[tuple[int, ...], Suggestion] = {}
    while queue and len(found) < limit:
        rate, _, option = heapq.heappop(queue)
        kind = (option.layout.tp, option.layout.pp, option.layout.cp, option.layout.ep)
        if kind in found:
            continue
        memory = peak_memory(option, model) if model.modelled else None
        if memory is None or _fits(memory, share):
            found[kind] = Suggestion(run=option, memory=memory, rate=-rate, sets=_sets(run, option))
        elif memory.peak_bytes - memory.activations <= memory.usable_bytes and (
            leaner := _leaner(option, model, env, share)
        ):
            heapq.heappush(queue, (-step_cost(leaner, model).rate, next(order), leaner))
    return list(found.values())


def nearby_gpu_counts(run: Run, env: Mapping[str, str]) -> list[int]:
    """For a run with no layout: the first two of a few likely counts that have one."""
    power = max(1 << (run.gpus.bit_length() - 1), node_size(run))
    counts = sorted({power, 2 * power, 4 * power, run.preset.gpus if run.preset else power} - {run.gpus})
    return list(itertools.islice((gpus for gpus in counts if suggest(resized(run, gpus=gpus), env, 1)), 2))


def _fits(memory: Memory, share: float) -> bool:
    return not memory.capacity_bytes or memory.share <= share


def _valid_layouts(run: Run, model: Model, env: Mapping[str, str]) -> Iterator[Run]:
    base = _without_own_choices(run)
    for sizes in _sizes(run, model):
        option = resized(base, **sizes)
        if not any(breaches(option)) and not any(feature_problems(option, env)):
            yield option


def _pinned(run: Run, setting: str) -> bool:
    """An override in the arguments beats any --set."""
    return setting in run.overridden.values()


def _without_own_choices(run: Run) -> Run:
    """The run as it would be with the values that follow from the sizes set to null."""
    freed = {name for name in _FOLLOWERS if name in run.asked and not _pinned(run, name)}
    preset, layout = run.preset, run.layout
    if "parallelism.layout" in freed:
        layout = dataclasses.replace(layout, stages=default_stages(run, layout.pp * layout.vp))
    if "parallelism.etp" in freed:
        layout = dataclasses.replace(layout, etp=(preset.etp if preset else 0) or layout.tp)
    return dataclasses.replace(run, layout=layout, asked=tuple(name for name in run.asked if name not in freed))


def _sizes(run: Run, model: Model) -> Iterator[dict[str, int]]:
    """Combinations worth checking. The rules have the last word."""
    options, interleaves = options_of(run, model), engine_of(run).megatron

    def choices(name: str, free: list[int]) -> list[int]:
        # Without a memory model, the sizes that the run has are the only ones that we can stand behind.
        return [size_of(run, name)] if _pinned(run, SETTINGS[name]) or not model.modelled else free

    factors = divisors(run.gpus)
    flat = options.fsdp or options.offload_layers or (model.tied_embeddings and not interleaves)
    deepest = 1 if flat else min(model.layers, _MAX_PP)
    widest_cp = max(run.sequence_length // _MIN_TOKENS_PER_CP_RANK, 1) if allows_cp(run) else 1
    slots = model.layers + options.embedding_slot + options.loss_slot
    stage_counts = {*divisors(slots), *map(int, model.layouts), run.layout.pp * run.layout.vp}
    if options.first_stage_layers or options.last_stage_layers:
        stage_counts = set(range(1, min(model.layers, 128) + 1))
    for tp, pp, cp in itertools.product(
        choices("tp", [n for n in factors if n <= _MAX_TP and model.heads % n == 0]),
        choices("pp", [n for n in factors if n <= deepest]),
        choices("cp", [n for n in factors if n <= widest_cp and run.sequence_length % n == 0]),
    ):
        dp, spare = divmod(run.gpus, tp * pp * cp)
        if spare:
            continue
        interleaved = sorted(count // pp for count in stage_counts if count % pp == 0 and count <= pp * _MAX_VP)
        # Halving both an even CP and an even micro batch keeps each rank's tokens, and saves traffic.
        batches_help = run.task == "pretrain" and (cp % 2 or _pinned(run, SETTINGS["cp"]))
        for vp, mbs in itertools.product(
            choices("vp", [n for n in interleaved if n == 1 or (pp > 1 and interleaves)]),
            choices("mbs", list(_MICRO_BATCHES) if batches_help else [1]),
        ):
            if gbs := _batch(run, mbs * dp * (pp if vp > 1 else 1)):
                for ep in choices("ep", _expert_sizes(run, model, pp)):
                    yield {"tp": tp, "pp": pp, "cp": cp, "vp": vp, "ep": ep, "mbs": mbs, "gbs": gbs}


def _expert_sizes(run: Run, model: Model, pp: int) -> list[int]:
    rack = run.platform.nodes_per_rack * run.gpus_per_node
    most = rack if experts_need_nvlink(run) else run.gpus
    return [n for n in divisors(model.experts or 1) if n <= most and run.gpus % (n * pp) == 0]


def _batch(run: Run, step: int) -> int | None:
    """The batch decides what the model learns, so one that the user chose stays. The preset's may be rounded."""
    gbs = run.global_batch_size
    if gbs % step == 0:
        return gbs
    if "globalBatchSize" in run.asked or (run.preset and run.gpus == run.preset.gpus):
        return None
    near = min(nearest_multiples(gbs, step), key=lambda size: abs(size - gbs))
    return near if max(near, gbs) <= _MAX_BATCH_CHANGE * min(near, gbs) else None


def _leaner(run: Run, model: Model, env: Mapping[str, str], share: float) -> Run | None:
    """The run with the least further offload or recomputation that makes it fit."""
    tuning = run.tuning
    saving = ("recompute.layers", "recompute.modules", "offloadLayers", "cudaGraphs", "cudaGraphScope", "moe.overlap")
    if not engine_of(run).megatron or any(_pinned(run, setting) for setting in saving):
        return None
    if tuning.offload_layers:
        counts = range(tuning.offload_layers + 1, model.layers)
    else:
        most = max(stage.count("t") for stage in pipeline.split(model, run.layout, options_of(run, model)))
        counts = range(tuning.recompute_layers + 1, most + 1)

    def saving_on(count: int) -> Run:
        if tuning.offload_layers:
            return dataclasses.replace(run, tuning=dataclasses.replace(tuning, offload_layers=count))
        plain = dataclasses.replace(tuning, recompute_modules=(), a2a_overlap=False)
        if engine_of(run).old_core or not tuning.full_iteration_graph:
            plain = dataclasses.replace(plain, graphs="", graph_scope=())
        return dataclasses.replace(run, tuning=dataclasses.replace(plain, recompute_layers=count))

    def enough(count: int) -> bool:
        return _fits(peak_memory(saving_on(count), model), share)

    if not counts or not enough(counts[-1]):
        return None
    leaner = saving_on(counts[bisect.bisect_left(counts, True, hi=len(counts) - 1, key=enough)])
    return None if any(feature_problems(leaner, env)) else leaner


def _sets(run: Run, option: Run) -> tuple[str, ...]:
    """Every size that was chosen is spelt out, so that the flags mean the same after any of the user's."""
    names = ["gpus", "tp", "pp"]
    names += ["cp", "vp"] if engine_of(run).megatron else []
    names += ["ep"] if option.layout.ep > 1 or run.layout.ep > 1 else []
    names += ["mbs", "gbs"]
    values: dict[str, object] = {
        value_key(name): size_of(option, name) for name in names if not _pinned(run, SETTINGS.get(name, name))
    }
    values |= {f"training.{name}": "null" for name in run.asked if name not in option.asked}
    old, new = run.tuning, option.tuning
    if new.offload_layers != old.offload_layers:
        values["training.offloadLayers"] = new.offload_layers
    if new.recompute_layers != old.recompute_layers:
        values["training.recompute.layers"] = new.recompute_layers
        values |= {"training.recompute.modules": "null"} if "recompute.modules" in run.asked else {}
    if new.graphs != old.graphs:
        values["training.cudaGraphs"] = "false"
        values |= {"training.cudaGraphScope": "null"} if "cudaGraphScope" in run.asked else {}
    if new.a2a_overlap != old.a2a_overlap:
        values["training.moe.overlap"] = "false"
    return tuple(f"{key}={value}" for key, value in values.items())
