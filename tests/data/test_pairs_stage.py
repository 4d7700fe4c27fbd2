"""The data stage on preference pairs, against transformers' own tokens."""

import itertools

import pyarrow.parquet
import pytest
from chat_templates import CHATML
from data_samples import jsonl, sentences, turns, write

from pilothouse_pod.data import packing
from pilothouse_pod.records.exit_codes import FATAL

pytestmark = pytest.mark.slow
GOOD, BAD = turns("Fog?", "Slow down."), turns("Fog?", "Full ahead.")
PAIR = {"prompt": "Fog?", "chosen": "Slow down.", "rejected": "Full ahead."}


@pytest.fixture
def prepare(stage, tokenizer, tmp_path):
    tokenizer.chat_template = CHATML

    def prepare_records(records, held_out=0.0, task="dpo", **settings):
        file = write(tmp_path / "pairs.jsonl", jsonl(records))
        return stage(chat=[file], task=task, held_out=held_out, **{"sequence_length": 256} | settings)

    return prepare_records


def pairs_in(result, tokenizer, split="training"):
    """For each side of each pair: its tokens, and the text of those that are scored."""
    assert result.code == 0, result.err
    found = []
    for row in pyarrow.parquet.read_table(result.folder / f"{split}.idx.parquet").to_pylist():
        edges = itertools.pairwise([*row["seq_start_id"], len(row["input_ids"])])
        sides = [(row["input_ids"][start:end], row["loss_mask"][start:end]) for start, end in edges]
        found.append([(ids, tokenizer.decode(list(itertools.compress(ids[1:], mask)))) for ids, mask in sides])
    return found


def test_every_form_gives_the_same_pair(prepare, tokenizer):
    shared = [{"from": "human", "value": "Fog?"}]
    records = [
        PAIR,
        {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"chosen": GOOD, "rejected": BAD},
        {"prompt": "Fog?", "messages": GOOD, "chosen": GOOD, "rejected": BAD},
        {"conversations": shared, "chosen": {"from": "gpt", "value": "Slow down."}, "rejected": BAD[1]},
        {"instruction": "Fog?", "chosen": "Slow down.", "rejected": "Full ahead."},
        {"question": "Fog?", "system": "", "chosen": "Slow down.", "rejected": "Full ahead."},
    ]
    wanted = [
        (tokenizer.apply_chat_template(side).input_ids[:-1], f"{side[1]['content']}<|im_end|>") for side in (GOOD, BAD)
    ]
    result = prepare(records)
    assert pairs_in(result, tokenizer) == [wanted] * len(records)
    assert result.made.sequences == 2 * len(records)


def test_whole_conversations_are_scored_from_the_answer_in_which_they_differ(prepare, tokenizer):
    before = turns("Hello?", "Harbour here.")
    record = {"chosen": [*before, *GOOD, *turns("Why?", "Rocks.")], "rejected": [*before, *BAD]}
    ((chosen, rejected),) = pairs_in(prepare([record]), tokenizer)
    assert (chosen[1], rejected[1]) == ("Slow down.<|im_end|>Rocks.<|im_end|>", "Full ahead.<|im_end|>")


def test_texts_need_no_template(prepare, tokenizer):
    tokenizer.chat_template = None
    ((chosen, rejected),) = pairs_in(prepare([PAIR | {"prompt": "Fog?\n"}]), tokenizer)
    assert (tokenizer.decode(chosen[0]), rejected[1]) == ("Fog?\nSlow down.<|im_end|>", "Full ahead.<|im_end|>")


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"messages": GOOD}, "training.task=sft"),
        ({"prompt": "Fog?", "chosen": "Slow down."}, "rejected"),
        ({"chosen": "Slow down.", "rejected": "Full ahead."}, "prompt"),
        ({"chosen": GOOD, "rejected": turns("Rain?", "Full ahead.")}, "prompt"),
        ({"chosen": GOOD, "rejected": BAD[:1]}, "rejected"),
        (PAIR | {"rejected": 3}, "3"),
    ],
)
def test_a_bad_record_is_refused_by_its_line(prepare, record, named):
    result = prepare([PAIR, record])
    assert result.code == FATAL and named in result.err.partition("line 2")[2]


def test_ties_and_long_pairs_are_left_out_whole_and_counted(prepare, tokenizer):
    left_out = [PAIR | {"rejected": "Slow down."}, {"chosen": GOOD, "rejected": GOOD}, PAIR | {"rejected": "No. " * 99}]
    result = prepare([*left_out, PAIR], sequence_length=64)
    assert len(pairs_in(result, tokenizer)) == 1 and sorted(result.made.parts[0].lost.values()) == [1, 2]


def test_pairs_stay_together_and_a_prompt_is_trained_on_or_held_out_but_not_both(prepare, tokenizer, monkeypatch):
    monkeypatch.setattr(packing, "_WINDOW_TOKENS", 150)
    answers = enumerate(sentences(90))
    records = [
        {"prompt": f"Berth {n // 3}?", "chosen": f"Yes. {text}", "rejected": f"No. {text}"} for n, text in answers
    ]
    result = prepare(records, held_out=0.3)
    splits = [pairs_in(result, tokenizer, split) for split in ("training", "validation")]
    assert sum(map(len, splits)) == 90
    assert all(chosen[1] == "Yes" + rejected[1][2:] for split in splits for chosen, rejected in split)
    trained, held = ({tokenizer.decode(chosen[0]).partition("?")[0] for chosen, _ in split} for split in splits)
    assert trained and held and not trained & held


def test_a_fine_tune_says_that_it_ignores_rejected_and_shares_no_data_with_dpo(prepare, tokenizer):
    tuned = prepare([PAIR], task="sft")
    assert tuned.code == 0 and "training.task=dpo" in tuned.out and tuned.made.sequences == 1
    assert [len(pair) for pair in pairs_in(prepare([PAIR]), tokenizer)] == [2]
