"""The forecast of a programme: one for each phase, their sums, and how often each source is read."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.planning import forecast
from pilothouse.planning.cost.budget import Budget, own_tokens
from pilothouse.planning.cost.likely import NOTHING, Likely, until_the_last
from pilothouse.planning.data_sample import Sample, sample_of, tokens_by_source
from pilothouse.planning.estimated_phases import estimated_phases
from pilothouse.planning.forecast import Forecast, forecast_for
from pilothouse.planning.plan import known_start, make_plan, user_env, with_sample
from pilothouse.planning.time_left import Measurement
from pilothouse.values.phases import in_entry, texts_once
from pilothouse.values.rendering import phase_request, planning_notices
from pilothouse_pod.engines.blend import repeats
from pilothouse_pod.spec.allocation import Known
from pilothouse_pod.spec.curve import curve_of, rate_at
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True)
class PhaseForecast:
    forecast: Forecast
    sample: Sample

    @property
    def run(self) -> Run:
        return self.forecast.plan.run

    @property
    def name(self) -> str:
        return self.run.phase.name

    @cached_property
    def budget(self) -> Budget | None:
        estimate = self.forecast.estimate
        return self.forecast.budget(self.run, estimate) if estimate else None

    @property
    def days(self) -> float | None:
        return self.budget.wall_s / 86400 if self.budget else None

    @property
    def cost_usd(self) -> float | None:
        return self.budget.cost_usd if self.budget else None

    @property
    def rates(self) -> tuple[float, float] | None:
        """Of its first and last steps."""
        run = self.run
        if not run.own_steps or curve_of(run).peak is None:
            return None
        return rate_at(run, run.origin.step + 1), rate_at(run, run.steps)


@dataclass(frozen=True, kw_only=True)
class SourceUse:
    """By the line of phases that reads most of it. Its fields are those of `data_sources` in the JSON."""

    name: str
    phases: tuple[str, ...]
    tokens: int | None
    epochs: float | None


@dataclass(frozen=True, kw_only=True)
class Programme:
    phases: tuple[PhaseForecast, ...]
    lacks: tuple[str, ...]  # before it can be deployed

    def line_to(self, phase: PhaseForecast) -> list[PhaseForecast]:
        """The phases that lead to this one, and itself."""
        parent = next((each for each in self.phases if each.name == phase.run.phase.parent), None)
        return [*(self.line_to(parent) if parent else ()), phase]

    def start_day(self, phase: PhaseForecast) -> float:
        return sum(each.days or 0 for each in self.line_to(phase)[:-1])

    def total(self, amount: Callable[[PhaseForecast], float | None]) -> float | None:
        """Of the phases for which it is known."""
        known = [value for value in map(amount, self.phases) if value]
        return sum(known) if known else None

    @property
    def days(self) -> Likely | None:
        """Until the last has ended."""
        own = {each.name: each.budget.days for each in self.phases if each.budget}
        return until_the_last(own, {each.name: each.run.phase.parent for each in self.phases}) if own else None

    @property
    def cost(self) -> Likely | None:
        costs = [each.budget.cost for each in self.phases if each.budget and each.budget.cost]
        return sum(costs, NOTHING) if costs else None

    def given(self, measurement: Measurement) -> "Programme":
        phases = (dataclasses.replace(each, forecast=each.forecast.given(measurement)) for each in self.phases)
        return dataclasses.replace(self, phases=tuple(phases))

    @property
    def gpus(self) -> int:
        """The most that may train at once: each of a phase's children may be at its largest when the others are."""

        def from_(phase: PhaseForecast) -> int:
            return max(phase.run.gpus, sum(from_(each) for each in self.phases if each.run.phase.parent == phase.name))

        return from_(self.phases[0])

    @property
    def nodes(self) -> int:
        return -(-self.gpus // max(each.run.gpus_per_node for each in self.phases))

    @property
    def uncounted(self) -> list[str]:
        """The phases whose length is not known yet."""
        return [each.name for each in self.phases if not each.run.own_steps]

    @property
    def sources(self) -> list[SourceUse]:
        names = dict.fromkeys(name for each in self.phases for name in tokens_by_source(each.run, each.sample))
        uses = ([_use_of(name, self.line_to(end)) for end in self.phases] for name in names)
        return [max(found, key=lambda use: (use.epochs or 0, use.tokens is None, use.tokens or 0)) for found in uses]

    @property
    def problems(self) -> tuple[str, ...]:
        return texts_once({each.name: each.forecast.plan.problems for each in self.phases})

    @property
    def notices(self) -> tuple[str, ...]:
        return texts_once({each.name: planning_notices(each.run) for each in self.phases})

    @property
    def warnings(self) -> tuple[str, ...]:
        own = texts_once({each.name: each.forecast.plan.warnings for each in self.phases})
        return (*own, *self._own_warnings())

    def _own_warnings(self) -> Iterator[str]:
        in_epochs = {name for each in self.phases if each.run.epochs for name in each.run.data.chat}
        epochs = {use.name: use.epochs for use in self.sources if use.epochs and use.name not in in_epochs}
        yield from (f"over all phases, {text}" for text in repeats(self.phases[0].run, epochs))
        if self.uncounted:
            yield (
                f"the totals leave out {' and '.join(self.uncounted)}: a length in epochs is not known until the data "
                "is prepared, or this machine can read its files"
            )
        untimed = [each for each in self.phases if each.run.own_steps and not each.budget]
        if untimed and self.days:
            names = " and ".join(each.name for each in untimed)
            yield f"the days and dollars leave out {names}: {untimed[0].forecast.estimate_note}"
        yield from self.lacks


def _use_of(name: str, line: list[PhaseForecast]) -> SourceUse:
    readers = [each for each in line if name in tokens_by_source(each.run, each.sample)]
    tokens, epochs = [], []
    for each in readers:
        read, size = tokens_by_source(each.run, each.sample)[name], each.sample.sizes.get(name)
        tokens.append(read)
        epochs.append(each.run.epochs or (read / size if read and size else 0))
    return SourceUse(
        name=name,
        phases=tuple(each.name for each in readers),
        tokens=round(sum(tokens)) if all(tokens) else None,
        epochs=sum(epochs) if all(epochs) else None,
    )


def forecast_programme(
    request: Request, tokens: str | None = None, price: float | None = None, suggestions: int = 0
) -> Programme:
    """All that `pilothouse plan` says of a programme."""
    if tokens is not None:
        raise InputError(
            f"--tokens {tokens:.40} would be the length of one run, and each phase has its own; "
            f"to change one, write --set '{in_entry(0, 'training.tokens')}=VALUE'"
        )
    found = estimated_phases(request)
    runs = [each.run for each in found.rendered]
    samples = [sample_of(run if found.has_storage else dataclasses.replace(run, embedded=False)) for run in runs]
    known = {
        run.phase.name: dataclasses.replace(known_start(run), sequences=sample.sequences)
        for run, sample in zip(runs, samples, strict=True)
    }
    if any(each != Known() for each in known.values()):
        found = estimated_phases(request, known)
    phases = []
    for index, (rendered, sample) in enumerate(zip(found.rendered, samples, strict=True)):
        plan = with_sample(make_plan(rendered.run, user_env(rendered)), sample)
        alone = phase_request(request, rendered) if suggestions else None
        own = forecast_for(
            plan, tokens=own_tokens(plan.run) or None, suggestions=suggestions, price=price, request=alone
        )
        phases.append(PhaseForecast(_for_entry(own, index), sample))
    return Programme(phases=tuple(phases), lacks=found.lacks)


def _for_entry(own: Forecast, index: int) -> Forecast:
    """With suggestions whose flags change that entry of `phases`."""
    if not own.suggestions:
        return own
    suggestions = tuple(
        (dataclasses.replace(each, sets=tuple(in_entry(index, item) for item in each.sets)), estimate)
        for each, estimate in own.suggestions
    )
    return dataclasses.replace(own, suggestions=suggestions)


def to_json(programme: Programme) -> dict[str, Any]:
    """A field that has no sum is the first phase's."""
    phases = [_phase_json(programme, each) for each in programme.phases]
    first = forecast.to_json(programme.phases[0].forecast)
    totals = forecast.ranges_json(programme.days, programme.cost)
    if first["estimate"]:
        for key in ("train_time_s", "gpu_hours"):
            first["estimate"][key] = round(sum((each["estimate"] or {}).get(key) or 0 for each in phases), 3) or None
        first["estimate"] |= totals
    return first | {
        "valid": not programme.problems,
        "problems": list(programme.problems),
        "warnings": list(programme.warnings),
        "notices": list(programme.notices),
        "gpus": programme.gpus,
        "nodes": programme.nodes,
        "steps": programme.total(lambda each: each.run.own_steps),
        "tokens": programme.total(lambda each: each.forecast.tokens),
        **totals,
        "uncounted": programme.uncounted,
        "data_sources": [dataclasses.asdict(use) for use in programme.sources],
        "phases": phases,
    }


def _phase_json(programme: Programme, phase: PhaseForecast) -> dict[str, Any]:
    run, budget, (first_rate, last_rate) = phase.run, phase.budget, phase.rates or (None, None)
    own = {key: value for key, value in forecast.to_json(phase.forecast).items() if key != "phases"}
    return {
        "name": phase.name,
        "parent": run.phase.parent or None,
        "inherit": run.checkpoint.inherit or None,
        "start_day": round(programme.start_day(phase), 4),
        **forecast.ranges_json(budget.days if budget else None, budget.cost if budget else None),
        "first_learning_rate": first_rate,
        "last_learning_rate": last_rate,
        **own,
    }
