"""Seeded, learnable samples. Each depends only on the seed, the step and its place in the global batch."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random

from pilothouse_pod.trainers.smoke.config import Config, ConfigError

IGNORED = -100  # the target of a position that carries no loss
PACKED_FILE = "packed.json"
_EXAMPLES = 1024
_PAD, _SEPARATOR, _END, _FIRST_WORD = range(4)

Sample = tuple[list[int], ...]  # inputs, the token that should follow each, and in the user's packs whose example it is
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
        return partial(_pretraining_sample, config)
    path = Path(config.dataset_root) / PACKED_FILE
    try:
        packed = json.loads(path.read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise ConfigError(f"{path} is missing or cut short; run the data stage into dataset.root") from None
    if packed["made_for"] != _settings(config):
        raise ConfigError(f"{path} is for {packed['made_for']}, not {_settings(config)}; run the data stage again")
    rows: list[Sample] = packed["rows"]
    return lambda step, index: rows[_below(Random(f"{config.seed}/{step}/{index}"), len(rows))]
