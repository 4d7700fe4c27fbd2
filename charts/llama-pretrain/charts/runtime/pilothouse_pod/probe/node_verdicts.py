"""A verdict on each node from all the tests, and the text and tables for logs, summaries and `pilothouse accept`."""

from collections import Counter
from dataclasses import dataclass, field

from pilothouse_pod.probe.trial_results import FIGURES, Problem, TrialResults, results_of
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.survey import NVLINK, PAIRED, Node, Survey, title_of
from pilothouse_pod.telemetry.throughput import figure

PASS, FAIL, UNTESTED = "pass", "fail", "untested"
ON_CPUS = "The probe ran on CPUs, over gloo: no GPU was tested, and no pass mark applies."


@dataclass(frozen=True, kw_only=True)
class NodeVerdict:
    name: str
    verdict: str
    evidence: str = ""  # why it has not passed
    slow: bool = False  # it fails only because it is slow
    rack: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # its best


@dataclass(frozen=True, kw_only=True)
class Judgement:
    nodes: tuple[NodeVerdict, ...]
    typical: dict[str, float] = field(default_factory=dict)
    problems: tuple[str, ...] = ()  # of the whole cluster, for which no node is blamed
    absent: int = 0  # nodes that never joined
    on_gpus: bool = False

    @property
    def all_pass(self) -> bool:
        return bool(self.nodes) and not self.absent and all(node.verdict == PASS for node in self.nodes)

    def of(self, verdict: str) -> list[NodeVerdict]:
        """The nodes with that verdict. Those that are only slow come last."""
        return sorted((node for node in self.nodes if node.verdict == verdict), key=lambda node: node.slow)


def judge(survey: Survey) -> Judgement:
    by_test = {test: results_of(survey, test) for test in survey.tests}
    faults = [node.fault for node in survey.nodes if node.fault]
    mostly_faulty = 2 * len(faults) > len(survey.nodes)
    problems, typical = [], {}
    if mostly_faulty:
        commonest, _ = Counter(faults).most_common(1)[0]
        problems.append(f"most nodes could not take part: {commonest}")
    for results in by_test.values():
        typical.update(results.typical)
        if len(results.doubted) > len(results.passed):
            example = next(iter(results.doubted.values())).evidence
            problems.append(f"most nodes fail in the same way, so no single node is blamed. {example}")
        if results.below_mark:
            problems.append(results.below_mark)
    rack_sizes = Counter(node.rack for node in survey.nodes)

    def has_no_partner(node: Node, test: str) -> bool:
        alone_in_rack = bool(node.rack) and rack_sizes[node.rack] == 1
        return (test in PAIRED and survey.expected == 1) or (test == NVLINK and alone_in_rack)

    def verdict_on(node: Node) -> NodeVerdict:
        blame = [Problem(node.fault)] if node.fault and not mostly_faulty else []
        doubt, figures = node.fault, {}
        for test, results in by_test.items():
            if node.name in results.blamed:
                blame.append(results.blamed[node.name])
            if not doubt and not has_no_partner(node, test):
                doubt = _doubt(node, test, results)
            figures.update({name: best[node.name] for name, best in results.best.items() if node.name in best})
        if blame:
            verdict, evidence = FAIL, "; ".join(problem.evidence for problem in blame)
        else:
            verdict, evidence = (UNTESTED if doubt else PASS), doubt
        slow = bool(blame) and all(problem.slow for problem in blame)
        return NodeVerdict(
            name=node.name, verdict=verdict, evidence=evidence, slow=slow, rack=node.rack, figures=figures
        )

    return Judgement(
        nodes=tuple(map(verdict_on, survey.nodes)),
        typical=typical,
        problems=tuple(problems),
        absent=max(0, survey.expected - len(survey.nodes)),
        on_gpus=survey.on_gpus,
    )


def _doubt(node: Node, test: str, results: TrialResults) -> str:
    """Why the node has not passed this test. Empty if it has."""
    if node.name in results.doubted:
        return f"Undecided. {results.doubted[node.name].evidence}"
    if node.name in results.passed:
        return f"Undecided, as {results.below_mark}" if results.below_mark else ""
    if test == NVLINK and not node.rack:
        return "Its NVLink domain is unknown, so it could not take the NVLink test"
    return f"It did not take the {title_of(test)} test"


def headline(judgement: Judgement) -> str:
    """Such as "70 of 72 nodes passed, 2 failed"."""
    counts = {"failed": len(judgement.of(FAIL)), "untested": len(judgement.of(UNTESTED)) + judgement.absent}
    passed = f"{len(judgement.of(PASS)):,} of {counted(len(judgement.nodes) + judgement.absent, 'node')} passed"
    return ", ".join([passed, *(f"{count:,} {word}" for word, count in counts.items() if count)])


def remarks(judgement: Judgement) -> list[str]:
    """Sentences about the cluster as a whole."""
    texts = list(judgement.problems)
    if judgement.absent:
        texts.append(f"{counted(judgement.absent, 'pod')} never joined")
    sentences = [f"{text[:1].upper()}{text[1:].rstrip('.')}." for text in texts]
    if judgement.typical and not judgement.on_gpus:
        sentences.append(ON_CPUS)
    return sentences


def table(judgement: Judgement) -> list[tuple[str, ...]]:
    """The header, the typical node, and then each node's figures, also as a percentage of the typical."""
    typical = {name: judgement.typical[name] for name in FIGURES if name in judgement.typical}

    def cell(node: NodeVerdict, name: str) -> str:
        value = node.figures.get(name)
        return f"{figure(value)} ({value / typical[name]:.0%})" if value and typical[name] else ""

    nodes = (node for verdict in (FAIL, UNTESTED, PASS) for node in judgement.of(verdict))
    return [
        ("Node", "Verdict", *(", ".join(FIGURES[name]) for name in typical)),
        ("typical", "", *map(figure, typical.values())),
        *((node.name, node.verdict, *(cell(node, name) for name in typical)) for node in nodes),
    ]
