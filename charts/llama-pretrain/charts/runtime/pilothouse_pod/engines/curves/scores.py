"""Adding benchmark scores to a run's curves, from the process that scores."""

import contextlib
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from pilothouse_pod.engines.curves import writing
from pilothouse_pod.engines.curves.wandb_sender import Job, Sender
from pilothouse_pod.records.curve_points import HEADER, SCORES, TRAINING, Experiment, Point, folder_of, points_in
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.records.whole_file import write_whole
from pilothouse_pod.spec.run import Run

SEND_S = 120


def add_scores(run: Run, experiment: Experiment, scores: Mapping[int, Mapping[str, float]]) -> None:
    """`scores` has all of the run's, by step and task. It never raises, and the next call makes up for a failure."""
    if not (experiment.id and run.artifacts.folder and (run.tensorboard or run.wandb.project)):
        return
    root, began_at = Path(folder_of(run, experiment)), time.time()
    try:
        _store(root / experiment.points / f"{SCORES}-{experiment.phase}.jsonl", experiment, scores)
        with contextlib.ExitStack() as even_after_an_error:
            if run.wandb.project:
                even_after_an_error.callback(_send, run, experiment, root, began_at)
            if run.tensorboard:
                _write_events(root / experiment.points, root / experiment.events / SCORES)
    except Exception as error:
        say(f"warning: the scores are missing from the run's curves: {error!r:.300}")


def _store(file: Path, experiment: Experiment, scores: Mapping[int, Mapping[str, float]]) -> None:
    """A point that has not changed keeps its time, and so is not sent again."""
    before = {point.step: point for point in points_in(file.read_bytes())} if file.exists() else {}
    lines = [HEADER]
    for own_step, by_task in sorted(scores.items()):
        step, values = own_step + experiment.step_offset, {f"scores/{task}": value for task, value in by_task.items()}
        is_same = step in before and before[step].values == values
        lines.append((before[step] if is_same else Point(time.time(), step, values)).line())
    file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, b"".join(lines))


def _write_events(points: Path, folder: Path) -> None:
    """All again, and apart from the trainer's, as TensorBoard takes a step that goes back for a restart."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary

    found = [point for file in points.glob(f"{SCORES}-*.jsonl") for point in points_in(file.read_bytes())]
    records = [writing.restart_record(0)]
    for point in sorted(found, key=lambda each: (each.step, each.at)):
        values = [Summary.Value(tag=name, simple_value=value) for name, value in point.values.items()]
        records.append(writing.event_record(Event(wall_time=point.at, step=point.step, summary=Summary(value=values))))
    writing.event_files(folder).write(b"".join(records))


def _send(run: Run, experiment: Experiment, root: Path, began_at: float) -> None:
    """Once the trainer has left, this also sends what that could not."""
    points = root / experiment.points
    newest = max(points.glob(f"{TRAINING}-*.jsonl"), default=None)
    last = [*points_in(newest.read_bytes())][-1:] if newest else []
    is_training = bool(last and last[0].values)
    job = Job(
        init={"project": run.wandb.project, "entity": run.wandb.entity or None, "id": experiment.id},
        stored=str(points),
        kinds=(SCORES,) if is_training else (TRAINING, SCORES),
        offline_folder=str(points),
        began_at=began_at,
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not Sender(job, Path(folder)).stop(SEND_S):
            say("warning: the scores have not reached W&B, and will go with the next ones")
