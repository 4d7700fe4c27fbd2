"""A pod without GPUs that tells the controller which checkpoints wait for a score.

The controller cannot look for itself: its account has rights on the API server, and only the run's may read the bucket.
"""

import contextlib
import os
from typing import NoReturn

from pilothouse_pod.checkpoints import scored
from pilothouse_pod.node import changes, sockets
from pilothouse_pod.node.past import resolve_with_past
from pilothouse_pod.records import backlog, jsonform
from pilothouse_pod.records.backlog import Backlog
from pilothouse_pod.spec.run import Run

_MOST_SCORES = 100  # an annotation is no place for more


def backlog_of(run: Run) -> Backlog:
    folder, due, problems = scored.folder_of(run), tuple(scored.waiting_steps(run)), []
    step, scores = None, {}
    for record in filter(None, (scored.record_of(folder, each) for each in reversed(scored.steps_in(folder)))):
        given_up = (each for each in record.unscored if record.step not in due and each.asked in run.evaluation.tasks)
        problems += [f"{each.asked} has no score at step {record.step}: {each.reason:.300}" for each in given_up]
        if record.scores:
            step, scores = record.step, {each.task: each.value for each in record.scores[:_MOST_SCORES]}
            break
    problem = problems[0] if problems else ""
    return Backlog(state=backlog.IDLE, due=due, step=step, scores=scores, problem=problem, revision=run.revision)


def look() -> Backlog:
    try:
        run, past = resolve_with_past(changes.mounted(), os.environ["JOB_UUID"])
        if past.failure or past.hung:
            raise OSError(past.failure.evidence if past.failure else "they do not answer")
        return backlog_of(run)
    except (OSError, ValueError) as error:
        return Backlog(state=backlog.LOOKING, problem=f"the run's folders cannot be read: {error}")


def serve() -> NoReturn:
    """Each connection gets a new look, so that no GPU is asked for on old news."""
    with sockets.listen("", backlog.PORT) as server:
        while True:
            with contextlib.suppress(OSError), server.accept()[0] as controller:
                controller.sendall(jsonform.dump(look()))
