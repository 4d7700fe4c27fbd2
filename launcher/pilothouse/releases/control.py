"""Pausing, resuming and removing a run."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

from pilothouse.clients import helm
from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import dig, label, name_of
from pilothouse.clients.request import Target
from pilothouse.errors import InputError, PilothouseError
from pilothouse.status.snapshot import (
    JOBSET_NAME,
    OURS,
    QUEUE,
    NoSuchRun,
    is_finished,
    is_name,
    read_jobset,
    read_run,
    read_workload,
)
from pilothouse.status.state import State, state_of
from pilothouse_keeper.objects import ALIVE, annotation
from pilothouse_keeper.repairs import REQUEUING
from pilothouse_pod.records.formatting import counted

HOLDS_NODES = ("starting", "stuck", "running", "restarting")
_LOOK_EVERY_S = 1.0


def set_paused(cluster: Cluster, name: str, paused: bool) -> bool:
    """Returns False if the run was so already."""
    jobset, verb = read_jobset(cluster, name), "pause" if paused else "resume"
    if is_finished(jobset):
        raise PilothouseError(f"{name} has ended, so there is nothing to {verb}; delete it and deploy it again")
    if not label(jobset, QUEUE):
        if bool(dig(jobset, "spec", "suspend")) == paused:
            return False
        cluster.patch(kinds.JOBSET, name, {"spec": {"suspend": paused}})
        return True
    # Kueue owns `suspend` on a queued JobSet, and would undo a change to it.
    workload = read_workload(cluster, jobset)
    if not workload:
        raise PilothouseError(
            f"cannot {verb} {name}: Kueue has made no Workload for it; see `pilothouse status {name}`"
        )
    if dig(workload, "spec", "active", default=True) != paused and not annotation(workload, REQUEUING):
        return False
    change = {"metadata": {"annotations": {REQUEUING: None}}, "spec": {"active": not paused}}
    cluster.patch(kinds.WORKLOAD, name_of(workload), change)
    return True


@dataclass(frozen=True, kw_only=True)
class Release:
    name: str
    target: Target
    state: State | None  # None if its JobSet is gone, or was never made

    @property
    def holds_nodes(self) -> bool:
        return self.state is not None and self.state.phase in HOLDS_NODES


def find_release(cluster: Cluster, name: str, target: Target) -> Release:
    """Refuses a release of any other chart, so that a slip of the name cannot remove someone's database."""
    target = dataclasses.replace(target, namespace=cluster.namespace)
    if not is_name(name):
        raise NoSuchRun(name, cluster.namespace)
    mine = f"{OURS},app.kubernetes.io/instance={name}"
    ours = cluster.items(kinds.CONFIG_MAP, labels=mine) or cluster.items(kinds.JOBSET, labels=mine)
    installed = len(name) <= 53 and helm.exists(name, target)
    if not ours and not installed:
        raise NoSuchRun(name, cluster.namespace)
    if not ours:
        command = f"helm uninstall {name} -n {cluster.namespace}"
        raise InputError(f"the release {name} has no Pilothouse objects; if you do mean to remove it, run `{command}`")
    if not installed:
        what = ",".join(sorted({"configmaps", "secrets", "jobsets", *_served(cluster)}))
        command = f"kubectl delete {what} -n {cluster.namespace} -l {mine}"
        raise InputError(
            f"{name} was not installed with Helm, so it has no release; change it where it is declared, as in Argo CD, "
            f"or remove it with `{command}`"
        )
    try:
        return Release(name=name, target=target, state=state_of(cluster, name))
    except NoSuchRun:
        return Release(name=name, target=target, state=None)


def _served(cluster: Cluster) -> list[str]:
    return [kind.plural for kind in (kinds.COMPUTE_DOMAIN, kinds.CLAIM_TEMPLATE) if cluster.version_of(kind)]


def loses_nvlink_on_removal(cluster: Cluster, release: Release) -> bool:
    """Removing its ComputeDomain ends NVLink between nodes at once, and a last save would need that."""
    run = read_run(cluster, release.name)
    mine = f"{OURS},app.kubernetes.io/instance={release.name}"
    saves = run and run.checkpoint.folder and cluster.version_of(kinds.COMPUTE_DOMAIN)
    return bool(saves and cluster.items(kinds.COMPUTE_DOMAIN, labels=mine))


def stop(cluster: Cluster, release: Release, timeout_s: float, say: Callable[[str], None]) -> bool:
    """Lets the pods save, and waits until they are gone. Returns whether it paused the run."""
    name, paused = release.name, False
    jobset = cluster.get(kinds.JOBSET, name)
    if jobset and not is_finished(jobset) and (not label(jobset, QUEUE) or read_workload(cluster, jobset)):
        paused = set_paused(cluster, name, True)
    if release.holds_nodes:
        say(f"Stopping {name}, and waiting while it saves.")
    try:
        wait_until_stopped(cluster, name, timeout_s)
    except (PilothouseError, KeyboardInterrupt) as error:
        way_on = f"run this command again, or `pilothouse resume {name}`"
        raise PilothouseError(
            f"{str(error) or 'interrupted'}. It is paused, and nothing is removed; {way_on}"
        ) from error
    return paused


def remove(release: Release) -> None:
    """The chart owns no bucket and no PVC, so the artifacts and checkpoints stay."""
    helm.uninstall(release.name, release.target)


def wait_until_stopped(cluster: Cluster, name: str, timeout_s: float) -> None:
    """Pods outlive a pause or a deletion by their grace period, in which they may save a checkpoint."""
    deadline = time.monotonic() + timeout_s
    while left := cluster.items(kinds.POD, labels=f"{JOBSET_NAME}={name}", fields=ALIVE):
        if time.monotonic() >= deadline:
            raise PilothouseError(f"{name} still has {counted(len(left), 'pod')} after {timeout_s:g} s")
        time.sleep(_LOOK_EVERY_S + len(left) / 100)
