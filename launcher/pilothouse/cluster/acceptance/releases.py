"""A release that lasts only as long as one step of an acceptance."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator

from pilothouse.clients import helm
from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ApiError, Cluster
from pilothouse.clients.kube_kinds import Object, dig, name_of
from pilothouse.clients.request import Request, Target
from pilothouse.cluster.doctor.examination import examine
from pilothouse.errors import PilothouseError
from pilothouse.interrupts import stops_handled_by
from pilothouse.releases.control import wait_until_stopped
from pilothouse.status.snapshot import JOBSET_NAME, Snapshot, read_snapshot
from pilothouse.status.watching import Outage, look
from pilothouse.values.rendering import render
from pilothouse_keeper import repairs
from pilothouse_keeper.objects import ALIVE
from pilothouse_keeper.runs import WatchedRun
from pilothouse_pod.spec.run import Run

Say = Callable[[str], None]
GRACE_S = 10  # nothing is saved
HOPELESS_S = 30  # for which Kubernetes must say that waiting will not help
LOOK_EVERY_S = 2.0
_STOP_S = 45.0


@contextlib.contextmanager
def installed(cluster: Cluster, request: Request, target: Target, say: Say) -> Iterator[None]:
    """However it is left, the release and its pods are gone afterwards."""
    helm.refuse_if_taken(request.name, target)
    try:
        helm.install(request.with_set(f"terminationGracePeriodSeconds={GRACE_S}"), target)
        yield
    finally:
        with stops_handled_by(signal.SIG_IGN):  # a second Ctrl-C
            say(f"removing {request.name}")
            _remove(cluster, request.name, target, say)


def snapshots(cluster: Cluster, name: str, say: Say) -> Iterator[Snapshot]:
    outage = Outage(say)
    while True:
        snapshot = outage.outlast(lambda: read_snapshot(cluster, name))
        yield snapshot
        time.sleep(LOOK_EVERY_S + snapshot.stage.count / 200)


def _remove(cluster: Cluster, name: str, target: Target, say: Say) -> None:
    try:
        helm.uninstall(name, target)
        with contextlib.suppress(PilothouseError):
            wait_until_stopped(cluster, name, _STOP_S)
        for pod in cluster.items(kinds.POD, labels=f"{JOBSET_NAME}={name}", fields=ALIVE):
            _free(cluster, pod, name)
    except PilothouseError as error:
        say(f"warning: {name} or its pods may be left, as {error}; `pilothouse delete {name}` removes it")


def _free(cluster: Cluster, pod: Object, name: str) -> None:
    """A pod on a dead node never ends by itself."""
    node = {"metadata": {"name": dig(pod, "spec", "nodeName", default="")}}
    run = WatchedRun(namespace=cluster.namespace, name=name, uid="")
    for write in repairs.free(pod, node, run, f"Node {name_of(node)} has not ended it.", time.time()).writes:
        try:
            cluster.send(write)
        except ApiError as error:
            if error.status != 404:
                raise


def train(cluster: Cluster, request: Request, target: Target, say: Say) -> Run:
    """Returns once it has ended, well or badly. Raises PilothouseError if it cannot start, or gets no further."""
    run = (rendered := render(request)).run
    for finding in examine(cluster, rendered):
        if (finding.check, finding.level) in (("quota", "error"), ("racks", "warning")):
            raise PilothouseError(finding.message)
    said, said_at = "", time.monotonic()
    with installed(cluster, request, target, say):
        for snapshot in snapshots(cluster, run.name, say):
            state, progress = look(cluster, snapshot)
            news = state.sentence + f" Step {progress.step} of {progress.total_steps}." * bool(progress.step)
            if news != said:
                said, said_at = news, time.monotonic()
                say(f"{run.name}: {news}")
            if state.finished:
                break
            patience_s = HOPELESS_S if state.waiting_helps is False else run.resilience.startup_timeout_s
            if time.monotonic() - said_at > patience_s:
                raise PilothouseError(state.sentence.rstrip("."))
    return run
