"""Which nodes a run lost and gained between its attempts, and the failure that each loss is blamed on."""

from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.clients.run_folder import RunFolder
from pilothouse.status.diagnosis.planned_stops import request_between
from pilothouse_pod.records.artifact_format import PEER_FAILED, Failure, StartId

MAX_PODS_READ = 16  # if pod 0 has no list of an attempt's nodes, up to this many pods' own records are read
_NODES_NAMED = 4
_BLAME_S = 3600  # how long a failure stays the reason: a restart may return to the node before the run is moved


@dataclass(frozen=True, kw_only=True)
class Swap:
    attempt: int  # the index of the first attempt without the nodes that left
    left: tuple[str, ...]
    joined: tuple[str, ...]
    failure: Failure | None  # if one of the nodes that left was blamed

    @property
    def description(self) -> str:
        text = f"The run lost {_names(self.left)}"
        if self.joined:
            text += f" and took {_names(self.joined)}"
        if self.failure:
            return f"{text}, after {self.failure.cause} on {self.failure.node}: {self.failure.summary}"
        return f"{text}. No failure was blamed on it: suspect an outage, maintenance, a quarantine or a preemption."


def swaps(folder: RunFolder, attempts: Sequence[Sequence[StartId]], failures: Sequence[Failure | None]) -> list[Swap]:
    """`failures` has one entry for each attempt. A node has left once a later attempt's full list of nodes lacks it.

    After a pause or in a new release a run gets whichever nodes are free, so only one that was blamed has left.
    """
    if len(attempts) < 2:
        return []
    found = []
    in_use: set[str] = set()
    blamed: dict[str, Failure] = {}
    starts, placed_anew = folder.map(folder.first_start, attempts), False
    for index, (nodes, complete) in enumerate(folder.map(lambda pods: _nodes(folder, pods), attempts)):
        if index and request_between(starts[index - 1], starts[index]):
            placed_anew = True
        if complete:
            left = sorted(node for node in in_use - nodes if node in blamed or not placed_anew)
            joined = sorted(nodes - in_use)
            if left:
                reasons = [blamed[node] for node in left if node in blamed]
                newest = max(reasons, key=lambda reason: reason.at, default=None)
                found.append(Swap(attempt=index, left=tuple(left), joined=tuple(joined), failure=newest))
            in_use, placed_anew = set(nodes), False
            began = min(attempts[index]).started_at
            blamed = {node: reason for node, reason in blamed.items() if began - reason.at < _BLAME_S}
        elif not in_use:
            in_use = set(nodes)
        failure = failures[index]
        # The first pod reports a hang, whichever node caused it.
        if failure and failure.node and failure.kind != PEER_FAILED and failure.cause not in ("hang", "plugin_error"):
            in_use.add(failure.node)
            blamed[failure.node] = failure
    return found


def _nodes(folder: RunFolder, pods: Sequence[StartId]) -> tuple[set[str], bool]:
    """The known nodes of a training attempt, and whether they are all of them. Other stages have none."""
    first = folder.start(pods[0])
    if not first or not first.run.stages or first.stage != first.run.training_stage.name:
        return set(), False
    nodes, expected = list(first.nodes or [first.node]), first.run.training_stage.nodes
    if len(nodes) < expected and len(pods) <= MAX_PODS_READ:
        nodes = max(nodes, [start.node for start in map(folder.start, pods) if start], key=len)
    return set(filter(None, nodes)), len(nodes) >= expected


def _names(nodes: Sequence[str]) -> str:
    noun = "nodes" if len(nodes) > 1 else "node"
    more = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
    return f"{noun} {', '.join(nodes[:_NODES_NAMED])}{more}"
