"""Benchmark scores for a made-up run folder."""

from dataclasses import replace

from pilothouse_pod.records import jsonform, scores


def record(step, values, *, error=0.005, tokens=None, checkpoint=None, **fields):
    """`values` maps each task to its accuracy, and `error` may too."""
    errors = error if isinstance(error, dict) else dict.fromkeys(values, error)
    made = tuple(
        scores.Score(
            task=task, asked=task, metric="acc", value=value, error=errors[task], higher_is_better=True, examples=9999
        )
        for task, value in values.items()
    )
    tokens = step * 1000 if tokens is None else tokens
    return scores.StepScores(step=step, checkpoint=checkpoint or f"save-{step}", tokens=tokens, scores=made, **fields)


def write_scores(root, step, values, **fields):
    """Into a run's folder, or a phase's with the phase's own steps."""
    (root / scores.FOLDER).mkdir(parents=True, exist_ok=True)
    (root / scores.FOLDER / scores.record_file(step)).write_bytes(jsonform.dump(record(step, values, **fields)))


def write_like(root, records, value_of):
    """Another run's folder, with the same steps and tasks. Its errors keep their share of the value."""
    (root / scores.FOLDER).mkdir(parents=True)
    for each in records:
        made = tuple(
            replace(one, value=value_of(one), error=one.error * value_of(one) / one.value) for one in each.scores
        )
        (root / scores.FOLDER / scores.record_file(each.step)).write_bytes(jsonform.dump(replace(each, scores=made)))
