"""What `pilothouse accept` has found, and its JSON form."""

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

    def to_json(self) -> dict[str, Any]:
        return {
            "recipe": self.recipe,
            "passed": self.passed,
            "reason": self.reason,
            "ratio": self.report.ratio if self.report else None,
            "sustained_ratio": self.report.sustained_ratio if self.report else None,
        }


@dataclass(kw_only=True)
class Acceptance:
    run: Run  # the probe's, on one node
    candidates: list[Candidate]
    started_at: float
    surveys: list[Survey] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # node -> how it went down during the probe
    skipped: dict[str, str] = field(default_factory=dict)  # node -> why it has no results
    artifacts: list[str] = field(default_factory=list)
    benchmark: Benchmark | None = None
    quarantined: list[str] = field(default_factory=list)
    unfinished: bool = False

    @property
    def survey(self) -> Survey:
        """All batches merged, so that each node is compared with all others. A later pass never clears a fault."""
        nodes: dict[str, Node] = {}
        for survey in self.surveys:
            for node in survey.nodes:
                if node.name not in nodes or not nodes[node.name].fault:
                    nodes[node.name] = node
        return Survey(
            tests=self.surveys[0].tests if self.surveys else (),
            expected=len(self.candidates),
            pass_mark=self.run.probe.pass_mark,
            nodes=tuple(nodes.values()),
            trials=tuple(trial for survey in self.surveys for trial in survey.trials),
        )

    def judged(self) -> Judgement:
        """A verdict on every node of the queue, including those that were not tested."""
        judgement = judge(self.survey)
        probed = {node.name: node for node in judgement.nodes}

        def verdict_on(node: Candidate) -> NodeVerdict:
            why = f"It is {node.obstacle}" if node.obstacle else self.skipped.get(node.name, "Testing ended before it")
            found = probed.get(node.name) or NodeVerdict(name=node.name, verdict=UNTESTED, evidence=why)
            if node.name in self.lost:
                found = dataclasses.replace(found, verdict=FAIL, evidence=self.lost[node.name], slow=False)
            return dataclasses.replace(found, rack=node.rack)

        return dataclasses.replace(judgement, nodes=tuple(map(verdict_on, self.candidates)), absent=0)

    def accepted(self, judgement: Judgement) -> bool:
        return judgement.all_pass and not self.unfinished and (not self.benchmark or self.benchmark.passed)

    def sentence(self, judgement: Judgement) -> str:
        text = "Accepted" if self.accepted(judgement) else "Not accepted"
        text += f": {node_verdicts.headline(judgement)}"
        if self.benchmark and not self.benchmark.passed:
            text += ", and the benchmark did not pass"
        if self.unfinished:
            text += ", but it was cut short"
        return f"{text}."

    def to_json(self) -> dict[str, Any]:
        judgement = self.judged()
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
            "benchmark": self.benchmark.to_json() if self.benchmark else None,
            "artifacts": self.artifacts,
        }
