"""A run's history from training logs that we did not write. They have no exit record, and no clock that we trust."""

import itertools
import math
from array import array
from collections.abc import Iterable, Sequence

from pilothouse.artifacts.logs import read_chunks
from pilothouse.errors import InputError
from pilothouse.report.history import FAILED, INTERRUPTED, LOST, RUNNING, SUCCEEDED, Attempt, Ending, History
from pilothouse.report.trace import Steps, Trace
from pilothouse_pod.formats.run import Run
from pilothouse_pod.logs.steps import MEGATRON_STEP, Step, locate_events

_TAIL_BYTES = 2**18
_SAMPLE_BYTES, _DENSE_STEPS = 2**14, 4


def read_logs(location: str, paths: Sequence[str], run: Run | None) -> History:
    """Several paths are the pods of one run: the steps come from the file that has the most."""
    warnings: list[str] = []
    logs = []
    for path in paths:
        try:
            logs.append(_read(read_chunks(path, warnings.append)))
        except InputError as error:
            if len(paths) == 1:
                raise
            warnings.append(str(error))
    trace, tail = max(logs, key=lambda log: (len(log[0].steps), len(log[0].unnumbered)), default=(Trace(), b""))
    if sum(bool(log[0].steps) for log in logs) > 1:
        used = "the one with the most is used; name a file to choose another"
        warnings.append(f"several files in {location} hold steps, and {used}")
    if trace.unnumbered and not trace.steps:
        warnings.append("this log has rank 0's step times only; step numbers and the loss are in the last pod's log")

    parts = _split(trace)
    total = trace.total or (run.steps if run else 0) or None
    last = parts[-1].numbers[-1] if parts else 0
    ending = Ending(outcome=SUCCEEDED) if total and last >= total else _ending(tail)
    if not parts:
        known = "Megatron-Bridge, Megatron-LM, NeMo 2 or DLLogger"
        warnings.append(f"no step of {known} is in this log; only a run's first and last pods print steps")
    elif ending.outcome == RUNNING:
        warnings.append("the log ends before the last step and names no error; the run may or may not be going on")
    attempts = [
        Attempt(
            ending=ending if steps is parts[-1] else Ending(outcome=LOST),
            steps=steps,
            run=run,
            batch=trace.batch,
            resumed_from=max(0, steps.numbers[0] - steps.stride),
            validation_loss=trace.validation_loss if steps is parts[-1] else {},  # already the newest of each step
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
        allocated_bytes=max((log[0].allocated_bytes for log in logs), default=0),
        reserved_bytes=max((log[0].reserved_bytes for log in logs), default=0),
        warnings=tuple(warnings),
    )


def _read(chunks: Iterable[bytes]) -> tuple[Trace, bytes]:
    """The trace, and the end of what follows the last step."""
    trace, before, tail = Trace(), b"", b""
    for chunk in chunks:
        last_step = -1
        if _add_in_bulk(trace, chunk):
            last_step = chunk.rfind(b"iteration")
        else:
            for offset, event in locate_events(chunk, validation=True):
                trace.add(event)
                if type(event) is Step:
                    last_step = offset
        before, tail = (tail, chunk) if last_step < 0 else (b"", chunk[last_step:])
    return trace, (before + tail)[-_TAIL_BYTES:]


def _add_in_bulk(trace: Trace, chunk: bytes) -> bool:
    """Take a chunk that is dense with plain Megatron steps a column at a time, which is several times faster.

    Returns False, having added nothing, if anything in it needs a closer look.
    """
    if chunk.count(b"per iteration", 0, _SAMPLE_BYTES) < _DENSE_STEPS:
        return False
    rows = MEGATRON_STEP.findall(chunk)
    # A step's line says "iteration" four times. A checkpoint, a memory report or a NeMo step would add to that.
    if chunk.count(b"iteration") != 4 * len(rows):
        return False
    number_texts, totals, elapsed_ms, batches, loss_texts, _ = zip(*rows, strict=True)
    if not all(loss_texts) or not batches[-1]:
        return False
    numbers, losses = array("q", map(int, number_texts)), array("d", map(float, loss_texts))
    if not math.isfinite(sum(losses)) or len({*numbers, *trace.steps.numbers[-1:]}) != len(rows) + bool(trace.steps):
        return False
    seconds = array("d", map(float, (b"e-3 ".join(elapsed_ms) + b"e-3").split()))
    trace.steps.extend(Steps(numbers, seconds, losses, array("d", bytes(8 * len(rows)))))
    trace.total, trace.batch = int(totals[-1]) or trace.total, int(batches[-1]) or trace.batch
    return True


def _split(trace: Trace) -> list[Steps]:
    """An attempt ends where the step number falls back, or a checkpoint is loaded."""
    steps = trace.steps or trace.unnumbered
    cuts = {index for index, (a, b) in enumerate(itertools.pairwise(steps.numbers), 1) if b <= a}
    if len(steps) > 2 and len(cuts) == len(steps) - 1:
        return [steps[::-1]]  # Cloud Logging exports the newest line first
    if trace.steps:
        cuts |= {index for index, step in trace.loads if index < len(steps) and step < steps.numbers[index]}
    edges = sorted({0, *cuts, len(steps)})
    return [steps[start:end] for start, end in itertools.pairwise(edges)]


def _ending(tail: bytes) -> Ending:
    from pilothouse_pod.logs.failures import FailureScanner

    if b"exiting program after receiving SIGTERM" in tail:
        return Ending(outcome=INTERRUPTED)
    scanner = FailureScanner()
    scanner.feed(tail, 0.0)
    failure = scanner.verdict()
    return Ending(outcome=FAILED, failure=failure) if failure else Ending(outcome=RUNNING)
