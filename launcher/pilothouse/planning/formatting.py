"""A forecast in words, for the terminal."""

from collections.abc import Iterator

from rich.filesize import decimal

from pilothouse.planning.cost.memory import GIB, HostMemory, Memory
from pilothouse.planning.cost.published import PublishedRun
from pilothouse.planning.forecast import TIE, Forecast, data_parallel_size, microbatch_count
from pilothouse.planning.placement import ParallelGroup, Placement
from pilothouse.values.site import dollars
from pilothouse_pod.records.formatting import duration
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

_BAR_WIDTH = 40


def summary_rows(outlook: Forecast) -> list[tuple[str, str]]:
    """A heading and a line each; a section's further lines have no heading."""
    plan, run = outlook.plan, outlook.plan.run
    sections = {
        "Run": [_run(run)],
        "Model": list(_model(run)),
        "Data": [*plan.data, *[f"{run.tokens:,} tokens take {_count(run.steps, 'step')}"] * bool(run.tokens)],
        "Layout": [_layout(run)] if engine_of(run).built_in else [],
        "Memory": [*_memory(run, plan.memory, plan.memory_note), *_host(plan.host)],
        "Placement": list(_placement(run, plan.placement)),
        "Speed": list(_speed(outlook)),
        "Budget": list(_budget(outlook)),
        "Saves": list(_saves(outlook)),
    }
    return [("" if i else title, line) for title, lines in sections.items() for i, line in enumerate(lines)]


def _run(run: Run) -> str:
    what = (
        f"{run.model.name} {run.task}" if run.model else "the probe" if engine_of(run).only_probes else "your launcher"
    )
    what += f" in {run.precision}" if run.precision else ""
    unit = "rank" if run.platform.name == "local" else f"{run.platform.gpu_name} GPU"
    return f"{what} on {_count(run.gpus, unit)} ({run.platform.name}), {run.engine} engine"


def _model(run: Run) -> Iterator[str]:
    if (model := run.model) and model.total_params:
        active = f", {model.active_params:,} active for each token" * (model.active_params < model.total_params)
        changed = any(setting.startswith("model.") for setting in run.overridden.values())
        yield f"{model.total_params:,} parameters{active}{', before the overrides of its shape' * changed}"
        if model.mtp_layers:
            yield "multi-token prediction is trained too, and is not in this count"


def _layout(run: Run) -> str:
    dp, microbatches = data_parallel_size(run), microbatch_count(run)
    sizes = " ".join(filter(None, (run.layout.label(), f"DP{dp}" if dp else "", tuning_label(run))))
    each = f"{_count(microbatches, 'microbatch', 'microbatches')} of" if microbatches else "micro batch"
    return f"{sizes}; batch {run.global_batch_size} x {run.sequence_length} tokens, {each} {run.micro_batch_size}"


def tuning_label(run: Run) -> str:
    tuning = run.tuning
    recomputed = (
        _count(tuning.recompute_layers, "layer") if tuning.recompute_layers else "+".join(tuning.recompute_modules)
    )
    words = (
        "FSDP" * tuning.fsdp,
        recomputed and f"recompute {recomputed}",
        f"offload {_count(tuning.offload_layers, 'layer')}" * bool(tuning.offload_layers),
        "full graph" if tuning.full_iteration_graph else "layer graphs" * bool(tuning.graphs),
        tuning.dispatcher,
        "overlap" * tuning.a2a_overlap,
    )
    return f"({', '.join(filter(None, words))})" if any(words) else ""


def bar(share: float, width: int = _BAR_WIDTH) -> str:
    """Plain ASCII, which every terminal and log keeps. A > marks what goes past the end."""
    filled = min(round(share * width), width)
    return f"[{'#' * filled}{'.' * (width - filled)}{'>' if share > 1 else ']'}"


def _memory(run: Run, memory: Memory | None, note: str) -> Iterator[str]:
    if not memory:
        yield f"not estimated: {note}"
        return
    unit, name = (GIB, "GiB") if memory.peak_bytes >= GIB else (2**20, "MiB")
    pool = f" with a CUDA graph's pool of {memory.graph_pool / unit:,.1f}" * bool(memory.graph_pool)
    peak = f"{memory.peak_bytes / unit:,.1f} {name}, reserved {memory.reserved_bytes / unit:,.1f}{pool}"
    if memory.verdict:
        yield f"{bar(memory.share)} {memory.share:.0%}, {memory.verdict}"
        peak += f", of {memory.usable_bytes / GIB:.0f} GiB usable"
    where = f" on pipeline rank {memory.pipeline_rank}" if run.layout.pp > 1 else ""
    yield f"estimated peak {peak}{where}" + (f"; no verdict: {note}" if note else "")
    yield ", ".join(f"{part} {size / unit:,.1f}" for part, size in memory.parts.items())


def _host(host: HostMemory | None) -> Iterator[str]:
    if host and host.needed_bytes >= GIB:
        yield f"each node pins {host.needed_bytes / GIB:,.0f} of its own {host.capacity_bytes / GIB:,.0f} GiB"


def _placement(run: Run, placement: Placement) -> Iterator[str]:
    if run.nodes > 1 and run.gpus % run.gpus_per_node:
        yield "not worked out: the GPUs must fill whole nodes first"
        return
    if run.platform.name == "local":
        yield f"{_count(placement.nodes, 'pod')} of {_count(placement.gpus_per_node, 'rank')}, all on this machine"
        return
    nodes = f"{_count(placement.nodes, 'node')} of {_count(placement.gpus_per_node, 'GPU')}"
    if placement.racks:
        size = placement.slice_size
        slices = f"in {_count(placement.nodes // size, 'slice')} of {size}" if size else "with no slices requested"
        racks = f"{_count(placement.racks, 'rack')} of {run.platform.nodes_per_rack}"
        yield f"{nodes} {slices}: at least {racks}, {_count(placement.idle_nodes, 'node')} idle"
    else:
        yield f"{nodes}; NVLink ends at the node"
    if placement.nodes > 1:
        blocks = [("node", placement.gpus_per_node)]
        blocks += [("slice" if placement.slice_size else "rack", placement.nvlink_gpus)] * bool(placement.racks)
        yield "; ".join(_ranks(name, size, run.gpus) for name, size in blocks)
    for reach in ("within a node", "within a rack", "across racks", "across nodes"):
        if names := [f"{group.name}{group.size}" for group in placement.groups if _reach(group, placement) == reach]:
            yield f"{reach}: {', '.join(names)}"


def _ranks(name: str, size: int, gpus: int) -> str:
    more = f", {size}-{min(2 * size, gpus) - 1} in {name} 1" if gpus > size else ""
    return f"ranks 0-{size - 1} in {name} 0{more}{', ...' if gpus > 2 * size else ''}"


def _reach(group: ParallelGroup, placement: Placement) -> str:
    if group.crosses_nvlink:
        return "across racks" if placement.racks else "across nodes"
    return "within a rack" if group.crosses_nodes else "within a node"


def _speed(outlook: Forecast) -> Iterator[str]:
    estimate = outlook.estimate
    if not estimate:
        asked = outlook.tokens or outlook.price
        yield f"no estimate{', and so no time to train' if asked else ''}: {outlook.estimate_note}"
        return
    yield (
        f"estimated {estimate.tokens_per_s_per_gpu:,.0f} tokens/s/GPU, {estimate.tflops_per_gpu:,.0f} TFLOP/s/GPU, "
        f"{estimate.step_time_s:,.1f} s a step; likely {estimate.low:,.0f} to {estimate.high:,.0f} tokens/s/GPU"
    )
    if estimate.cost:
        parts = ", ".join(f"{name} {share:.0%}" for name, share in estimate.cost.shares.items())
        yield f"the model gives {estimate.cost.rate:,.0f}: {parts}" if estimate.quoted else f"by the model: {parts}"
    if estimate.anchor:
        yield f"{'quoted from' if estimate.quoted else 'compare'} {_anchor(estimate.anchor)}"


def _budget(outlook: Forecast) -> Iterator[str]:
    estimate = outlook.estimate
    if not (estimate and (budget := outlook.budget(outlook.plan.run, estimate))):
        return
    time, hours = _time(estimate.train_time_s(budget.tokens)), _amount(estimate.gpu_hours(budget.tokens))
    yield f"{budget.tokens:.3g} tokens: an estimated {time} and {hours} GPU-hours of steps"
    spares = f", with {budget.spare_gpus} GPUs idle as spares" * bool(budget.spare_gpus)
    yield f"{_time(budget.wall_s)} at an expected goodput of {budget.goodput:.1%}{spares}"
    if budget.cost_usd is not None:
        least, most = (budget.cost_usd * estimate.tokens_per_s_per_gpu / rate for rate in (estimate.high, estimate.low))
        yield f"{dollars(budget.cost_usd)} at ${budget.price:g} a GPU-hour; likely {dollars(least)} to {dollars(most)}"


def _saves(outlook: Forecast) -> Iterator[str]:
    if not (saves := outlook.checkpoints):
        return
    how = "in the background" if saves.background else "blocking"
    yield f"an estimated {decimal(saves.bytes)} every {saves.interval:,} steps ({duration(saves.interval_s)}), {how}"
    yield f"at most {saves.held:,} held: {decimal(saves.held_bytes)}"
    yield (
        f"expected goodput {saves.goodput:.1%}, assuming a stall of {saves.stall_s:.0f} s, "
        f"{saves.faults_per_month:.2g} faults a month, and {saves.restart_s / 60:.0f} min for a restart"
    )
    run = outlook.plan.run
    if not saves.background and "checkpoint.async" not in run.asked and not engine_of(run).old_core:
        yield "training.checkpoint.async=true would raise that; it is untried with FP8 or FSDP, so test a resume first"


def _anchor(row: PublishedRun) -> str:
    return (
        f"NVIDIA's published {row.tokens_per_s_per_gpu:,.0f} tokens/s/GPU on {row.gpus} {row.gpu.upper()} GPUs "
        f"(TP{row.tp} PP{row.pp}, container {row.container}{', a known regression' * ('regression' in row.note)})"
    )


def _time(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, size = next(((name, size) for name, size in units if seconds >= 2 * size), ("seconds", 1))
    return f"{seconds / size:,.1f} {name}"


def _amount(hours: float) -> str:
    return f"{hours:,.{0 if hours >= 100 else 1}f}"


def suggestion_table(outlook: Forecast) -> tuple[str, list[str], list[list[object]]]:
    """A caption, the header and the rows. The outlook must have suggestions."""
    assert outlook.suggestions
    best, ranks = outlook.suggestions[0][0], outlook.ranks
    caption = f"Layouts for {best.run.gpus} GPUs, best first by the model."
    caption += f" Those with one rank are within {TIE:.0%}, which is a tie." * (len(set(ranks)) < len(ranks))
    rows: list[dict[str, object]] = []
    for number, (rank, (one, estimate)) in enumerate(zip(ranks, outlook.suggestions, strict=True), 1):
        run, memory = one.run, one.memory
        used = (
            f"{bar(memory.share, 10)} {memory.share:.0%} {memory.verdict}" if memory and memory.verdict else "unknown"
        )
        row: dict[str, object] = {"#": number, "Rank": f"{rank}{'=' * (ranks.count(rank) > 1)}"}
        row |= {
            "Layout": f"{run.layout.label()} {tuning_label(run)}".strip(),
            "DP": run.dp,
            "MBS": run.micro_batch_size,
        }
        row |= {"GBS": run.global_batch_size, "Memory": used, "Speed": f"{one.rate / best.rate:.0%}"}
        if estimate:
            row["Tokens/s/GPU"] = f"{estimate.tokens_per_s_per_gpu:,.0f}"
        if estimate and (budget := outlook.budget(run, estimate)):
            row |= {"Time": _time(budget.wall_s), "GPU-hours": _amount(budget.billed_gpu_hours)}
            row |= {} if budget.cost_usd is None else {"Cost": dollars(budget.cost_usd)}
        rows.append(row)
    return caption, list(rows[0]), [list(row.values()) for row in rows]


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"
