"""Benchmark scores for a made-up run folder."""

from pilothouse_pod.records import jsonform, scores


def record(step, values, *, error=0.005, tokens=None, checkpoint=None, **fields):
    """`values` maps each task to its accuracy."""
    made = tuple(
        scores.Score(
            task=task, asked=task, metric="acc", value=value, error=error, higher_is_better=True, examples=9999
        )
        for task, value in values.items()
    )
    tokens = step * 1000 if tokens is None else tokens
    return scores.StepScores(step=step, checkpoint=checkpoint or f"save-{step}", tokens=tokens, scores=made, **fields)


def write_scores(root, step, values, **fields):
    """Into a run's folder, or a phase's with the phase's own steps."""
    (root / scores.FOLDER).mkdir(parents=True, exist_ok=True)
    (root / scores.FOLDER / scores.record_file(step)).write_bytes(jsonform.dump(record(step, values, **fields)))
