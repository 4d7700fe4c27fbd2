"""What a model was made from. This is stored data: later releases must read what an earlier one wrote.

A run keeps its `Lineage` in its checkpoint folder's records, and an export's record is one. It holds a copy of all
that it says of its parents, which may since have changed or gone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pilothouse_pod.spec.run import Span

LINEAGE_FILE = "lineage.json"
RUN, AVERAGE, IMPORTED, CHECKPOINT = "run", "average", "imported", "checkpoint"  # the last has no records of ours
RECORDED, ESTIMATED = "recorded", "estimated"  # from the last settings of a run that an earlier release began


@dataclass(frozen=True, kw_only=True)
class DataSource:
    name: str
    weight: float | None = None


@dataclass(frozen=True, kw_only=True)
class Period:
    """Steps with the same data and settings. They end where the next period begins."""

    after_step: int = 0
    tokens_per_step: int = 0
    skipped: tuple[Span, ...] = ()
    data: tuple[DataSource, ...] = ()
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A run at one step, an average, or weights from elsewhere."""

    kind: str = RUN
    id: str = ""  # the same at every step of a run
    run: str = ""
    programme: str = ""
    phase: str = ""
    location: str = ""
    step: int = 0
    made_from: tuple[str, ...] = ()  # the `key` of each direct parent
    inherited: str = ""  # weights, optimizer or schedule
    task: str = ""
    tokens: int = 0  # that this run trained on
    total_tokens: int = 0  # with its parents', each counted once
    counted: str = ""  # how the tokens were. Empty: they are not known
    data: tuple[DataSource, ...] = ()  # with the settings, those of the last period
    settings: dict[str, str] = field(default_factory=dict)
    periods: tuple[Period, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.id or self.location}@{self.step}"

    def spans(self) -> list[tuple[Period, Span]]:
        ends = [*(period.after_step for period in self.periods[1:]), self.step]
        return [(period, Span(period.after_step + 1, end)) for period, end in zip(self.periods, ends, strict=False)]


@dataclass(frozen=True, kw_only=True)
class Lineage(Weights):
    parents: tuple[Weights, ...] = ()  # and theirs, each before those that it was made from

    def with_parents(self, direct: Sequence["Lineage"]) -> "Lineage":
        listed = [each for parent in direct for each in (Weights(**parent.fields_of(Weights)), *parent.parents)]
        last_of_each = {each.key: each for each in reversed(listed)}
        return replace(self, made_from=tuple(each.key for each in direct), parents=(*reversed(last_of_each.values()),))

    def at(self, step: int) -> "Lineage":
        """The run as it was after that step, with its tokens counted."""
        run = replace(self, step=step, periods=tuple(each for each in self.periods if each.after_step < step))
        tokens = 0
        for period, span in run.spans():
            within = (Span(max(skip.first, span.first), min(skip.last, span.last)) for skip in period.skipped)
            skipped = {each for skip in within for each in skip.steps}
            tokens += period.tokens_per_step * (len(span.steps) - len(skipped))
        most: dict[str, int] = {}
        for parent in self.parents:
            most[parent.id] = max(parent.tokens, most.get(parent.id, 0))
        last = run.periods[-1] if run.periods else Period()
        return replace(
            run, tokens=tokens, total_tokens=tokens + sum(most.values()), data=last.data, settings=last.settings
        )

    def fields_of(self, base: type[Weights]) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(base)}
