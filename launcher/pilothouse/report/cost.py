"""What a run cost: the time for which it held GPUs."""

import math

from pilothouse.report.goodput import Goodput
from pilothouse.report.history import INTERRUPTED, History
from pilothouse_pod.formats.run import Run


def gpu_hours_of(history: History, goodput: Goodput, run: Run, *, useful: bool = False) -> float:
    """With restarts and the stages around training, or only for the `useful` steps.

    After an interruption, such as a pause or an eviction, the GPUs were others' until the next attempt began.
    """
    seconds = []
    for span in goodput.spans:
        attempt = history.attempts[span.attempt - 1]
        end = min(span.end, max(attempt.ended_at, span.start)) if attempt.ending.outcome == INTERRUPTED else span.end
        seconds.append((end - span.start) * (attempt.run or run).gpus * (span.part == "useful" or not useful))
    gpus = {stage.name: stage.nodes * stage.gpus_per_node for stage in run.stages if not stage.trains}
    seconds += [(stage.seconds or 0) * gpus.get(stage.name, 0) for stage in history.stages if not useful]
    return math.fsum(seconds) / 3600
