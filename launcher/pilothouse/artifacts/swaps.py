"""Which nodes left a run between its attempts, and why, as far as its artifact folder shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.artifacts.runfolder import RunFolder
from pilothouse_pod.formats.artifact_format import ECHO, Failure, StartId

ASK_EACH_POD = 16  # the largest attempt whose pods' records are all read, if pod 0 has no list of them
_NAMED = 4
_BLAME_S = 3600  # a restart may return to the node before it is moved


@dataclass(frozen=True, kw_only=True)
class Swap:
    attempt: int  # the first without those nodes, as an index into those given
    left: tuple[str, ...]
    joined: tuple[str, ...]
    failure: Failure | None  # if one of them was blamed

    @property
    def words(self) -> str:
        what = f"The run lost {_named(self.left)}" + f" and took {_named(self.joined)}" * bool(self.joined)
        if failure := self.failure:
            return f"{what}, after {failure.cause} on {failure.node}: {failure.summary}"
        return f"{what}. No failure was blamed on it: suspect an outage, maintenance, a quarantine or a preemption."


def _named(nodes: Sequence[str]) -> str:
    more = f" and {len(nodes) - _NAMED} more" * (len(nodes) > _NAMED)
    return f"node{'s' * (len(nodes) > 1)} {', '.join(nodes[:_NAMED])}{more}"


def swaps(folder: RunFolder, attempts: Sequence[Sequence[StartId]], verdicts: Sequence[Failure | None]) -> list[Swap]:
    """`verdicts` go with the attempts. A node has left once a later attempt is known to be whole without it."""
    found, held, blamed = [], set[str](), dict[str, Failure]()
    rosters = folder.map(lambda pods: _nodes(folder, pods), attempts) if len(attempts) > 1 else []
    for index, (nodes, whole) in enumerate(rosters):
        if whole:
            if left := sorted(held - nodes):
                failure = max((blamed[node] for node in left if node in blamed), key=lambda f: f.at, default=None)
                found.append(Swap(attempt=index, left=tuple(left), joined=tuple(sorted(nodes - held)), failure=failure))
            held, began = set(nodes), min(attempts[index]).started_at
            blamed = {node: failure for node, failure in blamed.items() if began - failure.at < _BLAME_S}
        elif not held:
            held = set(nodes)
        # The first pod reports a hang wherever it is.
        if (verdict := verdicts[index]) and verdict.node and verdict.kind != ECHO and verdict.cause != "hang":
            held.add(verdict.node)
            blamed[verdict.node] = verdict
    return found


def _nodes(folder: RunFolder, pods: Sequence[StartId]) -> tuple[set[str], bool]:
    """Those that are known, and whether that is all. Only training counts."""
    first = folder.start(pods[0])
    if not first or not first.run.stages or first.stage != first.run.training_stage.name:
        return set(), False
    nodes, size = list(first.nodes or [first.node]), first.run.training_stage.nodes
    if len(nodes) < size and len(pods) <= ASK_EACH_POD:
        nodes = max(nodes, [start.node for start in map(folder.start, pods) if start], key=len)
    return set(filter(None, nodes)), len(nodes) >= size
