"""The rendered failure policies, applied as the Job and JobSet controllers would."""

import re
from dataclasses import dataclass
from typing import Any

Spec = dict[str, Any]


@dataclass(frozen=True)
class JobFailure:
    reason: str
    message: str


def job_failure(job: Spec, pod: str, exit_code: int) -> JobFailure:
    """With backoffLimit 0 any failed pod fails its Job; the pod failure policy decides only the reason."""
    for number, rule in enumerate(job["podFailurePolicy"]["rules"]):
        if exit_code in rule.get("onExitCodes", {}).get("values", ()):
            where = f"Container {rule['onExitCodes']['containerName']} for pod {pod}"
            return JobFailure(
                "PodFailurePolicy",
                f"{where} failed with exit code {exit_code} matching {rule['action']} rule at index {number}",
            )
    return JobFailure("BackoffLimitExceeded", f"Pod {pod} failed with exit code {exit_code}")


def jobset_action(policy: Spec, failure: JobFailure) -> str:
    for rule in policy["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if failure.reason in rule["onJobFailureReasons"] and any(re.search(p, failure.message) for p in patterns):
            return str(rule["action"])
    return "RestartJobSet"
