"""`pilothouse evaluate` on a cluster: a release of its own with one pod, placed as the run's own evaluator is."""

import dataclasses

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.releases import evaluation, export_release
from pilothouse.releases.driver import Driver
from pilothouse.status import scoring
from pilothouse.status.snapshot import JOBSET_NAME, newest, read_run
from pilothouse.status.watching import watch
from pilothouse.values.rendering import given_values, render
from pilothouse_pod.records import backlog
from pilothouse_pod.spec.run import Run


def request_for(run: Run, on_demand: Request, step: int | None) -> Request:
    """`on_demand` is what `evaluation.on_demand_request` gives."""
    own = {"evaluator.arguments": evaluation.arguments(step), "workload.max_workload_restarts": 0, "priority": None}
    return dataclasses.replace(on_demand.with_values(own), name=f"{run.name[:34].rstrip('-')}-{backlog.STAGE}")


def start(driver: Driver, run: Run, request: Request) -> None:
    """Replaces an earlier one that has ended. One that is doing the same work keeps running."""
    render(request)  # which refuses a wrong place, before an earlier release is removed
    values = given_values(request)
    earlier, state = read_run(driver.cluster, request.name), driver.state(request.name)
    if earlier and earlier.training_stage.name == backlog.STAGE and state and not state.finished:
        if driver.values(request.name).get("evaluator") != values["evaluator"]:
            raise InputError(f"{request.name} is still scoring; wait for it, or `pilothouse delete {request.name}`")
    elif not (values["evaluator"].get("nodePool") or values["evaluator"].get("queue")):
        _require_no_use_for_nodes(driver, run)
    export_release.start(driver, request)


def finish(driver: Driver, run: Run, name: str) -> str:
    """Waits for the release to end, and returns why it failed. Otherwise it is removed."""
    cluster, sentence = driver.cluster, ""
    for state, _ in watch(cluster, name, driver.notify):
        if state.sentence != sentence and not state.finished:
            sentence = state.sentence
            driver.notify(f"{name}: {sentence}")
    settings = backlog.CONFIG_MAP.format(run.name)
    if cluster.get(kinds.CONFIG_MAP, settings):  # so that the run's controller looks again
        cluster.patch(kinds.CONFIG_MAP, settings, {"metadata": {"annotations": {backlog.NOTE: None}}})
    if not state.succeeded:
        pod = newest(cluster.items(kinds.POD, labels=f"{JOBSET_NAME}={name}"))
        return f"{name} failed, as {scoring.why_failed(pod)}; see `pilothouse logs {name}`"
    driver.remove(name)
    return ""


def _require_no_use_for_nodes(driver: Driver, run: Run) -> None:
    """Kueue takes no node back for a swap, so a pod on the spare would cost the run its admission at the next fault."""
    for name in driver.runs_of(run.phase.programme or run.name):
        state = driver.state(name)
        if state and not (state.finished or state.training_succeeded or state.waits_for or state.phase == "paused"):
            raise InputError(
                f"{name} is {state.phase}, and scoring on its kind of node could take its spare; "
                "name other nodes with --set evaluator.nodePool=POOL"
            )
