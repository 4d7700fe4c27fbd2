"""Giving a request a layout when it needs one. The planner is imported only then, to keep commands quick."""

from collections.abc import Callable, Collection
from typing import TypeVar

from pilothouse.clients.helm import NeedsLayout
from pilothouse.clients.request import Request
from pilothouse.values.inputs import value_of
from pilothouse.values.phases import has_phases

T = TypeVar("T")
_SIZES = ("workload.gpus", "training.sequenceLength", "training.microBatchSize")


def with_layout(
    request: Request,
    work: Callable[[Request], T],
    notify: Callable[[str], None],
    *,
    refit: bool = True,
    as_rendered: Callable[[Request], Request] = lambda request: request,
) -> T:
    """`work` must render before it does anything else, since it is called again if the run has no layout.

    With `refit`, a run in train mode also gets a layout if the preset's does not fit its sizes.
    """
    is_programme = has_phases(request)
    if is_programme and refit:
        return work(with_phase_layouts(request, notify))
    if refit and value_of(request, "training.mode") == "train" and any(value_of(request, key) for key in _SIZES):
        from pilothouse.planning.choosing import layout_that_fits

        if chosen := layout_that_fits(request):
            sets, notice = chosen
            notify(notice)
            return work(request.with_set(sets))
    try:
        return work(request)
    except NeedsLayout:
        from pilothouse.planning.choosing import layout_for, phase_layouts

        whole = as_rendered(request)
        layouts = list(phase_layouts(whole, refit=False)) if is_programme else [layout_for(whole)]
    return work(_with_all(request, layouts, notify))


def with_phase_layouts(request: Request, notify: Callable[[str], None], keep: Collection[str] = ()) -> Request:
    """A programme with a layout in the entry of each phase that has none, or whose preset's does not suit it.

    The phases named in `keep` stay as they are.
    """
    from pilothouse.planning.choosing import phase_layouts

    return _with_all(request, list(phase_layouts(request, refit=True, keep=keep)), notify)


def _with_all(request: Request, layouts: list[tuple[str, str]], notify: Callable[[str], None]) -> Request:
    for sets, notice in layouts:
        notify(notice)
        request = request.with_set(sets)
    return request
