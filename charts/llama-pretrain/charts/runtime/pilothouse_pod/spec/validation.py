"""How much a validation scores, and how long that takes."""

from pilothouse_pod.records.corpus import prefixes
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

SET_BYTES = 2**23  # the most text of a named set that is scored
VALIDATED_PAIRS = 500  # with fewer, the accuracy is uncertain by over 2 points
FORWARD_SHARE = 1 / 3  # of a step's time
_FEWEST_TOKENS, _MOST_TOKENS = 2**14, 2**23  # of all sources. Each checkpoint and each rank holds them
_FEWEST_OF_A_SOURCE, _USUAL_OF_A_SOURCE = 2**11, 2**20
_PADDED = 1.4  # the tokens that pass through the model, for each that is scored
_SPARE_PASSES = 2  # since the last of each width is not full


def usual_interval(steps: int) -> int:
    return max(1, min(steps // 10, 1000))


def usual_batches(run: Run, interval: int) -> int:
    return -(-2 * VALIDATED_PAIRS // run.global_batch_size) if run.task == "dpo" else max(1, min(interval // 50, 10))


def asked_batches(run: Run) -> int:
    return run.validation.batches if "validation.batches" in run.asked else 0


def budget(run: Run) -> int:
    """Tokens for all sources. It is rounded and bounded, so that most runs on the same data agree on it."""
    tokens = min(max(run.validation.batches * run.step_tokens, _FEWEST_TOKENS), _MOST_TOKENS)
    return 1 << (tokens.bit_length() - 1)


def source_tokens(run: Run, sources: int) -> int:
    """For each. A small source gets as many as a large one, since its loss is to be as precise."""
    share = max(budget(run) // sources, _FEWEST_OF_A_SOURCE)
    return share if asked_batches(run) else min(share, _USUAL_OF_A_SOURCE)


def validated_pairs(run: Run) -> int:
    """In DPO, if that many are held out."""
    if not run.validation.interval:
        return 0
    return asked_batches(run) * run.global_batch_size // 2 or VALIDATED_PAIRS


def files_of_sets(run: Run) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, _, path in (word.partition("=") for word in run.validation.sets):
        found.setdefault(name, []).append(path)
    return found


def steps_of_a_validation(run: Run) -> float:
    """An estimate of its time, in training steps. It takes each named set to be as large as a source's share."""
    if not (run.validation.interval and run.step_tokens and engine_of(run).streams):
        return run.validation.batches * FORWARD_SHARE
    sources = len(prefixes(run.validation.paths or run.data.own or run.data.paths))
    tokens = len(files_of_sets(run)) * source_tokens(run, sources or 1)
    tokens += sources and sources * source_tokens(run, sources)
    of_bridge = run.validation.batches if run.task == "dpo" or not sources else 0
    rows = run.dp * run.micro_batch_size * (run.layout.pp if run.layout.vp > 1 else 1)  # the fewest in a pass
    padded = tokens and _PADDED * tokens + _SPARE_PASSES * rows * run.sequence_length
    return (of_bridge + padded / run.step_tokens) * FORWARD_SHARE
