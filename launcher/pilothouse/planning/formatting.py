"""Formats a forecast for the terminal."""

from collections.abc import Iterator

from rich.filesize import decimal

from pilothouse.planning.cost.budget import own_tokens
from pilothouse.planning.cost.memory import GIB, HostMemory, Memory
from pilothouse.planning.cost.published import PublishedRun
from pilothouse.planning.forecast import TIE, Forecast, data_parallel_size, microbatch_count
from pilothouse.planning.placement import ParallelGroup, Placement
from pilothouse.values.site import dollars
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.spec.checkpoints import LONG_RUN_S, SET_ASIDE_KEPT, STEPS_BEFORE_RESUME_TEST
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

_BAR_WIDTH = 40


def summary_rows(forecast: Forecast) -> list[tuple[str, str]]:
    """A heading and a line each; a section's further lines have no heading."""
    plan, run = forecast.plan, forecast.plan.run
    sections = {
        "Run": [_run(run)],
        "Model": list(model_lines(run)),
        "Data": list(_data(run, plan.data)),
        "Training": list(_training(run)),
        "Layout": [_layout(run)] if engine_of(run).built_in else [],
        "Memory": [*_memory(run, plan.memory, plan.memory_note), *_host(plan.host)],
        "Placement": list(_placement(run, plan.placement)),
        "Speed": list(_speed(forecast)),
        "Budget": list(budget_lines(forecast)),
        "Saves": list(_saves(forecast)),
    }
    rows = []
    for title, lines in sections.items():
        rows += [(title if number == 0 else "", line) for number, line in enumerate(lines)]
    return rows


def _run(run: Run) -> str:
    if run.model:
        what = f"{run.model.name} {run.task}"
    else:
        what = "the probe" if engine_of(run).only_probes else "your launcher"
    if run.precision:
        what += f" in {run.precision}"
    return f"{what} on {gpus_label(run, run.gpus)}, {run.engine} engine"


def gpus_label(run: Run, count: int) -> str:
    unit = "rank" if run.platform.name == "local" else f"{run.platform.gpu_name} GPU"
    return f"{counted(count, unit)} ({run.platform.name})"


def model_lines(run: Run) -> Iterator[str]:
    model = run.model
    if not (model and model.total_params):
        return
    line = f"{model.total_params:,} parameters"
    if model.active_params < model.total_params:
        line += f", {model.active_params:,} active for each token"
    if any(setting.startswith("model.") for setting in run.overridden.values()):
        line += ", before the overrides of its shape"
    yield line
    if model.mtp_layers:
        yield "multi-token prediction is trained too, and is not in this count"


def _data(run: Run, sampled: tuple[str, ...]) -> Iterator[str]:
    yield from sampled
    if run.origin.step and run.steps:
        steps = f"{counted(run.own_steps, 'step')}, from step {run.origin.step:,} to {run.steps:,}"
        yield f"{own_tokens(run):,} tokens take {steps}"
    elif run.tokens:
        yield f"{run.tokens:,} tokens take {counted(run.steps, 'step')}"
    elif run.epochs and run.steps:
        yield f"by an estimate from its size, it takes {counted(run.steps, 'step')}"
    elif run.epochs:
        way_out = "" if run.phase.name else "; --tokens gives a budget before that"
        yield f"the steps are counted once it is prepared{way_out}"


def start_of(run: Run) -> str:
    if run.phase.parent:
        return f"the phase {run.phase.parent}, and inherits its {run.checkpoint.inherit}"
    return run.checkpoint.load_from or run.checkpoint.pretrained or run.finetune.source or "random weights"


def _training(run: Run) -> Iterator[str]:
    """The values that decide what is learnt, each with its source."""
    if run.mode != "train" or not run.preset:
        return
    yield f"starts from {start_of(run)}"
    tokens = run.global_batch_size * run.sequence_length
    lines = {
        "learningRate": f"peak rate {run.learning_rate:g}" if run.learning_rate else "",
        "globalBatchSize": f"batch of {tokens:,} tokens",
        "warmupSteps": f"warm-up of {counted(run.warmup_steps, 'step')}" if run.warmup_steps else "",
        "epochs": counted(run.epochs, "epoch") if run.epochs else "",
    }
    for key, line in lines.items():
        if line:
            yield f"{line}: {run.sources.get(key, 'as given' if key in run.asked else 'the default')}"
    if run.task == "dpo":
        yield f"{counted(run.global_batch_size // 2, 'pair')} a step, with beta {run.dpo.beta:g}"
        yield "times are for pairs of the full length, and a budget includes the reference model's pass over them"


def _layout(run: Run) -> str:
    dp, microbatches = data_parallel_size(run), microbatch_count(run)
    sizes = " ".join(filter(None, (run.layout.label(), f"DP{dp}" if dp else "", tuning_label(run))))
    each = f"{counted(microbatches, 'microbatch', 'microbatches')} of" if microbatches else "micro batch"
    return f"{sizes}; batch {run.global_batch_size} x {run.sequence_length} tokens, {each} {run.micro_batch_size}"


def tuning_label(run: Run) -> str:
    tuning = run.tuning
    words = []
    if tuning.fsdp:
        words.append("FSDP")
    if tuning.recompute_layers:
        words.append(f"recompute {counted(tuning.recompute_layers, 'layer')}")
    elif tuning.recompute_modules:
        words.append(f"recompute {'+'.join(tuning.recompute_modules)}")
    if tuning.offload_layers:
        words.append(f"offload {counted(tuning.offload_layers, 'layer')}")
    if tuning.full_iteration_graph:
        words.append("full graph")
    elif tuning.graphs:
        words.append("layer graphs")
    if tuning.dispatcher:
        words.append(tuning.dispatcher)
    if tuning.a2a_overlap:
        words.append("overlap")
    return f"({', '.join(words)})" if words else ""


def bar(share: float, width: int = _BAR_WIDTH) -> str:
    """Plain ASCII, which every terminal and log keeps. A > marks what goes past the end."""
    filled = min(round(share * width), width)
    return f"[{'#' * filled}{'.' * (width - filled)}{'>' if share > 1 else ']'}"


def _memory(run: Run, memory: Memory | None, note: str) -> Iterator[str]:
    if not memory:
        yield f"not estimated: {note}"
        return
    unit, name = (GIB, "GiB") if memory.peak_bytes >= GIB else (2**20, "MiB")
    pool = f" with a CUDA graph's pool of {memory.graph_pool / unit:,.1f}" if memory.graph_pool else ""
    peak = f"{memory.peak_bytes / unit:,.1f} {name}, reserved {memory.reserved_bytes / unit:,.1f}{pool}"
    if memory.verdict:
        yield f"{bar(memory.share)} {memory.share:.0%}, {memory.verdict}"
        peak += f", of {memory.usable_bytes / GIB:.0f} GiB usable"
    where = f" on pipeline rank {memory.pipeline_rank}" if run.layout.pp > 1 else ""
    yield f"estimated peak {peak}{where}" + (f"; no verdict: {note}" if note else "")
    yield ", ".join(f"{part} {size / unit:,.1f}" for part, size in memory.parts.items())


def _host(host: HostMemory | None) -> Iterator[str]:
    if host and host.needed_bytes >= GIB:
        yield f"host memory: each node needs {host.needed_bytes / GIB:,.0f} of its {host.capacity_bytes / GIB:,.0f} GiB"


def _placement(run: Run, placement: Placement) -> Iterator[str]:
    if run.nodes > 1 and run.gpus % run.gpus_per_node:
        yield "not worked out: the GPUs must fill whole nodes first"
        return
    if run.platform.name == "local":
        yield f"{counted(placement.nodes, 'pod')} of {counted(placement.gpus_per_node, 'rank')}, all on this machine"
        return
    nodes = f"{counted(placement.nodes, 'node')} of {counted(placement.gpus_per_node, 'GPU')}"
    if placement.racks:
        size = placement.slice_size
        slices = f"in {counted(placement.nodes // size, 'slice')} of {size}" if size else "with no slices requested"
        racks = f"{counted(placement.racks, 'rack')} of {run.platform.nodes_per_rack}"
        yield f"{nodes} {slices}: at least {racks}, {counted(placement.idle_nodes, 'node')} idle"
    else:
        yield f"{nodes}; NVLink ends at the node"
    if placement.nodes > 1:
        blocks = [("node", placement.gpus_per_node)]
        if placement.racks:
            blocks.append(("slice" if placement.slice_size else "rack", placement.nvlink_gpus))
        yield "; ".join(_ranks(name, size, run.gpus) for name, size in blocks)
    for reach in ("within a node", "within a rack", "across racks", "across nodes"):
        names = [f"{group.name}{group.size}" for group in placement.groups if _reach(group, placement) == reach]
        if names:
            yield f"{reach}: {', '.join(names)}"


def _ranks(name: str, size: int, gpus: int) -> str:
    more = f", {size}-{min(2 * size, gpus) - 1} in {name} 1" if gpus > size else ""
    return f"ranks 0-{size - 1} in {name} 0{more}{', ...' if gpus > 2 * size else ''}"


def _reach(group: ParallelGroup, placement: Placement) -> str:
    if group.crosses_nvlink:
        return "across racks" if placement.racks else "across nodes"
    return "within a rack" if group.crosses_nodes else "within a node"


def _speed(forecast: Forecast) -> Iterator[str]:
    estimate = forecast.estimate
    if not estimate:
        asked = forecast.tokens or forecast.price
        yield f"no estimate{', and so no time to train' if asked else ''}: {forecast.estimate_note}"
        return
    yield (
        f"estimated {estimate.tokens_per_s_per_gpu:,.0f} tokens/s/GPU, {estimate.tflops_per_gpu:,.0f} TFLOP/s/GPU, "
        f"{estimate.step_time_s:,.1f} s a step; likely {estimate.low:,.0f} to {estimate.high:,.0f} tokens/s/GPU"
    )
    if estimate.measured_steps:
        yield f"this follows from {counted(estimate.measured_steps, 'measured step')}"
    elif forecast.plan.run.model and forecast.plan.run.model.gpu_only:
        yield "no run with this model's kinds of layer went into the fit, so speed and memory may be further off"
    if estimate.cost:
        if estimate.quoted or estimate.measured_steps:
            yield f"the planner's own estimate is {estimate.cost.rate:,.0f} tokens/s/GPU"
        parts = ", ".join(f"{name} {share:.0%}" for name, share in estimate.cost.shares.items())
        yield f"time in a step: {parts}"
    if estimate.anchor:
        yield f"{'quoted from' if estimate.quoted else 'compare with'} {_anchor(estimate.anchor)}"


def budget_lines(forecast: Forecast) -> Iterator[str]:
    estimate = forecast.estimate
    budget = forecast.budget(forecast.plan.run, estimate) if estimate else None
    if not (estimate and budget):
        return
    time, hours = _time(estimate.train_time_s(budget.tokens)), _amount(estimate.gpu_hours(budget.tokens))
    yield f"{budget.tokens:.3g} tokens: an estimated {time} and {hours} GPU-hours of steps"
    spares = f", with {budget.spare_gpus} GPUs idle as spares" if budget.spare_gpus else ""
    yield f"{_time(budget.wall_s)} at an expected goodput of {budget.goodput:.1%}{spares}"
    likely = f"{_time(budget.wall.low)} to {_time(budget.wall.high)}"
    if cost := budget.cost:
        yield f"{dollars(cost.value)} at ${budget.price:g} a GPU-hour"
        likely += f", and {dollars(cost.low)} to {dollars(cost.high)}"
    yield f"nine such runs in ten take {likely}"


def _saves(forecast: Forecast) -> Iterator[str]:
    saves = forecast.checkpoints
    if not saves:
        return
    how = "in the background" if saves.background else "blocking"
    yield f"an estimated {decimal(saves.bytes)} every {saves.interval:,} steps ({duration(saves.interval_s)}), {how}"
    yield f"at most {saves.held:,} held: {decimal(saves.held_bytes)}, and {SET_ASIDE_KEPT} more if the run goes back"
    if more := saves.held_for_scores:
        yield f"up to {more:,} more ({decimal(more * saves.bytes)}) if nothing is scored before the end"
    yield (
        f"expected goodput {saves.goodput:.1%}, assuming a stall of {saves.stall_s:.0f} s, "
        f"{saves.faults_per_month:.2g} faults a month, and {saves.restart_s / 60:.0f} min for a restart"
    )
    run = forecast.plan.run
    if not saves.background and "checkpoint.async" not in run.asked and not engine_of(run).old_core:
        yield "training.checkpoint.async=true would raise that; with FSDP it needs nvidia-resiliency-ext in the image"
    if (
        engine_of(run).has_script
        and run.check_checkpoints
        and saves.interval_s / saves.interval * run.own_steps > LONG_RUN_S
    ):
        yield f"it restarts once after step {STEPS_BEFORE_RESUME_TEST}, to test a save and a resume"


def _anchor(row: PublishedRun) -> str:
    regression = ", a known regression" if "regression" in row.note else ""
    return (
        f"NVIDIA's published {row.tokens_per_s_per_gpu:,.0f} tokens/s/GPU on {row.gpus} {row.gpu.upper()} GPUs "
        f"(TP{row.tp} PP{row.pp}, container {row.container}{regression})"
    )


def _time(seconds: float) -> str:
    for name, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {name}"
    return f"{seconds:,.1f} seconds"


def _amount(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:,.1f}"


def suggestion_table(forecast: Forecast) -> tuple[str, list[str], list[list[object]]]:
    """A caption, the header and the rows. The forecast must have suggestions."""
    assert forecast.suggestions
    best, ranks = forecast.suggestions[0][0], forecast.ranks
    caption = f"Layouts for {best.run.gpus} GPUs, fastest first by the estimate."
    if len(set(ranks)) < len(ranks):
        caption += f" A rank with = is a tie: those speeds are within {TIE:.0%}."
    rows: list[dict[str, object]] = []
    for number, (rank, (suggestion, estimate)) in enumerate(zip(ranks, forecast.suggestions, strict=True), 1):
        run, memory = suggestion.run, suggestion.memory
        used = "unknown"
        if memory and memory.verdict:
            used = f"{bar(memory.share, 10)} {memory.share:.0%} {memory.verdict}"
        row: dict[str, object] = {
            "#": number,
            "Rank": f"{rank}=" if ranks.count(rank) > 1 else str(rank),
            "Layout": f"{run.layout.label()} {tuning_label(run)}".strip(),
            "DP": run.dp,
            "MBS": run.micro_batch_size,
            "GBS": run.global_batch_size,
            "Memory": used,
            "Speed": f"{suggestion.rate / best.rate:.0%}",
        }
        if estimate:
            row["Tokens/s/GPU"] = f"{estimate.tokens_per_s_per_gpu:,.0f}"
            if budget := forecast.budget(run, estimate):
                row["Time"] = _time(budget.wall_s)
                row["GPU-hours"] = _amount(budget.billed_gpu_hours)
                if budget.cost_usd is not None:
                    row["Cost"] = dollars(budget.cost_usd)
        rows.append(row)
    return caption, list(rows[0]), [list(row.values()) for row in rows]
