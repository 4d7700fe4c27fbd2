"""Dividing nodes among releases, when the quota does not hold them all or some must be tried again."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pilothouse.acceptance.candidates import Candidate
from pilothouse_pod.health.pairing import by_rack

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
