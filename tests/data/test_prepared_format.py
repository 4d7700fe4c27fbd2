"""Data that an earlier release prepared still opens. prepared_format_1/ is never written again."""

from pathlib import Path

import numpy
import pyarrow.parquet
import pytest

from pilothouse_pod.records import prepared
from pilothouse_pod.records.corpus import Corpus, prefixes, read_corpus

STORED = Path(__file__).with_name("prepared_format_1")


def test_stored_raw_text_opens_as_a_blend():
    made = prepared.named_in(prepared.pin_file(STORED / "raw", "1234"))
    assert made == prepared.named_in(STORED / "raw" / prepared.NEWEST)
    assert made.blend() == ("0.75", f"{made.folder}/part-0-00000", "0.25", f"{made.folder}/part-1-00000")
    assert [read_corpus(name) for name in prefixes(made.blend())] == [Corpus(2, 10), Corpus(1, 5)]
    assert numpy.fromfile(f"{made.folder}/part-1-00000.bin", "<u2").tolist() == [0, 8, 9, 10, 1]
    assert made.epochs(5, 4) == pytest.approx({"/data/a.jsonl": 1.5, "/data/b.txt": 1})
    assert made.notes() == ["left out as empty: /data/a.jsonl, line 2"]


def test_stored_chat_opens_as_packs():
    made = prepared.named_in(STORED / "chat" / prepared.NEWEST)
    assert made.describe(4, 8) == [
        "the examples: 2 records, 8 tokens (4 in answers) in 1 sequence; the run makes 4 epochs",
        "1 record held out",
    ]
    held_out = pyarrow.parquet.read_table(prepared.packs_file(made.folder, "validation")).to_pylist()
    assert [row["loss_mask"] for row in held_out] == [[False, False, True, True, False]]
    (row,) = pyarrow.parquet.read_table(prepared.packs_file(made.folder, "training")).to_pylist()
    assert (len(row["input_ids"]), row["seq_start_id"]) == (10, [0, 5])
