"""Rendering the phases of a programme for an estimate."""

from collections.abc import Mapping
from dataclasses import dataclass

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.values.inputs import value_of
from pilothouse.values.rendering import Rendered, render_all
from pilothouse_pod.spec.allocation import Known

_NO_TOKENIZER = "before a deployment, the run needs a tokenizer; set training.data.tokenizer to a name or a folder"


@dataclass(frozen=True)
class Phases:
    rendered: list[Rendered]
    lacks: tuple[str, ...]  # what an estimate can do without, and an install cannot
    has_storage: bool = True


def estimated_phases(
    request: Request, known: Mapping[str, Known] | None = None, *, may_be_refused: bool = False
) -> Phases:
    """Their layouts are not checked. A programme may be planned before it has a tokenizer, a bucket or mounts."""
    request = request.with_set("checks.layout=false", "estimating=true")
    lacks: tuple[str, ...] = ()
    try:
        phases = render_all(request, known=known, may_be_refused=True)
    except InputError as refusal:
        if value_of(request, "volumes") and value_of(request, "artifacts.bucket"):
            raise
        lacks = (storage_warning(refusal),)
        request = request.with_values({"embedded": True, "artifacts.folder": "/artifacts"})
        phases = render_all(request, known=known, may_be_refused=True)
    has_storage, first = not lacks, phases[0].run
    if not may_be_refused and any(each.run.refusals for each in phases):
        if first.data.raw and not first.data.tokenizer:
            lacks += (_NO_TOKENIZER,)
            request = request.with_set("training.data.tokenizer=not/chosen")
        phases = render_all(request, known=known)  # which raises whatever else is refused
    return Phases(phases, lacks, has_storage)


def storage_warning(refusal: InputError) -> str:
    """With the first of its problems. The others usually have the same cause."""
    first = next((line[2:] for line in str(refusal).splitlines() if line.startswith("- ")), str(refusal))
    return f"before a deployment, the run needs its storage on the cluster: {first}"
