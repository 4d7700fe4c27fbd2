"""A verdict on each node from all the tests, and its words and rows for logs, summaries and `pilothouse accept`."""

from collections import Counter
from dataclasses import dataclass, field

from pilothouse_pod.probe.trial_results import FIGURES, Complaint, TrialResults, standing
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.survey import NETWORK, NVLINK, Node, Survey, title_of
from pilothouse_pod.telemetry.throughput import figure

PASS, FAIL, UNTESTED = "pass", "fail", "untested"


@dataclass(frozen=True, kw_only=True)
class NodeVerdict:
    name: str
    verdict: str
    evidence: str = ""  # why it is no pass
    slow: bool = False  # it fails, but only for that
    rack: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # its best


@dataclass(frozen=True, kw_only=True)
class Judgement:
    nodes: tuple[NodeVerdict, ...]
    typical: dict[str, float] = field(default_factory=dict)
    problems: tuple[str, ...] = ()  # that most nodes share, and for which none is blamed
    absent: int = 0  # nodes that never joined
    on_gpus: bool = False

    @property
    def all_pass(self) -> bool:
        return bool(self.nodes) and not self.absent and all(node.verdict == PASS for node in self.nodes)

    def of(self, verdict: str) -> list[NodeVerdict]:
        """The slow ones last."""
        return sorted((node for node in self.nodes if node.verdict == verdict), key=lambda node: node.slow)


def judge(survey: Survey) -> Judgement:
    standings = {test: standing(survey, test) for test in survey.tests}
    faults = [node.fault for node in survey.nodes if node.fault]
    mostly_faulty = 2 * len(faults) > len(survey.nodes)
    problems = [f"most nodes could not take part: {Counter(faults).most_common(1)[0][0]}"] if mostly_faulty else []
    for each in standings.values():
        if len(each.doubted) > len(each.passed):
            problems.append(f"most nodes are alike, so none is blamed. {next(iter(each.doubted.values())).evidence}")
        problems += filter(None, [each.below_mark])
    in_rack = Counter(node.rack for node in survey.nodes)

    def verdict_on(node: Node) -> NodeVerdict:
        name = node.name
        blame = [Complaint(node.fault)] if node.fault and not mostly_faulty else []
        blame += [each.blamed[name] for each in standings.values() if name in each.blamed]
        alone = {NETWORK: survey.expected == 1, NVLINK: survey.expected == 1 or (node.rack and in_rack[node.rack] == 1)}
        doubts = (_doubt(node, test, each) for test, each in standings.items() if not alone.get(test))
        doubt = node.fault or next(filter(None, doubts), "")
        return NodeVerdict(
            name=name,
            verdict=FAIL if blame else UNTESTED if doubt else PASS,
            evidence="; ".join(complaint.evidence for complaint in blame) or doubt,
            slow=bool(blame) and all(complaint.slow for complaint in blame),
            rack=node.rack,
            figures={key: best[name] for each in standings.values() for key, best in each.best.items() if name in best},
        )

    return Judgement(
        nodes=tuple(map(verdict_on, survey.nodes)),
        typical={name: value for each in standings.values() for name, value in each.typical.items()},
        problems=tuple(problems),
        absent=max(0, survey.expected - len(survey.nodes)),
        on_gpus=survey.on_gpus,
    )


def _doubt(node: Node, test: str, now: TrialResults) -> str:
    if node.name in now.doubted:
        return f"Undecided. {now.doubted[node.name].evidence}"
    if node.name in now.passed:
        return now.below_mark and f"Undecided, as {now.below_mark}"
    if test == NVLINK and not node.rack:
        return "Its NVLink domain is unknown, so it had no partner there"
    return f"It did not take the {title_of(test)} test"


ON_CPUS = "The probe ran on CPUs, over gloo: no GPU was tested, and no pass mark applies."


def tally(judgement: Judgement) -> str:
    counts = {"failed": len(judgement.of(FAIL)), "untested": len(judgement.of(UNTESTED)) + judgement.absent}
    passed = f"{len(judgement.of(PASS)):,} of {counted(len(judgement.nodes) + judgement.absent, 'node')} passed"
    return ", ".join([passed, *(f"{count:,} {word}" for word, count in counts.items() if count)])


def remarks(judgement: Judgement) -> list[str]:
    """What concerns no single node."""
    absent = [f"{counted(judgement.absent, 'pod')} never joined"] * bool(judgement.absent)
    sentences = [f"{text[:1].upper()}{text[1:].rstrip('.')}." for text in (*judgement.problems, *absent)]
    return sentences + [ON_CPUS] * (bool(judgement.typical) and not judgement.on_gpus)


def table(judgement: Judgement) -> list[tuple[str, ...]]:
    """The header, the typical node, and then each node's figures with their share of those."""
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
