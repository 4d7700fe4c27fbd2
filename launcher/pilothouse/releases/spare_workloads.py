"""Inactive Kueue Workloads as old as a run, with which a replacement keeps the run's nodes.

A new image or size needs a new JobSet, whose own Workload would queue last. Kueue orders by priority and then by age,
so a spare that is activated before the old JobSet stops is admitted in its place. Each works once.
The phases of a programme share theirs, so that a phase which is added later finds some.
"""

import contextlib
from dataclasses import dataclass

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import ALL_NAMESPACES, Cluster, unless_forbidden
from pilothouse.clients.kube_kinds import Kind, Object, condition, dig, label, name_of
from pilothouse.errors import PilothouseError
from pilothouse.status.findings import ADMIN_PAGE
from pilothouse.status.jobsets import is_finished
from pilothouse.status.snapshot import QUEUE, read_workload
from pilothouse.values.rendering import Rendered
from pilothouse.values.requirements import GPU, PodSet, pod_sets, quantity
from pilothouse_keeper.objects import annotation, created_at
from pilothouse_keeper.runs import is_active
from pilothouse_pod.records import chain
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.spec.run import Run

SPARE_OF = "pilothouse/spare-of"  # a label: the release's name
COUNT = 3  # so a job that has waited through this many replacements is not passed again
_RIGHTS = (("create", kinds.WORKLOAD), ("patch", kinds.WORKLOAD), ("delete", kinds.WORKLOAD), ("create", kinds.JOB))
_NEVER, _OR_NEWER, _ANY = "Never", "LowerOrNewerEqualPriority", "Any"  # Kueue's policies, beside LowerPriority
NO_PODS = {"spec": {"restartPolicy": "Never", "containers": [{"name": "none", "image": "none"}]}}


@dataclass(frozen=True, kw_only=True)
class Prospect:
    """Whether a replacement will keep the run's nodes."""

    keeps_nodes: bool | None  # None: it will try, and that depends on `why`
    why: str = ""  # a clause: why not, or on what condition

    def __str__(self) -> str:
        if self.keeps_nodes is False:
            return f"gives up its nodes and queues again: {self.why}"
        return "keeps its nodes" + (f" if {self.why}; otherwise it queues again" if self.why else "")


def stock(cluster: Cluster, run: Run, holder: Object | None = None) -> None:
    """Makes up the number of spares, and takes over those of `holder`. Without the rights, the run just has none."""
    if not (run.queue and run.checkpoint.folder and run.training_stage.trains):
        return
    with contextlib.suppress(PilothouseError):
        name, owner = release_of(run), _owner(cluster, run)
        if not owner:
            return
        owners = {"ownerReferences": [reference_to(owner)]}
        taken_over = _owned_by(cluster, name, holder)
        for spare in taken_over:
            cluster.patch(kinds.WORKLOAD, name_of(spare), {"metadata": owners})
        metadata = {"generateName": f"{name}-spare-", "labels": {SPARE_OF: name}, **owners}
        if run.phase.name:  # Kueue lets a gate be taken off later, but not put on
            metadata["annotations"] = {chain.GATE: chain.GATE_NAME}
        spec = {"active": False, "queueName": run.queue, "podSets": [{"name": "none", "count": 1, "template": NO_PODS}]}
        for _ in range(COUNT * max(len(run.phase.names), 1) - len(_owned_by(cluster, name, owner))):
            cluster.create(kinds.WORKLOAD, {"kind": "Workload", "metadata": metadata, "spec": spec})


def spares_of(cluster: Cluster, run: Run) -> list[Object]:
    """Oldest first."""
    return _owned_by(cluster, release_of(run), _owner(cluster, run))


def release_of(run: Run) -> str:
    return run.phase.programme or run.name


def reference_to(owner: Object) -> Object:
    return {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": name_of(owner),
        "uid": owner["metadata"]["uid"],
    }


def _owner(cluster: Cluster, run: Run) -> Object | None:
    """An object of the release, so that Kubernetes deletes the spares with it."""
    return cluster.get(kinds.CONFIG_MAP, f"{run.phase.programme}-programme" if run.phase.name else f"{run.name}-run")


def _owned_by(cluster: Cluster, name: str, owner: Object | None) -> list[Object]:
    if not owner:
        return []
    found = cluster.items(kinds.WORKLOAD, labels=f"{SPARE_OF}={name}")
    own = [each for each in found if reference_to(owner) in each["metadata"].get("ownerReferences", [])]
    return sorted(own, key=created_at)


def prospect(cluster: Cluster, new: Rendered) -> Prospect:
    """Changes nothing. Other jobs are judged as far as the user may see them."""
    name = new.run.name
    jobset = cluster.get(kinds.JOBSET, name)
    if not (jobset and label(jobset, QUEUE)):
        return _loses("it is in no queue, so nothing holds them")
    workload = unless_forbidden(lambda: read_workload(cluster, jobset), None)
    if is_finished(jobset) or not (workload and condition(workload, "Admitted")) or condition(workload, "Evicted"):
        return _loses("its training is not admitted")
    if new.jobsets[0] is not new.jobset:
        return _loses(f"its {new.run.stages[0].name} stage must run first, and they would be idle")
    if _place_in_queue(jobset) != _place_in_queue(new.jobset):
        return _loses("its queue or its priority changes")
    if dig(workload, "status", "admissionChecks"):
        return _loses("its queue has admission checks, which provide nodes for one Workload only")
    if why := why_none(cluster, new.run):
        return _loses(why)
    spares = spares_of(cluster, new.run)
    pods = pod_sets(new.jobset)[0]
    queues = {name_of(each): each for each in unless_forbidden(lambda: cluster.items(kinds.CLUSTER_QUEUE), [])}
    everyones = unless_forbidden(lambda: cluster.items(kinds.WORKLOAD, namespace=ALL_NAMESPACES), None)
    if risk := risk_to_others(workload, spares[0], pods, queues, everyones):
        return _loses(risk)
    return among_others(workload, spares[0], pods, _others_in_queue(cluster, workload))


def why_none(cluster: Cluster, run: Run) -> str:
    """Why this user can give the run no spare, as a clause. Empty if they can."""
    missing = [f"{verb} {kind.plural}" for verb, kind in _RIGHTS if not cluster.allows(verb, kind)]
    if missing:
        return f"you lack the right to {' and '.join(missing)}"
    if not unless_forbidden(lambda: spares_of(cluster, run), []):
        return "it has no spare Workload, which `pilothouse deploy` makes for a run that saves checkpoints"
    return ""


def risk_to_others(
    workload: Object, spare: Object, new: PodSet, queues: dict[str, Object], everyones: list[Object] | None
) -> str:
    """For a moment the run asks for its GPUs twice, and Kueue may make room for the second request.

    A clause, or empty if that can evict nobody. `queues` are the ClusterQueues, and `everyones` the Workloads of all
    namespaces, as far as the user may list them.
    """
    own = _cluster_queue(workload)
    within, beyond = _preemption(queues.get(own))
    if within == beyond == _NEVER:
        return ""
    if everyones is None:
        return (
            "holding them could make Kueue evict jobs that you may not see; "
            f"the reader role in {ADMIN_PAGE} lets you see them"
        )

    def may_be_evicted(other: Object) -> bool:
        queue = _cluster_queue(other)
        policy = within if queue == own else beyond if _may_share(queues.get(queue)) else _NEVER
        if policy == _OR_NEWER and _priority(other) == _priority(workload):
            return created_at(other) >= created_at(spare) or bool(condition(other, "Requeued"))
        return policy == _ANY or (policy != _NEVER and _priority(other) < _priority(workload))

    uid = workload["metadata"]["uid"]
    holders = [each for each in everyones if condition(each, "QuotaReserved") and not condition(each, "Finished")]
    others = [each for each in holders if each["metadata"]["uid"] != uid and _gpus(each)]
    if not any(map(may_be_evicted, others)):
        return ""
    if not _may_share(queues.get(own)):  # Kueue evicts nobody unless that makes enough room
        staying = [each for each in others if _cluster_queue(each) == own and not may_be_evicted(each)]
        if _gpu_quota(queues[own]) - sum(map(_gpus, [workload, *staying])) < _gpus_of(new):
            return ""
    return "holding them could make Kueue evict other jobs for nothing"


def _preemption(queue: Object | None) -> tuple[str, str]:
    """Whom its Workloads may evict in the ClusterQueue itself, and in its cohort. The most, if it cannot be read."""
    if not queue:
        return _OR_NEWER, _ANY
    rules = dig(queue, "spec", "preemption", default={})
    beyond = rules.get("reclaimWithinCohort", _NEVER)
    if beyond == _NEVER:
        beyond = dig(rules, "borrowWithinCohort", "policy", default=_NEVER)
    return rules.get("withinClusterQueue", _NEVER), beyond if _may_share(queue) else _NEVER


def _may_share(queue: Object | None) -> bool:
    """Whether it is in any cohort, since two cohorts may have one parent."""
    return not queue or bool(dig(queue, "spec", "cohortName") or dig(queue, "spec", "cohort"))


def _gpu_quota(queue: Object) -> int:
    flavors = [flavor for group in dig(queue, "spec", "resourceGroups", default=[]) for flavor in group["flavors"]]
    quotas = [each["nominalQuota"] for flavor in flavors for each in flavor["resources"] if each["name"] == GPU]
    return int(sum(map(quantity, quotas)))


def _cluster_queue(workload: Object) -> str:
    return str(dig(workload, "status", "admission", "clusterQueue", default=""))


def among_others(workload: Object, spare: Object, new: PodSet, others: list[Object]) -> Prospect:
    """`others` are the Workloads of the same ClusterQueue."""
    priority, wanted = _priority(workload), _gpus_of(new)
    active = [each for each in others if is_active(each) and not condition(each, "Finished")]
    admitted = [each for each in active if condition(each, "QuotaReserved")]
    waiting = [each for each in active if each not in admitted and not annotation(each, chain.GATE)]
    ahead = [each for each in waiting if (-_priority(each), created_at(each)) <= (-priority, created_at(spare))]
    conditions = []
    if wanted > _gpus(workload):
        conditions.append(f"{counted(wanted - _gpus(workload), 'more GPU')} are free")
    if ahead:
        conditions.append(f"{name_of(ahead[0])}, which is ahead of it in the queue, does not fit on them")
    return Prospect(keeps_nodes=None, why=" and ".join(conditions)) if conditions else Prospect(keeps_nodes=True)


def _loses(why: str) -> Prospect:
    return Prospect(keeps_nodes=False, why=why)


def _place_in_queue(jobset: Object) -> tuple[str, str, str]:
    pods = pod_sets(jobset)[0]
    return label(jobset, QUEUE), label(jobset, "kueue.x-k8s.io/priority-class"), pods.spec.get("priorityClassName", "")


def _others_in_queue(cluster: Cluster, workload: Object) -> list[Object]:
    def visible(kind: Kind) -> list[Object]:
        everywhere = unless_forbidden(lambda: cluster.items(kind, namespace=ALL_NAMESPACES), [])
        return list(everywhere or unless_forbidden(lambda: cluster.items(kind), []))

    def queue_of(each: Object) -> tuple[str, str]:
        return each["metadata"]["namespace"], dig(each, "spec", "queueName")

    cluster_queue = _cluster_queue(workload)
    feeding = [each for each in visible(kinds.LOCAL_QUEUE) if dig(each, "spec", "clusterQueue") == cluster_queue]
    queues = {queue_of(workload), *((each["metadata"]["namespace"], name_of(each)) for each in feeding)}
    uid = workload["metadata"]["uid"]
    return [each for each in visible(kinds.WORKLOAD) if queue_of(each) in queues and each["metadata"]["uid"] != uid]


def _priority(workload: Object) -> int:
    return int(dig(workload, "spec", "priority", default=0))


def _gpus(workload: Object) -> int:
    sets = workload["spec"]["podSets"]
    return sum(_gpus_of(PodSet(name="", count=each.get("count", 1), template=each["template"])) for each in sets)


def _gpus_of(pods: PodSet) -> int:
    return int(pods.requests().get(GPU, 0)) * pods.count
