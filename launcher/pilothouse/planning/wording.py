"""An outlook in words, for the terminal."""

from collections.abc import Iterator

from rich.filesize import decimal

from pilothouse.planning.cost.memory import GIB, Memory
from pilothouse.planning.cost.published import Row
from pilothouse.planning.cost.throughput import Estimate
from pilothouse.planning.forecast import Outlook, data_parallel_size, microbatch_count
from pilothouse.planning.placement import Group, Placement
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.run import Run
from pilothouse_pod.formats.wording import duration

_BAR_WIDTH = 40


def summary_rows(outlook: Outlook) -> list[tuple[str, str]]:
    """A heading and a line each; a section's further lines have no heading."""
    plan, run = outlook.plan, outlook.plan.run
    sections = {
        "Run": [_run(run)],
        "Model": list(_model(run)),
        "Data": [*plan.data, *[f"{run.tokens:,} tokens take {_count(run.steps, 'step')}"] * bool(run.tokens)],
        "Layout": [_layout(run)] if engine_of(run).built_in else [],
        "Memory": list(_memory(run, plan.memory, plan.memory_note)),
        "Placement": list(_placement(run, plan.placement)),
        "Speed": list(_speed(outlook)),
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
    sizes = " ".join(filter(None, (run.layout.label(), f"DP{dp}" if dp else "", _savings(run))))
    each = f"{_count(microbatches, 'microbatch', 'microbatches')} of" if microbatches else "micro batch"
    return f"{sizes}; batch {run.global_batch_size} x {run.sequence_length} tokens, {each} {run.micro_batch_size}"


def _savings(run: Run) -> str:
    tuning = run.tuning
    recomputed = (
        _count(tuning.recompute_layers, "layer") if tuning.recompute_layers else "+".join(tuning.recompute_modules)
    )
    words = (
        "FSDP" * tuning.fsdp,
        recomputed and f"recompute {recomputed}",
        f"offload {_count(tuning.offload_layers, 'layer')}" * bool(tuning.offload_layers),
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
    peak = f"{memory.peak_bytes / unit:,.1f} {name}"
    if memory.verdict:
        yield f"{bar(memory.share)} {memory.share:.0%}, {memory.verdict}"
        peak += f" of {memory.usable_bytes / GIB:.0f} GiB usable"
    where = f" on pipeline rank {memory.pipeline_rank}" if run.layout.pp > 1 else ""
    yield f"estimated peak {peak}{where}" + (f"; no verdict: {note}" if note else "")
    yield ", ".join(f"{part} {size / unit:,.1f}" for part, size in memory.parts.items())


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


def _reach(group: Group, placement: Placement) -> str:
    if group.crosses_nvlink:
        return "across racks" if placement.racks else "across nodes"
    return "within a rack" if group.crosses_nodes else "within a node"


def _speed(outlook: Outlook) -> Iterator[str]:
    estimate, tokens = outlook.estimate, outlook.tokens
    if not estimate:
        yield f"no estimate{', and so no time to train' if tokens else ''}: {outlook.estimate_note}"
        return
    yield (
        f"estimated {estimate.tokens_per_s_per_gpu:,.0f} tokens/s/GPU, {estimate.tflops_per_gpu:,.0f} TFLOP/s/GPU, "
        f"{estimate.step_time_s:,.1f} s a step"
    )
    yield f"from {_anchor(estimate.anchor)}"
    if tokens:
        time, hours = _training(estimate, tokens)
        yield f"{tokens:.3g} tokens: an estimated {time} and {hours} GPU-hours, without saves or restarts"


def _saves(outlook: Outlook) -> Iterator[str]:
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


def _anchor(row: Row) -> str:
    return (
        f"NVIDIA's published {row.tokens_per_s_per_gpu:,.0f} tokens/s/GPU on {row.gpus} {row.gpu.upper()} GPUs "
        f"(TP{row.tp} PP{row.pp}, container {row.container})"
    )


def _training(estimate: Estimate, tokens: int) -> tuple[str, str]:
    seconds, hours = estimate.train_time_s(tokens), estimate.gpu_hours(tokens)
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, size = next(((name, size) for name, size in units if seconds >= 2 * size), ("seconds", 1))
    return f"{seconds / size:,.1f} {name}", f"{hours:,.{0 if hours >= 100 else 1}f}"


def suggestion_table(outlook: Outlook) -> tuple[str, list[str], list[list[object]]]:
    """A caption, the header and the rows. The outlook must have suggestions."""
    assert outlook.suggestions
    best, anchored = outlook.suggestions[0]
    header = ["#", "Layout", "DP", "MBS", "GBS", "Memory", "Speed"]
    caption = f"Layouts for {best.run.gpus} GPUs, best first. "
    if anchored:
        header += ["Tokens/s/GPU", *(["Time", "GPU-hours"] if outlook.tokens else [])]
        caption += f"Estimates, from {_anchor(anchored.anchor)}."
    else:
        caption += "The order is an estimate from the bubble and communication alone."
    rows: list[list[object]] = []
    for number, (one, estimate) in enumerate(outlook.suggestions, 1):
        run, memory = one.run, one.memory
        used = (
            f"{bar(memory.share, 10)} {memory.share:.0%} {memory.verdict}" if memory and memory.verdict else "unknown"
        )
        label = f"{run.layout.label()} {_savings(run)}".strip()
        rows.append([number, label, run.dp, run.micro_batch_size, run.global_batch_size, used])
        rows[-1].append(f"{one.rate / best.rate:.0%}")
        if estimate:
            rows[-1].append(f"{estimate.tokens_per_s_per_gpu:,.0f}")
            rows[-1] += _training(estimate, outlook.tokens) if outlook.tokens else ()
    return caption, header, rows


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"
