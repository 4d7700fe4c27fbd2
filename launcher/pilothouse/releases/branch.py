"""`pilothouse branch`: the request for a run that goes on from another's checkpoint, and what it will do."""

import contextlib
import dataclasses
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse.clients.request import Request, Target
from pilothouse.clients.run_folder import RunFolder
from pilothouse.errors import InputError, PilothouseError
from pilothouse.planning.data_sample import sample_of
from pilothouse.planning.forecast import forecast_for
from pilothouse.planning.plan import make_plan, user_env
from pilothouse.releases import branch_point, holding, rerun
from pilothouse.releases.branch_point import Parent, is_within
from pilothouse.releases.branch_values import values_for
from pilothouse.status.checkpoints import newest_save
from pilothouse.text import at_home
from pilothouse.values.rendering import Rendered, given_values, render, require_schema, with_known
from pilothouse_pod.spec import identity
from pilothouse_pod.spec.allocation import Known
from pilothouse_pod.spec.curve import curve_of, rate_at
from pilothouse_pod.spec.run import SCHEDULE, Run


@dataclass(frozen=True, kw_only=True)
class PlannedBranch:
    parent: Parent
    step: int  # by the parent's own count
    request: Request
    rendered: Rendered
    out: Path | None  # None on a cluster
    warnings: tuple[str, ...]

    def held(self) -> contextlib.AbstractContextManager[bool]:
        run = self.rendered.run
        if newest_save(run):  # it is started again, and its pods know what it still needs
            return contextlib.nullcontext(True)
        return holding.held(run, {self.parent.run.checkpoint.folder: self.parent.place})

    @property
    def unheld(self) -> str:
        return (
            f"neither this machine nor a pod has yet been able to hold step {self.step} of {self.parent.run.name}, "
            f"which may prune it; see `pilothouse status {self.request.name}`"
        )


def prepare(
    name_or_folder: str,
    step: int | None,
    asked: Request,
    target: Target,
    *,
    out: Path | None,
    local: Callable[[Request, Path], Request],
) -> PlannedBranch:
    """Changes nothing. `asked` has the user's values, and the name if they gave one. `local` is `local_request`."""
    require_schema(dataclasses.replace(asked, site=""))
    parent, step = branch_point.find(name_or_folder, step, target)
    changes = given_values(dataclasses.replace(asked, name="branch", site=""))
    name = asked.name or f"{parent.run.name[:24].rstrip('-')}-{step}-{identity.digest(changes)[:4]}"
    if out or parent.run.embedded:
        parent = branch_point.on_this_machine(parent)
        out = at_home(out or Path(_top_folder(parent.run)).with_name(name)).resolve()
        _require_apart(parent.run, str(out), "--out")
    else:
        asked = dataclasses.replace(asked, namespace=asked.namespace or parent.run.namespace)
    origin = branch_point.origin_at(parent, step)
    known = Known(origin=origin, is_foreign=True)
    values = values_for(parent, origin, given_values(parent.earlier.values), changes)
    base = with_known(Request(name=name).with_values(values), known)

    def request_with(values: Request) -> Request:
        return dataclasses.replace(asked.over(values), name=name, site="")

    def rendered_with(values: Request) -> Rendered:
        return render(local(request_with(values), out) if out else request_with(values))

    rerun.require_unmasked(request_with(base))
    base = base.with_values(_own_folders(parent.run, name, changes, is_local=bool(out)))
    rendered = rendered_with(base)
    if not rendered.run.steps and (sequences := sample_of(rendered.run).sequences):
        rendered = Rendered(rendered.text, dataclasses.replace(known, sequences=sequences))
    _require_own_folders(parent, rendered.run)
    warnings = tuple(rerun.warnings(dataclasses.replace(parent.earlier, values=base), request_with(base)))
    return PlannedBranch(
        parent=parent, step=step, request=request_with(base), rendered=rendered, out=out, warnings=warnings
    )


def _top_folder(run: Run) -> str:
    return run.phase.folder or run.artifacts.folder


def _own_folders(parent: Run, name: str, changes: dict[str, Any], *, is_local: bool) -> dict[str, str]:
    """Beside the parent's."""
    folders, top = {}, _top_folder(parent).rstrip("/")
    if top and not (is_local or (changes.get("artifacts") or {}).get("bucket")):
        follows_name = parent.artifacts.url and top.startswith("/artifacts/")
        if not (follows_name and posixpath.basename(top) == (parent.phase.programme or parent.name)):
            folders["artifacts.folder"] = f"{posixpath.dirname(top).rstrip('/')}/{name}"
    saves = parent.checkpoint.folder.rstrip("/")
    if not (is_local or is_within(saves, top)):
        saves = saves.removesuffix(f"/{parent.phase.name}") if parent.phase.name else saves
        folders["training.checkpoint.folder"] = f"{saves}-{name}"
    return folders


def _require_apart(parent: Run, folder: str, choice: str) -> None:
    taken = (_top_folder(parent), parent.checkpoint.folder, parent.export.folder)
    if any(is_within(folder, each) or is_within(each, folder) for each in taken):
        raise InputError(
            f"{folder} is among the folders of {parent.name}, which a branch leaves alone; choose another {choice}"
        )


def _require_own_folders(parent: Parent, run: Run) -> None:
    theirs = parent.run
    start = run.checkpoint.load_from or run.checkpoint.pretrained
    if (
        theirs.checkpoint.url
        and not run.embedded
        and not is_within(holding.place_of(run, start), theirs.checkpoint.url)
    ):
        raise InputError(
            f"the branch would not find {theirs.checkpoint.url} at {theirs.checkpoint.folder}; keep the parent's "
            "bucket, and choose another prefix or --name"
        )
    for folder in (run.artifacts.folder, run.checkpoint.folder, run.export.folder):
        _require_apart(theirs, folder, "--name or folder")
    place, there = holding.place_of(run, run.artifacts.folder), None
    with contextlib.suppress(PilothouseError):  # it is new, or the pods have rights that this machine lacks
        found = RunFolder.open(place) if place else None
        there = found.first_start(reversed(found.starts)) if found else None
    theirs_start = there and (there.run.checkpoint.load_from or there.run.checkpoint.pretrained)
    if place and theirs_start != start and rerun.holds_a_run(place):
        raise InputError(f"{place} holds another run already; choose another {'--out' if run.embedded else '--name'}")


def summary(planned: PlannedBranch, price: float | None) -> dict[str, Any]:
    """As `--json` prints it. The rates are None if they are the trainer's own, and the length until it is known."""
    run = planned.rendered.run
    tokens, first = run.own_steps * run.step_tokens, run.origin.step + 1
    forecast = forecast_for(make_plan(run, user_env(planned.rendered)), tokens=tokens or None, price=price)
    budget = forecast.budget(run, forecast.estimate) if forecast.estimate and tokens else None
    has_rates = run.own_steps and curve_of(run).peak is not None
    return {
        "name": run.name,
        "namespace": None if planned.out else run.namespace,
        "artifacts": run.artifacts.url or run.artifacts.folder or None,
        "gpus": run.gpus,
        "nodes": run.nodes,
        "parent": planned.parent.run.name,
        "step": planned.step,
        "inherit": run.checkpoint.inherit or SCHEDULE,
        "steps": run.own_steps or None,
        "tokens": tokens or None,
        "last_step": run.steps or None,
        "first_rate": rate_at(run, first) if has_rates else None,
        "last_rate": rate_at(run, run.steps + 1) if has_rates else None,
        "days": round(budget.wall_s / 86400, 4) if budget else None,
        "cost_usd": round(budget.cost_usd, 2) if budget and budget.cost_usd is not None else None,
    }
