"""The nodes of a queue: which can be tested now, and how they are divided among releases."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pilothouse.clients import kube_kinds as kinds
from pilothouse.clients.kube import Cluster
from pilothouse.clients.kube_kinds import Object, dig, label, name_of
from pilothouse.cluster.doctor import examination, installation, node_checks, queue_checks, trap_checks
from pilothouse.cluster.nodes import RACK, anywhere, read_nodes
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
    flavor: str = ""  # a release gets nodes of only one
    obstacle: str = ""  # why it cannot be tested
    host: str = ""  # the physical machine, which the vendor will ask for


@dataclass(frozen=True)
class Pool:
    nodes: list[Candidate]
    room: dict[str, int]  # how many nodes the free quota holds, by flavor


def read_pool(cluster: Cluster, one_node: Rendered) -> Pool:
    """The nodes that the values select, of those that the queue's flavors do."""
    run, pods = one_node.run, requirements.pod_sets(one_node.jobset)[0]
    queue = _read_queue(cluster, run.queue)
    flavors = queue.flavors_for(pods) if queue else [{"metadata": {"name": ""}}]
    nodes = read_nodes(cluster)
    pods_anywhere, workloads = anywhere(cluster, kinds.POD, "", ALIVE), anywhere(cluster, kinds.WORKLOAD)
    taken = View(nodes=nodes, pods=pods_anywhere, workloads=workloads).taken
    candidates = []
    for name, node in sorted(nodes.items()):
        flavor = next((each for each in flavors if _has(node, dig(each, "spec", "nodeLabels", default={}))), None)
        if flavor and _has(node, pods.spec.get("nodeSelector", {})) and suits_affinity(node, pods.spec):
            tolerations = [*pods.spec["tolerations"], *dig(flavor, "spec", "tolerations", default=[])]
            obstacle = node_checks.obstacle_of(node, pods, tolerations) or "in use" * (name in taken)
            host = label(node, "cloud.google.com/gce-topology-host")
            found = Candidate(name=name, rack=label(node, RACK), flavor=name_of(flavor), obstacle=obstacle, host=host)
            candidates.append(found)
    if not candidates:
        whose = f"of queue {run.queue} " * bool(run.queue)
        raise InputError(
            f"no node {whose}matches {node_checks.selector_of(pods)}; {_way_out(nodes, run.platform.name)}"
        )
    room = dict.fromkeys(map(name_of, flavors), math.inf)
    if queue:
        kueue = installation.read_kueue_setup(cluster, installation.find_controller(cluster, "Kueue"))
        each = queue_checks.demand(pods, requirements.devices(pods, one_node.objects), kueue)
        room = {name: queue_checks.room_for(queue, name, each) for name in room}
    return Pool(candidates, {name: int(min(count, trap_checks.KUBE_DNS_PODS)) for name, count in room.items()})


def _read_queue(cluster: Cluster, name: str) -> queue_checks.Queue | None:
    if not name:
        return None
    local = cluster.get(kinds.LOCAL_QUEUE, name)
    queue = examination.read_queue(cluster, local)
    if not queue:
        known = ", ".join(map(name_of, cluster.items(kinds.LOCAL_QUEUE))) or "none"
        lack = f"LocalQueue {name} leads to no ClusterQueue" if local else f"there is no LocalQueue {name}"
        raise InputError(f"{lack} in namespace {cluster.namespace}; check --queue and --namespace (queues: {known})")
    return queue


def _has(node: Object, labels: dict[str, str]) -> bool:
    return all(label(node, key) == value for key, value in labels.items())


def _way_out(nodes: dict[str, Object], platform: str) -> str:
    counts = Counter(label(node, ACCELERATOR) for node in nodes.values())
    platforms = yaml_table("platforms.yaml").items()
    others = [name for name, row in platforms if name != platform and counts[row.get("accelerator")]]
    return f"try --platform {' or '.join(others)}" if others else "check --queue, and the values that select nodes"


Batch = list[Candidate]


def batches(todo: Sequence[Candidate], room: int, sound: Sequence[Candidate] = ()) -> list[Batch]:
    """As few as fit, each across the racks. Every node is beside one of its own rack, if possible a sound one."""
    if room < 2:
        return [[node] for node in todo] * room
    if not sound and len(todo) <= room:
        return [list(todo)] * bool(todo)
    if not sound and len(todo) == 3:  # only all three pairs show which is slow
        return [list(pair) for pair in itertools.combinations(todo, 2)]
    couples = _across_racks(list(_couples(todo, sound)))
    count = math.ceil(len(couples) / (room // 2))
    size = math.ceil(len(couples) / count) if count else 1
    return [list(dict.fromkeys(itertools.chain(*couples[at : at + size]))) for at in range(0, len(couples), size)]


def _couples(todo: Sequence[Candidate], sound: Sequence[Candidate]) -> Iterator[tuple[Candidate, ...]]:
    racks, helpers = by_rack(todo), by_rack(sound)
    for rack, nodes in racks.items():
        if own := helpers.get(rack):
            yield from zip(nodes, itertools.cycle(own))
            continue
        strangers = (node for node in (*sound, *todo) if node is not nodes[-1])
        spare = nodes[:1] if len(nodes) > 1 else list(itertools.islice(strangers, 1))
        yield from ((*nodes, *spare)[at : at + 2] for at in range(0, len(nodes), 2))


def _across_racks(couples: list[tuple[Candidate, ...]]) -> list[tuple[Candidate, ...]]:
    turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return sorted(couples, key=lambda couple: next(turns[couple[0].rack]))
