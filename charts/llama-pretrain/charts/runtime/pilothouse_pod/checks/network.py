"""What the ranks will need from other machines: Hugging Face's files, and rank 0's address."""

import socket
import time
from collections.abc import Callable

from pilothouse_pod.checks.check import Attempt, Result
from pilothouse_pod.formats.artifact_format import FAULT, Failure
from pilothouse_pod.node import hub


def hub_files(attempt: Attempt) -> Result | None:
    pod, command = attempt.pod, attempt.command
    if not (command.hub_repos or command.hub_configs):
        return None
    return Result(hub.prepare(command, attempt.env, pod.run.user_env, pod.scratch / "hub", attempt.say))


def first_pods_name(attempt: Attempt) -> Result:
    return Result(wait_for_name(attempt.env["MASTER_ADDR"], attempt.pod.run.resilience.dns_timeout_s, attempt.say))


def wait_for_name(
    name: str, timeout_s: float, say: Callable[[str], None], resolve: Callable[[str, None], object] = socket.getaddrinfo
) -> Failure | None:
    """Rank 0 has no DNS record until its pod has an address."""
    deadline, waiting = time.monotonic() + timeout_s, False
    while True:
        try:
            resolve(name, None)
            return None
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                return Failure(
                    cause="dns_timeout",
                    kind=FAULT,
                    summary=f"Rank 0's name {name} did not resolve in {timeout_s:g} s.",
                    evidence=str(error),
                    advice="See if pod 0 has started, or raise resilience.dnsTimeout. If no name resolves, check "
                    "network.clusterDomain; `pilothouse doctor` says whether the cluster needs network.dnsConfig.",
                )
        if not waiting:
            say(f"waiting up to {timeout_s:g} s for rank 0's name {name}")
            waiting = True
        time.sleep(min(1, timeout_s / 4))
