"""A run's history from plain training logs. Unlike a run folder, they have no exit record and no reliable times."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pilothouse.errors import InputError
from pilothouse.logs.files import read_chunks
from pilothouse.logs.lines import line_start, line_time
from pilothouse.logs.trainers import EventReader
from pilothouse.report.history import FAILED, INTERRUPTED, LOST, RUNNING, SUCCEEDED, Attempt, Ending, History
from pilothouse.report.trace import Steps, Trace
from pilothouse.status.diagnosis.blame import judge
from pilothouse.status.diagnosis.pod_logs import ScannedLog, logs_in
from pilothouse_pod.records.redaction import Redactor
from pilothouse_pod.spec.run import Run
from pilothouse_pod.telemetry.steps import Step

_TAIL_CHUNKS = 16  # of the text after the last step, this many chunks are kept from its start, and from its end


def read_logs(location: str, paths: Sequence[str], run: Run | None) -> History:
    """Several paths are the pods of one run: the steps come from the file that has the most."""
    warnings: list[str] = []
    traces: list[Trace] = []
    tails: list[ScannedLog] = []
    for path in paths:
        try:
            trace, tail = _read(read_chunks(path, warnings.append))
            traces.append(trace)
            tails += logs_in(tail, path)
        except InputError as error:
            if len(paths) == 1:
                raise
            warnings.append(str(error))
    trace = max(traces, key=lambda each: (len(each.steps), len(each.unnumbered)), default=Trace())
    if sum(bool(each.steps) for each in traces) > 1:
        warnings.append(
            f"several files in {location} hold steps, and the one with the most is used; name a file to choose another"
        )
    if trace.unnumbered and not trace.steps:
        warnings.append("this log has rank 0's step times only; step numbers and the loss are in the last pod's log")

    parts = _split_into_attempts(trace)
    last = parts[-1].numbers[-1] if parts else 0
    total = trace.total
    if not total and run and run.steps and run.steps >= last:
        total = run.steps
    ending = _ending(tails, Step(last, total) if parts else None, warnings)
    if not parts:
        known = "Megatron, NeMo, DLLogger, MLPerf or torchtitan"
        warnings.append(f"no step of {known} is in this log; only a run's first and last pods print steps")
    elif ending.outcome == RUNNING:
        warnings.append("the log ends before the last step and names no error; the run may or may not be going on")
    sizes = [trace.sizes, *(each.sizes for each in traces)]  # rank 0 prints the settings
    batch = next(filter(None, (each.batch for each in sizes)), None)
    attempts = [
        Attempt(
            ending=ending if steps is parts[-1] else Ending(outcome=LOST),
            steps=steps,
            run=run,
            batch=batch,
            saved=frozenset(step for step in trace.saved if steps.numbers[0] <= step <= steps.numbers[-1]),
            batch_since=trace.sizes.batch_since,
            resumed_from=max(0, steps.numbers[0] - steps.stride),
            validation_loss=trace.validation_loss if steps is parts[-1] else {},  # already the newest of each step
            preference_accuracy=trace.preference_accuracy,
            set_losses=tuple(trace.set_losses) if steps is parts[-1] else (),
        )
        for steps in parts
    ]
    return History(
        location="standard input" if location == "-" else location,
        run=run,
        status=ending.outcome,
        plain=True,
        failure=ending.failure,
        attempts=tuple(attempts),
        total_steps=total,
        sequence_length=next(filter(None, (each.sequence_length for each in sizes)), None),
        gpus=next(filter(None, (each.gpus for each in sizes)), None),
        allocated_bytes=max((each.allocated_bytes for each in traces), default=0),
        reserved_bytes=max((each.reserved_bytes for each in traces), default=0),
        warnings=tuple(warnings),
    )


def _read(chunks: Iterable[bytes]) -> tuple[Trace, list[bytes]]:
    """The trace, and the log from its last step on."""
    trace, events = Trace(), EventReader()
    tail_start: list[bytes] = []
    tail_end: deque[bytes] = deque(maxlen=_TAIL_CHUNKS)
    for chunk in chunks:
        has_times = not trace.steps or trace.steps.ended_at[-1]
        last_step = trace.read(chunk, events.locate(chunk), functools.partial(line_time, chunk) if has_times else None)
        if last_step >= 0:
            tail_start = [chunk[line_start(chunk, last_step) :]]
            tail_end.clear()
        elif len(tail_start) < _TAIL_CHUNKS:
            tail_start.append(chunk)
        else:
            tail_end.append(chunk)
    return trace, [*tail_start, *tail_end]


def _split_into_attempts(trace: Trace) -> list[Steps]:
    """An attempt ends where the step number falls back, or a checkpoint is loaded."""
    steps = trace.steps or trace.unnumbered
    cuts = {index for index, (a, b) in enumerate(itertools.pairwise(steps.numbers), 1) if b <= a}
    if len(steps) > 2 and len(cuts) == len(steps) - 1:
        return [steps[::-1]]  # newest first, as `gcloud logging read` prints them
    if trace.steps:
        cuts |= {index for index, step in trace.loads if index < len(steps) and step < steps.numbers[index]}
    edges = sorted({0, *cuts, len(steps)})
    return [steps] if len(edges) == 2 else [steps[start:end] for start, end in itertools.pairwise(edges)]


def _ending(tails: Sequence[ScannedLog], last_step: Step | None, warnings: list[str]) -> Ending:
    """How the run ended, as `diagnose` judges it."""
    # From a tail alone, it may not be clear that its first line is a step, or which.
    for log in [log for log in tails if log.step] or tails[:1]:
        log.step = last_step
    diagnosis = judge(tails)
    failure = diagnosis.finding.failure if diagnosis.finding else None
    if diagnosis.status == FAILED and failure:
        return Ending(outcome=FAILED, failure=replace(failure, evidence=Redactor({}).text(failure.evidence)))
    if failure:
        warnings.append(failure.summary[:1].lower() + failure.summary[1:].rstrip("."))
    return Ending(outcome=diagnosis.status if diagnosis.status in (SUCCEEDED, INTERRUPTED) else RUNNING)
