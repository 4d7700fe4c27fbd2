"""Giving a request a layout when it needs one. The planner is imported only then, to keep commands quick."""

from collections.abc import Callable
from typing import TypeVar

from pilothouse.clients.helm import NeedsLayout
from pilothouse.clients.request import Request
from pilothouse.values.inputs import value_of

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
    if refit and value_of(request, "training.mode") == "train" and any(value_of(request, key) for key in _SIZES):
        from pilothouse.planning.choosing import layout_that_fits

        if chosen := layout_that_fits(request):
            sets, notice = chosen
            notify(notice)
            return work(request.with_set(sets))
    try:
        return work(request)
    except NeedsLayout:
        from pilothouse.planning.choosing import layout_for

        sets, notice = layout_for(as_rendered(request))
    notify(notice)
    return work(request.with_set(sets))
