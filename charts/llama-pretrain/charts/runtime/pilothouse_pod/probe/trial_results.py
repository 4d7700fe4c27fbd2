"""Who has passed one test, and who is to blame, by the trials so far."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from pilothouse_pod.records.survey import BURN_IN, CPU, CPU_FLOOR, GPU_FLOOR, NETWORK, Survey, Trial, title_of
from pilothouse_pod.telemetry.throughput import figure

FIGURES = {
    "matmul": ("Matmul", "TFLOP/s"),
    "memory": ("Memory", "GB/s"),
    "inside": ("Inside the node", "GB/s"),
    "sustained": ("Sustained matmul", "TFLOP/s"),
    "nvlink": ("NVLink in pairs", "GB/s"),
    "network": ("Network", "GB/s"),
}


@dataclass(frozen=True)
class Complaint:
    evidence: str
    slow: bool = False  # and nothing worse


@dataclass(frozen=True, kw_only=True)
class TrialResults:
    passed: set[str] = field(default_factory=set)
    blamed: dict[str, Complaint] = field(default_factory=dict)
    doubted: dict[str, Complaint] = field(default_factory=dict)  # it did badly, and another may be the reason
    partners: dict[str, list[str]] = field(default_factory=dict)  # one for each of a node's trials; itself, if alone
    best: dict[str, dict[str, float]] = field(default_factory=dict)  # by figure, then by node
    typical: dict[str, float] = field(default_factory=dict)
    below_mark: str = ""  # what to say if the typical node misses the pass mark


def standing(survey: Survey, test: str) -> TrialResults:
    """One good trial clears a node of slowness and of crashes. Nothing clears it of a wrong result."""
    out = {node.name for node in survey.nodes if node.fault}
    # A node that has dropped out spoils a trial for its partner too.
    trials = [each for each in survey.trials if each.test == test and not (each.error and out & set(each.nodes))]
    by_node: dict[str, list[Trial]] = defaultdict(list)
    best: dict[str, dict[str, float]] = defaultdict(dict)
    for trial in trials:
        for node in trial.nodes:
            by_node[node].append(trial)
            for name, value in trial.figures.items():
                best[name][node] = max(value, best[name].get(node, 0))
    # The upper median, since one slow node makes half of four nodes' pairs slow.
    typical = {name: statistics.median_high(values.values()) for name, values in best.items()}
    on_gpus = survey.on_gpus
    floors = {name: value * (GPU_FLOOR if on_gpus else CPU_FLOOR) for name, value in typical.items()}
    mark, below_mark = survey.pass_mark if on_gpus and NETWORK in typical else 0, ""
    if mark and typical[NETWORK] < mark:
        below_mark = f"most pairs are below the pass mark of {mark:g} GB/s, at about {figure(typical[NETWORK])}"
    elif mark:
        floors[NETWORK] = max(floors[NETWORK], mark)

    def slowness(node: str, name: str) -> str:
        title, unit = FIGURES.get(name, (name, ""))
        trials = [each for each in by_node[node] if name in each.figures]
        own = " and ".join(figure(each.figures[name]) + _beside(each, node) + _slowest(each, name) for each in trials)
        passing = f", and the pass mark is {mark:g}" * (best[name][node] < mark)
        return f"{title} in {unit}: {own}, where {figure(typical[name])} is typical{passing}"

    certain, complaints = _wrong_results(trials, on_gpus), {}
    for node, own in by_node.items():
        if all(each.error for each in own):
            errors = dict.fromkeys(each.error + _beside(each, node) for each in own)
            complaints[node] = Complaint(f"The {title_of(test)} test failed: {'; then '.join(errors)}")
        elif low := [name for name, floor in floors.items() if best[name].get(node, floor) < floor]:
            complaints[node] = Complaint("; ".join(slowness(node, name) for name in low), slow=True)
    complaints |= certain
    passed = by_node.keys() - complaints.keys()
    partners = {node: [_other(each, node) for each in own] for node, own in by_node.items()}

    def is_proven(node: str) -> bool:
        """A burn-in is long enough to be believed at once."""
        repeated = test == BURN_IN or len(partners[node]) > 1
        return node in certain or (repeated and any(other == node or other in passed for other in partners[node]))

    blamed = {node: each for node, each in complaints.items() if len(passed) >= len(complaints) and is_proven(node)}
    return TrialResults(
        passed=passed,
        blamed=blamed,
        doubted={node: each for node, each in complaints.items() if node not in blamed},
        partners=partners,
        best=dict(best),
        typical=typical,
        below_mark=below_mark,
    )


def _other(trial: Trial, node: str) -> str:
    return next((other for other in trial.nodes if other != node), node)


def _beside(trial: Trial, node: str) -> str:
    return f" with {_other(trial, node)}" * (len(trial.nodes) > 1)


def _slowest(trial: Trial, name: str) -> str:
    key = "matmul" if name == "sustained" else name
    speeds = [
        (gpu.figures[key], index) for index, gpu in enumerate(trial.gpus) if key in gpu.figures and gpu.name != CPU
    ]
    return f" on GPU {min(speeds)[1]}" if speeds else ""


def _wrong_results(trials: list[Trial], on_gpus: bool) -> dict[str, Complaint]:
    """With no majority among the GPUs of a model, all of them count as wrong, and so none is blamed."""
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    # Each GPU has one vote, however often its node was tried.
    for gpu in (gpu for gpus in {each.nodes: each.gpus for each in trials if each.gpus}.values() for gpu in gpus):
        votes[gpu.name][gpu.digest] += 1
    right = {(name, digest) for name, each in votes.items() for digest, n in each.items() if 2 * n > each.total()}
    wrong = {}
    for trial in trials:
        for index, gpu in enumerate(trial.gpus):
            what = f"{'Rank' if gpu.name == CPU else 'GPU'} {index}"
            if on_gpus and gpu.name == CPU:
                wrong[trial.nodes[0]] = Complaint("It has no GPUs that torch can use, and other nodes have")
            elif not gpu.repeats:
                wrong[trial.nodes[0]] = Complaint(f"{what} gave different results for the same work")
            elif (gpu.name, gpu.digest) not in right:
                alike = f"{votes[gpu.name][gpu.digest]} of {votes[gpu.name].total()}"
                wrong[trial.nodes[0]] = Complaint(f"{what} computed a product that only {alike} ranks agree on")
    return wrong
