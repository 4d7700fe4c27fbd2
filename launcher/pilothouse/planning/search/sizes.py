"""The parallel sizes and micro batches that a search tries."""

import dataclasses
import itertools
from collections.abc import Iterator

from pilothouse.planning.arithmetic import divisors, nearest_multiples
from pilothouse.planning.options import options_of
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Model, Run
from pilothouse_pod.spec.sizes import FAR_ABOVE, SIZE_SETTINGS, allows_cp, batch_near_useful, default_stages, size_of

_MAX_TP = 8
_MAX_PP = 64
_MAX_VP = 32
_MICRO_BATCHES = (1, 2, 4, 8)
_MIN_TOKENS_PER_CP_RANK = 2048
_MAX_BATCH_CHANGE = 1.25
# Settings that follow from the sizes unless the user gives them.
_DERIVED = ("parallelism.etp", "parallelism.layout", "parallelism.sequence")


def pinned(run: Run, setting: str) -> bool:
    """Whether an override in workload.arguments fixes the setting, so that no --set could change it."""
    return setting in run.overridden.values()


def without_own_choices(run: Run) -> Run:
    """The run as it would be with the values that follow from the sizes set to null."""
    freed = {name for name in _DERIVED if name in run.asked and not pinned(run, name)}
    preset, layout = run.preset, run.layout
    if "parallelism.layout" in freed:
        layout = dataclasses.replace(layout, stages=default_stages(run, layout.pp * layout.vp))
    if "parallelism.etp" in freed:
        layout = dataclasses.replace(layout, etp=(preset.etp if preset else 0) or layout.tp)
    return dataclasses.replace(run, layout=layout, asked=tuple(name for name in run.asked if name not in freed))


def sizes_for(run: Run, model: Model) -> Iterator[dict[str, int]]:
    """Combinations worth checking. Some of them may still break a rule."""
    options, interleaves = options_of(run, model), engine_of(run).megatron

    def choices(name: str, free: list[int]) -> list[int]:
        return [size_of(run, name)] if pinned(run, SIZE_SETTINGS[name]) else free

    factors = divisors(run.gpus)
    no_pipeline = model.tied_embeddings and not interleaves
    deepest = 1 if no_pipeline else min(model.layers, _MAX_PP)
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
        batches_help = run.task == "pretrain" and (cp % 2 or pinned(run, SIZE_SETTINGS["cp"]))
        for vp, mbs in itertools.product(
            choices("vp", [n for n in interleaved if n == 1 or (pp > 1 and interleaves)]),
            choices("mbs", list(_MICRO_BATCHES) if batches_help else [run.sequences_per_pack]),
        ):
            if gbs := _global_batch(run, mbs, dp, pp, vp):
                for ep in choices("ep", _expert_sizes(run, model, pp)):
                    yield {"tp": tp, "pp": pp, "cp": cp, "vp": vp, "ep": ep, "mbs": mbs, "gbs": gbs}


def _expert_sizes(run: Run, model: Model, pp: int) -> list[int]:
    return [n for n in divisors(model.experts or 1) if run.gpus % (n * pp) == 0]


def _global_batch(run: Run, mbs: int, dp: int, pp: int, vp: int) -> int | None:
    """The batch decides what the model learns, so one that the user chose stays. The preset's may be rounded."""
    if run.batch_is_derived:
        is_forced = mbs * dp * pp * run.sequence_length > FAR_ABOVE * run.useful_batch
        can_be_less = mbs > run.sequences_per_pack and not pinned(run, SIZE_SETTINGS["mbs"])
        return None if is_forced and can_be_less else batch_near_useful(run, mbs * dp * pp)
    gbs, step = run.global_batch_size, mbs * dp * (pp if vp > 1 else 1)
    if gbs % step == 0:
        return gbs
    if run.batch_is_fixed or (run.preset and run.gpus == run.preset.gpus):
        return None
    near = min(nearest_multiples(gbs, step), key=lambda size: abs(size - gbs))
    return near if max(near, gbs) <= _MAX_BATCH_CHANGE * min(near, gbs) else None
