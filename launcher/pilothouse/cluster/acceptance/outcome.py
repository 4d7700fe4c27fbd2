"""What an acceptance has found, and its JSON form."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from pilothouse.cluster.acceptance.candidates import Candidate
from pilothouse.report.model import RunReport
from pilothouse_pod.probe import node_verdicts
from pilothouse_pod.probe.node_verdicts import FAIL, UNTESTED, Judgement, NodeVerdict, judge
from pilothouse_pod.records.survey import Node, Survey
from pilothouse_pod.spec.run import Run


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    recipe: str
    passed: bool = False
    reason: str
    report: RunReport | None = None


@dataclass(kw_only=True)
class Acceptance:
    run: Run  # the probe's, on one node
    candidates: list[Candidate]
    started_at: float
    surveys: list[Survey] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # nodes that went down under the probe, with the evidence
    skipped: dict[str, str] = field(default_factory=dict)  # why a node has no results
    artifacts: list[str] = field(default_factory=list)
    benchmark: Benchmark | None = None
    quarantined: list[str] = field(default_factory=list)
    unfinished: bool = False

    @property
    def survey(self) -> Survey:
        """All releases as one, so that each node is set against all the others. A fault stays, whatever came later."""
        nodes: dict[str, Node] = {}
        for node in (node for survey in self.surveys for node in survey.nodes):
            nodes[node.name] = nodes[node.name] if node.name in nodes and nodes[node.name].fault else node
        return Survey(
            tests=self.surveys[0].tests if self.surveys else (),
            expected=len(self.candidates),
            pass_mark=self.run.probe.pass_mark,
            nodes=tuple(nodes.values()),
            trials=tuple(trial for survey in self.surveys for trial in survey.trials),
        )

    def judged(self) -> Judgement:
        """With a verdict on every node of the queue."""
        judgement = judge(self.survey)
        probed = {node.name: node for node in judgement.nodes}

        def verdict_on(node: Candidate) -> NodeVerdict:
            why = f"It is {node.obstacle}" if node.obstacle else self.skipped.get(node.name, "Its turn did not come")
            found = probed.get(node.name) or NodeVerdict(name=node.name, verdict=UNTESTED, evidence=why)
            if node.name in self.lost:
                found = dataclasses.replace(found, verdict=FAIL, evidence=self.lost[node.name], slow=False)
            return dataclasses.replace(found, rack=node.rack)

        return dataclasses.replace(judgement, nodes=tuple(map(verdict_on, self.candidates)), absent=0)

    def accepted(self, judgement: Judgement) -> bool:
        return judgement.all_pass and not self.unfinished and (not self.benchmark or self.benchmark.passed)

    def sentence(self, judgement: Judgement) -> str:
        missed = ", and the benchmark did not pass" if self.benchmark and not self.benchmark.passed else ""
        missed += ", but it was cut short" * self.unfinished
        return (
            f"{'Accepted' if self.accepted(judgement) else 'Not accepted'}: {node_verdicts.tally(judgement)}{missed}."
        )

    def to_json(self) -> dict[str, Any]:
        judgement, benchmark = self.judged(), self.benchmark
        versions = {node.name: node.versions for node in self.survey.nodes}
        return {
            "accepted": self.accepted(judgement),
            "nodes": [
                dataclasses.asdict(node)
                | {"quarantined": node.name in self.quarantined, "versions": versions.get(node.name, {})}
                for node in judgement.nodes
            ],
            "typical": judgement.typical,
            "problems": list(judgement.problems),
            "on_gpus": judgement.on_gpus,
            "benchmark": benchmark
            and {
                "recipe": benchmark.recipe,
                "passed": benchmark.passed,
                "reason": benchmark.reason,
                "ratio": benchmark.report and benchmark.report.ratio,
                "sustained_ratio": benchmark.report and benchmark.report.sustained_ratio,
            },
            "artifacts": self.artifacts,
        }
