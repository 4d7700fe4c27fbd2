"""Megatron's rules for the parallel sizes and the batch, and the nearest values that obey them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from pilothouse.planning import pipeline
from pilothouse.planning.arithmetic import divisors, either, nearest_multiples
from pilothouse.planning.options import Options, options_of
from pilothouse.planning.placement import experts_span_racks, place
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Model, Run
from pilothouse_pod.spec.sizes import SIZE_SETTINGS, allows_cp, node_size, resized, size_of, value_key

_MAX_NODES = 100_000  # of an indexed Job
_MAX_TRIED = 256  # no parallel size that we propose is larger


@dataclass(frozen=True)
class Breach:
    rule: str
    text: str
    sizes: tuple[str, ...] = ()  # those worth changing, by the names of `resized`
    otherwise: str = ""  # a way out that is not a size


def breaches(run: Run) -> Iterator[Breach]:
    """Every rule that the run breaks. The custom engine has only to fill its nodes."""
    if run.nodes > 1 and run.gpus % run.gpus_per_node:
        yield Breach("nodes", f"workload.gpus={run.gpus} does not fill {run.gpus_per_node}-GPU nodes", ("gpus",))
    if engine_of(run).built_in and run.model:
        options = options_of(run, run.model)
        for rules in (_world,) if run.model.unsized else (_world, _attention, _linear_attention, _experts, _pipeline):
            yield from rules(run, run.model, options)


def _world(run: Run, model: Model, options: Options) -> Iterator[Breach]:
    layout, gbs, mbs = run.layout, run.global_batch_size, run.micro_batch_size
    replica = layout.tp * layout.pp * layout.cp
    if run.gpus % replica:
        text = f"tp={layout.tp} x pp={layout.pp} x cp={layout.cp} = {replica} does not divide workload.gpus={run.gpus}"
        yield Breach("replica", text, ("gpus", "tp", "pp", "cp"))
        return
    interleaved, group = layout.vp > 1 and layout.pp > 1, options.microbatch_group
    by_pp = interleaved and group == layout.pp
    step = mbs * run.dp * (layout.pp if by_pp else 1)
    if gbs % step:
        factors = f"micro batch {mbs} x dp={run.dp}" + (f" x pp={layout.pp} (for interleaving)" if by_pp else "")
        yield Breach("batch", f"the global batch size {gbs} is not a multiple of {factors} = {step}", ("gbs", "mbs"))
    elif interleaved and not by_pp:
        count = gbs // step
        if not layout.pp <= group <= count or 0 < count % group < layout.pp:
            text = (
                f"microbatch_group_size_per_vp_stage={group} must be from pp={layout.pp} to the {count} microbatches, "
                "and leave no last group smaller than pp"
            )
            yield Breach("batch", text, ("gbs",), "remove that override")


def _attention(run: Run, model: Model, options: Options) -> Iterator[Breach]:
    tp, cp, seq, groups = run.layout.tp, run.layout.cp, run.sequence_length, model.kv_groups
    beyond = engine_of(run).tp_beyond_kv_groups  # TP may also be a multiple of the groups
    if model.heads % tp:
        yield Breach("heads", f"tp={tp} does not divide the {model.heads} attention heads of {model.name}", ("tp",))
    elif groups % tp and (not beyond or tp % groups):
        verb = "is neither a divisor nor a multiple of" if beyond else "does not divide"
        yield Breach("groups", f"tp={tp} {verb} the {groups} key-value groups of {model.name}", ("tp",))
    elif model.ffn % tp:
        yield Breach("ffn", f"tp={tp} does not divide the MLP width {model.ffn} of {model.name}", ("tp",))
    elif model.config and run.preset and model.vocab % tp:  # Megatron-Bridge pads only a vocabulary that it derives
        yield Breach("vocabulary", f"tp={tp} does not divide the {model.vocab} tokens of {model.name}", ("tp",))
    if groups and model.heads % groups:
        text = f"the {groups} key-value groups do not divide the {model.heads} attention heads"
        yield Breach("shape", text, otherwise=f"set model.num_query_groups to {_around(groups, divisors(model.heads))}")
    if cp > 1 and seq % (2 * cp):
        yield Breach("context", f"2 x cp={cp} does not divide the sequence length {seq}", ("seq", "cp"))
    elif run.layout.sequence and engine_of(run).megatron and seq // cp % tp and not model.heads % tp:
        text = f"with sequence parallelism, tp={tp} must divide the {seq // cp} tokens that a rank holds of a sequence"
        yield Breach("sequence", text, ("seq", "tp"))
    fewest = math.gcd(groups, model.global_kv_groups)
    if cp > 1 and model.unfused_attention:
        yield Breach("unfused", f"the attention of {model.name} has no context parallelism, and cp={cp}", ("cp",))
    elif cp > 1 and model.window and run.config_source == "library" and fewest % (tp * cp):
        text = f"with a sliding window, tp={tp} x cp={cp} must divide the {fewest} key-value groups of {model.name}"
        yield Breach("window", text, ("cp", "tp"))


def _linear_attention(run: Run, model: Model, options: Options) -> Iterator[Breach]:
    tp, cp, groups = run.layout.tp, run.layout.cp, model.linear_groups
    if model.attention_interval and groups % (tp * cp):
        text = f"tp={tp} x cp={cp} does not divide the {groups} Gated DeltaNet key heads of {model.name}"
        yield Breach("linear heads", text, ("tp", "cp"))
    elif model.layer_pattern and groups % tp:
        yield Breach("linear heads", f"tp={tp} does not divide the {groups} Mamba groups of {model.name}", ("tp",))
    elif model.layer_pattern and (model.linear_heads % (tp * cp) or max(groups, tp * cp) % min(groups, tp * cp)):
        text = (
            f"tp={tp} x cp={cp} must divide the {model.linear_heads} Mamba heads of {model.name}, and be a divisor or "
            f"a multiple of its {groups} groups"
        )
        yield Breach("linear heads", text, ("tp", "cp"))


def _experts(run: Run, model: Model, options: Options) -> Iterator[Breach]:
    layout = run.layout
    ep, etp, group = layout.ep, layout.etp, layout.etp * layout.ep * layout.pp
    if ep > 1 and not model.experts:
        yield Breach("dense", f"ep={ep} needs experts, and {model.name} has none", ("ep",))
    elif run.gpus % group and (model.experts or etp != layout.tp):
        text = f"etp={etp} x ep={ep} x pp={layout.pp} = {group} does not divide workload.gpus={run.gpus}"
        yield Breach("expert group", text, ("gpus", "ep", "etp", "pp"))
    elif experts_span_racks(run):
        text = (
            f"HybridEP needs the {ep * etp} GPUs of an expert group (ep={ep} x etp={etp}) on NVLink, but they "
            f"would span racks, because only {place(run).nvlink_gpus} consecutive ranks share one"
        )
        yield Breach("nvlink", text, ("ep",), "use training.moe.dispatcher=alltoall")
    if not model.experts:
        return
    if model.experts % ep:
        yield Breach("experts", f"ep={ep} does not divide the {model.experts} experts of {model.name}", ("ep",))
    if model.linear_biases and etp > 1:
        yield Breach("biases", f"the experts of {model.name} have biases, which rules out etp={etp}", ("etp",))
    elif model.expert_ffn % etp:
        yield Breach("expert ffn", f"etp={etp} does not divide the expert width {model.expert_ffn}", ("etp",))
    if model.topk > model.experts:
        text = f"each token goes to {model.topk} experts, and there are only {model.experts}"
        yield Breach("topk", text, otherwise=f"set model.moe_router_topk to {model.experts} or less")


def _pipeline(run: Run, model: Model, options: Options) -> Iterator[Breach]:
    layout = run.layout
    if layout.vp > 1 and layout.pp == 1:
        yield Breach("interleaving", f"vp={layout.vp} needs pp above 1", ("vp",))
        return
    if model.layer_pattern and (layout.vp > 1 or layout.stages):
        text = f"a model with Mamba layers takes no pipeline layout, and needs vp=1; it has vp={layout.vp}"
        yield Breach("mamba", text, ("vp",), "unset training.parallelism.layout" if layout.stages else "")
        return
    if model.family == "gemma4" and not model.experts and layout.pp > 1:
        yield Breach("one stage", f"Megatron-Bridge builds a dense Gemma 4 only with pp=1, not {layout.pp}", ("pp",))
    try:
        pipeline.split(model, layout, options)
    except pipeline.SplitError as error:
        stages, otherwise = layout.pp * layout.vp, ""
        if options.first_stage_layers is not None or options.last_stage_layers is not None:
            otherwise = "change num_layers_in_first_pipeline_stage and num_layers_in_last_pipeline_stage"
        elif (layout.stages or model.layouts) and stages <= model.layers <= pipeline.MAX_LAYERS:
            written = pipeline.write_layout(model.layers, options.mtp_layers, stages)
            otherwise = f"use --set 'training.parallelism.layout={written}'"
        yield Breach("layers", str(error), ("pp", "vp"), otherwise)


def explain(run: Run, breach: Breach) -> str:
    """The breach, and the changes of a single size that would fix it."""
    before = {found.rule for found in breaches(run)}
    # Tests of the rules that are still broken after a change, from the best outcome to the least that helps.
    goals: list[Callable[[set[str]], bool]] = [
        lambda left: not left,
        lambda left: left <= before - {breach.rule},
        lambda left: breach.rule not in left,
    ]
    broken_after = {name: _broken_after_changing(run, name) for name in breach.sizes}
    changes = []
    for goal in goals:
        for name, outcomes in broken_after.items():
            if values := [value for value, left in outcomes.items() if goal(left)]:
                changes.append(f"{_key(run, name)} to {_around(size_of(run, name), values)}")
        if changes:
            break
    advice = [f"set {', or '.join(changes)}"] if changes else []
    if breach.otherwise:
        advice.append(breach.otherwise)
    if not advice:
        return f"{breach.text}; changing one size is not enough, so see `pilothouse plan --suggest`"
    return f"{breach.text}; {', or '.join(advice)}"


def _broken_after_changing(run: Run, name: str) -> dict[int, set[str]]:
    """For each value worth trying for one size, the rules that the run would then break."""
    broken = {}
    for value in _values_to_try(run, name):
        broken[value] = {breach.rule for breach in breaches(resized(run, **{name: value}))}
    return broken


def _key(run: Run, name: str) -> str:
    """An override beats the value, so it is the one to change."""
    return next((key for key, setting in run.overridden.items() if setting == SIZE_SETTINGS.get(name)), value_key(name))


def _values_to_try(run: Run, name: str) -> Iterable[int]:
    layout, model = run.layout, run.model
    replica = layout.tp * layout.pp * layout.cp
    if name == "gpus":
        step = math.lcm(replica, layout.etp * layout.ep * layout.pp if model and model.experts else layout.etp)
        whole = math.lcm(step, node_size(run))
        near = run.gpus // whole
        most = min(near + 16, _MAX_NODES * node_size(run) // whole)
        return [*range(step, node_size(run), step), *(whole * n for n in range(max(1, near - 16), most + 1))]
    if name == "gbs":
        step = run.micro_batch_size * run.dp
        steps = (step, step * layout.pp)
        return [value for size in steps for value in nearest_multiples(run.global_batch_size, size)]
    if name == "seq":
        step = layout.cp * math.lcm(2 if layout.cp > 1 else 1, layout.tp if layout.sequence else 1)
        return nearest_multiples(run.sequence_length, step)
    if (name == "cp" and not allows_cp(run)) or (name == "vp" and not engine_of(run).megatron):
        return [1]
    if name == "mbs" and run.task != "pretrain" and run.preset:
        return [run.sequences_per_pack]
    if name == "vp":
        return range(1, min(model.layers + 2 if model else 1, _MAX_TRIED) + 1)
    whole = run.global_batch_size if name == "mbs" else run.gpus
    return [size for size in range(1, _MAX_TRIED + 1) if whole % size == 0 or size & (size - 1) == 0]


def _around(value: int, choices: Iterable[int]) -> str:
    """The nearest choice on each side of `value`, as text."""
    choices = sorted(choices)
    below = [n for n in choices if n < value]
    above = [n for n in choices if n > value]
    return either(below[-1:] + above[:1])
