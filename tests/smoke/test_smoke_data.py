"""Packed examples for fine-tuning."""

import json
from pathlib import Path

import pytest

from pilothouse_pod.engines.smoke.config import parse
from pilothouse_pod.engines.smoke.data import IGNORED, PACKED_FILE, open_dataset, write_packed
from pilothouse_pod.records.exit_codes import ConfigError

PAD, SEPARATOR, END = range(3)


def test_rows_hold_several_examples_with_loss_on_answers_only(tmp_path: Path) -> None:
    write_packed(parse([]), tmp_path)
    rows = json.loads((tmp_path / PACKED_FILE).read_text())["rows"]
    assert sum(inputs.count(SEPARATOR) for inputs, _ in rows) == 1024
    assert sum(inputs.count(PAD) for inputs, _ in rows) < 0.1 * 32 * len(rows)
    assert len({inputs.count(SEPARATOR) for inputs, _ in rows}) > 1
    for inputs, targets in rows:
        assert len(inputs) == len(targets) == 32
        answering = False
        for position, (token, target) in enumerate(zip(inputs, targets, strict=True)):
            answering = answering or token == SEPARATOR
            assert (target != IGNORED) == answering
            if target == END:
                answering = False
            elif answering:
                assert target == inputs[position + 1]


def test_examples_packed_for_another_length_are_refused(tmp_path: Path) -> None:
    write_packed(parse(["model.seq_length=64"]), tmp_path)
    with pytest.raises(ConfigError, match=r"seq_length=64.*not model\.seq_length=32"):
        open_dataset(parse(["train.task=sft", "checkpoint.pretrained_checkpoint=c", f"dataset.root={tmp_path}"]))
