"""Which nodes take a test next. Each round's groups run at once, so the time does not grow with the cluster."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from pilothouse_pod.probe.trial_results import TrialResults, standing
from pilothouse_pod.records.survey import BURN_IN, NVLINK, PAIRED, Node, Survey

# Two rounds find a slow node. The third is only for one that had no partner in an earlier round.
ROUNDS = 3
Group = tuple[str, ...]


class _HasRack(Protocol):
    @property
    def rack(self) -> str: ...


_InRack = TypeVar("_InRack", bound=_HasRack)


def next_groups(survey: Survey, test: str, rounds_done: int) -> list[Group]:
    """Empty once another round would show nothing more."""
    if rounds_done >= {BURN_IN: 1}.get(test, ROUNDS if test in PAIRED else 2):
        return []
    earlier = [standing(survey, other) for other in survey.tests[: survey.tests.index(test)]]
    broken = {name for each in earlier for name, complaint in each.blamed.items() if not complaint.slow}
    nodes = [node for node in survey.nodes if not node.fault and node.name not in broken]
    now = standing(survey, test)
    if test in PAIRED and len(nodes) == 3 and [*map(len, domains(nodes, test))] == [3]:
        # Any two pairs share a node, so only all three show which is slow.
        return [(nodes[rounds_done].name, nodes[(rounds_done + 1) % 3].name)]
    if now.doubted and not now.passed and len(now.doubted) + 1 >= len(nodes):
        return []  # it fails everywhere, and would only take as long again
    if test not in PAIRED:
        return [(node.name,) for node in nodes if node.name not in now.passed and node.name not in now.blamed]
    return [pair for domain in domains(nodes, test) for pair in _pairs(domain, now, rounds_done)]


def by_rack(nodes: Iterable[_InRack]) -> dict[str, list[_InRack]]:
    racks = defaultdict(list)
    for node in nodes:
        racks[node.rack].append(node)
    return racks


def domains(nodes: list[Node], test: str) -> list[list[Node]]:
    """The sets within which any two nodes can be paired."""
    racks = by_rack(nodes)
    if test == NVLINK:
        return [members for rack, members in racks.items() if rack and len(members) > 1]
    return [[node for members in racks.values() for node in members]]


def _pairs(nodes: list[Node], now: TrialResults, rounds_done: int) -> Iterator[Group]:
    """The nodes come rack by rack, so those that are half the list apart are in different racks, if any are."""
    half = len(nodes) // 2
    sound = deque(node for node in nodes[half:] + nodes[:half] if node.name in now.passed)
    unpaired = []
    for node in (node for node in nodes if node.name not in now.passed and node.name not in now.blamed):
        tried = now.partners.get(node.name, ())
        fresh = (other for other in sound if other.name not in tried)
        first = next(fresh, None)
        if first and first.rack == node.rack:
            first = next((other for other in fresh if other.rack != node.rack), first)
        if partner := first or next(iter(sound), None):
            sound.remove(partner)
            yield node.name, partner.name
        else:
            unpaired.append(node.name)
    half = len(unpaired) // 2
    others = deque(unpaired[half:])
    others.rotate(rounds_done)
    yield from zip(unpaired[:half], others, strict=False)
