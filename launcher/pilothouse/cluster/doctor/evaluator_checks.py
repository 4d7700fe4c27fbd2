"""Whether the pod that scores benchmarks has somewhere to run. The training does not depend on it."""

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import Object, dig, label
from pilothouse.cluster.doctor import node_checks
from pilothouse.cluster.doctor.access_checks import guarded
from pilothouse.status.findings import Finding
from pilothouse.status.snapshot import QUEUE
from pilothouse.values.requirements import GPU, PodSet, claim_names
from pilothouse_pod.records import backlog
from pilothouse_pod.records.formatting import counted

_CHECK = "evaluator"
_WITH_GPUS = "cloud.google.com/gke-accelerator"  # as a selector


def pods_of(objects: Object) -> PodSet:
    return PodSet(name=backlog.STAGE, count=1, template=objects["job"]["spec"]["template"])


def check_evaluator(cluster: Cluster, objects: Object) -> list[Finding]:
    """`objects` are those of `Rendered.evaluator`."""
    pods, queue = pods_of(objects), label(objects["job"], QUEUE)
    gpus = counted(int(pods.requests().get(GPU, 0)), "GPU")
    if objects["waits"]:
        message = f"no benchmark is scored until all training has ended, and then on {gpus} of the run's nodes"
        fix = "to score during the training, set evaluator.nodePool to a pool of GPU nodes that the run does not use"
        return [Finding(_CHECK, "warning", message, fix)]
    findings = []
    if queue and not (cluster.version_of(kinds.LOCAL_QUEUE) and cluster.get(kinds.LOCAL_QUEUE, queue)):
        message = f"namespace {cluster.namespace} has no LocalQueue {queue}, so nothing would be scored"
        findings.append(Finding(_CHECK, "error", message, "correct evaluator.queue, or unset it"))
    for name in claim_names([pods]):
        modes = dig(cluster.get(kinds.PVC, name), "spec", "accessModes", default=[])
        if modes and not any(mode.endswith("Many") for mode in modes):
            message = f"PVC {name} mounts on one node, so scoring on another could keep the training from starting"
            fix = "use a ReadWriteMany claim or a bucket, or unset evaluator.nodePool and evaluator.queue"
            findings.append(Finding(_CHECK, "error", message, fix))
    selector = node_checks.selector_of(pods) or _WITH_GPUS
    findings += guarded(_CHECK, "the nodes", lambda: check_nodes(pods, cluster.items(kinds.NODE, labels=selector)))
    return findings or [Finding(_CHECK, "ok", f"benchmarks are scored on {gpus}, beside the training")]


def check_nodes(pods: PodSet, nodes: list[Object]) -> list[Finding]:
    """`nodes` are those of evaluator.nodePool, or with only a queue all that have GPUs."""
    pool = node_checks.selector_of(pods)
    problems = [node_checks.problem_of(node, pods, pods.spec["tolerations"]) for node in nodes]
    if not all(problems):
        return []
    kinds_of_problem = {problem.kind: problem.text for problem in problems if problem}
    if not (pool and nodes):
        message = f"no node {f'matches {pool}' if pool else 'apart from the run can score'}, so benchmarks will wait"
        fix = "nothing, if a pool for them scales from zero; otherwise correct evaluator.nodePool"
        return [Finding(_CHECK, "warning", message, fix)]
    if "excluded" in kinds_of_problem:
        message = f"the nodes of {pool} have the run's kind of GPU and may be its spares, so none would score"
        return [Finding(_CHECK, "error", message, "name the run's own pools in targetNodepools")]
    message = f"benchmarks will wait, as the nodes of {pool} are {' or '.join(kinds_of_problem.values())}"
    return [Finding(_CHECK, "warning", message, "repair or tolerate them, or lower evaluator.gpus")]
