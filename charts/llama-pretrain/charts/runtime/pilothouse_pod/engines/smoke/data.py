"""Made-up samples, or the user's data. A sample depends only on the seed, the step and its place in the batch."""

import bisect
import functools
import itertools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any

from pilothouse_pod.engines.smoke.config import Config
from pilothouse_pod.records.corpus import prefixes, read_corpus
from pilothouse_pod.records.exit_codes import ConfigError
from pilothouse_pod.records.prepared import packs_file

IGNORED = -100  # the target of a position that carries no loss
PACKED_FILE = "packed.json"
_EXAMPLES = 1024
_PAD, _SEPARATOR, _END, _FIRST_WORD = range(4)

# The inputs, the token that should follow each and, for the user's packs, the example that each belongs to.
Sample = tuple[list[int], ...]
Dataset = Callable[[int, int], Sample]  # (step, index in the global batch)


def _below(rng: Random, limit: int) -> int:
    # random() is the only method whose sequence Python keeps the same across releases.
    return int(rng.random() * limit)


def _sentence(config: Config, rng: Random, length: int) -> list[int]:
    """Mostly follows a fixed stride, so that a few steps show learning."""
    words = config.vocab // 4
    walk = [_below(rng, words)]
    while len(walk) < length:
        walk.append((walk[-1] + 7) % words if rng.random() < 0.9 else _below(rng, words))
    return [_FIRST_WORD + word for word in walk]


def _pretraining_sample(config: Config, step: int, index: int) -> Sample:
    tokens = _sentence(config, Random(f"{config.seed}/{step}/{index}"), config.seq_length + 1)
    return tokens[:-1], tokens[1:]


def _example(config: Config, index: int) -> Sample:
    """A question in the pre-training language, and an answer that counts on from its last word."""
    rng = Random(f"{config.seed}/example/{index}")
    question = _sentence(config, rng, 2 + _below(rng, 5))
    answer = [_FIRST_WORD + (question[-1] + offset) % 8 for offset in range(2 + _below(rng, 5))]
    return [*question, _SEPARATOR, *answer], [*[IGNORED] * len(question), *answer, _END]


def held_out_sample(config: Config, batch: int, index: int) -> Sample:
    """Drawn apart from every training sample, and the same at each validation."""
    if config.task == "pretrain":
        return _pretraining_sample(config, -batch, index)
    return _padded(config, *_example(config, _EXAMPLES + batch * config.global_batch + index))


def _padded(config: Config, inputs: list[int], targets: list[int]) -> Sample:
    padding = config.seq_length - len(inputs)
    return inputs + [_PAD] * padding, targets + [IGNORED] * padding


def write_packed(config: Config, folder: Path) -> str:
    """Packs first-fit, and returns a summary."""
    rows: list[Sample] = []
    for index in range(_EXAMPLES):
        inputs, targets = _example(config, index)
        row = next((row for row in rows if len(row[0]) + len(inputs) <= config.seq_length), None)
        if row is None:
            rows.append((inputs, targets))
        else:
            row[0].extend(inputs)
            row[1].extend(targets)
    rows = [_padded(config, *row) for row in rows]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PACKED_FILE).write_text(json.dumps({"made_for": _settings(config), "rows": rows}))
    return f"packed {_EXAMPLES} examples into {len(rows)} sequences of {config.seq_length} tokens"


def _settings(config: Config) -> str:
    return f"model.seq_length={config.seq_length} model.vocab_size={config.vocab}"


def open_dataset(config: Config) -> Dataset:
    if config.dataset_root is None:
        return functools.partial(_pretraining_sample, config)
    path = Path(config.dataset_root) / PACKED_FILE
    try:
        packed = json.loads(path.read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise ConfigError(f"{path} is missing or cut short; run the data stage into dataset.root") from None
    if packed["made_for"] != _settings(config):
        raise ConfigError(f"{path} is for {packed['made_for']}, not {_settings(config)}; run the data stage again")
    rows: list[Sample] = packed["rows"]
    return lambda step, index: rows[_below(Random(f"{config.seed}/{step}/{index}"), len(rows))]


@functools.lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    draw = Random(f"{seed}/{epoch}").random
    return sorted(range(count), key=lambda _: draw())


def open_packs(config: Config, *, held_out: bool) -> Dataset | None:
    import pyarrow.parquet

    file = packs_file(config.packs or "", "validation" if held_out else "training")
    if not os.path.exists(file):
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
    """Sequences from random places in the user's tokens. With validation on, the last 1% of each file is held out."""
    import numpy

    words: Sequence[str] = json.loads(config.blend or "[]")
    length = config.seq_length + 1
    streams: list[Any] = []
    weights: list[float] = []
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
        tokens = stream[start : start + length].tolist()
        if max(tokens) >= config.vocab:
            raise ConfigError(f"the data has token {max(tokens)}, and the model {config.vocab}; use its own tokenizer")
        return tokens[:-1], tokens[1:]

    return sample if streams else None
