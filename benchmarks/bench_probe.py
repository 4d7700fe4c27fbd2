"""How often the probe is right, on simulated clusters, and how the time to pair and judge grows with them."""

import functools

from harness import Figure, interleaved_medians

from support.surveys import blamed, in_racks, simulate, slow_nodes

CLUSTERS = {2: 1000, 3: 1000, 4: 1000, 8: 500, 20: 500, 72: 300, 500: 100, 2000: 100}  # nodes -> how many
NOISE, SPREAD = 0.025, 0.015  # standard deviations: of a measurement, and between sound nodes


def measure() -> list[Figure]:
    noisy = functools.partial(simulate, noise=NOISE, spread=SPREAD)
    wrongly, missed = {}, {}
    for size, count in CLUSTERS.items():
        racks = in_racks(size)
        wrongly[size] = 100 * sum(bool(blamed(noisy(racks, seed=seed))) for seed in range(count)) / count
        if size >= 20:
            planted = [slow_nodes(size, seed) for seed in range(count)]
            lost = sum(len(slow.keys() - blamed(noisy(racks, slow, seed=seed))) for seed, slow in enumerate(planted))
            missed[size] = 100 * lost / sum(map(len, planted))
    actions = (functools.partial(noisy, in_racks(size), slow_nodes(size, 0)) for size in (200, 2000))
    small_s, large_s = interleaved_medians(*actions, rounds=3)

    def worst(name: str, shares: dict[int, float], at_most: float) -> Figure:
        detail = "by nodes: " + ", ".join(f"{size:,}: {share:.2g}" for size, share in shares.items())
        return Figure(name, max(shares.values()), "%", at_most, detail)

    return [
        worst("healthy clusters in which a node is blamed", wrongly, 1),
        worst("slow nodes that are missed", missed, 5),
        Figure("pairing and judging", large_s / small_s, "x", 20, f"{large_s:.2f} s for 2,000 nodes against 200"),
    ]
