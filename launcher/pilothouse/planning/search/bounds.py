"""An upper bound on the speed of a choice of sizes. It takes a few microseconds, so the search can try them all."""

import dataclasses
import functools
import operator

from pilothouse.planning import pipeline
from pilothouse.planning.cost import layers
from pilothouse.planning.cost.constants import constants_for
from pilothouse.planning.cost.memory import GIB
from pilothouse.planning.cost.step_cost import layer_seconds
from pilothouse.planning.options import options_of
from pilothouse.planning.search.tunings import Tunings
from pilothouse_pod.spec.run import Model, Run
from pilothouse_pod.spec.sizes import resized


class Bounds:
    """A layer's time does not depend on the pipeline, nor a rank's layers on the rest, so each is worked out once."""

    def __init__(self, run: Run, model: Model, tunings: Tunings) -> None:
        self._run, self._model, self._tunings = run, model, tunings
        self._capacity = run.platform.memory_gb * GIB  # 0: unknown
        self._dense = min(layers.dense_layers(run, model), model.layers)
        self._busiest = functools.cache(self._busiest_of)
        self._seconds = functools.cache(self._seconds_of)
        self._ranks = functools.cache(self._ranks_of)

    def best_rate(self, *, fsdp: bool, tp: int, pp: int, cp: int, vp: int, ep: int, mbs: int, gbs: int) -> float:
        """Tokens/s/GPU; 0 for sizes that cannot work."""
        run, ranks = self._run, self._ranks(pp, vp)
        if not ranks or self._model.experts % ep or (fsdp and pp > 1):
            return 0.0
        if 0 < self._capacity < self._least_bytes(run.gpus if fsdp else tp * pp, 1 if fsdp else ep):
            return 0.0
        passes = gbs * tp * pp * cp / (mbs * run.gpus) + (pp - 1) / vp / 2  # uneven stages shorten the bubble
        return gbs * run.sequence_length / run.gpus / (passes * self._busiest(ranks, (tp, cp, ep, mbs)))

    def _busiest_of(self, ranks: frozenset[tuple[int, ...]], flat: tuple[int, int, int, int]) -> float:
        return float(max(sum(map(operator.mul, counts, self._seconds(*flat))) for counts in ranks))

    def _seconds_of(self, tp: int, cp: int, ep: int, mbs: int) -> list[float]:
        flat = resized(self._run, tp=tp, pp=1, cp=cp, vp=1, ep=ep, mbs=mbs)
        flat = dataclasses.replace(flat, tuning=next(self._tunings.fastest_first(flat, False), flat.tuning))
        return layer_seconds(flat, self._model, constants_for(flat))

    def _ranks_of(self, pp: int, vp: int) -> frozenset[tuple[int, ...]]:
        """Each rank's dense layers, MoE layers and output heads."""
        run, model = resized(self._run, pp=pp, vp=vp), self._model
        try:
            stages = pipeline.split(model, run.layout, options_of(run, model))
        except pipeline.SplitError:
            return frozenset()
        counts = []
        for chunk in pipeline.chunks_of(model, stages, self._dense):
            moe = chunk.moe + chunk.mtp if model.experts else chunk.moe
            counts.append((chunk.dense, moe, chunk.loss + chunk.mtp))
        return frozenset(tuple(map(sum, zip(*counts[rank::pp], strict=True))) for rank in range(pp))

    def _least_bytes(self, ways: int, ep: int) -> float:
        """A lower bound, from the MLPs split `ways` ways: 0.5 bytes for a weight, 2 for its gradient, 6 for Adam."""
        model = self._model
        matrices = 3 if model.gated_mlp else 2
        width = model.expert_latent or model.hidden
        experts = matrices * width * model.experts * model.expert_ffn * (model.layers - self._dense)
        mlps = model.layer_pattern.count("-") if model.layer_pattern else self._dense
        dense = matrices * model.hidden * model.ffn * mlps
        per_gpu = (experts / ep + dense) / ways
        if self._run.trains_adapter:
            return per_gpu * 0.5
        return per_gpu * (0.5 + 2) + (experts + dense) * 6 / self._run.gpus
