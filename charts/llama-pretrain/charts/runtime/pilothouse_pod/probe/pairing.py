"""Which nodes take a test next. Each round's groups run at once, so the time does not grow with the cluster."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from pilothouse_pod.probe.trial_results import TrialResults, results_of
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
    if rounds_done >= _max_rounds(test):
        return []
    broken: set[str] = set()
    for earlier in survey.tests[: survey.tests.index(test)]:
        broken |= {name for name, problem in results_of(survey, earlier).blamed.items() if not problem.slow}
    nodes = [node for node in survey.nodes if not node.fault and node.name not in broken]
    results = results_of(survey, test)
    if test in PAIRED and len(nodes) == 3 and [len(domain) for domain in domains(nodes, test)] == [3]:
        # Any two pairs share a node, so it takes all three pairs to show which is slow.
        return [(nodes[rounds_done].name, nodes[(rounds_done + 1) % 3].name)]
    if results.doubted and not results.passed and len(results.doubted) + 1 >= len(nodes):
        return []  # it fails everywhere, and would only take as long again
    if test not in PAIRED:
        return [(node.name,) for node in nodes if node.name not in results.passed and node.name not in results.blamed]
    return [pair for domain in domains(nodes, test) for pair in _pairs(domain, results, rounds_done)]


def _max_rounds(test: str) -> int:
    if test == BURN_IN:
        return 1
    return ROUNDS if test in PAIRED else 2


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


def _pairs(nodes: list[Node], results: TrialResults, rounds_done: int) -> Iterator[Group]:
    """Pairs each undecided node with one that has passed, or else with another undecided one.

    The nodes come rack by rack, so taking partners half the list apart puts them in different racks where possible.
    """
    half = len(nodes) // 2
    passed = deque(node for node in nodes[half:] + nodes[:half] if node.name in results.passed)
    unpaired = []
    for node in nodes:
        if node.name in results.passed or node.name in results.blamed:
            continue
        tried = results.partners.get(node.name, ())
        untried = (other for other in passed if other.name not in tried)
        first = next(untried, None)
        if first and first.rack == node.rack:
            first = next((other for other in untried if other.rack != node.rack), first)
        partner = first or next(iter(passed), None)
        if partner:
            passed.remove(partner)
            yield node.name, partner.name
        else:
            unpaired.append(node.name)
    half = len(unpaired) // 2
    others = deque(unpaired[half:])
    others.rotate(rounds_done)
    yield from zip(unpaired[:half], others, strict=False)
