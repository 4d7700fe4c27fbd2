"""Rendering the phases of a programme for an estimate."""

from collections.abc import Mapping
from dataclasses import dataclass

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.values.inputs import value_of
from pilothouse.values.rendering import Rendered, render_all
from pilothouse_pod.spec.allocation import Known


@dataclass(frozen=True)
class Phases:
    rendered: list[Rendered]
    lacks: str = ""  # storage, without which the chart would refuse to install them


def estimated_phases(
    request: Request, known: Mapping[str, Known] | None = None, *, may_be_refused: bool = False
) -> Phases:
    """Their layouts are not checked. A programme may be planned before it has a bucket or mounts."""
    request = request.with_set("checks.layout=false", "estimating=true")
    try:
        return Phases(render_all(request, known=known, may_be_refused=may_be_refused))
    except InputError as refusal:
        if value_of(request, "volumes") and value_of(request, "artifacts.bucket"):
            raise
        lacks = storage_warning(refusal)
    stored = request.with_values({"embedded": True, "artifacts.folder": "/artifacts"})
    return Phases(render_all(stored, known=known, may_be_refused=may_be_refused), lacks)


def storage_warning(refusal: InputError) -> str:
    """With the first of its problems. The others usually have the same cause."""
    first = next((line[2:] for line in str(refusal).splitlines() if line.startswith("- ")), str(refusal))
    return f"before a deployment, the run needs its storage on the cluster: {first}"
