"""Formats a programme's forecast for the terminal."""

from pilothouse.planning import formatting
from pilothouse.planning.programme import PhaseForecast, Programme, SourceUse
from pilothouse.values.site import dollars
from pilothouse_pod.records.formatting import counted

Table = list[dict[str, str]]  # its rows, each by the columns' titles
_UNKNOWN = "unknown"


def summary_rows(programme: Programme) -> list[tuple[str, str]]:
    first = programme.phases[0]
    run = first.run
    where = f"up to {formatting.gpus_label(run, programme.gpus)}"
    lines = {
        "Programme": f"{run.model.name if run.model else run.name} in {counted(len(programme.phases), 'phase')} on "
        f"{where}, {run.engine} engine",
        "Model": next(formatting.model_lines(run), ""),
        "Start": formatting.start_of(run),
    }
    return [(title, line) for title, line in lines.items() if line]


def tables(programme: Programme) -> list[Table]:
    """What each phase learns, what it takes, and what is read."""
    least = "at least " if programme.uncounted else ""
    steps, tokens = programme.total(lambda each: each.run.own_steps), programme.total(lambda each: each.forecast.tokens)
    days, cost = programme.days, programme.cost
    learning = [*map(_learning, programme.phases)]
    learning.append({"Phase": "total", "Steps": _number(steps, least), "Tokens": _tokens(tokens, least)})
    costs = [*map(_cost, programme.phases)]
    for title, end in (("total", "value"), ("likely from", "low"), ("to", "high"))[: 3 if days else 1]:
        in_days, in_dollars = (getattr(each, end) if each else None for each in (days, cost))
        prefix = least if end == "value" else ""
        costs.append({"Phase": title, "Days": _days(in_days, prefix), "Cost": _dollars(in_dollars, prefix)})
    if programme.phases[0].forecast.price is None:
        costs = [{title: cell for title, cell in row.items() if title != "Cost"} for row in costs]
    return [table for table in (learning, costs, [*map(_source, programme.sources)]) if table]


def _learning(phase: PhaseForecast) -> dict[str, str]:
    run = phase.run
    rate = f"peak {run.learning_rate:.3g}" if run.learning_rate else "the trainer's"
    if phase.rates:
        first, last = phase.rates
        peak = [run.learning_rate] if run.learning_rate and run.learning_rate > 1.01 * max(first, last) else []
        rate = " > ".join(f"{each:.3g}" for each in (first, *peak, last))
    return {
        "Phase": phase.name,
        "From": f"{run.phase.parent} ({run.checkpoint.inherit})" if run.phase.parent else "",
        "Task": run.task,
        "Batch": f"{run.global_batch_size} x {run.sequence_length}",
        "Rate": rate,
        "Steps": _number(run.own_steps, "about " if run.epochs else ""),
        "Tokens": _tokens(phase.forecast.tokens, "about " if run.epochs else ""),
    }


def _cost(phase: PhaseForecast) -> dict[str, str]:
    run, memory, estimate = phase.run, phase.forecast.plan.memory, phase.forecast.estimate
    return {
        "Phase": phase.name,
        "GPUs": str(run.gpus),
        "Precision": run.precision,
        "Layout": f"{run.layout.label()} {formatting.tuning_label(run)}".strip(),
        "Memory": f"{memory.share:.0%} {memory.verdict}" if memory and memory.verdict else _UNKNOWN,
        "Tokens/s/GPU": _number(estimate.tokens_per_s_per_gpu if estimate else None),
        "Days": _days(phase.days),
        "Cost": _dollars(phase.cost_usd),
    }


def _source(use: SourceUse) -> dict[str, str]:
    epochs = f"{use.epochs:,.2f}" if use.epochs else _UNKNOWN
    return {"Source": use.name, "Read by": ", ".join(use.phases), "Tokens": _tokens(use.tokens), "Epochs": epochs}


def _number(amount: float | None, prefix: str = "") -> str:
    return f"{prefix}{amount:,.0f}" if amount else _UNKNOWN


def _tokens(amount: float | None, prefix: str = "") -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if amount and amount >= size:
            return f"{prefix}{amount / size:.4g}{unit}"
    return _number(amount, prefix)


def _days(days: float | None, prefix: str = "") -> str:
    if days is None:
        return _UNKNOWN
    return f"{prefix}{days:,.2f}" if days >= 0.01 else "under 0.01"


def _dollars(cost: float | None, prefix: str = "") -> str:
    return _UNKNOWN if cost is None else prefix + dollars(cost)
