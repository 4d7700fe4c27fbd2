"""The result of `pilothouse accept` as one HTML page, to send to the vendor."""

from collections import defaultdict

from markupsafe import Markup

from pilothouse.cluster.acceptance.outcome import Acceptance
from pilothouse.report import formatting, html
from pilothouse_pod.probe import node_verdicts
from pilothouse_pod.probe.node_verdicts import FAIL, PASS, UNTESTED, Judgement
from pilothouse_pod.probe.pairing import by_rack
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.records.survey import CPU_FLOOR, GPU_FLOOR


def acceptance_page(outcome: Acceptance) -> str:
    judgement, run, benchmark = outcome.judged(), outcome.run, outcome.benchmark
    hosts = {node.name: node.host for node in outcome.candidates}
    suspects = []
    for node in judgement.of(FAIL):
        note = ". It is quarantined" if node.name in outcome.quarantined else ""
        suspects.append((node.name, node.rack, hosts[node.name], node.evidence + note))
    untested = [(node.name, node.rack, node.evidence) for node in judgement.of(UNTESTED)]
    header, *rows = node_verdicts.table(judgement)
    queue = f"queue {run.queue}, " if run.queue else ""
    notes = list(node_verdicts.remarks(judgement))
    if benchmark:
        notes.append(f"{benchmark.recipe}: {benchmark.reason}")
    figures = formatting.figure_rows(benchmark.report) if benchmark and benchmark.report else []
    return html.page(
        title=f"{run.name}: {'accepted' if outcome.accepted(judgement) else 'not accepted'}",
        verdict=outcome.sentence(judgement),
        tone="good" if outcome.accepted(judgement) else "bad",
        subtitle=f"{run.platform.name}, {queue}{formatting.clock(outcome.started_at)} UTC",
        notes=notes,
        sections=[
            ("Racks", _racks(judgement)),
            ("Suspects", html.table(("Node", "Rack", "Host", "Evidence"), suspects)),
            ("Not tested", html.table(("Node", "Rack", "Why"), untested)),
            ("Each node against its peers", html.table(header, rows if judgement.typical else [])),
            ("Benchmark", html.table(("Figure", "Value"), figures)),
            ("Versions", html.table(("Of", "Version", "On"), _versions(outcome))),
            ("Method", html.table(("What", "How"), _method(outcome, judgement))),
        ],
    )


def _racks(judgement: Judgement) -> Markup:
    racks = {rack or "No rack": nodes for rack, nodes in by_rack(judgement.nodes).items()}
    return html.part("racks", sorted(racks.items()), {PASS: "✓", FAIL: "✗", UNTESTED: "?"})


def _versions(outcome: Acceptance) -> list[tuple[str, str, str]]:
    """Names the nodes only where they are few, so that a node with a different driver stands out."""
    survey, run = outcome.survey, outcome.run
    nodes: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for node in survey.nodes:
        for pair in node.versions.items():
            nodes[pair][node.name] = None
    for trial in survey.trials:
        for gpu in trial.gpus:
            nodes["device", gpu.name][trial.nodes[0]] = None
    images = [("image", run.image), ("network plugin", run.network.plugin_image), ("pilothouse", run.version)]
    rows = [(name, version, "all") for name, version in images if version]
    for (name, version), names in sorted(nodes.items()):
        few = ", ".join(names) if len(names) <= 8 else counted(len(names), "node")
        rows.append((name, str(version), "all" if len(names) == len(survey.nodes) else few))
    return rows


def _method(outcome: Acceptance, judgement: Judgement) -> list[tuple[str, str]]:
    probe = outcome.run.probe
    floor = GPU_FLOOR if judgement.on_gpus else CPU_FLOOR
    mark = f"{probe.pass_mark:g} GB/s on the network, as in Google's cluster health scanner"
    return [
        ("Matmul and memory", "a square product and a copy on every GPU at once; a node's figure is its slowest GPU's"),
        ("Links", "bus bandwidth of an all-gather among all GPUs of one node, or of two"),
        ("Network", "with NVLink between the nodes turned off, and across racks where there are several"),
        ("Slow", f"below {floor:.0%} of the median twice, and for a link also beside a node that passed"),
        ("Pass mark", mark if probe.pass_mark and judgement.on_gpus else "none"),
        ("Burn-in", duration(probe.burn_in_s) if probe.burn_in_s else "none"),
        *(("Measurements", url) for url in outcome.artifacts),
    ]
