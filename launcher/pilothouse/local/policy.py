"""The rendered failure policies, applied as the Job and JobSet controllers would."""

import re
from dataclasses import dataclass
from typing import Any

Spec = dict[str, Any]


@dataclass(frozen=True)
class JobFailure:
    reason: str
    message: str


def job_failure(job: Spec, pod: str, exit_code: int, others_run: bool = False) -> JobFailure | None:
    """With backoffLimit 0 any failed pod fails its Job. With a limit for each index, only a rule does so at once."""
    for number, rule in enumerate(job["podFailurePolicy"]["rules"]):
        if exit_code in rule.get("onExitCodes", {}).get("values", ()):
            where = f"Container {rule['onExitCodes']['containerName']} for pod {pod}"
            return JobFailure(
                "PodFailurePolicy",
                f"{where} failed with exit code {exit_code} matching {rule['action']} rule at index {number}",
            )
    if others_run and "backoffLimitPerIndex" in job:
        return None
    return JobFailure("BackoffLimitExceeded", f"Pod {pod} failed with exit code {exit_code}")


def jobset_action(policy: Spec, failure: JobFailure) -> str:
    for rule in policy["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if failure.reason in rule["onJobFailureReasons"] and any(re.search(p, failure.message) for p in patterns):
            return str(rule["action"])
    return "RestartJobSet"
