"""The probe as a check. Pod 0's leader hands out tasks, each pod's agent runs them, and `conclude` acts on the result.

They talk on torchrun's port, which is sure to be open, one JSON object a line, and are done before torchrun starts.
"""

import contextlib
import threading
import time
from dataclasses import replace
from pathlib import Path

from pilothouse_pod.checkpoints import attempts
from pilothouse_pod.node.check import CheckContext, CheckResult
from pilothouse_pod.probe import agent, node_verdicts
from pilothouse_pod.probe.leader import Leader
from pilothouse_pod.probe.node_verdicts import FAIL, UNTESTED, Judgement, judge
from pilothouse_pod.records import jsonform, log_lines
from pilothouse_pod.records.artifact_format import FATAL, FAULT, Failure
from pilothouse_pod.records.log_lines import Incident
from pilothouse_pod.records.survey import NODE_SLOW, PROBE_FAILED, SURVEY_FILE, SURVEY_PAGE, Survey
from pilothouse_pod.records.whole_file import write_whole
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.telemetry.summary import markdown_table

_MAX_NODES_NAMED = 20
_MAX_MOVES_PER_HOUR = 3  # after so many restarts for slow nodes, the run trains on the nodes that it has
_ADVICE = (
    "The keeper, or else `pilothouse heal`, moves the run if there is room. "
    "If the probe is mistaken, --set checks.probe=false."
)


def probe(attempt: CheckContext) -> CheckResult | None:
    run = attempt.pod.run
    if not run.probe.enabled or run.dry_run:
        return None
    only_probes = engine_of(run).only_probes
    attempt.finished = only_probes
    figures: dict[str, float] = {}
    try:
        if attempt.pod.index:
            return CheckResult(agent.take_part(attempt, figures), figures)
        leader = Leader(attempt)
        own = threading.Thread(target=_take_part_quietly, args=(attempt, figures), daemon=True)
        own.start()
        failure = leader.lead(lambda survey: conclude(attempt, survey))
        own.join(agent.SLACK_S)
        return CheckResult(failure, figures)
    except Exception as error:  # whatever it is, training may work
        why = str(error) if isinstance(error, OSError) else repr(error)
        if only_probes:
            return CheckResult(
                Failure(cause=PROBE_FAILED, kind=FATAL, summary="The probe could not run.", evidence=why)
            )
        attempt.say(f"warning: the probe could not run, so this attempt goes on without it: {why}")
        return CheckResult(None, figures)


def _take_part_quietly(attempt: CheckContext, figures: dict[str, float]) -> None:
    with contextlib.suppress(OSError):  # the leader reports that this pod is missing
        agent.take_part(attempt, figures)


def conclude(attempt: CheckContext, survey: Survey) -> Failure | None:
    pod, judgement = attempt.pod, judge(survey)
    failed, untested = judgement.of(FAIL), judgement.of(UNTESTED)
    write_whole(pod.output / SURVEY_FILE, jsonform.dump(survey))
    write_whole(pod.output / SURVEY_PAGE, _page(pod.run.name, judgement).encode(errors="replace"))
    attempt.say(f"probe: {node_verdicts.headline(judgement)}")
    for remark in node_verdicts.remarks(judgement):
        attempt.say(f"probe: {remark}" if remark == node_verdicts.ON_CPUS else f"warning: probe: {remark}")
    only_probes = engine_of(pod.run).only_probes
    # Untested nodes are not named if a cluster-wide problem, or a failure that ended the probe, explains them.
    explained = judgement.problems or (failed and not only_probes)
    named = failed if explained else failed + untested
    for node in named[:_MAX_NODES_NAMED]:
        attempt.say(f"warning: probe: node {node.name}: {node.verdict}. {node.evidence}")

    if judgement.all_pass or not (failed or only_probes):
        return None
    failure = Failure(
        cause=PROBE_FAILED,
        kind=FATAL,
        summary=f"The probe: {node_verdicts.headline(judgement)}.",
        evidence="; ".join(judgement.problems),
        advice="The artifact folder's summary.md has each node's figures.",
    )
    if not failed:
        return failure
    worst = failed[0]
    its_pod = next(node.pod for node in survey.nodes if node.name == worst.name)
    failure = replace(failure, evidence=worst.evidence, pod=its_pod, node=worst.name)
    if only_probes:
        return failure
    if not worst.slow:
        return replace(failure, kind=FAULT, summary=f"Node {worst.name} failed the probe.", advice=_ADVICE)
    if _ask_for_move(attempt, worst.name, {node.name for node in survey.nodes}):
        summary = f"Node {worst.name} is slow, so the run restarts to move off it. This restart is not counted."
        return replace(failure, cause=NODE_SLOW, kind=FAULT, summary=summary, advice=_ADVICE)
    for node in failed[:_MAX_NODES_NAMED]:
        text = f"the run goes on with the slow node {node.name}. {node.evidence}"
        attempt.say(str(Incident(log_lines.SLOW_NODE, attempt.resume_point.step, text)))
    return None


def _ask_for_move(attempt: CheckContext, node: str, present: set[str]) -> bool:
    """Whether to restart, which is the only way to tell the keeper of a slow node.

    JobSet does not count these restarts, so we limit them: each is recorded, and read back, before it is made.
    """
    pod, now = attempt.pod, time.time()
    if not attempt.attempt_mark:
        return False
    folder = Path(pod.run.checkpoint.folder)
    earlier = log_lines.blamed_attempts("\n".join(attempts.failures(folder, pod.jobset_uid)))
    asked = [entry for entry in earlier if entry.cause == NODE_SLOW]
    if any(entry.node in present for entry in asked):  # an earlier restart found no other node
        return False
    if sum(now - entry.at < 3600 for entry in asked) >= _MAX_MOVES_PER_HOUR:
        return False
    entry = log_lines.BlamedAttempt(pod.restart_attempt, node, NODE_SLOW, now, now - pod.started_at)
    attempts.add_failure(folder, pod.jobset_uid, str(entry))
    return any(each.node == node for each in log_lines.blamed_attempts(attempts.failures(folder, pod.jobset_uid)[-1]))


def _page(name: str, judgement: Judgement) -> str:
    nodes = [*judgement.of(FAIL), *judgement.of(UNTESTED)]
    evidence = [f"    {node.name}: {' '.join(node.evidence.split())}" for node in nodes]
    remarks = [f"    {' '.join(remark.split())}" for remark in node_verdicts.remarks(judgement)]
    lines = [f"# {name}: {node_verdicts.headline(judgement)}", "", *remarks, *evidence, ""]
    return "\n".join([*lines, *markdown_table(node_verdicts.table(judgement)), ""])
