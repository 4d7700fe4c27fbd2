"""Which nodes have passed one test, and which are to blame, from the trials so far."""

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
class Problem:
    evidence: str
    slow: bool = False  # it is slow, and has no other fault


@dataclass(frozen=True, kw_only=True)
class TrialResults:
    passed: set[str] = field(default_factory=set)
    blamed: dict[str, Problem] = field(default_factory=dict)
    doubted: dict[str, Problem] = field(default_factory=dict)  # it did badly, but perhaps because of another node
    partners: dict[str, list[str]] = field(default_factory=dict)  # one for each of a node's trials; itself, if alone
    best: dict[str, dict[str, float]] = field(default_factory=dict)  # by figure, then by node
    typical: dict[str, float] = field(default_factory=dict)
    below_mark: str = ""  # what to say if the typical node misses the pass mark


def results_of(survey: Survey, test: str) -> TrialResults:
    """One good trial clears a node of slowness and of crashes. Nothing clears it of a wrong result."""
    dropped_out = {node.name for node in survey.nodes if node.fault}
    # A node that has dropped out spoils a trial for its partner too.
    trials = [each for each in survey.trials if each.test == test]
    trials = [each for each in trials if not (each.error and dropped_out & set(each.nodes))]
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
    mark = survey.pass_mark if on_gpus and NETWORK in typical else 0
    below_mark = ""
    if mark and typical[NETWORK] < mark:
        below_mark = f"most pairs are below the pass mark of {mark:g} GB/s, at about {figure(typical[NETWORK])}"
    elif mark:
        floors[NETWORK] = max(floors[NETWORK], mark)

    def slowness(node: str, name: str) -> str:
        title, unit = FIGURES.get(name, (name, ""))
        own = " and ".join(
            figure(trial.figures[name]) + _with_partner(trial, node) + _on_slowest_gpu(trial, name)
            for trial in by_node[node]
            if name in trial.figures
        )
        passing = f", and the pass mark is {mark:g}" if best[name][node] < mark else ""
        return f"{title} in {unit}: {own}, where {figure(typical[name])} is typical{passing}"

    wrong, problems = _wrong_results(trials, on_gpus), {}
    for node, own in by_node.items():
        low = [name for name, floor in floors.items() if best[name].get(node, floor) < floor]
        if all(each.error for each in own):
            errors = dict.fromkeys(each.error + _with_partner(each, node) for each in own)
            problems[node] = Problem(f"The {title_of(test)} test failed: {'; then '.join(errors)}")
        elif low:
            problems[node] = Problem("; ".join(slowness(node, name) for name in low), slow=True)
    problems |= wrong
    passed = by_node.keys() - problems.keys()
    partners = {node: [_partner(each, node) for each in own] for node, own in by_node.items()}

    def is_proven(node: str) -> bool:
        """A burn-in is long enough to be believed at once."""
        repeated = test == BURN_IN or len(partners[node]) > 1
        return node in wrong or (repeated and any(other == node or other in passed for other in partners[node]))

    blamed = {}
    if len(passed) >= len(problems):  # if most nodes do badly, the cause is not one node's
        blamed = {node: problem for node, problem in problems.items() if is_proven(node)}
    return TrialResults(
        passed=passed,
        blamed=blamed,
        doubted={node: each for node, each in problems.items() if node not in blamed},
        partners=partners,
        best=dict(best),
        typical=typical,
        below_mark=below_mark,
    )


def _partner(trial: Trial, node: str) -> str:
    return next((other for other in trial.nodes if other != node), node)


def _with_partner(trial: Trial, node: str) -> str:
    return f" with {_partner(trial, node)}" if len(trial.nodes) > 1 else ""


def _on_slowest_gpu(trial: Trial, name: str) -> str:
    key = "matmul" if name == "sustained" else name
    speeds = [
        (gpu.figures[key], index) for index, gpu in enumerate(trial.gpus) if key in gpu.figures and gpu.name != CPU
    ]
    return f" on GPU {min(speeds)[1]}" if speeds else ""


def _wrong_results(trials: list[Trial], on_gpus: bool) -> dict[str, Problem]:
    """With no majority among the GPUs of a model, all of them count as wrong, and so none is blamed."""
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    # Each GPU has one vote, however often its node was tried.
    newest = {trial.nodes: trial.gpus for trial in trials if trial.gpus}
    for gpus in newest.values():
        for gpu in gpus:
            votes[gpu.name][gpu.digest] += 1
    totals = {name: counts.total() for name, counts in votes.items()}
    wrong = {}
    for trial in trials:
        for index, gpu in enumerate(trial.gpus):
            what = f"{'Rank' if gpu.name == CPU else 'GPU'} {index}"
            agreeing, voters = votes[gpu.name][gpu.digest], totals[gpu.name]
            if on_gpus and gpu.name == CPU:
                wrong[trial.nodes[0]] = Problem("torch can use no GPU on it, unlike on other nodes")
            elif not gpu.repeats:
                wrong[trial.nodes[0]] = Problem(f"{what} gave different results for the same work")
            elif 2 * agreeing <= voters:
                alike = f"{agreeing} of {voters}"
                wrong[trial.nodes[0]] = Problem(f"{what} computed a product that only {alike} ranks agree on")
    return wrong
