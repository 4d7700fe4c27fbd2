"""A judgement in words and rows, for the pod's log and summary and for `pilothouse accept`."""

from pilothouse_pod.formats.wording import counted
from pilothouse_pod.health.judging import FAIL, PASS, UNTESTED, Judgement, NodeVerdict
from pilothouse_pod.health.standing import FIGURES
from pilothouse_pod.speed.figures import figure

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
