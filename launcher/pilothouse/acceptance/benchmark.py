"""A recipe's benchmark, as a release of an acceptance."""

import time

from pilothouse.acceptance.releases import HOPELESS_S, Say, installed, snapshots
from pilothouse.clients.kube import Cluster
from pilothouse.clients.request import Request, Target
from pilothouse.errors import PilothouseError
from pilothouse.operate.doctor.examination import examine
from pilothouse.operate.watching import look
from pilothouse.values.rendering import render
from pilothouse_pod.formats.run import Run


def train(cluster: Cluster, request: Request, target: Target, say: Say) -> Run:
    """Returns once it has ended, well or badly. Raises PilothouseError if it cannot start, or gets no further."""
    run = (rendered := render(request)).run
    for finding in examine(cluster, rendered):
        if (finding.check, finding.level) in (("quota", "error"), ("racks", "warning")):
            raise PilothouseError(finding.message)
    said, said_at = "", time.monotonic()
    with installed(cluster, request, target, say):
        for snapshot in snapshots(cluster, run.name, say):
            state, progress = look(cluster, snapshot)
            news = state.sentence + f" Step {progress.step} of {progress.total_steps}." * bool(progress.step)
            if news != said:
                said, said_at = news, time.monotonic()
                say(f"{run.name}: {news}")
            if state.finished:
                break
            patience_s = HOPELESS_S if state.waiting_helps is False else run.resilience.startup_timeout_s
            if time.monotonic() - said_at > patience_s:
                raise PilothouseError(state.sentence.rstrip("."))
    return run
