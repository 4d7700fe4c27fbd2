"""The user's data, as the data stage left it. A sample depends only on the seed, the step and its index."""

import bisect
import functools
import itertools
import json
import os
from collections.abc import Sequence
from random import Random
from typing import Any

from pilothouse_pod.formats.corpus import prefixes, read_corpus
from pilothouse_pod.formats.prepared import packs_file
from pilothouse_pod.trainers.smoke.config import Config, ConfigError
from pilothouse_pod.trainers.smoke.data import IGNORED, Dataset, Sample


@functools.lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    draw = Random(f"{seed}/{epoch}").random
    return sorted(range(count), key=lambda _: draw())


def open_packs(config: Config, *, held_out: bool) -> Dataset | None:
    import pyarrow.parquet

    if not os.path.exists(file := packs_file(config.packs or "", "validation" if held_out else "training")):
        return None
    table = pyarrow.parquet.read_table(file)

    def sample(step: int, index: int) -> Sample:
        epoch, place = divmod((step - 1) * config.global_batch + index, len(table))
        (row,) = table.slice(_order(config.seed, epoch, len(table))[place], 1).to_pylist()
        tokens, starts = row["input_ids"], row["seq_start_id"]
        ends = {start - 1 for start in (*starts, len(tokens))}
        kept = [n for n in range(len(tokens)) if n not in ends]
        padding = [0] * (config.seq_length - len(kept))
        return (
            [tokens[n] for n in kept] + padding,
            [tokens[n + 1] if row["loss_mask"][n] else IGNORED for n in kept] + [IGNORED] * len(padding),
            [bisect.bisect(starts, n) for n in kept] + padding,
        )

    return sample


def open_blend(config: Config, *, held_out: bool) -> Dataset | None:
    """Stretches drawn at random. With validation on, the last 1% of each file is for that."""
    import numpy

    words: Sequence[str] = json.loads(config.blend or "[]")
    length, streams, weights = config.seq_length + 1, list[Any](), []
    given = [float(word) for word in words if not word.startswith("/")]
    for n, prefix in enumerate(prefixes(words)):
        tokens = numpy.memmap(f"{prefix}.bin", f"<u{read_corpus(prefix).token_bytes}", "r")
        spare = max(length, len(tokens) // 100) if config.eval_iters and len(tokens) >= 3 * length else 0
        stream = tokens[len(tokens) - spare :] if held_out else tokens[: len(tokens) - spare]
        if len(stream) >= length:
            streams.append(stream)
            weights.append(given[n] if given else len(stream))
    if not (streams or held_out):
        raise ConfigError(f"no file of the data has {length} tokens; give it more, or lower training.sequenceLength")
    edges = list(itertools.accumulate(weights))

    def sample(step: int, index: int) -> Sample:
        draw = Random(f"{config.seed}/{step}/{index}").random
        stream = streams[bisect.bisect(edges, draw() * edges[-1])]
        start = int(draw() * (len(stream) - length + 1))
        if max(tokens := stream[start : start + length].tolist()) >= config.vocab:
            raise ConfigError(f"the data has token {max(tokens)}, and the model {config.vocab}; use its own tokenizer")
        return tokens[:-1], tokens[1:]

    return sample if streams else None
