"""The probe. Pod 0's leader hands out tasks, each pod's agent has its ranks do them, and `outcome` says what follows.

They talk on torchrun's port, which is sure to be open, one JSON object a line, and are done before torchrun starts.
"""

import contextlib
import threading

from pilothouse_pod.checks.check import Attempt, Result
from pilothouse_pod.checks.probe import agent, outcome
from pilothouse_pod.checks.probe.leader import Leader
from pilothouse_pod.engines.record import engine_of
from pilothouse_pod.formats.artifact_format import FATAL, Failure
from pilothouse_pod.formats.survey import PROBE_FAILED


def probe(attempt: Attempt) -> Result | None:
    run = attempt.pod.run
    if not run.probe.enabled or run.dry_run:
        return None
    attempt.finished = alone = engine_of(run).only_probes
    figures: dict[str, float] = {}
    try:
        if attempt.pod.index:
            return Result(agent.take_part(attempt, figures), figures)
        leader = Leader(attempt)
        own = threading.Thread(target=_take_part_quietly, args=(attempt, figures), daemon=True)
        own.start()
        failure = leader.lead(lambda survey: outcome.conclude(attempt, survey))
        own.join(agent.SLACK_S)
        return Result(failure, figures)
    except Exception as error:  # whatever it is, training may work
        why = str(error) if isinstance(error, OSError) else repr(error)
        if alone:
            return Result(Failure(cause=PROBE_FAILED, kind=FATAL, summary="The probe could not run.", evidence=why))
        attempt.say(f"warning: the probe could not run, so this attempt goes on without it: {why}")
        return Result(None, figures)


def _take_part_quietly(attempt: Attempt, figures: dict[str, float]) -> None:
    with contextlib.suppress(OSError):  # the leader misses it, and says so
        agent.take_part(attempt, figures)
