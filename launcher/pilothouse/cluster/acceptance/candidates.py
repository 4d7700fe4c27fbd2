"""The nodes of a queue: which can be tested now, and how they are divided among releases."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import Object, dig, label, name_of
from pilothouse.cluster.doctor import examination, installation, node_checks, queue_checks, version_checks
from pilothouse.cluster.nodes import RACK, list_everywhere, read_nodes
from pilothouse.errors import InputError
from pilothouse.values import requirements
from pilothouse.values.rendering import Rendered
from pilothouse.values.tables import yaml_table
from pilothouse_keeper.fit import suits_affinity
from pilothouse_keeper.objects import ALIVE
from pilothouse_keeper.runs import View
from pilothouse_pod.probe.pairing import by_rack

ACCELERATOR = "cloud.google.com/gke-accelerator"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    name: str
    rack: str = ""
    flavor: str = ""  # Kueue's ResourceFlavor. All nodes of a release have the same one
    obstacle: str = ""  # why it cannot be tested
    host: str = ""  # the physical machine, which the vendor will ask for


@dataclass(frozen=True)
class CandidatePool:
    nodes: list[Candidate]
    capacity: dict[str, int]  # flavor -> how many nodes fit in its free quota


Batch = list[Candidate]  # the nodes of one release


def read_pool(cluster: Cluster, one_node: Rendered) -> CandidatePool:
    """The nodes that both the run's values and one of the queue's flavors select."""
    run, pods = one_node.run, requirements.pod_sets(one_node.jobset)[0]
    queue = _read_queue(cluster, run.queue)
    flavors = queue.flavors_for(pods) if queue else [{"metadata": {"name": ""}}]
    nodes = read_nodes(cluster)
    all_pods = list_everywhere(cluster, kinds.POD, "", ALIVE)
    in_use = View(nodes=nodes, pods=all_pods, workloads=list_everywhere(cluster, kinds.WORKLOAD)).taken
    candidates = []
    for name, node in sorted(nodes.items()):
        flavor = next((each for each in flavors if _has_labels(node, dig(each, "spec", "nodeLabels"))), None)
        if not (flavor and _has_labels(node, pods.spec.get("nodeSelector")) and suits_affinity(node, pods.spec)):
            continue
        tolerations = [*pods.spec["tolerations"], *dig(flavor, "spec", "tolerations", default=[])]
        obstacle = "in use" if name in in_use else ""
        problem = node_checks.problem_of(node, pods, tolerations)
        if problem:
            obstacle = problem.text
        host = label(node, "cloud.google.com/gce-topology-host")
        rack = label(node, RACK)
        candidates.append(Candidate(name=name, rack=rack, flavor=name_of(flavor), obstacle=obstacle, host=host))
    if not candidates:
        which = f"node of queue {run.queue}" if run.queue else "node"
        raise InputError(f"no {which} matches {node_checks.selector_of(pods)}; {_way_out(nodes, run.platform.name)}")

    by_quota = dict.fromkeys(map(name_of, flavors), math.inf)
    if queue:
        kueue = installation.read_kueue_setup(cluster, installation.find_controller(cluster, "Kueue"))
        demand = queue_checks.demand(pods, requirements.devices(pods, one_node.objects), kueue)
        by_quota = {name: queue_checks.pods_that_fit(queue, name, demand) for name in by_quota}
    capacity = {name: int(min(count, version_checks.KUBE_DNS_PODS)) for name, count in by_quota.items()}
    return CandidatePool(candidates, capacity)


def _read_queue(cluster: Cluster, name: str) -> queue_checks.Queue | None:
    if not name:
        return None
    local = cluster.get(kinds.LOCAL_QUEUE, name)
    queue = examination.read_queue(cluster, local)
    if not queue:
        known = ", ".join(map(name_of, cluster.items(kinds.LOCAL_QUEUE))) or "none"
        problem = f"LocalQueue {name} leads to no ClusterQueue" if local else f"there is no LocalQueue {name}"
        raise InputError(f"{problem} in namespace {cluster.namespace}; check --queue and --namespace (queues: {known})")
    return queue


def _has_labels(node: Object, labels: dict[str, str] | None) -> bool:
    return all(label(node, key) == value for key, value in (labels or {}).items())


def _way_out(nodes: dict[str, Object], platform: str) -> str:
    counts = Counter(label(node, ACCELERATOR) for node in nodes.values())
    platforms = yaml_table("platforms.yaml").items()
    others = [name for name, row in platforms if name != platform and counts[row.get("accelerator")]]
    return f"try --platform {' or '.join(others)}" if others else "check --queue, and the values that select nodes"


def batches(to_test: Sequence[Candidate], capacity: int, passed: Sequence[Candidate] = ()) -> list[Batch]:
    """Divides the nodes into as few batches of at most `capacity` as possible, each spread across the racks.

    A link needs two nodes to be tested, so each node gets a partner in its rack: if possible, one that has passed.
    """
    if not to_test or capacity == 0:
        return []
    if capacity == 1:
        return [[node] for node in to_test]
    if not passed and len(to_test) <= capacity:
        return [list(to_test)]
    if not passed and len(to_test) == 3:  # it takes all three pairs to show which node is slow
        return [list(pair) for pair in itertools.combinations(to_test, 2)]
    pairs = _interleave_racks(list(_pairs(to_test, passed)))
    batch_count = math.ceil(len(pairs) / (capacity // 2))
    pairs_per_batch = math.ceil(len(pairs) / batch_count)
    result = []
    for first in range(0, len(pairs), pairs_per_batch):
        nodes = itertools.chain(*pairs[first : first + pairs_per_batch])
        result.append(list(dict.fromkeys(nodes)))  # a partner may be in several pairs
    return result


def _pairs(to_test: Sequence[Candidate], passed: Sequence[Candidate]) -> Iterator[tuple[Candidate, ...]]:
    passed_by_rack = by_rack(passed)
    for rack, nodes in by_rack(to_test).items():
        if passed_by_rack.get(rack):
            yield from zip(nodes, itertools.cycle(passed_by_rack[rack]))
            continue
        # An odd node out is paired with the first of its rack. If it is alone there, any other node will do.
        extra = nodes[:1]
        if len(nodes) == 1:
            extra = [node for node in (*passed, *to_test) if node is not nodes[0]][:1]
        padded = (*nodes, *extra)
        for first in range(0, len(nodes), 2):
            yield padded[first : first + 2]


def _interleave_racks(pairs: list[tuple[Candidate, ...]]) -> list[tuple[Candidate, ...]]:
    """The first pair of every rack, then the second of every rack, and so on."""
    positions: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return sorted(pairs, key=lambda pair: next(positions[pair[0].rack]))
