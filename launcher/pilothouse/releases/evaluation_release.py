"""`pilothouse evaluate` on a cluster: a release of its own with one pod, placed as the run's own evaluator is."""

import dataclasses

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.request import Request
from pilothouse.errors import InputError, PilothouseError
from pilothouse.releases import evaluation, export_release
from pilothouse.releases.driver import Driver
from pilothouse.status.snapshot import read_run
from pilothouse.values.rendering import given_values
from pilothouse_pod.records import backlog
from pilothouse_pod.spec.run import Run


def request_for(run: Run, on_demand: Request, step: int | None) -> Request:
    """`on_demand` is what `evaluation.on_demand_request` gives."""
    own = {"evaluator.arguments": evaluation.arguments(step), "workload.max_workload_restarts": 0, "priority": None}
    return dataclasses.replace(on_demand.with_values(own), name=f"{run.name[:34].rstrip('-')}-{backlog.STAGE}")


def start(driver: Driver, run: Run, request: Request) -> None:
    """Replaces an earlier one that has ended."""
    place = given_values(request).get("evaluator") or {}
    if not (place.get("nodePool") or place.get("queue")):
        _require_no_use_for_nodes(driver, run)
    earlier, state = read_run(driver.cluster, request.name), driver.state(request.name)
    if earlier and earlier.training_stage.name == backlog.STAGE and state and not state.finished:
        raise InputError(f"{request.name} is still scoring; wait for it, or `pilothouse delete {request.name}`")
    export_release.start(driver, request)


def finish(driver: Driver, run: Run, name: str, follow: export_release.Follow) -> None:
    """Waits for the release to end, and removes it if it succeeded. The run's controller then looks again."""
    if not follow(driver.cluster, name):
        raise PilothouseError(f"{name} did not score everything; `pilothouse logs {name}` says why")
    driver.remove(name)
    settings = backlog.CONFIG_MAP.format(run.name)
    if driver.cluster.get(kinds.CONFIG_MAP, settings):
        driver.cluster.patch(kinds.CONFIG_MAP, settings, {"metadata": {"annotations": {backlog.NOTE: None}}})


def _require_no_use_for_nodes(driver: Driver, run: Run) -> None:
    """Kueue takes no node back for a swap, so a pod on the spare would cost the run its admission at the next fault."""
    for name in driver.runs_of(run.phase.programme or run.name):
        state = driver.state(name)
        if state and not (state.finished or state.training_succeeded or state.waits_for or state.phase == "paused"):
            own_queue = f", or accept that with --set evaluator.queue={run.queue}" if run.queue else ""
            raise InputError(
                f"{name} is {state.phase}, and scoring on its kind of node could take its spare; "
                f"name other nodes with --set evaluator.nodePool=POOL{own_queue}"
            )
