"""The probe's rounds on a made-up cluster of GPUs, through the real pairing."""

import random
from dataclasses import replace

from pilothouse_pod.probe.node_verdicts import FAIL, judge
from pilothouse_pod.probe.pairing import next_groups
from pilothouse_pod.records.survey import NETWORK, NODE, NVLINK, Gpu, Node, Survey, Trial

TYPICAL = {"matmul": 1600.0, "memory": 6500.0, "inside": 680.0, NVLINK: 840.0, NETWORK: 320.0}


def in_racks(count, size=18):
    return {f"n{index}": f"rack{index // size}" for index in range(count)}


def simulate(racks, faults=None, *, seed=0, noise=0.0, spread=0.0, mark=160.0, rounds=None):
    """`faults`: node -> {figure: its share of the typical speed, test: an error, "digests": one for each GPU}.

    `noise` differs with each measurement, and `spread` between nodes. `rounds` gets each round's test and groups.
    """
    rng, faults = random.Random(seed), faults or {}
    own = {name: {figure: rng.gauss(1, spread) for figure in TYPICAL} for name in racks}

    def trial(test, group):
        mine = [faults.get(name, {}) for name in group]
        if error := next((each[test] for each in mine if isinstance(each.get(test), str)), ""):
            return Trial(test=test, nodes=group, error=error)
        figures = {
            figure: TYPICAL[figure]
            * min(own[name][figure] * each.get(figure, 1) for name, each in zip(group, mine, strict=True))
            * rng.gauss(1, noise)
            for figure in (("matmul", "memory", "inside") if test == NODE else (test,))
        }
        digests = mine[0].get("digests", "aaaa") if test == NODE else ""
        return Trial(test=test, nodes=group, figures=figures, gpus=tuple(Gpu(name="GB200", digest=d) for d in digests))

    nodes = tuple(
        Node(name=name, rack=rack, fault=faults.get(name, {}).get("fault", "")) for name, rack in racks.items()
    )
    survey = Survey(tests=(NODE, NVLINK, NETWORK), expected=len(nodes), pass_mark=mark, nodes=nodes)
    for test in survey.tests:
        done = 0
        while groups := next_groups(survey, test, done):
            survey = replace(survey, trials=(*survey.trials, *(trial(test, group) for group in groups)))
            done += 1
            if rounds is not None:
                rounds.append((test, groups))
    return survey


def blamed(survey):
    return {node.name for node in judge(survey).of(FAIL)}


def slow_nodes(count, seed):
    """5% of the nodes, and at least one, each 20% slow in one figure."""
    rng = random.Random(seed)
    return {f"n{index}": {rng.choice(list(TYPICAL)): 0.8} for index in rng.sample(range(count), max(1, count // 20))}
