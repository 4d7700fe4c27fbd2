"""Which data Megatron Core trains and validates on in its own order, for both of NVIDIA's trainers.

It holds out a share of each file's documents, and loops for ever if that rounds to none. It repeats a single file or a
weighted blend for as long as the run needs, but passes only once over a blend without weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pilothouse_pod.records.corpus import Corpus, prefixes
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import STREAM, Run

MIN_DOCUMENTS = 10  # with fewer in a file, over a tenth of all the data would be held out
_HELD_OUT_PARTS = 10
USUAL_SURPLUS = 0.005  # Megatron's default
_MARGIN = 10  # the held-out documents may be this much shorter than the average


@dataclass(frozen=True, kw_only=True)
class Blend:
    paths: tuple[str, ...]
    validation_paths: tuple[str, ...] = ()
    split: str = ""  # parts for training, validation and testing; empty for the trainer's own
    validates: bool = False
    surplus: float = USUAL_SURPLUS  # the share of samples that each file must have ready beyond its weight
    note: str = ""  # for the user, where the validation data is not what they would expect


def blend_of(run: Run, corpora: Mapping[str, Corpus]) -> Blend:
    """`corpora` is empty outside a pod, where the files are assumed to be large."""
    paths, validation = run.data.paths, run.validation
    validates = bool(validation.interval)
    holds_out = validates and not validation.paths
    if run.data.order == STREAM:
        return Blend(paths=(), validates=validates)
    if not (corpora and paths):
        split = f"{engine_of(run).training_parts},{_HELD_OUT_PARTS},0" if paths and holds_out else ""
        return Blend(paths=paths, validation_paths=validation.paths, split=split, validates=validates)

    sizes = [corpora[prefix] for prefix in prefixes(paths)]
    tokens = sum(size.tokens for size in sizes)
    step_tokens = run.global_batch_size * run.sequence_length
    runs_out = run.steps * step_tokens > 0.99 * tokens - len(sizes) * run.sequence_length
    split = note = ""
    if holds_out:
        smallest = min(prefixes(paths), key=lambda prefix: corpora[prefix].documents)
        documents, training = corpora[smallest].documents, engine_of(run).training_parts
        if documents < MIN_DOCUMENTS:
            validates = False
            note = f"{smallest} has {documents} documents, too few to hold any out for validation"
        else:
            held_out = max(_HELD_OUT_PARTS, math.ceil(training / (documents - 1)))
            split, share = f"{training},{held_out},0", held_out / (training + held_out)
            if held_out > _HELD_OUT_PARTS:
                note = (
                    f"{smallest} has only {documents} documents, so {share:.2%} of each file is held out for validation"
                )
            validations = run.steps // validation.interval + 1
            training_runs_out = run.steps * step_tokens > 0.99 * tokens * (1 - share)
            validation_runs_out = share * tokens < _MARGIN * step_tokens * validation.batches * validations
            one_file_runs_out = share * min(size.tokens for size in sizes) < _MARGIN * run.sequence_length
            runs_out = runs_out or training_runs_out or validation_runs_out or one_file_runs_out
    if not validates and any(_holds_out_none(run, size.documents) for size in sizes):
        split = f"{engine_of(run).training_parts},0,0"
    return Blend(
        paths=_weighted(paths, corpora) if runs_out else paths,
        validation_paths=_weighted(validation.paths, corpora),
        split=split,
        validates=validates,
        surplus=_surplus(run, validates),
        note=note,
    )


def _surplus(run: Run, validates: bool) -> float:
    """Megatron rounds each file's share up, and then draws the sum of those by weight: up to a sample more a file."""
    validation, steps = run.validation, run.steps
    if validates:
        steps = min(steps, (run.steps // validation.interval + 1) * validation.batches)
    files = max(len(prefixes(run.data.paths)), len(prefixes(validation.paths)))
    return USUAL_SURPLUS + files / (steps * run.global_batch_size) if files > 1 else USUAL_SURPLUS


def epochs_of(run: Run, corpora: Mapping[str, Corpus]) -> dict[str, float]:
    """How often the run passes over each of `data.paths`."""
    names = prefixes(run.data.paths)
    weights = [float(word) for word in run.data.paths if word not in names]
    if not weights:
        weights = [corpora[name].tokens for name in names]
    tokens = run.own_steps * run.step_tokens
    return {
        name: tokens * weight / sum(weights) / corpora[name].tokens for name, weight in zip(names, weights, strict=True)
    }


def repeats(run: Run, epochs: Mapping[str, float], reader: str = "the run") -> list[str]:
    """A warning for the data that repeats most, if any does."""
    repeated = sorted((name for name in epochs if epochs[name] > 1.005), key=epochs.__getitem__)
    if not repeated or run.epochs:  # which were asked for
        return []
    most = repeated[-1]
    others = f", and over {len(repeated)} sources in all more than once" if len(repeated) > 1 else ""
    way_out = f"lower training.{'tokens' if run.tokens else 'steps'}, or add data, if that is not meant"
    return [f"the data repeats: {reader} passes over {most} {epochs[most]:,.2f} times{others}; {way_out}"]


def _holds_out_none(run: Run, documents: int) -> bool:
    """Whether the trainer's default split leaves a part empty. It always builds 8 for validation and 2 for tests."""
    training = engine_of(run).training_parts
    return len({round(documents * end / (training + 10)) for end in (training, training + 8, training + 10)}) < 3


def _weighted(blend: tuple[str, ...], corpora: Mapping[str, Corpus]) -> tuple[str, ...]:
    """Weighs the files by size. That is the mix that Megatron gives a blend without weights, in another order."""
    if len(blend) < 2 or not blend[0].startswith("/"):
        return blend
    return tuple(word for prefix in blend for word in (str(corpora[prefix].tokens), prefix))
