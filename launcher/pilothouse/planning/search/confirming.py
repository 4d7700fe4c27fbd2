"""The search resizes runs without Helm, so the chart has the last word on what it finds."""

import itertools
from collections.abc import Iterator

from pilothouse.clients.request import Request
from pilothouse.planning.search.suggestions import Suggestion, best_first
from pilothouse.values.rendering import resolve_changes
from pilothouse_pod.formats.run import Run

_STRICT = {"checks.layout": True, "estimating": True}  # so that every refusal comes from the last step
_ROUNDS = 4  # each is a call of Helm


def effect_of(run: Run) -> tuple[object, ...]:
    return run.gpus, run.layout, run.tuning, run.global_batch_size, run.micro_batch_size


def confirmed(request: Request, found: Iterator[Suggestion], limit: int) -> list[Suggestion]:
    """The first `limit` whose values, after the request's, the chart resolves to that very run."""
    kept: list[Suggestion] = []
    for round_ in range(_ROUNDS):
        if len(kept) >= limit or not (batch := list(itertools.islice(found, (limit - len(kept)) * 2**round_))):
            break
        runs = resolve_changes(request, [{**one.values, **_STRICT} for one in batch])
        kept += [one for one, run in zip(batch, runs, strict=True) if run and effect_of(run) == effect_of(one.run)]
    return best_first(kept)[:limit]
