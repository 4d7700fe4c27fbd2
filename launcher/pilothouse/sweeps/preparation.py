"""Planning every run of every case, so that a mistake is found before the first one takes a GPU."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.planning.plan import make_plan, plan_for, user_env
from pilothouse.sweeps.case_request import nodes_of, release_of, request_of
from pilothouse.sweeps.cases import Case, Matrix
from pilothouse.sweeps.criteria import Criteria, criteria_of
from pilothouse.sweeps.document import ProductRow
from pilothouse.sweeps.fingerprint import definition_of
from pilothouse.sweeps.phases import (
    FULL,
    HALF,
    CaseRunBuilder,
    phases_of,
    require_resharded,
    require_restartable,
    resharded,
)
from pilothouse.values.inputs import value_of
from pilothouse.values.rendering import Rendered, render
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Run

_STAND_IN = "/matrix"  # for the folder of a local run, which is no part of a case's definition


@dataclass(frozen=True, kw_only=True)
class PreparedCase:
    case: Case
    matrix: str
    builder: CaseRunBuilder
    skipped: str  # the reason; empty if the case can run
    notices: tuple[str, ...]
    root: str  # where the pods see the artifacts of all runs; empty if there are none
    fingerprint: str = ""

    @property
    def name(self) -> str:
        return self.case.name

    @property
    def criteria(self) -> Criteria:
        return self.builder.criteria

    @property
    def run(self) -> Run:
        return self.builder.run

    def release(self, phase: str = FULL) -> str:
        return release_of(self.matrix, self.name, "" if phase == FULL else phase)


def plan_cases(matrix: Matrix, cases: Sequence[Case], overlay: Request) -> list[PreparedCase]:
    """Check only the layouts. This needs no storage, so it works before the user has named a bucket."""
    return _each(matrix, cases, lambda case: _plan(matrix, case, overlay, local=False)[0])


def prepare_cases(matrix: Matrix, overlay: Request, local: bool) -> list[PreparedCase]:
    return _each(matrix, matrix.cases, lambda case: _with_runs(*_plan(matrix, case, overlay, local), local))


def _each(matrix: Matrix, cases: Sequence[Case], work: Callable[[Case], PreparedCase]) -> list[PreparedCase]:
    def prepare(case: Case) -> PreparedCase:
        try:
            return work(case)
        except InputError as error:
            raise matrix.error(case, str(error)) from error

    if not cases:
        return []
    first = prepare(cases[0])  # alone, as it may have to fetch Helm
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        return [first, *pool.map(prepare, cases[1:])]
    finally:
        pool.shutdown(cancel_futures=True)


def _plan(matrix: Matrix, case: Case, overlay: Request, local: bool) -> tuple[PreparedCase, Rendered]:
    criteria = criteria_of(case, matrix.path.parent)
    return _plan_request(matrix.path.stem, case, request_of(matrix, case, overlay, local), criteria, local)


def prepare_request(matrix: str, name: str, request: Request, local: bool) -> PreparedCase:
    """Prepare a case that is in no matrix file, and that passes if it runs to its end."""
    case = Case(name=name, values={}, row=ProductRow((), {}), swept=(), referenced=frozenset())
    request = dataclasses.replace(request, name=release_of(matrix, name))
    return _with_runs(*_plan_request(matrix, case, request, Criteria(), local), local)


def _plan_request(
    matrix: str, case: Case, request: Request, criteria: Criteria, local: bool
) -> tuple[PreparedCase, Rendered]:
    if local:
        request = request.with_set("embedded=true", f"artifacts.folder={_STAND_IN}")
    if value_of(request, "phases"):
        raise InputError(
            "a case is a single run, and these values have phases; use one phase's values.yaml, or set phases to null. "
            "To compare variants within a programme, give several phases the same `from`"
        )
    rendered = render(request.with_set("checks.layout=false"))
    plan = make_plan(rendered.run, user_env(rendered))
    run, problems = plan.run, list(plan.problems)
    nodes = nodes_of(case)
    if nodes and nodes != run.nodes:
        problems.append(
            f"it asks for {run.gpus} GPUs in {counted(nodes, 'node')}, and {run.platform.name} would use "
            f"{run.nodes} with {run.gpus_per_node} each; choose another --platform, or change nodes and gpus"
        )
    if criteria.restarts:
        require_restartable(run)
    if criteria.reshard:
        after = plan_for(resharded(request, run, criteria.reshard))
        require_resharded(run, after.run, criteria.reshard)
        problems += [f"after the reshard, {problem}" for problem in after.problems if problem not in problems]
    root = ""
    if run.artifacts.folder:
        folder = PurePosixPath(run.artifacts.folder)
        root = str(folder.parent if folder.name == run.name else folder)
    prepared = PreparedCase(
        case=case,
        matrix=matrix,
        builder=CaseRunBuilder(request=request, run=run, criteria=criteria),
        skipped="; ".join(problems),
        notices=tuple(notice for notice in (*run.notices, *plan.warnings) if _STAND_IN not in notice),
        root=root,
    )
    return prepared, rendered


def _with_runs(prepared: PreparedCase, base: Rendered, local: bool) -> PreparedCase:
    if prepared.skipped:
        return prepared
    if not local and prepared.run.embedded:
        raise InputError("platform local is for this machine; add --local, or choose a GPU platform with --platform")
    if not local and prepared.criteria.names and not prepared.run.artifacts.url:
        raise InputError(
            f"the {prepared.criteria.names[0]} check reads the run's artifacts from a bucket; add --bucket"
        )
    load_from = ""
    for phase in phases_of(prepared.criteria):
        launch = prepared.builder.launch(phase, prepared.release(phase), prepared.root, "plan", load_from)
        run = render(launch.request).run
        launch.require_applied(run)
        if phase == HALF:
            load_from = run.checkpoint.folder
    definition = [*definition_of(base), phases_of(prepared.criteria), prepared.criteria.reshard]
    digest = hashlib.sha256(json.dumps(definition, sort_keys=True, default=str).encode()).hexdigest()
    notices = prepared.notices
    if not local and not prepared.run.artifacts.url:
        notices = (
            *notices,
            "without --bucket no throughput is read, and a case only passes or fails by its exit status",
        )
    return dataclasses.replace(prepared, fingerprint=digest, notices=notices)


def file_notices(matrix: Matrix) -> Iterator[str]:
    """Notices about the keys of Megatron-LM's matrix format that only NVIDIA's own runner can act on."""
    if matrix.document.data_mounts:
        paths = ", ".join(sorted(matrix.document.data_mounts))
        yield f"`artifacts` names NVIDIA's data sets, which are not mounted; put yours at {paths} with volumes.mounts"
    for key, advice in (
        ("script_setup", "is not run; build it into workload.image"),
        ("build", "does not choose the image here; set workload.image"),
    ):
        if any(case.values.get(key) and key not in case.referenced for case in matrix.cases):
            yield f"`{key}` {advice}"


def case_notices(cases: Sequence[PreparedCase]) -> Iterator[str]:
    """Each notice once, with the cases that it is about unless it is about all."""
    runnable = [case for case in cases if not case.skipped]
    about: dict[str, list[str]] = {}
    for case in runnable:
        for notice in dict.fromkeys(case.notices):
            about.setdefault(notice, []).append(case.name)
    for notice, names in about.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield notice if len(names) == len(runnable) else f"{names[0]}{others}: {notice}"
