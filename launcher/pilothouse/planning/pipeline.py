"""How layers are divided among pipeline stages, how many microbatches a stage holds at once, and how long it idles."""

import functools
import itertools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.planning.options import Options
from pilothouse_pod.spec.run import Layout, Model, Run

MAX_LAYERS = 10_000  # and the longest layout string, written out


class SplitError(ValueError):
    """The layers cannot be put on the stages. The message says why."""


@dataclass(frozen=True)
class Chunk:
    """One virtual stage. Stage i runs on pipeline rank i % PP."""

    dense: int
    moe: int
    mtp: int
    embedding: bool
    loss: bool


@functools.lru_cache(maxsize=64)
def parse_layout(text: str) -> tuple[str, ...]:
    """The stages of a Megatron layout string, written out: "Et*2|tL" gives ("Ett", "tL")."""
    too_long = SplitError(f"the pipeline layout is longer than {MAX_LAYERS} characters when written out")
    if len(text) > MAX_LAYERS:
        raise too_long
    text = text.replace(",", "")
    for pattern in (r"\(([^()]+)\)\*([0-9]{1,9})", r"(.)\*([0-9]{1,9})"):
        if sum(len(part) * int(times) for part, times in re.findall(pattern, text)) > MAX_LAYERS:
            raise too_long
        text = re.sub(pattern, lambda match: match[1] * int(match[2]), text)
    if stray := re.search("[^EtmL|]", text):
        raise SplitError(f"the pipeline layout has {stray[0]!r}; it takes E, t, m, L, | and repeats such as (tt|)*3")
    return tuple(text.split("|"))


def write_layout(layers: int, mtp_layers: int, stages: int) -> str:
    """A layout string that spreads the layers evenly, with the fewest beside the loss and the embedding."""
    each, spare = divmod(layers, stages)
    fuller = [*range(1, stages - 1), 0][:spare]
    words = [_layers_word(each + 1 if stage in fuller else each) for stage in range(stages)]
    words[0] = "E" + words[0]
    text = ""
    for word, same in itertools.groupby(words[:-1]):
        times = len(list(same))
        text += f"({word}|)*{times}" if times > 1 else f"{word}|"
    return text + words[-1] + "m" * mtp_layers + "L"


def _layers_word(count: int) -> str:
    return f"t*{count}" if count > 1 else "t" * count


def split(model: Model, layout: Layout, options: Options) -> tuple[str, ...]:
    """Every virtual stage in order, in the letters of a layout string. Raises SplitError."""
    if max(model.layers, layout.pp * layout.vp) > MAX_LAYERS:
        raise SplitError(f"the plan handles at most {MAX_LAYERS} layers and as many pipeline stages")
    if layout.stages:
        return _checked_layout(model, layout, options)
    if options.first_stage_layers is None and options.last_stage_layers is None:
        counts = _even_counts(model, layout, options)
    else:
        counts = _uneven_counts(model, layout, options)
    stages = ["t" * count for count in counts]
    stages[0] = "E" + stages[0]
    stages[-1] += "m" * options.mtp_layers + "L"
    return tuple(stages)


def _even_counts(model: Model, layout: Layout, options: Options) -> list[int]:
    slots, stages = model.layers + options.embedding_slot + options.loss_slot, layout.pp * layout.vp
    if slots % stages:
        counted = [name for name, on in (("embedding", options.embedding_slot), ("loss", options.loss_slot)) if on]
        included = f" ({' and '.join(counted)} included)" if counted else ""
        raise SplitError(
            f"pp={layout.pp} x vp={layout.vp} does not divide the {slots} layers{included} of {model.name}"
        )
    counts = [slots // stages] * stages
    counts[0] -= options.embedding_slot
    counts[-1] -= options.loss_slot
    return counts


def _uneven_counts(model: Model, layout: Layout, options: Options) -> list[int]:
    first = [] if options.first_stage_layers is None else [options.first_stage_layers]
    last = [] if options.last_stage_layers is None else [options.last_stage_layers]
    if 0 in first + last:
        raise SplitError("the first or last pipeline stage is given 0 layers, and needs at least 1")
    layers, ranks = model.layers - sum(first + last), layout.pp - len(first + last)
    if min(layers, ranks) < 0 or bool(layers) != bool(ranks) or (ranks and layers % ranks):
        raise SplitError(
            f"the sizes of the first and last pipeline stages leave {layers} of the {model.layers} layers for "
            f"{ranks} of the pp={layout.pp} stages, which is not an even split"
        )
    per_rank = first + [layers // max(ranks, 1)] * ranks + last
    for count in per_rank:
        if count % layout.vp:
            raise SplitError(f"vp={layout.vp} does not divide a pipeline stage of {count} layers")
    return [count // layout.vp for count in per_rank] * layout.vp


def _checked_layout(model: Model, layout: Layout, options: Options) -> tuple[str, ...]:
    stages = parse_layout(layout.stages)
    flat, faults = "".join(stages), []
    if len(stages) != layout.pp * layout.vp:
        faults.append(f"has {len(stages)} stages and not pp={layout.pp} x vp={layout.vp} = {layout.pp * layout.vp}")
    if not flat.startswith("E") or flat.count("E") > 1:
        faults.append("needs one E, at the start")
    if not flat.endswith("L") or flat.count("L") > 1:
        faults.append("needs one L, at the end")
    if flat.count("t") != model.layers:
        faults.append(f"has {flat.count('t')} decoder layers (t) and not the {model.layers} of {model.name}")
    if flat.count("m") != options.mtp_layers:
        faults.append(f"has {flat.count('m')} MTP layers (m) and not {options.mtp_layers}")
    with_mtp = [index for index, stage in enumerate(stages) if "m" in stage]
    if with_mtp and (len(with_mtp) > 1 or with_mtp[0] < len(stages) - layout.pp or "t" in flat.partition("m")[2]):
        faults.append("needs its MTP layers (m) after the decoder layers, together in a rank's last virtual stage")
    if faults:
        raise SplitError("the pipeline layout " + ", and ".join(faults))
    return stages


def chunks_of(model: Model, stages: tuple[str, ...], dense_layers: int) -> tuple[Chunk, ...]:
    # Llama 4 alternates dense and MoE layers. The others without a pattern put their dense layers first.
    alternating = model.family == "llama4" and 0 < dense_layers < model.layers
    usual = "-E" * model.layers if alternating else "-" * dense_layers + "E" * model.layers
    return _chunks(stages, model.layer_pattern or usual)


@functools.lru_cache(maxsize=256)
def _chunks(stages: tuple[str, ...], pattern: str) -> tuple[Chunk, ...]:
    chunks, start = [], 0
    for stage in stages:
        end = start + stage.count("t")
        moe = pattern.count("E", start, end)
        chunks.append(Chunk(end - start - moe, moe, stage.count("m"), "E" in stage, "L" in stage))
        start = end
    return tuple(chunks)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Megatron's one-forward-one-backward schedule, from pipeline_parallel/schedules.py."""

    pp: int
    vp: int
    microbatches: int
    group: int
    a2a_overlap: bool = False

    def in_flight(self, rank: int) -> int:
        """The most forward passes of a virtual stage that wait for their backward pass."""
        after = self.pp - rank - 1
        warm_up = after
        if self.vp > 1:
            warm_up = 2 * after + (self.vp - 1) * self.group + (1 if self.a2a_overlap else 0)
        return min(warm_up + 1, self.microbatches * self.vp)

    def peak(self, rank: int, sizes: Sequence[float]) -> float:
        """The most that a rank holds, where one pass through its virtual stage i leaves `sizes[i]`."""
        held = self.in_flight(rank)
        if self.vp == 1:
            return held * sizes[0]
        # The steady state repeats with each group, so one group past the warm-up shows all of it.
        count = min(self.microbatches, (held // (self.vp * self.group) + 2) * self.group)
        groups = [min(self.group, count - start) for start in range(0, count, self.group)]
        taken = itertools.accumulate(size for n in groups for size in sizes for _ in range(n))
        freed = itertools.accumulate((size for n in groups for size in sizes[::-1] for _ in range(n)), initial=0.0)
        return float(max(map(operator.sub, itertools.islice(taken, held - 1, None), freed)))

    def idle_s(self, seconds: Sequence[tuple[float, ...]], delay_s: float) -> float:
        """How long the busiest rank waits, where virtual stage i takes `seconds[i]`, forwards and backwards.

        What one stage sends reaches the next `delay_s` later. Two groups are simulated; more add no waiting.
        """
        pp, stages = self.pp, len(seconds)
        if pp == 1:
            return 0.0
        count = min(self.microbatches, 2 * max(self.group, pp))
        # A microbatch takes a step through each stage forwards, and then one through each backwards.
        step_s = [*(each[0] for each in seconds), *(each[1] for each in reversed(seconds))]
        queues = self._queues(count, stages)
        next_step, ready = [0] * count, [0.0] * count  # for each microbatch: its next step, and when that can start
        free = [0.0] * pp  # when each rank ends the work that it has begun
        while any(queues):
            waiting = sum(map(len, queues))
            for rank in (*range(pp), *reversed(range(pp))):
                queue = queues[rank]
                while queue and next_step[queue[-1][0]] == queue[-1][1]:
                    microbatch, step = queue.pop()
                    free[rank] = max(free[rank], ready[microbatch]) + step_s[step]
                    next_step[microbatch] = step + 1
                    # The last stage's backward pass follows its forward pass on the same rank.
                    ready[microbatch] = free[rank] if step == stages - 1 else free[rank] + delay_s
            assert sum(map(len, queues)) < waiting, "the size rules allow no batch on which the schedule deadlocks"
        busiest_s = max(sum(map(sum, seconds[rank::pp])) for rank in range(pp))
        return max(0.0, max(free) - count * busiest_s)

    def _queues(self, count: int, stages: int) -> list[list[tuple[int, int]]]:
        """Each rank's work on `count` microbatches, as pairs of a microbatch and its step, from last to first."""
        pp = self.pp
        groups = [range(start, min(start + self.group, count)) for start in range(0, count, self.group)]
        order = [(microbatch, chunk) for group in groups for chunk in range(self.vp) for microbatch in group]
        queues = []
        for rank in range(pp):
            forwards = [(microbatch, chunk * pp + rank) for microbatch, chunk in order]
            backwards = [(microbatch, stages + chunk * pp + pp - 1 - rank) for microbatch, chunk in order]
            ahead = min(self.in_flight(rank), len(order)) - 1
            steady = itertools.chain.from_iterable(zip(forwards[ahead:], backwards, strict=False))
            queues.append([*forwards[:ahead], *steady, *backwards[len(order) - ahead :]][::-1])
        return queues


def schedule_of(run: Run, options: Options) -> Schedule:
    return Schedule(
        pp=run.layout.pp,
        vp=run.layout.vp,
        microbatches=max(1, run.global_batch_size // (run.micro_batch_size * run.dp)),
        group=options.microbatch_group,
        a2a_overlap=options.a2a_overlap,
    )
