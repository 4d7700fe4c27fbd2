"""The exports of a programme on the real Megatron-Bridge: the last phase's, an earlier one's, and a mean of two."""

import json

import pytest
from test_what_is_exported import record_of
from test_whole_programme import TOKENS_A_STEP, programme, work  # noqa: F401
from transformers import AutoTokenizer

from support.commands import cli

pytestmark = [pytest.mark.timeout(1500), pytest.mark.thorough]


def test_a_chat_model_keeps_the_long_context_of_its_parent_and_stops_where_it_was_taught(work):  # noqa: F811
    long = {"steps": 1, "sequenceLength": 512, "rope": {"base": 50000}}
    chat = {"task": "sft", "steps": 2, "sequenceLength": 256, "data": {"chat": [str(work / "chat.jsonl")]}}
    phases = [
        {"name": "main", "training": {"steps": 2}},
        {"name": "long", "inherit": "weights", "training": long},
        {"name": "chat", "training": chat},
        {"name": "more", "training": chat | {"steps": 1}},
    ]
    out = programme(work, "exports", phases).out
    assert cli("export", out / "phases/main").code == 0
    assert cli("export", out, "--average", "chat,3", "--out", out / "mean").code == 0
    tokenizer = AutoTokenizer.from_pretrained(work / "tokenizer")
    for folder, expected in (
        ("phases/main/export", (256, False, "<|endoftext|>")),
        ("export", (512, True, "<|im_end|>")),
        ("mean", (512, True, "<|im_end|>")),
    ):
        config = json.loads((out / folder / "config.json").read_text())
        stops = json.loads((out / folder / "generation_config.json").read_text())["eos_token_id"]
        stop = tokenizer.decode(stops[0] if isinstance(stops, list) else stops)
        assert (config["max_position_embeddings"], config.get("rope_theta") == 50000, stop) == expected
        assert (config["eos_token_id"], record_of(out / folder)["agreement"]) == (stops, "same")
    record = record_of(out / "export")
    everyone = (record, *record["parents"])
    assert [(each["phase"], each["inherited"], each["tokens"] / TOKENS_A_STEP) for each in everyone] == [
        ("more", "schedule", 4),
        ("chat", "weights", 8),
        ("long", "weights", 8),
        ("main", "", 2),
    ]
    assert record["total_tokens"] == record_of(out / "mean")["total_tokens"] == 22 * TOKENS_A_STEP
